"""A user's batches, nested as they like."""

import copy
import logging
from collections.abc import Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from samestep.distributed import NARROWED_ON_MPS
from samestep.types import Batch

log = logging.getLogger(__name__)

IGNORED_LABEL = -100


def collate_items(items: list[Any]) -> Any:
    """torch's own, but that records of token ids are padded on the right."""
    if not (isinstance(items[0], Mapping) and "input_ids" in items[0]):
        return default_collate(items)
    lengths, batch = [len(item["input_ids"]) for item in items], {}
    for key in items[0]:
        values = [item[key] for item in items]
        if _is_sequence(values[0]) and list(map(len, values)) == lengths:
            rows = [torch.as_tensor(value, dtype=torch.float32 if key == "weights" else None) for value in values]
            batch[key] = pad_sequence(rows, batch_first=True, padding_value=IGNORED_LABEL if key == "labels" else 0)
        else:
            batch[key] = default_collate(values)
    if len(set(lengths)) > 1:
        batch.setdefault("attention_mask", (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long())
    return batch


def from_documents(batch: Batch) -> dict[str, Tensor]:
    """A padded pass of the config's data, as a user's loss gets it."""
    ids = batch.input_ids
    weights = torch.zeros(ids.numel()).index_copy_(0, batch.target_positions + 1, batch.target_weights).view_as(ids)
    labels = ids.masked_fill(weights == 0, IGNORED_LABEL)
    return {"input_ids": ids, "attention_mask": batch.attention_mask.long(), "labels": labels, "weights": weights}


def tokens_in(batch: Any) -> int:
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), Tensor):
        return 0
    mask = batch.get("attention_mask")
    return int(mask.count_nonzero()) if isinstance(mask, Tensor) and mask.shape == ids.shape else ids.numel()


def moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return batch.to(device, _type_on(device, batch.dtype))
    if isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        batch.update({key: moved(value, device) for key, value in batch.items()})
    elif isinstance(batch, Mapping):
        batch = {key: moved(value, device) for key, value in batch.items()}
    elif isinstance(batch, list | tuple):
        values = [moved(value, device) for value in batch]
        batch = batch._make(values) if hasattr(batch, "_make") else type(batch)(values)
    elif hasattr(batch, "to"):
        batch = batch.to(device)
    elif is_dataclass(batch) and not isinstance(batch, type):
        batch = copy.copy(batch)
        for field in fields(batch):
            object.__setattr__(batch, field.name, moved(getattr(batch, field.name), device))
    return batch


@cache  # so that it warns once
def _type_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    if device.type != "mps" or dtype not in NARROWED_ON_MPS:
        return dtype
    log.warning(f"MPS has no {dtype}, so such tensors in a batch become {NARROWED_ON_MPS[dtype]}")
    return NARROWED_ON_MPS[dtype]


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
