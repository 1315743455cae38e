"""An environment of several turns that any policy can act in. Its workers import this, so it imports no torch."""

import random

import PIL.Image

import mmrl


class Slides(mmrl.Env):
    """Shows a new picture after any reply. Each depends on the reply, so a group's episodes part at once."""

    def __init__(self, side: int) -> None:
        self.side = side

    def reset(self, task: mmrl.Task) -> list[PIL.Image.Image | str]:
        return [self.draw(task.seed), "Describe each picture."]

    def step(self, action: mmrl.Action) -> mmrl.Transition:
        return mmrl.Transition(self.draw(action.text))

    def draw(self, seed: int | str) -> PIL.Image.Image:
        blocks = PIL.Image.frombytes("RGB", (8, 8), random.Random(seed).randbytes(8 * 8 * 3))
        return blocks.resize((self.side, self.side), PIL.Image.Resampling.NEAREST)
