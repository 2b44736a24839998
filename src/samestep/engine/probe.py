"""The start-up check of the kernels: tiny micro-batches on the real model, with its real parallelism.

The reference runs one document alone, with transformers' eager code. Other kernels run it between two
documents that have no targets, and must give the same loss and gradients. The gradient that reaches those
two must be exactly 0. Unlike a comparison of outputs, this finds any leak between documents, in any precision.
For a model with a tower, each of the documents begins with an image or a clip of its own.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.data.collate import collate
from samestep.devices import is_gpu
from samestep.distributed import local_part
from samestep.engine.parallel_model import ParallelModel
from samestep.errors import InputError, first_line
from samestep.kernels.cross_entropy import LogitRule
from samestep.models.network import Kernels, Network, intercepted
from samestep.null_gpu import read_or_assume
from samestep.types import Batch, Head, MediaSample

# Relative errors. They tell a wrong kernel from rounding, and are not a promise of accuracy.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
_FP8_TOLERANCE = 0.6  # against the reference in bf16
_SYSTEM_ERRORS = (torch.OutOfMemoryError, torch.distributed.DistError)
_RECURRENCE_TOKENS = 320  # more than a chunk of a fused recurrence, so that it has to pass its state on
_LOSS_SCALE = 16.0  # keeps the gradients from underflowing or overflowing in fp16


@dataclass(frozen=True)
class _Result:
    loss: Tensor
    input_gradients: Tensor  # (tokens, hidden) of the document with targets
    weight_norms: Tensor  # of this rank's shard of each weight's gradient
    leak: bool


class Probe:
    def __init__(
        self, model: ParallelModel, dtype: torch.dtype, micro_batch_tokens: int, media: MediaSample | None = None
    ) -> None:
        network: Network = model.network
        world = model.world
        self._model, self._network, self._world, self._device = model, network, world, world.device
        uses_tf32 = dtype == torch.float32 and world.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32
        self._tolerance = _TOLERANCE[torch.float16 if uses_tf32 else dtype]  # TF32 has the digits of fp16
        # The compiler tunes its GPU kernels for the first batch that it sees, so that one has a realistic size.
        self._compile_tokens = min(micro_batch_tokens, 4096) if is_gpu(world.device) else 0
        self._has_dropout = bool(world.all_reduce_max([bool(network.random_settings())])[0])  # on any stage
        random_ids = np.random.default_rng(0).integers
        self._before, self._scored, self._after = (
            random_ids(*network.ordinary_ids, min(length, network.longest_document)) for length in (19, 13, 5)
        )
        self._media = media
        if media:
            network.longest_document = max(network.longest_document, len(media.ids) + len(self._before))

    @cached_property
    def reference(self) -> _Result:
        try:
            result = self._forward_backward(Kernels(), training=not self._has_dropout)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            if not self._network.sharding.splits_the_model or isinstance(error, _SYSTEM_ERRORS):
                raise
            raise InputError(
                f"this model fails once it is split, even on one short text: {first_line(error)}. Write a "
                "layout.tensor_plan that suits it, or set the tensor, pipeline and expert axes to 1"
            ) from error
        if result.input_gradients[-1].nan_to_num().any():
            raise InputError(
                "this model's predictions depend on later tokens, so it would learn to copy them; "
                "an encoder needs model.overrides.is_decoder=true"
            )
        return result

    def failure(self, kernels: Kernels) -> str | None:
        """Why `kernels` fail the comparison with the reference, or None if they pass. A kernel may also raise."""
        reference, actual = self.reference, self._forward_backward(kernels, training=not self._has_dropout)
        reason = self._difference(reference, actual, kernels)
        (on_any_rank,) = self._world.all_reduce_max([reason is not None])
        if not on_any_rank and self._has_dropout and (kernels.flash or kernels.compile):
            self._forward_backward(kernels, training=True)  # with dropout, it can only be checked that they run
        return reason if on_any_rank else self._difference_without_gradients(kernels)

    @torch.no_grad()
    def _difference_without_gradients(self, kernels: Kernels) -> str | None:
        """Evaluation takes a different code path from training, so it is checked now and cannot fail mid-run."""
        with self._trial(), self._mode(training=False):
            batch = self._batch(self._documents(kernels), kernels).to(self._device)
            (result,) = self._model.runner([batch], _loss, None, trial=True)
        factor = torch.full((), _LOSS_SCALE / len(batch.target_ids), device=self._device)
        loss = self._world.all_reduce_sum(factor * (result[0] if result else 0))
        if not (error := float(_relative_error(loss[None], self.reference.loss))) <= self._tolerance:
            return f"without gradients, its loss differs from transformers' eager code by {error:.1%}"
        return None

    def _difference(self, reference: _Result, actual: _Result, kernels: Kernels) -> str | None:
        if not read_or_assume(bool(reference.input_gradients.isfinite().all()), True):
            return "the gradients of transformers' eager code are not finite, so nothing can be checked"
        if actual.leak:
            return "its documents see each other"
        # Take the median, because in half precision an MoE may route a few tokens to other experts.
        text = slice(-len(self._scored), -1)  # placeholders get no gradient
        per_token = _relative_error(actual.input_gradients[text], reference.input_gradients[text]).median()
        errors = [
            per_token,
            _relative_error(actual.loss, reference.loss),
            _relative_error(actual.weight_norms, reference.weight_norms),
        ]
        if not (worst := float(torch.stack(errors).max())) <= (_FP8_TOLERANCE if kernels.fp8 else self._tolerance):
            return f"the result differs from transformers' eager code by {worst:.1%}"
        return None

    @torch.no_grad()
    def logit_rule(self) -> LogitRule:
        """Measure what the model does to its logits, by making its output layer return known values.

        The config is not enough: model families name their scales and soft caps differently, or do more.
        """
        if not (vocabulary := self._network.vocabulary):
            raise NotImplementedError("its output layer is not a plain linear one")
        layer = self._network.model.get_output_embeddings()
        batch = self._batch([(self._scored[:2], 1.0)], Kernels(), with_media=False).to(self._device)
        known = torch.linspace(-60, 60, 2 * vocabulary, device=self._device).view(1, 2, -1)
        tiny, huge = 2.0**-12, 2.0**40
        known[0, 0, 0], known[0, 1, -1] = tiny, huge
        self._network.use(Kernels())
        with self._trial(), self._mode(training=False), intercepted(layer, lambda hidden: known.clone()) as calls:
            (result,) = self._model.runner([batch], _logits, None, trial=True)
        measured = [-math.inf] * 3  # only a pipeline's last stage sees logits
        if result and len(calls) == 1 and (logits := result[0]).shape == known.shape:
            stated_cap = getattr(self._network.model.config.get_text_config(), "final_logit_softcapping", None)
            scale = read_or_assume(float(logits[0, 0, 0]) / tiny, 1.0)
            end = read_or_assume(float(logits[0, 1, -1]), stated_cap or huge)
            rule = LogitRule(1.0 if abs(scale - 1) < 1e-6 else scale, end if end < huge * scale / 2 else None)
            matches = read_or_assume(torch.allclose(rule(known), logits, rtol=1e-5, atol=1e-5), True)
            measured = [float(matches), rule.scale, rule.cap or 0.0]
        is_match, scale, cap = self._world.all_reduce_max_float(measured)
        if is_match <= 0:
            raise NotImplementedError("it does more to its logits than scale or cap them")
        return LogitRule(scale, cap or None)

    def _forward_backward(self, kernels: Kernels, training: bool) -> _Result:
        tokens = max(self._compile_tokens * kernels.compile, _RECURRENCE_TOKENS * bool(kernels.fused_mixing))
        copies = max(2, tokens // len(self._scored))
        documents = self._documents(kernels, copies)
        if self._network.has_media:  # a tower may take far more memory for a document than its tokens do
            padding = [(self._scored, 0.0)] * copies * (kernels.compile and kernels.batch_format == "packed")
            documents = self._documents(kernels) + padding
        weights = [weight for weight in self._model.weights.values() if weight.requires_grad]
        with self._trial():
            self._network.use(kernels)  # first, because they decide how a batch is split across ranks
            on_host = self._batch(documents, kernels)
            batch = on_host.to(self._device)
            factor = torch.full((), _LOSS_SCALE / len(batch.target_ids), device=self._device)
            with self._mode(training), self._embedding_offsets() as offsets:
                (result,) = self._model.runner([batch], _loss, factor, trial=True)
            norms = [0.0 if w.grad is None else float(local_part(w.grad).norm()) for w in weights]

        # Ranks that split the micro-batch each hold a part. Data-parallel ranks add copies, as for the reference.
        loss = self._world.all_reduce_sum(factor * (result[0] if result else 0))
        gradient = torch.zeros(batch.input_ids.numel(), offsets[0].shape[-1], device=self._device)
        if (local_gradient := offsets[0].grad) is not None:
            gradient[batch.part.places[batch.part.rank] if batch.part else ...] = local_gradient.flatten(0, -2).float()
        parts = self._world.all_reduce_sum(gradient)[on_host.attention_mask.flatten()].split(list(batch.lengths))
        target_weights = [weight for _, weight in documents] + [0.0] * batch.fillers
        scored = [part for part, weight in zip(parts, target_weights, strict=True) if weight]
        leak = any(part.nan_to_num().any() for part, weight in zip(parts, target_weights, strict=True) if not weight)
        return _Result(loss[None], torch.stack(scored).sum(0), loss.new_tensor([*norms, 0.0]), leak)

    def _documents(self, kernels: Kernels, copies: int = 1) -> list[tuple[np.ndarray, float]]:
        """Token ids, each with the weight of its targets."""
        if kernels.batch_format == "single":
            return [(self._scored, 1.0)]
        return [(self._before, 0.0), *[(self._scored, 1.0)] * copies, (self._after, 0.0)]

    def _batch(self, documents: list[tuple[np.ndarray, float]], kernels: Kernels, with_media: bool = True) -> Batch:
        weighted = [(ids, (np.arange(len(ids)) > 0) * weight) for ids, weight in documents]
        # The scored document has the same media in every format.
        media, seeds = self._media if with_media else None, [0] if len(documents) == 1 else [1, 0, 2]
        for index, (ids, weights) in enumerate(weighted[: len(seeds)] if media else ()):
            weighted[index] = np.append(media.ids, ids), np.append(np.zeros(len(media.ids)), weights)  # type: ignore[union-attr]
        sharding, longest = self._network.sharding, self._network.longest_document
        multiple = kernels.token_multiple * sharding.token_multiple
        batch = collate(weighted, kernels.batch_format, multiple=multiple, longest=longest)
        if media:
            return media.add_to(batch, seeds)
        if kernels.batch_format != "packed":
            return batch
        # Only pairs of copies may count as a shared prefix, or the compiler would tune for a tiny micro-batch.
        pairs = torch.from_numpy(np.repeat(np.arange(1, len(batch.lengths) + 1) // 2, batch.lengths))
        divided = sharding.divide(replace(batch, input_ids=batch.input_ids + (pairs << 32)))
        return replace(divided, input_ids=batch.input_ids)

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """Clear all gradients after the block. If it raises on one rank, raise on all of them."""
        failure: list[Any] = [None]
        try:
            yield
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and self._world.size > 1:
                raise  # the other ranks may be waiting in a collective
            failure[0] = error
        finally:
            self._model.zero_grad()
        world = self._world
        first_failed = -world.all_reduce_max([-world.rank if failure[0] else -world.size])[0]
        if first_failed < world.size and world.size > 1:
            message = [failure[0] and first_line(failure[0]), isinstance(failure[0], InputError)]
            torch.distributed.broadcast_object_list(message, first_failed, world.group)
            if world.rank != first_failed:
                failure[0] = (InputError if message[1] else NotImplementedError)(message[0])
        if failure[0]:
            raise failure.pop()

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        self._network.train(training)
        try:
            yield
        finally:
            self._network.train()

    @contextmanager
    def _embedding_offsets(self) -> Iterator[list[Tensor]]:
        """Add zeros to the token embeddings, to read their gradient even if the embedding layer is frozen."""
        offsets: list[Tensor] = []

        def add_offset(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            offsets.append(torch.zeros_like(output, requires_grad=True))
            return output + offsets[-1]

        with self._network.model.get_input_embeddings().register_forward_hook(add_offset):
            yield offsets


def _loss(batch: Batch, head: Head) -> tuple[Tensor, None]:
    return head.cross_entropy(batch.target_weights)[0], None


def _logits(batch: Batch, head: Any) -> tuple[Tensor, None]:
    return head.logits.float(), None


def _relative_error(actual: Tensor, reference: Tensor) -> Tensor:
    return (actual - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-20)
