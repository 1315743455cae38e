"""Small images and rows, for tests of how data is loaded."""

import io
import json

import PIL.Image

from mmrl.config.data import SourceConfig
from mmrl.data.sources import load_source
from mmrl.data.split import hold_out
from mmrl.data.units import find_units
from mmrl.types import Text


def picture(shade=0, size=(8, 4)):
    file = io.BytesIO()
    PIL.Image.new("RGB", size, (shade % 256, shade // 256, 0)).save(file, "PNG")
    return file.getvalue()


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def load(*rows, **settings):
    return load_source(SourceConfig(path="<python>:train", **settings), rows)


def task_of(row, **settings):
    loaded = load(row, **settings)
    assert not loaded.problems
    return loaded.tasks[0]


def problem_of(row, level="error", **settings):
    """The message of the row's one problem."""
    loaded = load(row, **settings)
    (problem,) = loaded.problems
    assert (problem.level, problem.row, len(loaded.tasks)) == (level, 1, level == "warning")
    assert problem.message.startswith("row 1: ")
    return problem.message


def shown(task):
    """Each turn as `role: text`, with # for an image."""
    return [
        f"{turn.role}: " + "".join(part.text if isinstance(part, Text) else "#" for part in turn.parts)
        for turn in task.turns
    ]


def held_out(tasks, share):
    """The training and the test tasks."""
    held = hold_out(tasks, find_units(tasks, near_copies=True), share)
    return [task for task in tasks if task not in set(held)], held
