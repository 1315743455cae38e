"""Tells images, videos and audio apart, by a file's name or by its first bytes."""

import re
from pathlib import Path
from typing import Literal

import filetype

from mmrl.modalities.formats import SIGNATURE_BYTES, unreadable_format

Kind = Literal["image", "video"]  # what a model can be shown
KINDS: tuple[Kind, ...] = ("image", "video")

_SUFFIXES = {
    "image": "png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|p[bgpn]m|jpe|mpo|apng|jp2|j2k|tga|qoi|pcx|psd|ico",
    "video": "mp4|m4v|avi|mov|mkv|webm|mpe?g|wmv|flv|ogv|3gp|3g2|m2?ts|asf",
    "audio": "wav|mp3|flac|ogg|m4a|aac|opus|wma|aiff?",
}
_FILE_NAME = re.compile(
    rf"\.(?:{'|'.join(f'(?P<{kind}>{ends})' for kind, ends in _SUFFIXES.items())})(?:\?\S*+|['\"\] ]*+)$", re.I
)
# Containers that FFmpeg reads and `filetype` misses: QuickTime without a brand, Ogg Theora and MPEG-TS.
_OTHER_VIDEO = re.compile(rb"....(?:moov|mdat|wide|free)|OggS.{24}\x80theora|G.{187}G.{187}G", re.S)
_GIF_NAME = re.compile(r"\.gif(?:\?\S*+)?$", re.I)


def kind_of(file: str | bytes) -> str | None:
    """`image`, `video`, `audio` or the name of an unreadable format, from a file's name, its URL or its content."""
    if unreadable := unreadable_format(file):
        return unreadable.name
    if isinstance(file, str):
        return found.lastgroup if (found := _FILE_NAME.search(file[-300:])) else None
    if b"\0" not in file[:SIGNATURE_BYTES]:  # text, which may well begin with BM or GIF
        return None
    kind = "video" if _OTHER_VIDEO.match(file) else (filetype.guess_mime(file) or "").partition("/")[0]
    return kind if kind in _SUFFIXES else "video" if file[4:8] == b"ftyp" else None  # MP4 has hundreds of brands


def kind_of_file(path: Path) -> str | None:
    """The `kind_of` a file on disk: by its name, or by its first bytes where the name says nothing."""
    if kind := kind_of(path.name):
        return kind
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            return None
        with path.open("rb") as file:
            return kind_of(file.read(SIGNATURE_BYTES))
    except OSError:
        return None


def is_gif(file: str | bytes) -> bool:
    """Whether a name or content is a GIF's, the one format that serves as an image and as a video."""
    return bool(_GIF_NAME.search(file[-300:])) if isinstance(file, str) else file.startswith(b"GIF8")
