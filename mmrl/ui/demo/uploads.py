"""A user's own question as a task."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mmrl.data.kinds import kind_of
from mmrl.errors import InputError
from mmrl.modalities.image import load_image
from mmrl.runs.prompting import Prompting
from mmrl.types import Screenshot, Task
from mmrl.ui.demo.opening import OpenedRun

MOST_BYTES, MOST_FILES, MOST_CHARACTERS = 200_000_000, 8, 20_000


def shows_the_prompt(prompting: Prompting) -> bool:
    """A template may be the whole question, as it is for a folder of images."""
    if not (template := prompting.template):
        return True
    if not prompting.is_jinja:
        return "{prompt}" in template.lower()
    code = " ".join(re.findall(r"\{\{.*?\}\}|\{%.*?%\}", template, re.DOTALL))
    return bool(re.search(r"\b(content|prompt)\b", code, re.IGNORECASE))


def uploaded_task(
    run: OpenedRun, prompt: str, files: Sequence[Path], columns: Mapping[str, str], spatial: bool
) -> Task:
    """It is asked as the run's rows were. On a screen, it is for the first action of an episode."""
    if not shows_the_prompt(run.prompting):
        prompt = ""
        if not (files or columns):
            raise InputError("Upload a file to ask about.")
    elif not prompt.strip():
        raise InputError("Write a prompt.")
    if len(prompt) + sum(map(len, columns.values())) > MOST_CHARACTERS:
        raise InputError(f"The text has more than {MOST_CHARACTERS:,} characters. Shorten it.")
    if len(files) > MOST_FILES:
        raise InputError(f"There are {len(files)} files, and the demo takes {MOST_FILES}. Remove some.")
    images, videos = ([file for file in files if _kind(file) == kind] for kind in ("image", "video"))
    row = {**columns, "prompt": prompt}
    if run.prompting.actions:
        if len(images) != 1 or videos:
            raise InputError("This model acts on screens. Upload one screenshot.")
        load_image(images[0])
        task = run.prompting.task(row, run.settings, live=True)
        return replace(task, prompt=replace(task.prompt, parts=(Screenshot(images[0]), *task.prompt.parts)))
    media = {"images": list(map(str, images))} | ({"videos": list(map(str, videos))} if videos else {})
    return run.toolsets.offer(replace(run.prompting, spatial=spatial).task(row | media, run.settings))


def _kind(file: Path) -> str:
    """By its first bytes, since a name may say anything."""
    with file.open("rb") as stream:
        kind = kind_of(stream.read(1024))
    if kind not in ("image", "video"):
        raise InputError(f"{file.name} is not an image or a video. Upload a PNG, a JPEG or an MP4, say.")
    return kind
