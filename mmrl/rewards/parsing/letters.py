"""Reads the option letter that a response commits to."""

import re
from unicodedata import normalize

from mmrl.rewards.parsing import cues
from mmrl.rewards.parsing.clauses import plain
from mmrl.rewards.parsing.commitment import Reader, Weight, committed

_LONE_LETTER = re.compile(r"\W*+([A-Za-z])[\s.,:;!)\]}$\\\"'\u3002\u3011]*+")
# A letter with its option's own words, as in "B. Vitamin C". The words end with their sentence.
_HEADING = re.compile(
    r"(?P<lead>^[-*#> ]*+(?i:option |choice )?|(?<=\bis )|(?<=: )|(?<=[Oo]ption ))"
    r"(?:\((?P<enclosed>[A-Za-z])\)[.:]?|(?P<letter>[A-Z]|(?<![^\n])[a-h])(?:[.):]| [-\u2013\u2014]))"
    rf"(?: ++|(?=[{cues.CJK}]))(?P<words>(?:[^\n.!?\u3002]|\.(?=\S))*+)",
    re.M,
)
_ANOTHER_HEADING = re.compile(r"(?:^| )\(?[A-J](?:\)|\.? ?$|[.:] )")
_NOT_AN_OPTIONS_WORDS = re.compile(
    r"(?:is|was|\w+n't|contradicts|fails|not (?:correct|right)|can be|would|seems|looks|does|might|could|and|or|because"
    r"|since|i|this|that|it|[a-j] (?:is|and|would|does)|(?:in)?correct|wrong|maybe|perhaps"
    r"|no(?=,)|hmm+|although|but|however|option|choice)\b"
    r"|.*\b(?:maybe|perhaps|possibly|or (?:option )?\(?[a-h]\b(?! \w)|i (?:am|can|do|m))|.*i'm"
)
_LETTER = re.compile(
    r"""
    (?<![A-Za-z\d_°\\\u00c0-\u024f\u2220\u25b3]) (?<!\w['\u2019]) (?<!\d-)
      [A-Z] (?![A-Za-z\d_+\#\u00c0-\u024f]|['\u2019]\w|-\w\w|\.[A-Z]\.)  # a capital on its own: not X-ray or I'm
    | (?:(?<=[\s(\[/])|^) (?<!\w\() (?: [b-h] (?![\w'\u2019(^-]|\.\w) | a (?=\W*+$|[),]|\ or\ |\ and\ ) )
    | (?:(?<=[Oo]ption\ )|(?<=[Cc]hoice\ )) a \b
    """,
    re.VERBOSE,
)
_LINKS = (
    r"(?:or|and|vs|but|is|was|as|because|since|seems|looks|appears|would|could|might|may|can|does|fits|matches|makes"
    r"|works|describes|represents|corresponds|gives|should|must|best|has|shows|here)\b"
)
_ARTICLE_OR_PRONOUN = re.compile(rf"(?:(?:^|(?<=[-.!?:)\"] )|(?<=[(\"]))A|\bI) (?!{_LINKS}|[A-Z](?![\w-]))(?=[\w\"'])")
_NAMED_OPTION = re.compile(r"(?:\b(?:option|choice|letter|answer|statement)s?|labell?ed|选项|選択肢)\W*+$")
_PICTURED = re.compile(r"\b(?:figure|graph|diagram|image|picture|panel|shape|point|line|curve|box) (?:in )?$")
_CHOSEN_BEFORE = re.compile(
    r"(?:\b(?:choose|choosing|chosen?|pick(?:ed)?|select(?:ed)?|meant?|say|guess|vote for|go(?:ing)? (?:with|for)"
    r"|opt for"
    r"|lean towards?|leaves|leaving|gives|giving"
    r"|match(?:es|ing)|correspond(?:s|ing) to|points to|it's|that's"
    r"|(?:it|that|this|which) (?:is|must be|would be|should be))"
    r"|\b(?:option|choice|answer|match|fit|one|pick|selection|statement|response|description)\b[^.]*"
    rf"(?:\b{cues.COPULA}|:)|[选選]择?|[是为は은])"
    r"(?: (?:\w+ly|most likely|therefore|then))?(?: ?(?:the )?(?:option|choice|letter|answer|选项))?\W*+$"
)
_CHOSEN_AFTER = re.compile(
    rf"\W*+(?:{cues.COPULA}|seems|looks)? ?(?:\w+ly |therefore )?(?:the |my )?(?:only |most )?"
    r"(?:correct|right(?! angle)|best|better|true|answer|appropriate|accurate|likely|closest|fits|matches|makes|works"
    r"|completes|satisfies|one that|it is|it\W*$)\b"
    r"|\W*+(?:选?项)?是?(?:正确|对的)|\W*+[\u2713\u2714\u2705]"
)
# After a noun, a letter is a name: "vitamin C", "point B".
_MAY_PRECEDE = re.compile(
    rf"(?:^|[^a-z ]|\b(?:{cues.COPULA}|be|so|thus|hence|therefore|then|or|and|but|not|than|only|think|believe|that"
    r"|maybe"
    r"|perhaps|\w+ly|also|actually|vs|either|both|between|except|out|eliminate|to|with|for|mak(?:es|ing))) ?\W*+$"
)
# Under such a heading, a list of options says why each was not chosen.
_OTHER_OPTIONS = re.compile(
    r"(?m)^\W{0,6}(?i:why (?:not )?the others?|(?:the )?(?:other|incorrect|wrong) (?:options|choices))"
    r"[\w ]{0,30}[?:]\W{0,4}$"
    r"(?:\n\W{0,6}[A-J]\b(?![^\n]*\b(?:also|could|might|may|too|correct)\b)[^\n]*+)++"
)
_REACH = 60


def parse_letter(text: str) -> str | None:
    """The capital for text that is an option letter and nothing else, such as "B" or "(b)"."""
    letter = _LONE_LETTER.fullmatch(normalize("NFKC", text))
    return letter[1].upper() if letter else None


def parse_option(text: str) -> str | None:
    """The capital for text that is an option's letter, alone or before that option's words, such as "C. blue"."""
    heading = _HEADING.match(normalize("NFKC", text).strip())
    return (heading["enclosed"] or heading["letter"]).upper() if heading else parse_letter(text)


def read_option(response: str) -> str | None:
    """The one option letter that a response commits to, as a capital."""
    return committed(response, Reader(_mentions, _prepare))


def _prepare(prose: str) -> str:
    prose = _OTHER_OPTIONS.sub("", normalize("NFKC", prose).strip().replace("\u3001", ", "))
    return _HEADING.sub(_without_options_words, prose)


def _without_options_words(heading: re.Match[str]) -> str:
    """Reduces an option to its letter, since choosing "Both A and B" or "Cannot be determined" is no hedge."""
    words, letter = heading["words"], (heading["enclosed"] or heading["letter"]).upper()
    said = plain(words)
    following = chr(ord(letter) + 1)
    if re.search(
        rf" \(?{following}(?:\)|[.:] ++[^\sA-Z]|\. ++\w++(?: [A-J]\.|\W*+$))",
        heading.string[heading.start("words") - 1 : heading.end() + _REACH].partition("\n")[0],
    ):
        return f"{heading['lead']}({letter}), ({following})"  # the options are listed on one line
    lists_another = _ANOTHER_HEADING.search(words) and not re.search(r"(?:\w\w|\w,) [A-J]$", words)
    is_comment = _NOT_AN_OPTIONS_WORDS.match(said) or cues.RETRACTS.search(said) or cues.RECHECKS.search(said)
    names_another = cues.RIVALS.search(said) or (cues.CONCLUDES.search(said) and _LETTER.search(words))
    if lists_another or is_comment or names_another:
        return heading[0]
    verdict = re.search(r"[^\w ] ?(?:(?:this |that |which )?is )?((?:in)?correct|wrong)\b|([\u2713\u2714\u2705])", said)
    return f"{heading['lead']}({letter})" + (f" is {verdict[1] or 'correct'}" if verdict else "")


def _mentions(clause: str) -> list[tuple[str, Weight]]:
    if letter := parse_letter(re.sub(r"^(?i:option|choice)\b|^选项|(?:です|입니다|选?项)\W*+$", "", clause)):
        return [(letter, Weight.BARE)]
    text = _ARTICLE_OR_PRONOUN.sub(lambda word: word[0].lower().replace("a", "an"), " ".join(clause.split()))
    mentions: list[tuple[str, Weight]] = []
    end, concludes = 0, cues.CONCLUDES.search(plain(text)) or text.startswith("or ")
    for found in _LETTER.finditer(text):
        before = plain(text[max(0, found.start() - _REACH) : found.start()])
        after = plain(text[found.end() : found.end() + _REACH])
        is_enclosed = before.endswith("(") and after.startswith(")")
        is_named = _NAMED_OPTION.search(before) or is_enclosed or (concludes and _PICTURED.search(before))
        if mentions and re.fullmatch(
            r"(?: ?\([^()]*+\))?\W*+(?:and|or|vs|和|与|或)?\W*+(?:option )?\(?", plain(text[end : found.start()])
        ):
            weight = mentions[-1][1]
        elif re.match(r"\)? (?:says|states|claims)\b| ?[=<>]|\$? ?[-+*/] ?\d", after) or re.search(
            r"(?:\d ?|[=+] ?|[点角生素图])$", before
        ):
            continue
        elif _CHOSEN_BEFORE.search(before) or (
            (is_named or _MAY_PRECEDE.search(before) or _PICTURED.search(before)) and _CHOSEN_AFTER.match(after)
        ):
            weight = Weight.RESULT
        elif not before.strip(" ([") and (re.match(r"[).:]|,? ?\(", after) or re.match(r"\W++[a-h]\b", after)):
            weight = Weight.BARE if after[0] != "," else Weight.PLAIN
        elif is_named or (_MAY_PRECEDE.search(before) and not re.match(rf" (?!{_LINKS})[a-z]{{2}}", after)):
            weight = Weight.PLAIN
        else:
            continue
        mentions.append((found[0].upper(), weight))
        end = found.end()
    # "A and B are correct" names both alike.
    if len(mentions) > 1 and re.search(r"\b[A-J]\)?(?:,|,? and|/) ?\(?[A-J]\b", text):
        return [(letter, max(weight for _, weight in mentions)) for letter, _ in mentions]
    return mentions
