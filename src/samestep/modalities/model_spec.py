"""Which weights a run has, where they start, and which of them a checkpoint holds.

`held` maps global names to this rank's tensors. Under a pipeline a rank holds only some of the names.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.store import Checkpoint
from samestep.config.schema import Model
from samestep.distributed import World, fill
from samestep.errors import InputError
from samestep.modalities.base_loading import load_base
from samestep.modalities.datasets import Datasets
from samestep.models import lora
from samestep.models.structure import adopt_tables, plain_name
from samestep.models.trainable import choose_trainable

#: A checkpoint with this tensor leaves out the frozen weights, and this is the checksum of the base model's.
BASE_CHECKSUM = "base/checksum"


def meta_model(inputs: Datasets, dtype: torch.dtype, *, training: bool) -> Any:
    """The model on the meta device, with `requires_grad` on what trains."""
    config = inputs.config
    model = inputs.architecture.meta_model(config.seed)
    if dtype != torch.float32:
        adopt_tables(model, inputs.architecture.meta_model(config.seed, dtype))
    if training or config.model.lora:
        choose_trainable(model, config.model, inputs.has_new_tokens)
    if not training:
        model.requires_grad_(False)
    return model


def saved(held: Mapping[str, Tensor], inputs: Datasets) -> dict[str, Tensor]:
    """Under their names in a checkpoint."""
    if not _leaves_out_base(inputs.config.model):
        return {f"model/{name}": tensor for name, tensor in held.items()}
    return {BASE_CHECKSUM: inputs.base_checksum} | {
        f"model/{name}": tensor
        for name, tensor in held.items()
        if tensor.requires_grad or name in inputs.tuned or not isinstance(tensor, nn.Parameter)
    }


def load(held: Mapping[str, Tensor], inputs: Datasets, checkpoint: Checkpoint | None, world: World) -> None:
    """The weights of `checkpoint`, or else the initial ones. Every rank calls it."""
    spec, seed = inputs.config.model, inputs.config.seed
    if checkpoint is not None:
        _check_same_adapters(checkpoint, spec)
    if checkpoint is None or _leaves_out_base(spec):
        by_plain_name = {plain_name(name): tensor for name, tensor in held.items()}
        checksum = load_base(by_plain_name, inputs.architecture, spec, seed, world, checksum=_leaves_out_base(spec))
        inputs.base_checksum.fill_(checksum)
    if checkpoint is None:
        for name in filter(lora.is_adapter, held):
            fill(held[name], lora.initial_value(name, held[name].shape, seed))
        return
    wanted = {f"model/{name}": tensor for name, tensor in held.items()}
    if _leaves_out_base(spec):
        check_base(checkpoint, inputs.base_checksum, spec)
        wanted = {key: t for key, t in wanted.items() if key in checkpoint.tensors.entries or lora.is_adapter(key)}
        inputs.tuned.update(key.removeprefix("model/") for key in wanted)
    checkpoint.tensors.load_into(wanted)


def model_of(checkpoint: Checkpoint) -> Model:
    return Model.model_validate(checkpoint.metadata["config"]["model"])


def check_base(checkpoint: Checkpoint, checksum: Tensor, spec: Model) -> None:
    if not torch.equal(checkpoint.tensors.read([BASE_CHECKSUM])[BASE_CHECKSUM], checksum):
        raise InputError(
            f"the weights of {spec.name} are not those that the adapter in {checkpoint.path} was trained on; "
            "put the original ones back, or start a new run with another output"
        )


def _leaves_out_base(spec: Model) -> bool:
    """Random weights are stored, since another version of PyTorch may draw others."""
    return spec.lora is not None and spec.init == "pretrained"


def _check_same_adapters(checkpoint: Checkpoint, spec: Model) -> None:
    """With others, part of what was learnt would be dropped or rescaled."""

    def shape(model: Model) -> dict[str, Any]:
        adapters = model.lora and model.lora.model_dump(exclude={"dropout"})
        return {"lora": adapters} | (model.model_dump(include={"init", "freeze", "keep_trainable"}) if adapters else {})

    before, now = shape(model_of(checkpoint)), shape(spec)
    if key := next((key for key in before if before[key] != now[key]), None):
        raise InputError(
            f"{checkpoint.path} was trained with model.{key} = {before[key]}, and cannot be used with {now[key]}; "
            "set it back, or start a new run from an export (samestep export --merge)"
        )
