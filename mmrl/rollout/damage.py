"""Keeps one damaged media file from ending a run, and many from going unnoticed."""

import math
from weakref import WeakSet

from mmrl.errors import InputError
from mmrl.log import log
from mmrl.modalities.image import image_size, load_image
from mmrl.models.renderer import PromptRenderer
from mmrl.types import Context, Task


class DamagedImages:
    """Remembers which tasks' media cannot be decoded, and stops the run if there are too many."""

    def __init__(self, most: float = math.inf) -> None:
        """`most` is the number of rows that may be skipped."""
        self._most = most
        self._sound: WeakSet[Task] = WeakSet()  # weak, since an augmented task holds its pixels
        self._faults: dict[Task, str] = {}

    def find(self, task: Task, renderer: PromptRenderer) -> str | None:
        """What is wrong with the task's media. They are decoded when it is first met, before they join a batch."""
        if task not in self._sound and task not in self._faults:
            try:
                check_media(task, renderer)
            except InputError as error:
                self._faults[task] = f"{task.name}: {error}"
                log.warning(f"{self._faults[task]} The row is skipped.")
            else:
                self._sound.add(task)
        if len(self._faults) > self._most:
            raise InputError(
                f"{len(self._faults)} rows have damaged media, which is more than data.max_damaged allows. "
                "`mmrl check` lists them all. Raise data.max_damaged to go on without them."
            )
        return self._faults.get(task)


def damaged_frames(context: Context) -> str | None:
    """What is wrong with the frames of the latest observation. An environment's images are decoded already."""
    try:
        for media in context.media[len(context.earlier.media) if context.earlier else 0 :]:
            for frame in media.images if media.times else ():
                load_image(frame.source)
    except InputError as error:
        return str(error)
    return None


def check_media(task: Task, renderer: PromptRenderer, decode: bool = True) -> None:
    """Raises `InputError` if a view of the task's media cannot be read. Without `decode`, only headers are."""
    for part in task.media if renderer.sees_images else ():
        for view in renderer.views(part):
            (load_image if decode else image_size)(view.image.source)
