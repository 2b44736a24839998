"""The loop of generation: continuous batching on each rank, with as little agreement between ranks as the layout needs.

The ranks of a tensor or pipeline group run the same prompts. All other ranks run different ones, those of a context
group too. Once the weights are gathered these are independent, unless they exchange tokens for their experts.
"""

import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from samestep.data.loader import Loader
from samestep.data.microbatch import nominal_ranks_for
from samestep.devices import planned_as
from samestep.engine import hardware
from samestep.engine.generation.cached_decoder import CachedDecoder
from samestep.engine.generation.packed_decoder import PackedDecoder
from samestep.engine.generation.sampler import Sampler
from samestep.engine.generation.samples import Capacity, Decoder, Group, Sample, gather_completions, samples_of, upload
from samestep.engine.generation.uncached_decoder import UncachedDecoder
from samestep.engine.parallel_model import ParallelModel
from samestep.errors import InputError
from samestep.models.architecture import position_limit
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
_COPIES_FOR_PENALTY = 3


def generate(
    model: ParallelModel,
    loader: Loader,
    requests: Sequence[GenerationRequest],
    sampling: Sampling,
    seed: int,
    between: Callable[[], None],
    batch_size: int | None = None,
) -> list[list[Completion]]:
    """See `samestep.types.Generator`. The model is in eval mode, and gradients are off.

    With a `batch_size`, the samples run in batches that depend on neither the ranks nor the free memory.
    """
    by_request = samples_of(requests, sampling, seed, position_limit(model.network.model.config))
    if to_run := [of_request for of_request in by_request if of_request and of_request[0].limit > 0]:
        longest = max(of_request[0].max_length for of_request in to_run)
        for batch in _batches_of_this_rank(model, to_run, batch_size):
            with _decoder_for(model, loader, sampling, longest, batch_size) as (decoder, in_lockstep):
                _Loop(model, decoder, sampling, _groups(decoder, batch), in_lockstep).run(between)
    return gather_completions(by_request, model.world)


@contextmanager
def _decoder_for(
    model: ParallelModel, loader: Loader, sampling: Sampling, longest: int, batch_size: int | None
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
    copies = _COPIES_OF_LOGITS[has_top_p] + _COPIES_FOR_PENALTY * (sampling.repetition_penalty != 1)
    limits = Capacity(
        bytes=sys.maxsize if batch_size else (free - needed * keep) * _CACHE_SHARE,
        sample_bytes=4 * copies * config.get_text_config(decoder=True).vocab_size,
        samples=batch_size or _MAX_SAMPLES[planned_as(world.device.type)],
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


def _batches_of_this_rank(
    model: ParallelModel, by_request: list[list[Sample]], batch_size: int | None
) -> list[list[list[Sample]]]:
    """Every rank gets equally many, and some may be empty. They take the requests in turn, the longest first."""
    rank, size = model.world.rank, model.world.size
    if mesh := model.mesh:
        rank, size = mesh.dp_rank * mesh.context.size + mesh.context.rank, mesh.dp_size * mesh.context.size
    count = size
    if batch_size:
        needed = sum(map(len, by_request)) / batch_size
        count = math.ceil(needed / nominal_ranks_for(needed)) * nominal_ranks_for(needed)
    ordered = sorted(by_request, key=lambda samples: -samples[0].max_length)
    batches = [ordered[number::count] for number in range(min(count, len(ordered)))]
    return [batches[first + rank] if first + rank < len(batches) else [] for first in range(0, len(batches), size)]


def _groups(decoder: Decoder, by_request: list[list[Sample]]) -> list[Group]:
    """Sorted with the longest last."""
    groups = []
    for samples in by_request:
        parts = -(-len(samples) // decoder.group_size(samples[0]))
        groups += [samples[part::parts] for part in range(parts)]
    return groups[::-1]


class _Loop:
    def __init__(
        self, model: ParallelModel, decoder: Decoder, sampling: Sampling, waiting: list[Group], in_lockstep: bool
    ) -> None:
        self._model, self._decoder, self._in_lockstep = model, decoder, in_lockstep
        self._device, self._waiting = model.world.device, waiting
        self._running: list[Sample] = []
        self._last_tokens = upload([], self._device)  # of the running samples
        self._unread: list[tuple[list[Sample], Tensor]] = []
        self._sampler = Sampler(sampling, self._device)

    def run(self, between: Callable[[], None]) -> None:
        passes = 1 if self._decoder.reads_every_token else _PASSES_PER_READ[planned_as(self._device.type)]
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
            tokens = self._record(samples, self._decoder.prefill(groups, partial(self._sampler.draw, samples)))
            self._running, self._last_tokens = self._running + samples, torch.cat([self._last_tokens, tokens])
        elif samples := self._running:
            drawn = self._decoder.step(samples, self._last_tokens, partial(self._sampler.draw, samples))
            self._last_tokens = self._record(samples, drawn)
        elif self._in_lockstep:
            self._decoder.idle()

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
        kept = [index for index, sample in enumerate(self._running) if not sample.is_finished]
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
            self._sampler.append(sample, token, logprob)
