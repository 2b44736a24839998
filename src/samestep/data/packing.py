"""Best-fit-decreasing packing of uncut examples into rows, in O(n log seq_len)."""

from bisect import bisect_left, insort

import numpy as np


def best_fit(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Return each example's row. Rows are numbered in the order of their first example."""
    row_of = np.zeros(len(lengths), np.int64)
    open_rows: dict[int, list[int]] = {}  # open rows, by their free space
    spaces: list[int] = []  # its keys, sorted
    rows = 0
    order = np.argsort(-lengths, kind="stable")
    for example, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        index = bisect_left(spaces, length)
        if index == len(spaces):
            row, space, rows = rows, seq_len, rows + 1
        else:
            space = spaces[index]
            row = open_rows[space].pop()
            if not open_rows[space]:
                del open_rows[space], spaces[index]
        row_of[example] = row
        if left := space - length:
            if left not in open_rows:
                insort(spaces, left)
            open_rows.setdefault(left, []).append(row)
    _, first_example = np.unique(row_of, return_index=True)
    return np.argsort(np.argsort(first_example))[row_of]
