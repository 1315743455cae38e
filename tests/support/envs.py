"""Environments for tests. Workers load this file by its path, so it imports nothing heavy."""

import contextlib
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import mmrl

COLOURS = {"red": (220, 20, 20), "blue": (20, 20, 220)}


def is_letter(text):
    """About a third of a random model's responses begin with one."""
    return text[:1].isascii() and text[:1].isalpha()


class Lock(mmrl.Env):
    """Three right answers in a row open it: a letter to red, and anything else to blue. It draws on one buffer.

    With `median_seconds`, an episode takes a log-normal time (sigma 1), however many steps it has.
    """

    def __init__(self, median_seconds=0):
        self.frame, self.median_seconds = np.zeros((32, 32, 3), np.uint8), median_seconds

    def reset(self, task):
        self.left = [["red", "blue", "red"], ["blue", "red", "blue"]][task.seed % 2]
        self.pause = self.median_seconds * random.lognormvariate(0, 1) / len(self.left)
        return self.show()

    def step(self, action):
        if is_letter(action.text) != (self.left.pop(0) == "red"):
            time.sleep(self.pause * (1 + len(self.left)))
            return mmrl.Transition(ending="failure")
        time.sleep(self.pause)
        return mmrl.Transition(self.show()) if self.left else mmrl.Transition(ending="success")

    def expert(self):
        return "a" if self.left[0] == "red" else "1"

    def show(self):
        self.frame[:] = COLOURS[self.left[0]]
        return [self.frame, self.left[0]]


class FirstTry(mmrl.Env):
    """A letter as the first action succeeds. Any other episode goes on until it is cut off."""

    def reset(self, task):
        self.steps = 0
        return "Start."

    def step(self, action):
        self.steps += 1
        return mmrl.Transition("Again.", ending="success" if self.steps == 1 and is_letter(action.text) else None)


class Twice(mmrl.Env):
    """Asks twice, and leaves the score to the rewards."""

    def reset(self, task):
        self.steps = 0
        return "Start."

    def step(self, action):
        self.steps += 1
        return mmrl.Transition("Again.") if self.steps == 1 else mmrl.Transition(ending="failure")


class Scripted(mmrl.Env):
    """A row's `do` says what goes wrong, and where. With `once`, a file, it goes wrong only the first time."""

    def __init__(self, log=None, instance=None):
        self.log, self.instance, self.kept, self.resets = log, instance, [], 0

    def reset(self, task):
        self.task, self.steps, self.resets = task, 0, self.resets + 1
        self.note("reset")
        if self.instance == "down":
            raise ConnectionRefusedError("the app is down")
        self.misbehave("reset")
        if task.columns.get("do") == "gpu":
            return f"On GPU {os.environ.get('CUDA_VISIBLE_DEVICES')}."
        return f"Start {self.resets if task.columns.get('do') == 'count' else task.seed}."

    def step(self, action):
        self.steps += 1
        self.note(f"step {action.text}")
        self.misbehave("step")
        if action.text == "refuse":
            raise mmrl.InvalidAction("Not that.")
        ending = self.task.columns.get("ending") if self.steps == self.task.columns.get("length", 2) else None
        return mmrl.Transition(f"Step {self.steps}.", self.task.columns.get("reward", 0), ending)

    def solved_at_reset(self):
        return self.task.columns.get("do") == "solved"

    def end_episode(self):
        self.note("end")

    def note(self, event):
        if self.log:
            with Path(self.log).open("a") as file:
                print(os.getpid(), self.instance, self.task.id, event, file=file)

    def misbehave(self, where):
        what, _, place = self.task.columns.get("do", "").partition(" in ")
        if place != where:
            return
        if once := self.task.columns.get("once"):
            try:
                Path(once).touch(exist_ok=False)
            except FileExistsError:
                return
        if what == "hang":
            time.sleep(600)
        elif what == "exit":
            os._exit(3)
        elif what == "raise":
            raise KeyError("oops")
        elif what == "leak":
            self.kept.append(np.ones(10 << 20, np.uint8))
        elif what == "spawn":
            subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"], start_new_session=True)
        elif what == "await":  # until every other episode has ended
            while Path(self.log).read_text().count(" end\n") < self.task.columns["others"]:
                time.sleep(0.01)


class Returns(mmrl.Env):
    def __init__(self, outcome):
        self.outcome = outcome

    def reset(self, task):
        return "Start."

    def step(self, action):
        return mmrl.Transition(**self.outcome) if isinstance(self.outcome, dict) else self.outcome


class Waiting(mmrl.Env):
    """Episodes of two steps. In the very first, the second waits for a file that names a policy's version."""

    def __init__(self, run, version):
        self.run, self.version = Path(run), version

    def reset(self, task):
        self.steps = 0
        return f"Start {task.seed}."

    def step(self, action):
        self.steps += 1
        if self.steps == 2:
            return mmrl.Transition(ending="failure")
        if (self.run / ".version-0").exists():  # the checks before training are over
            with contextlib.suppress(FileExistsError):
                (self.run / ".first").touch(exist_ok=False)
                while not (self.run / f".version-{self.version}").exists():
                    time.sleep(0.01)
        return mmrl.Transition("Go on.")
