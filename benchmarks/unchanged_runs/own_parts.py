"""A user's rewards, environment and parts of an algorithm, written as the released docs show them."""

import zlib

import mmrl


def _hash(text: str) -> float:
    return zlib.crc32(text.encode()) / 2**32


def coin(response: str) -> float:
    """Solves three responses in ten, so that some groups are mixed and some all wrong."""
    return float(_hash(response) < 0.3)


class Corridor(mmrl.Env):
    """Up to three steps of text, through states that recur. Some actions are invalid, and some have a reward."""

    def reset(self, task: mmrl.Task) -> str:
        self.room = 0
        return f"Door {task.seed % 3}."

    def step(self, action: mmrl.Action) -> mmrl.Transition:
        luck = _hash(action.text)
        if luck < 0.15:
            raise mmrl.InvalidAction("No.")
        if luck < 0.35:
            return mmrl.Transition(ending="failure")
        self.room += 1
        if self.room == 2:
            return mmrl.Transition(ending="success")
        return mmrl.Transition(f"Room {self.room}.", reward=0.25 * (luck > 0.7))

    def expert(self) -> str:
        return next(letter for letter in "abcdefgh" if _hash(letter) >= 0.35)


def advantage(rewards):
    return rewards - rewards.quantile(0.5)


def step_advantage(groups):
    return [[index - 1.5 for index, _ in enumerate(group.scored)] for group in groups]


def loss(inputs):
    return -inputs.advantages * inputs.log_probs + inputs.to_tokens(inputs.sum_by_sample(inputs.log_ratios)) ** 2


def aggregation(lengths):
    return [1 / (length + 1) / len(lengths) for length in lengths]


def sft(group):
    return 1 / (1 + group.solved)


def sampling(supplies, memory):
    memory["count"] = memory.get("count", 1) + 1
    return supplies.play(supplies.draw(memory["count"]), int(supplies.rng().integers(3, 6)))
