"""The function words by which a clause shows its stance. Each pattern is for lower-case text with plain punctuation."""

import re


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


CJK = r"\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
COPULA = r"(?:is|are|was|were|equals|(?:would|should|must|will|has to|(?:appears?|seems?) to) be)"
FINITE_VERB = re.compile(
    rf"\b(?:{COPULA}|ha[sd]|have|does|do|did|can|cannot|could|may|might|would|shows?|contains?|looks|seems|appears"
    r"|leaves|yields"
    r"|see|count|gives|get|makes|let|matches|fits)\b|n't\b|\b(?:it|that|there|he|she|let)'s\b|'(?:m|re|d|ll)\b"
)

# What joins clauses

CONCLUDING = (
    r"(?:so(?! far\b| (?:many|much|that)\b)|therefore|thus|hence|consequently|accordingly|overall|ultimately"
    r"|in (?:conclusion|summary|short)|to (?:sum up|summari[sz]e|conclude)|as a result|conclusion|verdict"
    r"|(?:which|that|this|it(?! [a-z]++ (?:its|their|an?|the|no)\b(?! total)))"
    r" (?:gives|makes(?! sense)|leaves|yields|means|equals|comes to|simplifies to|totals"
    r"|(?:adds?|sums?) up to|results in|corresponds to|matches|points to|suggests|indicates|implies|is consistent with"
    r"|is what|is option|is choice)"
    r"|giving|making|leaving|yielding|total+ing|resulting in"
    r"|(?:for |which is )?an? (?:grand )?(?:total|difference|sum|gap|average) of)\b"
    r"|i\.e\.(?!,? [\d.]++ ?[a-z])|所以|因此|故|综上|因而|したがって|よって|따라서|\u2234"
)
CONTRASTING = r"(?:but|however|yet|though|although|then again|that said)\b|但|不过|然而"
# These open a clause that gives a reason, a comparison or a detail.
SUBORDINATING = (
    r"(?:because|since|given that|whereas|while|due to|followed by|compared (?:to|with)|rather than|instead of"
    r"|as opposed to|unlike|based on|according to|judging (?:by|from)|as (?:shown|seen|indicated|evidenced|stated))\b"
    r"|因为|由于|根据|其中"
)
DETAILING = (
    r"(?:which|whose|who|where|when|as|with|without|including|excluding|behind|ahead of|(?:up|down) from|of which|at"
    r"|after|before|next to|near|just|given|considering|especially|specifically|more (?:precisely|specifically)|namely"
    r"|i\.e(?=\.,? [\d.]++ ?[a-z])|if"
    r"|assuming|despite|one of"
    r"|(?!red\b)[a-z]{2,}(?:ed|ing|able)(?= (?:a|an|the|by|in|on|at|to|from|for|with|that|its|about|\d))"
    r"|lasting|seen|shown|known|(?:on|in|for|by|from|out of"
    r"|about(?= \d++%? (?:more|less|higher|lower)))(?![^,]{0,80}\b(?:is|are|was|were|has|total|all)\b))\b"
)
# At the start of a sentence, these set the scene up to the first comma.
FRONTED = re.compile(
    rf"{SUBORDINATING}|(?:as|if|when|once|after|before|although|though|despite|given|assuming|in|on|at(?! first i)|of"
    r"|for|from|to"
    r"|by|with|without|among|between|out of|during|upon|across|looking|comparing|reading|using|counting|considering"
    r"|examining|analy[sz]ing|checking|adding|subtracting|dividing|multiplying|summing|solving|substituting) "
)
INTERJECTION = re.compile(
    r"(?:yes|yeah|yep|no|nope|true|false|correct|incorrect|wrong|sure|ok|okay|well|hmm+|oh|ah|wait|sorry|oops|actually"
    r"|certainly|of course|alright|here|first|next|now|finally|clearly|indeed|honestly|unfortunately|alternatively"
    rf"|otherwise|maybe|perhaps|or|and|{CONCLUDING}|{CONTRASTING})[\W_]*+$"
)
CONCLUDES = _any(
    rf"^(?:and )?(?:{CONCLUDING})",
    r"\b(?:therefore|thus|hence|final|conclude)\b|^result:",
    r"\bis (?:the|my) (?:(?:correct|right|best) )?answer\b|\b(?:go|going|stick) with\b",
)

# Stances

_TELL = (
    r"(?:tell|say|know|determine|decide|choose|confirm|be (?:\w+ )?(?:sure|certain)|answer|count|identify|make out"
    r"|read|judge|verify|assess|provide|give|help|diagnose|locate|pinpoint|distinguish|commit|narrow|pick|rule)"
)
_MEDIA = r"(?:image|picture|photo|video|chart|graph|figure|file|attachment|screenshot|clip)s?"
_UNABLE = r"(?:can ?not|can't|could not|couldn't|unable to|not able to|won't be able to|no way (?:to|of))"
DOUBTS = _any(
    rf"\b(?:{_UNABLE}|(?:hard|difficult|impossible|not possible|tough|too \w+(?: for me)?) to) (?:\w+ly )?{_TELL}\b",
    rf"\b{_UNABLE} (?:\w+ly )?be (?:\w+ly )?(?:determined|told|answered|counted|identified|confirmed|read|known|ruled)",
    rf"\b{_UNABLE} (?:see|view|access|open|process|analy[sz]e) (?:(?:the|any|an?|this|your|that) )?(?:{_MEDIA}|it\b)",
    r"(?:\bnot|n't) (?:\w+ly |quite |too |very |so |at all |100% )?(?:sure|certain|confident|know)\b",
    r"(?:\bnot|n't) (?:\w+ly )?clear (?:if|whether|which|what|how)\b|\bit(?:'s| is) (?:not clear|unclear|ambiguous)",
    r"\b(?:unsure|uncertain|undecided|inconclusive|no idea|no clue|who knows|toss-up|coin flip|torn between"
    r"|50[/-]50)\b",
    r"^unclear\b|\bunclear (?:if|whether|which|what|how)\b|\b(?:it|that|this|answer) depends\b|\bdepending on\b",
    r"(?:\bnot|n't|\binsufficient) (?:\w+ ){0,2}?(?:enough|sufficient) (?:information|detail|data|context)",
    r"\binsufficient (?:information|data)\b|\b(?:don't|do not) (?:quote|hold) me\b|\btake your pick\b",
    rf"\bno {_MEDIA} (?:was|is|has been|were|provided|attached)|\b{_MEDIA} (?:did not|didn't|failed to) load",
    rf"\b{_MEDIA} (?:is|seems to be|appears to be) (?:missing|not (?:attached|available|loading)|unavailable"
    r"|unreadable)",
    r"(?:\bnot|n't) (?:show|provide|give|include|state|specify) (?:it|that|this)(?: information| value)?\W*+$",
    rf"(?:\bnot|n't) (?:see|have) (?:any|an?|the) {_MEDIA}\b(?! of)|\bplease (?:re-?)?(?:upload|provide|attach|share)",
    r"\b(?:might|may|could|can) (?:\w+ )?be (?:wrong|mistaken|off)\b|\b(?:just|only) (?:a )?guess(?:ing)?\b",
    r"\b(?:wild|random|pure|blind) guess\b|\b(?:or|maybe|perhaps|possibly) not\W*+$|\bgo either way\b",
    r"\b(?:hard|difficult) to see\W*+$|\bunless\b|^except that\b|\bonly \S+ (?:sure|certain|confident)\b"
    r"|\bi (?:must |have to )?(?:decline|refuse)\b",
    r"无法|不确定|不知道|不能确定|不太确定|难以|很难说|看不清|不好说|わかりません|分かりません|모르겠",
)
# Before "but", this says no more than "probably".
NEARLY_SURE = re.compile(r"(?:completely|entirely|totally|absolutely|fully|100%) (?:sure|certain)$")
# These suggest a second answer, whether or not they name it.
RIVALS = _any(
    r"^(?:or|alternatively|otherwise)\b|^(?:或|还是|也可能|也有可能|または|또는)",
    r"\b(?:might|may|could|can|would) (?:\w+ )?(?:also|equally|just as \w+|as well|easily|instead) (?:be|have been"
    r"|work)",
    r"\b(?:is|are|seems?|looks?) (?:also|equally|just as) (?:an? )?"
    r"(?:possib|plausible|likely|correct|right|valid|acceptable|reasonable|good|true)",
    r"\b(?:possible|plausible|likely|works?|correct|fits?|be|be \w++),? (?:too|as well)\W*+$"
    r"|\balso (?:works|fits|possible)",
    r"\b(?:another|other|second|alternative|backup) (?:possibilit|guess|candidate|possible|plausible)",
    r"\b(?:another|alternative) (?:option|answer|reading)|\bsecond choice\b|\b(?:runner-up|fallback|backup)\b(?! is)",
    r"(?:\bnot|n't) (?:impossible|surprise me|be surprised)\b|\bone possibility\b|\bis (?:one option|another\W*+$)",
    r"\b(?:equally|as) (?:likely|possible|plausible)(?<!as possible)\b",
    r"^if (?:not|that's wrong|that is wrong)\b|\bif (?:you|we) (?:also )?(?:include|mean)\b|\bif you count\b",
)
HEDGES = _any(
    r"\b(?:maybe|perhaps|possibly|conceivably|potentially|either(?! side| end| of the \w+ (?:is|are) not)|tentatively"
    r"|somewhere between)\b",
    r"\b(?:might|may|could) (?:(?!not\b)\w++ )?(?:be|have been|show|work|fit|apply|have|say|argue)\b(?! seen)",
    r"\b(?:it|this|that) can be (?!seen|\w+ed\b)|\b(?:is|are|seems?|remains?) (?:all |both |a )?(?:possib|plausible)",
    r"\b(?:possible (?:answers?|options?|values?)|candidates|possibilities|guesses|any of)\b|\b(?:had|have) to guess\b",
    rf"\b{COPULA} [^,]{{1,60}}(?<! as)(?<! even) if (?!you (?:look|need|want|add))(?!.{{0,80}} is .*\d)",
    r"\bit's possible\b|(?<![最不])可能|也许|或许|かもしれ",
)
# With no value of its own, a hedge matters only if it opens the answer up.
OPENS_UP = re.compile(
    r"\b(?:other|another|else|opposite|reverse|otherwise|different|more|less|fewer|greater|higher|lower|above|below"
    r"|over|under|not|either|both|anything|something|similar|(?:first|second|third|fourth|last|next) (?:option|one))\b"
)
RETRACTS = _any(
    r"^(?:(?:but|no|oh|hmm+)\W++)?(?:wait|hold on|oops|correction|edit|update|scratch that|never mind|just kidding)\b",
    r"\bon (?:second thoughts?|reflection)\b|\b(?:up)?on (?:a )?(?:closer|further|second) (?:inspection|look|review)",
    r"\bi (?:\w+ly )?(?:mis(?:read|counted|spoke|calculated|took|sed|judged|identified)|meant?|retract|overlooked"
    r"|was (?:wrong|mistaken)|made an? (?:\w+ )?(?:mistake|error)|take (?:that|it) back|changed? my)\b",
    r"\bmy (?:mistake|bad)\b|\b(?:ignore|disregard|forget) (?:that|this|it|my)\b|^make that\b|^or rather\b",
    r"^(?:等等|不对|更正)|看错|算错|数错",
)
RECHECKS = _any(
    r"\b(?:let me|let's|let us|to) (?:just |quickly )?(?:re-?[a-z]{4,}|double[- ]check|check|verify|confirm"
    r"|look again)",
    r"\b(?:actually|in fact|in reality|look(?:ing)? (?:at it )?(?:again|(?:more )?close(?:r|ly))"
    r"|re-?(?:counting|checking))\b",
    r"^sorry\b|^but .*\b(?:really|says|reads)\b",
)
# After one of these, a sum that starts from the answer only tests it.
CHECKS = re.compile(
    r"\b(?:(?:check|verif|confirm)\w*+(?! (?:the|each|all) (?!answer|result|work|sum|total))|indeed\b|proof\b"
    r"|(?:substitut|plugg)ing (?:\w++ )?back)"
)
# A first impression or somebody else's view is reported, and not held.
REPORTS = _any(
    r"\b(?:at first(?: glance| sight)?|initially|originally|(?:first|initial) (?:guess|estimate|thought|impression))\b",
    r"\bi (?:had )?(?:thought|assumed|considered|wonder(?:ed)?|mistook"
    r"|first (?:thought|read|got|counted|saw|said|took|mistook|assumed|guessed)"
    r"|(?:almost|nearly) [a-z]+|was (?:going|about|inclined|leaning))\b|\btempt(?:ing|ed)\b"
    r"|\b(?:some|many|others|people) (?:\w+ )?(?:say|think|claim|pick|choose|answer)\b",
    r"\b(?:one|you) (?:might|may|could) (?:think|assume|expect|mistake)\b|\bsuppose\b|\bi(?:'d| would) expect\b"
    r"|\bcommon mistake\b",
    r"\b(?:you|question|user|prompt) (?:ask(?:ed|s)?|is asking|are asking|wants?|said|mention(?:s|ed)"
    r"|suggest(?:s|ed))\b",
    r"\b(?:whether|for (?:example|instance)|an example|the (?:schema|template)|would\b.{1,60} if"
    r"|in the form(?:at)?(?! of))\b|\be\.g\.|^(?:question|q)(?: \d++)?:",
    r"^(?:answer|reply|respond) (?:with|in|using)\b|^(?:options|choices|check|verification|verify|note):",
)
PLANS = re.compile(
    r"^(?:(?:first|next|now|then),? )?(?:let me|let's|let us|(?:i|we)(?: will|'ll| (?:\w+ )?(?:need|have) to))\b"
    r"(?! (?:go|say|choose|pick|select|answer|know|explain|be)\b)|^step \d|\b(?:we|i) (?:\w+ )?need\b|^首先"
    r"|^so far\b|\b(?:i|we|that|count\w*|makes|gives|total)\b.{0,60} so far\b|^\S++ (?:\S++ )?so far\b"
)
REJECTS = _any(
    r"(?<!not )(?<!n't )\b(?:wrong|incorrect|eliminated?|ruled? out|rules out|excluded|distractor|extraneous"
    r"|contradicts?|unlikely"
    r"|least likely|the worst (?:option|choice|answer))\b",
    r"\b(?:is|are|was|be) (?:\w+ly )?(?:false|invalid|impossible|out|an? (?:mistake|error|trap|misreading))\b(?! of)",
    r"(?:\bnot|n't|\bcannot) (?:be |seem |look )?"
    r"(?:(?:right|correct|true|it)\b(?! [a-z]+\.)"
    r"|(?:the|my|a) (?:(?:right|correct|best) (?:answer|one|option|choice)|answer|case))",
    r"(?<!\bit)(?<!they)(?<!that) (?:is|are|would be) (?:far |much )?too (?:large|big|small|high|low|many|few|much|long"
    r"|short)\W*+$",
    r"\b(?:is|are|seems) (?:\w+ly )?(?:in|un|ir|im)(?:consistent|true|supported|accurate|relevant|plausible|suitable)",
    r"错误|不正确|不对|排除|[\u2717\u2718\u274c]",
)
DENIES = _any(
    r"\b(?:not(?! only| wrong| incorrect)|never|cannot|neither|nor|none of|nothing|nobody|nowhere|fails? to)\b|n't\b",
    r"\b(?:hardly|wrongly|mistakenly|mistaken for)\b",
    r"(?<!with )\bno (?!doubt)(?=\w)|(?<!no )(?<!without a )\b(?:doubt|doubtful|deny|disagree|reject|ignore|disregard"
    r"|avoid|lacks|excludes|differs from)\b",
    r"\b(?:(?:anything|everything|all|any) but|except|other than|besides|far from)\b|\u2260|\\neq?\b|(?<!\d)!=",
    r"不是|并非|没有|不选|不在|不可能|不符|ではありません|ではない|아닙니다|아니다",
)
# A negation reaches past a later verb only through one of these: "I don't think it is B".
PROJECTS = re.compile(r"\b(?:think|believe|say|mean|seem|appear|doubt\w*|deny|agree|disagree|like|that|answer)\b")
