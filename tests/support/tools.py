"""Tools for tests. Workers import this, so it imports no torch."""

import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import PIL.Image

import mmrl


@mmrl.tool
def misbehave(how: str) -> str:
    """Goes wrong."""
    if how == "hang":
        time.sleep(3600)
    if how == "crash":
        os._exit(7)
    raise KeyError(how)


@mmrl.tool
async def echo(text: str, times: int = 1) -> str:
    """Says it again."""
    return text * times


@mmrl.tool
def paint(kind: str, task: mmrl.Task) -> list:
    """Draws."""
    frames = [PIL.Image.new("RGB", (40, 30), colour) for colour in ("red", "green", "blue")]
    return {"image": [task.id, frames[0]], "video": mmrl.Video(frames, times=(0, 0.5, 3)), "data": {"é": [1]}}[kind]


@mmrl.tool
def greet(name: str, greeting: str, times: int = 1) -> str:
    """Greets."""
    return f"{greeting} {name}" * times


@dataclass
class Counter:
    """Notes in the file `closings` the total of each instance that is closed."""

    closings: str
    step: int = 1

    def __post_init__(self):
        self.total = 0

    @mmrl.tool
    async def count(self, times: int = 1) -> int:
        """Counts on."""
        self.total += self.step * times
        return self.total

    @mmrl.tool
    def fail(self, how: str) -> str:
        """Goes wrong, or names a new temporary folder."""
        return tempfile.mkdtemp() if how == "litter" else misbehave(how)

    def close(self):
        with Path(self.closings).open("a") as file:
            file.write(f"{self.total}\n")


def own(name):
    return f"{__file__}:{name}"
