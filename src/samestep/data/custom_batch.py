"""The micro-batches of a run with a user's module or loss. They may be nested in any way."""

import copy
import logging
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from samestep.devices import is_gpu
from samestep.distributed import NARROWED_ON_MPS
from samestep.types import Batch

log = logging.getLogger(__name__)

IGNORED_LABEL = -100


@dataclass(frozen=True)
class CustomBatch:
    value: Any  # what the user's collate function returned
    rows: int
    tokens: int  # 0 unless `value` has input_ids
    #: The labels that are not ignored, with and without each row's first. None unless `value` has integer labels.
    label_counts: tuple[int, int] | None = None
    #: Set by the objective before a step: each named loss's count in this micro-batch, and its weight.
    counts: Mapping[str, Any] | None = None
    loss_weights: Mapping[str, Tensor] = field(default_factory=dict)
    is_dummy: bool = False  # it runs only so that its rank takes part in FSDP's collectives

    @classmethod
    def of(cls, value: Any, rows: int) -> "CustomBatch":
        """Counts on the host, so that the step does not have to wait for the device to learn them."""
        ids, mask, labels = map((value if isinstance(value, Mapping) else {}).get, _TEXT_KEYS)
        tokens, label_counts = 0, None
        if isinstance(ids, Tensor):
            tokens = int(mask.count_nonzero()) if isinstance(mask, Tensor) and mask.shape == ids.shape else ids.numel()
        if isinstance(labels, Tensor) and not labels.is_floating_point():
            counted = torch.atleast_1d(labels != IGNORED_LABEL)
            label_counts = int(counted.sum()), int(counted[..., 1:].sum())
        return cls(value, rows, tokens, label_counts)

    @classmethod
    def of_documents(cls, batch: Batch) -> "CustomBatch":
        """A padded micro-batch of the config's data, in the form that a user's loss gets."""
        ids = batch.input_ids
        weights = torch.zeros(ids.numel()).index_copy_(0, batch.target_positions + 1, batch.target_weights).view_as(ids)
        labels = ids.masked_fill(weights == 0, IGNORED_LABEL)
        value = {"input_ids": ids, "attention_mask": batch.attention_mask.long(), "labels": labels, "weights": weights}
        return cls.of(value, batch.documents)

    def map(self, change: Callable[[Tensor], Tensor]) -> "CustomBatch":
        return replace(self, value=_map(self.value, change, None))

    def to(self, device: torch.device) -> "CustomBatch":
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, _dtype_on(device, tensor.dtype), non_blocking=is_gpu(device))

        return replace(self, value=_map(self.value, move, device))


_TEXT_KEYS = ("input_ids", "attention_mask", "labels")


def collate_items(items: list[Any]) -> Any:
    """torch's default collate function, except that records of token ids are padded on the right."""
    if not (isinstance(items[0], Mapping) and "input_ids" in items[0]):
        return default_collate(items)
    lengths, batch = [len(item["input_ids"]) for item in items], {}
    for key in items[0]:
        values = [item[key] for item in items]
        sizes = list(map(len, values)) if _is_sequence(values[0]) else []
        # An encoder-decoder's labels have lengths of their own.
        if sizes == lengths or (len(set(sizes)) > 1 and key.startswith(("labels", "decoder_"))):
            rows = [torch.as_tensor(value, dtype=torch.float32 if key == "weights" else None) for value in values]
            batch[key] = pad_sequence(rows, batch_first=True, padding_value=IGNORED_LABEL if key == "labels" else 0)
        else:
            batch[key] = default_collate(values)
    if len(set(lengths)) > 1:
        batch.setdefault("attention_mask", (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long())
    return batch


def _map(value: Any, change: Callable[[Tensor], Tensor], device: torch.device | None) -> Any:
    """Apply `change` to every tensor. Another object with a `to` method is moved to `device`, if one is given."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        value.update({key: _map(inner, change, device) for key, inner in value.items()})
    elif isinstance(value, Mapping):
        value = {key: _map(inner, change, device) for key, inner in value.items()}
    elif isinstance(value, list | tuple):
        values = [_map(inner, change, device) for inner in value]
        value = value._make(values) if hasattr(value, "_make") else type(value)(values)
    elif hasattr(value, "to"):
        value = value if device is None else value.to(device)
    elif is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for entry in fields(value):
            object.__setattr__(value, entry.name, _map(getattr(value, entry.name), change, device))
    return value


@cache  # so that it warns once
def _dtype_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    if device.type != "mps" or dtype not in NARROWED_ON_MPS:
        return dtype
    log.warning(f"MPS has no {dtype}, so such tensors in a batch become {NARROWED_ON_MPS[dtype]}")
    return NARROWED_ON_MPS[dtype]


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
