"""Pictures and videos of what the policy saw."""

from collections.abc import Sequence
from pathlib import Path

import PIL.Image

from mmrl.modalities.image import load_image
from mmrl.types import Context, Episode, Observation

FRAMES_A_SECOND = 4  # a frame is one step


def picture(context: Context) -> PIL.Image.Image | None:
    """The latest observation's images, side by side."""
    shown = [turn.images for turn in context.turns if isinstance(turn, Observation) and turn.images]
    if not shown:
        return None
    images = [load_image(image.source) for image in shown[-1]]
    joined = PIL.Image.new("RGB", (sum(image.width for image in images), max(image.height for image in images)))
    for index, image in enumerate(images):
        joined.paste(image, (sum(earlier.width for earlier in images[:index]), 0))
    return joined


def save_video(episode: Episode, path: Path) -> bool:
    """Whether it had anything to show."""
    contexts = [*(step.context for step in episode.steps), *filter(None, [episode.last_context])]
    if frames := list(filter(None, map(picture, contexts))):
        path.parent.mkdir(parents=True, exist_ok=True)
        _encode(frames, path)
    return bool(frames)


def _encode(frames: Sequence[PIL.Image.Image], path: Path) -> None:
    """As H.264 with even sides, which browsers play."""
    import av  # which is slow to import, and which most commands never need

    width, height = (max(sides) + max(sides) % 2 for sides in zip(*(frame.size for frame in frames), strict=True))
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("h264", FRAMES_A_SECOND, {"crf": "18", "threads": "1"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame.crop((0, 0, width, height)))))
        container.mux(stream.encode())
