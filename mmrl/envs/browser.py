"""What browser environments share: a page, its screenshots, and the actions on it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mmrl.envs.base import Env
from mmrl.envs.chromium import capture, start_chromium
from mmrl.errors import InputError, InvalidAction
from mmrl.types import Command, Screenshot

if TYPE_CHECKING:
    from playwright.sync_api import Page

MAX_TYPED = 1000  # characters in one action
WAIT_SECONDS = 1.0
_KEYS = {
    **{key.lower(): key for key in ("Enter", "Tab", "Escape", "Backspace", "Delete", "Space", "Home", "End", "Insert")},
    **{key.lower(): key for key in ("PageUp", "PageDown", "Alt", "Shift", "Meta", *(f"F{n}" for n in range(1, 13)))},
    **{key.lower(): f"Arrow{key}" for key in ("Up", "Down", "Left", "Right")},
    "ctrl": "ControlOrMeta",
}
_CONTROLS = """() => [...document.querySelectorAll('body *')].flatMap(element => {
    const pointing = node => getComputedStyle(node).cursor === 'pointer';
    const box = element.getBoundingClientRect();
    const [x1, y1] = [Math.max(box.left, 0), Math.max(box.top, 0)];
    const [x2, y2] = [Math.min(box.right, innerWidth), Math.min(box.bottom, innerHeight)];
    if (x2 - x1 < 2 || y2 - y1 < 2) return [];
    const acts = element.matches('a[href], button, input, select, textarea, summary, [onclick], [contenteditable], '
        + '[role=button], [role=link], [role=tab], [role=checkbox], [role=menuitem], [role=option]')
        || (pointing(element) && !pointing(element.parentElement));
    return acts && element.contains(document.elementFromPoint((x1 + x2) / 2, (y1 + y2) / 2)) ? [[x1, y1, x2, y2]] : [];
})"""


class BrowserEnv(Env):
    """Base class of environments that show a Chromium page and act on it with mouse and keyboard."""

    page: "Page"

    def __init__(self, origins: Sequence[str], viewport: Sequence[int], scale: float) -> None:
        """Screenshots have `scale` pixels for each of the page's."""
        if len(viewport) != 2 or not all(isinstance(side, int) and 0 < side * scale <= 8192 for side in viewport):
            raise InputError("viewport must be [width, height], and at most 8192 pixels a side after scale.")
        self._viewport, self._scale = viewport, scale
        self._playwright, self._browser = start_chromium(origins)

    def _new_page(self, **settings: Any) -> "Page":
        """A page with cookies and storage of its own."""
        width, height = self._viewport
        return self._browser.new_context(
            viewport={"width": width, "height": height},
            device_scale_factor=self._scale,
            accept_downloads=False,
            reduced_motion="reduce",
            **settings,
        ).new_page()

    def final_view(self) -> Screenshot:
        return self._screenshot()

    def _screenshot(self) -> Screenshot:
        picture = capture(self.page)  # first, since it may wait
        marks = tuple(tuple(value * self._scale for value in box) for box in self.page.evaluate(_CONTROLS))
        return Screenshot(picture, marks)

    def click_command(self, selector: str) -> Command:
        """A click on the middle of an element, for an `expert` to return. It is not carried out."""
        if (box := self.page.locator(selector).first.bounding_box()) is None:
            raise InputError(f"the expert cannot click on {selector}, which is not visible.")
        x1, y1, width, height = (self._scale * value for value in (box["x"], box["y"], box["width"], box["height"]))
        return Command("click", {"point": (x1 + width / 2, y1 + height / 2)}, (x1, y1, x1 + width, y1 + height))

    def perform(self, command: Command) -> None:
        """Carries out a command on the page. Override it to add actions."""
        mouse, keyboard = self.page.mouse, self.page.keyboard
        x, y = self._on_page(command.arguments.get("point"))
        match command.name:
            case "click" | "right_click":
                mouse.click(x, y, button="left" if command.name == "click" else "right")
            case "double_click":
                mouse.dblclick(x, y)
            case "type":
                if len(command["text"]) > MAX_TYPED:
                    raise InvalidAction(f"Type at most {MAX_TYPED} characters at a time.")
                keyboard.type(command["text"])
            case "key":
                keyboard.press("+".join(map(_key, re.split(r"(?<=[^+])\+", command["key"]))))
            case "scroll":
                across, down = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}[command["direction"]]
                mouse.move(x, y)
                mouse.wheel(across * self._viewport[0] / 2, down * self._viewport[1] / 2)
                self.page.wait_for_timeout(150)  # the wheel returns before the page has moved
            case "drag":
                mouse.move(x, y)
                mouse.down()
                mouse.move(*self._on_page(command["to"]), steps=5)
                mouse.up()
            case "wait":
                self.page.wait_for_timeout(1000 * WAIT_SECONDS)
            case name if name != "finish":
                raise NotImplementedError(f"{type(self).__name__} lists the action {name}. Carry it out in perform.")

    def close(self) -> None:
        with suppress(Exception):  # it may be what has died
            self._browser.close()
        self._playwright.stop()

    def _on_page(self, point: Sequence[float] | None) -> tuple[float, float]:
        """A screenshot's point in page pixels, by default the middle."""
        x, y = (value / self._scale for value in point) if point else (side / 2 for side in self._viewport)
        return x, y


def _key(name: str) -> str:
    if name not in _KEYS and not re.fullmatch("[!-~]", name):
        raise InvalidAction(f"There is no key {name:.40}.")
    return _KEYS.get(name, name)
