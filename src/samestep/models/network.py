"""A model together with the way it is run. This module is the root that gets sharded."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samestep.console import quiet_libraries
from samestep.kernels.attention import Visibility
from samestep.kernels.compiler import for_any_length
from samestep.kernels.cross_entropy import LogitRule
from samestep.models import packed
from samestep.models.heads import ChunkedHead, FullHead
from samestep.models.structure import blocks
from samestep.types import Batch, Form, Head


@dataclass(frozen=True)
class Kernels:
    """The defaults are the plain path: transformers' eager code, one document at a time."""

    form: Form = "single"
    flash: bool = False  # for packed passes, in place of one attention call per document
    logit_rule: LogitRule | None = None  # given, the output layer is fused with the loss
    grouped_experts: bool = False
    compile: bool = False


class Network(nn.Module):
    def __init__(self, model: Any, longest_document: int, recompute: str = "none") -> None:
        super().__init__()
        self.model = model
        self.kernels = Kernels()
        self.longest_document = longest_document
        self.blocks = list(blocks(model).values())
        self._own_attention = model.config._attn_implementation
        self._own_experts = model.config._experts_implementation
        self._compiled: Callable[..., Any] | None = None
        accepted = inspect.signature(model.forward).parameters
        self._takes_positions = "position_ids" in accepted
        self._options = {"use_cache": False} | {key: False for key in ("output_router_logits",) if key in accepted}
        # Replacing forward keeps the names of the weights, and keeps FSDP's hooks outside the compiled code.
        for index, block in enumerate(self.blocks):
            again = recompute == "full" or (recompute == "selective" and index % 2 == 0)
            block.forward = partial(self._run_block, block, again)

    @property
    def has_experts(self) -> bool:
        return self._own_experts != "eager"

    def use(self, kernels: Kernels) -> None:
        if kernels.form == "packed":
            attention = packed.FLASH if kernels.flash else packed.PER_DOCUMENT
        else:  # transformers' SDPA has no soft cap
            capped = getattr(self.model.config.get_text_config(), "attn_logit_softcapping", None)
            attention = self._own_attention if kernels.form == "padded" and not capped else "eager"
        with quiet_libraries():
            self.model.set_attn_implementation(attention)
            if self.has_experts:
                self.model.set_experts_implementation(self._own_experts if kernels.grouped_experts else "eager")
        if kernels.form == "packed" and self.model.config._attn_implementation != attention:
            raise NotImplementedError("it has its own attention code")
        self.kernels = kernels

    def forward(self, batch: Batch, read: Callable[[Head], Any], expected_gradient: Tensor | None = None) -> Any:
        """Run the model and `read` its head. The reading happens in here, while the output layer is gathered."""
        inputs = {"input_ids": batch.input_ids, **self._options}
        # Even a packed pass has a mask, of ones. Without it transformers would look for the
        # boundaries in the positions, and wait for the device to do so.
        inputs["attention_mask"] = batch.attention_mask.long()
        with ExitStack() as stack:
            if self.kernels.form == "packed":
                if not self._takes_positions:
                    raise NotImplementedError("it takes no positions")
                inputs["position_ids"] = batch.position_ids
                on_host = torch.tensor([0, *accumulate(batch.lengths)], device="cpu")
                visibility = Visibility(batch.boundaries, on_host, self.longest_document)
                stack.enter_context(packed.packed_documents(visibility))
            if self.kernels.logit_rule is None:
                head: Head = FullHead(batch, self.model(**inputs).logits)
            else:
                layer = self.model.get_output_embeddings()
                with intercepted(layer, lambda hidden: hidden.new_zeros(len(hidden), 1, layer.out_features)) as seen:
                    self.model(**inputs)
                (hidden,) = seen
                compiled = self.kernels.compile and torch.is_grad_enabled()
                head = ChunkedHead(batch, hidden, layer, self.kernels.logit_rule, expected_gradient, compiled)
        return read(head)

    def _run_block(self, block: nn.Module, recompute: bool, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # evaluation is too short to repay a graph of its own
            return _block_forward(block, *args, **kwargs)
        if self.kernels.compile and self._compiled is None:
            self._compiled = for_any_length(_block_forward)  # the block is an argument, so all share one graph
        run = partial(self._compiled if self._compiled and self.kernels.compile else _block_forward, block, **kwargs)
        return checkpoint(run, *args, use_reentrant=False) if recompute else run(*args)


def _block_forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


@contextmanager
def intercepted(layer: nn.Module, answer: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """Within the block, `layer` only notes its inputs and returns `answer`.

    The model's whole forward still runs, so whatever it does before its output layer is kept.
    """
    seen: list[Tensor] = []

    def forward(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return answer(hidden)

    layer.forward = forward
    try:
        yield seen
    finally:
        del layer.forward
