"""Randomness as a pure function of where it is used, so that a resumed run needs no saved generator."""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on every part of `key`, and on nothing else."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1


def generator(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))


def sample(items: Sequence[Item], count: int, *key: int | str) -> list[Item]:
    """A random choice of at most `count` items, in their original order."""
    return [items[index] for index in sorted(generator(*key).permutation(len(items))[:count])]
