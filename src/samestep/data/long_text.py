"""Tokenizing a long text in overlapping windows, to bound the tokenizer's memory.

A tokenizer needs a few hundred bytes for each character that it gets at once. Cutting a text can change the tokens
near the cut, so two windows are joined only where both give the same tokens at the same offsets, away from either
edge. If they disagree, as they may in a long run of one character, the first window grows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from samestep.data.examples import BadRecord

WINDOW_CHARACTERS = 1 << 20
_MAX_WINDOW_CHARACTERS = 4 << 20
_OVERLAP_CHARACTERS = 1 << 13


def tokenize_in_windows(backend: Any, text: str, add_special_tokens: bool) -> Iterator[np.ndarray]:
    """Yield the text's tokens in order, as arrays with the columns id, start offset and end offset."""

    def tokenize(start: int, end: int) -> np.ndarray:
        encoding = backend.encode(text[start:end], add_special_tokens=False)
        return np.column_stack([encoding.ids, np.reshape(encoding.offsets, (-1, 2)) + start]).astype(np.int64)

    prefix, suffix = _special_tokens(backend, text) if add_special_tokens else ([], [])
    yield from (np.array([[token, 0, 0]]) for token in prefix)
    start, end, yielded_until = 0, WINDOW_CHARACTERS, 0
    tokens = tokenize(start, end)
    while end < len(text):
        # Starting at a token boundary keeps both windows aligned in repetitive text.
        next_start = int(tokens[tokens[:, 1] <= end - _OVERLAP_CHARACTERS, 1].max(initial=start))
        following = tokenize(next_start, next_start + WINDOW_CHARACTERS)
        low, high = end - _OVERLAP_CHARACTERS * 3 // 4, end - _OVERLAP_CHARACTERS // 4
        shared = _starting_in(tokens, low, high)
        if len(shared) and np.array_equal(shared, _starting_in(following, low, high)):
            yield _starting_in(tokens, yielded_until, low)
            start, end, yielded_until, tokens = next_start, next_start + WINDOW_CHARACTERS, low, following
        elif end - start < _MAX_WINDOW_CHARACTERS:
            end += WINDOW_CHARACTERS
            tokens = tokenize(start, end)
        else:
            raise BadRecord(
                f"the tokenizer cannot split the text anywhere in the {_MAX_WINDOW_CHARACTERS:,} characters from "
                f"character {start:,} on, which is the most that it takes at once"
            )
    yield _starting_in(tokens, yielded_until, len(text) + 1)
    yield from (np.array([[token, 0, 0]]) for token in suffix)


def _starting_in(tokens: np.ndarray, low: int, high: int) -> np.ndarray:
    return tokens[(low <= tokens[:, 1]) & (tokens[:, 1] < high)]


def _special_tokens(backend: Any, text: str) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer adds before and after a text."""
    encoding = backend.encode("a" + text[:100], add_special_tokens=True)
    inside = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return encoding.ids[: inside[0]], encoding.ids[inside[-1] + 1 :]
