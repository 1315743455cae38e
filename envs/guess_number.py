"""A text game of several steps.

mmrl check image_qa env=envs/guess_number.py:GuessNumber rewards=[success] env.max_steps=4
"""

import random
import re

import mmrl


class GuessNumber(mmrl.Env):
    def __init__(self, highest: int = 9) -> None:
        self.highest = highest

    def reset(self, task: mmrl.Task) -> str:
        self.secret = random.Random(task.seed).randint(1, self.highest)
        self.low, self.high = 1, self.highest
        return f"Guess my number, from 1 to {self.highest}."

    def step(self, action: mmrl.Action) -> mmrl.Transition:
        numbers = re.findall("[0-9]{1,9}", action.text)
        if len(numbers) != 1:
            raise mmrl.InvalidAction("Reply with one number.")
        guess = int(numbers[0])
        if guess == self.secret:
            return mmrl.Transition(ending="success")
        if guess < self.secret:
            self.low = max(self.low, guess + 1)
            return mmrl.Transition("Higher.")
        self.high = min(self.high, guess - 1)
        return mmrl.Transition("Lower.")

    def expert(self) -> str:
        return str((self.low + self.high) // 2)
