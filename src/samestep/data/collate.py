"""Turning documents into the tensors of one micro-batch."""

from collections.abc import Sequence

import numpy as np
import torch

from samestep.types import Batch, BatchFormat


def collate(
    documents: Sequence[tuple[np.ndarray, np.ndarray]],
    form: BatchFormat,
    sources: Sequence[int] = (),
    *,
    multiple: int = 1,
    longest: int = 2,
) -> Batch:
    """Each document is (token ids, target weights). Its first weight is 0, because nothing predicts that token.

    A packed micro-batch is padded to a `multiple` of tokens with dummy documents of at most `longest` tokens.
    """
    dummies = [] if documents else [2]  # a rank with no document runs a dummy, to take part in the collectives
    if form == "packed":
        full, rest = divmod(-(sum(dummies) + sum(len(ids) for ids, _ in documents)) % multiple, longest)
        dummies += [longest] * full + [rest] * (rest > 0)
    sources = [*(sources or [0] * len(documents)), *[0] * len(dummies)]
    documents = [*documents, *((np.zeros(length, np.int64), np.zeros(length, np.float32)) for length in dummies)]
    lengths = np.array([len(ids) for ids, _ in documents])
    boundaries = np.append(0, np.cumsum(lengths))
    ids = np.concatenate([ids for ids, _ in documents], dtype=np.int64, casting="unsafe")
    weights = np.concatenate([weights for _, weights in documents], dtype=np.float32)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(ids)) - boundaries[owners]

    places = targets = np.flatnonzero(weights)
    if form == "packed":
        input_ids, position_ids, mask = ids[None], positions[None], np.ones((1, len(ids)), bool)
    else:
        width = int(lengths.max())
        position_ids = np.tile(np.arange(width), (len(lengths), 1))
        mask, input_ids = position_ids < lengths[:, None], np.zeros_like(position_ids)
        input_ids[mask], places = ids, (owners * width + positions)[targets]

    return Batch(
        input_ids=torch.from_numpy(input_ids),
        position_ids=torch.from_numpy(position_ids),
        attention_mask=torch.from_numpy(mask),
        boundaries=torch.from_numpy(boundaries.astype(np.int32)),
        lengths=tuple(lengths.tolist()),
        sources=torch.tensor(sources),
        target_positions=torch.from_numpy(places - 1),
        target_ids=torch.from_numpy(ids[targets]),
        target_weights=torch.from_numpy(weights[targets]),
        target_documents=torch.from_numpy(owners[targets]),
        fillers=len(dummies),
    )
