"""One optimizer step, and one evaluation. The same code runs on every layout."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samestep.distributed import World
from samestep.errors import RunError, first_line
from samestep.metrics import AVERAGES, MetricSums, read
from samestep.optim.optimizer import Optimizer
from samestep.optim.scaler import LossScaler
from samestep.parallel.sequential import SequentialRunner
from samestep.schedule import derive_seed
from samestep.timers import phase
from samestep.types import Auxiliary, Batch, Objective, Placement, Runner, StepData

#: Called when a step runs out of memory, while all that filled it is still there.
when_out_of_memory: ContextVar[Callable[[], None]] = ContextVar("when_out_of_memory", default=lambda: None)


def _give_up(cause: str) -> None:
    raise RunError(f"out of memory: {cause}")


@dataclass(frozen=True)
class Engine:
    network: nn.Module
    placement: Placement
    world: World
    seed: int
    runner: Runner | None = None  # by default, one pass after the other
    reports: bool = True  # ranks that share a pass all know its counts, and only one may add them
    random_rank: int | None = None  # ranks that hold the same activations have to draw the same dropout
    auxiliary: Auxiliary | None = None
    on_oom: Callable[[str], None] = _give_up  # makes the passes smaller after memory ran out, or raises

    def train(self, data: StepData, objective: Objective, optimizer: Optimizer, step: int, lr: float) -> MetricSums:
        """Nothing in here waits for the device."""
        while True:
            try:
                passes, targets = self._gradients(data.current_batches(), objective, optimizer.scaler, step)
                break
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                cause = first_line(error)
                when_out_of_memory.get()()
            self.drop_gradients()  # out here, where the traceback no longer holds the activations
            self.on_oom(cause)
        with phase("optimizer"):
            figures = optimizer.step(lr, targets)
            self.placement.refresh()
        figures |= self.auxiliary.figures(self.world.all_reduce_sum) if self.auxiliary else {}
        for name, value in figures.items():
            passes.note(name, value.to(self.world.device, non_blocking=self.world.device.type == "cuda"))
        return passes

    @torch.no_grad()
    def evaluate(self, steps: Iterable[StepData], objective: Objective) -> dict[str, float]:
        passes = MetricSums()
        self.network.eval()
        try:
            for data in steps:
                batches = [self.on_device(batch) for batch in data.batches]
                self._add(passes, batches, [objective.count(batch) for batch in batches], objective, None)
        finally:
            self.network.train()
            self.placement.refresh()
        (values,) = read([passes], self.world.all_reduce_sum)
        values = {name: value for name, value in values.items() if name not in AVERAGES}  # it is always by token
        return {"loss": values["loss"], **objective.derive(values), **values}

    @property
    def run(self) -> Runner:
        return self.runner or SequentialRunner(self.network, self.placement)

    def on_device(self, batch: Batch) -> Batch:
        pinned = self.world.device.type == "cuda"
        return batch.map(lambda tensor: tensor.to(self.world.device, non_blocking=pinned))

    def drop_gradients(self) -> None:
        for weight in (*self.placement.weights.values(), *self.network.parameters()):
            weight.grad = None
        self.placement.refresh()

    def _gradients(
        self, batches: list[Batch], objective: Objective, scaler: LossScaler, step: int
    ) -> tuple[MetricSums, Tensor]:
        with phase("data"):
            batches = [self.on_device(batch) for batch in batches]
        with phase("forward"):
            self._seed_dropout(step)
            counts = [objective.count(batch) for batch in batches]
            known = sum(len(batch.target_ids) for batch in batches), sum(batch.tokens for batch in batches)
            own = torch.stack([torch.stack(counts).sum(), *(counts[0].new_full((), number) for number in known)])
            # Dividing by the whole step's count is what makes any deal give the same gradient.
            whole, targets, tokens = self.world.all_reduce_sum(own * self.reports)
            scale = scaler.scale_for(whole).to(self.world.device)
            if self.auxiliary:
                self.auxiliary.begin(tokens, scale)
            factor = scale / torch.where(whole > 0, whole, 1.0)
        passes = MetricSums()
        self._add(passes, batches, counts, objective, factor)
        return passes, targets

    def _seed_dropout(self, step: int) -> None:
        seed = derive_seed(self.seed, "step", step, self.world.rank if self.random_rank is None else self.random_rank)
        if self.world.device.type == "cpu":  # torch.manual_seed would format a traceback for each absent device
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def _add(
        self,
        passes: MetricSums,
        batches: list[Batch],
        counts: Sequence[Tensor],
        objective: Objective,
        factor: Tensor | None,
    ) -> None:
        for batch, count, result in zip(batches, counts, self.run(batches, objective, factor), strict=True):
            loss, metrics = result or objective(batch, _NoHead())
            passes.add({name: self._counted(pair) for name, pair in {"loss": (loss, count), **metrics}.items()})

    def _counted(self, pair: tuple[Tensor, Tensor | None]) -> Any:
        return pair if self.reports else tuple(None if part is None else torch.zeros_like(part) for part in pair)


class _NoHead:
    """Lets a pipeline stage without the output layer learn which metrics there are."""

    def cross_entropy(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return weights.new_zeros(()), torch.zeros_like(weights), torch.zeros_like(weights, dtype=torch.bool)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's has a class of its own."""
    said = ("can't allocate memory", "MPS backend out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in said)
