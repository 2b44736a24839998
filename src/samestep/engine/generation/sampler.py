"""Choosing each sample's next token as a `Sampling` says, and noticing where an answer ends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.engine.generation.samples import Sample, upload
from samestep.kernels.sampling import draw, penalize_repeats, sampling_logprobs
from samestep.types import Sampling

_STOP_STRING_MARGIN = 4  # tokens, since the text of the first few may depend on those before them


class Sampler:
    def __init__(self, sampling: Sampling, device: torch.device) -> None:
        self._sampling, self._device = sampling, device
        self._suppressed = upload(sorted(sampling.suppressed), device)
        self._suppressed_first = upload(sorted(sampling.suppressed | sampling.suppressed_first), device)
        self._stop_window = max((len(stop.encode()) for stop in sampling.stop_strings), default=0) + _STOP_STRING_MARGIN
        # For the repetition penalty, a mask over the vocabulary. It is on the device, since the host reads tokens late.
        self._seen: dict[Sample, Tensor] = {}

    def draw(self, samples: Sequence[Sample], logits: Tensor) -> Tensor:
        """The tokens and their log-probabilities, as two rows. All of `samples` are at their first token, or none."""
        sampling, suppressed = self._sampling, self._suppressed if samples[0].drawn else self._suppressed_first
        raw = logits
        seen = None if sampling.repetition_penalty == 1 else self._seen_tokens(samples, logits.shape[1])
        if seen is not None:
            logits = penalize_repeats(logits, seen, sampling.repetition_penalty)
        if len(suppressed):
            logits = logits.index_fill(1, suppressed, -torch.inf)
        keys, positions = upload([[s.key for s in samples], [s.length for s in samples]], self._device)
        tokens, logprobs = draw(logits, keys, positions, sampling.temperature, sampling.top_p, sampling.top_k)
        if sampling.raw_logprobs and (logits is not raw or sampling.top_p < 1 or sampling.top_k):
            logprobs = sampling_logprobs(raw, sampling.temperature).gather(1, tokens[:, None])[:, 0]
        if seen is not None:
            self._seen = {sample: mask for sample, mask in self._seen.items() if not sample.is_finished}
            self._seen.update(zip(samples, seen.scatter_(1, tokens[:, None], True), strict=True))
        return torch.stack([tokens.float(), logprobs])  # fp32 is exact for ids below 2 ** 24

    def append(self, sample: Sample, token: int, logprob: float) -> None:
        """Add a token that the host has read, unless an earlier one has ended the answer."""
        if not sample.stopped:
            sample.tokens.append(token)
            sample.logprobs.append(logprob)
            sample.stopped = token in self._sampling.stop_tokens or self._ends_with_stop_string(sample)

    def _seen_tokens(self, samples: Sequence[Sample], vocabulary: int) -> Tensor:
        if samples[0].drawn:
            return torch.stack([self._seen[sample] for sample in samples])
        # A placeholder for an image may have an id that the output layer lacks.
        prompts = ({int(token) for token in sample.request.prompt if token < vocabulary} for sample in samples)
        indices = upload([row * vocabulary + token for row, ids in enumerate(prompts) for token in ids], self._device)
        seen = torch.zeros(len(samples) * vocabulary, dtype=torch.bool, device=self._device)
        return seen.index_fill_(0, indices, True).view(len(samples), vocabulary)

    def _ends_with_stop_string(self, sample: Sample) -> bool:
        if not self._sampling.stop_strings:
            return False
        decode: Any = self._sampling.decode
        end = decode(sample.tokens[-self._stop_window :])
        return any(stop in end and stop in decode(sample.tokens) for stop in self._sampling.stop_strings)
