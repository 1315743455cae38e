"""Cuts prose into clauses, and gives each its stance: what it does with any answer that it names."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple

from mmrl.rewards.parsing import cues
from mmrl.rewards.parsing.layout import SLOT
from mmrl.rewards.parsing.notation import UNDER_100


class Stance(Enum):
    """What a clause does with the values in it."""

    ASSERTS = auto()  # It is 7
    CONCLUDES = auto()  # so it is 7
    EXPLAINS = auto()  # because 3 are on the left
    REPORTS = auto()  # Is it 7? / You asked about 7 / At first I thought 7
    PLANS = auto()  # We need to add 3 and 4
    DENIES = auto()  # I do not see 7
    REJECTS = auto()  # 7 is wrong
    HEDGES = auto()  # It might be 7
    DISJOINS = auto()  # (7) or 8
    RIVALS = auto()  # It could also be 8
    DOUBTS = auto()  # I cannot tell


class Revision(Enum):
    """What a clause does to the answers before it."""

    NONE = auto()
    RECHECKS = auto()  # they stand unless another follows
    RETRACTS = auto()


class Clause(NamedTuple):
    """A part of a sentence with one stance."""

    text: str
    stance: Stance
    revision: Revision
    sentence: int


_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PLAIN = _FULL_WIDTH | str.maketrans(f"{ascii_uppercase}\u2019\u00a0\t\r", f"{ascii_lowercase}'   ")
_REACH = 160  # how far a rule looks from a comma, which keeps splitting linear

_OPAQUE = re.compile(
    r"\\\[(?:[^\\]|\\[^\[\]])*+\\\]|\$\$[^$]++\$\$|\\begin\{(?:[^\\]|\\(?!begin|end))*+\\end"
    r"|(?<=\w [\"\u201c])[\w' ]{1,40}+(?=[.!,]?[\"\u201d])"  # quoted words: The sign says "No entry"
)
_BRACKET = re.compile(r"(?P<document>[{\[](?=\s*+[\"'{\[\n]|\n))|(?P<open>[{\[])|[}\]]")
_SENTENCE_END = re.compile(
    r"(?<![,\s])[ ]*+\n\s*+|(?<=\s)\n|\u3002"
    r"|(?<![.!?])(?<!\be\.g)(?<!\bi\.e)(?<!\bvs)(?<!\b(?:sq|mr|ms|dr|st|rs|cu))(?<!\b(?:fig|mrs))(?<!\bapprox)"
    rf"(?<!\b[a-z]\.[a-z])(?!\.[ ]\d(?<=\bno\.[ ]\d))[.!?]++[\"'*)\u201d]*+(?:[ ]++(?![-+*/=] \d)|(?=[{cues.CJK}]))"
)
_BULLET = re.compile(r"(?:(?:[-*+\u2022>]|#{1,6}) ++|\d\d?[.)] ++(?=\S))++")
_BREAK = re.compile(
    rf"(?P<comma>,(?: ++|(?=[{cues.CJK}])|(?<=[{cues.CJK}],)))|(?P<colon>: ++)"
    r"|(?P<stop>; ++| ?\u2014 ?| [-\u2013] (?=\W{0,2}[a-z']{2,} [a-z]{2}|(?:in)?correct|wrong|no\b|yes\b))"
    r"|(?P<bracket> \((?=(?:or|alternatively|otherwise|maybe|perhaps|possibly|probably|not|but|though|although|could"
    r"|might|since|because|i|it)\b))"
    r"|(?P<and> (?=and ))|(?P<or> (?=or )|(?=或|还是))"
    rf"| (?={cues.SUBORDINATING}|(?:which|whose|unless|although|though|however)\b"
    r"|so (?:the|it|there|i|we|that's|\w+ is)\b"
    r"|(?<!anything )(?<!everything )(?<!all )(?<!any )but\b|as (?:it|they|there)\b|(?<!but )after [a-z]+ing\b)"
    r"|(?:(?<=^yes)|(?<=^no)) (?=(?:it|there|they|this|the|he|she|i|we|you|wait|indeed|of course)\b)"
    r"|(?P<subject> (?=(?:it|there|this)(?:'s| is| are) ))"
)
_OPENS_CLAUSE = re.compile(
    rf"(?:and )?(?:{cues.CONCLUDING}|{cues.CONTRASTING}|{cues.SUBORDINATING}|{cues.DETAILING}|[{cues.CJK}]"
    r"|(?:it|there|they|we|i(?= [a-z]|')|this|that|or|not|no|yes|never|maybe|perhaps|possibly|probably|likely|actually"
    r"|wait|sorry|otherwise|alternatively|unless|depending|for example|e\.g)\b)"
)
_AND_OPENS_CLAUSE = re.compile(r"and (?:so|therefore|thus|hence|not|no|nothing|none|maybe|perhaps|possibly)\b")
_INSIDE_LIST = re.compile(r"(?:^|[ (,])[a-j]\)?\0\(?[a-j]\)?(?:,| and| or| are)|\d\0\d++(?:,| and| or)")
# As in "Spain, with 45%, has the most".
_INTERRUPTION = re.compile(
    rf"[^,]{{1,80}}+(, (?:{cues.SUBORDINATING}|{cues.DETAILING}|however|therefore|then)[^,{SLOT}]{{0,120}}+,)"
    rf" (?:{cues.COPULA}|ha[sd]|have|shows)\b"
)
_GROUNDS = re.compile(r"(?:given|based on|judging (?:by|from)|considering|according to) (?:the|its|their) \w")
_BOUND = re.compile(r"or (?:more|less|fewer|longer|older|younger)\b")
_LONG_AFTER_NUMBER = re.compile(r"\d%? (?:[a-z']++ ){6,}+[a-z]++$")
_SUBORDINATE = re.compile(rf"(?:and )?(?:{cues.SUBORDINATING}|{cues.DETAILING})")
_STEP = re.compile(r"(?:and )?[a-z]+ing [^,]{0,60} (?:gives|yields|leaves|makes)\b")
_COUNTED = re.compile(rf"(?:only )?(?:\d++|{UNDER_100}) [a-z ]{{3,40}} (?:not|n't) (?:[a-z]+ing|have|wear)\b")
_RESERVATION = re.compile(
    rf"(?:{cues.CONTRASTING}),? (?:i|i'm|don't|do not|(?:it|that) (?:might|may))\b(?! (?:do not|don't) see)"
)
_CONTRAST = re.compile(cues.CONTRASTING)
_ENDS_IN_VERB = re.compile(rf"\b(?:{cues.COPULA}|shows|reads|says|contains|get|see|at|follows)\W*+$")
_FRESH_VERB = re.compile(rf"(?<!that )(?<!who )(?<!which )\b{cues.COPULA}\b|: {SLOT}")
# A pronoun as the verb's subject opens a clause under the negation: "no way it is B", "by no means is it B".
_EMBEDDED = re.compile(rf"\b(?:(?:it|this|there|they) {cues.COPULA}|(?:is|are) (?:it|this|there|they))\b")
_RELATIVE = re.compile(r"\w (?:that|who|where)\b(?! (?:it|the|this|there)\b)")
_QUESTION = re.compile(r"\?[\s\"'*)?!]*+$")
_EDGES = " \n*_\"'(,"


def plain(text: str) -> str:
    """The text in lower case with ASCII punctuation, as `cues` expects, and of the same length."""
    return text.translate(_PLAIN)


def split_clauses(text: str, *, splits_or: bool = True) -> Iterator[Clause]:
    """The clauses of a text, in order. Formulas and JSON are never cut, and hold no cues."""
    carried = None  # a cue that stands alone, such as "So," or "Conclusion:", is about what follows it
    for number, (sentence, skeleton) in enumerate(_sentences(text, _skeleton(text))):
        if aside := _INTERRUPTION.match(skeleton):
            sentence, skeleton = (whole[: aside.start(1)] + whole[aside.end(1) :] for whole in (sentence, skeleton))
        for start, end, stance, revision, is_cue in _parse(skeleton, splits_or):
            if carried and stance is Stance.ASSERTS:
                stance, carried = carried, None
            if is_cue and stance in (Stance.CONCLUDES, Stance.HEDGES, Stance.RIVALS):
                carried = stance
            yield Clause(sentence[start:end].strip(), stance, revision, number)


def _skeleton(text: str) -> str:
    """The text with the insides of its formulas, quotations and documents blanked out."""
    skeleton = _OPAQUE.sub(lambda opaque: _blank(opaque[0]), plain(text))
    pieces, done, depth = [], 0, 0
    for bracket in _BRACKET.finditer(skeleton):
        if not depth and bracket["document"]:
            pieces.append(skeleton[done : bracket.end()])
            done, depth = bracket.end(), 1
        elif depth and not (depth := depth + (1 if bracket.lastgroup else -1)):
            pieces.append(_blank(skeleton[done : bracket.start()]))
            done = bracket.start()
    return "".join(pieces) + (_blank(skeleton[done:]) if depth else skeleton[done:])


def _blank(text: str) -> str:
    return "~" * len(text)


def _sentences(text: str, skeleton: str) -> Iterator[tuple[str, str]]:
    start = 0
    while start < len(text):
        starts_line = not start or "\n" in skeleton[max(0, start - 12) : start].rstrip(" ")[-1:]
        if starts_line and (bullet := _BULLET.match(skeleton, start)) and _is_listed(skeleton, bullet):
            start = bullet.end()
        end = found.end() if (found := _SENTENCE_END.search(skeleton, start)) else len(text)
        if skeleton[start:end].strip():
            yield text[start:end], skeleton[start:end]
        start = end


def _is_listed(skeleton: str, bullet: re.Match[str]) -> bool:
    """Whether a bullet marks a list item, unlike the answer in "7. There are 3 and 4" or the sign in "> 5"."""
    if numbered := re.match(r"\d++", bullet[0]):
        count = int(numbered[0])
        around = "\n" + skeleton[max(0, bullet.start() - 2000) : bullet.end() + 2000]
        return bool(re.search(rf"\n *+(?:{count - 1}|{count + 1})[.)] ", around))
    return bullet[0][0] not in ">+" or not skeleton[bullet.end() : bullet.end() + 1].isdigit()


@lru_cache(maxsize=4096)  # a policy that has collapsed repeats itself
def _parse(sentence: str, splits_or: bool) -> list[tuple[int, int, Stance, Revision, bool]]:
    parsed: list[tuple[int, int, Stance, Revision, bool]] = []
    asks = bool(_QUESTION.search(sentence[-_REACH:]))
    extents = list(_extents(sentence, splits_or))
    opening = True  # nothing but interjections so far
    for index, (start, end, joint) in enumerate(extents):
        words = sentence[start:end].strip(_EDGES)
        is_cue = bool(cues.INTERJECTION.match(words))
        is_last = index == len(extents) - 1
        stance = _stance(words)
        if joint == "or":  # "not A or B" denies both
            stance = Stance.DISJOINS if parsed[-1][2] in _COMMITTING else parsed[-1][2]
        elif stance is Stance.DOUBTS and cues.NEARLY_SURE.search(words) and sentence.startswith(", but ", end):
            stance = Stance.EXPLAINS
        elif stance is Stance.HEDGES and (_CONTRAST.match(words) or (is_cue and is_last)):
            stance = Stance.RIVALS if parsed or not is_cue else Stance.DOUBTS
        elif not is_last and words in ("first", "next", "now", "finally", "here"):
            stance = Stance.EXPLAINS
        elif stance is Stance.DENIES and _RESERVATION.match(words):
            stance = Stance.DOUBTS
        elif stance in (Stance.ASSERTS, Stance.DENIES, Stance.HEDGES) and not is_cue:
            reopens = words.startswith("but ") and not cues.FINITE_VERB.search(words)
            is_fronted = (opening or reopens) and not is_last and cues.FRONTED.match(words.removeprefix("but "))
            is_detail = not opening and joint != "colon" and _SUBORDINATE.match(words) and not _STEP.match(words)
            follows = parsed[-1][2] if parsed and not opening else None
            is_set_off = follows is Stance.EXPLAINS or (follows in _COMMITTING and joint == "stop")
            is_gloss = stance is Stance.ASSERTS and is_set_off and words.count(" ") > 1 and _is_phrase(words)
            stance = Stance.EXPLAINS if is_fronted or is_detail or is_gloss else stance
            if parsed and parsed[-1][2] is Stance.PLANS and words.startswith("which is"):
                stance = Stance.CONCLUDES
        if asks and stance not in (Stance.RIVALS, Stance.DOUBTS, Stance.HEDGES):
            stance = Stance.REPORTS
        parsed.append((start, end, stance, _revision(words, sentence, index), is_cue and not words.startswith("no")))
        opening = opening and (is_cue or stance is Stance.EXPLAINS) and not words.startswith(("yes", "no"))
    return parsed


_COMMITTING = (Stance.ASSERTS, Stance.CONCLUDES, Stance.DISJOINS)


def _is_phrase(words: str) -> bool:
    """Whether the words are a gloss with no verb or number, as in "Kitchen - a stove and a sink"."""
    return not (cues.FINITE_VERB.search(words) or cues.HEDGES.search(words) or re.search(r"\d", words))


def _extents(sentence: str, splits_or: bool) -> Iterator[tuple[int, int, str | None]]:
    """Each clause's start and end, and the kind of break before it. The commas of a list do not break it."""
    start, joint = 0, None
    for found in _BREAK.finditer(sentence):
        before = sentence[start : min(found.start(), start + _REACH)].lstrip(" \n*_\"',").rstrip(_EDGES)
        after = sentence[found.end() : found.end() + _REACH].lstrip(_EDGES)
        kind = found.lastgroup
        is_joined_by_or = (
            not splits_or and after.startswith("or ") and SLOT not in before and not cues.HEDGES.search(after)
        )
        if not before or is_joined_by_or or not _breaks(kind, before, after):
            continue
        yield start, found.start(), joint
        start, joint = found.end(), kind
    yield start, len(sentence), joint


def _breaks(kind: str | None, before: str, after: str) -> bool:
    if kind == "colon":
        is_clause = cues.FINITE_VERB.search(before) and not _ENDS_IN_VERB.search(before) and after[:1] != SLOT
        sets_scene = cues.FRONTED.match(before) and not cues.FINITE_VERB.search(before) and after[:1] != SLOT
        return bool(
            is_clause or sets_scene or cues.RETRACTS.search(before) or before in ("yes", "no") or before.isdigit()
        )
    if kind == "subject":  # the comma is often left out of "Given its size, it is a violin"
        return bool(_GROUNDS.match(before) and not cues.FINITE_VERB.search(before))
    if kind == "or":  # far from the number, "once a week or more" bounds something else
        return not (_BOUND.match(after) and _LONG_AFTER_NUMBER.search(before))
    if kind is None:  # "since" is inside the subject in "The rise since 2010 is 12"
        is_subject = before.startswith("the ") and not cues.FINITE_VERB.search(before)
        return not (is_subject and cues.FINITE_VERB.search(after)) or after.startswith("because ")
    if kind not in ("comma", "and"):
        return True
    if _OPENS_CLAUSE.match(after) if kind == "comma" else _AND_OPENS_CLAUSE.match(after):
        return True
    is_in_brackets = before.count("(") + before.count("[") > before.count(")") + before.count("]")
    if is_in_brackets or _INSIDE_LIST.search(f"{before[-4:]}\0{after[:12]}"):
        return False
    if kind == "comma" and (
        cues.INTERJECTION.match(before) or cues.FRONTED.match(before) or cues.RETRACTS.search(before)
    ):
        return True
    has_verb = cues.FINITE_VERB.search(re.split(", | and ", after, maxsplit=1)[0])
    return bool(has_verb and (kind == "comma" or cues.FINITE_VERB.search(before)))


def _stance(words: str) -> Stance:
    if cues.DOUBTS.search(words):
        return Stance.DOUBTS
    if cues.RIVALS.search(words) and not words.startswith("or rather"):
        return Stance.RIVALS
    if cues.REPORTS.search(words):
        return Stance.REPORTS
    if _governs(cues.REJECTS, words):
        return Stance.REJECTS
    if _governs(cues.DENIES, words):
        return Stance.DENIES
    if cues.HEDGES.search(words):
        return Stance.HEDGES
    if cues.PLANS.search(words) and "=" not in words and SLOT not in words:
        return Stance.PLANS
    return Stance.CONCLUDES if cues.CONCLUDES.search(words) else Stance.ASSERTS


def _governs(negation: re.Pattern[str], words: str) -> bool:
    """Whether a negation is the clause's own, and not part of a description: "the one that is not red is B"."""
    if not (found := negation.search(words)) or _COUNTED.match(words):  # "3 men are not wearing hats"
        return False
    if verb := _FRESH_VERB.search(words, found.end()):  # in "does not seem to be", the verb itself projects
        if _EMBEDDED.search(words, found.end(), verb.end() + len(" there")):
            return True
        return bool(cues.PROJECTS.search(words, found.start(), verb.end()) or negation.search(words, verb.end()))
    relative = _RELATIVE.search(words, 0, found.start())
    return not (relative and cues.FINITE_VERB.search(words, 0, relative.start() + 1))


def _revision(words: str, sentence: str, index: int) -> Revision:
    if cues.RETRACTS.search(words):
        only_checks = words.endswith(("wait", "hold on")) and re.search(r"\blet(?: me|'s| us)\b", sentence[:_REACH])
        return Revision.RECHECKS if only_checks else Revision.RETRACTS
    if not index and words.startswith("actually"):
        return Revision.RETRACTS
    return Revision.RECHECKS if cues.RECHECKS.search(words) else Revision.NONE
