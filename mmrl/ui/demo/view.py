"""The demo's two episodes as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmrl.runs.pictures import Album
from mmrl.runs.records import describe_episode, describe_task
from mmrl.types import Episode
from mmrl.ui.drawing import Canvas, Drawn, Record, prompt_of
from mmrl.ui.pages import render

MOST_STEPS = 150


@dataclass(frozen=True)
class View:
    task: Record
    prompt: str
    episodes: list[Drawn]
    canvas: Canvas
    step: int  # of the checkpoint
    is_stepped: bool  # one step is shown at a time

    @classmethod
    def of(cls, episodes: Sequence[Episode], step: int, is_upload: bool) -> "View":
        album, canvas = Album(1024, MOST_STEPS, most_pictures=2000, most_bytes=40_000_000), Canvas(MOST_STEPS)
        task = describe_task(episodes[0].task) | ({"row": "", "answer": None, "verifier": None} if is_upload else {})
        sights = [album.sights(episode) for episode in episodes]
        drawn = [
            canvas.draw(task, {**describe_episode(episode), "score": episode.score}, own, album.pictures)
            for episode, own in zip(episodes, sights, strict=True)
        ]
        return cls(task, prompt_of(task, sights[0]), drawn, canvas, step, episodes[0].task.has_env and not is_upload)

    @property
    def length(self) -> int:
        return max(1, *(len(own.moments) for own in self.episodes)) if self.is_stepped else 1

    def html(self, place: int = 1) -> str:
        """`place` counts from 1. An episode that has ended stays on its last picture."""
        moments = [own.moments[:place][-1:] if self.is_stepped else own.moments for own in self.episodes]
        keys = [figure.key for own in moments for moment in own for figure in moment.figures]
        return render("demo.html", view=self, moments=moments, stock={key: self.canvas.pictures[key] for key in keys})


def message(text: str, tone: str = "bad") -> str:
    return render("demo_message.html", text=text, tone=tone)
