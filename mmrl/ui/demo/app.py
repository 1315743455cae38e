"""The demo's page. All that it shows of rows, uploads and responses goes through our templates, as text."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from mmrl.errors import InputError, RunError
from mmrl.types import Task
from mmrl.ui.demo.models import BeforeAndAfter
from mmrl.ui.demo.opening import OpenedRun
from mmrl.ui.demo.uploads import MOST_BYTES, uploaded_task
from mmrl.ui.demo.view import View, message
from mmrl.ui.pages import clip, render

SECONDS_A_STEP, MOST_SECONDS = 0.7, 20
_PRIVATE: dict[str, Any] = {"api_visibility": "private"}
_QUIET: dict[str, Any] = {**_PRIVATE, "show_progress": "hidden"}


def build_app(run: OpenedRun, models: BeforeAndAfter) -> gr.Blocks:
    def compare(make_task: Callable[[], Task], files: list[Path] | None = None) -> tuple[Any, ...]:
        is_upload = files is not None
        try:
            view = View.of(models.play(make_task(), is_upload), run.step, is_upload)
        except (InputError, RunError) as error:
            return None, message(_for_the_page(str(error), files or [])), gr.skip(), gr.Row(visible=False)
        return view, view.html(), gr.Slider(value=1, maximum=max(view.length, 2)), gr.Row(visible=view.length > 1)

    def example(number: int | None) -> tuple[Any, ...]:
        return compare(lambda: run.examples[number or 0])

    def upload(paths: list[str] | None, prompt: str | None, spatial: bool, *values: str | None) -> tuple[Any, ...]:
        files = [Path(path) for path in paths or ()]
        columns = {name: value or "" for name, value in zip(run.prompting.columns, values, strict=True)}
        return compare(lambda: uploaded_task(run, prompt or "", files, columns, spatial), files)

    name = run.folder.path.resolve().name
    with gr.Blocks(title="mmrl demo", analytics_enabled=False) as app:
        gr.HTML(render("demo_heading.html", run=run, name=name), apply_default_css=False)
        asking: list[tuple[gr.Button, Callable[..., Any], list[Any]]] = []
        if run.examples:
            with gr.Tab("Held-out example"), gr.Row(equal_height=True):
                choices = [(_title(task), number) for number, task in enumerate(run.examples)]
                chosen = gr.Dropdown(choices, value=0, label="Example", container=False, scale=5)
                asking.append((gr.Button("Compare", variant="primary"), example, [chosen]))
                following = gr.Button("Next example")
        if not run.config.robot.head:
            with gr.Tab("Your own"):
                asking.append(_upload_form(run, upload))
        view, place, controls, playing = gr.State(), *_step_controls()
        result = gr.HTML(message("Press Compare.", "quiet"), elem_id="result", apply_default_css=False)

        shown = [view, result, place, controls]
        runs = [button.click(act, inputs, shown, show_progress_on=result, **_PRIVATE) for button, act, inputs in asking]
        if run.examples:
            moved = following.click(lambda number: ((number or 0) + 1) % len(run.examples), chosen, chosen, **_QUIET)
            runs.append(moved.then(example, chosen, shown, show_progress_on=result, **_PRIVATE))
        back, play, forward = playing
        films = [start(_play, view, [result, place], **_QUIET) for start in (play.click, *(own.then for own in runs))]
        for trigger, by in ((back.click, -1), (forward.click, 1), (place.input, 0)):
            trigger(partial(_move, by), [view, place], [result, place], cancels=films, **_QUIET)
        others = [button.click for button, *_ in asking] + ([following.click] if run.examples else [])
        gr.on(others, None, cancels=films, **_QUIET)
    return app


def _upload_form(run: OpenedRun, act: Callable[..., Any]) -> tuple[gr.Button, Callable[..., Any], list[Any]]:
    what = "A screenshot" if run.prompting.actions else "Images or a video"
    usual = run.examples[0].columns.get("prompt") if run.examples else None
    is_mixed = not run.prompting.spatial and any(task.spatial for task in run.examples)
    with gr.Row():
        files = gr.File(label=f"{what}, up to {MOST_BYTES // 10**6} MB", file_count="multiple", height=170)
        with gr.Column():
            prompt = gr.Textbox(usual if isinstance(usual, str) else "", label="Prompt", lines=2, max_lines=8)
            columns = [gr.Textbox(label=column) for column in run.prompting.columns]
            spatial = gr.Checkbox(run.prompting.spatial, label="It asks for boxes or points", visible=is_mixed)
            button = gr.Button("Compare", variant="primary")
    gr.HTML('<div class="mmrl demo"><p id="refusal" class="card message bad"></p></div>', apply_default_css=False)
    return button, act, [files, prompt, spatial, *columns]


def _step_controls() -> tuple[gr.Slider, gr.Row, list[gr.Button]]:
    with gr.Row(visible=False, elem_id="controls") as controls:
        buttons = [gr.Button(name, size="md", min_width=90) for name in ("Back", "Replay", "Forward")]
        place = gr.Slider(1, 2, 1, step=1, label="Step", scale=7, buttons=[], container=False)
    return place, controls, buttons


def _play(view: View | None) -> Iterator[tuple[Any, Any]]:
    if view is None or view.length == 1:
        yield gr.skip(), gr.skip()
        return
    for place in range(1, view.length + 1):
        yield view.html(place), place
        time.sleep(min(SECONDS_A_STEP, MOST_SECONDS / view.length))


def _move(by: int, view: View | None, place: float | None) -> tuple[Any, Any]:
    if view is None:
        return gr.skip(), gr.skip()
    reached = min(max(int(place or 1) + by, 1), view.length)
    return view.html(reached), reached if by else gr.skip()


def _title(task: Task) -> str:
    words = " ".join(task.prompt.text.split())
    return clip(f"{task.name}: {words}" if words else task.name, 120)


def _for_the_page(error: str, files: list[Path]) -> str:
    """An upload has no row, and the user does not know the folder that it was put in."""
    for file in files:
        error = error.replace(str(file), file.name)
    return error.replace(" or remove its row", "") if files else error
