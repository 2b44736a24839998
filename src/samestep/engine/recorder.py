"""Queues the metrics of steps while they are still on the device, and turns them into records."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from samestep.distributed import World
from samestep.engine.gauges import Gauges
from samestep.metrics import (
    CHECKSUM,
    CHECKSUM_RANGE,
    TOWER_FLOPS,
    MetricSums,
    largest_over_ranks,
    perplexity,
    read,
    strict,
)
from samestep.timers import IN_THE_MODEL, Span, Timers
from samestep.types import Progress, Record, StepData

_MAX_PENDING = 100
_MEAN_STEPS = 1000  # the window of the mean step time: long enough to include an evaluation and a checkpoint
_LOWER_IS_WORSE = ("accuracy_worst_rank", "model_share")


@dataclass(frozen=True)
class RunInfo:
    """The properties of a run from which throughput, MFU and the time left are computed."""

    flops: Callable[[int, int, int], float]  # of (tokens, targets, attended pairs); NaN if not known
    peak_tflops: float  # of one device
    total_steps: Callable[[], int]
    staged: bool  # whether the data has several stages


@dataclass(frozen=True)
class _PendingStep:
    fields: Record
    attended_pairs: int
    sums: MetricSums
    span: Span
    gauges: dict[str, float]


class Recorder:
    def __init__(self, world: World, timers: Timers, run: RunInfo, skipped_steps: int = 0) -> None:
        self._world, self._timers, self._run, self._skipped = world, timers, run, skipped_steps
        self._gauges = Gauges(world.device)
        self._pending: list[_PendingStep] = []
        self._steps, self._mean_step_s = 0, 0.0

    @property
    def should_read(self) -> bool:
        """On a CPU, reading does not stall a device, so every step is read at once."""
        return self._world.device.type == "cpu" or len(self._pending) >= _MAX_PENDING

    def add(self, before: Progress, data: StepData, lr: float, sums: MetricSums) -> None:
        fields = {"step": before.step + 1, "epoch": before.epoch, "lr": lr, **data.counts, **data.metrics}
        fields["tokens_seen"] = data.progress.tokens
        if self._run.staged:
            fields["stage"] = before.stage
        self._pending.append(
            _PendingStep(fields, data.attended_pairs, sums, self._timers.end_span(), self._gauges.read())
        )

    def read(self, world: World | None = None) -> list[Record]:
        """The one place where training waits for the device. Every rank gets the same records.

        Another thread passes a `world` with its own process group.
        """
        pending, self._pending, world = self._pending, [], world or self._world
        if not pending:
            return []
        totals, local = read([step.sums for step in pending], world)
        flipped = [_flip_signs(self._local_metrics(*pair)) for pair in zip(pending, local, strict=True)]
        worst = map(_flip_signs, largest_over_ranks(flipped, world))
        return [self._record(*parts) for parts in zip(pending, totals, worst, strict=True)]

    def _local_metrics(self, step: _PendingStep, values: Mapping[str, float]) -> dict[str, float]:
        spent = self._timers.read_span(step.span)
        seconds = sum(spent.values())
        return {
            "loss_worst_rank": values.get("loss", math.nan),
            "accuracy_worst_rank": values.get("accuracy", math.nan),
            "step_s": seconds if self._world.rank == 0 else math.nan,  # one clock, so that the steps add up
            "data_share": spent["data"] / seconds,
            "model_share": sum(spent[name] for name in (*IN_THE_MODEL, "sampling")) / seconds,
            **(_sampling_times(spent) if "answer_tokens" in step.fields else {}),
            **step.gauges,
        }

    def _record(self, step: _PendingStep, values: Mapping[str, float], worst: dict[str, float]) -> Record:
        record: Record = {"kind": "train", **step.fields, **values}
        if CHECKSUM in record:
            record[CHECKSUM] %= CHECKSUM_RANGE
        if record.pop("spike", False):
            record |= {"skipped": True, "spike": True}
        elif not math.isfinite(values["grad_norm"]):
            record["skipped"] = True
        self._skipped += record.get("skipped", False)
        per_token = values.get("loss_per_token", math.nan)
        derived = {"loss_per_token": per_token, "loss_per_document": math.nan, "perplexity": perplexity(per_token)}
        derived |= {"skipped_steps": self._skipped, **worst, **self._speeds(record, step, worst["step_s"])}
        if not math.isfinite(values["loss"]):  # some rank's loss is not finite, and a maximum would skip a NaN
            derived["loss_worst_rank"] = math.nan
        if math.isfinite(worst["allocator_retries"]):
            derived["allocator_retries"] = round(worst["allocator_retries"])
        return strict(record | {name: value for name, value in derived.items() if name not in record})

    def _speeds(self, record: Record, step: _PendingStep, seconds: float) -> dict[str, float]:
        run, devices, tokens = self._run, self._world.size, record["tokens"]
        flops = run.flops(tokens, record.get("target_tokens", 0), step.attended_pairs) + record.pop(TOWER_FLOPS, 0)
        tflops = flops / 1e12 / seconds / devices
        # The second step replaces the first, which includes the warm-up.
        self._mean_step_s += (seconds - self._mean_step_s) / min(max(1, self._steps), _MEAN_STEPS)
        self._steps += 1
        return {
            "tokens_per_s": tokens / seconds,
            "tokens_per_s_per_device": tokens / seconds / devices,
            **({} if tokens else {"rows_per_s": record["rows"] / seconds}),
            "tflops_per_device": tflops,
            "mfu": tflops / run.peak_tflops,
            "time_left_s": self._mean_step_s * max(0, run.total_steps() - record["step"]),
        }


def _sampling_times(spent: Mapping[str, float]) -> dict[str, float]:
    training = sum(spent[name] for name in IN_THE_MODEL)
    return {"sampling_s": spent["sampling"], "scoring_s": spent["scoring"], "training_s": training}


def _flip_signs(metrics: Mapping[str, float]) -> dict[str, float]:
    """Negate the metrics for which lower is worse, so that the maximum finds the worst. This is its own inverse."""
    return {name: -value if name in _LOWER_IS_WORSE else value for name, value in metrics.items()}
