"""Which stretches of a corpus become examples: held-out shares, long records, records with no target."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from samestep.data.corpus import Corpus

_SCAN_TOKENS = 1 << 24


@dataclass(frozen=True)
class Counts:
    records: int
    examples: int
    tokens: int
    target_tokens: int
    cut: int  # records that lost their end
    dropped: int  # records that gave no example
    split: int  # records that were split into several
    dropped_overlong: int
    lost_tokens: int


def held_out(corpus: Corpus, share: tuple[float, float], seed: int) -> np.ndarray:
    """The records between two quantiles of a keyed hash of their tokens, so that duplicates stay together."""
    records = len(corpus.lengths)
    if share == (0, 1):
        return np.arange(records)
    salt = hashlib.sha256(str(seed).encode()).digest()
    digests = (
        hashlib.blake2b(corpus.tokens[end - length : end].tobytes(), digest_size=8, key=salt).digest()
        for end, length in zip(np.cumsum(corpus.lengths), corpus.lengths, strict=True)
    )
    hashes = np.frombuffer(b"".join(digests), "<u8")
    rank = np.searchsorted(np.sort(hashes), hashes)
    low, high = (math.ceil(round(quantile * records, 6)) for quantile in share)
    return np.flatnonzero((rank >= low) & (rank < high))


def select(
    corpus: Corpus, records: np.ndarray, limit: int | None, overlong: str
) -> tuple[np.ndarray, np.ndarray, Counts]:
    """The examples' starts and lengths, in file order. None is longer than `limit`."""
    whole = corpus.lengths[records]
    starts, lengths = (np.cumsum(corpus.lengths) - corpus.lengths)[records], whole
    owners = np.arange(len(records))
    too_long = np.zeros(len(records), bool)
    if limit is not None and (too_long := whole > limit).any():
        if overlong == "error":
            first = int(too_long.argmax())
            raise corpus.bad_record(
                int(records[first]),
                f"{whole[first]:,} tokens are more than data.seq_len = {limit} ({too_long.sum():,} records are "
                "too long); raise it, or set data.overlong to cut, split or drop",
            )
        pieces = {"cut": np.ones_like(whole), "split": -(-whole // limit), "drop": 1 - too_long}[overlong]
        owners = np.repeat(owners, pieces)
        skipped = (np.arange(len(owners)) - (np.cumsum(pieces) - pieces)[owners]) * limit
        starts, lengths = starts[owners] + skipped, np.minimum(whole[owners] - skipped, limit)

    targets = _count_targets(corpus, starts, lengths)
    useful = targets > 0
    starts, lengths = starts[useful], lengths[useful]
    kept = np.bincount(owners[useful], minlength=len(records)) > 0
    counts = Counts(
        records=len(records),
        examples=len(starts),
        tokens=int(lengths.sum()),
        target_tokens=int(targets.sum()),
        cut=int((too_long & kept).sum()) * (overlong == "cut"),
        dropped=int((~kept).sum()),
        split=int((too_long & kept).sum()) * (overlong == "split"),
        dropped_overlong=int((too_long & ~kept).sum()),
        lost_tokens=int(whole.sum() - lengths.sum()),
    )
    return starts, lengths, counts


def _count_targets(corpus: Corpus, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    if corpus.weights is None:
        return np.maximum(lengths - 1, 0)
    ends = starts + lengths
    marks = np.stack([np.minimum(starts + 1, ends), ends], axis=1).ravel()  # ascending
    before, total = np.zeros(len(marks), np.int64), 0  # the targets before each mark
    for offset in range(0, len(corpus.weights), _SCAN_TOKENS):
        running = total + np.cumsum(corpus.weights[offset : offset + _SCAN_TOKENS] > 0)
        low, high = np.searchsorted(marks, [offset, offset + len(running)], side="right")
        before[low:high] = running[marks[low:high] - offset - 1]
        total = running[-1]
    return before[1::2] - before[::2]
