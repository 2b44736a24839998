"""Steps whose figures are still on the device, and the records that they become."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from samestep.distributed import World
from samestep.engine.gauges import Gauges
from samestep.metrics import MetricSums, largest_over_ranks, perplexity, read, strict
from samestep.timers import IN_THE_MODEL, Stretch, Timers
from samestep.types import Progress, Record, StepData

_MOST_WAITING = 100
_PACE_STEPS = 1000  # that the pace remembers, roughly: enough to take in an evaluation and a checkpoint
_LOWER_IS_WORSE = ("accuracy_worst_rank", "model_share")


@dataclass(frozen=True)
class Work:
    """What the records have to know of the run."""

    flops: Callable[[int, int, int], float]  # of (tokens, targets, attended pairs); NaN if not known
    peak_tflops: float  # of one device
    total_steps: Callable[[], int]
    staged: bool


@dataclass(frozen=True)
class _Waiting:
    known: Record
    attended_pairs: int
    tally: MetricSums
    stretch: Stretch
    gauges: dict[str, float]


class Recorder:
    def __init__(self, world: World, timers: Timers, work: Work, skipped_steps: int = 0) -> None:
        self._world, self._timers, self._work, self._skipped = world, timers, work, skipped_steps
        self._gauges = Gauges(world.device)
        self._waiting: list[_Waiting] = []
        self._steps, self._pace = 0, 0.0

    @property
    def wants_reading(self) -> bool:
        """A CPU has no queue of work that reading would drain."""
        return self._world.device.type == "cpu" or len(self._waiting) >= _MOST_WAITING

    def add(self, before: Progress, data: StepData, lr: float, tally: MetricSums) -> None:
        known = {"step": before.step + 1, "epoch": before.epoch, "lr": lr, **data.counts}
        known["tokens_seen"] = data.progress.tokens
        if self._work.staged:
            known["stage"] = before.stage
        self._waiting.append(_Waiting(known, data.attended_pairs, tally, self._timers.cut(), self._gauges.read()))

    def read(self, world: World | None = None) -> list[Record]:
        """The one place where training waits for the device. Every rank gets the same records.

        Another thread passes a `world` with its own process group.
        """
        waiting, self._waiting, world = self._waiting, [], world or self._world
        if not waiting:
            return []
        everyones, own = read([step.tally for step in waiting], world)
        worst = largest_over_ranks([_turned(self._own(*pair)) for pair in zip(waiting, own, strict=True)], world)
        return [self._record(*parts) for parts in zip(waiting, everyones, map(_turned, worst), strict=True)]

    def _own(self, step: _Waiting, values: Mapping[str, float]) -> dict[str, float]:
        spent = self._timers.settle(step.stretch)
        seconds = sum(spent.values())
        return {
            "loss_worst_rank": values.get("loss", math.nan),
            "accuracy_worst_rank": values.get("accuracy", math.nan),
            "step_s": seconds if self._world.rank == 0 else math.nan,  # one clock, so that the steps add up
            "data_share": spent["data"] / seconds,
            "model_share": sum(spent[name] for name in IN_THE_MODEL) / seconds,
            **step.gauges,
        }

    def _record(self, step: _Waiting, values: Mapping[str, float], worst: dict[str, float]) -> Record:
        record: Record = {"kind": "train", **step.known, **values}
        if record.pop("spike", False):
            record |= {"skipped": True, "spike": True}
        elif not math.isfinite(values["grad_norm"]):
            record["skipped"] = True
        self._skipped += record.get("skipped", False)
        per_token = values.get("loss_per_token", math.nan)
        further = {"loss_per_token": per_token, "loss_per_document": math.nan, "perplexity": perplexity(per_token)}
        further |= {"skipped_steps": self._skipped, **worst, **self._speeds(record, step, worst["step_s"])}
        if not math.isfinite(values["loss"]):  # then so is some rank's, and the largest would pass it over
            further["loss_worst_rank"] = math.nan
        if math.isfinite(worst["allocator_retries"]):
            further["allocator_retries"] = round(worst["allocator_retries"])
        return strict(record | {name: value for name, value in further.items() if name not in record})

    def _speeds(self, record: Record, step: _Waiting, seconds: float) -> dict[str, float]:
        work, devices, tokens = self._work, self._world.size, record["tokens"]
        tflops = work.flops(tokens, record.get("target_tokens", 0), step.attended_pairs) / 1e12 / seconds / devices
        # The second step replaces the first, which pays for warming up.
        self._pace += (seconds - self._pace) / min(max(1, self._steps), _PACE_STEPS)
        self._steps += 1
        return {
            "tokens_per_s": tokens / seconds,
            "tokens_per_s_per_device": tokens / seconds / devices,
            **({} if tokens else {"rows_per_s": record["rows"] / seconds}),
            "tflops_per_device": tflops,
            "mfu": tflops / work.peak_tflops,
            "time_left_s": self._pace * max(0, work.total_steps() - record["step"]),
        }


def _turned(figures: Mapping[str, float]) -> dict[str, float]:
    """So that the largest is the worst, and back."""
    return {name: -value if name in _LOWER_IS_WORSE else value for name, value in figures.items()}
