"""How a run's rows became prompts, so that its agent and its exports can ask in the same way."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmrl.config.prompt_files import JINJA_SUFFIXES
from mmrl.config.recipes import FROM_PYTHON
from mmrl.config.schema import Config, SourceConfig
from mmrl.data.loading import load_source
from mmrl.errors import InputError
from mmrl.log import log
from mmrl.redaction import is_redacted
from mmrl.syntax.commands import Actions
from mmrl.text_files import read_text
from mmrl.types import Task


@dataclass(frozen=True)
class Prompting:
    system_prompt: str | None
    template: str | None  # its text, since a file may not travel with the run
    is_jinja: bool
    columns: Sequence[str]  # those that the template shows
    spatial: bool
    actions: Actions | None = None  # if it trained on screens
    reply_start: str = ""  # if all tasks began the reply alike

    def __post_init__(self) -> None:
        if is_redacted(f"{self.system_prompt} {self.template}"):
            log.warning("A URL in the run's prompt was stored without its credentials, which the model sees as ***.")

    @classmethod
    def of(cls, config: Config, tasks: Sequence[Task], actions: Actions | None) -> "Prompting":
        """With several sources, the first one's template; and a system prompt only if all tasks share it."""
        template = config.data.sources("train")[0].prompt_template
        is_jinja = bool(template and template.endswith(JINJA_SUFFIXES))
        systems = {task.turns[0].text if task.turns[0].role == "system" else None for task in tasks}
        shown = {name.lower() for name in re.findall(r"\{(\w+)\}", "" if is_jinja else template or "")}
        starts = {task.reply_start for task in tasks}
        return cls(
            system_prompt=systems.pop() if len(systems) == 1 else config.data.system_prompt,
            template=read_text(Path(template)) if template and is_jinja else template,
            is_jinja=is_jinja,
            columns=sorted(shown.intersection(map(str.lower, tasks[0].columns)) - {"prompt"}),
            spatial=all(task.spatial for task in tasks),
            actions=actions,
            reply_start=starts.pop() if len(starts) == 1 else "",
        )

    def task(self, row: Mapping[str, Any], live: bool = False) -> Task:
        """A row of `prompt`, `images` and other columns, read as a training row was."""
        if missing := sorted(set(self.columns).difference(map(str.lower, row))):
            raise InputError(f"The run's prompt template shows {missing[0]}. Pass it, as {missing[0]}=...")
        used = {"prompt", "images", "videos", "system", *re.findall(r"\w+", (self.template or "").lower())}
        if unused := [key for key in row if key.lower() not in used]:
            method = "reset" if live else "answer"
            raise InputError(f"{unused[0]} is no argument of `{method}`, and the run's template does not show it.")
        with TemporaryDirectory() as folder:
            template = self.template
            if self.is_jinja and template is not None:
                (file := Path(folder, "prompt.jinja")).write_text(template, encoding="utf-8")
                template = str(file)
            source = SourceConfig(
                path=FROM_PYTHON,
                layout="mmrl",
                system_prompt=self.system_prompt,
                prompt_template=template,
                spatial=self.spatial,
            )
            loaded = load_source(source, [row], live=live)
        if not loaded.tasks:
            raise InputError(loaded.problems[0].message.removeprefix("row 1: ").removesuffix(" Set data.media_dir."))
        return replace(loaded.tasks[0], reply_start=self.reply_start)
