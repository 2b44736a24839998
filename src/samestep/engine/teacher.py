"""A frozen second model, which gives each micro-batch its hidden states at the targets and its output layer.

The teacher is data parallel over all ranks, whatever the student's axes are, so it need not support them. The N ranks
that share the student's micro-batches take N of those at a time, and divide their documents among themselves. Each rank
then holds about one micro-batch's hidden states. Just before the student runs a micro-batch, an all-reduce puts its
states together. Every rank has the teacher's whole output layer, and uses the rows of its shard of the vocabulary.

No collective may run in the middle of a pipeline's schedule, so there the teacher runs the entire step first, and the
last stage keeps the hidden states in host memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.data.loader import Loader
from samestep.data.microbatch import split_by_tokens
from samestep.devices import is_gpu
from samestep.engine.parallel_model import ParallelModel
from samestep.models.cost import Cost
from samestep.parallel.collectives import Group
from samestep.parallel.mesh import ParallelMesh
from samestep.timers import phase
from samestep.types import Batch, Divergence, TeacherOutput


class _Document(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray
    batch: int  # the index of the student's micro-batch that has it
    targets: slice  # among the targets of that micro-batch

    @property
    def length(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Teacher:
    """Every rank makes every call."""

    model: ParallelModel
    loader: Loader
    vocabulary: int  # the number of token ids that both models have
    cost: Cost
    divergence: Divergence  # the objective's, for trial micro-batches

    def attach(self, batches: Sequence[Batch], mesh: ParallelMesh | None, max_tokens: int) -> Sequence[Batch]:
        """The student's micro-batches, with `Batch.teacher`. Take each one once and in order, as a runner does.

        `mesh` and `max_tokens`, the size of a micro-batch, are the student's.
        """
        self.model.refresh()
        if mesh is None:
            return _GradedBatches(self, batches, Group(), Group(), max_tokens)
        graded = _GradedBatches(self, batches, mesh.tokens, mesh.pipeline, max_tokens // mesh.context.size)
        if mesh.pipeline.size == 1:
            return graded
        is_last_stage = mesh.pipeline.rank == mesh.pipeline.size - 1
        return [_with_states_on_host(batch) if is_last_stage else replace(batch, teacher=None) for batch in graded]

    def run(self, documents: Sequence[_Document]) -> TeacherOutput:
        batch = self.loader.batch([(document.ids, document.is_target) for document in documents])
        with torch.no_grad():
            ((output, _),) = self.model.forward([batch.to(self.model.world.device)], self._read)
        return output

    def _read(self, batch: Batch, head: Any) -> tuple[Any, None]:
        hidden, weight, bias, _ = head.operands()
        bias = None if bias is None else bias[: self.vocabulary]
        # FSDP leaves the weights outside the blocks gathered after this forward pass.
        return TeacherOutput(hidden, weight[: self.vocabulary], bias, head.rule), None


class _GradedBatches(Sequence[Batch]):
    """Runs the teacher only when a micro-batch is asked for, so that a step's hidden states never exist together."""

    def __init__(
        self, teacher: Teacher, batches: Sequence[Batch], tokens: Group, pipeline: Group, max_tokens: int
    ) -> None:
        """The ranks of the `tokens` and `pipeline` groups have the same `batches`."""
        self._teacher, self._batches, self._groups = teacher, batches, (tokens, pipeline)
        self._ranks, rank = tokens.size * pipeline.size, pipeline.rank * tokens.size + tokens.rank
        documents = [_documents_of(batch.on_host or batch, index) for index, batch in enumerate(batches)]
        # In a bitwise run, nothing about a micro-batch may depend on which others its rank has.
        is_bitwise = teacher.loader.batching.bitwise
        self._per_round = 1 if is_bitwise else self._ranks
        rounds = []
        for first in range(0, len(batches), self._per_round):
            of_round = list(chain(*documents[first : first + self._per_round]))
            longest = max((d.length for d in (of_round if is_bitwise else chain(*documents))), default=0)
            batching = replace(teacher.loader.batching, max_tokens=max(max_tokens, longest), dp_size=self._ranks)
            rounds.append(split_by_tokens([[document] for document in of_round], batching)[rank])
        # FSDP needs every rank of the job to run the teacher equally often, if need be on a dummy.
        counts = teacher.model.world.all_reduce_max([len(work) for work in rounds])
        self._rounds = [work + [[]] * (count - len(work)) for work, count in zip(rounds, counts, strict=True)]
        self._states: dict[int, list[tuple[slice, Tensor]]] = {}  # what this rank has computed of each micro-batch
        self._layer: TeacherOutput  # set by the first round

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        batch, (tokens, pipeline) = self._batches[index], self._groups
        with phase("forward"):
            if index % self._per_round == 0:
                self._layer = self._run_round(index // self._per_round)
            hidden = self._layer.hidden.new_zeros(len(batch.target_ids), self._layer.hidden.shape[1])
            for targets, states in self._states.pop(index, ()):
                hidden[targets] = states
            tokens.all_reduce_(hidden)
            hidden = pipeline.all_reduce_(hidden[batch.part.targets] if batch.part else hidden)
        return replace(batch, teacher=self._layer._replace(hidden=hidden))

    def _run_round(self, number: int) -> TeacherOutput:
        """Keeps the hidden states, and returns the output layer with none of them."""
        for documents in self._rounds[number]:
            output = self._teacher.run(documents)
            sizes = [document.targets.stop - document.targets.start for document in documents]
            for document, states in zip(documents, output.hidden.split(sizes) if documents else (), strict=True):
                self._states.setdefault(document.batch, []).append((document.targets, states))
        return output._replace(hidden=output.hidden[:0].clone())


def _documents_of(batch: Batch, index: int) -> list[_Document]:
    """Those documents of a micro-batch on the host that have targets."""
    is_token = batch.attention_mask.numpy().flatten()
    is_target = np.zeros_like(is_token)
    is_target[batch.target_positions.numpy() + 1] = True
    ends = np.cumsum(batch.lengths)[:-1]
    all_ids, all_targets = (
        np.split(batch.input_ids.numpy().flatten()[is_token], ends),
        np.split(is_target[is_token], ends),
    )
    documents, first = [], 0
    for ids, targets in zip(all_ids, all_targets, strict=True):
        if count := int(targets.sum()):
            documents.append(_Document(ids, targets, index, slice(first, first + count)))
            first += count
    return documents


def _with_states_on_host(batch: Batch) -> Batch:
    """The copy does not block. Nothing reads it but the copy back to the device, which is on the same stream."""
    assert batch.teacher is not None
    hidden = batch.teacher.hidden
    return replace(batch, teacher=batch.teacher._replace(hidden=hidden.to("cpu", non_blocking=is_gpu(hidden.device))))
