"""MiniWoB++'s pages, by Shi, Liu and others, as the `miniwob` package ships them."""

import re
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

from mmrl.envs.browser import BrowserEnv
from mmrl.envs.chromium import SETUP
from mmrl.errors import InputError, suggest
from mmrl.types import Command, Task

# A page's timer would fail a policy for being slow. Infinity would end the episode at once.
_START = """async seed => {
    core.endEpisode(0);
    document.activeElement.blur();
    document.documentElement.style.overflowX = 'hidden';  // the reward and a clock lie to the right
    if (window.jQuery) jQuery.fx.off = true;
    core.EPISODE_MAX_TIME = 2 ** 31 - 1;
    Math.seedrandom(seed);
    core.setDataMode('train');
    core.startEpisodeReal();
    while (!WOB_TASK_READY) await new Promise(resolve => setTimeout(resolve, 10));
    scrollTo(0, scrollY);  // a dialog takes the focus while it is still wider than the task
    const said = core.getUtterance();
    return said.utterance ?? said;
}"""

# For each page that has an expert: the fields that take the instruction's quoted words, and what to click last.
# Clicks and typing leave no trace on these pages, so they need not be loaded again for each episode.
_FORMS: dict[str, tuple[tuple[str, ...], str]] = {
    "click-test": ((), "#subbtn"),
    "click-test-2": ((), "#subbtn"),
    "click-option": ((), "#subbtn"),
    "click-dialog": ((), "button.ui-button"),
    "focus-text": ((), "#tt"),
    "focus-text-2": ((), "#tt{digit}"),
    "enter-text": (("tt",), "#subbtn"),
    "enter-text-dynamic": (("tt",), "#subbtn"),
    "enter-password": (("password", "verify"), "#subbtn"),
    "login-user": (("username", "password"), "#subbtn"),
}


class MiniWob(BrowserEnv):
    """One MiniWoB++ page, seeded by the task. The page gives the instruction and decides success."""

    def __init__(self, page: str = "click-test", scale: float = 1, settle: float = 0) -> None:
        """A row's own `page` column takes the place of `page`. `settle` is in seconds after each action."""
        if (package := find_spec("miniwob")) is None or package.origin is None:
            raise InputError(f"MiniWoB++ is not installed. {SETUP}")
        self._files = {file.stem: file for file in Path(package.origin).with_name("html").glob("miniwob/*.html")}
        self._default = self._known(page)
        self._loaded, self._reusable = "", False
        super().__init__(origins=[], viewport=(160, 210), scale=scale, settle=settle)
        self.page = self._new_page()

    def reset(self, task: Task) -> list[object]:
        self.task = task
        name = self._known(task.columns.get("page") or self._default)
        if name != self._loaded or not self._reusable:
            self.page.goto(self._files[name].as_uri())
            self._loaded, self._reusable = name, name in _FORMS
        self.page.mouse.move(0, 0)  # or whatever it was left over would be highlighted
        self._instruction = self.page.evaluate(_START, task.seed)
        return [self._screenshot(), self._instruction]

    def perform(self, command: Command) -> None:
        self._reusable &= command.name in ("click", "type")
        super().perform(command)

    def success(self, task: Task) -> bool:
        # The raw reward, since the other falls with time.
        return bool(self.page.evaluate("WOB_DONE_GLOBAL && WOB_RAW_REWARD_GLOBAL >= 1"))

    def _has_failed(self) -> bool:
        return bool(self.page.evaluate("WOB_DONE_GLOBAL && !(WOB_RAW_REWARD_GLOBAL >= 1)"))

    def expert(self) -> Command | None:
        if self._loaded not in _FORMS:
            return None
        if self._loaded == "click-option":
            option = f'label:text-is("{self._instruction.split()[1]}") input'
            if not self.page.locator(option).first.is_checked():
                return self.click_command(option)
        fields, last = _FORMS[self._loaded]
        for field, text in zip(fields, cycle(self._instruction.split('"')[1::2])):
            if not self.page.input_value(f"#{field}"):
                is_focused = self.page.evaluate("document.activeElement.id") == field
                return Command("type", {"text": text}) if is_focused else self.click_command(f"#{field}")
        return self.click_command(last.format(digit=re.sub(r"\D", "", self._instruction)))

    def _known(self, name: object) -> str:
        if (name := str(name).strip()) not in self._files:
            raise InputError(f"MiniWoB++ has no page {name}. {suggest(name, self._files)}")
        return name
