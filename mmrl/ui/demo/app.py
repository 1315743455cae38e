"""The demo's page. All that it shows of rows, uploads and responses goes through our templates, as text."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import gradio as gr

from mmrl.errors import InputError, RunError
from mmrl.modalities.files import any_medium
from mmrl.runs.pictures import Album
from mmrl.runs.records import describe_episode, describe_task
from mmrl.types import Episode, Task
from mmrl.ui.demo.models import BeforeAndAfter
from mmrl.ui.demo.opening import OpenedRun
from mmrl.ui.demo.uploads import MOST_BYTES, uploaded_task
from mmrl.ui.drawing import Canvas, prompt_of
from mmrl.ui.pages import clip, render

MOST_STEPS = 150
_NO_FILE = "No file was uploaded, so the model saw only the prompt."
_PRIVATE: dict[str, Any] = {"api_visibility": "private"}


def build_app(run: OpenedRun, models: BeforeAndAfter) -> gr.Blocks:
    def compare(make_task: Callable[[], Task], files: list[Path] | None = None) -> str:
        is_upload = files is not None
        try:
            episodes = models.run_both(make_task(), is_upload)
            return _side_by_side(episodes, is_upload, _NO_FILE if files == [] and models.sees_images else "")
        except (InputError, RunError) as error:
            return _message(_for_the_page(str(error), files or []))

    def example(number: int | None) -> str:
        return compare(lambda: run.examples[number or 0])

    def next_example(number: int | None) -> tuple[int, str]:
        following = ((number or 0) + 1) % len(run.examples)
        return following, example(following)

    def upload(paths: list[str] | None, prompt: str | None, spatial: bool, *values: str | None) -> str:
        files = [Path(path) for path in paths or ()]
        columns = {name: value or "" for name, value in zip(run.prompting.columns, values, strict=True)}
        return compare(lambda: uploaded_task(run, prompt or "", files, columns, spatial), files)

    name, app = Path(run.model.place).resolve().name, gr.Blocks(title="mmrl demo", analytics_enabled=False)
    with app:
        gr.HTML(render("demo_heading.html", run=run, name=name), apply_default_css=False)
        result = gr.HTML(_message("Press Compare.", "quiet"), elem_id="result", apply_default_css=False, render=False)
        if run.examples:
            with gr.Tab("Held-out example"), gr.Row(equal_height=True):
                choices = [(_title(task), number) for number, task in enumerate(run.examples)]
                chosen = gr.Dropdown(choices, value=0, label="Example", container=False, scale=5)
                this, following = gr.Button("Compare", variant="primary"), gr.Button("Next example")
            chosen.input(lambda: _message("Press Compare.", "quiet"), None, result, **_PRIVATE)
            this.click(example, chosen, result, **_PRIVATE)
            following.click(next_example, chosen, [chosen, result], show_progress_on=result, **_PRIVATE)
        if not run.config.robot.head:
            with gr.Tab("Your own"):
                button, fields = _upload_form(run)
            button.click(upload, fields, result, **_PRIVATE)
        result.render()  # type: ignore[no-untyped-call]
    return app


def _side_by_side(episodes: Sequence[Episode], is_upload: bool, hint: str = "") -> str:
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
        hint=hint,
        prompt=prompt_of(task, sights[0]),
        episodes=drawn,
        length=max(len(own.moments) for own in drawn) if episodes[0].task.has_env and not is_upload else 1,
        serial=uuid4().hex,
        canvas=canvas,
    )


def _message(text: str, tone: str = "bad") -> str:
    return render("demo_message.html", text=text, tone=tone)


def _upload_form(run: OpenedRun) -> tuple[gr.Button, list[Any]]:
    what = "A screenshot" if run.prompting.actions else any_medium().capitalize()
    is_free = run.prompting.shows_the_prompt
    usual = _usual_prompt(run) if is_free else run.prompting.template
    is_mixed = not run.prompting.spatial and any(task.spatial for task in run.examples)
    with gr.Row():
        files = gr.File(label=f"{what}, up to {MOST_BYTES // 10**6} MB", file_count="multiple", height=170)
        with gr.Column():
            label = "Prompt" if is_free else "Prompt, which the run's template sets"
            prompt = gr.Textbox(usual, label=label, lines=2, max_lines=8, interactive=is_free)
            columns = [gr.Textbox(label=column) for column in run.prompting.columns]
            spatial = gr.Checkbox(run.prompting.spatial, label="It asks for boxes or points", visible=is_mixed)
            button = gr.Button("Compare", variant="primary")
    gr.HTML('<div class="mmrl demo"><p id="refusal" class="card message bad"></p></div>', apply_default_css=False)
    return button, [files, prompt, spatial, *columns]


def _usual_prompt(run: OpenedRun) -> str:
    if not run.examples:
        return run.prompting.prompt or ""
    written = run.examples[0].columns.get("prompt") if run.prompting.template else run.examples[0].prompt.text
    return written.strip() if isinstance(written, str) else ""


def _title(task: Task) -> str:
    words = " ".join(task.prompt.text.split())
    return clip(f"{task.name}: {words}" if words else task.name, 120)


def _for_the_page(error: str, files: list[Path]) -> str:
    """Rewords an error for an upload, which has no row and lies in a folder that the user does not know."""
    for file in files:
        error = error.replace(str(file), file.name)
    return error.replace(" or remove its row", "") if files else error
