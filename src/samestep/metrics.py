"""Sums that stay on the device until someone wants to read them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from samestep.null_gpu import read_or_assume
from samestep.types import Metrics, Record

if TYPE_CHECKING:
    from samestep.distributed import World

Key = TypeVar("Key")

#: A step's fields that come from the clock or the hardware. All others repeat exactly on one layout.
MEASURED = frozenset({
    "step_s", "time_left_s", "tokens_per_s", "tokens_per_s_per_device", "rows_per_s", "tflops_per_device", "mfu",
    "data_share", "model_share", "peak_memory_gib", "allocator_retries", "gpu_temperature_c", "gpu_power_w",
})  # fmt: skip
#: The fields that also depend on how the documents were dealt.
BY_RANK = frozenset({"loss_worst_rank", "accuracy_worst_rank"})
#: A step's loss in both ways of averaging, whichever of them is trained on.
AVERAGES = frozenset({"loss_per_token", "loss_per_document"})


class MetricSums:
    """Numerators and denominators, summed over this rank's passes."""

    def __init__(self) -> None:
        self.is_ratio: dict[str, bool] = {}
        self.sums: Tensor | None = None
        self.known: dict[str, float] = {}
        self.own: dict[str, float] = {}

    @classmethod
    def of(
        cls, known: dict[str, float], figures: Mapping[str, Tensor], own: dict[str, float] | None = None
    ) -> "MetricSums":
        """Of values that are already the same on every rank. `own` has those of this rank's passes alone."""
        tally = cls()
        tally.own = own or {}
        tally.known = known | {name: value.item() for name, value in figures.items()}
        return tally

    def add(self, metrics: Metrics) -> None:
        self.is_ratio = {name: below is not None for name, (_, below) in metrics.items()}
        parts = [part for pair in metrics.values() for part in pair if part is not None]
        dtype = torch.float32 if parts[0].device.type == "mps" else torch.float64  # MPS has no float64
        if any(part.dtype != parts[0].dtype for part in parts):  # then each takes a copy of its own
            parts[0] = parts[0].to(dtype)  # which widens all the others too
        sums = torch.stack(parts).detach().to(dtype)
        self.sums = sums if self.sums is None else self.sums + sums

    def note(self, name: str, value: Tensor) -> None:
        """After the last pass, add a figure that is already the same on every rank."""
        assert self.sums is not None
        self.is_ratio[name] = True
        self.sums = torch.cat([self.sums, value.to(self.sums)[None], self.sums.new_ones(1)])

    def values(self, sums: Sequence[float]) -> dict[str, float]:
        """Ratios and counts, from `self.sums` once they are summed over ranks and on the host."""
        parts = iter(read_or_assume(sums, [1.0] * len(sums)))
        values = dict(self.known)
        for name, is_ratio in self.is_ratio.items():
            above = next(parts)
            values[name] = above / (next(parts) or math.nan) if is_ratio else round(above)
        return values


def read(tallies: Sequence[MetricSums], sum_over_ranks: Callable[[Tensor], Tensor]) -> list[dict[str, float]]:
    """Many tallies of one kind take one collective and one copy to the host."""
    if tallies[0].sums is None:
        return [tally.values([]) for tally in tallies]
    sums = sum_over_ranks(torch.stack([tally.sums for tally in tallies if tally.sums is not None]))
    return [tally.values(row) for tally, row in zip(tallies, sums.tolist(), strict=True)]


def read_with_own(
    tallies: Sequence[MetricSums], sum_over_ranks: Callable[[Tensor], Tensor]
) -> tuple[list[dict[str, float]], list[dict[str, float]]]:
    """Over all ranks, and of this one, still with one collective and one copy."""
    if tallies[0].sums is None:
        return [tally.values([]) for tally in tallies], [tally.own for tally in tallies]
    sums = torch.stack([tally.sums for tally in tallies if tally.sums is not None])
    both = torch.stack([sum_over_ranks(sums.clone()), sums]).tolist()
    everyones, own = ([tally.values(row) for tally, row in zip(tallies, rows, strict=True)] for rows in both)
    return everyones, own


def largest_over_ranks(rows: Sequence[Mapping[str, float]], world: "World") -> list[dict[str, float]]:
    """On the host. A rank's NaN means that it has no such figure."""
    flat = [-math.inf if math.isnan(value) else value for row in rows for value in row.values()]
    largest = (math.nan if value == -math.inf else value for value in world.all_reduce_max_float(flat))
    return [{name: next(largest) for name in row} for row in rows]


def perplexity(loss: float) -> float:
    return math.inf if loss >= 700 else math.exp(loss)


def summed_over_ranks(pairs: Mapping[Key, tuple[float, float]], world: "World") -> dict[Key, tuple[float, float]]:
    """On the host, for sums that not every rank has."""
    everyones = world.gather(dict(pairs))

    def add() -> dict[Key, tuple[float, float]]:
        keys = dict.fromkeys(key for each in everyones for key in each)
        found = {key: [each[key] for each in everyones if key in each] for key in keys}
        return {key: (sum(a for a, _ in parts), sum(b for _, b in parts)) for key, parts in found.items()}

    return world.on_rank0(add)


def strict(record: Record) -> Record:
    """JSON has no NaN or infinity: such a value becomes null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
