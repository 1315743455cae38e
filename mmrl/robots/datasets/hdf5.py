"""Numbers and frames from HDF5 files. Nothing that a file points to outside itself is read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from mmrl.errors import InputError
from mmrl.modalities.image import MAX_PIXELS, png_bytes
from mmrl.robots.datasets.files import File, natural
from mmrl.robots.datasets.frames import BLOCK_BYTES, BLOCKS, Frames

_MAX_NUMBERS = 50_000_000  # a small file can declare an array of any size
_MAX_LINKS = 8


@dataclass(frozen=True)
class Node:
    """A group or an array in an HDF5 file."""

    file: File
    stored: Any

    def find(self, path: str, links: int = 0) -> "Node | None":
        stored = self.stored.file if path.startswith("/") else self.stored
        for name in filter(None, path.split("/")):
            link = stored.get(name, getlink=True) if isinstance(stored, h5py.Group) else None
            if isinstance(link, h5py.HardLink):
                stored = stored[name]
            elif isinstance(link, h5py.ExternalLink):
                raise _outside(path)
            elif link and links < _MAX_LINKS and (target := Node(self.file, stored).find(link.path, links + 1)):
                stored = target.stored
            else:
                return None
        if isinstance(stored, h5py.Dataset) and (stored.is_virtual or stored.external):
            raise _outside(path)
        return Node(self.file, stored)

    def names(self, path: str = "") -> list[str]:
        """The names of a group's members, in natural order."""
        node = self.find(path)
        return sorted(node.stored, key=natural) if node and isinstance(node.stored, h5py.Group) else []

    def may_hold(self, path: str, is_wanted: Callable[[str], object] = bool) -> bool:
        """Whether a group has such a member, or is a link outside the file, which its episode will report."""
        try:
            return any(map(is_wanted, self.names(path)))
        except InputError:
            return True

    def attribute(self, name: str) -> str:
        return _text(self.stored.attrs.get(name, ""))

    def texts(self, path: str) -> list[str]:
        array = self._array(path)
        return [] if array is None else [_text(value) for value in array.ravel()]

    def numbers(self, path: str) -> NDArray[Any] | None:
        array = self._array(path)
        if array is not None and (array.dtype.kind not in "biuf" or not array.ndim):
            raise _not_numbers(path)
        return array

    def frames(self, path: str) -> Frames | None:
        if (node := self.find(path)) is None:
            return None
        stored = node.stored
        shape: tuple[int, ...] = getattr(stored, "shape", None) or ()
        if len(shape) != 4 or shape[3] != 3 or stored.dtype != np.uint8 or not 0 < shape[1] * shape[2] <= MAX_PIXELS:
            raise InputError(f"`{path}` does not hold RGB frames. Store them as uint8 [steps, height, width, 3].")
        # Compressed chunks span many steps, and all of them must be unpacked for any one.
        block = min(stored.chunks[0], BLOCK_BYTES // (3 * shape[1] * shape[2]) or 1) if stored.chunks else 1
        return Frames(_FrameSource(self.file, stored.name, block), range(shape[0]))

    def _array(self, path: str) -> NDArray[Any] | None:
        if (node := self.find(path)) is None:
            return None
        if not isinstance(node.stored, h5py.Dataset) or (node.stored.size or 0) > _MAX_NUMBERS:
            raise _not_numbers(path)
        return np.asarray(node.stored[()])


@contextmanager
def opened(file: File) -> Iterator[Node]:
    with h5py.File(file.path, "r", locking="best-effort") as stored:  # network file systems often have no locks
        yield Node(file, stored)


@dataclass(frozen=True, slots=True)
class _FrameSource:
    file: File
    path: str
    block: int

    def read(self, position: int) -> bytes:
        first = position - position % self.block
        pixels = self._block(first) if self.block == 1 else BLOCKS.get((self, first), lambda: self._block(first))
        return png_bytes(PIL.Image.fromarray(pixels[position - first]))

    def name(self, position: int) -> str:
        return f"{self.file.path} {self.path.lstrip('/')} frame {position}"

    def _block(self, first: int) -> NDArray[np.uint8]:
        with opened(self.file) as root:  # opening costs less than a PNG does, so no file is kept open
            if (node := root.find(self.path)) is None:
                raise KeyError(self.path)
            return np.asarray(node.stored[first : first + self.block])


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _outside(path: str) -> InputError:
    return InputError(f"`{path}` is a link to another file, which is not followed. Copy the data into this file.")


def _not_numbers(path: str) -> InputError:
    return InputError(f"`{path}` is not a row of numbers for each step. Store it as one array [steps, values].")
