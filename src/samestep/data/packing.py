"""Fitting whole examples into rows: best fit, longest first. O(n log seq_len)."""

from bisect import bisect_left, insort

import numpy as np


def fit_whole(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Each example's row. Rows are numbered in the order of their first example."""
    row_of = np.zeros(len(lengths), np.int64)
    rows_with: dict[int, list[int]] = {}  # by the room they have left
    rooms: list[int] = []  # its keys, sorted
    rows = 0
    order = np.argsort(-lengths, kind="stable")
    for example, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect_left(rooms, length)
        if at == len(rooms):
            row, room, rows = rows, seq_len, rows + 1
        else:
            room = rooms[at]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rows_with[room], rooms[at]
        row_of[example] = row
        if left := room - length:
            if left not in rows_with:
                insort(rooms, left)
            rows_with.setdefault(left, []).append(row)
    _, first_example = np.unique(row_of, return_index=True)
    return np.argsort(np.argsort(first_example))[row_of]
