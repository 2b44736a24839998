"""What a model costs to train, from its shapes."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from samestep.models.structure import blocks


@dataclass(frozen=True)
class Cost:
    parameters: int
    trainable: int
    flops_per_token: float  # forward and backward, without the output layer and the attention scores
    flops_per_target: float  # the output layer
    flops_per_pair: float  # of a query and a key
    layers: int
    hidden: int
    kept_per_token: float  # the numbers that one block keeps for its backward pass, roughly

    @classmethod
    def of(cls, model: Any) -> "Cost":
        config = model.config.get_text_config()
        written = config.to_dict()  # since an attribute that varies by layer raises

        def setting(name: str) -> int:
            value = written.get(config.attribute_map.get(name, name))
            return value if isinstance(value, int) else 0

        hidden = model.get_input_embeddings().weight.shape[-1]
        head = model.get_output_embeddings()
        chosen = setting("num_experts_per_tok")
        flops = widths = 0.0
        for module in model.modules():
            if module is head or isinstance(module, nn.Embedding):
                continue
            for weight in module.parameters(recurse=False):
                if weight.ndim >= 2:
                    routed = weight.ndim == 3 and hasattr(module, "num_experts")
                    used = weight.numel() * (chosen / len(weight) if chosen and routed else 1)
                    flops += used * _products(weight) * 2
                    widths += used / hidden
        layers = max(1, len(blocks(model)))
        attention_width = setting("num_attention_heads") * setting("head_dim") or hidden
        return cls(
            parameters=sum(p.numel() for p in model.parameters()),
            trainable=sum(p.numel() for p in model.parameters() if p.requires_grad),
            flops_per_token=flops,
            flops_per_target=0 if head is None else head.weight.numel() * _products(head.weight) * 2,
            flops_per_pair=12 * layers * attention_width,
            layers=layers,
            hidden=hidden,
            kept_per_token=1.5 * widths / layers + 8 * hidden,
        )

    def flops(self, tokens: int, targets: int, attended_pairs: int) -> float:
        return self.flops_per_token * tokens + self.flops_per_target * targets + self.flops_per_pair * attended_pairs


def _products(weight: Any) -> int:
    """Forward, the input's gradient and, if it trains, its own."""
    return 3 if weight.requires_grad else 2
