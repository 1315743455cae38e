"""What a row's prompt and media say about the kind of answer that it wants."""

import re
from collections.abc import Sequence
from enum import Enum
from functools import cached_property

from mmrl.modalities import stills, timed
from mmrl.types import Observation

_READ = 2000  # characters at each end of a turn, where its instructions are


class Cue(Enum):
    """Wording that asks for a kind of answer. Wording that is not listed, as in most languages, decides nothing."""

    CORNERS = r"bounding|\bbbox|\bx_?(?:1|min)\b|<box>|\bcorners\b|边界框"
    BOX = (
        r"(?:^|[.:] ?)box\b|框出"
        r"|\b(?:give|draw|output|return|provide|answer with|as) (?:\w+ )?(?:box|boxes|rectangles?)\b"
    )
    LOCATE = (
        r"\b(?:locat\w+|locali[sz]e|detect|ground|find|where|region|coordinates?|position|outline)\b|位置|检测|定位"
        r"|\b(?:box|boxes|rectangles?|mark|highlight|segment)\b"
        r"|\A(?:the|an?) [^?.\n]*+\.?\Z"  # a referring expression
    )
    # "Tap" and "press" are also things, and what people in photographs do. They count where the reader is to do them.
    CLICK = (
        r"\b(?:click|hover|point (?:to|at|on))\b|点击"
        r"|(?:^|[.:,;?!] ?|\b(?:please|then|(?:i|you|we|user)(?: should| must| would| needs? to)?|where to) )"
        r"(?:(?:long|double)[- ])?(?:tap|press)\b"
    )
    POINT = r"\b(?:a|one|single) point\b|[\[(]x, ?y[\])]|<point>"
    CONTROL = r"\b(?:button|icon|menu|tab|link|(?:check|text|search|input|combo) ?box|toolbar|screenshot|element)\b"

    WHEN = (
        r"\b(?:when|at what time|moments?|timestamps?)\b|\b(?:start|begin)\w*\b.{0,20}\b(?:end|stop|finish)|何时|时间段"
    )
    SECONDS = r"\bseconds\b|秒"
    OTHER_CLOCK = (
        r"\bframe (?:number|ind)|\b(?:which|in|end) frames?\b|\b(?:milliseconds|minutes|percent\w*|normali[sz]ed)\b"
    )

    ORDER = (
        r"(?:^|[.:?] ?)(?:please )?(?:re)?(?:order|sort|rank|arrange) (?:the|these|those|them|all|by)\b|chronological"
        r"|\bin (?:the )?(?:what|which|correct|right|reading|\w+cending|\w+creasing) (?:order|sequence)\b"
        r"|\bin (?:order\b(?! to| for)|the order (?:shown|given|that|they|of)\b)"
        r"|\b(?:order|sequence) (?:of the|of events|in which)\b"
        r"|\bfrom (?:first to last|\w+est to \w+est)\b|排序|顺序"
    )
    ALL = (
        r"\ball that appl|\bany order\b|\b(?:select|choose|pick|mark|tick|list|name|identify) (?:all|every)\b"
        r"|\bmore than one (?:\w+ )?(?:may|can|might)\b|多选"
    )
    SEVERAL = (
        r"\b(?:list|all|every|both|(?<!the )order(?! to)|sequence|steps|tags?|labels|enumerate|commas?)\b|哪些|所有"
        r"|^\W*(?:which|what|who) (?:\w+ ){0,4}?(?:are|were)\b|\b(?:which|what) (?:two|three|four|five)\b"
        r"|^\W*(?:which|what|name the) (?!is|was|does|has)\w+[^\Wsui]s\b"
    )
    ONE = (
        r"\b(?:what|which|who|where|when)(?:'s|(?: \w+){0,4}? (?:is|was)\b)(?! (?:in|on) the (?:image|picture|photo))"
        r"|\bhow (?:many|much)\b|\bname (?:the|this)\b"
    )

    OPTIONS = r"(?<![\w.])\(?a[.):] ?\S(?s:.*?)(?<![\w.])\(?b[.):] ?\S"
    LETTER = r"\b(?:option|choice|letter)s?\b|选项"

    QUANTITY = (
        r"\b(?:fraction|probability|ratio|slope|proportion|average|sum|difference|how (?:many|much))\b"
        r"|\b(?:simplify|solve|calculate|compute|evaluate)\b"
    )
    SLASHED_NAME = r"\b(?:blood pressure|acuity|time signature|date|expir\w+)\b"
    DOTTED_NAME = (
        r"\b(?:what|which)(?: is the)?(?: \w+)? (?:version|release|section|chapter|clause|code)\b|\bwhat time\b"
    )


class Question:
    """The prompt that a label answers, searched for cues. A row of `mmrl score` may have none."""

    def __init__(self, turns: Sequence[Observation] = ()) -> None:
        self._turns = [turn for turn in turns if turn.role != "assistant"]
        self.has_stills = any(stills(turn.media) for turn in turns)
        self.has_times = any(timed(turn.media) for turn in turns)

    @cached_property
    def text(self) -> str:
        """The system prompt and the last turn. The exchanges between them asked other things."""
        turns = [turn for turn in self._turns if turn.role == "system" or turn is self._turns[-1]]
        texts = (turn.text for turn in turns)
        return "\n".join(t if len(t) <= 2 * _READ else f"{t[:_READ]}\n{t[-_READ:]}" for t in texts).strip()

    def says(self, *cues: Cue) -> bool:
        return any(re.search(cue.value, self.text, re.I | re.M) for cue in cues)

    def mentions(self, words: str) -> bool:
        return re.search(rf"(?<![a-z\d]){re.escape(words.lower())}(?![a-z\d])", self.text.lower()) is not None
