"""Rows of recorded episodes: `steps`, each with a screenshot and the action that was taken on it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mmrl.columns import Row
from mmrl.data.finder import MediaFinder
from mmrl.errors import InputError, InvalidAction
from mmrl.modalities.image import image_size
from mmrl.rewards.verifiers.spatial import box_label
from mmrl.syntax.commands import SCREEN_ACTIONS, Screen, read_command
from mmrl.types import Observation, RecordedStep, Screenshot, Text
from mmrl.values import as_text, listed, structured, whole_text

MAX_STEPS = 1000
_IMAGE_KEYS, _ACTION_KEYS = ("image", "screenshot"), ("action", "actions")


def is_recorded(row: Row) -> bool:
    """Whether the row's `steps` are an episode's. Other data sets keep a worked solution under that key."""
    steps = structured(row.get("steps"))
    first = Row(steps[0] if isinstance(steps, list) and steps and isinstance(steps[0], Mapping) else {})
    return any(key in first for key in (*_IMAGE_KEYS, *_ACTION_KEYS))


def read_recording(row: Row, finder: MediaFinder) -> tuple[RecordedStep, ...]:
    if len(steps := structured(row.get("steps"))) > MAX_STEPS:
        raise InputError(f"it has {len(steps)} steps, and the limit is {MAX_STEPS}.")
    recording: list[RecordedStep] = []
    pointer: list[Any] = []
    for number, step in enumerate(steps, start=1):
        try:
            recording += _read_step(Row(step if isinstance(step, Mapping) else {}), finder, pointer)
        except (InputError, InvalidAction, ValueError) as error:
            raise InputError(f"step {number}: {error}") from None
    if not recording:
        raise InputError("its steps only move the pointer. Record an action.")
    return tuple(recording)


def _read_step(step: Row, finder: MediaFinder, pointer: list[Any]) -> Iterator[RecordedStep]:
    images = finder.find("image", step.get(step.first(_IMAGE_KEYS)))
    if len(images) != 1 or not (actions := listed(step.get(step.first(_ACTION_KEYS)))):
        raise InputError("give one `image` and its `action`.")
    text = whole_text(as_text(step.get("text") or step.get("current_task"))).strip()
    observation = Observation((Screenshot(images[0].source), *([Text(text)] if text else [])))
    screen, thought = Screen(image_size(images[0].source)), whole_text(as_text(step.get("thought"))).strip()
    for action in actions:
        box = structured(step.get("box"))
        if isinstance(action, Mapping) and "action_type" in action:
            action, box = _from_screen_agent(action, pointer)
            if action["action"] == "move":
                continue
        command = read_command(as_text(action), SCREEN_ACTIONS, screen)
        if box is not None and "point" in command.arguments:
            x1, y1, x2, y2 = box_label("point", box).box
            command = replace(command, target=(x1, y1, x2, y2))
        yield RecordedStep(observation, replace(command, thought=thought))


def _from_screen_agent(action: Mapping[str, Any], pointer: list[Any]) -> tuple[dict[str, Any], list[Any] | None]:
    """ScreenAgent's layout, in which `width` means x and `height` y. Its drags start wherever `pointer` was left."""

    def position(holder: Any, key: str) -> list[Any]:
        found = holder.get(key) if isinstance(holder, Mapping) else None
        return [found.get("width"), found.get("height")] if isinstance(found, Mapping) else []

    kind = str(action.get("mouse_action_type") or action.get("keyboard_action_type") or action["action_type"])
    area = action.get("clickable_area")
    point = position(action, "mouse_position")
    fields: dict[str, Any] = {"action": kind, "point": point or None}
    if kind == "click" and action.get("mouse_button") == "right":
        fields["action"] = "right_click"
    elif kind == "drag":
        fields, area = fields | {"point": list(pointer) or None, "to": point}, None
    elif kind.startswith("scroll_"):
        fields |= {"action": "scroll", "direction": kind.removeprefix("scroll_")}
    elif kind in ("text", "press"):
        fields |= {"action": "type" if kind == "text" else "key", "text": action.get("keyboard_text")}
        fields["key"] = action.get("keyboard_key") or action.get("keyboard_input")
    elif kind == "WaitAction":
        fields["action"] = "wait"
    pointer[:] = point or pointer
    return fields, position(area, "upper_left_position") + position(area, "lower_right_position") or None
