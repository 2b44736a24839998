"""The set of kernels that a model runs on, and switching a model from one set to another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samestep.console import quiet_libraries
from samestep.kernels import fp8
from samestep.kernels.attention import activate
from samestep.kernels.compiler import for_any_length
from samestep.kernels.cross_entropy import LogitRule
from samestep.models import experts, layers, packed
from samestep.types import BatchFormat

# A CUDA graph is recorded for each micro-batch size, so sizes are rounded up to multiples of these.
_GRAPH_TOKENS, _GRAPH_DOCUMENTS = 512, 128


@dataclass(frozen=True)
class Kernels:
    """The defaults are the reference path: transformers' eager code, one document at a time."""

    batch_format: BatchFormat = "single"
    attention: str = "per_document"  # for packed micro-batches: a name in `packed.KERNELS`
    logit_rule: LogitRule | None = None  # if given, the output layer is fused with the loss
    grouped_experts: bool = False
    compile: bool = False
    layers: str = "plain"  # "lean" and "liger" replace norms, RoPE and gated MLPs
    merge_products: bool = False  # this and `cuda_graphs` are options of torch.compile
    cuda_graphs: bool = False
    fp8: bool = False
    triton_experts: bool = False  # use samestep's grouped matrix product instead of torch's
    fused_mixing: tuple[str, ...] = ()  # the `hybrid.PACKAGES` that run recurrent and convolution layers

    @property
    def flash(self) -> bool:
        """Whether a single fused attention call handles all documents."""
        return self.attention != "per_document"

    @property
    def token_multiple(self) -> int:
        """A packed micro-batch is padded to a multiple of this, with a dummy sequence that has no target."""
        return _GRAPH_TOKENS if self.cuda_graphs else fp8.MULTIPLE if self.fp8 else 1


class KernelSwitch:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.kernels = Kernels()
        self._default_attention = model.config._attn_implementation
        self._default_experts = model.config._experts_implementation
        self._compiled: dict[tuple[bool, bool], Callable[..., Any]] = {}
        self._patched: list[tuple[nn.Module, Callable[..., Any]]] = []
        self._fp8_layers: list[nn.Linear] = []

    @property
    def has_experts(self) -> bool:
        return self._default_experts != "eager"

    def use(self, kernels: Kernels) -> None:
        if kernels.batch_format == "packed":
            attention = packed.registered_as(kernels.attention)
            activate(kernels.attention)
        else:  # transformers' SDPA has no soft cap
            capped = getattr(self.model.config.get_text_config(), "attn_logit_softcapping", None)
            attention = self._default_attention if kernels.batch_format == "padded" and not capped else "eager"
        with quiet_libraries():
            self.model.set_attn_implementation(for_text_only(self.model.config, attention))
            if self.has_experts:
                grouped = experts.NAME if kernels.triton_experts else self._default_experts
                self.model.set_experts_implementation(grouped if kernels.grouped_experts else "eager")
        if kernels.batch_format == "packed" and self.model.config._attn_implementation != attention:
            raise NotImplementedError("it has its own attention code")
        self._replace_layers(kernels)
        self.kernels = kernels

    def begin_forward(self) -> None:
        """Call this before each forward pass of the model."""
        if self.kernels.batch_format == "packed":
            activate(self.kernels.attention)  # a teacher may use another version of flash attention
        packed.document_multiple.set(_GRAPH_DOCUMENTS if self.kernels.cuda_graphs else 1)
        if self.kernels.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()  # the previous micro-batch's memory may be reused

    def for_blocks(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `forward(block, ...)`, compiled if the kernels ask for it. Every call must pass the same function."""
        if not self.kernels.compile:
            return forward
        merge, graphs = self.kernels.merge_products, self.kernels.cuda_graphs
        if (merge, graphs) not in self._compiled:  # the block is an argument, so all blocks share one graph
            self._compiled[merge, graphs] = for_any_length(forward, merge_products=merge, cuda_graphs=graphs)
        return self._compiled[merge, graphs]

    def _replace_layers(self, kernels: Kernels) -> None:
        while self._patched:
            module, forward = self._patched.pop()
            if vars(module).get("forward") is forward:
                del module.forward
        replacements = [] if kernels.layers == "plain" else list(layers.fused(self.model, kernels.layers))
        if kernels.layers == "liger" and not replacements:
            raise NotImplementedError("it has a kernel for none of this model's layers")
        for layer in self._fp8_layers:
            layer.__class__ = nn.Linear
        self._fp8_layers = layers.fp8_layers(self.model) if kernels.fp8 else []
        if self._fp8_layers:
            layers.to_fp8(self._fp8_layers)
        for module, forward in replacements:
            if "forward" not in vars(module):  # otherwise a parallel axis has already replaced it
                module.forward = forward
                self._patched.append((module, forward))


def for_text_only(config: Any, attention: str) -> str | dict[str, str]:
    """Vision and audio towers keep their own attention, which is not causal."""
    keys = [key for key in config.sub_configs if getattr(config, key) is config.get_text_config()]
    return dict.fromkeys(["", *keys], attention) if keys else attention
