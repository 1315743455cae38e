"""Rows of recorded episodes: `steps`, each with a screenshot and the action that was taken on it."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from mmrl.columns import Row
from mmrl.data.finder import MediaFinder
from mmrl.errors import InputError, InvalidAction
from mmrl.modalities.image import image_size
from mmrl.rewards.verifiers.spatial import box_label
from mmrl.syntax.commands import (
    ALL_ACTIONS,
    PHONE_ACTIONS,
    Screen,
    holds,
    pointer_after,
    read_command,
    scroll_direction,
)
from mmrl.types import Box, Command, Observation, RecordedStep, Screenshot, Text
from mmrl.values import as_text, listed, structured, whole_text

MAX_STEPS = 1000
_IMAGE_KEYS, _ACTION_KEYS = ("image", "screenshot"), ("action", "actions")
_UI_S1_KEY = "action_content"


def is_recorded(row: Row) -> bool:
    """Whether the row's `steps` are an episode's. Other data sets keep a worked solution under that key."""
    steps = structured(row.get("steps"))
    first = Row(steps[0] if isinstance(steps, list) and steps and isinstance(steps[0], Mapping) else {})
    return any(key in first for key in (*_IMAGE_KEYS, *_ACTION_KEYS, _UI_S1_KEY))


def read_recording(row: Row, finder: MediaFinder) -> tuple[RecordedStep, ...]:
    if len(steps := structured(row.get("steps"))) > MAX_STEPS:
        raise InputError(f"it has {len(steps)} steps, and the limit is {MAX_STEPS}.")
    recording: list[RecordedStep] = []
    pointer: list[Any] = []
    for number, fields in enumerate(steps, start=1):
        step = Row(fields if isinstance(fields, Mapping) else {})
        try:
            recording += [_read_ui_s1(step, finder)] if _UI_S1_KEY in step else _read_step(step, finder, pointer)
        except (InputError, InvalidAction, ValueError) as error:
            raise InputError(f"step {number}: {error}") from None
    if not recording:
        raise InputError("its steps only move the pointer. Record an action.")
    if row.get("is_successful") is False:
        finder.warnings.add("it is marked as not successful, and its actions count as the right ones all the same.")
    return tuple(recording)


def _read_step(step: Row, finder: MediaFinder, pointer: list[Any]) -> Iterator[RecordedStep]:
    """The steps on one screenshot. `pointer` is where the mouse is, and is kept up to date."""
    images = finder.find("image", step.get(step.first(_IMAGE_KEYS)))
    if len(images) != 1 or not (actions := listed(step.get(step.first(_ACTION_KEYS)))):
        raise InputError("give one `image` and its `action`.")
    text = whole_text(as_text(step.get("text") or step.get("current_task"))).strip()
    observation = Observation((Screenshot(images[0].source), *([Text(text)] if text else [])))
    size = image_size(images[0].source)
    for action in actions:
        box = structured(step.get("box"))
        if isinstance(action, Mapping) and "action_type" in action:
            action, box = _from_screen_agent(action, pointer)
            if action["action"] == "move":
                continue
        command = read_command(as_text(action), ALL_ACTIONS, Screen(size, pointer=tuple(pointer)))
        pointer[:] = pointer_after([command]) or pointer
        boxes = (_box(box),) if box is not None and "point" in command.arguments else ()
        yield RecordedStep(observation, replace(command, target=next(iter(boxes), None), thought=_thought(step)), boxes)


def _box(value: Any) -> Box:
    x1, y1, x2, y2 = box_label("point", value).box
    return x1, y1, x2, y2


def _thought(step: Row) -> str:
    return whole_text(as_text(step.get("thought"))).strip()


def _read_ui_s1(step: Row, finder: MediaFinder) -> RecordedStep:
    """UI-S1's layouts. Its evaluation rows have `check_options`, and its training rows do not."""
    images = finder.find("image", _rerooted(step.get(step.first(_IMAGE_KEYS)), finder.folder))
    if len(images) != 1 or not isinstance(action := structured(step.get(_UI_S1_KEY)), Mapping):
        raise InputError(f"give one `screenshot` and its `{_UI_S1_KEY}`.")
    command = read_command(as_text(action), PHONE_ACTIONS, Screen(image_size(images[0].source)))
    is_for_training = step.get("check_options") is None
    if is_for_training and action.get("action") == "swipe" and scroll_direction(command) in ("up", "down"):
        command = Command("swipe", {"point": command["to"], "to": command["point"]})  # it was the view's path
    own = structured(action.get("bbox") if is_for_training else step.get("check_options.candidate_bbox"))
    boxes = tuple(map(_box, [own] if is_for_training and own else listed(own)))
    holding = [box for box in boxes if "point" in command.arguments and holds(box, command["point"])]
    target = min(holding, key=lambda box: (box[2] - box[0]) * (box[3] - box[1]), default=None)
    command = replace(command, target=target, thought=_thought(step))
    return RecordedStep(Observation((Screenshot(images[0].source),)), command, boxes, on_phone=True)


def _rerooted(name: Any, folder: Path) -> Any:
    """For an absolute path of another machine, the file in `folder` that has the longest ending of that path."""
    if not (isinstance(name, str) and name.startswith("/")):
        return name
    parts = PurePosixPath(name).parts
    paths = [name, *(str(folder.absolute().joinpath(*parts[start:])) for start in range(1, len(parts)))]
    return next(filter(os.path.isfile, paths), name)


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
