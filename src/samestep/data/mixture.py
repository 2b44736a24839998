"""Mixing sources by weight, as a function of one integer.

The sources are the leaves of a binary tree. Of the first p rows that reach a node, the whole number
nearest to its share goes left. So any stretch of rows holds each source's share to within the
tree's depth, and weights that are the sources' sizes give every row once per epoch.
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
