"""The demo's two episodes as HTML."""

from collections.abc import Sequence
from uuid import uuid4

from mmrl.runs.pictures import Album
from mmrl.runs.records import describe_episode, describe_task
from mmrl.types import Episode
from mmrl.ui.drawing import Canvas, prompt_of
from mmrl.ui.pages import render

MOST_STEPS = 150


def side_by_side(episodes: Sequence[Episode], is_upload: bool) -> str:
    """The episodes as HTML. It holds every step, so the browser replays them with no further request."""
    album, canvas = Album(1024, MOST_STEPS, most_pictures=2000, most_bytes=40_000_000), Canvas(MOST_STEPS)
    task = describe_task(episodes[0].task) | ({"row": "", "answer": None, "verifier": None} if is_upload else {})
    sights = [album.sights(episode) for episode in episodes]
    drawn = [
        canvas.draw(task, {**describe_episode(episode), "score": episode.score}, own, album.pictures)
        for episode, own in zip(episodes, sights, strict=True)
    ]
    return render(
        "demo.html",
        task=task,
        prompt=prompt_of(task, sights[0]),
        episodes=drawn,
        length=max(len(own.moments) for own in drawn) if episodes[0].task.has_env and not is_upload else 1,
        serial=uuid4().hex,
        canvas=canvas,
    )


def message(text: str, tone: str = "bad") -> str:
    return render("demo_message.html", text=text, tone=tone)
