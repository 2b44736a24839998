"""Reads and checks a tensor-parallel plan: which linear layers are sharded by columns, and which by rows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from samestep.errors import InputError, did_you_mean

COLUMNS, ROWS = ("colwise", "colwise_gather_output"), ("rowwise", "rowwise_split_input")
# These need no action: unsharded weights get their gradients summed anyway, and the vocabulary is always sharded.
_IGNORED_STYLES = ("replicated", "replicated_with_grad_allreduce", "mla_kv_a_proj", "embedding_rowwise")


@dataclass(frozen=True)
class TensorPlan:
    styles: dict[str, str]  # the style of each linear layer in the blocks, by name
    sizes: dict[str, int]  # the sizes that the degree must divide, by description
    obstacle: str | None
    vocabulary: int = 0
    cuts_heads: bool = False

    def problem(self, degree: int) -> str | None:
        for description, size in self.sizes.items() if self.obstacle is None else ():
            if size % degree:
                return f"it does not divide {description}"
        if self.obstacle is None and -(-self.vocabulary // degree) * (degree - 1) >= self.vocabulary:
            return f"a vocabulary of {self.vocabulary} leaves a rank without a token"
        return self.obstacle


def base_of(layer: nn.Module) -> Any:
    """Returns the linear layer inside a LoRA layer, or else the layer itself."""
    return getattr(layer, "base_layer", layer)


def output_dim(linear: nn.Module) -> int:
    return 1 if isinstance(linear, Conv1D) else 0


def is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention")


def read_plan(model: Any, layers: str, user_plan: Mapping[str, str] | None, has_scores: bool = False) -> TensorPlan:
    """`layers` names the list of blocks. A pattern matches the end of a module's name, and `*` matches one part."""
    config = model.config.get_text_config()
    modules = {name: module for name, module in model.named_modules() if name.startswith(f"{layers}.")}
    styles: dict[str, str] = {}
    obstacle = None
    for pattern, style in (user_plan or config.base_model_tp_plan or {}).items():
        expression = re.compile(r"(.*\.)?" + re.escape(pattern).replace(r"\*", "[^.]+"))
        names = list(filter(expression.fullmatch, modules))
        if user_plan and not names:
            endings = {re.sub(r"^\d+\.", "", name.removeprefix(f"{layers}.")) for name in modules}
            hint = did_you_mean(pattern, endings)
            raise InputError(f"layout.tensor_plan: {pattern} matches no layer of a block{hint}")
        if style in _IGNORED_STYLES or (not user_plan and "experts" in pattern.split(".")):  # FSDP shards the experts
            continue
        if not names and any(expression.fullmatch(name) for name, _ in model.named_parameters()):
            obstacle = f"the model's plan shards the bare weight {pattern}; write a layout.tensor_plan"
        for name in names:
            if style not in COLUMNS + ROWS:
                obstacle = f"the model's plan has the unknown style {style} for {pattern}; write a layout.tensor_plan"
            elif not isinstance(base_of(modules[name]), nn.Linear | Conv1D):
                obstacle = f"{name} is not a linear layer"
            else:
                styles[name] = style

    sizes, cuts_heads = {}, False
    inner_widths: dict[str, set[int]] = {}
    for name, style in styles.items():
        parent = name.rpartition(".")[0]
        siblings = {styles[other] for other in styles if other.startswith(f"{parent}.")}
        if ("colwise" in siblings) != ("rowwise" in siblings):
            obstacle = obstacle or f"in {parent}, colwise and rowwise layers have to come together"
        if style == "colwise" and is_attention(modules[parent]):
            heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
            sizes[f"the model's {heads} key and value heads"], cuts_heads = heads, True
        linear = base_of(modules[name])
        width = linear.weight.shape[output_dim(linear) if style in COLUMNS else 1 - output_dim(linear)]
        if style in ("colwise", "rowwise") and not is_attention(modules[parent]):
            widths = inner_widths.setdefault(parent, set())
            widths.add(width)
            if user_plan and len(widths) > 1:  # a fused layer's halves would silently land on different ranks
                obstacle = obstacle or (
                    f"a layer in {parent} holds several products side by side, so it needs colwise_gather_output, "
                    "and the layer after it rowwise_split_input"
                )
        sizes[f"the {width} features of {name.rpartition('.')[2]}"] = width
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
        return TensorPlan(styles, sizes, "the model's embedding or output layer is not a plain one")
    if not styles:
        obstacle = obstacle or f"a {config.model_type} has no tensor plan of its own; write a layout.tensor_plan"
    return TensorPlan(
        styles, sizes, obstacle, embedding.num_embeddings if has_scores else head.out_features, cuts_heads
    )
