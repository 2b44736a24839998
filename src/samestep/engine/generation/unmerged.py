"""Generating with a peft adapter that is not merged into its base, such as one for prompt or prefix tuning.

Only peft knows how to feed such a model, so its `generate` runs the loop. The tokens are still chosen by `Sampler`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature, LogitsProcessorList, StoppingCriteriaList

from samestep.console import quiet_libraries
from samestep.distributed import World
from samestep.engine.generation.sampler import Sampler
from samestep.engine.generation.samples import Sample, gather_completions, samples_of
from samestep.models.architecture import position_limit
from samestep.types import Completion, GenerationRequest, Sampling


@dataclass(frozen=True)
class UnmergedGenerator:
    """Each rank has the full model, whose generation config is empty, and runs its samples one at a time."""

    model: Any
    world: World
    seed: int

    def generate(
        self, requests: Sequence[GenerationRequest], sampling: Sampling, between: Callable[[], None] = lambda: None
    ) -> list[list[Completion]]:
        """See `samestep.types.Generator`. `between` is called only between samples."""
        if positions := position_limit(self.model.config):
            positions -= getattr(self.model.active_peft_config, "num_virtual_tokens", 0)
        by_request = samples_of(requests, sampling, self.seed, positions)
        samples = [sample for of_request in by_request for sample in of_request if sample.limit > 0]
        sampler = Sampler(sampling, self.world.device)
        for index in range(self.world.rank, len(samples) + -len(samples) % self.world.size, self.world.size):
            between()
            if index < len(samples):
                self._complete(samples[index], sampler)
        return gather_completions(by_request, self.world)

    def _complete(self, sample: Sample, sampler: Sampler) -> None:
        def only_the_drawn_token(ids: Tensor, logits: Tensor) -> Tensor:
            (token,), (logprob,) = sampler.draw([sample], logits).tolist()
            sample.drawn += 1
            sampler.append(sample, int(token), logprob)
            return torch.full_like(logits, -torch.inf).index_fill_(1, ids.new_full((1,), int(token)), 0)

        def has_stopped(ids: Tensor, logits: Tensor) -> Tensor:
            return ids.new_full((1,), sample.stopped, dtype=torch.bool)

        request, ids = sample.request, torch.tensor([list(sample.request.prompt)])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs |= request.inputs() if request.inputs else {}
        with quiet_libraries():
            self.model.generate(
                **BatchFeature(inputs).to(device=self.world.device, dtype=self.model.dtype),
                max_new_tokens=sample.limit,
                logits_processor=LogitsProcessorList([only_the_drawn_token]),
                stopping_criteria=StoppingCriteriaList([has_stopped]),
            )
