"""When a video's frames are on screen, and which of them to show. All choices go by time, never by frame number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mmrl.errors import InputError
from mmrl.modalities.video.decoding import probe
from mmrl.types import Span, Video

_ROUNDING = 1e-6  # seconds. 3 * 0.1 and 3 / 10 are the same moment


@dataclass(frozen=True, eq=False)
class Timeline:
    """The times of a video's frames and the span that is shown, in seconds."""

    times: NDArray[np.float64]  # when each frame appears, in increasing order
    span: Span  # within the video, which runs from 0 to the end of its last frame

    @classmethod
    def of(cls, video: Video) -> Self:
        if isinstance(video.source, tuple):
            name = f"A video of {len(video.source)} frames"
            times = _listed_times(name, len(video.source), video.times)
            length = float(times[-1] + (times[-1] - times[-2] if len(times) > 1 else 1))
        else:
            index = probe(video.source)
            name, times, length = str(video.source), index.times, index.end
        start, end = video.span or (0.0, length)
        if not (math.isfinite(start) and math.isfinite(end) and max(start, 0) < min(end, length)):
            raise InputError(
                f"{name} lasts {length:g} s, so there is nothing to show from {start:g} to {end:g} s. "
                "Give a start within it and a later end."
            )
        return cls(times, (float(max(start, 0)), float(min(end, length))))

    def choose(self, count: int | None, fps: float, most: int) -> list[int]:
        """The numbers of the frames to show. One that stays on screen for long may be chosen more than once."""
        start, end = self.span
        asked = count or max(1, math.ceil(min((end - start - _ROUNDING) * fps, most + 1)))
        wanted = min(asked, most)
        first = self._on_screen(start)
        last = max(first, int(np.searchsorted(self.times, end - _ROUNDING)) - 1)
        if last - first < wanted:
            return list(range(first, last + 1))
        if count is None and asked <= most:
            moments = start + np.arange(wanted) / fps
        elif wanted == 1:
            moments = self.times[[first, last]].mean(keepdims=True)
        else:
            moments = np.linspace(self.times[first], self.times[last], wanted)
        return [min(self._on_screen(moment), last) for moment in moments]

    def shown_since(self, moment: float) -> float:
        """The time of the frame that is on screen at a moment."""
        return float(self.times[self._on_screen(moment)])

    def _on_screen(self, moment: float) -> int:
        return max(0, int(np.searchsorted(self.times, moment + _ROUNDING)) - 1)


def _listed_times(name: str, count: int, given: Sequence[float]) -> NDArray[np.float64]:
    if not count:
        raise InputError("A video's list of frames is empty. Add a frame or remove its row.")
    times = np.array(given or range(count), dtype=np.float64)
    if len(times) != count:
        raise InputError(f"{name} has {len(times)} times. Give one for each frame.")
    if not (np.isfinite(times).all() and times[0] >= 0 and (np.diff(times) > 0).all()):
        raise InputError(f"{name} has the times {list(given)}. Give seconds from 0 up, in increasing order.")
    return times
