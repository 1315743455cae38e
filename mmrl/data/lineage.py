"""The rows that a run and its ancestors have used, so that a branch tests on none of them."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

from mmrl.data.fingerprints import content_keys
from mmrl.types import Task


@dataclass(frozen=True)
class UsedRows:
    """Digests of their media, groups and text, which stay the same when a row moves or its template changes."""

    trained: Set[str] = frozenset()
    validated: Set[str] = frozenset()

    @classmethod
    def from_json(cls, sides: Mapping[str, Iterable[str]]) -> "UsedRows":
        return cls(**{side: frozenset(keys) for side, keys in sides.items()})

    def as_json(self) -> str:
        return json.dumps({side: sorted(keys) for side, keys in vars(self).items()})

    def with_tasks(self, trained: Iterable[Task], validated: Iterable[Task]) -> "UsedRows":
        def added(known: Set[str], tasks: Iterable[Task]) -> Set[str]:
            return known | {key for task in tasks for key in _keys(task)}

        return UsedRows(added(self.trained, trained), added(self.validated, validated))

    def __or__(self, other: "UsedRows") -> "UsedRows":
        return UsedRows(self.trained | other.trained, self.validated | other.validated)

    def trained_units(self, units: Mapping[Task, str]) -> set[str]:
        return _touched(units, self.trained)

    def used_units(self, units: Mapping[Task, str]) -> set[str]:
        return _touched(units, self.trained | self.validated)


NONE_USED = UsedRows()


def _touched(units: Mapping[Task, str], keys: Set[str]) -> set[str]:
    return {unit for task, unit in units.items() if not keys.isdisjoint(_keys(task))} if keys else set()


def _keys(task: Task) -> Iterator[str]:
    keys = [*content_keys(task), *([f"group {task.group}"] if task.group else [])]
    if not (task.media or task.has_env):  # its text key shows the template
        written = {name: value for name, value in task.columns.items() if name.lower() not in ("id", "split")}
        keys += [json.dumps(written, sort_keys=True, default=str)] if written else []
    return (hashlib.sha256(key.encode()).hexdigest()[:16] for key in keys)
