"""Whatever an environment returns, as an observation that can no longer change."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from mmrl.errors import InputError
from mmrl.modalities.image import image_digest, load_image, png_bytes
from mmrl.modalities.video import video_digest
from mmrl.syntax.commands import encodable
from mmrl.types import Camera, Image, Observation, Part, RobotState, Screenshot, Text, Values, Video


def as_observation(seen: Any) -> Observation:
    """Images are copied, since environments draw on one buffer, or save to one file, at every step."""
    if isinstance(seen, Observation):
        return replace(seen, parts=tuple(map(_part, seen.parts)))
    return Observation(tuple(map(_part, seen if isinstance(seen, list | tuple) else [seen])))


def _part(part: Any) -> Part:
    if isinstance(part, str | Text):
        return Text(encodable(part if isinstance(part, str) else part.text))
    if isinstance(part, PIL.Image.Image | np.ndarray):
        return Image(_pixels(part))
    if isinstance(part, Screenshot):
        marks = tuple((float(x1), float(y1), float(x2), float(y2)) for x1, y1, x2, y2 in part.marks)
        if any(x2 < x1 or y2 < y1 for x1, y1, x2, y2 in marks):
            raise InputError("a screenshot's marks must be boxes, (x1, y1, x2, y2).")
        return Screenshot(_pixels(part.source), marks)
    if isinstance(part, Camera):
        return Camera(_pixels(part.source), str(part.name))
    if isinstance(part, RobotState):
        return RobotState(_numbers(part.values))
    if isinstance(part, Image):
        return Image(_pixels(part.source))
    if isinstance(part, Video):
        return _video(part)
    raise InputError(f"an observation holds {part!r:.60}. Give text, an Image, a Screenshot or a list of those.")


def _video(video: Video) -> Video:
    """Its source may be a file's name, or frames in any form that an image may have."""
    source: Any = video.source
    if isinstance(source, list | tuple | np.ndarray):
        return replace(video, source=tuple(map(_frame, source)), times=tuple(map(float, video.times)))
    return replace(video, source=Path(source) if isinstance(source, str) else source)


def _frame(frame: Any) -> Image:
    """Files are left unread, since few of a long video's frames will be shown."""
    source = frame.source if isinstance(frame, Image) else frame
    if isinstance(source, np.ndarray | PIL.Image.Image):
        return Image(_pixels(source))
    return Image(Path(source) if isinstance(source, str) else source)


def _numbers(given: Any) -> Values:
    try:
        values = np.array(given, np.float32)
        if values.ndim == 1 and np.isfinite(values).all():
            return values
    except (TypeError, ValueError):
        pass
    raise InputError(f"a RobotState holds {given!r:.80}. Give a flat list of finite numbers.")


def _pixels(source: Any) -> bytes:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim not in (2, 3) or source.shape[2:] not in ((), (3,), (4,)):
            raise InputError(f"an image must be uint8 [height, width, 3], not {source.dtype} {list(source.shape)}.")
        source = PIL.Image.fromarray(source)
    if isinstance(source, PIL.Image.Image):
        return png_bytes(load_image(source))
    source = Path(source) if isinstance(source, str) else source
    load_image(source)  # so that a damaged one is its environment's fault, and does not stop the trainer
    return source if isinstance(source, bytes) else bytes(source.read_bytes())


def observation_digest(observation: Observation) -> str:
    def content(part: Part) -> object:
        if isinstance(part, RobotState):
            return part.values.tobytes()
        if isinstance(part, Video):
            return video_digest(part), part.span, part.times, part.frames
        return image_digest(part.source) if isinstance(part, Image) else part

    return hashlib.sha256(repr(list(map(content, observation.parts))).encode()).hexdigest()[:16]
