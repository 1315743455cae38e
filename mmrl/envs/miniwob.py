"""MiniWoB++'s pages, by Shi, Liu and others, as the `miniwob` package ships them."""

from importlib.util import find_spec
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
    const said = core.getUtterance();
    return said.utterance ?? said;
}"""

# These have an expert. Clicks and typing leave no trace on them, so they need not be loaded again for each episode.
_SIMPLE = ("click-test", "click-test-2", "click-option", "enter-text")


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
            self._loaded, self._reusable = name, name in _SIMPLE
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
        if self._loaded == "click-option":
            option = f'label:text-is("{self._instruction.split()[1]}") input'
            if not self.page.locator(option).first.is_checked():
                return self.click_command(option)
        elif self._loaded == "enter-text":
            if not self.page.evaluate("document.activeElement.id === 'tt'"):
                return self.click_command("#tt")
            if not self.page.input_value("#tt"):
                return Command("type", {"text": self._instruction.split('"')[1]})
        elif self._loaded not in _SIMPLE:
            return None
        return self.click_command("#subbtn")

    def _known(self, name: object) -> str:
        if (name := str(name).strip()) not in self._files:
            raise InputError(f"MiniWoB++ has no page {name}. {suggest(name, self._files)}")
        return name
