"""Putting the initial weights into a placed model, with the work divided among the ranks.

A rank reads its own slice of each stored tensor. What has to be made whole is made by one rank and sent to the
others: random blocks, tensors that transformers converts (such as experts), and all that a checksum covers.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from samestep.config.schema import Model
from samestep.distributed import World, local_part
from samestep.models.architecture import Architecture
from samestep.models.base_weights import checksum_of
from samestep.models.pretrained import StoredWeights, with_new_tokens
from samestep.models.random_weights import draw_unit
from samestep.models.structure import units
from samestep.parallel.filling import Task, fill_together, slices_of


def load_base(
    targets: Mapping[str, Tensor], architecture: Architecture, spec: Model, seed: int, world: World, *, checksum: bool
) -> int:
    """Every rank calls it. Returns the checksum of the stored weights if that is asked for, and otherwise 0."""
    if spec.init != "random":
        stored = StoredWeights(architecture.as_stored().meta_model(seed), str(spec.name))
        return _load_stored(targets, stored, world, checksum)
    meta_model = architecture.meta_model(seed)
    empty = dict(meta_model.named_parameters())
    tasks = [
        Task(sum(empty[name].numel() for name in names), partial(draw_unit, meta_model, unit, names, seed))
        for unit, names in units(meta_model, empty).items()
    ]
    fill_together(targets, tasks, world)
    return 0


@torch.no_grad()
def _load_stored(targets: Mapping[str, Tensor], stored: StoredWeights, world: World, checksum: bool) -> int:
    # Tensors that have rows for added tokens. Under a pipeline, only some ranks hold them.
    own = {
        name: len(t)
        for name, t in targets.items()
        if name in stored.expected and t.shape != stored.expected[name].shape
    }
    grown = {name: rows for each in world.all_gather(own) for name, rows in each.items()}
    sliced = set() if checksum else stored.sliceable - grown.keys()
    checksums: list[int] = []

    def read_whole(names: Sequence[str]) -> dict[str, Tensor]:
        tensors = stored.read(names)
        checksums.extend(map(checksum_of, tensors.values()) if checksum else ())
        return {
            name: with_new_tokens(whole, grown[name]) if name in grown else whole for name, whole in tensors.items()
        }

    tasks = [
        Task(sum(stored.expected[name].numel() for name in names), partial(read_whole, names))
        for unit in stored.units
        if (names := [name for name in unit if name not in sliced])
    ]
    stored.check_complete(sliced | fill_together(targets, tasks, world))
    for unit in stored.units:
        held = [name for name in unit if name in sliced and name in targets and local_part(targets[name]).numel()]
        for name, part in stored.read_slices({name: slices_of(targets[name]) for name in held}):
            local_part(targets[name]).copy_(part)
    return sum(world.all_gather(sum(checksums)))
