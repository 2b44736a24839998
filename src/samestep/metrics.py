"""Metrics as sums that stay on the device until they are read."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import TypeVar

import torch
from torch import Tensor

from samestep.distributed import World
from samestep.errors import InputError
from samestep.null_gpu import read_or_assume
from samestep.types import Metrics, Record

Key = TypeVar("Key")

EVAL_SECONDS = "eval_s"
#: The fields of records that come from the clock or the hardware. All others repeat exactly on the same layout.
MEASURED = frozenset({
    "step_s", "time_left_s", "tokens_per_s", "tokens_per_s_per_device", "rows_per_s", "tflops_per_device", "mfu",
    "data_share", "model_share", "peak_memory_gib", "allocator_retries", "gpu_temperature_c", "gpu_power_w",
    "sampling_s", "scoring_s", "training_s", EVAL_SECONDS,
})  # fmt: skip
#: The fields that also depend on which rank got which documents.
BY_RANK = frozenset({"loss_worst_rank", "accuracy_worst_rank"})
#: A step's loss in both ways of averaging, whichever of them is trained on.
AVERAGES = frozenset({"loss_per_token", "loss_per_document"})
#: The work of a step's vision and audio towers. It goes into MFU, and is no field of a record.
TOWER_FLOPS = "tower flops"
#: A count whose name begins with this is a check made on the device. Above 0, the rest of its name is an InputError.
FAILED_CHECK = "failed check: "
#: A bitwise run's field with a checksum of the weights after the step. It is an integer below `CHECKSUM_RANGE`.
CHECKSUM, CHECKSUM_RANGE = "weights_checksum", 1 << 32
_FRACTION_SCALE = 2.0**40  # `sum_exactly` rounds to the inverse of this

#: Each metric's name, and whether it is a ratio.
_Names = tuple[tuple[str, bool], ...]
_HostSums = dict[tuple[str, bool], tuple[float, float]]


class MetricSums:
    """Numerators and denominators, summed over this rank's micro-batches."""

    def __init__(self, same_on_all_ranks: bool = True, exact: bool = False) -> None:
        """Without `same_on_all_ranks`, some ranks may lack a metric, and reading has to exchange the names.

        If `exact`, the terms are kept, and reading adds them without rounding. Their order then does not matter.
        """
        self.same_on_all_ranks, self.exact = same_on_all_ranks, exact
        self.terms: list[tuple[_Names, Tensor]] = []
        self.vectors: dict[_Names, Tensor] = {}

    def add(self, metrics: Metrics) -> None:
        names = tuple((name, denominator is not None) for name, (_, denominator) in metrics.items())
        parts = [part for pair in metrics.values() for part in pair if part is not None]
        dtype = widest_float(parts[0].device)
        if any(part.dtype != parts[0].dtype for part in parts):
            parts[0] = parts[0].to(dtype)  # `stack` then promotes the others, without a rounding on the way
        vector = torch.stack(parts).detach().to(dtype)
        if self.exact:
            self.terms.append((names, vector))
        else:
            self.vectors[names] = self.vectors[names] + vector if names in self.vectors else vector

    def add_reduced(self, values: Mapping[str, Tensor]) -> None:
        """Add values that are already the same on every rank. As ratios, they survive the sum over ranks."""
        one = torch.ones_like(next(iter(values.values())))
        self.add({name: (value, one) for name, value in values.items()})


def read(steps: Sequence[MetricSums], world: World) -> tuple[list[dict[str, float]], list[dict[str, float]]]:
    """Each step's values over all ranks, and on this rank alone. It takes one copy to the host and one collective."""
    if steps[0].exact:
        return _read_exactly(steps, world)
    vectors = [vector for sums in steps for vector in sums.vectors.values()]
    numbers = iter(torch.cat(vectors).tolist() if vectors else [])
    local: list[_HostSums] = [{} for _ in steps]
    for sums, totals in zip(steps, local, strict=True):
        for key in (key for names in sums.vectors for key in names):
            numerator, denominator = totals.get(key, (0.0, 0.0))
            totals[key] = numerator + next(numbers), denominator + (next(numbers) if key[1] else 0.0)
    if world.size == 1:
        reduced = local
    elif steps[0].same_on_all_ranks:
        pairs = torch.tensor([pair for totals in local for pair in totals.values()], dtype=torch.float64, device="cpu")
        summed = map(tuple, world.all_reduce_sum(pairs).tolist())
        reduced = [dict(zip(totals, islice(summed, len(totals)), strict=True)) for totals in local]
    else:
        flat = {(index, key): pair for index, totals in enumerate(local) for key, pair in totals.items()}
        reduced = [{} for _ in steps]
        for (index, key), pair in summed_over_ranks(flat, world).items():
            reduced[index][key] = pair
    return list(map(_values, reduced)), list(map(_values, local))


def _read_exactly(steps: Sequence[MetricSums], world: World) -> tuple[list[dict[str, float]], list[dict[str, float]]]:
    vectors = [vector for sums in steps for _, vector in sums.terms]
    numbers = iter(torch.cat(vectors).tolist() if vectors else [])
    local = [
        [(key, next(numbers), next(numbers) if key[1] else 0.0) for names, _ in sums.terms for key in names]
        for sums in steps
    ]
    gathered = world.gather(local)
    reduced = world.on_rank0(lambda: [_add_exactly(chain(*of_ranks)) for of_ranks in zip(*gathered, strict=True)])
    return list(map(_values, reduced)), [_values(_add_exactly(terms)) for terms in local]


def _add_exactly(terms: Iterable[tuple[tuple[str, bool], float, float]]) -> _HostSums:
    def total(numbers: list[float]) -> float:
        return math.fsum(numbers) if all(map(math.isfinite, numbers)) else sum(numbers)  # fsum raises on inf - inf

    pairs: dict[tuple[str, bool], list[tuple[float, float]]] = {}
    for key, numerator, denominator in terms:
        pairs.setdefault(key, []).append((numerator, denominator))
    return {key: (total([a for a, _ in parts]), total([b for _, b in parts])) for key, parts in pairs.items()}


def sum_exactly(terms: Tensor, world: World) -> Tensor:
    """Sum over the first dimension and all ranks, on the device, with the same bits however the terms are divided.

    The integer parts and the fractions are added apart, as integers.
    """
    integers = terms.double().floor()
    parts = torch.stack([integers, ((terms - integers) * _FRACTION_SCALE).round()]).long().sum(dim=1)
    integer, fraction = world.all_reduce_sum(parts).double()
    return integer + fraction / _FRACTION_SCALE


def _values(totals: _HostSums) -> dict[str, float]:
    values: dict[str, float] = {}
    for (name, is_ratio), pair in totals.items():
        if not name.startswith(FAILED_CHECK):
            numerator, denominator = read_or_assume(pair, (1.0, 1.0))
            values[name] = numerator / (denominator or math.nan) if is_ratio else round(numerator)
        elif read_or_assume(pair[0], 0.0):
            raise InputError(name.removeprefix(FAILED_CHECK))
    return values


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def largest_over_ranks(rows: Sequence[Mapping[str, float]], world: World) -> list[dict[str, float]]:
    """The maximum of each value, taken on the host. A NaN means that a rank has no such value."""
    flat = [-math.inf if math.isnan(value) else value for row in rows for value in row.values()]
    largest = (math.nan if value == -math.inf else value for value in world.all_reduce_max_float(flat))
    return [{name: next(largest) for name in row} for row in rows]


def summed_over_ranks(pairs: Mapping[Key, tuple[float, float]], world: World) -> dict[Key, tuple[float, float]]:
    """Sum pairs of numbers on the host, when not every rank has every key."""
    gathered = world.gather(dict(pairs))

    def add() -> dict[Key, tuple[float, float]]:
        keys = dict.fromkeys(key for rank_pairs in gathered for key in rank_pairs)
        by_key = {key: [rank_pairs[key] for rank_pairs in gathered if key in rank_pairs] for key in keys}
        return {key: (sum(a for a, _ in parts), sum(b for _, b in parts)) for key, parts in by_key.items()}

    return world.on_rank0(add)


def perplexity(loss: float) -> float:
    return math.inf if loss >= 700 else math.exp(loss)


def strict(record: Record) -> Record:
    """Replace NaN and infinity, which JSON lacks, by None."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
