"""The built-in scorers. Each gives 1 or 0, or None if the record has no reference that it could compare with."""

import json
import re
import threading
from collections.abc import Callable
from decimal import Decimal

_NUMBER = re.compile(r"((?<![\w)])[-\u2212]\$?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_MARKS_ITS_MATH = re.compile(r"\$|\\boxed|\\\(|\\\[|####|(?<![\\a-zA-Z{])[a-zA-Z]{3}")
_MATH_SECONDS = 5


def exact_match(answer: str, reference: str) -> bool:
    return answer == reference


def contains(answer: str, reference: str) -> bool | None:
    return reference in answer if reference else None


def number(answer: str, reference: str) -> bool | None:
    expected = _last_number(reference)
    return None if expected is None else _last_number(answer) == expected


def math(answer: str, reference: str) -> bool | None:
    from math_verify import parse, verify

    # math-verify's time limit is a signal, which only the main thread may set.
    seconds = _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None

    def expressions(text: str) -> list[object]:
        """math-verify finds LaTeX only between delimiters, which a bare expression lacks."""
        return parse(text if _MARKS_ITS_MATH.search(text) else f"${text}$", parsing_timeout=seconds)

    expected = expressions(reference)
    return verify(expected, expressions(answer), timeout_seconds=seconds) if expected else None


def valid_json(answer: str, reference: str) -> bool:
    try:
        json.loads(answer, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return True


_SCORERS: dict[str, Callable[[str, str], bool | None]] = {
    scorer.__name__: scorer for scorer in (exact_match, contains, number, math, valid_json)
}


def score(name: str, answer: str, reference: str | None) -> bool | None:
    """Reasoning, and the whitespace around a text, are not compared."""
    if reference is None and name != "valid_json":
        return None
    return _SCORERS[name](*(text.rpartition("</think>")[2].strip() for text in (answer, reference or "")))


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal("-" * bool(numbers[-1][0]) + numbers[-1][1].replace(",", "")) if numbers else None
