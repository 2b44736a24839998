"""A config's language model, tuned on preference pairs. See `modalities.base`."""

import logging
from collections.abc import Generator
from typing import Any

from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.data.loader import evaluation_rows
from samestep.data.sampler import Sampler
from samestep.distributed import World
from samestep.errors import InputError, some
from samestep.metrics import MetricSums
from samestep.modalities.datasets import Datasets
from samestep.modalities.text import Language, LanguageRig, held_out
from samestep.models.structure import random_settings
from samestep.optim.optimizer import Optimizer
from samestep.trainer.build import Machine, assemble
from samestep.trainer.reference_logprobs import ReferenceLogprobs
from samestep.types import Progress, StepData

log = logging.getLogger(__name__)


class Preferences(Language):
    planned: Sampler

    def course(self, origin: Progress) -> Sampler:
        self.planned = super().course(origin)
        return self.planned

    def assemble(self, world: World, checkpoint: Checkpoint | None, *, training: bool) -> "_Rig":
        inputs = self.inputs
        self.use_form_of(checkpoint, training)
        machine, scores = assemble_for_pairs(inputs, world, checkpoint, training=training)
        splits = ["eval", *["test"] * training, *["train"] * bool(self.config.eval.train_rows)]
        # Now, while the weights may still be the initial ones.
        scores.require(
            self.planned.rows_used() if training else (),
            *(
                evaluation_rows(parts, max_rows)
                for sets, max_rows in (held_out(inputs, split) for split in splits)
                for parts in sets.values()
            ),
        )
        return _Rig(self, machine, scores, training)


def assemble_for_pairs(
    inputs: Datasets, world: World, checkpoint: Checkpoint | None, *, training: bool
) -> tuple[Machine, ReferenceLogprobs]:
    """Its loader deals whole pairs, with the scores that have been required."""
    asked, longest = inputs.config.layout, inputs.longest_row
    if asked.micro_batch_tokens != "auto" and inputs.longest_document <= asked.micro_batch_tokens < longest:
        log.warning(f"A pass holds whole pairs, so layout.micro_batch_tokens is raised to the longest, {longest}")
        layout = asked.model_copy(update={"micro_batch_tokens": longest})
        inputs.config = inputs.config.model_copy(update={"layout": layout})
    machine = assemble(inputs, world, checkpoint, training=training)
    if machine.loader.form == "single":
        raise InputError("objective.kind = dpo needs both sides of a pair in one pass, and this model takes only one")
    if training and (sources := random_settings(machine.network.model)):
        log.warning(f"Training without {some(sources)}, since the model has to start equal to its reference")
    scores = ReferenceLogprobs(inputs, machine, checkpoint, training)
    machine.loader.whole_rows, machine.loader.complete = True, scores.complete
    return machine, scores


class _Rig(LanguageRig):
    def __init__(self, subject: Preferences, machine: Machine, scores: ReferenceLogprobs, training: bool) -> None:
        super().__init__(subject, machine, training)
        self._scores, self._rows_scored = scores, subject.planned.timeline.total_rows if training else 0

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | self._scores.metadata()

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self._scores.tensors()

    def steps(self, course: Sampler, start: Progress) -> Generator[StepData]:
        if course.timeline.total_rows > self._rows_scored:  # a control file has made the run longer
            self._scores.require(course.rows_used())
            self._rows_scored = course.timeline.total_rows
        return super().steps(course, start)

    def train(self, data: StepData, optimizer: Optimizer, step: int, lr: float) -> MetricSums:
        self._scores.weights_have_moved = True
        if self._machine.network.training:  # which every evaluation turns back on
            self._machine.network.eval()
        return super().train(data, optimizer, step, lr)
