"""Chooses which weights of a meta-device model are trained."""

import logging
from collections.abc import Collection
from typing import Any

from samestep.config.schema import Model
from samestep.config.schema.model import Lora
from samestep.errors import InputError, some
from samestep.models import lora
from samestep.models.classifier import head_parameters
from samestep.models.patterns import matching
from samestep.models.stored_adapter import StoredAdapter
from samestep.models.structure import aliases, plain_name

log = logging.LoggerAdapter(logging.getLogger(__name__), {"once": True})  # a run builds its model several times


def choose_trainable(model: Any, spec: Model, new_tokens: bool) -> None:
    """Freezes weights and adds adapters. `new_tokens` says that the data has tokens the base model never learned."""
    kept = matching(model, spec.keep_trainable, "model.keep_trainable")
    frozen = matching(model, spec.freeze, "model.freeze") - kept
    parameters, embeddings = dict(model.named_parameters()), set()
    if new_tokens:
        in_and_out = [model.get_input_embeddings(), model.get_output_embeddings()]
        embedding_ids = {id(parameter) for layer in in_and_out if layer is not None for parameter in layer.parameters()}
        embeddings = {name for name, parameter in parameters.items() if id(parameter) in embedding_ids}
    if embeddings & frozen:
        log.warning(f"model.freeze holds {some(sorted(embeddings & frozen))}, so the new tokens are not learned")
    if tied := [f"{first} and {other}" for other, first in aliases(model).items() if first in frozen]:
        log.info(f"Tied, and so frozen together: {some(tied)}")

    if spec.lora is None:
        for name in frozen:
            parameters[name].requires_grad_(False)
        if not any(parameter.requires_grad for parameter in parameters.values()):
            raise InputError("model.freeze leaves no parameter to train")
        return

    if (head := set(head_parameters(model))) & frozen:
        raise InputError(
            f"model.freeze names {some(sorted(head & frozen))}, and under LoRA the score head has to train"
        )
    kept |= head
    fully_trained = kept | (embeddings - frozen)
    layers = [layer for layer in lora.targets(model, spec.lora) if f"{layer}.weight" not in frozen | fully_trained]
    if adapter := spec.source.adapter and StoredAdapter(spec.source.adapter):
        stored = adapter.keys_in(model)
        layers = _layers_of(adapter, stored, model, spec.lora, layers, frozen, fully_trained)
        kept |= stored.keys() & parameters.keys()
        fully_trained |= kept
    if not layers:
        raise InputError("model.lora has no layer to adapt: model.freeze or model.keep_trainable names each target")
    lora.inject(model, spec.lora, layers)
    if adapter:
        adapter.check_fits(stored, model)
    for name, parameter in model.named_parameters():
        if plain_name(name) in fully_trained:
            parameter.requires_grad_(True)
    notes = [f"{'DoRA' if spec.lora.dora else 'LoRA'}: rank {spec.lora.rank} on {len(layers)} layers"]
    if fully_trained - kept:
        notes.append("the embeddings and the output layer train in full, to learn the new tokens")
    elif head:
        notes.append("the score head trains in full")
    if any(weight.ndim == 3 and "experts" in name and name not in fully_trained for name, weight in parameters.items()):
        notes.append("the routed experts get no adapters")
    if "all-linear" in spec.lora.targets and model.config.model_type in lora.WITHOUT_OUT_PROJ:
        notes.append("the Mamba layers' out_proj gets no adapter, as peft could not load one")
    log.info("; ".join(notes))
    if skipped := [layer for layer in layers if layer.endswith(".dt_proj")]:
        log.warning(
            f"Mamba layers read the weight of dt_proj directly, so the adapters on {some(skipped)} do not train; "
            "leave dt_proj out of model.lora.targets"
        )


def _layers_of(
    adapter: StoredAdapter,
    stored: Collection[str],
    model: Any,
    spec: Lora,
    requested: list[str],
    frozen: set[str],
    fully_trained: set[str],
) -> list[str]:
    """All that the adapter has goes on training. Settings that ask for something else are refused."""
    layers = lora.adapted_layers(stored)
    conflicts = {layer for layer in layers if f"{layer}.weight" in frozen | fully_trained} | (frozen & set(stored))
    if conflicts:
        raise InputError(
            f"model.freeze or model.keep_trainable names {some(sorted(conflicts))}, which {adapter.name} adapts"
        )
    if unsupported := set(layers) - set(lora.targets(model, Lora())):
        raise InputError(f"{adapter.name} adapts {some(sorted(unsupported))}, which samestep cannot; merge it first")
    if spec.targets != adapter.settings.targets and set(layers) != set(requested):
        raise InputError(f"model.lora.targets selects other layers than {adapter.name} has; leave it out")
    return layers
