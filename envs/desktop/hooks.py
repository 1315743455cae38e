"""What mmrl must know about the window: how to reset it, how to tell success, and a way to solve it."""

import json
import sys
from pathlib import Path
from subprocess import PIPE

import mmrl


class PressButton(mmrl.Desktop):
    def __init__(self) -> None:
        super().__init__(size=(128, 128), settle=0)  # the app answers only once it has drawn
        app = Path(__file__).resolve().with_name("app.py")
        self.app = self.launch(sys.executable, app, stdin=PIPE, stdout=PIPE, text=True)

    def ask(self, line: object = "") -> dict:
        print(line, file=self.app.stdin, flush=True)
        return json.loads(self.app.stdout.readline())

    def setup(self, task: mmrl.Task) -> None:
        self.ask(task.seed)

    def success(self, task: mmrl.Task) -> bool:
        return self.ask()["pressed"]

    def expert(self) -> mmrl.Command:
        x1, y1, x2, y2 = self.ask()["box"]
        return mmrl.Command("click", {"point": ((x1 + x2) / 2, (y1 + y2) / 2)}, target=(x1, y1, x2, y2))
