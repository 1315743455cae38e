"""Reads the span of time, in seconds, that a response commits to."""

import math
import re

from mmrl.rewards.parsing.commitment import Reader, Weight, committed
from mmrl.rewards.parsing.notation import NUMBER, value_of

Interval = tuple[float, float]

_SECONDS_IN = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001, "分": 60.0, "秒": 1.0}
_AMOUNT = r"(?:\d++(?:\.\d++)?|\.\d++)(?:e[-+]?\d++)?"
_SECOND = r"(?:s|sec(?:ond)?s?)\b|秒"
_MINUTE = r"(?:m|min(?:ute)?s?)(?![a-z])|分钟?"
_TIME = re.compile(
    rf"""
    (?P<minus>(?<![\ds秒])(?<![\ds秒]\ )(?<!-)-)?  # a hyphen after a time joins it to the next
    (?<![a-z\d_.])
    (?: (?P<clock>\d++(?::\d\d){{1,2}}(?:\.\d++|,\d{{3}}\b)?)(?:\ ?(?:{_SECOND}))?
      | (?P<minutes>\d++)\ ?(?:{_MINUTE}),?\ ?(?:and\ )?(?P<seconds>{_AMOUNT})\ ?(?:{_SECOND})
      | (?P<amount>{_AMOUNT})(?:st|nd|rd|th)?(?:[- ]?(?P<unit>(?:ms|milliseconds?|h|hours?)\b|{_MINUTE}|{_SECOND}))?
    )
    """,
    re.ASCII | re.VERBOSE,
)
# A number before any other word counts something: "2 men".
_COUNTS = re.compile(r" (?!(?:to|and|or|until|till|through|end|in|is|of|when)\w*\b)[a-z]")
_ROLE = re.compile(
    r"(?P<start>start|begin|began|\bfrom\b|开始)|(?P<end>(?<![a-z])end|finish|\bstop|until|\btill\b|\bto\b|结束)"
    r"|(?P<length>\blast(?:s|ing|ed)\b|duration|\bfor (?:about |around )?$|持续)"
    r"|(?P<whole>\b(?:video|clip) (?:is|lasts) (?:about )?$)"
)
_WRAPPING = r"(?:</?\w++>|[\s\"'*<>()\[\]$~第]|about|around|roughly|approximately)*+"
_RANGE = re.compile(
    rf"{_WRAPPING}(?:[-\u2013\u2014,;→到至]++|(?:mark )?(?:to|and|until|till|through)(?: the)?|){_WRAPPING}"
)
_GUESS = re.compile(r"\b(?:or|maybe|perhaps|possibly|not)\b|n't")
_NO_TIME = re.compile(r"^ *+\d[.)] |[\u27e6\u27e7]|(?<![\d.:])[\d.]++(?:, ?[\d.]++(?!:)){2,}+", re.M)  # as in "4, 6, 8"
_TOKEN = re.compile(r"\u27e6(\S+) (\S+)\u27e7")
_REACH = 80


def read_interval(response: str) -> Interval | None:
    """The one start and end that a response commits to: "[2, 6]", "from 2 to 6 s" or "0:02-0:06"."""
    interval = committed(response, Reader(_mentions, _prepare, exclusive=True))
    return interval if interval and math.isfinite(interval[1] - interval[0]) else None


def _prepare(prose: str) -> str:
    """Writes each start with its end as one token, since they may stand in different clauses."""
    text = NUMBER.sub(lambda number: f"{value_of(number):g}" if number["words"] else number[0], prose.lower())
    text = _NO_TIME.sub("", text)
    times = [time for time in _TIME.finditer(text) if not _is_count(time)]
    pieces, done, index = [], 0, 0
    while index < len(times) - 1:
        first, second = times[index : index + 2]
        if interval := _interval(first, second, times[index - 1].end() if index else 0):
            pieces += [text[done : first.start()], "\u27e6{} {}\u27e7".format(*interval)]
            done, index = second.end(), index + 1
        index += 1
    return "".join(pieces) + text[done:]


def _is_count(time: re.Match[str]) -> bool:
    return bool(time["amount"] and not time["unit"] and _COUNTS.match(time.string, time.end()))


def _interval(first: re.Match[str], second: re.Match[str], after: int) -> Interval | None:
    text = first.string
    between = text[first.end() : second.start()]
    if len(between) > 2 * _REACH or _GUESS.search(between):
        return None
    roles = _role(text[max(after, first.start() - _REACH) : first.start()]), _role(between)
    one, other = _seconds(first, first["unit"] or second["unit"]), _seconds(second, second["unit"])
    if roles[0] == "whole":
        return None
    if roles == ("end", "start"):
        return other, one
    if roles[1] == "length":
        return (one, one + other) if roles[0] != "length" else None
    return (one, other) if roles[1] == "end" or _RANGE.fullmatch(between) else None


def _role(words: str) -> str | None:
    roles = [found.lastgroup for found in _ROLE.finditer(words)]
    return roles[-1] if roles else None


def _seconds(time: re.Match[str], unit: str | None) -> float:
    if time["amount"]:
        unit = (unit or "s").replace("milli", "m")
        value = float(time["amount"]) * (_SECONDS_IN.get(unit[:2]) or _SECONDS_IN[unit[0]])
    else:
        parts = time["clock"].replace(",", ".").split(":") if time["clock"] else [time["minutes"], time["seconds"]]
        value = sum(float(part) * 60.0**place for place, part in enumerate(reversed(parts)))
    return -value if time["minus"] else value


def _mentions(clause: str) -> list[tuple[Interval, Weight]]:
    return [((float(start), float(end)), Weight.PLAIN) for start, end in _TOKEN.findall(clause)]
