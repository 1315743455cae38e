"""Compares mathematical answers with math-verify, in a worker, since one answer can take hours to evaluate.

math-verify's own extraction accepts any number that it finds in the text. So the expression is found here,
and its LaTeX parser must accept the whole of it.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from itertools import groupby
from numbers import Number
from typing import Any, NoReturn

from mmrl.rewards.parsing.commitment import Reader, Weight, answer_span, committed
from mmrl.rewards.parsing.cues import CJK, COPULA
from mmrl.rewards.parsing.notation import CURRENCY_SIGN, NUMBER
from mmrl.rewards.parsing.numerals import read_number
from mmrl.rewards.verifiers.labels import unusable
from mmrl.rewards.verifiers.text import match
from mmrl.workers import Worker

MAX_CHARACTERS = 1000  # of an answer span or a label
_SIX_DIGITS = 5e-6
_PARSE_DEADLINE = 30.0


@dataclass(frozen=True)
class _Expression:
    latex: str
    unit: str  # empty if it states none
    alternatives: bool = False  # its parts were joined by "or"


def math(response: str, answer: Any, *, timeout: float = 5.0) -> float | None:
    """Whether the one expression that the response states equals the label. Raises after `timeout` seconds."""
    if not 0 < timeout < float("inf"):
        raise ValueError(f"timeout is {timeout}. Give a positive number of seconds.")
    label, span = _label(answer), _span(response)
    if isinstance(label, str):
        return None if span is None else float(_words(span) == label or match(response, label) == 1)
    if span == _span(str(answer)):  # a label may itself read like a denial, as x \ne 0 does
        return 1.0
    said = committed(_spaced(response), Reader(_mentions, _in_lines, same=_same_value, splits_or=False))
    if said is None or not said.latex:
        return None
    if said.unit and label.unit and said.unit != label.unit:
        return 0.0
    equal = _same(label.latex, said.latex, timeout)
    if equal is False and (label.unit == "%") != (said.unit == "%"):  # 50% may stand for 50 or for 0.5
        first, second = (rf"\frac{{{one.latex}}}{{100}}" if one.unit == "%" else one.latex for one in (label, said))
        equal = bool(_same(first, second, timeout))
    return None if equal is None or (said.alternatives and not equal) else float(equal)


def _same(label: str, said: str, timeout: float) -> bool | None:
    if label == said:
        return True
    if _PLAIN.fullmatch(label) and _PLAIN.fullmatch(said):
        return Fraction(label) == Fraction(said)
    equal: bool | None = _WORKER.call(label, said, deadline=timeout)
    return equal


def _label(answer: Any) -> _Expression | str:
    readable = isinstance(answer, str | Number) and not isinstance(answer, bool) and answer == answer
    if not readable or (label := _read_label(str(answer))) is None:
        needs = f"one number or expression, plain or in LaTeX, within {MAX_CHARACTERS} characters"
        raise unusable("math", answer, needs)
    return label


@lru_cache(maxsize=4096)
def _read_label(text: str) -> _Expression | str | None:
    if (span := _span(text)) is None:
        return None
    if (label := _expression(span)) is None:
        return _words(span) if _VERBAL.fullmatch(text.strip()) else None
    return label if _PLAIN.fullmatch(label.latex) or _WORKER.call(label.latex, deadline=_PARSE_DEADLINE) else None


# Finding the expression

_PLAIN = re.compile(r"[-+]?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]{1,3})?")
_LONG_DECIMAL = re.compile(r"\b\d{1,6}\.\d{10,}(?:e[-+]?\d\d?)?\b")  # a label of 0.30000000000000004 means 0.3
_VERBAL = re.compile(r"(?i:[a-z]+|no (?:real )?solutions?)|\$?\\text\{[A-Za-z ]+\}\$?")
_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt"
_SIGNS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": r"\times ", "÷": "/", "·": r"\cdot "}
    | {"π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx "}
    | {"θ": r"\theta ", "\N{GREEK SMALL LETTER ALPHA}": r"\alpha ", "β": r"\beta "}
    | {"\N{UNION}": r"\cup ", "²": "^2", "³": "^3", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}"}
)
# Applied in order, these turn what people write into what the parser reads.
_SPELLINGS = [
    (rf"(?<!\\)\\[()\[\]]|\\?{CURRENCY_SIGN}|\\!|\\displaystyle|\\(?:left|right)(?![a-z])", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\\mbox\{([^{}]*)\}", r" \1"),
    (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", "°"),
    (r"(?:(?<=[\d})])|(?<=\\pi)) *\\approx *-?[\d.]*\d", ""),  # the exact value stands
    (r"\\approx", "="),
    (r"\bP ?\([^()]*+\) ?=|\\frac\{dy\}\{dx\} ?=|\bdy/dx ?=", "p ="),  # these only name the value
    (r"(?:\bm ?)?(?:\\angle|∠) ?([A-Z]{1,3}\b|\d\b)", r"\\theta_{\1}"),
    (r"=(?=[^=]*[a-z]{3} ?(?:[-+*/]|\}\{|\\times|\\cdot) *[a-z]{3})[^=,;]*+(?==)", ""),  # a formula in words
    (r"\|([A-Z]{2})\|", r"\1"),
    (r"\\langle(.*)\\rangle", r"(\1)"),
    (r"^\\\{ ?[a-z] ?(?:\||:|\\mid)(.*)\\\}$", r"\1"),
    (r"\{,\}", ","),
    (r"\bsq\.? ", "square "),
    (r"\bcu\.? ", "cubic "),
    (r"\*\*", "^"),
    (r"√", "sqrt "),
    (r"\\?sqrt ?\(((?:[^()]|\([^()]*\))*)\)|(?<!\\)sqrt ?([\d.]*\d|[a-z])", r"\\sqrt{\1\2}"),
    (rf"(?<![\\a-z])({_FUNCTIONS})(?![a-z])(?= ?[(\d{{_^\\]| [A-Za-z]\b)", r"\\\1"),
    (r"(?<![\\a-z])pi\b", r"\\pi"),
    (r"(?<![\\a-z])inf(?:inity)?\b", r"\\infty"),
    (r"\^(-\d+)", r"^{\1}"),
    (r"(?<![\w.])\.(?=\d)", "0."),
    (r"(?<![\w.^_])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<=\d) (?=\d{3}\b)", ","),
    # The parser takes 2(3) for a mixed number, 5, and n(n + 1) for a function's value.
    (r"(?<![\w.^_])([\d.]+) ?(?=[(\[{])|(\)) ?(?=[(\d])", r"\1\2\\cdot "),
    (r"(?<![A-Za-z\\_^])([a-ei-z](?:\^\d+)?) ?(?=\([^()]+[-+])", r"\1\\cdot "),
]
_UNITS = (
    {"%": r"\\?%|percent", "°": r"°[CF]?|deg(?:ree)?s?", "rad": r"rad(?:ian)?s?", "units": r"units?"}
    | {f"{prefix[0]}m": rf"{prefix[0]}m|{prefix}met(?:er|re)s?" for prefix in ("milli", "centi", "kilo")}
    | {"m": r"met(?:er|re)s?", "in": r"in|inch(?:es)?", "ft": r"ft|foot|feet", "mi": r"miles?"}
    | {"g": r"grams?", "kg": r"kg|kilograms?", "L": r"lit(?:er|re)s?", "mL": r"m[lL]"}
    | {"s": r"sec(?:ond)?s?", "min": r"min(?:ute)?s?", "h": r"hours?", "m/s": r"m/s", "km/h": r"km/h|kph"}
    | {"ohm": r"(?<=\d )\\Omega|\u03a9|ohms?"}
)
_LETTER_UNIT = r"(?<=\d )[mgLshNJWV]"  # anywhere else, a letter is a variable
_UNIT = re.compile(
    r"(?<=[\w})]) ?(?:(?P<square>square )|(?P<cubic>cubic ))?(?:(?<![A-Za-z\\])|(?=\\?%|°))"
    rf"(?P<name>{'|'.join(_UNITS.values())}|{_LETTER_UNIT})(?:\^(?P<power>[23]|\{{[23]\}}))?"
    r"(?=\.?$|,|\.? [A-Za-z]{2})"
)
# The parser would add the two numbers in "1 2", and in "{2}{3}" where no command takes them.
_JUXTAPOSED = re.compile(r"(?<![\d^_])\d+ \d|(?<![a-z^_}\]])(?<![a-z] )\{ ?[\d.]+ ?\} ?[{\d]")
_TOKEN = re.compile(r"[^\s{]*\{[^{}]*\}\S*|\S+")
_WORD = re.compile(r"(?:[A-Za-z][A-Za-z'\u2019]{2,}|(?i:is|of|so|be|to|it|we|in|at|as|by|an|or|if|no|my|on))[.,:;!?]?")
# Words that change the value beside them, or withhold it.
_QUALIFIER = re.compile(
    r"n['\u2019]t\b|\b(?:not|no|never|cannot|neither|wrong|incorrect|or|than|least|most|between|over|under|above|"
    r"below|except|half|twice|double|times|plus|minus|negative|divided|squared|cubed|root|factorial|"
    r"(?:hundred|thousand|[mb]illion|dozen)s?)\b",
    re.I,
)
_NO_MATHEMATICS = re.compile(
    rf"(?i:^step \d++:?)|(?<=\S) \((?:about|approx|roughly|\u2248)[^()]*+\)|[{CJK}\u3002\uff0c]++"
)
_PREDICATE = re.compile(
    rf".*(?:\b(?:{COPULA}|get|gives|obtain|(?:simplifies|reduces|evaluates) to"
    r"|has (?:an? )?[a-z]++(?: of)?)\b|[a-z]{3}:) ",
    re.S,
)
_LETTER_IN_PROSE = re.compile(r"\w \w{2,}+\W*+$|(?:\S++ ){3}")  # not "It is x"
_INSTRUCTION = re.compile(r"^[A-Z][a-z]{2,}+ [^:=$]*+: ")  # "Divide by 2: x = 4"
_QUANTITY = re.compile(rf"\b(?:area|volume|perimeter|circumference|length|probability)\b[^=]*\b{COPULA}\b")
_OUTCOME = re.compile(r"\b(?:total|result|solutions?|roots?|get|obtain)\b")
_ALIGNED = re.compile(
    r"(?:(?:\$\$|\\\[)\s*+)?\\begin\{align(?:ed|\*)?\}((?:[^\\]|\\(?!begin|end))*+)\\end\{\w++\*?\}\s*+(?:\$\$|\\\])?"
)


def _span(text: str) -> str | None:
    span = answer_span(_spaced(text))
    return span if span and len(span) <= MAX_CHARACTERS else None


def _spaced(text: str) -> str:
    r"""Keeps 5\text{m} from becoming 5 times m."""
    return re.sub(r"(?<=\d)(?=\\(?:text|mathrm)\{)", " ", text)


def _in_lines(prose: str) -> str:
    """Puts each row of aligned working on a line, and drops the decimal in "pi/4, or about 0.785"."""
    prose = re.sub(
        r"(?:(?<=[$})])|(?<=√\d)|(?<=π))(?:,? or|,) (?:about|approximately|roughly) \$?\d++\.\d++\$?", "", prose
    )
    return _ALIGNED.sub(lambda rows: "\n{}\n".format(rows[1].replace("\\\\", "\n").replace("&", "")), prose)


def _mentions(clause: str) -> list[tuple[_Expression, Weight]]:
    """The expression in a clause. Other mathematics counts as an empty one, so that it is not passed over."""
    clause = _NO_MATHEMATICS.sub("", clause)
    if len(clause) > MAX_CHARACTERS:
        return [(_Expression("", ""), Weight.PLAIN)]
    expression = _expression(_INSTRUCTION.sub("", clause))
    if expression is None and (predicate := _PREDICATE.match(clause)):  # "The area of the 2 circles is 3"
        expression = _expression(clause[predicate.end() :])
    is_prose = not re.search(r"[\\^=@+]", clause) and not _QUALIFIER.search(clause)
    if expression is None and is_prose and (value := read_number(clause)) is not None:  # "There are 3 in 2019"
        expression = _Expression(f"{value:.15g}", "")
    if expression is None or (re.fullmatch("[A-Za-z]{1,2}", expression.latex) and _LETTER_IN_PROSE.search(clause)):
        return [(_Expression("", ""), Weight.PLAIN)] if NUMBER.search(clause) else []
    if "=" in expression.latex and _QUANTITY.search(clause):  # "The area is pi r^2 = 16 pi" gives no equation
        return [(replace(expression, latex=expression.latex.rpartition("=")[2].strip()), Weight.RESULT)]
    if "=" in expression.latex or _OUTCOME.search(clause):
        return [(expression, Weight.RESULT)]
    if re.search(r"\b(?:has|have|shows)\b", clause):  # what is given
        return [(expression, Weight.PASSING)]
    return [(expression, Weight.PLAIN if re.search(r"(?<![\\a-z])[A-Za-z]{2,} ", clause) else Weight.BARE)]


def _same_value(first: _Expression, second: _Expression) -> bool:
    """Whether two are spelled alike from their last "=" on."""
    return len({one.latex.rpartition("=")[2].replace(" ", "").replace("dfrac", "frac") for one in (first, second)}) == 1


def _words(span: str) -> str:
    return " ".join(span.casefold().strip("$. ").split())


def _expression(span: str) -> _Expression | None:
    """The one stretch of mathematics in a span, which may be a sentence."""
    text = " ".join(span.translate(_SIGNS).split())
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    text = _LONG_DECIMAL.sub(lambda decimal: f"{float(decimal[0]):.15g}", text)
    text = " ".join(text.split())
    unit = " ".join(dict.fromkeys(map(_unit, _UNIT.finditer(text))))
    prose, pieces = _split(_UNIT.sub("", text).replace("°", ""))
    pieces = [piece for piece in pieces if not re.fullmatch("[A-Za-z]{1,2}", piece)] or pieces  # "the length of AB"
    if not pieces and (value := read_number(span)) is not None:  # "twelve"
        return _Expression(f"{value:.15g}", unit)
    if len(set(pieces)) != 1 or _QUALIFIER.search(prose) or NUMBER.search(prose.lower()):
        return None
    latex = re.sub(r",? (?:or|and) ", ", ", pieces[0])
    if _JUXTAPOSED.search(latex):
        return None
    return _Expression(_without_separators(latex), unit, " or " in pieces[0])


def _unit(found: re.Match[str]) -> str:
    name = next((name for name, spelling in _UNITS.items() if re.fullmatch(spelling, found["name"])), found["name"])
    power = found["power"] or ("2" if found["square"] else "3" if found["cubic"] else "")
    return "" if name == "units" else name + power.strip("{}")


def _split(text: str) -> tuple[str, list[str]]:
    """The words, and the stretches between them. "3 or 4" is one stretch, and so is "abc + 1"."""
    tokens = ["", *_TOKEN.findall(text), ""]
    triples = zip(tokens, tokens[1:], tokens[2:], strict=False)
    runs = [(prose, " ".join(token for _, token, _ in run)) for prose, run in groupby(triples, _is_prose)]
    pieces = [re.sub(r"^[=:, ]+|[.,:;]+$", "", run) for prose, run in runs if not prose]
    return " ".join(run for prose, run in runs if prose), [piece for piece in pieces if piece]


def _is_prose(triple: tuple[str, str, str]) -> bool:
    before, token, after = triple
    if token in ("or", "and"):
        return not (before and after) or any(map(_WORD.fullmatch, (before, after)))
    operand = before in ("+", "-", "*", "/", "=") or after in ("+", "-", "*", "/")
    return bool(_WORD.fullmatch(token)) and not (operand and len(token) == 3 and token != "not")


def _without_separators(latex: str) -> str:
    """Removes the commas that group thousands. In brackets they part coordinates, and stay."""
    if re.search(r"[(\[]|\\\{", latex):
        return latex
    return re.sub(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)", lambda number: number[0].replace(",", ""), latex)


# Inside the worker


def _build() -> Callable[..., bool | None]:
    from sympy import Rational, Symbol
    from sympy.parsing import sympy_parser

    def literal(text: str, *args: Any, **kwargs: Any) -> Any:
        return Symbol(text) if text.isidentifier() else Rational(Fraction(text))

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("text is never evaluated")

    # SymPy reads a string by passing it to `eval`, and the LaTeX parser gives it each number as one. In this
    # process it reads only names and exact numerals, which also keeps math-verify from rounding 1e-20 to 0.
    sympy_parser.parse_expr, sympy_parser.eval_expr = literal, refuse
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
    _compare(r"\frac{x}{2} = \sqrt{2}", "x = 3")  # so that the first answer does not wait for lazy imports
    return _compare


def _compare(label: str, said: str | None = None) -> bool | None:
    """Whether two LaTeX expressions are equal, or None if one cannot be parsed. For a label alone, whether it can."""
    parsed = [_parse(latex) for latex in (label, said) if latex is not None]
    if any(value is None for value in parsed):
        return None
    return said is None or _equal(*parsed)


@lru_cache(maxsize=256)
def _parse(latex: str) -> Any:
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
    from sympy import Basic, MatrixBase, nan, zoo

    try:
        value = latex2sympy(
            re.sub(r"(?<=\d)e(?=[-+]?\d)", "E", latex),  # or 1e-20 would be Euler's number less 20
            is_real=True,
            normalization_config=NormalizationConfig(malformed_operators=True, boxed="none"),
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
    except MemoryError:
        raise
    except Exception:  # the parser raises nothing narrower
        return None
    return value if isinstance(value, Basic | MatrixBase) and not value.has(nan, zoo) else None


def _equal(label: Any, said: Any) -> bool:
    from math_verify import verify
    from sympy import Expr, Tuple, simplify

    if (equations := _equations(label)) and (others := _equations(said)):  # math-verify would compare only solutions
        pairs = [[_equal(one, other) for other in others] for one in equations]
        return all(map(any, pairs)) and all(map(any, zip(*pairs, strict=True)))
    if (values := _named_values(label)) and not _named_values(said):  # math-verify would take them in any order
        label = Tuple(*values)
    label_sides, said_sides = _sides(label), _sides(said)
    if bool(label_sides) != bool(said_sides):
        if not _is_name((label_sides or said_sides)[0]):  # x + 2y = 0 is not an answer of 0
            return False
        label, said = (label_sides or [label])[-1], (said_sides or [said])[-1]
    elif label_sides and all(isinstance(side, Expr) and side.is_scalar for side in label_sides + said_sides):
        if label_sides[0] != said_sides[0] or not _is_name(label_sides[0]):
            # math-verify compares solutions, and so equates any two equations that have no real ones.
            ratio = simplify((label_sides[0] - label_sides[-1]).doit() / (said_sides[0] - said_sides[-1]).doit())
            return bool(ratio.is_number and ratio.is_finite and ratio != 0)
        label, said = label_sides[-1], said_sides[-1]
    if (close := _by_size(label, said)) is not None:
        return close
    # Differences below the precision count as 0.
    return bool(verify(label, said, numeric_precision=100, allow_set_relation_comp=True, timeout_seconds=None))


def _sides(value: Any) -> list[Any]:
    """The sides of an equation or a chain of them, and none for anything else."""
    from math_verify.grader import is_equation, take_first_relation, take_last_relation

    return [take_first_relation(value).lhs, take_last_relation(value).rhs] if is_equation(value) else []


def _equations(value: Any) -> list[Any]:
    """The items of a list of equations, and none for anything else."""
    items = list(getattr(value, "_unsorted_args", ())) if getattr(value, "is_FiniteSet", False) else []
    return items if all(map(_sides, items)) else []


def _named_values(value: Any) -> list[Any]:
    """The values of a list such as x = 1, y = 2, as written, and none for anything else."""
    equations = _equations(value)
    values = {left: right for left, right in map(_sides, equations) if left.is_Symbol}
    return list(values.values()) if len(values) == len(equations) > 1 else []


def _is_name(side: Any) -> bool:
    """Whether `side = value` merely states the value: x, AB, f(2), sin A, (x, y) or working such as 2 + 2."""
    from sympy import Mul, Tuple
    from sympy.core.function import AppliedUndef
    from sympy.functions.elementary.trigonometric import TrigonometricFunction

    parts = side.args if isinstance(side, Mul | Tuple | TrigonometricFunction) else [side]
    return not side.free_symbols or isinstance(side, AppliedUndef) or all(part.is_Symbol for part in parts)


def _by_size(*values: Any) -> bool | None:
    """Whether two real numbers are equal by their relative difference, or None if that does not decide it."""
    if not all(getattr(value, "is_number", False) for value in values):
        return None
    label, said = values = tuple(value.doit() for value in values)
    if not all(value.is_real and value.is_zero is False for value in values):
        return None
    if abs((said / label).evalf() - 1) > _SIX_DIGITS:
        return False
    # A decimal may stand for a number that has no end, such as 1/3, but not for another decimal.
    decimals = [value for value in values if value.is_Rational and pow(10, value.q.bit_length(), value.q) == 0]
    return True if len(decimals) == 1 and not decimals[0].is_Integer else None


_WORKER = Worker("math", _build, memory=2 * 2**30)
