"""Tools for GRPO: objective.tools=[examples/tools.py:calculate, examples/tools.py:count_letter]

The model sees each function's name, type hints and docstring. What it returns, or raises, is the call's result.
"""

import operator
from fractions import Fraction
from typing import Literal

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(a: float, operation: Literal["+", "-", "*", "/"], b: float) -> str:
    """Does arithmetic on two numbers.

    Args:
        a: The first number.
        operation: What to do with them.
        b: The second number.
    """
    result = OPERATIONS[operation](Fraction(str(a)), Fraction(str(b)))
    return str(result.numerator if result.denominator == 1 else float(result))


async def count_letter(word: str, letter: str) -> int:
    """Counts how often a letter occurs in a word.

    Args:
        word: The word to look in.
        letter: One letter.
    """
    if len(letter) != 1:
        raise ValueError("give one letter")
    return word.lower().count(letter.lower())
