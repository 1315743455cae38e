"""Keeps one damaged image or video from ending a run, and many from going unnoticed."""

import math
from weakref import WeakSet

from mmrl.errors import InputError
from mmrl.log import log
from mmrl.modalities.image import load_image
from mmrl.models.clips import Clips
from mmrl.types import Context, Task


class DamagedImages:
    """Remembers which tasks' media cannot be decoded, and stops the run if there are too many."""

    def __init__(self, most: float = math.inf) -> None:
        """`most` is the number of rows that may be skipped."""
        self._most = most
        self._sound: WeakSet[Task] = WeakSet()  # weak, since an augmented task holds its pixels
        self._faults: dict[Task, str] = {}

    def find(self, task: Task, clips: Clips) -> str | None:
        """What is wrong with the task's media. They are decoded when it is first met, before they join a batch."""
        if task not in self._sound and task not in self._faults:
            if fault := damage(task, clips):
                self._faults[task] = fault
                log.warning(f"{fault} The row is skipped.")
            else:
                self._sound.add(task)
        if len(self._faults) > self._most:
            raise InputError(
                f"{len(self._faults)} rows have a damaged image or video, which is more than data.max_damaged allows. "
                "`mmrl check` lists them all. Raise data.max_damaged to go on without them."
            )
        return self._faults.get(task)


def damaged_frames(context: Context) -> str | None:
    """Of a video that the latest observation brought. An environment's images have been decoded already."""
    try:
        for media in context.media[len(context.earlier.media) if context.earlier else 0 :]:
            for frame in media.images if media.times else ():
                load_image(frame.source)
    except InputError as error:
        return str(error)
    return None


def damage(task: Task, clips: Clips) -> str | None:
    try:
        for image in (*task.images, *(frame for video in task.videos for frame in clips.of(video).frames)):
            load_image(image.source)
    except InputError as error:
        return f"{task.name}: {error}"
    return None
