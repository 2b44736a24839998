"""Writes an export's weights one unit (a block) at a time, so that the full model is never in memory."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from samestep.export.plan import ExportPlan
from samestep.models.conversion import FileNames
from samestep.models.structure import stored_tensors, units

SHARD_BYTES = 2 << 30

Reader = Callable[[list[str]], dict[str, Tensor]]


def write_weights(
    meta_model: Any, read: Reader, plan: ExportPlan, dtype: torch.dtype | None, folder: Path, sharded: bool = True
) -> None:
    """Writes the weights that `read` returns by name, and those that `plan` copies from the base model."""
    keys_by_shard, total_bytes = [], 0
    shards = _shards(_units(meta_model, read, plan, dtype), SHARD_BYTES if sharded else math.inf)
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"{number}.safetensors", metadata={"format": "pt"})
        keys_by_shard.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()

    count, weight_map = len(keys_by_shard), {}
    for number, keys in enumerate(keys_by_shard):
        name = "model.safetensors" if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        (folder / f"{number}.safetensors").rename(folder / name)
        weight_map.update(dict.fromkeys(keys, name))
    if count > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    for name in set(weight_map.values()):  # safetensors makes its files private, whatever the umask
        shutil.copymode(folder / "config.json", folder / name)


def _units(meta_model: Any, read: Reader, plan: ExportPlan, dtype: torch.dtype | None) -> Iterator[dict[str, Tensor]]:
    # Buffers keep their precision, and so do the weights that the model's class wants in fp32, such as routers.
    keep_fp32 = meta_model._keep_in_fp32_modules_strict or ()
    cast = {name for name, _ in meta_model.named_parameters() if not any(part in name for part in keep_fp32)}
    file_names = FileNames(meta_model, plan.base_keys)
    copied = set(plan.copied_keys)
    for names in units(meta_model, stored_tensors(meta_model)).values():
        unit = file_names.convert({n: t.to(dtype) if dtype and n in cast else t for n, t in read(names).items()})
        assert copied.isdisjoint(unit), "a tensor of the base would take the place of a trained one"
        yield unit
    if plan.base is not None:
        yield from ({key: tensor} for key, tensor in plan.base.read(copied))


def _shards(parts: Iterator[dict[str, Tensor]], limit: float) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for part in parts:
        if size >= limit:
            yield shard
            shard, size = {}, 0
        for key, tensor in part.items():
            shard[key] = (tensor.clone() if tensor._is_view() else tensor).contiguous()
            size += tensor.nbytes
    yield shard
