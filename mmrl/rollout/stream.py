"""Groups that are played while the policy is updated.

More are under way than a step needs. It takes the first to finish, and the rest go on under the next weights (after
APRIL). It also waits for those that would be too old by the next step, so none is dropped, and slow tasks count as
much as quick ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mmrl.rollout.driver import Driver, held_by
from mmrl.rollout.round import Play
from mmrl.types import Action, Group, Task


@dataclass
class _Own:
    """A group that this rank plays."""

    group: Group
    plays: list[Play]
    since: int | None = None  # the policy's version at its first action

    @property
    def is_over(self) -> bool:
        return all(play.is_over for play in self.plays)


class Stream:
    def __init__(self, driver: Driver, staleness: int) -> None:
        assert driver.player.background is not None
        self._driver, self._background, self._staleness = driver, driver.player.background, staleness
        self._ranks = driver.ranks
        self.unfinished: dict[int, Task] = {}  # of all ranks, by a number that counts from 1
        self._own: dict[int, _Own] = {}
        self._begun = self._version = 0

    def refresh(self, version: int) -> None:
        self._driver.sampler.refresh()
        self._version = version

    def begin(self, tasks: Sequence[Task], size: int, limit: int, seed: int) -> None:
        numbers = range(self._begun + 1, self._begun + 1 + len(tasks))
        self.unfinished.update(zip(numbers, tasks, strict=True))
        self._begun += len(tasks)

        def begin_own() -> None:
            share = self._this_ranks(numbers)
            own = {n: _Own(*self._driver.begin(self.unfinished[n], size, limit, seed, n)) for n in share}
            for number, begun in own.items():
                for play in begun.plays:
                    play.place = number
            self._own |= own
            self._background.add([begun.plays for begun in own.values()], self._act)

        self._ranks.each(begin_own)

    def take(self, count: int, progress: float) -> list[Group]:
        """So many scored groups, and more only if more are due."""
        share = len(self._this_ranks(list(self.unfinished)[:count]))
        shares = self._ranks.each(lambda: self._take_own(share, progress), held_by(list(self.unfinished.values())))
        taken = dict(sorted(pair for own in shares for pair in own.items()))
        for number in taken:
            del self.unfinished[number]
        return list(taken.values())

    def _take_own(self, count: int, progress: float) -> dict[int, Group]:
        oldest = self._version - self._staleness
        due = [number for number, own in self._own.items() if own.since is not None and own.since <= oldest]

        def finished() -> list[int]:
            return [number for number, own in self._own.items() if own.is_over]

        self._background.wait_until(lambda: len(over := finished()) >= count and set(due) <= set(over))
        chosen = list(dict.fromkeys(due + finished()))[: max(count, len(due))]
        groups = self._driver.score([self._own.pop(number).group for number in chosen], progress)
        return dict(zip(chosen, groups, strict=True))

    def _act(self, plays: Sequence[Play]) -> list[Action]:
        for own in (self._own[play.place] for play in plays):
            own.since = self._version if own.since is None else own.since
        return self._driver.act(plays)

    def _this_ranks(self, numbers: Sequence[int]) -> list[int]:
        return [number for number in numbers if (number - 1) % self._ranks.count == self._ranks.number]
