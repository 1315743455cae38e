"""Videos of what the policy saw."""

from pathlib import Path

from mmrl.runs.pictures import contexts_of, latest_view
from mmrl.types import Episode

FRAMES_A_SECOND = 4  # a frame is one step


def save_video(episode: Episode, path: Path) -> bool:
    """Writes an episode's observations as H.264 with even sides, which browsers play. False if it had no images."""
    import av  # which is slow to import, and which most commands never need

    if not (frames := list(filter(None, map(latest_view, contexts_of(episode))))):
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    width, height = (max(sides) + max(sides) % 2 for sides in zip(*(frame.size for frame in frames), strict=True))
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("h264", FRAMES_A_SECOND, {"crf": "18", "threads": "1"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame.crop((0, 0, width, height)))))
        container.mux(stream.encode())
    return True
