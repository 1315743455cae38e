"""A screen whose right action is always the same, so that a tiny model learns it in a few steps."""

import PIL.Image
import PIL.ImageDraw

import mmrl

BUTTON = (90, 30, 150, 70)


class Counter(mmrl.Env):
    def reset(self, task):
        self.seed, self.clicks = task.seed, 0
        return [self.draw(), "Press the button twice."]

    def step(self, action):
        x, y = action.command.arguments.get("point", (0, 0))
        self.clicks += BUTTON[0] <= x <= BUTTON[2] and BUTTON[1] <= y <= BUTTON[3]
        return mmrl.Transition(self.draw(), ending="success" if self.clicks == 2 else None)

    def expert(self):
        return mmrl.Command("click", {"point": (120, 50)}, target=BUTTON)

    def draw(self):
        image = PIL.Image.new("RGB", (180, 120), "white")
        draw = PIL.ImageDraw.Draw(image)
        draw.rounded_rectangle(BUTTON, 6, fill="lightsteelblue")
        draw.text((10, 10), f"Page {self.seed}, pressed {self.clicks} times", fill="black")
        return mmrl.Screenshot(image)
