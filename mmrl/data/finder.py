"""Finds the images and videos that a row refers to. Nothing here decodes or downloads one."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import PIL.Image

from mmrl.columns import Row
from mmrl.data.downloads import Download
from mmrl.data.kinds import Kind, is_gif, kind_of, kind_of_file
from mmrl.data.media import HOLDERS, SCHEME, is_embedded, stow
from mmrl.data.readers.folders import listing
from mmrl.data.video_settings import IGNORED_SAMPLING, has_ignored_sampling, timed
from mmrl.errors import InputError
from mmrl.modalities.formats import unreadable_format
from mmrl.modalities.image import check_format
from mmrl.types import Image, Video
from mmrl.values import is_missing, listed, structured

Medium = Image | Video

MAX_FILES = 10_000  # in one cell

_ONE_FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")  # so that loading opens few files
_SEPARATOR = re.compile(r"\||;(?!base64,)")
_NEXT_URL = re.compile(r"[;|] ?(?=https?://)", re.I)
_QUOTED = re.compile(r"\"([^\"]*+)\"|'([^']*+)'")


@dataclass(frozen=True)
class MediaFinder:
    folder: Path
    allow_urls: bool
    origin: str  # the row, after which its embedded media are named
    decimal_comma: bool = False
    warnings: set[str] = field(default_factory=set)

    def find(self, kind: Kind, value: Any) -> list[Medium]:
        """Those of one column or content block: none, one, a list, or a list written in a cell."""
        return [*self.images(value)] if kind == "image" else [*self.videos(value)]

    def find_mixed(self, kind: Kind, value: Any) -> list[Medium]:
        """Those of a column for `kind`, each as what it is. Only there can several images be a video's frames."""
        items = list(self._items(kind, value))
        stills = [_is_still(item) if kind == "video" else not self._is_clip(item) for item in items]
        if kind == "video" and len(items) > 1 and all(stills):
            return [self._from_frames(items)]
        media: list[Medium] = []
        for item, is_still in zip(items, stills, strict=True):
            if isinstance(item, Download):
                item = replace(item, kind="image" if is_still else "video")
            media += self._images(item) if is_still else [self._video(item)]
        return media

    def _is_clip(self, item: Any) -> bool:
        if isinstance(item, Mapping):
            entry = Row(item)
            file = held("image", entry)
            return held("video", entry) is not None if file is None else self._is_clip(file)
        if isinstance(item, str | Path | Download):
            return (kind_of(str(item)) if isinstance(item, Download) else kind_of_file(self.folder / item)) == "video"
        return is_embedded(item) and not isinstance(item, PIL.Image.Image) and kind_of(item.read_bytes()) == "video"

    def images(self, value: Any) -> list[Image]:
        return [image for item in self._items("image", value) for image in self._images(item)]

    def videos(self, value: Any) -> list[Video]:
        """A flat list of images is the frames of one."""
        items = list(self._items("video", value))
        stills = [_is_still(item) for item in items]
        if items and all(stills):
            return [self._from_frames(items)]
        if any(stills):
            raise InputError(
                "its videos are listed among single frames. Put each video's frames in a list of their own."
            )
        return [self._video(item) for item in items]

    def with_settings(self, video: Video, settings: Row) -> Video:
        if has_ignored_sampling(video, settings):
            self.warnings.add(IGNORED_SAMPLING)
        return timed(video, settings, self.decimal_comma)

    def _images(self, item: Any) -> list[Image]:
        if isinstance(item, Mapping):
            return self.images([held("image", Row(item), required=True)])
        if isinstance(item, Path) and kind_of(item.name) == "video":
            raise InputError(f"{item.name} is a video, where an image should be. List it under `videos`.")
        if isinstance(item, Path) and kind_of(item.name) == "audio":
            raise InputError(f"{item.name} is audio, which the model would never hear. Give an image.")
        if isinstance(item, Path) and item.suffix.lower() not in _ONE_FRAME_SUFFIXES:
            check_format(item)
        if isinstance(item, Path) or is_embedded(item):
            return [Image(item)]
        raise InputError(f"an image must be a path, bytes, a data URI or a PIL image, not {item!r:.60}.")

    def _video(self, item: Any) -> Video:
        if isinstance(item, Mapping):
            videos = self.videos(held("video", Row(item), required=True))
            if len(videos) != 1:
                raise InputError(f"one video's entry holds {len(videos)} videos. Give it one file, or its frames.")
            return self.with_settings(videos[0], Row(item))
        if isinstance(item, list):
            return self._from_frames(item)
        if isinstance(item, Path) and item.is_dir():
            return Video(tuple(image for frame in _frames_in(item) for image in self._images(frame)))
        if not (isinstance(item, Path) or is_embedded(item)):
            raise InputError(f"a video must be a path, bytes, a data URI or a list of frames, not {item!r:.60}.")
        if isinstance(item, Path | Download) and kind_of(str(item)) == "audio":
            raise InputError(f"{item!s:.200} is audio, which the model would never hear. Give a video.")
        return Video(item)

    def _from_frames(self, items: list[Any]) -> Video:
        frames = self.images([item.url if isinstance(item, Download) else item for item in items])
        if not frames:
            raise InputError("a video's list of frames is empty. Give at least one.")
        return Video(tuple(frames))

    def _items(self, kind: Kind, value: Any) -> Iterator[Any]:
        """Names become paths or downloads, and a cell becomes what it lists."""
        if len(items := listed(value)) > MAX_FILES:
            raise InputError(f"a cell lists more than {MAX_FILES:,} files. For a video's frames, name their folder.")
        for item in stow(items, self.origin):
            if is_missing(item):
                continue
            if not isinstance(item, str | os.PathLike):
                yield item
            elif (path := self._path(kind, name := os.fspath(item))) is not None:
                yield path
            elif (names := _cell_items(name)) != [name]:
                yield from self._items(kind, names)
            else:
                yield self._download(kind, name.strip())

    def _path(self, kind: Kind, name: str) -> Path | None:
        if name[:7].lower() == "file://":
            name = unquote(name[7:].removeprefix("localhost"))
        for spelling in (name, os.path.expanduser(name.strip().replace("\\", "/"))):  # noqa: PTH111 - Path's raises
            try:
                if (path := self.folder / spelling).is_file() or (kind == "video" and path.is_dir()):
                    return path
            except PermissionError:
                raise InputError(f"{path} may not be read. Change its folder's permissions.") from None
            except OSError:  # too long to be a file name
                break
        return None

    def _download(self, kind: Kind, name: str) -> Download:
        """What is not a file must be a URL."""
        if name[:5].lower() == "data:":
            raise InputError(f"the data URI {name[:40]}... is not valid base64. Encode the {kind} again.")
        scheme = found[1].lower() if (found := SCHEME.match(name)) else "file"
        if scheme == "file":
            nearby = f" to {self.folder / f'{kind}s'}" if self._path(kind, f"{kind}s/{name}") else ""
            raise InputError(f"{name:.200} not found (looked in {self.folder}). Set data.media_dir{nearby}.")
        if scheme not in ("http", "https"):
            raise InputError(f"{name:.200} cannot be fetched: only http and https can. Copy it to a local file.")
        if not self.allow_urls:
            raise InputError(f"{name:.200} is a URL. To download it, set data.allow_urls=true.")
        return Download(name, kind)


def held(kind: Kind, entry: Row, required: bool = False) -> Any:
    """The file or frames of a mapping. A number under `frames` only counts them."""
    for key in HOLDERS[kind]:
        if (value := entry.get(key)) is not None and not (key == "frames" and (isinstance(value, int) or value == [])):
            return value
    if required:
        raise InputError(f"the {kind} has no value under any of {', '.join(HOLDERS[kind])}. Give one of them.")
    return None


def _is_still(item: Any) -> bool:
    if isinstance(item, Mapping):  # as `datasets` stores an image. With any setting beside it, it is a whole video
        filled = {key: value for key, value in item.items() if not is_missing(value)}
        if "image" in filled or "image_url" in filled:
            return held("video", Row(item)) is None
        return filled.keys() <= {"bytes", "path", "url"} and _is_still(held("image", Row(item)))
    if isinstance(item, PIL.Image.Image):
        return True
    if isinstance(item, str | Path | Download):
        file: str | bytes = str(item)
        if isinstance(item, Path) and kind_of(file) is None:
            return kind_of_file(item) not in (None, "video", "audio")
    elif is_embedded(item):
        file = item.read_bytes()
    else:
        return False
    return (kind_of(file) == "image" and not is_gif(file)) or unreadable_format(file) is not None


def _frames_in(folder: Path) -> list[Path]:
    try:
        files, subfolders = listing(folder)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    kinds = {file: kind_of_file(file) for file in files}
    frames = [file for file, kind in kinds.items() if kind not in (None, "video", "audio")]
    if frames and (others := [*subfolders, *(file for file, kind in kinds.items() if kind == "video")]):
        raise InputError(f"the folder of frames {folder} also holds {others[0].name}. Move that, or list the frames.")
    if not frames:
        raise InputError(f"the folder {folder} holds no images. Name a video's file, or a folder of its frames.")
    return frames


def _cell_items(cell: str) -> list[Any]:
    """The items of a list in JSON or Python syntax, or separated by ; or |."""
    text = cell.strip()
    if text.startswith("[") and text.endswith("]"):
        parsed = structured(text)
        # In "photos\new.png" a parser reads a line break, so such names are taken as they were typed.
        if isinstance(parsed, list) and all(item.isprintable() for item in parsed if isinstance(item, str)):
            return parsed
        quoted = [double or single for double, single in _QUOTED.findall(text)]
        return quoted or [name.strip() for name in text.strip("[]").split(",")]
    if isinstance(parsed := structured(text), dict):
        return [parsed]
    names = (_NEXT_URL if text[:4].lower() == "http" else _SEPARATOR).split(text, MAX_FILES)
    return [name.strip() for name in names] if len(names) > 1 else [cell]
