"""An environment that answers every action with a new picture, and takes no time over it."""

import random

import PIL.Image

import mmrl


def picture(seed: int | str, size: int) -> PIL.Image.Image:
    """A square of 8 x 8 coloured blocks, which differs for each seed."""
    blocks = PIL.Image.frombytes("RGB", (8, 8), random.Random(seed).randbytes(8 * 8 * 3))
    return blocks.resize((size, size), PIL.Image.Resampling.NEAREST)


class Pictures(mmrl.Env):
    """A group starts from one picture. The later ones differ between its episodes if the task has `own_pictures`."""

    def __init__(self, size: int, instance: str) -> None:
        self.size, self.instance = size, instance

    def reset(self, task: mmrl.Task) -> PIL.Image.Image:
        self.task, self.turn = task, 0
        return picture(task.id, self.size)

    def step(self, action: mmrl.Action) -> mmrl.Transition:
        self.turn += 1
        owner = self.instance if self.task.columns["own_pictures"] else "all"
        return mmrl.Transition(picture(f"{self.task.id} {self.turn} {owner}", self.size))
