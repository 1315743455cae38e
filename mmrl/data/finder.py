"""Finds the media that a row refers to, and hands each to its modality. Nothing here decodes or downloads one."""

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
from mmrl.data.media import SCHEME, is_embedded, stow
from mmrl.errors import InputError
from mmrl.modalities import modality_of, row_modalities
from mmrl.modalities.base import Modality
from mmrl.modalities.files import AUDIO, file_name, kind_of, kind_of_file
from mmrl.types import Image, Medium
from mmrl.values import is_missing, listed, structured

MAX_FILES = 10_000  # in one cell

_FILE_ONLY = {"bytes", "path", "url"}  # the keys with which `datasets` stores a file of any kind
_SEPARATOR = re.compile(r"\||;(?!base64,)")
_NEXT_URL = re.compile(r"[;|] ?(?=https?://)", re.I)
_QUOTED = re.compile(r"\"([^\"]*+)\"|'([^']*+)'")


@dataclass
class MediaFinder:
    """Turns the values of one row into parts. `kind` is always the name of the modality that a value is listed as."""

    folder: Path
    allow_urls: bool
    origin: str  # the row, after which its embedded media are named
    decimal_comma: bool = False
    warnings: set[str] = field(default_factory=set)

    def find(self, kind: str, value: Any) -> list[Medium]:
        """The media of a content block or a tag, which says whether they are stills or have times."""
        declared, parts = row_modalities()[kind], self.find_mixed(kind, value, is_declared=True)
        for part in parts:
            if (modality := modality_of(part)).is_timed != declared.is_timed:
                raise InputError(modality.misplaced(file_name(part), declared.noun))
        return parts

    def find_mixed(self, kind: str, value: Any, is_declared: bool = False) -> list[Medium]:
        """The media of a column, each as what it is: none, one, a list, or a list written in a cell."""
        column = row_modalities()[kind]
        parts: list[Medium] = []
        for item in self._items(kind, value):
            if isinstance(item, Mapping):
                parts += self._of_entry(column, item)
            elif isinstance(item, list):
                parts.append(column.from_list(item, self))
            else:
                parts.append(self._of_file(column, item))
        return column.combined(parts, is_declared)

    def _of_entry(self, column: Modality[Medium], fields: Mapping[str, Any]) -> list[Medium]:
        entry = Row(fields)
        holder = next((own for own in (column, *row_modalities().values()) if own.held(entry) is not None), None)
        if holder is None:
            keys = ", ".join(column.holders)
            raise InputError(f"the {column.name} has no value under any of {keys}. Give one of them.")
        is_declared = not {key for key, value in fields.items() if not is_missing(value)} <= _FILE_ONLY
        parts = self.find_mixed(holder.name, holder.held(entry), is_declared)
        if len(parts) != 1:
            raise InputError(f"one {holder.name}'s entry holds {len(parts)} {holder.name}s. Give each its own entry.")
        return [modality_of(parts[0]).with_settings(parts[0], entry, self)]

    def _of_file(self, column: Modality[Medium], source: Any) -> Medium:
        if isinstance(source, PIL.Image.Image):
            return Image(source)
        if not (isinstance(source, Path) or is_embedded(source)):
            raise InputError(f"{column.noun} must be a path, bytes, a data URI or a PIL image, not {source!r:.60}.")
        file = (
            source if isinstance(source, Path) else str(source) if isinstance(source, Download) else source.read_bytes()
        )
        if (kind := kind_of_file(file) if isinstance(file, Path) else kind_of(file)) == AUDIO:
            raise InputError(f"{source!s:.200} is audio, which the model would never hear. Give {column.noun}.")
        claims = (own for own in reversed(row_modalities().values()) if own.claims(file, kind, own is column))
        modality = next(claims, column)
        source = replace(source, kind=modality.name) if isinstance(source, Download) else source
        return modality.from_file(source, self)

    def _items(self, kind: str, value: Any) -> Iterator[Any]:
        if len(items := listed(value)) > MAX_FILES:
            raise InputError(f"a cell lists more than {MAX_FILES:,} files. For frames, name their folder.")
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

    def _path(self, kind: str, name: str) -> Path | None:
        if name[:7].lower() == "file://":
            name = unquote(name[7:].removeprefix("localhost"))
        takes_folders = row_modalities()[kind].takes_folders
        for spelling in (name, os.path.expanduser(name.strip().replace("\\", "/"))):  # noqa: PTH111 - Path's raises
            try:
                if (path := self.folder / spelling).is_file() or (takes_folders and path.is_dir()):
                    return path
            except PermissionError:
                raise InputError(f"{path} may not be read. Change its folder's permissions.") from None
            except OSError:  # too long to be a file name
                break
        return None

    def _download(self, kind: str, name: str) -> Download:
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
