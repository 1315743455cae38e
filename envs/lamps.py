"""A screen that needs no browser, with an action of its own.

mmrl check gui_agent env=envs/lamps.py:Lamps env.max_steps=4
"""

import random

import PIL.Image
import PIL.ImageDraw

import mmrl

LAMPS = [(x, y, x + 48, y + 48) for y in (8, 72) for x in (8, 72)]


class Lamps(mmrl.Env):
    actions = {"click": mmrl.Env.actions["click"], "invert": {}}  # noqa: RUF012

    def reset(self, task: mmrl.Task) -> list[mmrl.Screenshot | str]:
        chance = random.Random(task.seed)
        self.lit = set(chance.sample(LAMPS, chance.randint(1, 4)))
        return [self.draw(), "Switch every lamp off."]

    def step(self, action: mmrl.Action) -> mmrl.Transition:
        if action.command.name == "invert":
            self.lit ^= set(LAMPS)
        else:
            x, y = action.command["point"]
            self.lit ^= {lamp for lamp in LAMPS if lamp[0] <= x <= lamp[2] and lamp[1] <= y <= lamp[3]}
        return mmrl.Transition(self.draw(), ending=None if self.lit else "success")

    def expert(self) -> mmrl.Command:
        if len(self.lit) > 2:
            return mmrl.Command("invert")
        x1, y1, x2, y2 = lamp = min(self.lit)
        return mmrl.Command("click", {"point": ((x1 + x2) / 2, (y1 + y2) / 2)}, target=lamp)

    def draw(self) -> mmrl.Screenshot:
        image = PIL.Image.new("RGB", (128, 128), "white")
        for lamp in LAMPS:
            PIL.ImageDraw.Draw(image).ellipse(lamp, fill="gold" if lamp in self.lit else "grey")
        return mmrl.Screenshot(image, marks=LAMPS)
