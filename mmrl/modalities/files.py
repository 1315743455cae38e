"""Tells a file's modality or unreadable format, by its name or its first bytes, and lists the files of a folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import filetype

from mmrl.modalities import row_modalities
from mmrl.types import Medium

SIGNATURE_BYTES = 512  # of a file's start, enough to tell its format
AUDIO = "audio"  # recognised only so that it can be refused
_AUDIO_SUFFIXES = "wav|mp3|flac|ogg|m4a|aac|opus|wma|aiff?"
_NAME_END = r"""(?:\?\S*+|['"\] ]*+)$"""  # after a suffix: a URL's query, or the end of a list in a cell
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "dataset_info.json", "dataset_infos.json")


@dataclass(frozen=True)
class Format:
    """A file format that must be converted before a model can be shown it."""

    name: str
    suffixes: str  # a regular expression
    remedy: str

    def refusal(self, file: object) -> str:
        return f"{file} is {self.name}, which cannot be read. {self.remedy}"


_PAGES = "Convert it to PDF."
_SLICES = "Save the slices that the model should see as PNG files."
_CONVERT = "Convert it to PNG or JPEG."
UNREADABLE = (
    Format("a HEIC photo", "hei[cf]s?|hif", "Convert it to JPEG (`heif-convert`)."),
    Format("a PostScript document", "e?ps", _PAGES),
    Format("an office document or e-book", "docx?|pptx?|xlsx?|od[tps]|rtf|djvu?|o?xps|epub", _PAGES),
    Format("a DICOM file", "dcm|dicom", "Convert it to PNG (`dcm2pnm +on`), in the window to be seen."),
    Format("a medical volume", r"nii(?:\.gz)?|nrrd|mh[ad]|mgz", _SLICES),
    Format("a microscope's file", "svs|ndpi|mrxs|czi|nd2|lif", _SLICES),
    Format("a camera's raw file", "dng|cr[23w]|nef|nrw|arw|raf|orf|rw2|pef|srw", _CONVERT),
    Format("a vector drawing", "svgz?|[ew]mf", "Render it to PNG."),
    Format("a JPEG XL or JPEG XR image", "jx[lr]", _CONVERT),
    Format("a high-dynamic-range image", "exr|hdr", _CONVERT),
    Format("a NumPy array", "np[yz]", "If it is a picture, save it as PNG."),
)
BY_NAME = {own.name: own for own in UNREADABLE}
_NAME = re.compile(rf"\.(?:{'|'.join(f'({own.suffixes})' for own in UNREADABLE)}){_NAME_END}", re.I)


def unreadable_format(file: str | bytes) -> Format | None:
    """The format that a file's name, its URL or its content shows it to have, if that is one of `UNREADABLE`."""
    found = _NAME.search(file[-300:] if isinstance(file, str) else f".{filetype.guess_extension(file)}")
    return UNREADABLE[found.lastindex - 1] if found and found.lastindex else None


def kind_of(file: str | bytes) -> str | None:
    """The name of a modality or of an unreadable format, or `audio`, from a file's name, its URL or its content."""
    for name, own in reversed(row_modalities().items()):
        if has_suffix(file, own.suffixes) if isinstance(file, str) else own.recognises(file[:SIGNATURE_BYTES]):
            return name
    if unreadable := unreadable_format(file):
        return unreadable.name
    return AUDIO if (has_suffix(file, _AUDIO_SUFFIXES) if isinstance(file, str) else mime_kind(file) == AUDIO) else None


def kind_of_file(path: Path) -> str | None:
    """The `kind_of` a file on disk: by its name, or by its first bytes where the name says nothing."""
    return kind_of(path.name) or kind_of(first_bytes(path))


def first_bytes(path: Path) -> bytes:
    """Enough of a file to tell its format, or nothing if it cannot be read."""
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            return b""
        with path.open("rb") as file:
            return file.read(SIGNATURE_BYTES)
    except OSError:
        return b""


def mime_kind(start: bytes) -> str:
    """The first half of a file's MIME type. Text has none, though it may well begin with BM or GIF."""
    return str(filetype.guess_mime(start) or "").partition("/")[0] if b"\0" in start[:SIGNATURE_BYTES] else ""


def any_medium() -> str:
    """The modalities that a file can have, as words for a message."""
    *others, last = (modality.noun for modality in row_modalities().values())
    return f"{', '.join(others)} or {last}"


def file_name(part: Medium) -> str:
    """What a message calls a part's file."""
    return part.source.name if isinstance(part.source, Path) else f"{part.source!s:.200}"


def listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """Files and subfolders, without hidden ones. Numbers sort by value, so that shard 10 follows shard 9."""
    with os.scandir(folder) as items:
        found = [item for item in items if not item.name.startswith(".") and item.name.lower() not in _CLUTTER]
    found.sort(key=lambda item: (re.sub(r"\d+", lambda number: number[0].zfill(20), item.name), item.name))
    files = [folder / item.name for item in found if not item.is_dir()]
    return files, [folder / item.name for item in found if item.is_dir()]


def has_suffix(name: str, suffixes: str) -> bool:
    """Whether a file's name, a URL or a list written in a cell ends in one of these, a regular expression."""
    return bool(re.search(rf"(?i)\.(?:{suffixes}){_NAME_END}", name[-300:]))
