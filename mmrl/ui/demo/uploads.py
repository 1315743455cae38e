"""Turns an upload and its prompt into a task."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mmrl.errors import InputError
from mmrl.modalities import row_modalities
from mmrl.modalities.files import any_medium, first_bytes, kind_of
from mmrl.modalities.image import load_image
from mmrl.types import Screenshot, Task
from mmrl.ui.demo.opening import OpenedRun

MOST_BYTES, MOST_FILES, MOST_CHARACTERS = 200_000_000, 8, 20_000


def uploaded_task(
    run: OpenedRun, prompt: str, files: Sequence[Path], columns: Mapping[str, str], spatial: bool
) -> Task:
    """A task that is asked as the run's rows were. On a screen, it is for an episode's first action."""
    if not run.prompting.shows_the_prompt:
        prompt = ""
        if not (files or columns):
            raise InputError("Upload a file to ask about.")
    elif not prompt.strip():
        raise InputError("Write a prompt.")
    if len(prompt) + sum(map(len, columns.values())) > MOST_CHARACTERS:
        raise InputError(f"The text has more than {MOST_CHARACTERS:,} characters. Shorten it.")
    if len(files) > MOST_FILES:
        raise InputError(f"There are {len(files)} files, and the demo takes {MOST_FILES}. Remove some.")
    media: dict[str, list[str]] = {"images": []}
    for file in files:
        media.setdefault(f"{_kind(file)}s", []).append(str(file))
    row = {**columns, "prompt": prompt}
    if run.prompting.actions:
        if not len(media["images"]) == len(files) == 1:
            raise InputError("This model acts on screens. Upload one screenshot.")
        load_image(files[0])
        task = run.prompting.task(row, run.settings, live=True)
        return replace(task, prompt=replace(task.prompt, parts=(Screenshot(files[0]), *task.prompt.parts)))
    return run.toolsets.attach(replace(run.prompting, spatial=spatial).task(row | media, run.settings))


def _kind(file: Path) -> str:
    """The file's modality by its first bytes, since its name may say anything."""
    if (kind := kind_of(first_bytes(file)) or "") not in row_modalities():
        raise InputError(f"{file.name} is not {any_medium()} in a known format. Convert it.")
    return kind
