"""Reads the phrase that a response commits to.

A clause has one slot for an answer: what follows its verb ("It is a giraffe"), or else its subject ("Spain has the
most"). The words in that slot can be read a few ways ("axial plane", "axial"), which never name two different things.
"""

import re
from unicodedata import normalize

from mmrl.rewards.parsing.commitment import Reader, Weight, committed
from mmrl.rewards.parsing.cues import CJK, CONCLUDING, CONTRASTING, COPULA, FINITE_VERB, RETRACTS

Phrase = frozenset[str]  # its readings, normalised

_MAX_CLAUSE = 600  # characters
_MAX_HEADS = 6  # ways to end one phrase

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2212", "''\"\"---")
_PUNCTUATION = " .,;:!?¡¿。、\"'`«»「」"  # without + - # % and $, which change the meaning
# One pair around the whole text: not those of "[0,1)" or "(a) and (b)".
_BRACKETED = re.compile(r"(?=.[^][(){}]*+(?:[(\[{]|.$))(?:\(.*\)|\[.*\]|\{.*\})")
_MAX_BRACKETS = 4
_BARE_DECIMAL_POINT = re.compile(r"(?<![\w.])\.(?=\d)")
_OVER = re.compile(r"(?<=\d) ?(?:/|over) ?(?=\d)")
_FLOURISH = re.compile(
    r" ?[\U0001f1e6-\U0001faff\u2705\u2714\ufe0f]| :-?\)|, (?:obviously|clearly|of course|for sure)\b"
)
_ARTICLE = re.compile(r"^(?:a|an|the) (?!or |and )")

_ADVERB = (
    r"(?:(?:most |very |quite )?(?:likely|probably|clearly|definitely|certainly|obviously|apparently|currently|actually"
    r"|mostly|mainly|primarily|predominantly|generally|commonly|evidently|undoubtedly|simply|really|maybe|perhaps"
    r"|possibly|very|quite|steadily|gradually|consistently|slightly|sharply|entirely|completely|indeed|also|just"
    r"|therefore|not"
    r"|never|in fact)\b,? ?)"
)
_PREFACE = re.compile(
    rf"(?:(?:{CONCLUDING}|{CONTRASTING}|(?:and|or|well|yes|no|sure|okay|ok|hmm+|wait|sorry|alternatively"
    rf"|correction)\b(?=[,:! ]))[,:!]? ?|{_ADVERB}"
    r"|(?:i|we)(?: would| can|'d| will|'ll|'m| am)?(?: have to)? (?:think|believe|say|answer|find|found|conclude"
    r"|guess|meant?|go(?:ing)? with|choose|pick|select|identify (?:it|this) as|call (?:it|this))(?: that)?(?:,? |\W*+$)"
    r"|it (?:seems|appears|looks like|is (?:clear|evident))(?: that | (?=(?:the|it|this|there|he|she|they) ))"
    r"|it's clear that "
    r"|(?:\w++ ){1,3}?(?:shows?|see|indicates|suggests|reveals) that )*+"
)
_VERB = re.compile(
    rf"(?<=\w)(?<!\w that)(?<! which)(?<! who)(?<! to)(?: (?:{COPULA}|(?:looks?|seems?) like"
    r"|(?:appears?|seems?)(?! to )|looks"
    r"|(?:might|may|could|can) (?:also |only )?be|isn't|has been)"
    r"|(?:(?<=\bit)|(?<=that)|(?<=here)|(?<=he))'s|'re)\b:? "
)
_SUPERLATIVE = (
    r"(?:(?!(?:for|w|t|r|v|n|ch|gu|requ|inter|harv|cont|prot|prie|ne)est\b)[a-z]+est|most|least|best|worst|maximum"
    r"|top(?![- ](?:left|right|cent|middle|corner))|minimum|dominant|predominant|main|first|winner|leader)\b"
)
_PREPOSITION = (
    r"(?:in front of|on top of|next to|in|on|at|to|from|by|with|near|under|inside|outside|behind|above|below|over"
    r"|towards?|into|through|across|along|against|during|for|as|like|using|via|down|past|around|beside|within|among)"
)
_ING = r"(?!(?:r|k|sw|w|th|str|spr|ceil|build|draw|even|morn|wedd|liv|din)ing\b)[a-z]+ing"
_ED = r"(?!(?:r|b|sl|sh|spe|se|bre|we)ed\b)[a-z]+ed|made|held|found|built|paid|sold|bought|caught|kept|sent|spent|won"
_PARTICIPLE = rf"(?:{_ING}|{_ED}|taken|shown|seen|known|written|drawn|worn|set|shot|given|driven|grown|hung)"
# English shows a verb by its ending, but for a closed class of past tenses.
_INFLECTED = (
    rf"(?:[a-z]{{2,}}[^\Wsui]s(?<!towards)|{_ED}|has|had|took|led|grew|came|went|saw|drew|threw|wore|ate|rode|drove"
    r"|flew|fell|rose|ran|sat|stood|put|got|gave|chose|wrote|became|began|broke|hit|did)"
)
_PARTICLE = (
    r"(?: (?:up|out|off|away|place|(?:down|(?:it|this)(?: as)?|him|her|them)(?= (?:the|an?|in) ))\b(?! of))?\b:? "
)
_SCENE_VERB = r"(?:shows?|depicts|displays|features|contains|illustrates|captures|presents|see|has|have|had)"
_MODAL = r"(?:should|must|will|would|needs? to) "
# Any other verb is known by where it stands. The first of these that fits is taken.
_OTHER_VERBS = [
    re.compile(pattern)
    for pattern in [
        rf"\w(?P<verb> (?:can |clearly )?(?:{_SCENE_VERB}|reads|says|wears|holds|plays|represents?|indicates?|suggests?"
        r"|demonstrates?|reveals?|points? to|uses|eats|rides|won|led|leads|wins|tops|ranks|dominates)\b:? )",
        rf"\w(?<!^i)(?<!^we)(?P<verb> )(?={_MODAL})",  # before an action: "It should turn left"
        r"^(?P<verb>(?!the )[a-z]++(?: on)? )(?=(?:the )?_)",  # an order, before a quotation: Tap "Save"
        # After a pronoun: "She picks up scissors"
        r"^(?:i|we|he|she|it|they)(?P<verb>(?:'d| would| can)?(?: [a-z]+ly)? [a-z]++"
        rf"(?: (?:it|this|them|the)\b[a-z ]{{0,30}} as)?{_PARTICLE})",
        # Before an object, a place or a degree: "India grew fastest"
        rf"\w(?<!\bthe)(?<!\ba)(?<!\ban)(?<! of)(?P<verb> {_INFLECTED}{_PARTICLE}(?={_SUPERLATIVE}"
        r"|(?:the|an?|his|her|its|their|in|on|at|to|from|as|towards?|across|into|next|(?:more|[a-z]+er) than)\b)"
        rf"| (?!{_PREPOSITION} |of )[a-z]++ (?=the {_SUPERLATIVE}))",
        # After a definite subject: "The light turned red", "The men play chess"
        rf"^(?:the|this|that|his|her|their)(?: (?!{_PREPOSITION} |and |of )[\w'-]++){{1,3}}?"
        rf"(?P<verb>(?: [a-z]+ly)? (?:{_INFLECTED}|(?:(?<=[^s]s )|(?<=men )|(?<=people )|(?<=children ))"
        rf"(?!{_PREPOSITION} |{_ING} )[a-z]{{4,}}+){_PARTICLE})(?!of |and |[a-z]{{4,}}+(?<!with)(?<!ing) an? )",
    ]
]
# With these after its verb, a clause says which thing it is by its subject.
_SINGLES_OUT = re.compile(
    r"(?:on |(?:for |in |with |at |as )?(?:the|by far the) (?:\w++ (?:with|that has|having) the )?)?"
    rf"(?:{_SUPERLATIVE}(?! (?:consistent|compatible|suggestive))"
    r"|(?!rather|other|lower|smaller|shorter|fewer)[a-z]+er than\b"
    r"|(?:an? )?(?:higher|larger|bigger|greater|taller|longer|closer|more|better"
    r"|(?:lower|smaller|shorter|less|fewer)\b(?!.* than ))\b)"
    r"|(?:the |my )?(?:correct|right (?:answer|one)|answer|one\b|only\b)"
    r"|(?:shown|depicted|pictured|visible|present|seen|affected|highlighted|displayed|used|abnormal|being \w++|what)\b"
    r"(?! as )"
)
_ROLE = re.compile(r"the (?!second|third|fourth|next|runner|last)\w++ (?:of|in|that|shown|with|on)\b")
# The answer to "What does she do?" is the verb, alone or with its object.
_ACTION = re.compile(
    rf"(?:s?he|it|they|the(?: [a-z]++){{1,2}}?) (?P<verb>{_INFLECTED})"
    rf"(?P<object>(?: (?:up|down|out|off))?(?: (?:the|an?|his|her|its) [a-z]++)?)(?:$| {_PREPOSITION} )"
)
_ELLIPSIS = re.compile(
    r"^(?=(?:is|(?:looks|seems) like|(?:appears|seems|has) to be|(?:must|could|might|may|should) be) )|^it (?=an? )"
)
_PRONOUN = re.compile(r"(?:it|this|that|these|those|there|here|they|he|she|i|we|you)$")
_SURROUNDINGS = re.compile(r"\b(?:background|sky|surround\w++|(?:behind|around|near|beside|next to) (?:it|them))\b")
_SETTING = re.compile(r"^(?:the|this) (?:image|picture|photo|background|lighting|quality|resolution|chart|graph)$")
_AFTER_HEAD = re.compile(
    rf" (?:{_PREPOSITION} |(?:that|which|who|where|when|of (?:the|this|a|an|its)|and (?:is|has|it)|here|today)\b"
    rf"|{_ING}\b|{_PARTICIPLE}(?: (?:{_PREPOSITION}|an?|the|some|its|his|her|up|down|\w+s)\b|$))"
    r"| ?\((?![^()]*+\) ?(?:[,/]|and |vs))|, (?:an?|the) \w++ \w++[^,]*+$"
)
_CONTAINER = re.compile(
    r"(?:(?:an?|the) )?(?:[\w-]++ )?(?:image|picture|photo|photograph|close-up|view|type|kind|sort|shade|example"
    r"|species|breed"
    r"|pair|piece|slice|bowl|plate|group|bunch|game|city|country|colou?r|word|text|name|that|one|signs?|evidence|flag"
    r"|map|logo|portrait|statue|case|state|sport|drawing|painting) of "
    r"|(?:most )?(?:consistent with|compatible with|suggestive of|indicative of|typical of|characteristic of|home to"
    r"|called|named|of|about|approximately|m(?:rs?|s)\.|dr\.) "
    r"|the (?:colou?r|word|text|letter|number|year|name|brand) (?!of )"
)
_MANNER = re.compile(r"(?:early|late|most|in|back) (?=(?:in|on|at|to|from) )")
_DETERMINER = re.compile(r"(?:an?|the|some|his|her|its|their|one|a single) ")
_COLOUR = r"(?:red|orange|yellow|green|blue|purple|pink|brown|black|white|gr[ae]y|silver|gold|left|right|wooden|metal)"
_SIZE = re.compile(
    r"(?:(?:large|small|big|little|tall|young|adult|cute|beautiful|single|typical|standard|fluffy|ripe|bright|solid"
    r"|vibrant|modern|old|new|busy|empty|clean|fresh|huge|tiny|long|lone|classic|ordinary|regular|simple|plain|clear"
    r"|steady|domestic|wild|sunny|sandy|cozy|spacious|baby|male|female|deep|[a-z]+(?:ful|ous)),? )++"
)
# An adjective narrows a thing ("a wooden chair"), where a noun may make it another ("a sea lion").
_ADJECTIVES = re.compile(
    r"(?:(?!stuffed|artificial|teddy|toy|former|non|un|alleged|imaginary)"
    rf"(?:[\w-]{{2,}}(?:ed|al|ic|en|ive|[bdfgklmnprstz]y|ar|ant|ent|ish|[iec]an|ese|ble)"
    rf"|{_COLOUR}(?: and)?),? ){{1,2}}(?=[a-z]++(?: (?!{_PREPOSITION}$)[a-z]++)?$)"
)
_MODIFIED = re.compile(rf"({_COLOUR}|\d++) (?!and\b|.*\b{_COLOUR}\b)([a-z]++(?: [a-z]++)?)")
# These nouns repeat the question: "Which plane?" "The axial plane."
_KIND = re.compile(
    r" (?:plane|view|side|colou?r|bar|line|segment|slice|section|category|shape|one|scan|image|trend|direction|logo"
    r"|brand"
    r"|language|style|season|region|group|sector|weather|day|hand side|corner|imaging|mmhg|breed|party|curve|series"
    r"|match|game|flag|column|area|portion|team|type|method|projection|sign|button|icon|menu|tab|position)$"
)
_NO_ANSWER = re.compile(
    r"[从由据].*(?:看出|看到|可知|可见|得知|来看)|"
    r"(?:sure|okay|ok|certainly|of course|well|yes|no|hmm+|wait|sorry|analysis|explanation|reasoning|observations?"
    r"|conclusion|summary|image analysis|i (?:mis\w++|made|was|had|looked)\b.*"
    r"|description|solution|response|assistant|(?:the |my )?answer|final|note|however|though|(?:i )?hope.*|thanks?.*"
    r"|(?:good|great) question|feel free.*|here(?: is|'s| are) .*"
    r"|(?:that|this) is (?:correct|right|wrong|incorrect)|)"
)
_TIME = (
    r"\b(?:q[1-4]|\d{4}|january|february|march|april|may|june|july|august|september|october|november|december"
    r"|spring|summer|autumn|fall|winter|[a-z]{3,6}day)\b"
)
# "Revenue was highest in Q4" answers "what?" and "when?", which are never two guesses at one question.
_PEAK_TIME = re.compile(rf"{_SUPERLATIVE} (?:in|on|during) (?:the )?({_TIME})\W*+$")
_HAN_FRAME = re.compile("^[打踢玩吃喝骑弹拉穿戴拿开看]|(?<=..)[里中上]?(?:拍摄?)?$|(?<=色)的[^色和或]++$")
_HAN_VERB = re.compile(
    r".*(?:是|为|有|选择?|在|着|看到|显示了?|展示了?)(?:一[只个头条辆张座种位名匹朵棵把件台])?"
    r"|一[只个头条辆张座种位名匹朵棵把件台]"
)


def normalise(text: str) -> str:
    """Text without its letter case, extra spaces, leading article, and the punctuation at its edges."""
    text = _folded(text)
    bare = _trimmed(_OVER.sub("/", _BARE_DECIMAL_POINT.sub("0.", text)))
    return _trimmed(_ARTICLE.sub("", bare)) or text


def read_phrase(response: str) -> Phrase | None:
    """The readings of the one phrase that a response commits to."""
    return committed(response, Reader(_mentions, same=_same))


def answer_slot(clause: str) -> tuple[str, Weight]:
    """The words of a clause that answer a question, in lower case. Empty if it has none."""
    text = _folded(clause)
    if len(text) > _MAX_CLAUSE or text.endswith(":"):
        return "", Weight.PASSING
    text = _without(_PREFACE, _FLOURISH.sub("", text)).lstrip(" ,\u2192\u21d2").rstrip(" .!?;,。")
    text = _ELLIPSIS.sub(
        lambda start: start[0] + ("is " if start[0] else "it "), text.removeprefix("=> ").removeprefix("-> ")
    )
    if _NO_ANSWER.fullmatch(text):
        return "", Weight.PASSING
    if re.search(f"[{CJK}]", text) and (han := _HAN_VERB.match(text)) and text[han.end() :]:
        return text[han.end() :].removesuffix("的"), Weight.PASSING if han[0].endswith("看到") else Weight.PLAIN
    unquoted = re.sub(r'"[^"]*+"', lambda quote: "_" * len(quote[0]), text)
    if (span := _find_verb(unquoted)) is None:
        key, _, value = text.rpartition(": ")
        if RETRACTS.search(value):
            return "", Weight.PASSING
        if not key and (_PRONOUN.match(value.partition(" ")[0]) or FINITE_VERB.search(unquoted)):
            return ("" if value.startswith(("i ", "we ")) else value), Weight.PASSING
        return value, Weight.PLAIN if key or len(value.split()) > 4 or value[:1].isdigit() else Weight.BARE
    subject, verb = text[: span[0]] or "it", text[span[0] : span[1]]
    rest = _without(re.compile(f"{_ADVERB}*+"), text[span[1] :])
    is_pronoun = bool(_PRONOUN.match(subject))
    is_name = not _DETERMINER.match(subject) and not subject.startswith(("this ", "that ", "my ", "these "))
    is_described = re.search(rf"\b{_SUPERLATIVE}", subject)
    if not is_pronoun and not is_described and not verb.endswith(": "):
        if _SINGLES_OUT.match(rest) or verb.strip() in ("leads", "wins", "tops", "dominates", "won", "led"):
            return subject, Weight.FOCAL if re.search(rf"{_SUPERLATIVE}|^[a-z]+er\b", rest) else Weight.PLAIN
        if subject.startswith(("a ", "an ")) and re.match(rf"(?:{_PARTICIPLE}|{_PREPOSITION}|the|next)\b", rest):
            return subject, Weight.PASSING  # "A dog is lying on the sofa"
        if is_name and verb.endswith("ed ") and not re.search(_SCENE_VERB, verb) and rest.startswith("the "):
            return subject, Weight.PLAIN  # "Ann signed the form"
        if is_name and _ROLE.match(rest):
            return subject, Weight.PLAIN
    if is_described:
        return rest, Weight.FOCAL
    sets_scene = re.search(rf" {_SCENE_VERB}:? $", verb) or (subject in ("i", "we") and " as" not in verb)
    return rest, Weight.PASSING if sets_scene or _only_describes(subject, rest) else Weight.PLAIN


def _find_verb(clause: str) -> tuple[int, int] | None:
    """Where the last form of "to be" is, or else the word that stands where a verb would."""
    if copulas := list(_VERB.finditer(clause)):
        return copulas[-1].span()
    return next((found.span("verb") for pattern in _OTHER_VERBS if (found := pattern.search(clause))), None)


def _only_describes(subject: str, rest: str) -> bool:
    """Whether a clause is about the picture, the surroundings or a detail of what was named before."""
    return bool(
        subject.startswith(("its ", "their ", "there"))
        or (_SETTING.search(subject) and not re.match(r"(?:of )?an? (?!bit|little)", rest))
        or (subject in ("it", "they") and re.match(rf"(?:{_PARTICIPLE}|{_PREPOSITION}) ", rest))
        or _SURROUNDINGS.search(f"{subject} {rest}")
    )


def _readings(slot: str, is_bare: bool) -> Phrase:
    """The slot, and what is left of it without the words that only frame or describe its head."""
    found = {slot, slot if is_bare else _HAN_FRAME.sub("", slot)}
    verb = "[a-z]++" if re.match(_MODAL, slot) else _PARTICIPLE
    slot = re.sub(f"^{_MODAL}", "", slot)
    action = None if is_bare else re.match(rf"({verb})(?: (?:(?:out )?of |{_PREPOSITION} )?(.*))?$", slot)
    if action and action[2] and not re.match(r"\w++(?<=ing)|and |or ", action[2]):  # a second verb is a second guess
        head, slot = _head(slot[len(action[1]) + 1 :]), action[2]
        found |= {action[1], slot, head, f"{action[1]} {head}"}
    slot = slot if is_bare else _without(_MANNER, slot)
    if place := re.match(rf"(?:in|on|at) |{_PREPOSITION} (?=the |an? )" if is_bare else f"{_PREPOSITION} ", slot):
        found.add(place[0] + _head(slot := slot[place.end() :]))
    elif is_bare and not _DETERMINER.match(slot):
        return frozenset(map(normalise, {slot, re.sub(r" \([^()]*+\)$", "", slot), _KIND.sub("", slot)}))
    for phrase in {slot, _without(_CONTAINER, slot)}:
        is_indefinite = phrase.startswith(("a ", "an "))
        phrase = _without(_DETERMINER, phrase).strip("\"'")
        for end in [len(phrase), *(stop.start() for stop in _AFTER_HEAD.finditer(phrase))][:_MAX_HEADS]:
            head = phrase[:end].strip("\"',")
            found |= {head, plain := _without(_SIZE, head), _KIND.sub("", plain), _KIND.sub("", head)}
            found |= {_KIND.sub("", head).removesuffix("'s"), _without(_ADJECTIVES, plain) if is_indefinite else head}
            if not is_bare and (modified := _MODIFIED.fullmatch(plain)):
                found |= set(modified.groups())
    found |= {re.sub(r"(?<=[a-z]{2})-(?=[a-z]{2})", " ", reading) for reading in found}  # "the top-left corner"
    return frozenset(map(normalise, filter(None, found)))


def _head(phrase: str) -> str:
    stop = _AFTER_HEAD.search(phrase)
    return phrase[: stop.start()] if stop else phrase


def _without(prefix: re.Pattern[str], text: str) -> str:
    found = prefix.match(text)
    return text[found.end() :] if found else text


def _folded(text: str) -> str:
    return " ".join(normalize("NFKC", text).casefold().translate(_TYPOGRAPHY).split())


def _trimmed(text: str) -> str:
    text = text.strip(_PUNCTUATION)
    for _ in range(_MAX_BRACKETS):
        if not _BRACKETED.fullmatch(text):
            break
        text = text[1:-1].strip(_PUNCTUATION)
    return text


def _mentions(clause: str) -> list[tuple[Phrase, Weight]]:
    slot, weight = answer_slot(clause)
    if not re.search(r"\w", slot):
        return []
    is_bare, text = weight is Weight.BARE, _without(_PREFACE, _folded(clause)).rstrip(".!")
    found = _readings(slot, is_bare)
    if weight is Weight.FOCAL and (peak := _PEAK_TIME.search(text)) and not re.search(_TIME, slot):
        found |= {normalise(peak[1])}
    elif not FINITE_VERB.search(text) and (action := _ACTION.match(text)):
        found |= {action["verb"], action["verb"] + action["object"]}
    return [(found, Weight.PASSING if is_bare and slot.count(", ") > 1 else weight)]


def _same(first: Phrase, second: Phrase) -> bool:
    """Whether two phrases share a reading. "A red car" and "a red bus" share only a word that leads up to one."""
    return first == second or any(not (_leads(one, first) and _leads(one, second)) for one in first & second)


def _leads(reading: str, phrase: Phrase) -> bool:
    rests = (other.removeprefix(reading) for other in phrase if other.startswith(f"{reading} "))
    return any(not (_AFTER_HEAD.match(rest) or _KIND.match(rest)) for rest in rests)
