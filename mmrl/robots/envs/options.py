"""Checks the options that simulators have in common."""

from collections.abc import Sequence

from mmrl.errors import InputError, suggest


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and not (type(count) is int and count > 0):
            raise InputError(f"the option {name} is {count!r}. Give a whole number above 0.")


def chosen_cameras(wanted: Sequence[str] | None, known: Sequence[str]) -> list[str]:
    """The names of the `wanted` cameras, or by default of all the `known` ones."""
    names = list(dict.fromkeys(known if wanted is None else [wanted] if isinstance(wanted, str) else wanted))
    if not names and wanted is None:
        raise InputError("this task has no camera. Choose another.")
    for name in names:
        if name not in known:
            raise InputError(f"there is no camera {name}. {suggest(str(name), known)}")
    return names
