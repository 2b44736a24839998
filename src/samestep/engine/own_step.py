"""One optimizer step and one evaluation of a user's module. See `engine.engine` for the rules that they follow."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samestep.data.nested import moved
from samestep.data.randomness import own_randomness, seed_all
from samestep.distributed import World
from samestep.engine.engine import is_out_of_memory
from samestep.errors import InputError, RunError, first_line
from samestep.metrics import MetricSums, summed_over_ranks
from samestep.objectives.custom import Sums, WholeLoss
from samestep.optim.optimizer import Optimizer
from samestep.parallel.replicated import Replicated
from samestep.schedule import derive_seed
from samestep.timers import phase

#: Batches, each with its number of rows.
Passes = Sequence[tuple[Any, int]]
Totals = dict[tuple[str, str], tuple[float, float]]  # by ("loss", "metric", "count" or "used", name)


@dataclass(frozen=True)
class OwnEngine:
    loss: WholeLoss
    placement: Replicated
    world: World
    seed: int
    dtype: torch.dtype

    def train(self, passes: Passes, rows: int, optimizer: Optimizer, step: int, lr: float) -> MetricSums:
        """Without a `count` function the whole count is known only afterwards, and `rows` stands in until then."""
        seed_all(derive_seed(self.seed, "step", step, self.world.rank))
        if not self.loss.model.training:  # otherwise, parts that the user has put in eval mode stay so
            self.loss.model.train()
        passes = [(moved(batch, self.world.device), size) for batch, size in passes]
        counts, whole = [self.loss.counts(batch) for batch, _ in passes], None
        if self.loss.counts_first:
            own: dict[str, tuple[float, float]] = {}
            for each in counts:
                _add(own, {name: (count, 0) for name, count in (each or {}).items()})
            whole = {name: count for name, (count, _) in summed_over_ranks(own, self.world).items()}
        scale = optimizer.scaler.scale_for(rows if whole is None else min(filter(None, whole.values()), default=0))

        def run() -> Totals:
            totals: Totals = {}
            for (batch, size), known in zip(passes, counts, strict=True):
                with phase("forward"), self._precision():
                    sums, further = self.loss(batch, size, known)
                shares = [s / (rows if whole is None else whole[n] or 1) for n, (s, c) in sums.items() if c]
                if isinstance(loss := sum(shares), Tensor) and loss.requires_grad:
                    with phase("backward"):
                        (loss * scale).sum().backward()
                        self.placement.after_pass()
                _add(totals, _of_kind("loss", sums) | _of_kind("metric", further))
            return totals | {("used", name): (1, 0) for name in self.placement.used()}

        try:
            totals = summed_over_ranks(mine := self.world.on_all_ranks(run), self.world)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise RunError(f"out of memory: {first_line(error)}; lower layout.micro_batch_rows") from error
            raise
        losses, used = _picked("loss", totals), _picked("used", totals)
        if whole is None and len(losses) > 1:
            raise InputError("several losses need Trainer's count=, which is batch -> {name: count}")
        count = sum(count for _, count in losses.values())
        if count and not used:
            raise InputError("the loss has no gradient: it depends on no parameter that trains")
        with phase("backward"):
            self.placement.reduce(used, rows / count if whole is None and count else 1.0)
        with phase("optimizer"):
            figures = optimizer.step(lr, torch.tensor(count, device=self.world.device))
            self.placement.refresh()
        return MetricSums.of(_values(totals), figures, own=_values(mine))

    @torch.no_grad()
    @own_randomness()
    def evaluate(self, groups: Iterable[Passes]) -> dict[str, float]:
        modes, totals = {module: module.training for module in self.loss.model.modules()}, Totals()

        def run(passes: Passes) -> None:
            for batch, size in passes:
                batch = moved(batch, self.world.device)
                with self._precision():
                    sums, further = self.loss(batch, size, self.loss.counts(batch))
                    _add(totals, _of_kind("loss", sums) | _of_kind("metric", further | self.loss.measure(batch)))

        self.loss.model.eval()
        try:
            seed_all(derive_seed(self.seed, "evaluation", self.world.rank))
            for passes in groups:
                self.world.on_all_ranks(lambda: run(passes))  # noqa: B023
        finally:
            for module, mode in modes.items():
                module.training = mode
        return _values(summed_over_ranks(totals, self.world))

    def _precision(self) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(self.world.device.type, self.dtype if half else None, enabled=half)


def _of_kind(kind: str, sums: Sums) -> Totals:
    totals: Totals = {}
    for name, (above, below) in sums.items():
        if below is None:
            totals["count", name] = _number(above), 0
            continue
        count = _number(below)  # which the record needs on the host in any case
        if kind == "loss" and count < 0:
            raise InputError(f"{f'the loss {name}'.strip()} has a count of {count:g}; a count cannot be negative")
        totals[kind, name] = _number(above) if count else 0.0, count
    return totals


def _number(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


def _add(totals: dict[Any, tuple[float, float]], more: Mapping[Any, tuple[float, float]]) -> None:
    for key, (above, below) in more.items():
        before = totals.get(key, (0.0, 0.0))
        totals[key] = before[0] + above, before[1] + below


def _picked(kind: str, totals: Totals) -> dict[str, tuple[float, float]]:
    return {name: pair for (each, name), pair in sorted(totals.items()) if each == kind}


def _values(totals: Totals) -> dict[str, float]:
    values = _losses(_picked("loss", totals))
    for name, (above, below) in _picked("metric", totals).items():
        if name in (*values, "kind", "step", "set"):
            raise InputError(f"a record has a field called {name}; give that metric another name")
        values[name] = above / (below or math.nan)
    return values | {name: round(count) for name, (count, _) in _picked("count", totals).items()}


def _losses(sums: Mapping[str, tuple[float, float]]) -> dict[str, float]:
    means = {name: above / below for name, (above, below) in sums.items() if below}
    named = {f"loss/{name}": means.get(name, math.nan) for name in sums if name}
    return {"loss": sum(means.values()) if means else math.nan, **named}
