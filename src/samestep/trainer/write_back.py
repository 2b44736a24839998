"""Frees a loaded model's weights while a run has its own, and then gives it the run's."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from samestep.checkpoint.store import Checkpoint
from samestep.console import quiet_libraries
from samestep.data.randomness import preserved_rng
from samestep.engine.hardware import DTYPES
from samestep.errors import some
from samestep.export.plan import name_in_multimodal, sub_config_key
from samestep.modalities.model_spec import model_of, saved_architecture
from samestep.models import classifier, custom_model, lora
from samestep.models.architecture import Architecture
from samestep.models.conversion import Converter
from samestep.models.loaded import LoadedModel, is_packed
from samestep.models.pretrained import StoredWeights
from samestep.models.structure import plain_name, set_tensor, units

log = logging.getLogger(__name__)


def free_weights(model: LoadedModel, base: str) -> Callable[[Checkpoint | None], None]:
    """Put the base weights on the meta device, so that reading them fails. `base` has their files.

    Returns a function that gives each its own `Parameter`, dtype and device again. It fills them from the files,
    except for those that a checkpoint has, which are left to `write_back`.
    """
    stored = StoredWeights(model.skeleton, base)
    # Embeddings that a run has grown do not fit the files, and stay. Stacked experts are put together as they are read.
    readable = stored.sliceable | {name for unit in stored.units for name in unit if model.base[name].ndim == 3}
    weights = {name: w for name in readable if isinstance(w := model.base[name], nn.Parameter) and not is_packed(w)}
    on_meta = {id(weight): nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in weights.values()}
    paths = {path: w for path, w in model.inner.named_parameters(remove_duplicate=False) if id(w) in on_meta}
    for path, weight in paths.items():
        set_tensor(model.inner, path, on_meta[id(weight)])
        weight.grad, weight.data = None, weight.new_empty(0)

    def restore(checkpoint: Checkpoint | None) -> None:
        for path, weight in paths.items():
            if not weight.numel():
                weight.data = weight.new_empty(on_meta[id(weight)].shape)
            set_tensor(model.inner, path, weight)
        trained = _places(model, checkpoint) if checkpoint else {}
        shapes = {name: checkpoint.tensors.entries[key].size for name, key in trained.items()} if checkpoint else {}
        wanted = {name for name, w in weights.items() if name in model.adapter or shapes.get(name) != w.shape}
        for unit in stored.units:
            if names := [name for name in unit if name in wanted]:
                _fill(weights, stored.read(names))

    return restore


def write_back(module: nn.Module, checkpoint: Checkpoint) -> nn.Module | None:
    """Give `module` the checkpoint's weights, with more embeddings and with adapters if the run added them.

    Returns the trained model, which is `module` or peft's wrapper of it. Returns None if the run trained a model
    of another class, of which `module` got only the common part.
    """
    model, trained, settings = LoadedModel(module), _architecture(checkpoint), model_of(checkpoint).lora
    places, inner = _places(model, checkpoint), model.inner
    if not settings and DTYPES[checkpoint.metadata["precision"]] == torch.float32 and inner.dtype != torch.float32:
        log.info(f"The model that was given is now in fp32, like the export, since {inner.dtype} would round updates")
        inner.float().config.dtype = torch.float32
    if (size := trained.text.vocab_size) > inner.config.get_text_config().vocab_size:
        custom_model.grow_embeddings(inner, size)
    if trained.classifier and classifier.is_classifier(inner):
        _take_labels(model, trained.config)
    if trained.generation is not None and inner.can_generate():
        inner.generation_config = GenerationConfig.from_dict(trained.generation.to_diff_dict())
    # peft copies a score head as it wraps the model, so that is filled first.
    _read_into(LoadedModel(module), checkpoint, {n: key for n, key in places.items() if not lora.is_adapter(n)})
    is_wrapped = inner is not getattr(module, "_orig_mod", module) or getattr(inner, "_hf_peft_config_loaded", False)
    if settings and not is_wrapped:
        with preserved_rng(), quiet_libraries():
            was_training = inner.training
            module = lora.wrapped(inner, settings, lora.adapted_layers(places)).train(was_training)
    if settings:
        adapted = LoadedModel(module)
        _read_into(adapted, checkpoint, {name: key for name, key in places.items() if name in adapted.adapter})
    keys = {key for key in checkpoint.tensors.entries if key.startswith("model/")}
    if left_out := [key.removeprefix("model/") for key in sorted(keys - set(places.values()))]:
        log.info(f"The {type(inner).__name__} that was given has no place for {some(left_out)}; use trainer.model")
    return None if left_out else module


def _read_into(model: LoadedModel, checkpoint: Checkpoint, keys: Mapping[str, str]) -> None:
    for names in units(model.skeleton, keys).values():
        stored = checkpoint.tensors.read([keys[name] for name in names])
        _fill(model.tensors, {name: stored[keys[name]] for name in names})


def _take_labels(model: LoadedModel, config: Any) -> None:
    """The run's data has decided the labels, and so perhaps another number of outputs."""
    inner, path = model.inner, classifier.output_layer(model.skeleton)
    for layer in (part for part in inner.get_submodule(path).modules() if isinstance(part, nn.Linear)):
        if layer.out_features != config.num_labels:
            layer.out_features = inner.num_labels = config.num_labels
            for weight in layer.parameters():
                weight.data = weight.new_zeros(config.num_labels, *weight.shape[1:])
    for key in ("id2label", "label2id", "problem_type"):
        setattr(inner.config, key, getattr(config, key))
    inner.config.get_text_config().pad_token_id = config.get_text_config().pad_token_id


def _places(model: LoadedModel, checkpoint: Checkpoint) -> dict[str, str]:
    """Maps names in `model` to the checkpoint's keys. The run's class may add a prefix, or be a part of the model's."""
    keys = [key for key in checkpoint.tensors.entries if key.startswith("model/")]
    parts = {key: _weight_and_suffix(key) for key in keys}
    renamed = {weight: weight for weight, _ in parts.values()}
    if unknown := [weight for weight in renamed if weight not in model.base]:
        built = _architecture(checkpoint).meta_model()
        if sub_config_key(model.inner.config, built.config):
            renamed |= {name: name_in_multimodal(name, built, model.skeleton) for name in unknown}
        else:
            renamed |= {name: new for name, (new, _) in Converter(model.skeleton).names_in_model(unknown).items()}
    return {
        renamed[weight].removesuffix(".weight") + suffix if suffix else renamed[weight]: key
        for key, (weight, suffix) in parts.items()
        if renamed[weight] in model.base
    }


def _weight_and_suffix(key: str) -> tuple[str, str]:
    """The base weight that a checkpoint's tensor belongs to, and its suffix if it is a part of an adapter."""
    layer, separator, rest = (name := plain_name(key.removeprefix("model/"))).partition(".lora_")
    return (f"{layer}.weight", separator + rest) if lora.is_adapter(name) else (name, "")


def _architecture(checkpoint: Checkpoint) -> Architecture:
    return saved_architecture(checkpoint, str(checkpoint.model_files.absolute()))


@torch.no_grad()
def _fill(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name in values.keys() & tensors.keys():
        tensors[name].copy_(values[name])
