"""Reads the list of items that a response commits to."""

import re
from unicodedata import normalize

from mmrl.rewards.parsing.commitment import Reader, Weight, committed
from mmrl.rewards.parsing.phrases import answer_slot, normalise

Items = tuple[str, ...]

_SEPARATOR = re.compile(r",(?!(?<=\d,)\d{3}\b)|[;\n&+、和与→<]|-?>| - |\b(?:and|then|followed by|before|as well as)\b")
_ORDINAL = r"(?:first(?:ly)?|second(?:ly)?|third(?:ly)?|next|then|after that|afterwards|finally|last(?:ly)?)"
_SEQUENCING = re.compile(
    rf"(?i)(?:(?<![.,;\s])[.,;\s]++(?:and )?|^)(?<!at )(?:{_ORDINAL}(?:,|(?= (?!is\b|,)))(?<!^next)|followed by"
    r"|as well as) "
)
_BULLET = re.compile(r"(?im)(?:^ *+(?:[-*+\u2022]|\d\d?[.)]|step \d\d?:)|(?<= )\d[.)](?= [a-z])) ++")
_LETTERED = re.compile(r"(?m)^(?:[-*] )?\(?([A-J])[.)] [^\n]*+")
_FRAME = re.compile(
    r"^(?:(?:both|only|options?|choices?|statements?|images?|items?|steps?) |选项)|(?:都|均)?正确$"
    r"| (?:apply|too|only|comes first)$"
)
_MAX_LINE = 60  # a longer line is a sentence, and no item


def read_items(response: str) -> Items | None:
    """The items of the one list that a response commits to, normalised and in its order."""
    return committed(response, Reader(_mentions, _prepare))


def split_items(text: str) -> Items:
    """The normalised items of text that is a list and nothing else."""
    text = normalize("NFKC", text).casefold().strip().removesuffix(".")
    pieces = _SEPARATOR.split(text[1:-1] if text[:1] + text[-1:] in ("[]", "{}") else text)
    return tuple(normalise(_FRAME.sub("", piece.strip()) or piece) for piece in pieces if re.search(r"\w", piece))


def _prepare(prose: str) -> str:
    """Puts a list on one line, with commas, so that it is one clause."""
    prose = _LETTERED.sub(
        lambda line: line[0] if re.search(r"correct|wrong|\. \w+ \w", line[0][3:]) else line[1], prose
    )
    lines: list[str] = []
    in_list = False
    for line in _SEQUENCING.sub(", ", prose.strip()).splitlines():
        is_item = bool(_BULLET.match(line)) or (
            0 < len(line) < _MAX_LINE and len(line.split()) <= 2 and line[-1] not in ":."
        )
        text = _BULLET.sub(", ", line).strip(", ").replace(";", ",")
        if is_item and text and "\ufffc" not in text:
            lines.append((", " if in_list else "\n") + text.rstrip("."))
        else:
            lines.append(f"\n{text}")
        in_list = is_item
    return "".join(lines)


def _mentions(clause: str) -> list[tuple[Items, Weight]]:
    slot, weight = answer_slot(clause)
    items = split_items(re.sub(r" in (?:that|this) order$| in the (?:image|picture|photo)$", "", slot))
    if weight is not Weight.BARE and re.search(r"(?i)\b(?:order|sequence|correct|select|choose)\b", clause):
        weight = Weight.RESULT
    elif weight is not Weight.BARE and len(items) == 1:
        weight = Weight.PASSING
    return [(items, weight)] if items else []
