"""Draws test and validation tasks at random, in whole units.

A unit's side is drawn from its own name, so it depends neither on the seed nor on what other rows there are.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import zip_longest
from operator import attrgetter

from mmrl.errors import InputError
from mmrl.grouping import Item, grouped
from mmrl.seeds import derive_seed, generator
from mmrl.types import Task

SourceOf = Callable[[Task], Hashable]
Units = Mapping[Task, str]

LEAST_VALIDATION, MOST_VALIDATION = 20, 100  # tasks. With fewer, a choice among checkpoints is mostly chance
_LEAST_VALIDATION_UNITS = 5
_OWN_SOURCE: SourceOf = attrgetter("source")


def hold_out(tasks: Sequence[Task], units: Units, share: float, source_of: SourceOf = _OWN_SOURCE) -> list[Task]:
    """The test tasks. A source that is so small that all its units draw one side gives one to the other."""
    sizes = Counter(units[task] for task in tasks)
    if len(sizes) < 2:
        raise InputError(
            "Nothing can be held out: the rows all share media, a prompt or a group. Give data.eval, "
            "or set eval.limit=0. If their pictures only look alike, set data.near_copies=false."
        )
    # A unit that holds most of the rows would leave little to train on.
    draws = {unit: 1.0 if 2 * size > len(tasks) else _draw("test", unit) for unit, size in sizes.items()}
    held = {unit for unit, draw in draws.items() if draw < share}
    by_source = [{units[task] for task in own} for own in grouped(tasks, source_of).values()]
    for own in (*by_source, set(sizes)):
        if len(own) > 1 and held.isdisjoint(own):
            held.add(min(own, key=draws.__getitem__))
        elif len(own) > 1 and own <= held:
            held.remove(max(own, key=draws.__getitem__))
    return [task for task in tasks if units[task] in held]


def validation_tasks(train: Sequence[Task], units: Units, share: float, most: int) -> list[Task]:
    """Whole units out of the training tasks, or none if they would be too few to choose a checkpoint on."""
    sizes, chosen, count = Counter(units[task] for task in train), set(), 0
    unscorable = {units[task] for task in train if task.trajectory or not task.settings.is_rewarded}
    kinds = {units[task]: task.settings.kind for task in train}
    drawn = sorted((_draw("validation", unit), unit) for unit in sizes.keys() - unscorable)
    for unit in _in_turn([unit for draw, unit in drawn if draw < share], kinds.__getitem__):
        if count + sizes[unit] <= min(most, MOST_VALIDATION, len(train) // 2):
            chosen.add(unit)
            count += sizes[unit]
    tasks = [task for task in train if units[task] in chosen]
    return tasks if can_choose_on(tasks, units) else []


def can_choose_on(tasks: Sequence[Task], units: Units) -> bool:
    return len(tasks) >= LEAST_VALIDATION and len({units[task] for task in tasks}) >= _LEAST_VALIDATION_UNITS


def at_most(limit: int, tasks: Sequence[Task], source_of: SourceOf = _OWN_SOURCE) -> list[Task]:
    """A fixed random choice of `limit` tasks, with one of each source first. Files are often sorted by label."""
    order: list[int] = generator("eval.limit").permutation(len(tasks)).tolist()
    firsts = set({source_of(tasks[index]): index for index in reversed(order)}.values())
    mixed = _in_turn(order, lambda index: tasks[index].settings.kind)
    chosen = sorted(mixed, key=lambda index: index not in firsts)[:limit]
    return [tasks[index] for index in sorted(chosen)]


def _in_turn(items: Sequence[Item], kind_of: Callable[[Item], str]) -> list[Item]:
    """One of each kind of task in turn, so that an environment's many seeds do not crowd out a small file's rows."""
    turns = zip_longest(*grouped(items, kind_of).values())
    return [item for turn in turns for item in turn if item is not None]


def _draw(purpose: str, unit: str) -> float:
    """Uniform in [0, 1)."""
    return derive_seed(purpose, unit) / 2**63
