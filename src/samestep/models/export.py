"""Writing a Hugging Face folder, one unit at a time so that the whole model is never in memory."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from samestep.models.conversion import as_published
from samestep.models.structure import stored_tensors, units

SHARD_BYTES = 2 << 30

Reader = Callable[[list[str]], dict[str, Tensor]]


def write_model(skeleton: Any, read: Reader, dtype: torch.dtype, folder: Path) -> None:
    """The weights that `read` gives by name, and the config.json that describes them."""
    keys_by_shard, total_bytes = [], 0
    for number, shard in enumerate(_shards(skeleton, read, dtype)):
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

    config = skeleton.config
    config.architectures = [type(skeleton).__name__]
    for part in (config, *filter(None, (getattr(config, key) for key in config.sub_configs))):
        part.dtype = dtype
    config.save_pretrained(folder)
    for name in set(weight_map.values()):  # safetensors makes its files private, whatever the umask
        shutil.copymode(folder / "config.json", folder / name)


def _shards(skeleton: Any, read: Reader, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    # Buffers keep their precision, and so do the weights that the model's class wants in fp32, such as routers.
    exact = skeleton._keep_in_fp32_modules_strict or ()
    cast = {name for name, _ in skeleton.named_parameters() if not any(part in name for part in exact)}
    shard: dict[str, Tensor] = {}
    for names in units(skeleton, stored_tensors(skeleton)).values():
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            yield shard
            shard = {}
        unit = {name: t.to(dtype) if name in cast else t for name, t in read(names).items()}
        for key, tensor in as_published(skeleton, unit).items():
            shard[key] = (
                tensor.clone(memory_format=torch.contiguous_format) if tensor._is_view() else tensor.contiguous()
            )
    yield shard
