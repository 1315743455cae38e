"""A calculator that walks an expression's syntax tree. Nothing in the expression is executed."""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

from mmrl.errors import InvalidAction

_MAX_CHARACTERS, _MAX_BITS = 1000, 4096
_SPELLINGS = str.maketrans({"^": "**", "\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/", "\N{MINUS SIGN}": "-"})
_CONSTANTS = {"pi": math.pi, "e": math.e}
_FROM_MATH = "sqrt exp log log2 log10 sin cos tan asin acos atan radians degrees floor ceil"


def _power(base: float, exponent: float) -> Any:
    is_exact = isinstance(base, int) and isinstance(exponent, int) and exponent >= 0
    return base**exponent if is_exact and int(base).bit_length() * exponent <= _MAX_BITS else math.pow(base, exponent)


def _round(value: float, digits: int = 0) -> float:
    return round(value, max(-20, min(digits, 20)))  # Python would first work out 10 ** digits


_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "min": min, "max": max, "round": _round}
_FUNCTIONS |= {name: getattr(math, name) for name in _FROM_MATH.split()}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression, such as (3 + 4) * sqrt(2)."""
    if len(expression) > _MAX_CHARACTERS:
        raise InvalidAction(f"An expression may have up to {_MAX_CHARACTERS} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):
            value = _value(ast.parse(expression.translate(_SPELLINGS).strip().rstrip("= "), mode="eval").body)
    except InvalidAction:
        raise
    except (SyntaxError, RecursionError, MemoryError):
        raise InvalidAction("That is not an arithmetic expression.") from None
    except (ArithmeticError, ValueError, TypeError) as error:
        raise InvalidAction(f"That has no value: {error}.") from None
    return str(value) if isinstance(value, int) else f"{value:.12g}"


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            pass
        case ast.Name(name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_value, arguments))
        case _:
            raise InvalidAction(f"Use numbers, + - * / // % ^, and {', '.join([*_CONSTANTS, *_FUNCTIONS])}.")
    if value.bit_length() > _MAX_BITS if isinstance(value, int) else not math.isfinite(value):
        raise OverflowError("it is too large")
    return value
