"""The load-balancing loss and the expert load of a mixture of experts.

transformers computes the loss over the whole micro-batch, so it changes with the layout. Here it is computed per
document and layer: the number of experts, times the sum over experts of (assignments per token) x (mean router
probability). Documents are weighted by their token counts, and layers equally.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.models.structure import experts_in
from samestep.types import Batch, BatchFormat, SequenceSharding

_EXACT_SCALE = 2.0**16  # multiples of its inverse add up in fp64 without rounding


class Routing:
    def __init__(self, model: Any, blocks: Sequence[nn.Module], routers: type, logits_index: int) -> None:
        config = model.config.get_text_config()
        self.coefficient: float = getattr(config, "router_aux_loss_coef", None) or 0.0
        self._top_k: int = getattr(config, "num_experts_per_tok", None) or 1
        self._logits: list[Tensor] = []
        self._chosen: list[Tensor] = []
        self._layers: dict[nn.Module, int] = {}
        self._experts = 0
        for block in blocks:
            for router in (module for module in block.modules() if isinstance(module, routers)):
                self._layers.setdefault(block, len(self._layers))
                self._experts = next(len(weight) for weight in router.parameters() if weight.ndim == 2)
                router.register_forward_hook(partial(self._record_logits, logits_index))
            for experts in experts_in(block):
                experts.register_forward_pre_hook(self._record_choices, with_kwargs=True)
        self._sums: Tensor | None = None  # per layer: each expert's tokens, and the loss
        self._exact = False

    @classmethod
    def of(cls, model: Any, blocks: Sequence[nn.Module]) -> "Routing | None":
        """Returns None if the model declares no router whose logits can be read."""
        declared = (getattr(module, "_can_record_outputs", None) or {} for module in model.modules())
        recorder = next((outputs["router_logits"] for outputs in declared if "router_logits" in outputs), None)
        routers = getattr(recorder, "target_class", recorder)
        if not isinstance(routers, type) or routers is nn.Linear:
            return None
        instances = [module for block in blocks for module in block.modules() if isinstance(module, routers)]
        if not instances or any(len(list(router.children())) > 1 or experts_in(router) for router in instances):
            return None
        return cls(model, blocks, routers, getattr(recorder, "index", 0))

    def begin(self, tokens: Tensor, scale: Tensor, exact: bool = False) -> None:
        """If `exact`, the metrics do not depend on the order of the micro-batches."""
        self._exact = exact
        self._mean_factor = 1 / (tokens.clamp(min=1) * len(self._layers))
        self._factor = self._mean_factor * scale * self.coefficient
        self._sums = tokens.new_zeros(len(self._layers), self._experts + 1, dtype=torch.float64 if exact else None)

    def metrics(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        assert self._sums is not None
        sums, self._sums = sum_over_ranks(self._sums).float(), None
        load = sums[:, :-1] / sums[:, :-1].mean(dim=1, keepdim=True)
        return {
            "balance_loss": sums[:, -1].sum() * self._mean_factor,
            "expert_load_max": load.max(),
            "expert_load_min": load.min(),
        }

    def run_recording(self, run: Callable[..., Any], /, *args: Any) -> tuple[Any, list[Tensor], list[Tensor]]:
        """Runs a block. Returns its output, its routers' logits, and the experts that they chose."""
        try:
            return run(*args), self._logits.copy(), self._chosen.copy()
        finally:  # activation checkpointing may stop a recomputation early
            self._logits.clear()
            self._chosen.clear()

    def add_balancing_loss(
        self,
        block: nn.Module,
        recorded: tuple[Any, ...],
        batch: Batch,
        batch_format: BatchFormat,
        sharding: SequenceSharding,
    ) -> Any:
        """Accumulates a block's loss and load. Returns its output, whose backward pass adds the loss's gradient."""
        output, scores, choices = recorded
        if self._sums is None or not scores:
            return output
        documents, copies = len(batch.lengths), sharding.copies(batch, batch_format)
        # Padding and dummy sequences form one extra document.
        document_of = sharding.select_block_tokens(_document_indices(batch), batch, batch_format)
        loss = self._sums.new_zeros((), dtype=torch.float32)
        for index, logits in enumerate(scores):
            logits = logits.flatten(0, -2).float()
            chosen = choices[index] if len(choices) == len(scores) else logits.topk(self._top_k).indices
            bins = (document_of[:, None] * self._experts + chosen).flatten()
            counts = logits.new_zeros((documents + 1) * self._experts).index_add_(0, bins, logits.new_ones(len(bins)))
            counts = counts.view(documents + 1, -1) / copies
            counts[-1].zero_()
            self._sums[self._layers[block], :-1] += counts.sum(dim=0)
            counts = sharding.sum_(counts)  # a document's tokens may be on several ranks
            per_token = counts * chosen.shape[-1] / counts.sum(dim=1, keepdim=True).clamp(min=1)
            loss = loss + (per_token[document_of] * logits.softmax(dim=-1)).sum() * (self._experts / copies)
        term = (loss.detach() * _EXACT_SCALE).round() / _EXACT_SCALE if self._exact else loss.detach()
        self._sums[self._layers[block], -1] += term
        if not self.coefficient or not loss.requires_grad:
            return output
        if isinstance(output, tuple):
            return _AddAuxiliaryLoss.apply(output[0], loss, self._factor), *output[1:]
        return _AddAuxiliaryLoss.apply(output, loss, self._factor)

    def _record_logits(self, index: int, module: nn.Module, args: Any, output: Any) -> None:
        self._logits.append(output[index] if isinstance(output, tuple) else output)

    def _record_choices(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._chosen.append(args[1] if len(args) > 1 else kwargs["top_k_index"])


def _document_indices(batch: Batch) -> Tensor:
    """Returns the document index of each position in the flattened input."""
    documents, mask = len(batch.lengths), batch.attention_mask.flatten()
    document_of = torch.searchsorted(batch.boundaries[1:].long(), mask.cumsum(0))
    return torch.where(mask & (document_of < documents - batch.fillers), document_of, documents)


class _AddAuxiliaryLoss(torch.autograd.Function):
    """A backward pass through `hidden` also differentiates `factor * loss`, on any pipeline stage."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.factor, None
