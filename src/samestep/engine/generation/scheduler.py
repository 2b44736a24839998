"""The loop of generation: continuous batching on each rank, with as little agreement between ranks as the layout needs.

The ranks of a tensor or pipeline group run the same prompts. All other ranks run different ones, those of a context
group too. Once the weights are gathered these are independent, unless they exchange tokens for their experts.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from samestep.data.loader import Loader
from samestep.engine import hardware
from samestep.engine.generation.cached_decoder import CachedDecoder
from samestep.engine.generation.packed_decoder import PackedDecoder
from samestep.engine.generation.samples import Capacity, Decoder, Group, Sample, upload
from samestep.engine.generation.uncached_decoder import UncachedDecoder
from samestep.engine.parallel_model import ParallelModel
from samestep.errors import InputError
from samestep.kernels.sampling import draw
from samestep.models.architecture import position_limit
from samestep.schedule import derive_seed
from samestep.types import Completion, GenerationRequest, Sampling

log = logging.getLogger(__name__)

# The batch size beyond which matrix multiplications get no faster.
_MAX_SAMPLES = {"cuda": 1024, "mps": 128, "cpu": 128}
# Reading tokens waits for an accelerator, so it is done once in so many forward passes. A sample that has stopped
# keeps running until then.
_PASSES_PER_READ = {"cuda": 8, "mps": 8, "cpu": 1}
_WEIGHTS_SHARE = 0.75  # of the free memory, which the gathered weights may take
_CACHE_SHARE = 0.75  # of what is then left. The rest is for activations
_COPIES_OF_LOGITS = {False: 4, True: 8}  # in fp32, without and with top-p
_STOP_STRING_MARGIN = 4  # tokens, since the text of the first few may depend on those before them


def generate(
    model: ParallelModel,
    loader: Loader,
    requests: Sequence[GenerationRequest],
    sampling: Sampling,
    seed: int,
    between: Callable[[], None],
) -> list[list[Completion]]:
    """See `samestep.types.Generator`. The model is in eval mode, and gradients are off."""
    by_request = _samples_of(requests, sampling, seed, position_limit(model.network.model.config))
    samples = [sample for of_request in by_request for sample in of_request]
    if to_run := [of_request for of_request in by_request if of_request and of_request[0].limit > 0]:
        longest = max(of_request[0].max_length for of_request in to_run)
        with _decoder_for(model, loader, sampling, longest) as (decoder, in_lockstep):
            groups = _groups_of_this_rank(model, decoder, to_run)
            _Loop(model, decoder, sampling, groups, in_lockstep).run(between)
        local = [(sample.index, sample.tokens, sample.logprobs, sample.stopped) for sample in samples if sample.tokens]
        for of_rank in model.world.all_gather(local):
            for index, *result in of_rank:
                samples[index].tokens, samples[index].logprobs, samples[index].stopped = result  # type: ignore[assignment]
    return [[Completion(s.tokens, s.logprobs, s.stopped) for s in of_request] for of_request in by_request]


def _samples_of(
    requests: Sequence[GenerationRequest], sampling: Sampling, seed: int, positions: int | None
) -> list[list[Sample]]:
    by_request, count = [], 0
    for request in requests:
        tokens = len(request.prompt)
        limit = sampling.max_new_tokens if request.max_new_tokens is None else request.max_new_tokens
        if not tokens:
            raise InputError("the prompt is empty")
        if positions and tokens >= positions:
            raise InputError(f"the prompt has {tokens} tokens, and the model has {positions} positions")
        limit = min(limit, positions - tokens) if positions else limit
        numbers = range(request.first_sample, request.first_sample + request.samples)
        keys = (derive_seed(seed, "sample", int(sampling.step), int(request.row), number) for number in numbers)
        by_request.append([Sample(request, index, key, limit) for index, key in enumerate(keys, count)])
        count += request.samples
    return by_request


@contextmanager
def _decoder_for(
    model: ParallelModel, loader: Loader, sampling: Sampling, longest: int
) -> Iterator[tuple[Decoder, bool]]:
    """Yields the decoder, and whether all ranks have to run the same number of forward passes."""
    network, world, mesh = model.network, model.world, model.mesh
    least, needed = world.all_reduce_max_float([-hardware.free_bytes(world), model.placement.bytes_to_gather()])
    config, free = network.model.config, -least
    # An encoder runs for prompts only, so ranks could not stay in lockstep.
    keep = needed <= free * _WEIGHTS_SHARE or not needed or config.is_encoder_decoder
    if not keep:
        _warn_once(
            f"The full weights ({needed / 2**30:.1f} GiB) do not fit in the free memory, so generation gathers them "
            "again for each token, which is much slower. layout.tensor or layout.pipeline would divide them"
        )
    has_top_p = bool(sampling.temperature) and sampling.top_p < 1
    limits = Capacity(
        bytes=(free - needed * keep) * _CACHE_SHARE,
        sample_bytes=4 * _COPIES_OF_LOGITS[has_top_p] * config.get_text_config(decoder=True).vocab_size,
        samples=_MAX_SAMPLES[world.device.type],
        prompt_tokens=loader.batching.max_tokens // (mesh.context.size if mesh else 1),
    )
    in_lockstep = not keep or (mesh is not None and mesh.expert.size > 1)
    with ExitStack() as stack:
        stack.enter_context(model.placement.gathered(keep))
        if not network.has_media:
            stack.callback(setattr, network, "longest_document", network.longest_document)
            network.longest_document = max(network.longest_document, longest)
            if network.kernels.batch_format == "packed" and not network.hybrid:
                yield PackedDecoder(model, limits), in_lockstep
                return
        is_pipeline = mesh is not None and mesh.pipeline.size > 1
        if not is_pipeline:
            with network.unpacked():
                if (decoder := CachedDecoder(model, limits)).has_standard_cache():
                    yield decoder, in_lockstep
                    return
        if network.has_media:
            raise InputError(f"cannot generate from a {config.model_type}, which has a cache of its own kind")
        reason = "a pipeline has one only for models with attention alone" if is_pipeline else "it has no standard one"
        _warn_once(f"This model generates without a KV cache, which is much slower: {reason}")
        yield UncachedDecoder(model, loader, limits), in_lockstep


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _groups_of_this_rank(model: ParallelModel, decoder: Decoder, by_request: list[list[Sample]]) -> list[Group]:
    """Sorted with the longest last. The ranks take the requests in turn, in that order, so that their work is even."""
    rank, size = model.world.rank, model.world.size
    if mesh := model.mesh:
        rank, size = mesh.dp_rank * mesh.context.size + mesh.context.rank, mesh.dp_size * mesh.context.size
    groups = []
    for samples in sorted(by_request, key=lambda samples: -samples[0].max_length)[rank::size]:
        parts = -(-len(samples) // decoder.group_size(samples[0]))
        groups += [samples[part::parts] for part in range(parts)]
    return groups[::-1]


class _Loop:
    def __init__(
        self, model: ParallelModel, decoder: Decoder, sampling: Sampling, waiting: list[Group], in_lockstep: bool
    ) -> None:
        self._model, self._decoder, self._sampling, self._in_lockstep = model, decoder, sampling, in_lockstep
        self._device, self._waiting = model.world.device, waiting
        self._running: list[Sample] = []
        self._last_tokens = upload([], self._device)  # of the running samples
        self._unread: list[tuple[list[Sample], Tensor]] = []
        self._suppressed = upload(sorted(sampling.suppressed), self._device)
        self._suppressed_first = upload(sorted(sampling.suppressed | sampling.suppressed_first), self._device)
        self._stop_window = max((len(stop.encode()) for stop in sampling.stop_strings), default=0) + _STOP_STRING_MARGIN

    def run(self, between: Callable[[], None]) -> None:
        passes = 1 if self._decoder.reads_every_token else _PASSES_PER_READ[self._device.type]
        while self._model.world.all_reduce_max([bool(self._waiting or self._running)])[0]:
            between()
            for _ in range(passes):
                self._forward()
                self._drop_finished()
            self._read()
            self._drop_finished()

    def _forward(self) -> None:
        if groups := self._decoder.admit(self._waiting, self._running):
            samples = [sample for group in groups for sample in group]
            tokens = self._record(samples, self._decoder.prefill(groups, partial(self._draw, samples)))
            self._running, self._last_tokens = self._running + samples, torch.cat([self._last_tokens, tokens])
        elif samples := self._running:
            drawn = self._decoder.step(samples, self._last_tokens, partial(self._draw, samples))
            self._last_tokens = self._record(samples, drawn)
        elif self._in_lockstep:
            self._decoder.idle()

    def _draw(self, samples: list[Sample], logits: Tensor) -> Tensor:
        sampling, suppressed = self._sampling, self._suppressed if samples[0].drawn else self._suppressed_first
        if len(suppressed):
            logits = logits.index_fill(1, suppressed, -torch.inf)
        keys, positions = upload([[s.key for s in samples], [s.length for s in samples]], self._device)
        tokens, logprobs = draw(logits, keys, positions, sampling.temperature, sampling.top_p)
        return torch.stack([tokens.float(), logprobs])  # fp32 is exact for ids below 2 ** 24

    def _record(self, samples: list[Sample], drawn: Tensor | None) -> Tensor:
        """Returns the new tokens, which in a pipeline only the last stage had."""
        if drawn is None:
            drawn = torch.zeros(2, len(samples), device=self._device)
        if mesh := self._model.mesh:
            mesh.pipeline.all_reduce_(drawn)
        for sample in samples:
            sample.drawn += 1
        self._unread.append((samples, drawn))
        return drawn[0].long()

    def _drop_finished(self) -> None:
        kept = [index for index, s in enumerate(self._running) if not s.stopped and s.drawn < s.limit]
        if len(kept) < len(self._running):
            self._running = [self._running[index] for index in kept]
            self._last_tokens = self._last_tokens[upload(kept, self._device)]

    def _read(self) -> None:
        if not self._unread:
            return
        samples = [sample for of_pass, _ in self._unread for sample in of_pass]
        tokens, logprobs = torch.cat([drawn for _, drawn in self._unread], dim=1).tolist()
        self._unread.clear()
        for sample, token, logprob in zip(samples, map(int, tokens), logprobs, strict=True):
            if not sample.stopped:
                sample.tokens.append(token)
                sample.logprobs.append(logprob)
                sample.stopped = token in self._sampling.stop_tokens or self._ends_with_stop_string(sample)

    def _ends_with_stop_string(self, sample: Sample) -> bool:
        if not self._sampling.stop_strings:
            return False
        decode: Any = self._sampling.decode
        end = decode(sample.tokens[-self._stop_window :])
        return any(stop in end and stop in decode(sample.tokens) for stop in self._sampling.stop_strings)
