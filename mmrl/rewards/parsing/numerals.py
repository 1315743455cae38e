"""Reads the number that a response commits to."""

import math
import re

from mmrl.rewards.parsing.commitment import Reader, Weight, committed
from mmrl.rewards.parsing.cues import CJK, COPULA, FINITE_VERB
from mmrl.rewards.parsing.notation import CURRENCY_SIGN, NUMBER, UNDER_100, in_plain_notation, value_of

_NUMERAL = re.compile(
    r"[-+]?[$€£]?-?(?:{0})(?: ?/ ?(?:{0}))? ?%?".format(
        r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|\.\d++)(?:e[-+]?\d++)?"
    )
)

_MONTH = r"(?:jan|feb|mar|apr|jun|jul|aug|sep|oct|nov|dec)(?:[a-z]{0,4}(?:ary|ber|ust)|ch|il|e|y|t)?\b\.?"
# "The left one" is a pronoun. After a verb ("this is one") or a word for a number ("the digit one") it is not.
_ADJECTIVE = rf"(?!{UNDER_100}|(?:digit|number|numeral|figure|value|answer)\b)[a-z]++(?<![^su]s)"
# These hold digits or number words, and state no quantity.
_NO_QUANTITY = re.compile(
    "|".join(
        [
            r"(?<![a-z\d\\])(?!(?:usd|eur|gbp|chf|inr|myr|r[smp])\d|(?<=\d )x\d)[a-z]++(?:-|_\{?)?\d(?:[.,]?\d"
            r"|[a-z_])*+",  # CO2
            r"(?<![\d.])\d++(?:st|nd|rd|th|-?d)\b|第 ?\d++",
            r"\b(?:figure|fig\.|table|step|question|problem|page|panel|row|column|section|image|picture|frame|item"
            r"|part|line|bar|group|day|week|level|class|option|route|room|grade|version|chapter"
            r"|case) #?\d++(?![\d.,]*+ ?%|[.,]\d)(?=[:.,)]| \w|$)",
            r"(?<=\d )(?:out )?of (?:the )?\d++(?= [a-z]+s (?:are|were|have)\b)",
            r"\bper \d[\d,.]*+|\bat \d\d?:\d\d\b",
            rf"\b{_MONTH} \d\d?\b(?![.,]\d)|\b\d\d? {_MONTH}|\b\d{{4}}-\d\d-\d\d\b|\b\d\d?/\d\d?/\d{{2,4}}\b",
            rf"\b(?:(?:this|that|the|which|each|every|any|another|no)[- ](?:{_ADJECTIVE} )?"
            rf"|(?:hard|tough|tricky|difficult|missed|extra) )one\b(?! (?:hundred|thousand|[mb]illion)"
            rf"|(?:,|,? or|,? and)? (?:\d|{UNDER_100}))",
            r"\bone (?:of|by one|for each|per|another|can|could|might)\b"
            r"|\b(?:to )?(?:\d|one|two|three) (?:decimal|significant)",
            r"</?[a-z|_]++>",
        ]
    )
)
_NAMED_BY_NUMBER = re.compile(
    r"(?:it's |[a-z ]+ is (?:in |on )?)?(?:page|row|column|line|day|week|level|class|route|room|grade"
    r"|group) (\d{1,9})\.?"
)
_ASIDE = re.compile(r"(?<=[^-+*/=( ]) ?\([^()]*+\)(?! ?[-+*/=])")
_OPERAND = rf"(?:{CURRENCY_SIGN} ?)?(?<![\d.])\d++(?:[.,]\d++)*+(?: ?(?!x\b)[a-z%°]++)?(?: \([a-z ]++\))?[ )]*+"
_ARITHMETIC = re.compile(rf"(?:(?<![\w)] )-)?{_OPERAND}(?:[-+*/x^][-( ]*+{_OPERAND})*+(?P<equals>=)?")
_UNEVALUATED = re.compile(r"\d(?: ?[+*^] ?[\d({]|x\d|π|\\pi)|√|\\sqrt")

_BOUND_BEFORE = re.compile(
    r"(?:\b(?:than(?: or equal to)?|at least|at most|over|under|above|below|exceeds?|exceeding|upwards of"
    r"|a m(?:in|ax)imum of"
    r"|(?<!add )(?<!adds )(?<!sum )(?<!sums )(?<!went )up to) "
    r"|(?:[≤≥]|(?<![-=])[<>]=?|\\[lg](?:eq?|t)|至少|最多|超过|[大小多少]于) ?)"
    rf"(?:about |around |roughly )?{CURRENCY_SIGN}?$"
)
_BOUND_AFTER = re.compile(
    r"%?\+|-?ish\b| (?:plus|minus)\b(?! \W?\d)|(?<=0)s\W*+$|个?以[上下]"
    r"|%?(?: ?[a-z]++)?,? \(?(?:and (?:up|above|below|over|under)|at (?:least|most|minimum))\b(?! \w)"
)
_PREDICATE = re.compile(
    rf"(?:\b(?:{COPULA}|it's|that's|(?:comes?|amounts?|equal|(?:add|sum)s? up|point(?:s|ing)) to"
    r"|stands at|stood at|reads|reach(?:es|ed)?|sold|costs?|weighs|measures"
    r"|by|gives|leaves|yields|makes?|get)|[=:是为]|等于)"
    r" ?(?:(?:about|around|roughly|approximately|exactly|only|just|nearly|therefore|then|clearly|probably|[a-z]{3}) )?"
    rf"{CURRENCY_SIGN}{{0,2}} ?$"
)
_PREPOSITION = re.compile(
    r"\b(?:in|from|to|between|since|during|until|among|across|aged?|ages|the|these|those|all|both|other"
    r"|(?:after|before|versus|vs\.?|against|with|at|on|for)(?: an?)?|first"
    rf"|last|top|out of|each|and(?= \d{{4}})|(?:of|in) the \w++"
    rf"|in (?!total|all|about|around|fact|only|exactly)[a-z]++) {CURRENCY_SIGN}?$"
)
_JUDGED = re.compile(
    r"%? (?:is|seems|would be) (?:also |the |a )?(?:possib|plausible|correct|right|answer|too |wrong|incorrect)"
)
_YEARS = frozenset(range(1800, 2100))
_YEAR = re.compile(r"(?:1[89]|20)\d\d")
_OUTCOME = re.compile(
    r"(?:\d ?[a-z%]*+|\)|\b[xyn]|^) ?=|\b(?:total|altogether|in all|combined|sum|difference|gap|average|mean|median"
    r"|ratio|product|result|remain\w*"
    r"|but only|gives|leaves|yields|makes|get)\b|共|合计|总"
)
_SCENE = re.compile(
    r"\b(?:image|picture|photo|chart|graph|plot|table|figure|it) (?:shows|has|contains|displays|compares)\b"
)
_AROUND_BARE = re.compile(
    r"(?:about|around|roughly|approximately|approx\."
    rf"|exactly)?\W*+(?:[a-z]{{2,3}}\W*+)?#(?: ?[a-z{CJK}°%/]++){{0,2}}\W*+"
)
_NONE = re.compile(
    r"(?<=\bthere are )no(?= (?:[a-z]++ )?[a-z]+s\b| people| children| men| women)|(?<=\bthere are )none\b"
    r"|\A\W*+none\W*+\Z",
    re.I,
)
_RESTATED = re.compile(r"(?<![\d.])(\d*+\.\d++),? \(?or (?:about )?(\d++(?:\.\d++)?) ?%")
_REACH = 40  # how far before and after a number its words are sought


def parse_numeral(text: str) -> float | None:
    """The value of text that is a number in digits and nothing else, such as "-1,234.5", "3/4" or "50%"."""
    text = " ".join(text.lower().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-").split())
    number = NUMBER.search(text) if _NUMERAL.fullmatch(text) else None
    return None if number is None or math.isnan(value := value_of(number)) else value


def read_number(response: str) -> float | None:
    """The one number that a response commits to, in digits or in words. Units are ignored, and a bound is no number."""
    value = committed(response, Reader(_mentions, _prepare, same=lambda a, b: a == b or (a != a and b != b)))
    return None if value is None or math.isnan(value) else value


def _prepare(prose: str) -> str:
    """Counts "there are none" as 0, and drops the percentage in "0.25, or 25%"."""
    return _RESTATED.sub(
        lambda said: said[1] if math.isclose(100 * float(said[1]), float(said[2])) else said[0], _NONE.sub("0", prose)
    )


def _mentions(clause: str) -> list[tuple[float, Weight]]:
    text = in_plain_notation(clause)
    if named := _NAMED_BY_NUMBER.fullmatch(text):
        return [(float(named[1]), Weight.PLAIN)]
    text = _NO_QUANTITY.sub("it", text)
    if NUMBER.search(outside := _ASIDE.sub("", text)):
        text = outside
    is_outcome = bool(_OUTCOME.search(text))
    if "=" in text:
        text = _ARITHMETIC.sub(lambda working: " =" if working["equals"] else working[0], text)
    if _UNEVALUATED.search(text.rpartition("=")[2]):
        return [(math.nan, Weight.PLAIN)]
    numbers = list(NUMBER.finditer(text))
    befores = [text[max(0, number.start() - _REACH) : number.start()] for number in numbers]
    # What comes before the first "is" that has a number is the subject: "The value for 18 to 24 is 7".
    first = next((index for index, before in enumerate(befores) if _is_predicate(before)), 0)
    has_verb, is_scene = FINITE_VERB.search(text), _SCENE.search(text)
    mentions: list[tuple[float, Weight]] = []
    for number, before in zip(numbers[first:], befores[first:], strict=True):
        after = text[number.end() : number.end() + _REACH]
        is_bound = _BOUND_BEFORE.search(before) or _BOUND_AFTER.match(after)
        is_range = mentions and re.search(r"[\d%] ?(?:-|to|and|or) ?\W?$", before)
        if is_bound and mentions and not is_range:  # "3 bars are above 50"
            continue
        if is_range:
            weight = mentions[-1][1]
        elif not has_verb and not is_outcome and len(numbers) == 1 and _AROUND_BARE.fullmatch(f"{before}#{after}"):
            weight = Weight.BARE
        elif not _PREDICATE.search(before) and (
            _PREPOSITION.search(before)
            or _YEAR.fullmatch(number[0])
            or re.match(r"-[a-z]| (?:per(?! cent)|each)\b", after)
            or (has_verb and before in ("", "and ") and not is_outcome and not _JUDGED.match(after))
        ):
            weight = Weight.PASSING
        elif is_outcome:
            weight = Weight.RESULT
        else:
            weight = Weight.PASSING if is_scene and not _PREDICATE.search(before) else Weight.PLAIN
        mentions.append((math.nan if is_bound else value_of(number), weight))
    quantities = [mention for mention in mentions if mention[1] is not Weight.PASSING or mention[0] not in _YEARS]
    return _without_addends(quantities or mentions, text)


def _is_predicate(before: str) -> bool:
    """Whether these words introduce a stated value, unlike "dividing by" or "at x ="."""
    return bool(_PREDICATE.search(before)) and not re.search(
        r"(?:ing (?:\w++ )?by|^by|\b(?:at|when|for|if) \w ?=) ?$", before
    )


def _without_addends(mentions: list[tuple[float, Weight]], text: str) -> list[tuple[float, Weight]]:
    """Keeps only the total of "7 people, 4 men and 3 women" or "4 men and 3 women make 7"."""
    values = [value for value, _ in mentions]
    is_level = len({weight for _, weight in mentions[1:]}) == 1 and mentions[-1][1] is not Weight.PASSING
    if len(values) > 2 and is_level and not re.search(r"\d\W++(?:and |or )?\d", text):
        for total in (mentions[0], mentions[-1]):
            if math.isclose(2 * total[0], sum(values)):
                return [(total[0], max(total[1], Weight.PLAIN))]
    return mentions
