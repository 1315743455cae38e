"""Tools for tests. Workers import this, so it imports no torch."""

import os
import time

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


def own(name):
    return f"{__file__}:{name}"
