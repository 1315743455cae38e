"""Stands between the user's own reward and the made-up responses that mmrl tries it on."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from mmrl.log import log
from mmrl.rewards.functions import Outcome, RewardFunction, Score
from mmrl.types import Episode, Task

Tokenize = Callable[[str], tuple[int, ...]]


@dataclass(frozen=True)
class Probing:
    """What all of a run's own rewards share when they are probed."""

    tokenize: Tokenize | None = None
    counts: Counter[str] = field(default_factory=Counter)  # by reward, whatever sources it serves


class OwnReward:
    """A reward that may cost money or read token ids. Its probes are announced, limited and given real ids."""

    def __init__(self, function: RewardFunction, most_probes: int | None, probing: Probing) -> None:
        self.name, self._function, self._most = function.name, function, most_probes
        self._tokenize = probing.tokenize if function.reads_tokens else None
        self._probes = probing.counts

    @property
    def is_spent(self) -> bool:
        """Whether it has refused a probe, as it then does all that follow."""
        return self._most is not None and self._probes[self.name] > self._most

    def check(self, task: Task) -> None:
        self._function.check(task)

    def score(self, episodes: Sequence[Episode], progress: float | None) -> list[Outcome]:
        if not any(episode.is_probe for episode in episodes):
            return self._function.score(episodes, progress)
        if not self._probes[self.name] and self._most != 0:
            limit = (
                "To limit them, set `probes` in its entry" if self._most is None else f"It gets {self._most} at most"
            )
            log.info(
                f"Trying the reward {self.name} on made-up responses: a few hundred now, and a few for each test task "
                f"at the end. {limit}."
            )
        self._probes[self.name] += len(episodes)
        if self.is_spent:
            return [Score(None)] * len(episodes)
        return self._function.score(list(map(self._with_ids, episodes)), progress)

    def _with_ids(self, probe: Episode) -> Episode:
        if self._tokenize is None:
            return probe
        (step,) = probe.steps
        return replace(probe, steps=[replace(step, action=replace(step.action, tokens=self._tokenize(probe.response)))])
