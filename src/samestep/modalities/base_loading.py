"""Loads the initial weights into a parallelized model, with the work divided among the ranks.

A rank reads only its own shard of each stored tensor. Tensors that are needed in full are produced by one rank and
broadcast: random blocks, tensors that transformers converts (such as experts), and all that a checksum covers.
A weight that is held in 4 bits is quantized by the rank that produces it, one block of the model at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.config.schema import Model
from samestep.distributed import World, local_part, slices_of
from samestep.kernels.four_bit import Packing, as_quantized, pack
from samestep.models.architecture import Architecture
from samestep.models.base_weights import checksum_of
from samestep.models.lora import initial_magnitude
from samestep.models.pretrained import StoredWeights, with_new_tokens
from samestep.models.quantize import PACKED
from samestep.models.random_weights import draw_unit
from samestep.models.structure import units
from samestep.parallel.filling import LoadTask, fill_together


def load_base(
    targets: Mapping[str, Tensor],
    architecture: Architecture,
    spec: Model,
    seed: int,
    world: World,
    *,
    checksum: bool,
    packings: Mapping[str, Packing] | None = None,
    dora_weights: Mapping[str, int] | None = None,
) -> int:
    """A collective call. Returns the checksum of the stored weights if `checksum` is set, and otherwise 0."""
    wanted = {name for names in world.all_gather(list(targets)) for name in names} if packings else set()

    def prepared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        magnitudes = _magnitudes(dora_weights or {}, packings or {}, tensors)
        return _quantized(packings or {}, wanted, tensors) | magnitudes

    if spec.init == "random":
        meta_model = architecture.meta_model(seed)
        _draw(targets, meta_model, list(dict(meta_model.named_parameters())), seed, world, prepared)
        return 0
    meta_model = architecture.as_stored().meta_model(seed)
    stored = StoredWeights(meta_model, spec.source.base)
    _draw(targets, meta_model, stored.new, seed, world, prepared)
    return _load_stored(targets, stored, world, checksum, prepared, set(packings or ()))


def _draw(
    targets: Mapping[str, Tensor], meta_model: Any, names: Sequence[str], seed: int, world: World,
    prepared: Callable[[dict[str, Tensor]], dict[str, Tensor]],
) -> None:  # fmt: skip
    def draw(unit: str, members: Sequence[str]) -> dict[str, Tensor]:
        return prepared(draw_unit(meta_model, unit, members, seed))

    tasks = [
        LoadTask(sum(meta_model.get_parameter(name).numel() for name in members), partial(draw, unit, members))
        for unit, members in units(meta_model, names).items()
    ]
    fill_together(targets, tasks, world)


def _magnitudes(
    dora_weights: Mapping[str, int], packings: Mapping[str, Packing], tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """They are computed from full weights on the CPU, so that they do not depend on the layout."""
    magnitudes: dict[str, Tensor] = {}
    for name in [name for name in tensors if name in dora_weights]:
        weight = as_quantized(tensors[name], packings[name]) if name in packings else tensors[name]
        magnitudes |= initial_magnitude(name, weight, dora_weights[name])
    return magnitudes


def _quantized(packings: Mapping[str, Packing], wanted: set[str], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A model whose layers are not packed gets the same values, dequantized."""
    for name in [name for name in tensors if name in packings]:
        if name + PACKED in wanted:
            tensors[name + PACKED] = pack(tensors.pop(name), packings[name])
        elif name in wanted:
            tensors[name] = as_quantized(tensors[name], packings[name])
    return tensors


@torch.no_grad()
def _load_stored(
    targets: Mapping[str, Tensor], stored: StoredWeights, world: World, checksum: bool,
    prepared: Callable[[dict[str, Tensor]], dict[str, Tensor]], quantized: set[str],
) -> int:  # fmt: skip
    # Find the tensors that have rows for added tokens. In a pipeline only some ranks hold them, hence the all-gather.
    expected = stored.expected
    resized = {name: t.shape for name, t in targets.items() if name in expected and t.shape != expected[name].shape}
    grown = {name: shape for shapes in world.all_gather(resized) for name, shape in shapes.items()}
    sliced = set() if checksum else stored.sliceable - grown.keys() - quantized
    checksums: list[int] = []

    def read_full(names: Sequence[str]) -> dict[str, Tensor]:
        tensors = stored.read(names)
        checksums.extend(map(checksum_of, tensors.values()) if checksum else ())
        tensors = prepared(tensors)
        return {name: with_new_tokens(full, grown[name]) if name in grown else full for name, full in tensors.items()}

    tasks = [
        LoadTask(sum(stored.expected[name].numel() for name in names), partial(read_full, names))
        for unit in stored.units
        if (names := [name for name in unit if name not in sliced])
    ]
    stored.check_complete(sliced | {name.removesuffix(PACKED) for name in fill_together(targets, tasks, world)})
    for unit in stored.units:
        local = [name for name in unit if name in sliced and name in targets and local_part(targets[name]).numel()]
        for name, shard in stored.read_slices({name: slices_of(targets[name]) for name in local}):
            local_part(targets[name]).copy_(shard)
    return sum(world.all_gather(sum(checksums)))
