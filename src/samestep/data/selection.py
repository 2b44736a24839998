"""Which stretches of a store become examples: long records, and records with no target."""

from dataclasses import astuple, dataclass

import numpy as np

from samestep.data.cache import forget
from samestep.data.token_dataset import TokenDataset

_SCAN_TOKENS = 1 << 21


@dataclass(frozen=True)
class Counts:
    records: int = 0
    examples: int = 0
    tokens: int = 0
    target_tokens: int = 0
    cut: int = 0  # records that lost their end
    dropped: int = 0  # records that gave no example
    split: int = 0  # records that were split into several
    dropped_overlong: int = 0
    lost_tokens: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def select(
    store: TokenDataset, records: np.ndarray, starts: np.ndarray, limit: int | None, overlong: str
) -> tuple[np.ndarray, np.ndarray, Counts]:
    """The starts and lengths of the examples in `records`, in file order. None is longer than `limit`."""
    lengths = whole = store.lengths[records]
    sides = 2 if store.pairs else 1
    owners = np.arange(len(records))
    too_long = np.zeros(len(records), bool)
    if limit is not None and (too_long := whole > limit).any():
        if overlong == "error":
            first = int(too_long.argmax())
            raise store.bad_record(
                int(records[first]),
                f"{whole[first]:,} tokens are more than data.seq_len = {limit}; "
                f"raise it, or set data.overlong to cut{'' if store.pairs else ', split'} or drop",
            )
        pieces = {"cut": np.ones_like(whole), "split": -(-whole // limit), "drop": 1 - too_long}[overlong]
        owners = np.repeat(owners, pieces)
        skipped = (np.arange(len(owners)) - (np.cumsum(pieces) - pieces)[owners]) * limit
        starts, lengths = starts[owners] + skipped, np.minimum(whole[owners] - skipped, limit)

    targets = _count_targets(store, starts, lengths)
    # The sides of a pair stay or go together, and count as one record.
    kept = np.bincount(owners[targets > 0], minlength=len(records)).reshape(-1, sides).min(axis=1) > 0
    too_long, useful = too_long.reshape(-1, sides).max(axis=1), (targets > 0) & kept[owners // sides]
    starts, lengths = starts[useful], lengths[useful]
    counts = Counts(
        records=len(kept),
        examples=len(starts) // sides,
        tokens=int(lengths.sum()),
        target_tokens=int(targets[useful].sum()),
        cut=int((too_long & kept).sum()) * (overlong == "cut"),
        dropped=int((~kept).sum()),
        split=int((too_long & kept).sum()) * (overlong == "split"),
        dropped_overlong=int((too_long & ~kept).sum()),
        lost_tokens=int(whole.sum() - lengths.sum()),
    )
    return starts, lengths, counts


def _count_targets(store: TokenDataset, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    if store.weights is None or not len(starts):
        return np.maximum(lengths - 1, 0)
    ends = starts + lengths
    marks = np.stack([np.minimum(starts + 1, ends), ends], axis=1).ravel()  # ascending
    before, total = np.zeros(len(marks), np.int64), 0  # the targets before each mark
    for offset in range(int(starts[0]), int(ends[-1]), _SCAN_TOKENS):
        running = total + np.cumsum(store.weights[offset : offset + _SCAN_TOKENS] > 0)
        low, high = np.searchsorted(marks, [offset, offset + len(running)], side="right")
        before[low:high] = running[marks[low:high] - offset - 1]
        total = running[-1]
        forget(store.weights)
    return before[1::2] - before[::2]
