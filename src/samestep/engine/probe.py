"""Tiny trial passes on the real model, in its real placement.

One document is run alone on the plain path. A candidate runs it between two others that have no
targets, and must give the same loss and gradients. The gradient that reaches those neighbours must
be exactly 0: unlike a comparison of outputs, that finds a leak however small, in any precision.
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
from samestep.distributed import World, local_part
from samestep.errors import InputError, first_line
from samestep.kernels.cross_entropy import LogitRule
from samestep.models.network import Kernels, Network, intercepted
from samestep.models.structure import random_settings
from samestep.null_gpu import read_or_assume
from samestep.parallel.sequential import SequentialRunner
from samestep.types import Batch, Head, Placement, Runner

# Relative errors. They tell a wrong kernel from a rounded one, and are no promise of accuracy.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
_FP8_TOLERANCE = 0.6  # against the plain path in bf16
_NOT_THE_MODEL = (torch.OutOfMemoryError, torch.distributed.DistError)
_LOSS_SCALE = 16.0  # keeps the gradients clear of both ends of fp16's range


@dataclass(frozen=True)
class _Seen:
    loss: Tensor
    input_gradients: Tensor  # (tokens, hidden) of the document with targets
    weight_norms: Tensor  # of this rank's part of each weight's gradient
    leak: bool


class Probe:
    def __init__(
        self,
        network: Network,
        placement: Placement,
        device: torch.device,
        dtype: torch.dtype,
        compile_tokens: int,
        runner: Runner | None = None,
        world: World | None = None,
    ) -> None:
        """The compiler tunes its kernels for the first batch that it sees, so that one has `compile_tokens`."""
        self._network, self._placement, self._device = network, placement, device
        self._run, self._world = runner or SequentialRunner(network, placement), world or World(device)
        self._tolerance, self._compile_tokens = _TOLERANCE[dtype], compile_tokens
        self._random = bool(self._world.all_reduce_max([bool(random_settings(network.model))])[0])  # on any stage
        draw = np.random.default_rng(0).integers
        self._before, self._subject, self._after = (
            draw(*network.ordinary_ids, min(length, network.longest_document)) for length in (19, 13, 5)
        )

    @cached_property
    def reference(self) -> _Seen:
        try:
            seen = self._observe(Kernels(), training=not self._random)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            if not self._network.spread.splits_the_model or isinstance(error, _NOT_THE_MODEL):
                raise
            raise InputError(
                f"this model fails once it is split, even on one short text: {first_line(error)}. Write a "
                "layout.tensor_plan that suits it, or set the tensor, pipeline and expert axes to 1"
            ) from error
        if seen.input_gradients[-1].nan_to_num().any():
            raise InputError(
                "this model's predictions depend on later tokens, so it would learn to copy them; "
                "an encoder needs model.overrides.is_decoder=true"
            )
        return seen

    def objection(self, kernels: Kernels) -> str | None:
        """Why `kernels` cannot stand in for the plain path, if they cannot. May raise."""
        reason = self._difference(self.reference, self._observe(kernels, training=not self._random), kernels)
        (anyone,) = self._world.all_reduce_max([reason is not None])
        if not anyone and self._random and (kernels.flash or kernels.compile):
            self._observe(kernels, training=True)  # nothing to compare with, but it has to run
        return reason if anyone else self._difference_without_gradients(kernels)

    @torch.no_grad()
    def _difference_without_gradients(self, kernels: Kernels) -> str | None:
        """An evaluation takes other code than training does, and must not be the first to run it."""
        documents = [(self._subject, 1.0)]
        if kernels.form != "single":
            documents = [(self._before, 0.0), *documents, (self._after, 0.0)]
        with self._trying(), self._mode(training=False):
            batch = self._moved(self._batch(documents, kernels))
            (result,) = self._run([batch], _loss, None, trial=True)
        factor = torch.full((), _LOSS_SCALE / len(batch.target_ids), device=self._device)
        loss = self._world.all_reduce_sum(factor * (result[0] if result else 0))
        if not (error := float(_error(loss[None], self.reference.loss))) <= self._tolerance:
            return f"without gradients, its loss differs from the plain path's by {error:.1%}"
        return None

    def _difference(self, reference: _Seen, seen: _Seen, kernels: Kernels) -> str | None:
        if not read_or_assume(bool(reference.input_gradients.isfinite().all()), True):
            return "the plain path's gradients are not finite, so nothing can be checked"
        if seen.leak:
            return "its documents see each other"
        # The median, since in half precision an MoE may send the odd token to another expert.
        per_token = _error(seen.input_gradients[:-1], reference.input_gradients[:-1]).median()
        errors = [
            per_token,
            _error(seen.loss, reference.loss),
            _error(seen.weight_norms, reference.weight_norms),
        ]
        if not (worst := float(torch.stack(errors).max())) <= (_FP8_TOLERANCE if kernels.fp8 else self._tolerance):
            return f"the result differs from the plain path's by {worst:.1%}"
        return None

    @torch.no_grad()
    def logit_rule(self) -> LogitRule:
        """Measure what the model does after its output layer, by having that layer answer known numbers.

        The config would not do: families name their scales and caps differently, or do more.
        """
        if not (vocabulary := self._network.vocabulary):
            raise NotImplementedError("its output layer is not a plain linear one")
        layer = self._network.model.get_output_embeddings()
        batch = self._moved(self._batch([(self._subject[:2], 1.0)], Kernels()))
        known = torch.linspace(-60, 60, 2 * vocabulary, device=self._device).view(1, 2, -1)
        tiny, huge = 2.0**-12, 2.0**40
        known[0, 0, 0], known[0, 1, -1] = tiny, huge
        self._network.use(Kernels())
        with self._trying(), self._mode(training=False), intercepted(layer, lambda hidden: known.clone()) as seen:
            (result,) = self._run([batch], _logits, None, trial=True)
        found = [-math.inf] * 3  # only a pipeline's last stage sees logits
        if result and len(seen) == 1 and (logits := result[0]).shape == known.shape:
            stated_cap = getattr(self._network.model.config.get_text_config(), "final_logit_softcapping", None)
            scale = read_or_assume(float(logits[0, 0, 0]) / tiny, 1.0)
            end = read_or_assume(float(logits[0, 1, -1]), stated_cap or huge)
            rule = LogitRule(1.0 if abs(scale - 1) < 1e-6 else scale, end if end < huge * scale / 2 else None)
            matches = read_or_assume(torch.allclose(rule(known), logits, rtol=1e-5, atol=1e-5), True)
            found = [float(matches), rule.scale, rule.cap or 0.0]
        fits, scale, cap = self._world.all_reduce_max_float(found)
        if fits <= 0:
            raise NotImplementedError("it does more to its logits than scale or cap them")
        return LogitRule(scale, cap or None)

    def _observe(self, kernels: Kernels, training: bool) -> _Seen:
        copies = max(2, self._compile_tokens // len(self._subject)) if kernels.compile else 2
        documents = [(self._subject, 1.0)]
        if kernels.form != "single":
            documents = [(self._before, 0.0), *documents * copies, (self._after, 0.0)]
        weights = [weight for weight in self._placement.weights.values() if weight.requires_grad]
        with self._trying():
            self._network.use(kernels)  # first, since how a batch is divided depends on them
            on_host = self._batch(documents, kernels)
            batch = self._moved(on_host)
            factor = torch.full((), _LOSS_SCALE / len(batch.target_ids), device=self._device)
            with self._mode(training), self._watching_inputs() as nudges:
                (result,) = self._run([batch], _loss, factor, trial=True)
            norms = [0.0 if w.grad is None else float(local_part(w.grad).norm()) for w in weights]

        # The ranks that share the pass each have a part of these. The others add copies, on any kernels alike.
        loss = self._world.all_reduce_sum(factor * (result[0] if result else 0))
        gradient = torch.zeros(batch.input_ids.numel(), nudges[0].shape[-1], device=self._device)
        if (own := nudges[0].grad) is not None:
            gradient[batch.part.places[batch.part.rank] if batch.part else ...] = own.flatten(0, -2).float()
        parts = self._world.all_reduce_sum(gradient)[on_host.attention_mask.flatten()].split(list(batch.lengths))
        counts = [weight for _, weight in documents] + [0.0] * batch.fillers
        subjects = [part for part, counted in zip(parts, counts, strict=True) if counted]
        leak = any(part.nan_to_num().any() for part, counted in zip(parts, counts, strict=True) if not counted)
        return _Seen(loss[None], torch.stack(subjects).sum(0), loss.new_tensor([*norms, 0.0]), leak)

    def _batch(self, documents: list[tuple[np.ndarray, float]], kernels: Kernels) -> Batch:
        weighted = [(ids, (np.arange(len(ids)) > 0) * weight) for ids, weight in documents]
        spread, longest = self._network.spread, self._network.longest_document
        multiple = kernels.token_multiple * spread.token_multiple
        batch = collate(weighted, kernels.form, multiple=multiple, longest=longest)
        if kernels.form != "packed":
            return batch
        # Copies share their tokens in pairs only. If all did, the compiler would tune for a tiny micro-batch.
        pairs = torch.from_numpy(np.repeat(np.arange(1, len(batch.lengths) + 1) // 2, batch.lengths))
        divided = spread.divide(replace(batch, input_ids=batch.input_ids + (pairs << 32)))
        return replace(divided, input_ids=batch.input_ids)

    def _moved(self, batch: Batch) -> Batch:
        return batch.map(lambda tensor: tensor.to(self._device))

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """Leaves no gradient behind. If the block raises on one pipeline stage, it does on all ranks."""
        failure: list[Any] = [None]
        try:
            yield
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and self._world.size > 1:
                raise  # the others may be inside a collective
            failure[0] = error
        finally:
            for weight in (*self._placement.weights.values(), *self._network.parameters()):
                weight.grad = None
            self._placement.refresh()
        (teller,) = self._world.all_reduce_max([self._world.size - self._world.rank if failure[0] else 0])
        if teller and self._world.size > 1:
            said = [failure[0] and first_line(failure[0]), isinstance(failure[0], InputError)]
            torch.distributed.broadcast_object_list(said, self._world.size - teller, self._world.group)
            if self._world.size - self._world.rank != teller:
                failure[0] = (InputError if said[1] else NotImplementedError)(said[0])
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
    def _watching_inputs(self) -> Iterator[list[Tensor]]:
        """Adds zeros to the token embeddings. Their gradient is the embeddings', frozen or not."""
        nudges: list[Tensor] = []

        def nudge(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            nudges.append(torch.zeros_like(output, requires_grad=True))
            return output + nudges[-1]

        with self._network.model.get_input_embeddings().register_forward_hook(nudge):
            yield nudges


def _loss(batch: Batch, head: Head) -> tuple[Tensor, None]:
    return head.cross_entropy(batch.target_weights)[0], None


def _logits(batch: Batch, head: Any) -> tuple[Tensor, None]:
    return head.logits.float(), None


def _error(seen: Tensor, reference: Tensor) -> Tensor:
    return (seen - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-20)
