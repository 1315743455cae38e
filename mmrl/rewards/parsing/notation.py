"""The ways in which one number is written: in digits, in English words and in Chinese."""

import math
import re
from decimal import Decimal
from unicodedata import normalize

_UNITS = "one|two|three|four|five|six|seven|eight|nine"
_TEENS = "ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_WORD_VALUES = dict(zip(f"zero|{_UNITS}|{_TEENS}|{_TENS}".split("|"), [*range(20), *range(20, 100, 10)], strict=True))
_SCALES = {"dozen": 12, "hundred": 1e2, "thousand": 1e3, "lakh": 1e5, "million": 1e6, "crore": 1e7, "billion": 1e9}
_SCALES |= {"trillion": 1e12, "千": 1e3, "万": 1e4, "亿": 1e8}
_PARTS = {"half": 2, "halve": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7}
_PARTS |= {"eighth": 8, "ninth": 9, "tenth": 10, "twelfth": 12, "sixteenth": 16, "hundredth": 100, "thousandth": 1000}
_HAN_DIGITS = dict(zip("零一二三四五六七八九两", [*range(10), 2], strict=True))
_HAN_PLACES = {"十": 10, "百": 100, "千": 1000}

_SCALE, _PART = "|".join(_SCALES), "|".join(_PARTS)
UNDER_100 = rf"(?:(?:{_TENS})(?:[- ](?:{_UNITS}))?|{_TEENS}|{_UNITS}|zero)\b"
_FRACTION = rf"(?:an?|{UNDER_100})[- ](?:{_PART})s?\b"
_WHOLE = rf"(?:{UNDER_100}|a(?= (?:{_SCALE})\b))(?: (?:{_SCALE})\b(?:,? (?:and )?(?!{_FRACTION}){UNDER_100})?){{0,8}}"
_IN_WORDS = (
    rf"\b(?:(?!a (?:third|[a-z]+th) (?!of\b)\w){_FRACTION}|(?<!first )(?<!second )(?<!the )half\b(?!-| (?:an? |the ))"
    rf"|half a(?= (?:{_SCALE})\b)|{_WHOLE}(?: and {_FRACTION}| point(?: (?:zero|{_UNITS})\b)++)?)"
)
_IN_HAN = (
    r"(?<![第这那每同])(?:[零一二三四五六七八九两十][零一二三四五六七八九两十百千万]{0,16})(?![共般些样起直定致分])"
)
# A comma is a decimal point only where it cannot part thousands or the items of a list.
_GROUPED = (
    r"[1-9]\d{0,2}(?:\.\d{3})++,\d\d?+(?![\d,])|[1-9]\d{0,2}(?:[ ']\d{3}(?!\d))++(?:[.,]\d++)?"
    r"|[1-9]\d{0,2}(?:\.\d{3}){2,}+(?![\d.]\d)|(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?!\d)(?:\.\d++)?"
    r"|(?<![\d,])\d++,(?:\d\d(?![\d,])|\d(?= ?[%€a-z])(?! (?:or|and)\b))"
)
_DECIMAL = rf"(?:{_GROUPED}|\d++(?:\.\d++)?|(?<![\w.])\.\d++)(?:e[-+]?\d++)?"
_IN_DIGITS = rf"(?:(?P<whole>\d++) (?=\d\d?/\d))?(?P<numerator>{_DECIMAL})(?: ?/ ?(?P<denominator>{_DECIMAL}))?"
CURRENCY_SIGN = r"[$¢£¥฿\u20a0-\u20c0]"
NUMBER = re.compile(
    rf"(?P<minus>(?<![a-z\d%)])(?<![\d%)] )(?:-|minus |negative )(?:{CURRENCY_SIGN} ?)?)?"
    rf"(?:{_IN_DIGITS}|(?P<words>{_IN_WORDS})|(?P<han>{_IN_HAN}))(?: ?(?P<scale>{_SCALE})s?(?![a-z克米]))?"
)

# Case and spacing tell a scale from a unit: 12M and $12m are millions, 12m and 12 M are not.
_SHORT_SCALE = re.compile(rf"({CURRENCY_SIGN}\d[\d,.]*+) ?([kmbtKMBT])\b|(\d)([kKMB]| ?(?:[mb]n|[MB][Nn]))\b")
_SHORT_SCALES = {"k": "thousand", "m": "million", "b": "billion", "t": "trillion"}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
# Applied in order, these turn LaTeX and typography into what `NUMBER` reads.
_SPELLINGS = [
    (r"[\u2212\u2013]", "-"),
    (r"\u2019", "'"),
    (r"\bno\.? ?(?=\d)(?<![^.] )", "#"),
    (r"\{,\}|,\\!", ","),
    (r"\\[,;:! ]|\\[()\[\]]|~|\\q?quad|\\(?:left|right)\b", " "),
    (r"\\(?=[%$])", ""),
    (r"\^ ?\{?\\circ\}?", "°"),
    (r"\\approx|\u2248|\bequals\b", " = "),
    (r"\\(?:times|cdot)|\u00d7", "*"),
    (r"\\div|÷", "/"),
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac(?:\{([^{}]*+)\}|(\d))(?:\{([^{}]*+)\}|(\d))", r"\1\2/\3\4"),
    (r"\u2044", "/"),
    (r"(?<=\d) ?[*x] ?10 ?\^ ?[{(]?([-+]?\d++)[})]?", r"e\1"),
    (r"(?<=[a-z])\^\{?-?\d\}?", ""),  # the power of a unit
    (r"(?<=\d) (?:dollars?|euros?|pounds?),? (?:and )?(\d\d) (?:cents?|pence)", r".\1"),
    (r"(?<=\d) (?:dollars?|euros?|pounds?),? (?:and )?(\d) (?:cents?|pence)", r".0\1"),
]


def in_plain_notation(text: str) -> str:
    """Lower-case text with its numbers as `NUMBER` reads them."""
    text = re.sub(r"[⁰¹²³⁴-⁹⁻]++", lambda power: "^" + power[0].translate(_SUPERSCRIPTS), text)
    text = normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    text = _SHORT_SCALE.sub(_with_long_scale, text).lower()
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split())


def _with_long_scale(short: re.Match[str]) -> str:
    return f"{short[1] or short[3]} {_SHORT_SCALES[(short[2] or short[4]).strip()[0].lower()]}"


def value_of(number: re.Match[str]) -> float:
    """The value of a match of `NUMBER`. NaN where it has none, as in 1/0."""
    sign, scale = -1 if number["minus"] else 1, _SCALES.get(number["scale"], 1)
    if number["words"] or number["han"]:
        return sign * scale * (_value_of_words(number["words"]) if number["words"] else _value_of_han(number["han"]))
    numerator, denominator = (_without_grouping(number[part] or "1") for part in ("numerator", "denominator"))
    top, bottom = float(numerator), float(denominator)
    if 2**53 <= top < math.inf and not (number["denominator"] or number["scale"]):
        return sign * int(Decimal(numerator))  # a float would merge it with its neighbours
    value = sign * (float(number["whole"] or 0) + top / bottom) * scale if bottom else math.nan
    return value if math.isfinite(value) else math.nan


def _without_grouping(digits: str) -> str:
    if re.search(r",\d\d?(?:e|$)|[ '].*,", digits) or digits.count(".") > 1:
        digits = digits.replace(".", "").replace(",", ".")
    return re.sub("[, ']", "", digits)


def _value_of_words(words: str) -> float:
    if words.startswith("half"):
        return 0.5
    if fraction := re.fullmatch(rf"(?:(.*) and )?(an?|{UNDER_100})[- ]({_PART})s?", words):
        return _value_of_words(fraction[1] or "zero") + _value_of_words(fraction[2]) / _PARTS[fraction[3]]
    whole, _, decimals = words.partition(" point ")
    total = group = 0.0
    for word in re.findall("[a-z]+", whole):
        if word in ("hundred", "dozen"):
            group *= _SCALES[word]
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0.0
        elif word != "and":
            group += _WORD_VALUES.get(word, 1)  # "a"
    return total + group + float("0." + "".join(str(_WORD_VALUES[word]) for word in decimals.split()))


def _value_of_han(characters: str) -> float:
    total = group = digit = 0
    for character in characters:
        if character in _HAN_PLACES:
            group, digit = group + (digit or 1) * _HAN_PLACES[character], 0
        elif character == "万":
            total, group, digit = (total + group + digit) * 10_000, 0, 0
        elif digit:  # 七八 is "seven or eight"
            return math.nan
        else:
            digit = _HAN_DIGITS[character]
    return total + group + digit
