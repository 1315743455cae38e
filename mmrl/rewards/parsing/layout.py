"""The layout of a response: its thoughts, its markup, and the marks with which it states an answer."""

import json
import re
from typing import NamedTuple

from mmrl.rewards.parsing.cues import CJK
from mmrl.syntax.thoughts import outside_thought

SLOT = "\ufffc"  # stands in the prose for an answer that was taken out of its mark

_AGENT_THOUGHT = re.compile(r"\A\s*+Thought:.*?^(?=Action:|(?:Final )?Answer:)", re.S | re.M | re.I)
_CONTROL_TOKEN = re.compile(
    r"<\|im_start\|>assistant|<\|(?:im_end|endoftext|eot_id|end|return)\|>|</s>|<eos>|<end_of_(?:turn|utterance)>"
)

_ANSWER = r"answer|final(?:[_ ]answer)?|conclusion|solution|output|result|response"
_ANSWER_TAG = re.compile(rf"(</?(?:{_ANSWER})>|\[/?answer\]|<\|(?:begin|end)_of_solution\|>)", re.I)
_ANSWER_FIELD = re.compile(r'[{,]\s*+"(?:final_)?answer"\s*+:\s*+("(?:[^"\\]++|\\.)*+"|[-\w.]++|\[[^\[\]]*+\])', re.I)
_BRACE = re.compile(r"\\(?:boxed|fbox|framebox) ?\{|<\|(?:begin|end)_of_box\|>|\\[{}]|[{}]")
_MARKER = re.compile(
    r"(?=[acrbfs#*答正정])(?:"  # only for speed
    r"(?:\banswer(?: to (?:the|this|your) (?:question|problem))?|\b(?:correct|right|best) (?:option|choice|answer)s?"
    r"|\b(?:respuesta|resposta|réponse|antwort|risposta)(?: correcta| correcte| finale?)?)\*{0,3}"
    r"(?:['\u2019]s(?= )| (?:here |therefore |then )?(?:is|are|(?:would|should|must) be|es|est|ist|lautet|é|è)\b"
    r"(?! (?:(?:in)?correct|right|wrong)(?:[.,!]| \w)| (?:based|as follows|supported|derived|consistent)\b) ?:?"
    r"| ?[:\uff1a])"
    r"(?:\*{1,3}(?=\s))?"
    r"|^(?:#{1,6} |\*\*)?(?:final |correct |short )?answer\**+[ \r]*+(?:$|[-=\u2013\u2014] )"
    r"|^#### (?=[-$]?\d[\d,.]*+\s*+\Z)"
    r"|(?:答案|正确选项|正解|答え|정답)\*{0,2}(?:(?:应该?)?[是为は은][:\uff1a]?|[:\uff1a】])\*{0,2}|答[:\uff1a])",
    re.I | re.M,
)
# A blank line after a comma, a colon or an opening bracket is still inside the answer.
_END_OF_ANSWER = re.compile(
    r"(?<![,:{\[\r])\r?\n[ \t\r]*+\n|\b(?:explanation|reason(?:ing)?|rationale|justification):|解析[:\uff1a]"
    r"|(?<=[.!\n])[ ]?(?=(?:but |no, |hmm, |oh, )?(?:wait|actually|correction|let me|on second|i hope)\b)",
    re.I,
)
_LAST_STOP = re.compile(rf".*(?:[.!?](?=\s)|[\n\u3002]|[,;\uff0c](?=[\s{CJK}]))", re.S)

_FENCE = re.compile(r"```[\w+-]*+[ \r]*+\n|\n```|</?(?:b|i|u|em|strong|p|code)>")
_LATEX_TEXT = re.compile(r"(\\[A-Za-z]++)?(?<![_^])\\(?:text|textbf|mathrm|mathbf)\{([^{}]*+)\}")
# Marks must come in pairs at the edges of words, which spares "3 * 4", "(a)*(b)*(c)", "x^{*}" and "snake_case".
_EMPHASES = {
    mark: re.compile(
        rf"(?<![\w{mark})\]}}^|\\])([{mark}]{{1,3}})(?![\s)\]}}])([^{mark}]++)(?<![\s^])\1(?![\w{mark}({{\\])", re.ASCII
    )
    for mark in "*_`"
}
_BOLD = re.compile(r"\*\*([^*\n]{1,80}+)\*\*(:?)")

# While the answer is sought, what looks like markup inside a JSON string is swapped for Unicode's noncharacters.
_JSON_START = re.compile(r"[{\[]\s*+\"")
_JSON_STRING = re.compile(r"([{\[,:]\s*+)(\"(?:[^\"\\\n]++|\\.)*+\")(?=\s*+[:,\]}])")
_MARKUP, _STAND_INS = "*_`\\{}[]<: \uff1a", "".join(map(chr, range(0xFDD0, 0xFDDC)))
_HIDE, _SHOW = str.maketrans(_MARKUP, _STAND_INS), str.maketrans(_STAND_INS, _MARKUP)


class Marked(NamedTuple):
    """A text with the answers that it marks taken out."""

    prose: str  # with a SLOT for each answer
    answers: list[str]
    is_enclosed: bool  # by tags or a box, so that nothing outside can be the answer


def visible_text(response: str, verbatim: bool) -> tuple[str, list[str]]:
    """A response without its thoughts and, unless `verbatim`, its markup; and the phrases that were in bold."""
    text = _CONTROL_TOKEN.sub("\n\n", _AGENT_THOUGHT.sub("", outside_thought(response))).replace(SLOT, " ")
    if not verbatim and (fields := _ANSWER_FIELD.findall(text)) and not _ANSWER_TAG.search(text):
        text = "".join(f"<answer>{_unquoted(field)}</answer>" for field in fields)
    if _JSON_START.search(text):
        text = _JSON_STRING.sub(lambda string: string[1] + string[2].translate(_HIDE), text)
    if verbatim:
        return text, []
    bold = [phrase for phrase, colon in _BOLD.findall(text) if not colon and not phrase.endswith(":")]
    text = _FENCE.sub(lambda markup: "\n" * ("`" in markup[0]), text)
    for mark, emphasis in _EMPHASES.items():
        text = emphasis.sub(r"\2", text) if mark in text else text
    return text, bold


def restored(text: str, verbatim: bool) -> str:
    """A part of the visible text, with its JSON strings as they were and, unless `verbatim`, no LaTeX fonts."""
    if not verbatim:  # a space keeps \pi\text{cm} from becoming another command
        text = _LATEX_TEXT.sub(lambda font: f"{font[1]} {font[2]}" if font[1] else font[2], text)
    return text.translate(_SHOW).strip()


def take_answers(text: str) -> Marked:
    """Takes out the answers in tags, or else those in boxes, or else those after a marker such as "Answer:"."""
    if extents := _tagged(text):
        return _taken(text, extents, f"\n\n{SLOT} ", True)
    if extents := boxed(text):
        return _taken(text, extents, SLOT, True)
    return _taken(text, _after_markers(text), f" {SLOT}\n", False)


Extent = tuple[int, int, int, int]  # where a mark starts, where its answer starts and ends, and where the mark ends


def _taken(text: str, extents: list[Extent], slot: str, is_enclosed: bool) -> Marked:
    ends = [0, *(end for *_, end in extents)]
    starts = [*(start for start, *_ in extents), len(text)]
    prose = [text[end:start] for end, start in zip(ends, starts, strict=True)]
    if is_enclosed:  # a display such as \[ x = \boxed{7} \] must not hide its box from the sentence around it
        prose = [re.sub(r"\\[\[\]]|\$\$|\\(?:begin|end)\{\w++\*?\}", " ", piece) for piece in prose]
    return Marked(slot.join(prose), [text[start:end] for _, start, end, _ in extents], is_enclosed)


def _tagged(text: str) -> list[Extent]:
    """The innermost blocks. The last may be left open."""
    tags = list(_ANSWER_TAG.finditer(text))
    tags = [tag for tag in tags if "answer" in tag[0].lower()] or tags
    extents = []
    for tag, following in zip(tags, [*tags[1:], None], strict=False):
        if not re.search("/|end_of", tag[0]):
            end = following.start() if following else len(text)
            is_closed = following and re.search("/|end_of", following[0])
            extents.append((tag.start(), tag.end(), end, following.end() if following and is_closed else end))
    return extents


def boxed(text: str) -> list[Extent]:
    """Each innermost box, with its braces balanced."""
    extents, opening, depth = [], None, 0
    for brace in _BRACE.finditer(text) if "box" in text else ():
        if len(brace[0]) > 2 and "end_of" not in brace[0]:
            opening, depth = brace, 1
        elif opening and len(brace[0]) != 2:  # an escaped brace need not have a partner
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                extents.append((opening.start(), opening.end(), brace.start(), brace.end()))
                opening = None
    return extents


def _after_markers(text: str) -> list[Extent]:
    """The answers after markers. Each ends at a blank line, an explanation, second thoughts or the next marker."""
    markers = list(_MARKER.finditer(text))
    extents = []
    for marker, following in zip(markers, [*markers[1:], None], strict=False):
        rest = text[marker.end() : following.start() if following else len(text)]
        start = marker.end() + len(rest) - len(rest := rest.lstrip())
        if stop := _END_OF_ANSWER.search(rest):
            rest = rest[: stop.start()]
        elif following and (stop := _LAST_STOP.match(rest)):
            rest = stop[0]
        elif following and re.fullmatch(r"(?i:(?:the|my|so|final|correct|la|die|\W)\W?)*+", rest):
            continue  # "Final answer: The final answer is 7"
        extents.append((marker.end(), start, start + len(rest), start + len(rest)))
    return extents


def _unquoted(field: str) -> str:
    try:
        return str(json.loads(field)) if field.startswith('"') else field
    except ValueError:
        return field
