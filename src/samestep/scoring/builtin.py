"""The built-in scorers. Each gives 1 or 0, or None if the record has no reference that it could compare with."""

import json
import logging
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"((?<![\w)])[-\u2212]\$?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_MARKS_ITS_MATH = re.compile(r"\$|\\boxed|\\\(|\\\[|####|(?<![\\a-zA-Z{])[a-zA-Z]{3}")
_PLAIN_NAME = re.compile(r"\w+|\w+_\{\w+\}")
MATH_SECONDS = 10


def exact_match(answer: str, reference: str) -> bool:
    return answer == reference


def contains(answer: str, reference: str) -> bool | None:
    return reference in answer if reference else None


def number(answer: str, reference: str) -> bool | None:
    expected = _last_number(reference)
    return None if expected is None else _last_number(answer) == expected


def math(answer: str, reference: str) -> bool | None:
    """The caller limits its time. math-verify's own limits work only on the main thread, and it warns without them."""
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)

    def expressions(text: str) -> list[object]:
        """math-verify finds LaTeX only between delimiters, which a bare expression lacks."""
        found = parse(text if _MARKS_ITS_MATH.search(text) else f"${text}$", parsing_timeout=None)
        return [expression for expression in found if not _could_run_as_code(expression)]

    expected = expressions(reference)
    return verify(expected, expressions(answer), timeout_seconds=None) if expected else None


def _could_run_as_code(expression: Any) -> bool:
    r"""SymPy writes Python code to evaluate a series, with its symbols' names, and `\text{...}` names a symbol."""
    from sympy import Product, Sum, Symbol

    if isinstance(expression, str) or not expression.has(Sum, Product):
        return False
    return not all(_PLAIN_NAME.fullmatch(symbol.name) for symbol in expression.atoms(Symbol))


def valid_json(answer: str, reference: str) -> bool:
    try:
        json.loads(answer, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return True


_SCORERS: dict[str, Callable[[str, str], bool | None]] = {
    scorer.__name__: scorer for scorer in (exact_match, contains, number, math, valid_json)
}
#: The scorers that need a reference.
COMPARING = _SCORERS.keys() - {"valid_json"}


def score(name: str, answer: str, reference: str | None) -> bool | None:
    """Reasoning, and the whitespace around a text, are not compared."""
    if reference is None and name in COMPARING:
        return None
    return _SCORERS[name](*(text.rpartition("</think>")[2].strip() for text in (answer, reference or "")))


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal("-" * bool(numbers[-1][0]) + numbers[-1][1].replace(",", "")) if numbers else None
