"""Finds the one answer that a response commits to. It never sees the label, so naming more answers gains nothing.

`layout` finds the marked answers, and `clauses` the stance of each clause. A `Reader` finds one kind of value in a
clause. This file weighs what they find, in the same way for every kind.
"""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, lru_cache
from typing import Generic, NamedTuple, TypeVar

from mmrl.rewards.parsing import cues
from mmrl.rewards.parsing.clauses import Clause, Revision, Stance, plain, split_clauses
from mmrl.rewards.parsing.layout import SLOT, Marked, restored, take_answers, visible_text

Value = TypeVar("Value")

_MAX_DEPTH = 3  # a tag, a box in it and a marker in that
_MAX_BOLD = 12  # with more, bold type singles nothing out
_MAX_TESTED = 12  # a check is about one of the last claims, which keeps reading linear
_OPERAND = re.compile(r"\d++(?:[.,]\d++)*+")
_SCENE = re.compile(r"(?:from|between|at|in|during|with|lasting|located|which is) ")
_ENDS_WITH = re.compile(r"\b(?:with|in|on|at|by|from|for|as|(?<!next )to)(?: an?| the)? \0[.!]?$")
_BUT = re.compile(r"(?:but|however|yet)\b")
_FLAT_DENIAL = re.compile(r"\W*+(?:but )?(?:(?:it|this|that)(?:'s not| is not| isn't)|not) (?:an? )?\S++\s*+$")
_WORD = re.compile(r"[^\W\d]{2,}+|:")
_CUT_OFF = re.compile(r"(?:\b(?:the|an|of|and|to|is|are|with|has|in|at|then|we|by)|[,+=])\s*+$")
_ANAPHOR = re.compile(
    r"\W*+(?:(?:but|and|however|no|so)\W++)?"
    r"(?:(?:that|this|it|which)(?: (?:answer|option|one|statement))?(?:'s| is| was| would| can| seems)|incorrect|wrong"
    r"|not |错误|不正确|[\u2717\u2718\u274c])"
)


class Weight(IntEnum):
    """How plainly a clause states a value as the answer."""

    PASSING = 0  # in 2019
    PLAIN = 1  # it has 7
    FOCAL = 2  # Spain has the most
    RESULT = 3  # 3 + 4 = 7
    BARE = 4  # 7
    MARKED = 5  # Answer: 7


@dataclass(frozen=True)
class Reader(Generic[Value]):
    """The rules for finding one kind of value, such as a number or an option letter, in a clause."""

    mentions: Callable[[str], Sequence[tuple[Value, Weight]]]  # those in one clause
    prepare: Callable[[str], str] = str  # rewrites notation that would be cut apart, or mistaken for a cue
    same: Callable[[Value, Value], bool] = operator.eq
    join: Callable[[list[Value]], Value] | None = None  # for an answer whose parts may be spread over clauses
    exclusive: bool = False  # whether a second value is always a second guess, and never a mere detail
    has_parts: bool = False  # whether doubt may be about one part, so that the rest stands
    splits_or: bool = True  # False where "or" can be part of a value
    verbatim: bool = False


class _Claim(NamedTuple, Generic[Value]):
    values: list[Value]  # distinct, and at most two. Only a claim with exactly one can be the answer
    weight: Weight
    clause: Clause
    position: int


class _Outcome(NamedTuple, Generic[Value]):
    values: list[Value]  # the answer, if there is one
    is_evasive: bool  # with no answer: whether the text hedged, as opposed to naming nothing


def committed(response: str, reader: Reader[Value]) -> Value | None:
    """The one value that a response commits to. None if it names none, or hedges, denies or withdraws it."""
    text, bold = visible_text(response, reader.verbatim)
    values, _ = _Weigher(reader, bold if len(bold) <= _MAX_BOLD else []).read(text, 0)
    return values[0] if values else None


@lru_cache(maxsize=64)  # a label is read again for each of its responses
def answer_span(response: str, *, verbatim: bool = False) -> str | None:
    """The text that a response marks as its answer, or all of it if it marks none. None if it stands by no one mark.

    Thinking is dropped. Markdown and LaTeX's fonts, such as \\text{}, are removed unless `verbatim` is set. Strings in
    JSON are never changed.
    """
    text, _ = visible_text(response, verbatim)
    spans, _ = _SpanWeigher(Reader(lambda _: (), same=_same_words, verbatim=verbatim), []).read(text, 0)
    return spans[0] if spans else None


def _same_words(first: str, second: str) -> bool:
    return first.casefold().rstrip(".,").split() == second.casefold().rstrip(".,").split()


@dataclass
class _Record(Generic[Value]):
    """What a text has said since it last retracted."""

    claims: list[_Claim[Value]] = field(default_factory=list)
    objections: list[_Claim[Value]] = field(default_factory=list)  # hedges, doubts and denials
    rechecked: int = -1  # the position of the last clause that went over the answer again
    planned: int = -1  # and of the last that announced more work
    checked: int = -2  # the sentence that began a check
    tested: _Claim[Value] | None = None  # the answer that stood then


class _Weigher(Generic[Value]):
    """Reads one response with one reader."""

    def __init__(self, reader: Reader[Value], bold: list[str]) -> None:
        self._reader = reader
        # Cached, since a policy that has collapsed repeats itself.
        self._mentions = cache(lambda text: reader.mentions(restored(text, reader.verbatim)))
        self._stressed = [
            value for phrase in dict.fromkeys(bold) for value, _ in self._mentions(reader.prepare(phrase))
        ]
        self._only_bold = bold[0] if len(set(bold)) == 1 else ""

    def read(self, text: str, depth: int) -> _Outcome[Value]:
        marked = take_answers(text) if depth < _MAX_DEPTH else Marked(text, [], False)
        return self._weigh(marked, depth)

    def _weigh(self, marked: Marked, depth: int) -> _Outcome[Value]:
        if marked.is_enclosed and marked.prose.strip() == SLOT:  # the usual case, with nothing to weigh
            return _Outcome(self.read(marked.answers[0], depth + 1).values, True)
        record: _Record[Value] = _Record()
        answers, was_evasive = iter(marked.answers), False
        prose = self._reader.prepare(marked.prose)
        previous, last_plan, last_sentence = None, None, 0
        clauses = list(split_clauses(prose, splits_or=self._reader.splits_or))
        for position, clause in enumerate(clauses):
            if slots := clause.text.count(SLOT):
                inner = [self.read(next(answers, ""), depth + 1) for _ in range(slots)]
                values = self._distinct([value for outcome in inner for value in outcome.values])
                if not values and not marked.is_enclosed and not any(outcome.is_evasive for outcome in inner):
                    record.claims = [claim for claim in record.claims if claim.weight is Weight.MARKED]
                    continue  # "Answer:" was a heading, and the answer may yet follow
                claim = _Claim(values if all(one.values for one in inner) else [], Weight.MARKED, clause, position)
            else:
                claim = _Claim(*self._strongest(clause), clause, position)
            stands_out = self._reader.exclusive or (bool(self._only_bold) and self._is_stressed(claim.values))
            stands_out |= clause.text.startswith("which is ") and (not previous or previous.position < position - 1)
            if stands_out and not slots and _locates(clause, clauses[max(0, position - 1) : position + 2]):
                claim = claim._replace(clause=clause._replace(stance=Stance.ASSERTS))
                claim = claim._replace(weight=Weight.PASSING) if self._reader.exclusive else claim
            if cues.CHECKS.search(plain(clause.text)) and clause.sentence > record.checked + 1:
                record.checked = clause.sentence
                record.tested = self._pick(record.claims[-_MAX_TESTED:], record.planned)
            if not slots and clause.sentence <= record.checked + 1 and self._starts_from(clause, record.tested):
                last_plan = None
                continue
            if clause.revision is Revision.RETRACTS or (not claim.values and plain(clause.text) == "no"):
                record, was_evasive = _Record(), was_evasive or bool(record.claims)
            elif clause.revision is Revision.RECHECKS:
                record.rechecked = position
            self._note(record, claim, previous)
            previous = claim if claim.values or claim.weight is Weight.MARKED else previous
            if clause.stance is Stance.PLANS and clause.revision is Revision.NONE:
                last_plan = clause.sentence
            elif clause.stance is Stance.CONCLUDES and claim.values:
                last_plan = None
            last_sentence = clause.sentence
        is_cut_off = last_plan is not None and _CUT_OFF.search(prose[-20:])
        chosen = self._choose(record, is_unfinished=bool(last_plan == last_sentence or is_cut_off))
        if chosen and len(chosen.values) == 1 and not any(self._undoes(one, chosen) for one in record.objections):
            return _Outcome(chosen.values, False)
        return _Outcome([], was_evasive or bool(record.claims or record.objections))

    def _starts_from(self, clause: Clause, answer: _Claim[Value] | None) -> bool:
        """Whether a clause is an equation with the answer among its operands."""
        if answer is None or clause.stance not in (Stance.ASSERTS, Stance.CONCLUDES):
            return False
        operands = _OPERAND.findall(clause.text.rpartition("=")[0])
        return any(self._among(value, answer.values) for operand in operands for value, _ in self._mentions(operand))

    def _strongest(self, clause: Clause) -> tuple[list[Value], Weight]:
        """The values of the highest weight in a clause. Bold type breaks a tie."""
        mentions = self._mentions(clause.text)
        weight = max((weight for _, weight in mentions), default=Weight.PASSING)
        values = [value for value, its_weight in mentions if its_weight == weight]
        if self._only_bold and not self._is_stressed(values):
            before, bold, after = clause.text.rpartition(self._only_bold)
            is_slot = weight is Weight.PASSING or (
                weight is Weight.PLAIN and _ENDS_WITH.search(f"{before[-20:]}\0{after}")
            )
            if bold and is_slot and not re.search(r"(?:,|\b(?:than|and))(?: an?| the)? $", before[-12:]):
                values = self._stressed or values
        if len(values) > 1 and weight < Weight.BARE:
            values = [value for value in values if self._among(value, self._stressed)] or values
        if clause.stance is Stance.CONCLUDES and weight is not Weight.PASSING:
            weight = Weight.RESULT
        return self._distinct(values), weight

    def _note(self, record: _Record[Value], claim: _Claim[Value], previous: _Claim[Value] | None) -> None:
        stance, names = claim.clause.stance, bool(claim.values) or claim.weight is Weight.MARKED
        last = record.claims[-1] if record.claims else None
        if stance is Stance.PLANS and not self._reader.exclusive:  # "I need to click (10, 20)" is an answer
            record.planned = claim.position
        elif stance is Stance.DISJOINS and last and last.position == claim.position - 1:
            values = self._distinct(last.values + claim.values)
            is_open = names or last.weight >= Weight.BARE or cues.OPENS_UP.search(plain(claim.clause.text))
            opens_up = not claim.values and is_open
            record.claims[-1] = last._replace(values=[] if opens_up else values, position=claim.position)
            if opens_up or len(values) > 1:
                record.objections.append(claim._replace(values=values, weight=last.weight))
        elif stance is Stance.DISJOINS and not cues.FINITE_VERB.search(plain(claim.clause.text)):
            record.objections += [claim] * names
        elif stance in (Stance.ASSERTS, Stance.CONCLUDES, Stance.DISJOINS, Stance.PLANS):
            record.claims += [claim] * names
        elif stance is Stance.EXPLAINS:
            record.claims += [claim] * (claim.weight is Weight.MARKED or (names and self._reader.join is not None))
        elif stance is Stance.REJECTS and _is_about_previous(claim.clause):
            is_agreement = last and plain(last.clause.text).strip(".!") == "no"  # "No, that is wrong"
            if last and previous and last.position == previous.position and not is_agreement:
                record.claims.pop()
                record.objections.append(claim._replace(values=last.values))
        elif stance is not Stance.REPORTS and (names or stance is not Stance.REJECTS):
            record.objections.append(claim)

    def _choose(self, record: _Record[Value], is_unfinished: bool) -> _Claim[Value] | None:
        """The claim that stands for the whole text."""
        claims = record.claims
        if later := [claim for claim in claims if claim.position >= record.rechecked and claim.weight > Weight.PASSING]:
            earlier = self._pick([claim for claim in claims if claim.position < record.rechecked], record.planned)
            confirms = earlier and any(self._shares(claim, earlier) for claim in later)
            if len(later) < len(claims) and earlier and (not confirms or later[-1].weight >= Weight.BARE):
                claims = later
        chosen = self._pick(claims, record.planned)
        is_working = chosen and chosen.weight <= Weight.RESULT and is_unfinished and not self._reader.exclusive
        return None if is_working else chosen

    def _pick(self, claims: list[_Claim[Value]], planned: int) -> _Claim[Value] | None:
        if not claims:
            return None
        if marked := [claim for claim in claims if claim.weight is Weight.MARKED]:
            return self._agreed(marked)
        if self._reader.join:
            if any(len(claim.values) != 1 for claim in claims):
                return None
            return claims[-1]._replace(values=[self._reader.join([claim.values[0] for claim in claims])])
        results = [claim for claim in claims if claim.weight is Weight.RESULT]
        if bare := [claim for claim in claims if claim.weight is Weight.BARE]:
            agreed = self._agreed(bare)
            if not agreed:  # a list of options, which only a conclusion after it resolves
                results = [claim for claim in results if claim.position > bare[-1].position]
                return self._last(results) if results else None
            if not self._reader.exclusive and (bare[0] is claims[0] or bare[-1] is claims[-1] or not results):
                return bare[0] if bare[0] is claims[0] and bare[-1] is not claims[-1] else agreed
        stressed = self._distinct(self._stressed)
        if len(stressed) == 1 and (bold := [claim for claim in claims if self._among(stressed[0], claim.values)]):
            return bold[0]
        if results:
            return self._last(results)
        weight = max(claim.weight for claim in claims)
        if self._reader.exclusive:
            return self._agreed([claim for claim in claims if claim.weight >= min(weight, Weight.PLAIN)])
        tied = [claim for claim in claims if claim.weight == weight]
        # A direct answer comes first and its details follow. Working comes first and its result follows.
        is_working = 0 <= planned < tied[0].position or len(tied[0].values) > 1 or self._are_parallel(*tied[:2])
        if not is_working:
            is_countered = len(tied) > 1 and _BUT.match(plain(tied[1].clause.text)) and not self._shares(*tied[:2])
            return None if is_countered else tied[0]
        return None if len(tied) > 1 and self._are_parallel(*tied[-2:]) else tied[-1]

    def _agreed(self, claims: list[_Claim[Value]]) -> _Claim[Value] | None:
        values = self._distinct([value for claim in claims for value in claim.values])
        is_agreed = len(values) == 1 and all(claim.values for claim in claims)
        return claims[-1]._replace(values=values) if is_agreed else None

    def _last(self, results: list[_Claim[Value]]) -> _Claim[Value] | None:
        """The last result, which builds on the one before, unless the two say the same thing of different values."""
        if len(results) > 1 and not self._shares(*results[-2:]):
            first, second = (re.findall(r"\w++|[-+*/=]", plain(claim.clause.text)) for claim in results[-2:])
            if len(first) == len(second) and sum(map(operator.ne, first, second)) <= 1:
                return None
        return results[-1]

    def _are_parallel(self, first: _Claim[Value], second: _Claim[Value] | None = None) -> bool:
        """Whether two claims are items of one enumeration, so that neither is more the answer than the other."""
        if second is None or len(first.values) != 1 or len(second.values) != 1 or self._shares(first, second):
            return False
        one, other = (_WORD.findall(plain(claim.clause.text).removeprefix("and ")) for claim in (first, second))
        shared = (set(one) & set(other)) - {"the", "an", "of", "in"}
        if ":" in shared or (first.clause.sentence == second.clause.sentence and len(one) == len(other)):
            return True
        return one[:1] == other[:1] and 2 * len(shared) >= max(len(one), len(other))

    def _undoes(self, objection: _Claim[Value], chosen: _Claim[Value]) -> bool:
        stance, words = objection.clause.stance, plain(objection.clause.text)
        is_later = objection.position >= chosen.position
        if stance in (Stance.DENIES, Stance.REJECTS):  # "B. Option B is not a mammal" may answer "Which is not?"
            is_outright = stance is Stance.REJECTS or chosen.weight < Weight.RESULT or bool(_FLAT_DENIAL.match(words))
            names_it = objection.weight > Weight.PASSING and len(objection.values) == 1
            return is_later and is_outright and names_it and self._shares(objection, chosen)
        if not is_later and chosen.weight >= Weight.RESULT:  # doubts that were then resolved
            in_one_breath = objection.clause.sentence == chosen.clause.sentence
            if not (in_one_breath and stance is Stance.DOUBTS):
                return False
        differs = any(not self._among(value, chosen.values) for value in objection.values)
        if stance is Stance.DOUBTS:
            return not self._reader.has_parts
        if stance is Stance.DISJOINS:
            return self._shares(objection, chosen) or (not is_later and objection.weight >= chosen.weight)
        if stance is Stance.RIVALS:
            is_about_a_detail = (
                objection.clause.sentence == chosen.clause.sentence and objection.position > chosen.position + 1
            )
            if is_about_a_detail and words.startswith("or ") and not (objection.values or cues.HEDGES.search(words)):
                return bool(cues.OPENS_UP.search(words))
            return differs or not (objection.values or self._reader.has_parts)
        if objection.values and objection.weight > Weight.PASSING:
            return differs
        return is_later and not self._reader.has_parts and bool(cues.OPENS_UP.search(words))

    def _distinct(self, values: list[Value]) -> list[Value]:
        """The first value, and the first that differs from it. Two are enough to tell that there is no one answer."""
        return values[:1] + [value for value in values[1:] if not self._reader.same(values[0], value)][:1]

    def _among(self, value: Value, values: list[Value]) -> bool:
        return any(self._reader.same(value, other) for other in values)

    def _is_stressed(self, values: list[Value]) -> bool:
        return any(self._among(value, self._stressed) for value in values)

    def _shares(self, first: _Claim[Value], second: _Claim[Value]) -> bool:
        return any(self._among(value, second.values) for value in first.values)


class _SpanWeigher(_Weigher[str]):
    """Takes the innermost marked text as it stands, since a label may itself be "not sure" or "A or B"."""

    def read(self, text: str, depth: int) -> _Outcome[str]:
        if depth < _MAX_DEPTH and (marked := take_answers(text)).answers:
            return self._weigh(marked, depth)
        span = restored(text, self._reader.verbatim)
        return _Outcome([span] if span else [], False)


def _locates(clause: Clause, neighbours: list[Clause]) -> bool:
    """Whether a detail says where or when an asserted thing is, as in "From 2 to 6 s, she waves"."""
    stances = {other.stance for other in neighbours if other.sentence == clause.sentence}
    is_asserted = stances <= {Stance.EXPLAINS, Stance.ASSERTS, Stance.CONCLUDES}
    return clause.stance is Stance.EXPLAINS and is_asserted and bool(_SCENE.match(plain(clause.text)))


def _is_about_previous(clause: Clause) -> bool:
    """Whether a clause judges the one before it, as in "B. That is wrong."."""
    return SLOT not in clause.text and bool(_ANAPHOR.match(plain(clause.text)))
