"""Videos of what the policy saw."""

from collections.abc import Sequence
from pathlib import Path

import PIL.Image

from mmrl.runs.pictures import contexts_of, latest_view
from mmrl.types import Episode

FRAMES_A_SECOND = 4  # a frame is one step


def save_video(episode: Episode, path: Path) -> bool:
    """Writes an episode's observations as an MP4. Returns whether it had any images."""
    if frames := list(filter(None, map(latest_view, contexts_of(episode)))):
        path.parent.mkdir(parents=True, exist_ok=True)
        _encode(frames, path)
    return bool(frames)


def _encode(frames: Sequence[PIL.Image.Image], path: Path) -> None:
    """Encodes as H.264 with even sides, which browsers play."""
    import av  # which is slow to import, and which most commands never need

    width, height = (max(sides) + max(sides) % 2 for sides in zip(*(frame.size for frame in frames), strict=True))
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("h264", FRAMES_A_SECOND, {"crf": "18", "threads": "1"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame.crop((0, 0, width, height)))))
        container.mux(stream.encode())
