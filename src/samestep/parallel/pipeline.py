"""Pipeline parallelism: runs a step's micro-batches through the stages, in the order of `pipeline_schedule`.

Each micro-batch costs one point-to-point transfer of the hidden state per stage boundary, and one of its gradient.
torch's pipelining fixes the shapes and the number of micro-batches at the first step. Here every rank of a pipeline has
the same micro-batches, so it knows the shape of each message, and nothing is padded.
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
from samestep.parallel.deferred import DeferredGradient, DeferredWeightGradients
from samestep.parallel.pipeline_schedule import Action, Communication, ScheduleConfig, rank_schedule
from samestep.parallel.stages import Stages, unsupported_model
from samestep.parallel.weights import SplitWeights
from samestep.timers import phase
from samestep.types import Batch, LossFunction

_MAX_TRANSFERS_IN_FLIGHT = 4


@dataclass(frozen=True)
class Pipeline:
    network: Callable[..., Any]
    weights: SplitWeights
    stages: Stages
    group: Group
    deferred: DeferredWeightGradients | None
    hidden_buffer: Callable[[Batch], Tensor]  # allocates a micro-batch's hidden state between two blocks
    backward: Callable[..., None]

    def __call__(
        self, batches: Sequence[Batch], loss_fn: LossFunction, factor: Tensor | None, trial: bool = False
    ) -> list[Any]:
        chunks = len(self.stages.spans) // self.group.size
        config = ScheduleConfig(self.group.size, chunks, len(batches), factor is not None, self.deferred is not None)
        step = _PipelineStep(self, batches, loss_fn, factor, trial, [None] * len(batches))
        self.weights.before_interleaved_micro_batches()
        for event in rank_schedule(config, self.group.rank):
            if isinstance(event, Communication):
                step.post(event)
            else:
                with phase("forward" if event.kind == "forward" else "backward"):
                    getattr(step, event.kind)(event)
        for transfer in step.transfers:
            _wait(transfer)
        if factor is not None:
            with phase("backward"):
                self.weights.flush_gradients(last=True)
                self.weights.after_last_backward()
        if step.failure is not None:
            raise step.failure
        return step.results


@dataclass
class _PipelineStep:
    pipeline: Pipeline
    batches: Sequence[Batch]
    loss_fn: LossFunction
    factor: Tensor | None
    trial: bool
    results: list[Any]
    failure: Exception | None = None
    transfers: deque[Transfer] = field(default_factory=deque)
    outbox: dict[Action, Tensor] = field(default_factory=dict)
    inbox: dict[Action, tuple[Tensor, Transfer]] = field(default_factory=dict)
    # Each forward's input and output.
    activations: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = field(default_factory=dict)
    deferred_gradients: dict[tuple[int, int], list[DeferredGradient]] = field(default_factory=dict)

    def post(self, messages: Communication) -> None:
        group = self.pipeline.group
        sends = [(self.outbox.pop(action).contiguous(), action.stage % group.size) for action in messages.sends]
        receives = [(self._buffer(action), action.dependency.stage % group.size) for action in messages.receives]
        self.transfers.append(transfer := Transfer(group, sends, receives))
        self.inbox |= {action: (into, transfer) for action, (into, _) in zip(messages.receives, receives, strict=True)}
        if len(self.transfers) > _MAX_TRANSFERS_IN_FLIGHT:
            _wait(self.transfers.popleft())

    def forward(self, action: Action) -> None:
        batch, received = self.batches[action.batch], self._receive(action)
        last = action.stage == len(self.pipeline.stages.spans) - 1
        if received is not None:
            received.requires_grad_(self.factor is not None)
        try:
            with self.pipeline.stages.running(action.stage, received):
                output = self.pipeline.network(batch, partial(self.loss_fn, batch), self.factor)
            if last:
                self.results[action.batch] = output[0].detach(), output[1]
                output = output[0] if self.factor is None else output[0] * self.factor
            elif self.trial and ((buffer := self._buffer(action)).shape, buffer.dtype) != (output.shape, output.dtype):
                raise unsupported_model("its hidden state has an unusual shape or type")
        except Exception as error:
            if not self.trial:
                raise
            # The other stages still wait for an output.
            self.failure, output = self.failure or error, self._buffer(action).zero_()
        if not last:
            self.outbox[action._replace(stage=action.stage + 1)] = output.detach()
        if self.factor is not None:
            self.activations[action[1:]] = received, output

    def backward(self, action: Action) -> None:
        (received, output), gradient = self.activations.pop(action[1:]), self._receive(action)
        deferred = self.pipeline.deferred
        recording: Any = deferred.recording() if deferred else nullcontext([])
        with recording as self.deferred_gradients[action[1:]]:
            try:
                if output.requires_grad:  # the first stage may be entirely frozen
                    self.pipeline.backward(output, gradient)
            except Exception as error:
                if not self.trial:
                    raise
                self.failure = self.failure or error
        if received is not None:
            input_gradient = torch.zeros_like(received) if received.grad is None else received.grad
            self.outbox[action._replace(stage=action.stage - 1)] = input_gradient

    def backward_weight(self, action: Action) -> None:
        assert self.pipeline.deferred is not None
        self.pipeline.deferred.backward_weight(self.deferred_gradients.pop(action[1:]))
        self.pipeline.weights.flush_gradients(last=False)

    def _buffer(self, action: Action) -> Tensor:
        return self.pipeline.hidden_buffer(self.batches[action.batch])

    def _receive(self, action: Action) -> Tensor | None:
        if action not in self.inbox:
            return None
        tensor, transfer = self.inbox.pop(action)
        _wait(transfer)
        return tensor


def _wait(transfer: Transfer) -> None:
    with phase("waiting"):
        transfer.wait()
