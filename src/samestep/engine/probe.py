"""Tiny trial passes on the real model, in its real placement.

One document is run alone on the plain path. A candidate runs it between two others that have no
targets, and must give the same loss and gradients. The gradient that reaches those neighbours must
be exactly 0: unlike a comparison of outputs, that finds a leak however small, in any precision.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.data.collate import collate
from samestep.errors import InputError
from samestep.kernels.cross_entropy import LogitRule
from samestep.mesh import local_part
from samestep.models.network import Kernels, Network, intercepted
from samestep.models.structure import random_settings
from samestep.types import Batch, Placement

# Relative errors. They tell a wrong kernel from a rounded one, and are no promise of accuracy.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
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
    ) -> None:
        """The compiler tunes its kernels for the first batch that it sees, so that one has `compile_tokens`."""
        self._network, self._placement, self._device = network, placement, device
        self._tolerance, self._compile_tokens = _TOLERANCE[dtype], compile_tokens
        self._random = bool(random_settings(network.model))
        vocabulary = network.model.config.get_text_config().vocab_size
        draw = np.random.default_rng(0).integers
        # Special tokens, such as an image's placeholder, sit at the ends of a vocabulary.
        self._before, self._subject, self._after = (
            draw(vocabulary // 4, max(1, vocabulary // 2), min(length, network.longest_document))
            for length in (19, 13, 5)
        )

    @cached_property
    def reference(self) -> _Seen:
        seen = self._observe(Kernels(), training=not self._random)
        if seen.input_gradients[-1].nan_to_num().any():
            raise InputError(
                "this model's predictions depend on later tokens, so it would learn to copy them; "
                "an encoder needs model.overrides.is_decoder=true"
            )
        return seen

    def objection(self, kernels: Kernels) -> str | None:
        """Why `kernels` cannot stand in for the plain path, if they cannot. May raise."""
        reference, seen = self.reference, self._observe(kernels, training=not self._random)
        if not reference.input_gradients.isfinite().all():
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
        if not (worst := float(torch.stack(errors).max())) <= self._tolerance:
            return f"the result differs from the plain path's by {worst:.1%}"
        if self._random and (kernels.flash or kernels.compile):
            self._observe(kernels, training=True)  # nothing to compare with, but it has to run
        return None

    @torch.no_grad()
    def logit_rule(self) -> LogitRule:
        """Measure what the model does after its output layer, by having that layer answer known numbers.

        The config would not do: families name their scales and caps differently, or do more.
        """
        layer = self._network.model.get_output_embeddings()
        if type(layer) is not nn.Linear:
            raise NotImplementedError("its output layer is not a plain linear one")
        batch = self._batch([(self._subject[:2], 1.0)], Kernels())
        known = torch.linspace(-60, 60, 2 * layer.out_features, device=self._device).view(1, 2, -1)
        tiny, huge = 2.0**-12, 2.0**40
        known[0, 0, 0], known[0, 1, -1] = tiny, huge
        self._network.use(Kernels())
        try:
            with self._mode(training=False), intercepted(layer, lambda hidden: known.clone()) as seen:
                logits = self._network(batch, lambda head: head.logits).float()
        finally:
            self._placement.refresh()
        if len(seen) == 1 and logits.shape == known.shape:
            scale, end = float(logits[0, 0, 0]) / tiny, float(logits[0, 1, -1])
            rule = LogitRule(1.0 if abs(scale - 1) < 1e-6 else scale, end if end < huge * scale / 2 else None)
            if torch.allclose(rule(known), logits, rtol=1e-5, atol=1e-5):
                return rule
        raise NotImplementedError("it does more to its logits than scale or cap them")

    def _observe(self, kernels: Kernels, training: bool) -> _Seen:
        copies = max(1, self._compile_tokens // len(self._subject)) if kernels.compile else 1
        documents = [(self._subject, 1.0)]
        if kernels.form != "single":
            documents = [(self._before, 0.0), *documents * copies, (self._after, 0.0)]
        batch = self._batch(documents, kernels)
        factor = torch.full((), _LOSS_SCALE / len(batch.target_ids), device=self._device)
        weights = [weight for weight in self._placement.weights.values() if weight.requires_grad]
        try:
            self._network.use(kernels)
            self._placement.before_pass(last=True)
            with self._mode(training), self._watching_inputs() as nudges:
                loss = factor * self._network(batch, lambda head: head.cross_entropy(batch.target_weights)[0], factor)
                loss.backward()
            norms = [loss.new_zeros(()) if w.grad is None else local_part(w.grad).norm() for w in weights]
        finally:
            for weight in weights:
                weight.grad = None
            self._placement.refresh()

        gradient = nudges[0].grad
        assert gradient is not None
        parts = gradient.float().reshape(*batch.input_ids.shape, -1)[batch.attention_mask].split(list(batch.lengths))
        subjects = [part for part, (_, weight) in zip(parts, documents, strict=True) if weight]
        leak = any(part.nan_to_num().any() for part, (_, weight) in zip(parts, documents, strict=True) if not weight)
        return _Seen(loss.detach()[None], torch.stack(subjects).sum(0), torch.stack([*norms, loss.new_zeros(())]), leak)

    def _batch(self, documents: list[tuple[np.ndarray, float]], kernels: Kernels) -> Batch:
        weighted = [(ids, (np.arange(len(ids)) > 0) * weight) for ids, weight in documents]
        return collate(weighted, kernels.form).map(lambda tensor: tensor.to(self._device))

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


def _error(seen: Tensor, reference: Tensor) -> Tensor:
    return (seen - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-20)
