"""A causal language model together with its kernels and activation checkpointing. FSDP wraps this as its root."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.kernels.attention import AttentionMask
from samestep.kernels.gather import gather_rows
from samestep.models import packed
from samestep.models.activations import ActivationPolicy
from samestep.models.classifier import is_classifier
from samestep.models.heads import ChunkedHead, FullHead, ScoreHead
from samestep.models.hybrid import HybridLayers
from samestep.models.kernel_set import Kernels, KernelSwitch
from samestep.models.routing import Routing
from samestep.models.structure import blocks, random_settings
from samestep.types import Batch, Head, SequenceSharding, StageOutput


class Network(nn.Module):
    #: Whether images or audio reach the model through `Batch.model_inputs`. See `MediaNetwork`.
    has_media = False
    #: Whether the tokens of an image attend to each other in both directions.
    bidirectional_images = False
    #: Why the model runs on padded rows by design.
    padding_reason: str | None = None
    #: The FLOPs of the towers' blocks in the micro-batches since it was last set to 0.
    tower_flops = 0.0

    def __init__(
        self, model: Any, longest_document: int, embedded: Callable[[Tensor, Batch], Tensor] | None = None
    ) -> None:
        """`embedded` may change the token embedding's output. The model still adds positions or scales afterwards."""
        super().__init__()
        self.model, self._embedded = model, embedded
        self.switch = KernelSwitch(model)
        self.hybrid = HybridLayers.of(model)
        self.longest_document = longest_document
        self.blocks = list(blocks(model).values())
        #: The blocks that every micro-batch runs, which FSDP can therefore gather one at a time.
        self.sharded_blocks = self.blocks
        #: The trainable weights outside them that some ranks may use and others not.
        self.optional_weights: list[str] = []
        self.activation_policy = ActivationPolicy("none")
        self.sharding = SequenceSharding()
        self.routing = Routing.of(model, self.blocks)
        self.loss_options: dict[str, Any] = {}  # arguments of `chunked_cross_entropy`, for the planner's fake kernels
        self._batch: Batch | None = None
        self._positions = count()  # counts the blocks that one forward pass has run
        head = model.get_output_embeddings()
        #: The number of outputs of a score head, or 0 for an LM head.
        self.score_outputs: int = head.out_features if is_classifier(model) else 0
        #: The width of the output layer if it can be fused with the loss, else 0. Only the last stage keeps the layer.
        self.vocabulary: int = head.out_features if type(head) is nn.Linear and not self.score_outputs else 0
        accepted = inspect.signature(model.forward).parameters
        self._takes_positions = "position_ids" in accepted
        self._options = {"use_cache": False} | {key: False for key in ("output_router_logits",) if key in accepted}
        # Replacing forward keeps the names of the weights, and keeps FSDP's hooks outside the compiled code.
        for index, block in enumerate(self.blocks):
            block.forward = partial(self._run_block, index, block)

    @property
    def kernels(self) -> Kernels:
        return self.switch.kernels

    @property
    def ordinary_ids(self) -> tuple[int, int]:
        """A range of token ids for trial batches. It avoids the ends of the vocabulary, where special tokens are."""
        size = self.model.config.get_text_config().vocab_size
        size = min(size, self.vocabulary or size)
        return size // 4, max(1, size // 2)

    @property
    def has_experts(self) -> bool:
        return self.switch.has_experts

    def random_settings(self) -> list[str]:
        return random_settings(self.model)

    def use(self, kernels: Kernels) -> None:
        self.switch.use(kernels)

    def forward(self, batch: Batch, read: Callable[[Head], Any], expected_gradient: Tensor | None = None) -> Any:
        """Run the model and call `read` with its head. That happens in here, while FSDP has the output layer gathered.

        A pipeline stage other than the last returns its hidden state instead.
        """
        self.switch.begin_forward()
        self._batch, self._positions = batch, count()
        try:
            with self.sharding.forward_context(batch, self.kernels.batch_format):
                head = self._head(batch, expected_gradient)
        except StageOutput as end:
            return end.hidden
        return read(self.sharding.head(head, batch, chunked=self.kernels.logit_rule is not None))

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """Switch to transformers' own attention, which `run_model` needs."""
        kernels = self.kernels
        self.use(replace(kernels, batch_format="single" if kernels.batch_format == "single" else "padded", fp8=False))
        try:
            yield
        finally:
            self.use(kernels)

    def run_model(self, arguments: dict[str, Any], batch: Batch) -> Any:
        """Call the model as transformers would, without gradients. `batch` has only a prompt's further inputs."""
        embedding = self.model.get_input_embeddings()
        dtype = embedding.weight.dtype
        inputs = {name: t.to(dtype) if t.is_floating_point() else t for name, t in batch.model_inputs.items()}
        self._batch, self._positions = batch, count()
        with self.sharding.forward_context(batch, "padded"), ExitStack() as stack:
            if change := self._embedded:
                stack.enter_context(embedding.register_forward_hook(lambda module, ids, output: change(output, batch)))
            return self.model(**self._options | inputs | arguments)

    def _head(self, batch: Batch, expected_gradient: Tensor | None) -> Head:
        local = batch.own()
        with ExitStack() as stack:
            inputs = self._inputs(local, stack)
            if change := self._embedded:
                embedding = self.model.get_input_embeddings()
                stack.enter_context(embedding.register_forward_hook(lambda module, ids, output: change(output, local)))
            if self.kernels.batch_format == "packed":
                stack.enter_context(packed.packed_documents(self._attention_mask(batch)))
            if self.hybrid:
                is_packed, fused = self.kernels.batch_format == "packed", self.kernels.fused_mixing
                inputs |= stack.enter_context(self.hybrid.forward_options(batch, is_packed, fused))
            if self.score_outputs:
                return self._score_head(local, inputs)
            if self.kernels.logit_rule is None:
                return FullHead(local, self.model(**inputs).logits)
            layer = self.model.get_output_embeddings()
            with intercepted(layer, lambda hidden: hidden.new_zeros(len(hidden), 1, self.vocabulary)) as seen:
                self.model(**inputs)
        (hidden,) = seen
        compiled = self.kernels.compile and torch.is_grad_enabled()
        chunking = self.sharding.chunking(hidden.device, compiled) | self.loss_options
        return ChunkedHead(local, hidden, layer, self.kernels.logit_rule, expected_gradient, compiled, chunking)

    def _score_head(self, batch: Batch, inputs: dict[str, Any]) -> ScoreHead:
        """The forward pass ends before the model's own pooling, which would look for the last token by the pad id."""
        layer = self.model.get_output_embeddings()
        with intercepted(layer, _end_forward) as seen, suppress(_ForwardEnded):
            self.model(**inputs)
        hidden = gather_rows(seen[0].flatten(0, -2), batch.target_positions).float()
        return ScoreHead(F.linear(hidden, layer.weight.float(), None if layer.bias is None else layer.bias.float()))

    def _inputs(self, batch: Batch, stack: ExitStack) -> dict[str, Any]:
        """The arguments of the model's forward, for this rank's tokens. `stack` closes after that forward."""
        # Even a packed micro-batch gets a mask, of ones. Without one, transformers would search the positions for
        # document boundaries, which waits for the device.
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask.long(), **self._options}
        if self.kernels.batch_format == "packed":
            if not self._takes_positions:
                raise NotImplementedError("it takes no positions")
            inputs["position_ids"] = batch.position_ids
        return inputs

    def _attention_mask(self, batch: Batch) -> AttentionMask:
        on_host = torch.tensor([0, *accumulate(batch.lengths)], device="cpu")
        exchange = batch.attention or self.sharding.exchange(batch)
        # The compiler would specialize on these numbers.
        unused = None if self.kernels.compile else self.sharding.unused_queries(batch)
        return AttentionMask(batch.boundaries, on_host, self.longest_document, exchange=exchange, unused_queries=unused)

    def _run_block(self, index: int, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        training = torch.is_grad_enabled()  # an evaluation is too short to repay compiling a graph for it
        run = partial(self.switch.for_blocks(block_forward) if training else block_forward, block, **kwargs)
        if self.routing:
            run = partial(self.routing.run_recording, run)
        position = next(self._positions)
        if training:
            output = self.activation_policy.run(index, position, block, run, args, self.kernels.compile)
        else:
            output = run(*args)
        if self.routing and self._batch:
            return self.routing.add_balancing_loss(block, output, self._batch, self.kernels.batch_format, self.sharding)
        return output


class _ForwardEnded(Exception):
    """Raised where the rest of the model's forward is not needed."""


def _end_forward(hidden: Tensor) -> Tensor:
    raise _ForwardEnded


def block_forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


@contextmanager
def intercepted(layer: nn.Module, answer: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """In this context, `layer` only records its inputs and returns `answer(input)`.

    The model's entire forward still runs, so whatever it does before its output layer is kept.
    """
    seen: list[Tensor] = []

    def forward(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return answer(hidden)

    before = vars(layer).get("forward")
    layer.forward = forward
    try:
        yield seen
    finally:
        del layer.forward
        if before is not None:
            layer.forward = before
