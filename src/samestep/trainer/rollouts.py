"""The steps of an objective that trains on the model's own answers. See `Needs.samples`.

A step's rows are prompts. Every rank gets all of their samples and rewards, so advantages and counts are over the whole
step. The samples then become documents, and the engine takes the step as it takes any other.

A round is the steps whose prompts are sampled together, with the weights before the first of them. A checkpoint in the
middle of a round holds the samples of its remaining steps, since those weights are gone.
"""

import json
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import chain, groupby, islice, starmap
from typing import Any

import torch
from torch import Tensor

from samestep import storage
from samestep.callbacks.watchdog import report_progress
from samestep.checkpoint.store import Checkpoint
from samestep.data.loader import CollateJob, Feed, collate_tokens
from samestep.data.microbatch import BatchingConfig
from samestep.data.prompts import Prompt
from samestep.data.steps import EVAL_ROWS_PER_RANK, StepRows
from samestep.distributed import World
from samestep.engine.engine import Engine
from samestep.errors import InputError
from samestep.modalities.base import Modality
from samestep.scoring.function import Answer
from samestep.scoring.scorers import Position, Scorers
from samestep.timers import phase
from samestep.trainer.reference_policy import ReferencePolicy
from samestep.trainer.rollout_batches import Groups, RolloutBatches, RolloutDocument
from samestep.trainer.rollout_records import shown_rollouts, statistics
from samestep.types import Objective, Progress, Record, Rollout, Sampling, StepData

log = logging.getLogger(__name__)

_FORMAT = 1
_STORED = "rollouts/round"
_CHECKED_PROMPTS = 64  # of each source, before the weights are loaded
_SHOWN_EVERY_STEPS = 10


def load_rewards(modality: Modality, world: World, training: bool) -> Scorers:
    """Load the scorers, and refuse one that cannot take the first prompts."""
    config = modality.config
    scorers = Scorers(config.objective.rewards, config.timeout, config.seed)
    if not scorers.specs:
        raise InputError("objective.rewards is missing; set it like objective.rewards=[number] or [FILE.py:FUNCTION]")
    scorers.load_models(world)
    for source in modality.datasets.train.sources if training else ():
        scorers.check([modality.prompt_of(document) for document in islice(source.rows.examples(), _CHECKED_PROMPTS)])
    return scorers


class Rollouts:
    """Every rank makes every call."""

    def __init__(
        self, modality: Modality, engine: Engine, scorers: Scorers | None, checkpoint: Checkpoint | None, training: bool
    ) -> None:
        """The engine has the weights of `checkpoint`."""
        self._modality, self._engine, self._scorers, self._checkpoint = modality, engine, scorers, checkpoint
        self._needs, self._world = modality.needs, engine.world
        self.batches = RolloutBatches(modality, engine, modality.feed_of((), engine.loader.batching).by_rows)
        continued = checkpoint if training and checkpoint and self._continues(checkpoint) else None
        self._reference = (
            ReferencePolicy(engine.model, continued) if training and self._needs.reference_policy else None
        )
        self._upcoming: list[StepRows] = []  # the next step, and the later ones of its round
        #: By step, each prompt's origin and its rollouts, which have been sampled and not yet trained on.
        self._round: dict[int, list[tuple[list[int], list[Rollout]]]] = self._stored_round(continued)
        self._warned: set[str] = set()
        self.position = Position()  # what the scorers are told. It is set before each step and evaluation

    @cached_property
    def sampling(self) -> Sampling:
        modality = self._modality
        prompt_format = modality.prompt_format(self._checkpoint)
        return modality.training_sampling(prompt_format, raw_logprobs=True, **dict(modality.config.sampling))

    def steps(self, feed: Feed) -> Generator[StepData]:
        """Steps without micro-batches. Each has to go through `sampled` before the next is asked for."""
        for _, of_round in groupby(feed.steps(), lambda rows: (rows.progress.step - 1) // self._needs.steps_per_round):
            steps = list(of_round)
            for index, rows in enumerate(steps):
                self._upcoming = steps[index:]
                yield StepData([], rows.progress, {"rows": len(rows.rows)})

    def sample_round(self) -> None:
        """Sample and score the rest of the round, unless the next step has its rollouts. No weight changes in here."""
        rows, step = self._upcoming[0].rows, self._upcoming[0].progress.step
        if [ids for ids, _ in self._round.get(step, ())] == [_ids(row[0]) for row in rows]:
            return
        positions = [at for s in self._upcoming for at in range(s.progress.rows - len(s.rows), s.progress.rows)]
        rows = [row for upcoming in self._upcoming for row in upcoming.rows]
        between = partial(report_progress, f"sampling for step {step}")
        groups = self._rollouts(rows, positions, self._needs.samples, step, between)
        later = groups[len(self._upcoming[0].rows) :]
        if later:
            old = self.batches.logprobs(later, self.sampling.temperature)
            groups[-len(later) :] = _with_values(later, "old", old)
        entries = iter([(_ids(row[0]), [d.rollout for d in group]) for row, group in zip(rows, groups, strict=True)])
        self._round = {s.progress.step: list(islice(entries, len(s.rows))) for s in self._upcoming}

    def sampled(self, data: StepData, before: Progress, objective: Objective) -> tuple[StepData, list[Record]]:
        """The next step with its micro-batches, after `sample_round`; and records that show a few of its rollouts."""
        rows, step = self._upcoming[0].rows, data.progress.step
        prepared, metrics = objective.prepare_rollouts([rollouts for _, rollouts in self._round[step]])
        prompts = (self._modality.prompt_of(row[0]) for row in rows)
        groups = [
            [RolloutDocument(prompt, rollout, row[0].source) for rollout in rollouts]
            for row, prompt, rollouts in zip(rows, prompts, prepared, strict=True)
        ]
        tokens = sum(document.length for group in groups for document in group)
        data = replace(
            data,
            progress=replace(data.progress, tokens=before.tokens + tokens),
            counts={**data.counts, "tokens": tokens},
            metrics=statistics(groups) | metrics,
        )
        shown = shown_rollouts(groups, step) if step == 1 or step % _SHOWN_EVERY_STEPS == 0 else []
        return self._with_batches(data, groups), shown

    def evaluate(
        self,
        feed: Feed,
        objective: Objective,
        between: Callable[[], None],
        after_batch: Callable[[Sequence[Any]], None],
    ) -> dict[str, Any]:
        """One sample for each prompt, with the same random numbers each time. With rewards, the loss is -reward."""
        rows = [row for step in feed.steps() for row in step.rows]
        groups = self._rollouts(rows, range(len(rows)), 1, 0, between)
        fields = {name: value for name, value in statistics(groups).items() if name != "reward_std"}
        if self._scorers:
            after_batch([])  # The set is one batch, and scoring it needs no micro-batch.
            return {"loss": float("nan") if fields["reward"] is None else 0 - fields["reward"]} | fields

        def steps() -> Iterator[StepData]:
            size = EVAL_ROWS_PER_RANK * self._engine.loader.batching.dp_size
            for first in range(0, len(groups), size):
                between()
                yield (data := self.batches.step(groups[first : first + size], StepData([])))
                after_batch(data.batches)

        return self._engine.evaluate(steps(), objective) | fields

    def state_dict(self, step: int) -> dict[str, Tensor]:
        """What a run needs to go on after `step`, beside the weights and the optimizer's state."""
        tensors = self._reference.state_dict() if self._reference else {}
        if later := {number: entries for number, entries in self._round.items() if number > step}:
            content = json.dumps({"format": _FORMAT, "steps": later}, default=asdict).encode()
            tensors[_STORED] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        return tensors

    def _rollouts(
        self, rows: Sequence[Any], positions: Sequence[int], samples: int, step: int, between: Callable[[], None]
    ) -> list[list[RolloutDocument]]:
        with phase("sampling"):
            prompts = self._world.on_all_ranks(lambda: [self._modality.prompt_of(row[0]) for row in rows])
            groups = self._sample(prompts, positions, samples, step, between)
        with phase("scoring"):
            groups = self._score(prompts, groups)
        return [
            [RolloutDocument(prompt, rollout, row[0].source) for rollout in group]
            for row, prompt, group in zip(rows, prompts, groups, strict=True)
        ]

    def _sample(
        self, prompts: Sequence[Prompt], positions: Sequence[int], samples: int, step: int, between: Callable[[], None]
    ) -> list[list[Rollout]]:
        """A sample's random numbers depend on the seed, the step, its prompt's position in the run and its number."""
        sampling = replace(self.sampling, step=step)
        requests = [replace(p.request, row=at, samples=samples) for p, at in zip(prompts, positions, strict=True)]
        return [
            [Rollout(c.tokens, [1.0] * len(c.tokens), c.logprobs, c.stopped, sampling.text(c)) for c in completions]
            for completions in self._engine.generate(requests, sampling, between)
        ]

    def _score(self, prompts: Sequence[Prompt], groups: list[list[Rollout]]) -> list[list[Rollout]]:
        if self._scorers is None:
            return groups
        answers = [Answer(p, r.text, r.tokens) for p, group in zip(prompts, groups, strict=True) for r in group]
        scores = self._scorers.score(answers, self._world, self.position)
        for name, values in scores.items():
            if None in values and name not in self._warned:
                self._warned.add(name)
                log.warning(
                    f"{name} gives no reward to {values.count(None):,} of {len(values):,} answers, such as one to "
                    f"{answers[values.index(None)].prompt.origin}. An answer with no reward at all has no advantage"
                )
        rewards = self._scorers.weighted(scores)

        def with_scores(index: int, rollout: Rollout) -> Rollout:
            values, notes = {name: scores[name][index] for name in scores}, scores.notes_on(index)
            return replace(rollout, reward=rewards[index], scores=values, metrics=scores.metrics, notes=notes)

        scored = starmap(with_scores, enumerate(chain.from_iterable(groups)))
        return [list(islice(scored, len(group))) for group in groups]

    def _with_batches(self, data: StepData, groups: Groups) -> StepData:
        # The experts' balancing loss has a gradient for every token, whatever the objective's loss is.
        runs = ("train", "count") if self._engine.model.network.routing else ("train",)
        trained = [[document for document in group if document.rollout.use in runs] for group in groups]
        if self._reference:
            with phase("forward"), self._reference.in_place():
                trained = _with_values(trained, "reference", self.batches.logprobs(trained, self.sampling.temperature))
        if counted := [d for group in groups for d in group if d.rollout.use not in (*runs, "none")]:
            data = replace(data, only_counted=collate_tokens(CollateJob(counted, BatchingConfig("packed", 0))))
        with phase("data"):
            return self.batches.step(trained, data)

    def _continues(self, checkpoint: Checkpoint) -> bool:
        """False if a new run only starts from the checkpoint's weights."""
        config = self._modality.config
        is_ours = config.output and checkpoint.path.parent.parent == storage.place(str(config.output))
        return bool(is_ours) or "data" not in config.resume.without

    def _stored_round(self, checkpoint: Checkpoint | None) -> dict[int, list[tuple[list[int], list[Rollout]]]]:
        if checkpoint is None or _STORED not in checkpoint.tensors.entries:
            return {}
        stored = json.loads(checkpoint.tensors.read([_STORED])[_STORED].numpy().tobytes())
        if stored["format"] > _FORMAT:
            raise InputError(f"{checkpoint.path} was written by a newer samestep")
        return {
            int(step): [(ids, [Rollout(**fields) for fields in rollouts]) for ids, rollouts in entries]
            for step, entries in stored["steps"].items()
        }


def _ids(document: Any) -> list[int]:
    return document.dataset.tokens[document.start : document.start + document.length].tolist()


def _with_values(groups: Groups, name: str, values: dict[RolloutDocument, list[float]]) -> list[list[RolloutDocument]]:
    def with_value(document: RolloutDocument) -> RolloutDocument:
        per_target = {**document.rollout.per_target, name: values[document]}
        return replace(document, rollout=replace(document.rollout, per_target=per_target))

    return [list(map(with_value, group)) for group in groups]
