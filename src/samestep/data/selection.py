"""Turns records into examples: applies `data.overlong`, and drops records that have no token to train on."""

from dataclasses import astuple, dataclass

import numpy as np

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
    dataset: TokenDataset, records: np.ndarray, starts: np.ndarray, limit: int | None, overlong: str
) -> tuple[np.ndarray, np.ndarray, Counts]:
    """Return the starts and lengths of the examples in `records`, in file order and at most `limit` tokens long."""
    lengths = full_lengths = dataset.lengths[records]
    sides = 2 if dataset.pairs else 1
    owners = np.arange(len(records))  # each example's index in `records`
    too_long = np.zeros(len(records), bool)
    if limit is not None and (too_long := full_lengths > limit).any():
        if overlong == "error":
            first = int(too_long.argmax())
            others = "" if dataset.prompts else "cut or " if dataset.pairs else "cut, split or "
            raise dataset.bad_record(
                int(records[first]),
                f"{full_lengths[first]:,} tokens are more than data.seq_len = {limit}; "
                f"raise it, or set data.overlong to {others}drop",
            )
        pieces = {"cut": np.ones_like(full_lengths), "split": -(-full_lengths // limit), "drop": 1 - too_long}[overlong]
        owners = np.repeat(owners, pieces)
        skipped = (np.arange(len(owners)) - (np.cumsum(pieces) - pieces)[owners]) * limit
        starts, lengths = starts[owners] + skipped, np.minimum(full_lengths[owners] - skipped, limit)

    targets = _count_targets(dataset, starts, lengths)
    # The sides of a pair are kept or dropped together, and count as one record.
    kept = np.bincount(owners[targets > 0], minlength=len(records)).reshape(-1, sides).min(axis=1) > 0
    too_long, useful = too_long.reshape(-1, sides).max(axis=1), (targets > 0) & kept[owners // sides]
    starts, lengths = starts[useful], lengths[useful]
    counts = Counts(
        records=len(kept),
        examples=len(starts) // sides,
        tokens=int(lengths.sum()),
        target_tokens=0 if dataset.prompts else int(targets[useful].sum()),
        cut=int((too_long & kept).sum()) * (overlong == "cut"),
        dropped=int((~kept).sum()),
        split=int((too_long & kept).sum()) * (overlong == "split"),
        dropped_overlong=int((too_long & ~kept).sum()),
        lost_tokens=int(full_lengths.sum() - lengths.sum()),
    )
    return starts, lengths, counts


def _count_targets(dataset: TokenDataset, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    if dataset.scored or dataset.prompts:
        return np.minimum(lengths, 1)
    if dataset.weights is None or not len(starts):
        return np.maximum(lengths - 1, 0)
    ends = starts + lengths
    boundaries = np.stack([np.minimum(starts + 1, ends), ends], axis=1).ravel()  # ascending
    before, total = np.zeros(len(boundaries), np.int64), 0  # the number of targets before each boundary
    for offset in range(int(starts[0]), int(ends[-1]), _SCAN_TOKENS):
        running = total + np.cumsum(dataset.weights[offset : offset + _SCAN_TOKENS] > 0)
        low, high = np.searchsorted(boundaries, [offset, offset + len(running)], side="right")
        before[low:high] = running[boundaries[low:high] - offset - 1]
        total = running[-1]
    return before[1::2] - before[::2]
