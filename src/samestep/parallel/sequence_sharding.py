"""How the tensor- and context-parallel ranks divide a micro-batch. See `samestep.types.SequenceSharding`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from samestep.parallel.collectives import Group
from samestep.parallel.context import ContextParallel
from samestep.parallel.mesh import ParallelMesh
from samestep.parallel.tensor import TensorParallel
from samestep.parallel.vocabulary import VocabParallel
from samestep.types import Batch, BatchFormat, Divergence, Head, SequenceSharding, TokenShard


@dataclass(frozen=True)
class ModelParallelSharding(SequenceSharding):
    """Only packed micro-batches are divided by token. Every one of these ranks computes all tokens of a padded one."""

    axes: ParallelMesh
    tensor: TensorParallel | None
    vocabulary: VocabParallel | None
    context: ContextParallel | None
    sequence_parallel: bool
    splits_the_model = True

    @property
    def token_multiple(self) -> int:
        return self.axes.context.size * self.sequence_shards("packed")

    def sequence_shards(self, batch_format: BatchFormat) -> int:
        return self.axes.tensor.size if self.sequence_parallel and batch_format == "packed" else 1

    def divide(self, batch: Batch) -> Batch:
        return self.context.divide(batch) if self.context else batch

    def exchange(self, batch: Batch) -> Callable[..., Tensor] | None:
        return self.context.exchange(batch.part) if self.context and batch.part else None

    def forward_context(self, batch: Batch, batch_format: BatchFormat) -> AbstractContextManager[None]:
        if self.context:
            self.context.begin(batch)
        return self.tensor.forward_context(self.sequence_shards(batch_format) > 1) if self.tensor else nullcontext()

    def chunking(self, device: torch.device, compiled: bool) -> dict[str, Any]:
        return self.vocabulary.chunking(device, compiled) if self.vocabulary else {}

    def head(self, head: Head, batch: Batch, chunked: bool) -> Head:
        copies = (1 if batch.part else self.axes.context.size) * (1 if chunked else self.axes.tensor.size)
        if copies == 1 and not batch.part:
            return head
        return _SharedHead(head, batch.part, len(batch.target_ids), self.axes.context, copies)

    def select_block_tokens(self, per_token: Tensor, batch: Batch, batch_format: BatchFormat) -> Tensor:
        local = per_token[batch.part.places[batch.part.rank]] if batch.part else per_token
        return self.axes.tensor.local_chunk(local, 0) if self.sequence_shards(batch_format) > 1 else local

    def copies(self, batch: Batch, batch_format: BatchFormat) -> int:
        context_copies = 1 if batch.part else self.axes.context.size
        return context_copies * self.axes.tensor.size // self.sequence_shards(batch_format)

    def sum_(self, tensor: Tensor) -> Tensor:
        return self.axes.tokens.all_reduce_(tensor)


@dataclass(frozen=True)
class _SharedHead(Head):
    """Gives every rank the values of the full micro-batch, while each backpropagates only its own share."""

    local_head: Head
    part: TokenShard | None
    targets: int  # in the full micro-batch
    group: Group
    copies: int  # the number of ranks that would all backpropagate the same gradient

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local_head, name)

    def cross_entropy(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        loss, losses, hits = self.local_head.cross_entropy(weights[self.part.targets] if self.part else weights)
        losses, hits = self._gather(losses, hits)
        return (losses * weights.detach()).sum() + (loss - loss.detach()) / self.copies, losses, hits

    def logprobs_and_hits(self) -> tuple[Tensor, Tensor]:
        local, hits = self.local_head.logprobs_and_hits()
        logprobs, hits = self._gather(local.detach(), hits)
        zero = (local - local.detach()) / self.copies  # it adds nothing to the value, and carries the gradient
        return logprobs.index_add(0, self.part.targets, zero) if self.part else logprobs + zero, hits

    def at_temperature(self, temperature: float) -> Head:
        return replace(self, local_head=self.local_head.at_temperature(temperature))

    def scores(self) -> Tensor:
        local = self.local_head.scores()
        zero = (local - local.detach()) / self.copies
        if self.part is None:
            return local.detach() + zero
        full = local.new_zeros(self.targets, local.shape[1]).index_copy_(0, self.part.targets, local.detach())
        return self.group.all_reduce_(full).index_add(0, self.part.targets, zero)

    def divergence(self, weights: Tensor, divergence: Divergence) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        loss, *local = self.local_head.divergence(weights[self.part.targets] if self.part else weights, divergence)
        divergences, lm_losses, hits = self._gather(*local)
        value = (divergence.loss(divergences, lm_losses) * weights.detach()).sum()
        return value + (loss - loss.detach()) / self.copies, divergences, lm_losses, hits

    def _gather(self, *per_target: Tensor) -> tuple[Tensor, ...]:
        """The last of `per_target` is the hits."""
        if self.part is None:
            return per_target
        local = torch.stack(per_target)
        full = local.new_zeros(len(local), self.targets).index_copy_(1, self.part.targets, local)
        return *self.group.all_reduce_(full)[:-1], full[-1] > 0
