"""Reads one JSON document, and the numbers and dates that its fields spell in different ways."""

import ast
import json
import re
from collections.abc import Hashable
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache
from typing import Any
from unicodedata import normalize

from dateutil import parser

from mmrl.rewards.parsing.commitment import Reader, Weight, committed
from mmrl.rewards.parsing.notation import CURRENCY_SIGN

MAX_CHARACTERS = 100_000

# "[1]" may be a footnote, so a list of plain values is looked for only where there is nothing else.
_STARTS = (re.compile(r"\{\s*+[\"'}]|\[(?:[-+\w.\s]++,)*+\s*+[\[{\"']"), re.compile(r"\["))
# Models also write Python's quotes and constants, and a comma after the last item. JSON's strings are passed over.
_NEARLY_JSON = re.compile(
    r"""(?<=[{\[,:])\s*+(?:"(?:[^"\\]++|\\.)*+"|(?P<python>'(?:[^'\\\n]++|\\[\\'nt])*+'|True|False|None))"""
    r"|(?P<comma>,)(?=\s*+[}\]])"
)


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and any(fields[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_conflicts, strict=False)


def read_document(response: str) -> Any:
    """The one JSON object or list that a response commits to, or None."""
    return committed(response, Reader(_mentions, exclusive=True, has_parts=True, verbatim=True))


def _mentions(clause: str) -> list[tuple[Any, Weight]]:
    """The document in a clause. A broken one counts too, so that it is not passed over for another."""
    document = read_json(clause)
    if _STARTS[0].search(clause):
        return [(document, Weight.PLAIN)]
    return [] if document is None else [(document, Weight.PASSING)]


def read_json(span: str) -> Any:
    """The one distinct object or list in a span, bare, fenced or among prose. None if any of them is broken."""
    if len(span) > MAX_CHARACTERS:
        return None
    span = _NEARLY_JSON.sub(_as_json, span)
    for pattern in _STARTS:
        found, end = None, 0
        while start := pattern.search(span, end):
            try:
                value, end = _DECODER.raw_decode(span, start.start())
                if found is not None and value != found:
                    return None
            except (ValueError, RecursionError):
                return None
            found = value
        if found is not None:
            return found
    return None


def _as_json(token: re.Match[str]) -> str:
    if token["python"]:
        with suppress(SyntaxError, ValueError):  # as for a null character
            return json.dumps(ast.literal_eval(token["python"]))
    return "" if token["comma"] else token[0]


@lru_cache(maxsize=256)  # the rollouts of a group repeat most of their fields
def read_field(text: str, day_first: bool | None, decimal_comma: bool) -> Hashable:
    """What a field's text means: a number, a date, or else the text without its letter case and extra spaces."""
    text = " ".join(normalize("NFKC", text).casefold().split())
    if len(text) > 48 or not _DIGIT.search(text):
        return text
    amount = _amount(text, decimal_comma)
    return (_date(text, day_first) or text) if amount is None else amount


# Amounts

_DIGIT = re.compile(r"\d")
_CURRENCY_CODES = (
    "usd|eur|gbp|chf|jpy|cny|rmb|inr|cad|aud|nzd|idr|myr|sgd|hkd|twd|krw|thb|php|vnd|pkr|aed|sar|qar|ils|try|egp|zar"
    "|ngn"
    "|kes|brl|mxn|ars|clp|cop|sek|nok|dkk|pln|czk|huf|ron|rub|uah"
)
_CURRENCY = rf"(?:[a-z]{{0,2}}{CURRENCY_SIGN}|{_CURRENCY_CODES}|rm|rp|rs|kr|zł|円|元|dollars?|euros?)"
_MONEY = re.compile(
    rf"(?P<sign>[-+\u2212])? ?(?:{_CURRENCY}\.? ?)??(?P<inner>[-\u2212])?"
    rf"(?P<digits>\d(?:[\d.,' \u2019]*\d)?|\.\d+)(?P<trailing>-)?(?: ?{_CURRENCY})?",
    re.ASCII,
)
# Groups of two are the Indian way. A zero in front marks a code, such as 007, which is not a number.
_WITH_POINT = re.compile(r"([1-9]\d{0,2}(?:[,' \u2019]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|[1-9]\d*|0?)(?:\.(\d+))?")
_WITH_COMMA = re.compile(r"([1-9]\d{0,2}(?:[.' \u2019]\d{3})+|[1-9]\d*|0)(?:,(\d+))?")
_GROUP_MARK = re.compile(r"\D")


def _amount(text: str, decimal_comma: bool) -> float | None:
    """The value of an amount of money. Only "1,234" and "1.234" can be read both ways: `decimal_comma` decides."""
    if not (money := _MONEY.fullmatch(text)):
        return None
    first, second = (_WITH_COMMA, _WITH_POINT) if decimal_comma else (_WITH_POINT, _WITH_COMMA)
    if not (parts := first.fullmatch(money["digits"]) or second.fullmatch(money["digits"])):
        return None
    negative = money["sign"] not in (None, "+") or money["inner"] or money["trailing"]
    whole = _GROUP_MARK.sub("", parts[1]) or "0"
    amount = float(f"{whole}.{parts[2]}") if parts[2] else int(whole)  # a float would merge long serial numbers
    return -amount if negative else amount


# Dates

_CALENDAR = parser.parserinfo()
_CLOCK = re.compile(r"(?:,? (?:at )?|t)(\d\d?):(\d\d)(?::(\d\d))? ?([ap]m)?$")
_IN_DIGITS = re.compile(r"(\d{4}|\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)")
_IN_HAN = re.compile(r"(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일]")
_MONTH = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec")
_DAY_AND_YEAR = re.compile(r"\D*+\d++\D++\d++\D*+")


def _date(text: str, day_first: bool | None) -> Hashable:
    """The day and the seconds since its midnight, or None for text that is not a whole date."""
    text, seconds = _IN_HAN.sub(r"\1-\2-\3", text), 0
    if ":" in text and (clock := _CLOCK.search(text)):
        hour = int(clock[1]) % 12 + 12 * (clock[4] == "pm") if clock[4] else int(clock[1])
        text, seconds = text[: clock.start()], hour * 3600 + int(clock[2]) * 60 + int(clock[3] or 0)
    with suppress(ValueError, OverflowError):
        if parts := _IN_DIGITS.fullmatch(text):
            return _day_in_digits(parts[1], parts[3], parts[4], day_first), seconds
        if _MONTH.search(text) and _DAY_AND_YEAR.fullmatch(text):
            day = parser.parse(text, default=datetime.min, ignoretz=True).date()
            return (day, seconds) if day.year > 1 else None
    return None


def _day_in_digits(first: str, second: str, third: str, day_first: bool | None) -> Hashable:
    """A date in digits. Without `day_first`, 03/04/2024 equals only the same numbers, where dateutil would guess."""
    if len(first) == 4:
        return date(int(first), int(second), int(third))
    if len(third) == 1:
        raise ValueError("a version number, such as 1.2.3")
    day, month, year = int(first), int(second), _CALENDAR.convertyear(int(third), len(third) == 4)
    if day_first is None and day != month and max(day, month) <= 12:
        return day, month, year
    return date(year, day, month) if month > 12 or (day <= 12 and not day_first) else date(year, month, day)
