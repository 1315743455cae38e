"""Reads the yes or no that a response commits to."""

import re

from mmrl.rewards.parsing.clauses import plain
from mmrl.rewards.parsing.commitment import Reader, Weight, committed
from mmrl.rewards.parsing.cues import COPULA

_YES = r"yes|yeah|yep|yup|true|affirmative|oui|sí|ja|是的?|对的?|有的?|はい|네|예"
_NO = r"no|nope|false|negative|non|nein|否|いいえ|아니요"
_LEAD_IN = (
    rf"\b(?:{COPULA}|say|and|or|so|thus|hence|therefore|then|but|maybe|perhaps|\w+ly|think|it's|that's|a|clear|definite"
    r"|firm|also|yes|no) "
)
# A verdict ends its clause, which tells "I would say no" from "no fracture" and "No idea".
_VERDICT = re.compile(
    rf"(?:^|[:/(,]|{_LEAD_IN}|(?<=yes)|(?<=\bno))[\W_]{{0,8}}+(?:(?P<yes>{_YES})|{_NO})"
    r"(?=[\W_]{0,8}+$| ?[,/(]| (?:and|or|yes|no)\b)"
)
_AGREES = r"absolutely|definitely|indeed|correct|that(?:'s| is) (?:right|correct)"
# Other ways to give a verdict, some of which would be taken for denials.
_IDIOMS = [
    (
        r"(?:^|(?<=[.!\n])) ?(?:(?:absolutely|definitely|certainly|of course|I'm afraid) not|not at all|not really"
        r"|I don't think so|不是的?|没有|不)(?=[.,!\n\u3002\uff0c]|$)",
        " no",
    ),
    (r"^(?:it|there|they) (?:(?:is|are|does|do) not|isn't|aren't|doesn't|don't)(?=[.,!\n]|$)", "no"),
    (r"(?<=, |d )no (?:in|for) (?:an)?others?\b", "no"),
    (r" (?:is|are) (?:false|not true)\b|(?<=statement|the claim) is (?:incorrect|not correct)\b", ": no"),
    (
        r"^(?:(?:indeed,? )?(?:it|there|they) (?:sure |certainly )?(?:is|are|does|do)|I think so"
        rf"|{_AGREES})(?=\W*+\Z)|^(?:{_AGREES})(?=,)",
        "yes",
    ),
]


def read_yes_no(response: str) -> bool | None:
    """Whether a response commits to yes (or true) or to no (or false). None if to neither."""
    return committed(response, Reader(_mentions, _prepare))


def _prepare(prose: str) -> str:
    prose = prose.strip()
    for idiom, verdict in _IDIOMS:
        prose = re.sub(idiom, verdict, prose, flags=re.I)
    return prose


def _mentions(clause: str) -> list[tuple[bool, Weight]]:
    return [(bool(found["yes"]), Weight.BARE) for found in _VERDICT.finditer(plain(clause))]
