"""The table of how each dialect spells each action on a screen. Reading, writing and the prompt all follow from it.

Sources: Qwen3-VL's `cookbooks/utils/agent_function_call.py`, UI-TARS's prompts (Qin et al. 2025), UI-S1 (Lu et al.
2025), and pyautogui with the `mobile` and `computer` modules of Aguvis (Xu et al. 2024).
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mmrl.config.tasks import Syntax

# Parameters that stand for no argument of their own. A positive amount scrolls up, or right.
AMOUNTS = {"vertical": ("up", "down"), "horizontal": ("right", "left")}
PRESSES, UNUSED = "presses", ""
PYTHON_MODULES = ("pyautogui", "mobile", "computer")


@dataclass(frozen=True, eq=False)
class Form:
    """One dialect's spelling of an action."""

    name: str
    # Each parameter, in order, with the argument that it gives. Several may make up one, and `*name` takes the rest.
    parameters: Mapping[str, str] = field(default_factory=dict)
    implies: Mapping[str, str] = field(default_factory=dict)  # arguments that the name alone gives
    only: Mapping[str, str] = field(default_factory=dict)  # patterns that arguments must fit to be written so
    defaults: Mapping[str, Any] = field(default_factory=dict)  # written for what the dialect never leaves out
    at_pointer: bool = False  # without a point, it acts where the mouse is

    @property
    def is_python(self) -> bool:
        """Whether it takes arguments by position, and fractions as shares of the screen."""
        return "." in self.name


def _qwen_mouse(name: str, **parameters: str) -> Form:
    return Form(name, {"coordinate": "point", **parameters, "text": "hold"}, at_pointer=True)


def _python_mouse(name: str, *others: str) -> Form:
    named = {other: other if other in ("button", "clicks") else UNUSED for other in others}
    return Form(f"pyautogui.{name}", _XY | named, at_pointer=True)


_XY, _BOX, _COORDINATE = {"x": "point", "y": "point"}, {"start_box": "point"}, {"coordinate": "point"}
_BOXES, _COORDINATES = _BOX | {"end_box": "to"}, _COORDINATE | {"coordinate2": "to"}
_QWEN_TYPE = Form("type", {"text": "text"})
_QWEN_WAIT = Form("wait", {"time": "seconds"}, defaults={"seconds": 1})
_QWEN_ENDS = [Form("terminate", {"status": "status"}, defaults={"status": "success"}), Form("answer", {"text": "text"})]

# An action is written in the first of a dialect's forms that can say it, and read in any form of any dialect.
FORMS: Mapping[str, Mapping[str, list[Form]]] = {
    "click": {
        "ui_tars": [Form("click", _BOX)],
        "mobile_use": [Form("click", _COORDINATE)],
        "computer_use": [_qwen_mouse("left_click")],
        "pyautogui": [_python_mouse("click", "clicks", "interval", "button"), _python_mouse("leftClick", "interval")],
    },
    "double_click": {
        "ui_tars": [Form("left_double", _BOX)],
        "computer_use": [_qwen_mouse("double_click")],
        "pyautogui": [_python_mouse("doubleClick", "interval", "button")],
    },
    "triple_click": {
        "computer_use": [_qwen_mouse("triple_click")],
        "pyautogui": [_python_mouse("tripleClick", "interval", "button"), Form("computer.triple_click", _XY)],
    },
    "right_click": {
        "ui_tars": [Form("right_single", _BOX)],
        "computer_use": [_qwen_mouse("right_click")],
        "pyautogui": [_python_mouse("rightClick", "interval")],
    },
    "middle_click": {
        "computer_use": [_qwen_mouse("middle_click")],
        "pyautogui": [_python_mouse("middleClick", "interval")],
    },
    "move": {
        "ui_tars": [Form("hover", _BOX)],
        "computer_use": [Form("mouse_move", _COORDINATE)],
        "pyautogui": [Form("pyautogui.moveTo", _XY | {"duration": UNUSED})],
    },
    "long_press": {
        "ui_tars": [Form("long_press", _BOX | {"time": "seconds"})],
        "mobile_use": [Form("long_press", _COORDINATE | {"time": "seconds"}, defaults={"seconds": 1})],
        "pyautogui": [Form("mobile.long_press", _XY | {"duration": "seconds"})],
    },
    "drag": {
        "ui_tars": [Form("drag", _BOXES)],
        "computer_use": [
            Form("left_click_drag", {"coordinate": "to"}, at_pointer=True),
            Form("left_click_drag", _COORDINATES),
            Form("left_click_drag", {"start_coordinate": "point", "coordinate": "to"}),
        ],
        "pyautogui": [Form("pyautogui.dragTo", {"x": "to", "y": "to", "duration": UNUSED}, at_pointer=True)],
    },
    "scroll": {
        "ui_tars": [Form("scroll", {"direction": "direction"} | _BOX)],
        "computer_use": [_qwen_mouse("scroll", pixels="vertical"), _qwen_mouse("hscroll", pixels="horizontal")],
        "pyautogui": [
            Form("pyautogui.scroll", {"clicks": "vertical"} | _XY, at_pointer=True),
            Form("pyautogui.hscroll", {"clicks": "horizontal"} | _XY, at_pointer=True),
            Form("pyautogui.vscroll", {"clicks": "vertical"} | _XY, at_pointer=True),
        ],
    },
    "swipe": {
        "ui_tars": [Form("scroll", _BOXES)],
        "mobile_use": [Form("swipe", _COORDINATES)],
        "pyautogui": [Form("mobile.swipe", {"from_coord": "point", "to_coord": "to", "duration": UNUSED})],
    },
    "type": {
        "ui_tars": [Form("type", {"content": "text"})],
        "mobile_use": [_QWEN_TYPE],
        "computer_use": [_QWEN_TYPE],
        "pyautogui": [
            Form("pyautogui.write", {"message": "text", "interval": UNUSED}),
            Form("pyautogui.typewrite", {"message": "text", "interval": UNUSED}),
        ],
    },
    "key": {
        "ui_tars": [Form("hotkey", {"key": "key"}), Form("press", {"key": "key"})],
        "mobile_use": [Form("key", {"text": "key"})],
        "computer_use": [Form("key", {"keys": "key"})],
        "pyautogui": [
            Form("pyautogui.press", {"keys": "key", "presses": PRESSES, "interval": UNUSED}, only={"key": r".[^+]*"}),
            Form("pyautogui.hotkey", {"*keys": "key"}),
        ],
    },
    "button": {
        "ui_tars": [Form("press_back", implies={"button": "back"}), Form("press_home", implies={"button": "home"})],
        "mobile_use": [Form("system_button", {"button": "button"})],
        "pyautogui": [Form("mobile.back", implies={"button": "back"}), Form("mobile.home", implies={"button": "home"})],
    },
    "open": {
        "ui_tars": [Form("open_app", {"app_name": "text"})],
        "mobile_use": [Form("open", {"text": "text"})],
        "pyautogui": [Form("mobile.open_app", {"app_name": "text"})],
    },
    "wait": {
        "ui_tars": [Form("wait")],
        "mobile_use": [_QWEN_WAIT],
        "computer_use": [_QWEN_WAIT],
        "pyautogui": [
            Form("mobile.wait", {"seconds": "seconds"}, defaults={"seconds": 1}),
            Form("time.sleep", {"seconds": "seconds"}),
        ],
    },
    "finish": {
        "ui_tars": [Form("call_user", implies={"status": "failure"}), Form("finished", {"content": "text"})],
        "mobile_use": _QWEN_ENDS,
        "computer_use": _QWEN_ENDS,
        "pyautogui": [
            Form("computer.terminate", {"status": "status", "answer": "text"}, defaults={"status": "success"}),
            Form("mobile.terminate", {"status": "status"}),
        ],
    },
}

Notation = Literal["json", "action_tags", "tool_json", "tool_xml", "keywords", "python"]


@dataclass(frozen=True)
class Dialect:
    """A value of `env.syntax`: whose names an action has, and the notation of its call."""

    vocabulary: str  # a column of `FORMS`
    notation: Notation
    reply: str  # a thought and a call together
    # For an action that the dialect lacks: its parameters for arguments, where it has other names for them.
    parameters: Mapping[str, str] = field(default_factory=dict)

    @property
    def thinks_in_tags(self) -> bool:
        return self.reply.startswith("<think>")


_QWEN_REPLY, _QWEN_POINTS = "Action: {thought}\n{call}", {"point": "coordinate", "to": "coordinate2"}
_THOUGHT_AND_ACTION = "Thought: {thought}\nAction: {call}"
DIALECTS: Mapping[Syntax, Dialect] = {
    "json": Dialect("mmrl", "json", "<think>{thought}</think>{call}"),
    "ui_tars": Dialect(
        "ui_tars", "keywords", _THOUGHT_AND_ACTION, {"point": "start_box", "to": "end_box", "text": "content"}
    ),
    "computer_use": Dialect("computer_use", "tool_json", _QWEN_REPLY, _QWEN_POINTS),
    "computer_use_xml": Dialect("computer_use", "tool_xml", _QWEN_REPLY, _QWEN_POINTS),
    "mobile_use": Dialect("mobile_use", "tool_json", _QWEN_REPLY, _QWEN_POINTS),
    "mobile_use_xml": Dialect("mobile_use", "tool_xml", _QWEN_REPLY, _QWEN_POINTS),
    "ui_s1": Dialect("mobile_use", "action_tags", "<think>\n{thought}\n</think>\n{call}", _QWEN_POINTS),
    "pyautogui": Dialect("pyautogui", "python", _THOUGHT_AND_ACTION),
}
