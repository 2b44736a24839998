"""Parameter and FLOP counts of a model, computed from its shapes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from samestep.models.structure import blocks, decoder_blocks

_TOP_K_FIELDS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


@dataclass(frozen=True)
class Cost:
    parameters: int
    trainable: int
    flops_per_token: float  # forward and backward, without the output layer and the attention scores
    flops_per_target: float  # the output layer
    flops_per_pair: float  # attention, per pair of a query and a key
    layers: int
    hidden: int
    #: The part of each FLOP count that never runs: unused towers, and backward below the first trainable weight.
    skipped_flops: tuple[float, float, float] = (0.0, 0.0, 0.0)

    @classmethod
    def of(cls, model: Any) -> "Cost":
        hidden = model.get_input_embeddings().weight.shape[-1]
        head = model.get_output_embeddings()
        return cls(
            parameters=sum(p.numel() for p in model.parameters()),
            trainable=sum(p.numel() for p in model.parameters() if p.requires_grad),
            flops_per_token=block_flops(model, model),
            flops_per_target=0 if head is None else head.weight.numel() * _matmul_count(head.weight) * 2,
            flops_per_pair=3 * _pair_flops(model, decoder_blocks(model) or [model]),
            layers=max(1, len(blocks(model))),
            hidden=hidden,
            skipped_flops=_skipped_flops(model),
        )

    def flops(self, tokens: int, targets: int, attended_pairs: int) -> float:
        per_unit = self.flops_per_token, self.flops_per_target, self.flops_per_pair
        terms = zip(per_unit, self.skipped_flops, (tokens, targets, attended_pairs), strict=True)
        return sum((flops - skipped) * count for flops, skipped, count in terms)


def cost_if_known(module: Any) -> Cost | None:
    """Returns the cost of a user's module if it is one of transformers' causal language models."""
    if isinstance(module, PreTrainedModel) and type(module).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        with suppress(AttributeError, NotImplementedError):  # the user may have replaced a submodule
            return Cost.of(module)
    return None


def block_flops(block: nn.Module, model: Any) -> float:
    """Returns the FLOPs per token, forward and backward."""
    return sum(active * _matmul_count(weight) * 2 for weight, active in _matrices(block, model))


def _matrices(part: nn.Module, model: Any) -> Iterator[tuple[Any, float]]:
    """Yields each weight matrix but the embeddings and the output layer, with its active elements per token."""
    top_k, head = max(setting(model, name) for name in _TOP_K_FIELDS), model.get_output_embeddings()
    for module in part.modules():
        if module is not head and not isinstance(module, nn.Embedding):
            weights = list(module.parameters(recurse=False))
            stacked = hasattr(module, "num_experts") and any(weight.ndim == 3 for weight in weights)
            for weight in weights:
                if weight.ndim >= 2 + stacked:  # stacked experts' biases have two axes
                    yield weight, weight.numel() * (top_k / len(weight) if top_k and stacked else 1)


def _pair_flops(model: Any, parts: Sequence[nn.Module]) -> float:
    """Returns the forward FLOPs per pair of a query and a key, summed over the `parts` that have attention."""
    heads, hidden = setting(model, "num_attention_heads"), model.get_input_embeddings().weight.shape[-1]
    scores = setting(model, "qk_nope_head_dim") + setting(model, "qk_rope_head_dim") or setting(model, "head_dim")
    widths = heads * (scores + (setting(model, "v_head_dim") or scores)) or 2 * hidden
    class_names = [[type(module).__name__ for module in part.modules()] for part in parts]
    return (
        2 * widths * sum(any("Attention" in name and "Linear" not in name for name in names) for names in class_names)
    )


def _skipped_flops(model: Any) -> tuple[float, float, float]:
    text, head = decoder_blocks(model), model.get_output_embeddings()
    if not text:
        return 0.0, 0.0, 0.0
    towers = sum(block_flops(block, model) for block in blocks(model).values() if block not in text)
    embeddings = [module for module in model.get_decoder().modules() if isinstance(module, nn.Embedding)]
    frozen_blocks = (
        [] if any(map(_is_trainable, embeddings)) else list(takewhile(lambda block: not _is_trainable(block), text))
    )
    per_token = towers + sum(2 * active for block in frozen_blocks for _, active in _matrices(block, model))
    only_head = head is not None and not _is_trainable(model.get_decoder())
    return per_token, 2.0 * head.weight.numel() if only_head else 0.0, 2 * _pair_flops(model, frozen_blocks)


def _is_trainable(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def setting(model: Any, name: str) -> int:
    config = model.config.get_text_config()
    value = config.to_dict().get(config.attribute_map.get(name, name))  # an attribute that varies by layer raises
    return value if isinstance(value, int) else 0


def _matmul_count(weight: Any) -> int:
    """Counts the forward product, the input's gradient and, for a trainable weight, the weight's gradient."""
    return 3 if weight.requires_grad else 2
