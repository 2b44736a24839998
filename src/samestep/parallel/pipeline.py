"""Running a step's passes through the stages. See `samestep.types.Runner`.

torch's pipelining fixes the shapes and the number of passes at the first step. Here every rank of a
pipeline has the same batches, so it knows the shape of each message, and passes need no padding.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.parallel.collectives import Group, Transfer
from samestep.parallel.deferred import Debt, DeferredWeightGradients
from samestep.parallel.pipeline_schedule import Messages, Shape, Work, timetable
from samestep.parallel.stages import Stages, unfit
from samestep.parallel.weights import SplitWeights
from samestep.timers import phase
from samestep.types import Batch, Read

_SENDS_IN_FLIGHT = 4


@dataclass(frozen=True)
class Pipeline:
    network: Callable[..., Any]
    weights: SplitWeights
    stages: Stages
    group: Group
    deferred: DeferredWeightGradients | None
    blank: Callable[[Batch], Tensor]  # room for a pass's hidden state between two blocks
    backward: Callable[..., None]

    def __call__(self, batches: Sequence[Batch], read: Read, factor: Tensor | None, trial: bool = False) -> list[Any]:
        chunks = len(self.stages.spans) // self.group.size
        shape = Shape(self.group.size, chunks, len(batches), factor is not None, self.deferred is not None)
        step = _Step(self, batches, read, factor, trial, [None] * len(batches))
        self.weights.before_interleaved_passes()
        for event in timetable(shape, self.group.rank):
            if isinstance(event, Messages):
                step.post(event)
            else:
                with phase("forward" if event.kind == "forward" else "backward"):
                    getattr(step, event.kind)(event)
        for transfer in step.transfers:
            _wait(transfer)
        if factor is not None:
            with phase("backward"):
                self.weights.settle(last=True)
                self.weights.after_passes()
        if step.failure is not None:
            raise step.failure
        return step.results


@dataclass
class _Step:
    pipeline: Pipeline
    batches: Sequence[Batch]
    read: Read
    factor: Tensor | None
    trial: bool
    results: list[Any]
    failure: Exception | None = None
    transfers: deque[Transfer] = field(default_factory=deque)
    outbox: dict[Work, Tensor] = field(default_factory=dict)
    inbox: dict[Work, tuple[Tensor, Transfer]] = field(default_factory=dict)
    held: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = field(default_factory=dict)  # inputs and outputs
    debts: dict[tuple[int, int], list[Debt]] = field(default_factory=dict)

    def post(self, messages: Messages) -> None:
        group = self.pipeline.group
        sends = [(self.outbox.pop(work).contiguous(), work.stage % group.size) for work in messages.sends]
        receives = [(self._blank(work), work.needs.stage % group.size) for work in messages.receives]
        self.transfers.append(transfer := Transfer(group, sends, receives))
        self.inbox |= {work: (room, transfer) for work, (room, _) in zip(messages.receives, receives, strict=True)}
        if len(self.transfers) > _SENDS_IN_FLIGHT:
            _wait(self.transfers.popleft())

    def forward(self, work: Work) -> None:
        batch, received = self.batches[work.batch], self._take(work)
        last = work.stage == len(self.pipeline.stages.spans) - 1
        if received is not None:
            received.requires_grad_(self.factor is not None)
        try:
            with self.pipeline.stages.running(work.stage, received):
                output = self.pipeline.network(batch, partial(self.read, batch), self.factor)
            if last:
                self.results[work.batch] = output[0].detach(), output[1]
                output = output[0] if self.factor is None else output[0] * self.factor
            elif self.trial and ((room := self._blank(work)).shape, room.dtype) != (output.shape, output.dtype):
                raise unfit("its hidden state has an unusual shape or type")
        except Exception as error:
            if not self.trial:
                raise
            self.failure, output = self.failure or error, self._blank(work).zero_()  # the other stages wait for it
        if not last:
            self.outbox[work._replace(stage=work.stage + 1)] = output.detach()
        if self.factor is not None:
            self.held[work[1:]] = received, output

    def backward(self, work: Work) -> None:
        (received, output), gradient = self.held.pop(work[1:]), self._take(work)
        deferred = self.pipeline.deferred
        noting: Any = deferred.noting() if deferred else nullcontext([])
        with noting as self.debts[work[1:]]:
            try:
                if output.requires_grad:  # a first stage may be all frozen
                    self.pipeline.backward(output, gradient)
            except Exception as error:
                if not self.trial:
                    raise
                self.failure = self.failure or error
        if received is not None:
            back = torch.zeros_like(received) if received.grad is None else received.grad
            self.outbox[work._replace(stage=work.stage - 1)] = back

    def weights(self, work: Work) -> None:
        assert self.pipeline.deferred is not None
        self.pipeline.deferred.pay(self.debts.pop(work[1:]))
        self.pipeline.weights.settle(last=False)

    def _blank(self, work: Work) -> Tensor:
        return self.pipeline.blank(self.batches[work.batch])

    def _take(self, work: Work) -> Tensor | None:
        if work not in self.inbox:
            return None
        tensor, transfer = self.inbox.pop(work)
        _wait(transfer)
        return tensor


def _wait(transfer: Transfer) -> None:
    with phase("waiting"):
        transfer.wait()
