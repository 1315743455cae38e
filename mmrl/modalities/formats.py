"""Formats that hold pictures and that mmrl cannot decode, each with the way to convert it."""

import re
from dataclasses import dataclass

import filetype

SIGNATURE_BYTES = 512  # of a file's start, enough to tell its format
NAME_END = r"""(?:\?\S*+|['"\] ]*+)$"""  # after a suffix: a URL's query, or the end of a list in a cell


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
_NAME = re.compile(rf"\.(?:{'|'.join(f'({own.suffixes})' for own in UNREADABLE)}){NAME_END}", re.I)


def unreadable_format(file: str | bytes) -> Format | None:
    """The format that a file's name, its URL or its content shows it to have, if that is one of `UNREADABLE`."""
    found = _NAME.search(file[-300:] if isinstance(file, str) else f".{filetype.guess_extension(file)}")
    return UNREADABLE[found.lastindex - 1] if found and found.lastindex else None
