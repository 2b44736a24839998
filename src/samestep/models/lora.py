"""LoRA: peft's layers inside the transformers model, and adapters as peft reads them.

The model is not wrapped in a PeftModel, so every module keeps its path. The embeddings and the output layer get no
adapter and stay plain modules, which weight tying and the chunked loss rely on.
"""

import fnmatch
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from samestep.config.schema.model import Lora
from samestep.console import quiet_libraries
from samestep.errors import InputError, did_you_mean, reraise_as, some
from samestep.models.classifier import head_modules, head_parameters, is_classifier
from samestep.models.hub import split_revision
from samestep.models.structure import aliases
from samestep.schedule import derive_seed

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
#: peft refuses to add or load an adapter on their Mamba layers' `out_proj`, as a fused kernel would skip it.
WITHOUT_OUT_PROJ = ("nemotron_h", "falcon_h1")
_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"
#: The suffix of DoRA's trained length of each of a layer's weight rows.
MAGNITUDE = ".lora_magnitude_vector.default.weight"
#: Maps each suffix in an adapter's file to the one in a model.
SUFFIXES = {".lora_A.weight": _A, ".lora_B.weight": _B, ".lora_magnitude_vector": MAGNITUDE}
FILE_PREFIX = "base_model.model."


def is_adapter(name: str) -> bool:
    return name.endswith((_A, _B, MAGNITUDE))


def adapted_layers(names: Iterable[str]) -> list[str]:
    return [name.removesuffix(_A) for name in names if name.endswith(_A)]


def targets(model: Any, spec: Lora) -> list[str]:
    """Returns the paths of the layers that `spec.targets` names."""
    tied = aliases(model)
    shared = {*tied, *tied.values()}  # merging into one of these would change the other
    head = head_parameters(model)
    linear = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and "Router" not in type(module).__name__  # some subclass Linear, and return more than its product
        and f"{path}.weight" not in shared
        and f"{path}.weight" not in head
    ]
    chosen = set()
    for target in spec.targets:
        matches = [p for p in linear if target == "all-linear" or fnmatch.filter([f".{p}"], f"*.{target}")]
        if target == "all-linear" and model.config.model_type in WITHOUT_OUT_PROJ:
            matches = [path for path in matches if not path.endswith(".out_proj")]
        if not matches:
            leaves = list(dict.fromkeys(path.rpartition(".")[2] for path in linear))
            raise InputError(
                f"model.lora.targets: {target!r} matches no layer that can have an adapter"
                + (did_you_mean(target, [*leaves, "all-linear"]) or f"; those are {some(leaves, 12)}")
                + (". model.keep_trainable trains one in full" if "embed" in target or "head" in target else "")
            )
        chosen.update(matches)
    return [path for path in linear if path in chosen]


def inject(model: Any, spec: Lora, layers: list[str]) -> None:
    """Adds adapters to a meta-device model, and freezes all other weights."""
    from peft import inject_adapter_in_model  # a slow import
    from peft.tuners.lora import Linear

    from samestep.models.lora_layer import LoraLinear

    with reraise_as(InputError, "model.lora.targets", ValueError), quiet_libraries():
        inject_adapter_in_model(_peft_config(model, spec, layers), model, low_cpu_mem_usage=True)
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    suffixes = (_A, _B, *[MAGNITUDE] * spec.dora)
    if unexpected := trainable ^ {layer + suffix for layer in layers for suffix in suffixes}:
        raise InputError(
            f"model.lora.targets: peft does not adapt {some(sorted(unexpected))} as asked; name other layers"
        )
    for layer in map(model.get_submodule, layers):
        if type(layer) is Linear:
            layer.__class__ = LoraLinear


def wrapped(model: Any, spec: Lora, layers: list[str]) -> Any:
    """Returns peft's wrapper of a model that has weights, and adds adapters to it if it has none."""
    from peft import get_peft_model

    config = getattr(model, "peft_config", {}).get("default") or _peft_config(model, spec, layers)
    return get_peft_model(model, config)


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Draws from peft's distribution, with a generator that depends only on the seed and the name."""
    if name.endswith(_B):
        return torch.zeros(shape)
    bound, generator = shape[1] ** -0.5, torch.Generator().manual_seed(derive_seed(seed, "lora", name))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def dora_weights(model: nn.Module) -> dict[str, int]:
    """Maps the name of each base weight that has DoRA's magnitudes to its axis of input features."""
    layers = (name.removesuffix(MAGNITUDE) for name, _ in model.named_parameters() if name.endswith(MAGNITUDE))
    return {f"{layer}.weight": _input_axis(model.get_submodule(f"{layer}.base_layer")) for layer in layers}


def initial_magnitude(name: str, weight: Tensor, input_axis: int) -> dict[str, Tensor]:
    """With these magnitudes, a new adapter leaves the layer's output unchanged."""
    return {name.removesuffix(".weight") + MAGNITUDE: weight.float().norm(dim=input_axis)}


def _input_axis(layer: nn.Module) -> int:
    return 0 if isinstance(layer, Conv1D) else 1


def merged(base: Any, name: str, weight: Tensor, adapters: Mapping[str, Tensor], spec: Lora) -> Tensor:
    """Returns the tensor `name` of the model `base`, with its adapter added if it has one."""
    layer, _, attribute = name.rpartition(".")
    if attribute != "weight" or layer + _A not in adapters:
        return weight
    delta = adapters[layer + _B].float() @ adapters[layer + _A].float() * (spec.alpha / spec.rank)
    axis = _input_axis(base.get_submodule(layer))
    weight = weight.float() + (delta if axis else delta.T)
    return (
        weight * (adapters[layer + MAGNITUDE].float() / weight.norm(dim=axis)).unsqueeze(axis) if spec.dora else weight
    )


def write_adapter(
    base: Any, base_name: str, spec: Lora, trained: Mapping[str, Tensor], folder: Path, name_class: bool = False
) -> None:
    """Writes a PEFT adapter. Fully trained weights go into the same file, and peft loads them over the base's.

    Set `name_class` if AutoModelForCausalLM does not load `base`'s class. peft's Auto classes then load the right one.
    """
    layers = adapted_layers(trained)
    config = _peft_config(base, spec, layers)
    if name_class:
        config.task_type = None
        config.auto_mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    # Short names would also match in the causal LM class, where peft finds none of the weights and only warns.
    config.target_modules = sorted(layers if name_class else _short_names(base, layers))
    config.base_model_name_or_path, config.revision = split_revision(base_name)
    config.inference_mode, config.modules_to_save = True, head_modules(base) or None
    config.save_pretrained(str(folder))
    # transformers' own adapter loader unties weights, so a tied one goes under each of its names.
    named = {**trained, **{other: trained[first].clone() for other, first in aliases(base).items() if first in trained}}
    for in_file, in_model in SUFFIXES.items():
        named = {name.replace(in_model, in_file): tensor for name, tensor in named.items()}
    save_weights({FILE_PREFIX + name: tensor for name, tensor in named.items()}, folder)


def save_weights(tensors: dict[str, Tensor], folder: Path) -> None:
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / WEIGHTS_FILE).chmod((folder / CONFIG_FILE).stat().st_mode)  # safetensors makes its files private


def _peft_config(model: Any, spec: Lora, layers: list[str]) -> Any:
    from peft import LoraConfig

    alpha: Any = int(spec.alpha) if spec.alpha.is_integer() else spec.alpha  # peft declares an int, and takes either
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    task = "SEQ_CLS" if is_classifier(model) else task
    return LoraConfig(
        task_type=None if model.config.model_type == "whisper" and model.config.is_encoder_decoder else task,
        r=spec.rank,
        lora_alpha=alpha,
        lora_dropout=spec.dropout,
        use_dora=spec.dora,
        target_modules=layers,
        fan_in_fan_out=isinstance(model.get_submodule(layers[0]), Conv1D),
    )


def _short_names(model: Any, layers: Collection[str]) -> set[str]:
    """Inference servers expect names like q_proj. Use those if they select the same layers and no fused experts."""
    leaves = {layer.rpartition(".")[2] for layer in layers}
    paths = [*dict(model.named_modules()), *dict(model.named_parameters())]
    same = {path for path in paths if path.rpartition(".")[2] in leaves} == set(layers)
    return leaves if same else set(layers)
