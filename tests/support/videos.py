"""Writes tiny clips in which each frame says which it is."""

import ctypes
import os
import signal
from fractions import Fraction

import av
import numpy as np

from mmrl.modalities.image import load_image

_CODECS = {".webm": "libvpx", ".avi": "mpeg4", ".gif": "gif", ".mpg": "mpeg2video", ".ogv": "libvpx"}
_ENCODING = {"g": "12", "crf": "18", "threads": "1"}  # short groups, so that reading must seek
_STEP = 12  # between grey levels: more than any codec here blurs
_LEVELS = 20


def numbered(number, size=(64, 48)):
    """Pixels whose brightness spells `number`, up to 399: twenties in the left half, and ones in the right."""
    width, height = size
    pixels = np.empty((height, width, 3), np.uint8)
    pixels[:, : width // 2], pixels[:, width // 2 :] = (
        _STEP * (1 + digit % _LEVELS) for digit in divmod(number, _LEVELS)
    )
    return pixels


def number_of(image):
    """Which `numbered` frame an `Image` shows."""
    grey = np.asarray(load_image(image.source).convert("L"))
    twenties, ones = (round(np.median(half) / _STEP) - 1 for half in np.array_split(grey, 2, axis=1))
    return twenties * _LEVELS + ones


def write_video(
    path,
    frames=30,
    *,
    fps=10,
    times=None,
    size=(64, 48),
    codec=None,
    options=None,
    muxing=None,
    rotation=0,
    mirrored=False,
    pixel_aspect=None,
):
    """`frames` is a count of numbered frames, or RGB arrays. `times`, in seconds, replaces the steady `fps`.

    A player turns the frames `rotation` degrees anticlockwise, and then mirrors them if they are `mirrored`.
    """
    frames = [numbered(number, size) for number in range(frames)] if isinstance(frames, int) else frames
    codec = codec or _CODECS.get(path.suffix, "libx264")
    tick = 1 / Fraction(fps) if times is None else Fraction(1, 3000)
    with av.open(str(path), "w", container_options=muxing or {}) as container:
        stream = container.add_stream(codec, rate=fps, options={**_ENCODING, **(options or {})})
        stream.height, stream.width, _ = frames[0].shape
        stream.pix_fmt = {"gif": "gray", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        stream.codec_context.time_base, stream.bit_rate = tick, 1_000_000
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number if times is None else round(times[number] / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_loop(path, clip, repeats):
    """`clip` many times over, without encoding it again."""
    with av.open(str(clip)) as source, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        length = sum(packet.duration for packet in packets)
        for repeat in range(repeats):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts = packet.pts + repeat * length, packet.dts + repeat * length
                copy.stream, copy.time_base = stream, packet.time_base
                copy.is_keyframe, copy.duration = packet.is_keyframe, packet.duration
                container.mux(copy)
    return path


def faulty_decoder(faults):
    """Builds a decoder's process in which the jobs named in `faults` hang or crash."""
    from mmrl.modalities.video.jobs import run

    def run_or_fail(job, *args):
        if faults.get(job) == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ctypes.PyDLL(None).sleep(3600)  # holds the GIL, as a native decoder does
        elif faults.get(job) == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        return run(job, *args)

    return run_or_fail
