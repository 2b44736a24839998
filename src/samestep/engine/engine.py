"""One optimizer step, and one evaluation. The same code runs every modality and objective on every layout."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from samestep.data.loader import Loader
from samestep.data.randomness import preserved_rng, seed_all
from samestep.devices import is_gpu
from samestep.distributed import World, local_part
from samestep.engine import bitwise
from samestep.engine.generation import scheduler
from samestep.engine.parallel_model import ParallelModel
from samestep.engine.teacher import Teacher
from samestep.errors import InputError, RunError, first_line
from samestep.metrics import CHECKSUM, TOWER_FLOPS, MetricSums, read
from samestep.models.heads import ZeroHead
from samestep.optim.optimizer import Optimizer
from samestep.optim.scaler import LossScaler
from samestep.schedule import derive_seed
from samestep.timers import phase
from samestep.types import Completion, GenerationRequest, Objective, Sampling, StepData

T = TypeVar("T")

#: Called when a step runs out of memory, while the tensors that filled it are still allocated.
when_out_of_memory: ContextVar[Callable[[], None]] = ContextVar("when_out_of_memory", default=lambda: None)


def _give_up(cause: str, can_split_again: bool) -> None:
    raise RunError(f"out of memory: {cause}")


@dataclass
class Engine:
    """Every rank makes every call."""

    model: ParallelModel
    loader: Loader
    seed: int
    dropout: bool = True  # if False, the model trains in eval mode
    #: Lowers the memory that a step needs after it has run out, or raises.
    on_oom: Callable[[str, bool], None] = _give_up
    teacher: Teacher | None = None
    generation_batch_size: int | None = None  # of a bitwise run
    #: In a bitwise run, the steps between two comparisons of the ranks, and the last step before one that they passed.
    cross_check_every: int | None = None
    trusted_until: int | None = None

    @property
    def is_bitwise(self) -> bool:
        return self.loader.batching.bitwise

    @property
    def world(self) -> World:
        return self.model.world

    def train_step(
        self, data: StepData, objective: Objective, optimizer: Optimizer, step: int, lr: float
    ) -> MetricSums:
        """Nothing in here waits for the device."""
        module = self.model.network.model
        if module.training != self.dropout:  # only then, so that submodules which a user set to eval mode keep it
            module.train(self.dropout)

        def compute_gradients(is_retry: bool) -> tuple[MetricSums, Tensor]:
            split = data.split_again() if is_retry and data.split_again else data
            return self._compute_gradients(split, objective, optimizer.scaler, step)

        sums, targets = self.retrying(compute_gradients, can_split_again=data.split_again is not None)
        with phase("optimizer"):
            values = optimizer.step(lr, targets, step)
            self.model.after_update()
        if routing := getattr(self.model.network, "routing", None):
            values |= routing.metrics(self.world.all_reduce_sum)
        device = self.world.device
        sums.add_reduced({name: value.to(device, non_blocking=is_gpu(device)) for name, value in values.items()})
        if self.is_bitwise:
            sums.add({CHECKSUM: (bitwise.weights_checksum(self.model), None)})
        return sums

    def retrying(self, work: Callable[[bool], T], can_split_again: bool = True) -> T:
        """If `work` runs out of memory, run it again with less. Its argument says whether that has happened."""
        is_retry = False
        while True:
            try:
                return work(is_retry)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                cause, is_retry = first_line(error), True
                when_out_of_memory.get()()
            self.model.zero_grad()  # outside the handler, where the traceback no longer holds the activations
            self.on_oom(cause, can_split_again)

    def evaluate(self, steps: Iterable[StepData], objective: Objective) -> dict[str, float]:
        sums = MetricSums(self.model.in_lockstep, self.is_bitwise)
        with self.evaluating(), preserved_rng():
            seed_all(derive_seed(self.seed, "evaluation", self.world.rank), self.world.device)
            for part, data in enumerate(steps):
                batches, counts = self._prepare(data, objective)
                with self._numbered(batches, "evaluation", part):
                    results = self.model.forward(self.with_teacher(batches), objective)
                self._add_metrics(sums, objective, batches, counts, results)
        (values,), _ = read([sums], self.world)
        values.pop("loss_per_token", None)  # an evaluation's loss is always by token
        return {"loss": math.nan, **objective.derive(values), **values}

    def generate(
        self, requests: Sequence[GenerationRequest], sampling: Sampling, between: Callable[[], None] = lambda: None
    ) -> list[list[Completion]]:
        """See `samestep.types.Generator`."""
        with self.evaluating():
            return scheduler.generate(
                self.model, self.loader, requests, sampling, self.seed, between, self.generation_batch_size
            )

    def with_teacher(self, batches: Sequence[Any]) -> Sequence[Any]:
        """The micro-batches for one call of the model. See `Teacher.attach`."""
        if self.teacher is None:
            return batches
        return self.teacher.attach(batches, self.model.mesh, self.loader.batching.max_tokens)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run the model in eval mode and without gradients. Afterwards each module has its earlier mode again."""
        modes = {module: module.training for module in self.model.network.modules()}
        self.model.network.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode
            if self.model.in_lockstep:  # FSDP may still hold gathered weights
                self.model.refresh()

    def _compute_gradients(
        self, data: StepData, objective: Objective, scaler: LossScaler, step: int
    ) -> tuple[MetricSums, Tensor]:
        """Returns the step's metrics and its number of targets.

        Each micro-batch's summed loss is divided by the entire step's count, so every split gives the same gradient.
        """
        needs, device = objective.needs, self.world.device
        seed_all(derive_seed(self.seed, "step", step, self.model.dropout_rank), device)
        with phase("data"):
            batches, counts = self._prepare(data, objective)
        with phase("forward"):
            if not needs.counts_first:  # the number of rows stands in until the losses have given the real count
                total = targets = torch.full((), float(data.counts["rows"]), device=device)
            elif needs.head == "module":
                total = targets = tokens = self._sum_over_step(counts)[0]
            else:
                sizes = sum(len(batch.target_ids) for batch in batches), sum(batch.tokens for batch in batches)
                total, targets, tokens = self._sum_over_step(counts, *sizes)
            unrun_count = 0.0
            if unrun := data.only_counted:
                unrun_count = float(objective.count(unrun))
                total, targets = total + unrun_count, targets + len(unrun.target_ids)
            scale = scaler.scale_for(total).to(device)
            factor = scale / torch.where(total > 0, total, 1.0)
            routing = getattr(self.model.network, "routing", None)
            if self.cross_check_every and (step - 1) % self.cross_check_every == 0:
                if routing:
                    routing.begin(tokens, scale)
                bitwise.cross_check(
                    self.model,
                    batches,
                    lambda batch: self.model.forward_backward(self.with_teacher([batch]), objective, factor),
                    (self.seed, "step", step),
                )
                self.trusted_until = step - 1
            if routing:
                routing.begin(tokens, scale, self.is_bitwise)
        network = self.model.network
        network.tower_flops = 0.0
        with self._numbered(batches, "step", step):
            results = self.model.forward_backward(self.with_teacher(batches), objective, factor)
        if not needs.counts_first:
            (targets,) = self._sum_over_step([metrics["loss"][1] for _, metrics in results])
        if not self.model.in_lockstep:
            gradients = [local_part(weight.grad) for weight in self.model.weights.values() if weight.grad is not None]
            if not gradients and targets > 0:
                raise InputError("the loss has no gradient: it depends on no parameter that trains")
            if gradients and not needs.counts_first:
                torch._foreach_mul_(gradients, total / torch.where(targets > 0, targets, total))
        sums = MetricSums(self.model.in_lockstep, self.is_bitwise)
        self._add_metrics(sums, objective, batches, counts, results)
        if unrun or self.is_bitwise:  # A bitwise step with only dummy micro-batches has no other loss to record.
            sums.add({"loss": (total.new_zeros(()), total.new_full((), unrun_count * (self.world.rank == 0)))})
        if getattr(network, "has_media", False):
            sums.add({TOWER_FLOPS: (torch.full((), network.tower_flops, device=device), None)})
        return sums, targets

    def _numbered(self, batches: Sequence[Any], *key: int | str) -> AbstractContextManager[None]:
        """In a bitwise run, each micro-batch is seeded by `key` and its number."""
        if not self.is_bitwise:
            return nullcontext()
        rank, ranks = self.loader.batching.dp_rank, self.loader.batching.dp_size
        return bitwise.numbered(self.model, batches, range(rank, ranks * len(batches), ranks), self.seed, *key)

    def _prepare(self, data: StepData, objective: Objective) -> tuple[list[Any], list[Tensor]]:
        """The micro-batches on the device, and their counts."""
        batches = [batch.to(self.world.device) for batch in objective.prepare(data, self).batches]
        counts = map(objective.count, batches if objective.needs.counts_first else ())
        device = self.world.device
        return batches, [n if isinstance(n, Tensor) else torch.full((), float(n), device=device) for n in counts]

    def _sum_over_step(self, counts: Sequence[Tensor], *numbers: int) -> Tensor:
        """The sum of `counts`, followed by `numbers`, each summed over all ranks in one collective."""
        if self.is_bitwise:
            return bitwise.sum_over_step(self.model, counts, numbers)
        count = torch.stack(list(counts)).sum().float() if counts else torch.zeros((), device=self.world.device)
        local = torch.stack([count, *(count.new_full((), number) for number in numbers)])
        return self.world.all_reduce_sum(local * self.model.reports_metrics)

    def _add_metrics(
        self, sums: MetricSums, objective: Objective, batches: list[Any], counts: list[Tensor], results: list[Any]
    ) -> None:
        for index, (batch, result) in enumerate(zip(batches, results, strict=True)):
            if self.is_bitwise and bitwise.is_dummy(batch):
                continue
            loss, metrics = result or objective(batch, ZeroHead(batch, self.model.network.score_outputs))
            _check_metrics(metrics)
            metrics = {"loss": (loss, counts[index]), **metrics} if counts else metrics
            if not self.model.reports_metrics:
                metrics = {name: tuple(map(_zero_like, pair)) for name, pair in metrics.items()}
            if metrics:
                sums.add(metrics)


def _check_metrics(metrics: Mapping[str, Any]) -> None:
    for name, pair in metrics.items():
        if isinstance(pair, Tensor) and not pair.ndim:
            raise InputError(f"the objective's metric {name} should be a pair of tensors, (sum, count), and not a mean")


def _zero_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else torch.zeros_like(tensor)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception class for it."""
    messages = ("can't allocate memory", "MPS backend out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(message in str(error) for message in messages)
