"""Choosing the micro-batch size, activation checkpointing and resharding of a run whose axes are given.

The planner's formulas rank the candidates by time and predict their memory. Trial micro-batches on the placed
model then correct that prediction. If memory runs out all the same, a single process retries with less.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product
from typing import Any

import numpy as np
import torch

from samestep.devices import is_gpu
from samestep.distributed import local_part
from samestep.engine import cuda_memory
from samestep.engine import layout as layouts
from samestep.engine.divisibility import resolve_degrees
from samestep.engine.engine import Engine, is_out_of_memory
from samestep.engine.layout import Layout
from samestep.errors import RunError, first_line
from samestep.planner import trial
from samestep.planner.cluster import GIB
from samestep.planner.job import Job, Sizes
from samestep.planner.memory import Memory, estimate, saved_per_token
from samestep.planner.timing import step_time
from samestep.types import Batch, MediaSample

log = logging.getLogger(__name__)

_TRIAL_ABOVE = 0.5  # of the usable memory. Below this share, the formula's error does not change the choice
_SMALL_TRIAL_SHARE, _MAX_SMALL_TRIAL_TOKENS = 0.05, 1024  # the share is of the usable memory, by formula
_ENOUGH_TRIALS = 4  # from then on, the first layout that is measured to fit is taken
_ADVICE = "lower data.seq_len, train a LoRA, set layout.offload or layout.swap_activations, or use more devices"
_BITWISE_SIZES = "train.micro_batch_tokens, train.micro_batch_rows or train.generation_batch_size"


@dataclass(frozen=True)
class Candidates:
    """The layouts that the config leaves open, sorted by the memory that they need, the most first."""

    job: Job
    sizes: Sizes
    layouts: list[Layout]

    @classmethod
    def of(cls, job: Job, sizes: Sizes) -> "Candidates":
        requested, workload = job.config.layout, job.workload(sizes.cost)
        base = layouts.base_layout(requested, resolve_degrees(requested, workload.processes), job.compile)
        options = product(layouts.reshard_options(requested, workload), layouts.micro_batch_sizes(requested, workload))
        variants = (replace(base, reshard=reshard, micro_batch_tokens=tokens) for reshard, tokens in options)
        levels = (layouts.checkpointing_levels(requested, variant, sizes.cost.layers) for variant in variants)
        return cls(job, sizes, list(chain.from_iterable(levels)))

    @property
    def usable_bytes(self) -> float:
        return self.job.cluster.usable_bytes

    def memory(self, layout: Layout, correction: float = 1.0) -> Memory:
        return estimate(self.job, self.sizes, layout, correction)[0]

    def by_formula(self) -> Layout:
        return self.fastest_within(lambda layout: self.memory(layout).total)

    def fastest_within(self, peak_of: Callable[[Layout], float]) -> Layout:
        """The fastest whose peak fits, or else the smallest."""
        if peak_of(self.layouts[0]) <= self.usable_bytes:  # it trades no speed for memory, so it is the fastest
            return self.layouts[0]
        fitting = [layout for layout in self._by_time if peak_of(layout) <= self.usable_bytes]
        return layouts.preferred(fitting) if fitting else self.layouts[-1]

    @cached_property
    def _by_time(self) -> list[Layout]:
        """A smaller micro-batch costs FSDP's traffic and launches, and checkpointing costs a forward pass."""
        return sorted(self.layouts, key=lambda layout: step_time(self.job, self.sizes, layout).total)


@dataclass(frozen=True)
class Prediction:
    """In bytes, for the rank that uses the most memory."""

    peak: float  # of the allocated memory, in a step whose micro-batches are full
    usable: float  # what `auto` plans with
    available: float  # beyond which the run fails

    def announce(self) -> None:
        log.info(f"Memory: a predicted peak of {self.peak / GIB:.2f} GiB, of {self.usable / GIB:.2f} GiB to plan with")
        if self.peak > self.available:
            log.warning(f"Full micro-batches are predicted not to fit in memory. {_ADVICE[0].upper()}{_ADVICE[1:]}")


class MemoryAutotuner:
    """Holds the layout that is in force, and changes it to fit the memory."""

    def __init__(
        self, layout: Layout, engine: Engine, longest_row: int, rows_per_rank: int, can_recompute: bool
    ) -> None:
        self.layout, self._engine, self._network, self._loader = layout, engine, engine.model.network, engine.loader
        self._longest_row, self._rows_per_rank, self._can_recompute = longest_row, rows_per_rank, can_recompute

    def by_trial(self, candidates: Candidates, media: MediaSample | None = None) -> Prediction | None:
        """Take the fastest candidate that a full-size trial shows to fit on every rank, or else the smallest.

        Each trial corrects the formula for the next choice, so one or two are usually enough.
        """
        engine = self._engine
        candidates = replace(candidates, layouts=list(filter(self._can_switch_to, candidates.layouts)))
        usable, on_gpu = candidates.usable_bytes, is_gpu(engine.world.device)
        tight = candidates.memory(candidates.layouts[0]).total > _TRIAL_ABOVE * usable
        if not on_gpu and not (tight and len(candidates.layouts) > 1):
            return None  # a CPU takes seconds for a trial
        correction = self._measure_correction(candidates) if tight else 1.0
        can_recover = on_gpu and engine.world.size == 1  # from running out of memory
        peaks: dict[Layout, float] = {}
        error = 0.0

        def predicted(layout: Layout) -> float:
            return peaks[layout] if layout in peaks else candidates.memory(layout, correction).total + error

        while (layout := engine.world.on_rank0(lambda: candidates.fastest_within(predicted))) not in peaks:
            if predicted(layout) > usable and not can_recover:  # the real micro-batches may be smaller, and fit
                peaks[layout] = predicted(layout)
                break
            self._use(layout)
            formula = candidates.memory(layout, correction)
            # The optimizer's state is not allocated yet.
            peaks[layout] = self._peak(candidates, media) + formula.optimizer
            error = peaks[layout] - formula.total
            if len(peaks) >= _ENOUGH_TRIALS and peaks[layout] <= usable:
                break
        self._use(layout)
        if not on_gpu:
            return Prediction(peaks[layout], usable, usable)
        (least,) = engine.world.all_reduce_max_float([-cuda_memory.available_bytes(engine.world.device)])
        torch.accelerator.empty_cache()
        return Prediction(peaks[layout], usable, -least)

    def on_oom(self, cause: str, can_split_again: bool) -> None:
        """Halve the micro-batches, or else checkpoint activations, or else offload them. Raises if all that is done."""
        layout, model = self.layout, self._engine.model
        if model.world.size > 1 or not can_split_again:  # the other ranks may be waiting in a collective
            advice = "lower layout.micro_batch_rows or layout.micro_batch_tokens"
            if model.in_lockstep:
                advice = f"lower layout.micro_batch_tokens from {layout.micro_batch_tokens}, or set "
                advice += "layout.recompute=full or layout.reshard=true"
            if layout.bitwise:
                advice = "set layout.recompute=full or layout.reshard=true, or use more devices"
            raise RunError(f"out of memory ({cause}); {advice}. The same command then goes on, with the same result")
        smaller: dict[str, Any] = {}
        if layout.micro_batch_tokens > self._longest_row > 0 and not layout.bitwise:
            smaller["micro_batch_tokens"] = max(self._longest_row, layout.micro_batch_tokens // 2)
        counts_rows = (layout.micro_batch_rows or not model.in_lockstep) and not layout.bitwise
        if counts_rows and (rows := min(self._rows_per_rank, layout.micro_batch_rows or math.inf)) > 1:
            smaller["micro_batch_rows"] = int(rows) // 2
        if smaller:
            self._use(replace(layout, **smaller))
            change = ", ".join(f"{key} {value}" for key, value in smaller.items())
        elif self._can_recompute and layout.recompute != "full":
            self._use(replace(layout, recompute="full", recompute_blocks=None))
            change = "recompute full"
        elif model.in_lockstep and is_gpu(model.world.device) and not layout.swap_activations:
            self._use(replace(layout, swap_activations=True))
            change = "swap_activations true"
        else:
            advice = _ADVICE if model.in_lockstep else "use shorter rows, freeze more weights, or use a larger device"
            tried = " and full activation checkpointing" * self._can_recompute
            if layout.bitwise:
                advice = f"lower {_BITWISE_SIZES}, which changes the recipe; or {advice}"
                raise RunError(f"out of memory, with the micro-batches of train.bitwise{tried} ({cause}); {advice}")
            raise RunError(f"out of memory, even with one row in a micro-batch{tried} ({cause}); {advice}")
        is_exact = model.in_lockstep or layout.bitwise
        unless = "" if is_exact else ", unless dropout, BatchNorm or the loss depends on the micro-batch"
        log.warning(f"Out of memory: taking the step again with {change}, which gives the same result{unless}")
        if is_gpu(model.world.device):
            torch.accelerator.empty_cache()

    def trial_batch(self, tokens: int) -> Batch:
        """Documents of the greatest length, with random ids. Every token that can be a target is one."""
        batch_format, longest = self._loader.batching.format, min(tokens, self._network.longest_document)
        if batch_format != "packed":  # padding counts towards a micro-batch's tokens
            tokens = longest * (tokens // longest if batch_format == "padded" else 1)
        low, high = self._network.ordinary_ids
        ids = np.random.default_rng(0).integers(low, high, tokens)
        documents = np.split(ids, range(longest, tokens, longest))
        return self._loader.batch([(document, np.arange(len(document)) > 0) for document in documents])

    def _media_trial_batch(self, tokens: int, max_rows: int | None, media: MediaSample | None) -> Batch:
        """As many documents with an image or a clip as fit. Without `media`, the network adds silence itself."""
        prefix, network = media.ids if media else np.zeros(0, np.int64), self._network
        rows = 1 if self._loader.batching.format == "single" else max(1, tokens // (len(prefix) + 2))
        rows = min(rows, max_rows or rows)
        network.longest_document = max(network.longest_document, len(prefix) + 2)
        text = max(2, min(tokens // rows, network.longest_document) - len(prefix))
        low, high = network.ordinary_ids
        ids = np.append(prefix, np.random.default_rng(0).integers(low, high, text))
        batch = self._loader.collate([(ids, np.arange(len(ids)) > len(prefix))] * rows)
        return self._loader.finish(media.add_to(batch, range(rows)) if media else batch)

    def _can_switch_to(self, layout: Layout) -> bool:
        """Resharding cannot change once the model is placed, and CUDA graphs rule out activation checkpointing."""
        breaks_graphs = self._network.kernels.cuda_graphs and layout.recompute != "none"
        return layout.reshard == self.layout.reshard and not breaks_graphs

    def _use(self, layout: Layout) -> None:
        self.layout = replace(layout, attention=self.layout.attention, fixed_tokens=self.layout.fixed_tokens)
        self._network.activation_policy = layout.activation_policy
        tokens = self.layout.fixed_tokens or layout.micro_batch_tokens
        self._loader.batching = replace(self._loader.batching, max_tokens=tokens, max_rows=layout.micro_batch_rows)

    def _measure_correction(self, candidates: Candidates) -> float:
        """The ratio of the activations that this model really saves to those that the formula expects.

        It is measured on small micro-batches before any large one runs, because a rank that ran out of memory
        inside a collective would leave the others waiting.
        """
        job, sizes, layout = candidates.job, candidates.sizes, candidates.layouts[0]
        by_formula = saved_per_token(job, sizes, layout, max(sizes.blocks_by_rank(layout))) / layout.context
        affordable = _SMALL_TRIAL_SHARE * candidates.usable_bytes / by_formula
        tokens = int(max(2, min(max(16, affordable), _MAX_SMALL_TRIAL_TOKENS, self._network.longest_document // 2)))
        tokens += -tokens % self._loader.batching.token_multiple
        short, long = self.trial_batch(tokens), self.trial_batch(2 * tokens)
        self._use(layout)
        try:
            measured = trial.saved_per_token(self._engine, short, long, layout.pipeline)
        except RuntimeError as error:
            self._reraise_unless_recoverable(error)
            return 1.0
        return self._engine.world.all_reduce_max_float([measured])[0] * layout.pipeline_chunks / by_formula

    def _peak(self, candidates: Candidates, media: MediaSample | None) -> float:
        """Measure the peak memory of full micro-batches in the current layout, as the maximum over the ranks."""
        job, tower, layout, engine = candidates.job, candidates.sizes.tower, self.layout, self._engine
        device = engine.world.device
        if is_gpu(device):
            before = torch.accelerator.memory_allocated()
        else:
            of_teacher = engine.teacher.model.weights.values() if engine.teacher else ()
            weights = map(local_part, {*engine.model.weights.values(), *self._network.parameters(), *of_teacher})
            before = sum(weight.nbytes for weight in weights if weight.device.type == device.type)
        # From the second round on, gradients are there beside the activations.
        count = min(job.micro_batches(layout).count, 2 * layout.pipeline)
        tokens = job.max_micro_batch_tokens(layout)
        if tower and job.runs_towers:  # a row may have several images
            rows = job.max_micro_batch_rows(layout) if tower.positions_per_row else None
            batch = self._media_trial_batch(tokens, rows, media)
        else:
            batch = self.trial_batch(tokens)
        try:
            peak: float = before + trial.peak_bytes(engine, batch, count)
        except RuntimeError as error:
            self._reraise_unless_recoverable(error)
            peak = job.cluster.device.memory_gib * GIB  # at least
        return engine.world.all_reduce_max_float([peak])[0]

    def _reraise_unless_recoverable(self, error: RuntimeError) -> None:
        if not is_out_of_memory(error):
            raise error
        if self._engine.world.size > 1:
            self.on_oom(first_line(error), can_split_again=False)  # which says what to set
