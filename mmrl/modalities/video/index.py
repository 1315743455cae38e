"""What is known of a video file once its packets have been read. Headers lie, so none of it comes from their counts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Transpose


@dataclass(eq=False)
class Index:
    """Where a video file's frames and keyframes lie, and how to decode them upright."""

    stream: int  # among the container's
    stamps: NDArray[np.int64]  # each frame's presentation time in the stream's own ticks, in increasing order
    keys: NDArray[np.int64]  # the stamps at which decoding can start
    times: NDArray[np.float64]  # the stamps as seconds from the first
    end: float
    size: tuple[int, int]  # upright, in square pixels
    turn: Transpose | None  # what makes a decoded frame upright
    counted: bool  # decoded frames carry wrong stamps, so only counting from the first tells which is which
    suits_decord: bool  # until it is caught misreading the file

    @property
    def nbytes(self) -> int:
        return self.stamps.nbytes + self.keys.nbytes + self.times.nbytes + 1000  # the objects around the arrays

    def key_before(self, number: int) -> int:
        """The stamp from which to decode, to reach that frame."""
        return int(self.keys[max(0, int(np.searchsorted(self.keys, self.stamps[number], "right")) - 1)])
