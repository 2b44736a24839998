"""Mixing sources by weight, as a function of the number of rows consumed.

The sources are the leaves of a binary tree. Each node divides its first p rows between its children by weight, rounded
to the nearest row. Any range of rows therefore has each source's proportion to within the tree's depth. If the weights
are the sources' sizes, every row is used once per epoch.
"""

from collections.abc import Sequence
from fractions import Fraction


def taken(weights: Sequence[Fraction], position: int) -> list[int]:
    """How many of the first `position` rows each source gives."""
    if len(weights) == 1:
        return [position]
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    to_left = int(position * Fraction(sum(left), sum(weights)) + Fraction(1, 2))
    return taken(left, to_left) + taken(right, position - to_left)
