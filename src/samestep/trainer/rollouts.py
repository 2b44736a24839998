"""The steps of an objective that trains on the model's own answers. See `Needs.samples`.

A step's rows are prompts. Every rank gets all of their samples and rewards, so advantages and counts are over the whole
step. The samples then become documents, and the engine takes the step as it takes any other.
"""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, groupby, islice, starmap
from typing import Any

from torch import Tensor

from samestep.callbacks.watchdog import report_progress
from samestep.checkpoint.store import Checkpoint
from samestep.data.loader import Feed
from samestep.data.prompts import Prompt
from samestep.data.steps import EVAL_ROWS_PER_RANK, StepRows
from samestep.distributed import World
from samestep.engine.engine import Engine
from samestep.errors import InputError
from samestep.modalities.base import Modality
from samestep.scoring.function import Answer
from samestep.scoring.scorers import Position, Scorers
from samestep.timers import phase
from samestep.tools.conversations import Conversations
from samestep.trainer.reference_policy import ReferencePolicy
from samestep.trainer.rollout_batches import Groups, RolloutBatches, RolloutDocument
from samestep.trainer.rollout_records import shown_rollouts, statistics
from samestep.trainer.rollout_round import Round
from samestep.trainer.tool_use import conversations_for
from samestep.types import Completion, GenerationRequest, Objective, Progress, Record, Rollout, Sampling, StepData

log = logging.getLogger(__name__)

_CHECKED_PROMPTS = 64  # of each source, before the weights are loaded
_SHOWN_EVERY_STEPS = 10


def load_rewards(modality: Modality, world: World, training: bool) -> Scorers:
    """Load the scorers, and refuse one that cannot take the first prompts."""
    config = modality.config
    scorers = Scorers(config.objective.rewards, config.timeout, config.seed)
    if not scorers.specs:
        raise InputError("objective.rewards is missing; set it like objective.rewards=[number] or [FILE.py:FUNCTION]")
    scorers.load_models(world)
    checked: list[Prompt] = []
    for source in modality.datasets.train.sources if training else ():
        scorers.check(prompts := list(map(modality.prompt_of, islice(source.rows.examples(), _CHECKED_PROMPTS))))
        checked += prompts
    if checked and scorers.need_references and all(prompt.reference is None for prompt in checked):
        raise InputError(
            f"objective.rewards compares answers with references, and the records from {checked[0].origin} on have "
            "none; call their column answer, or give it the role completion in data.columns"
        )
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
        continued = checkpoint if training and checkpoint and checkpoint.is_continued_by(modality.config) else None
        self._reference = (
            ReferencePolicy(engine.model, continued) if training and self._needs.reference_policy else None
        )
        self._upcoming: list[StepRows] = []  # the next step, and the later ones of its round
        self._round = Round.load(continued, modality) if continued else None
        self._new_groups: Groups = []  # of a round that has been sampled, and has not begun
        self._training, self._warned = training, set[str]()
        self.position = Position()  # what the scorers are told. It is set before each step and evaluation

    @cached_property
    def sampling(self) -> Sampling:
        modality = self._modality
        prompt_format = modality.prompt_format(self._checkpoint)
        return modality.training_sampling(prompt_format, raw_logprobs=True, **dict(modality.config.sampling))

    @cached_property
    def conversations(self) -> Conversations | None:
        return conversations_for(self._modality, self._world)

    def steps(self, feed: Feed) -> Generator[StepData]:
        """Steps without micro-batches. Each goes through `sample_round` and `sampled` before the next is asked for."""
        length = self._needs.steps_per_round * self._needs.iterations
        for _, of_round in groupby(feed.steps(), lambda rows: (rows.progress.step - 1) // length):
            steps = list(of_round)
            for index, rows in enumerate(steps):
                self._upcoming = steps[index:]
                yield StepData([], rows.progress)

    def sample_round(self) -> None:
        """Sample and score the prompts of a round, if the next step begins one. No weight changes in here."""
        first = self._upcoming[0]
        if self._round is None or not self._round.covers(first.progress):
            rows, step = [row for upcoming in self._upcoming for row in upcoming.rows], first.progress.step
            start, between = first.progress.rows - len(first.rows), partial(report_progress, f"sampling step {step}")
            self._new_groups = self._rollouts(rows, range(start, start + len(rows)), self._needs.samples, step, between)

    def sampled(self, data: StepData, before: Progress, objective: Objective) -> tuple[StepData, list[Record]]:
        """The next step with its micro-batches, and records that show a few of its rollouts."""
        if self._new_groups:
            with phase("forward"):
                self._round, self._new_groups = self._begin_round(self._new_groups, objective), []
        groups, fields = self.update_at(step := data.progress.step)
        tokens = sum(document.length for group in groups for document in group)
        progress = replace(data.progress, tokens=before.tokens + tokens)
        data = StepData([], progress, {"rows": len(groups), "tokens": tokens}, metrics=statistics(groups) | fields)
        shown = shown_rollouts(groups, step) if step == 1 or step % _SHOWN_EVERY_STEPS == 0 else []
        with phase("data"):
            return self.batches.step(groups, data), shown

    def update_at(self, step: int) -> tuple[Groups, Record]:
        """The groups of a step of the present round, and the objective's fields for its record."""
        assert self._round is not None
        return self._round.update_at(step)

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
        if self._modality.config.eval.scores:  # which report `cut_off` for their greedy answers
            fields["sampled_cut_off"] = fields.pop("cut_off")
        if self._scorers:
            after_batch([])  # The set is one batch, and scoring it needs no micro-batch.
            return {"loss": float("nan") if fields["reward"] is None else 0 - fields["reward"]} | fields

        def steps() -> Iterator[StepData]:
            size = EVAL_ROWS_PER_RANK * self._engine.loader.batching.nominal_ranks
            for first in range(0, len(groups), size):
                between()
                yield (data := self.batches.step(groups[first : first + size], StepData([])))
                after_batch(data.batches)

        return self._engine.evaluate(steps(), objective) | fields

    def state_dict(self, step: int) -> dict[str, Tensor]:
        """What a run needs to go on after `step`, beside the weights and the optimizer's state."""
        tensors = self._reference.state_dict() if self._reference else {}
        return tensors | (self._round.state_dict(step) if self._round else {})

    def _rollouts(
        self, rows: Sequence[Any], positions: Sequence[int], samples: int, step: int, between: Callable[[], None]
    ) -> list[list[RolloutDocument]]:
        with phase("sampling"):
            prompts = self._world.on_all_ranks(lambda: [self._modality.prompt_of(row[0]) for row in rows])
            groups = self._sample(prompts, positions, samples, step, between)
        with phase("scoring"):
            groups = self._score(prompts, groups)
        return [
            [RolloutDocument(prompt, rollout, row[0]) for rollout in group]
            for row, prompt, group in zip(rows, prompts, groups, strict=True)
        ]

    def _sample(
        self, prompts: Sequence[Prompt], positions: Sequence[int], samples: int, step: int, between: Callable[[], None]
    ) -> list[list[Rollout]]:
        """A sample's random numbers depend on the seed, the step, its prompt's position in the run and its number."""
        sampling = replace(self.sampling, step=step)
        requests = [replace(p.request, row=at, samples=samples) for p, at in zip(prompts, positions, strict=True)]

        def generate(of_turn: Sequence[GenerationRequest]) -> list[list[Completion]]:
            """Only the turn that runs out of memory runs again, so no tool is called twice."""
            return self._engine.retrying(lambda _: self._engine.generate(of_turn, sampling, between))

        if self.conversations:
            return self.conversations.sample(generate, prompts, requests, sampling, between)
        return [
            [Rollout(c.tokens, [1.0] * len(c.tokens), c.logprobs, c.stopped, sampling.text(c)) for c in completions]
            for completions in generate(requests)
        ]

    def _score(self, prompts: Sequence[Prompt], groups: list[list[Rollout]]) -> list[list[Rollout]]:
        if self._scorers is None:
            return groups
        answers = [Answer.of(p, r) for p, group in zip(prompts, groups, strict=True) for r in group]
        scores = self._scorers.score(answers, self._world, self.position)
        rewards = self._scorers.weighted(scores)
        # Before its first step, a run tries an evaluation of a single prompt, whose counts would say nothing.
        for name, values in scores.items() if self.position.in_step or not self._training else ():
            if None in values and name not in self._warned:
                self._warned.add(name)
                outcome = f"{rewards.count(None):,} have no reward at all, and so no advantage"
                log.warning(
                    f"{name} gives no reward to {values.count(None):,} of {len(values):,} answers, such as one to "
                    f"{answers[values.index(None)].prompt.origin}; "
                    f"{outcome if None in rewards else 'the other rewards score them'}"
                )

        def with_scores(index: int, rollout: Rollout) -> Rollout:
            values, notes = {name: scores[name][index] for name in scores}, scores.notes_on(index)
            return replace(rollout, reward=rewards[index], scores=values, metrics=scores.metrics, notes=notes)

        scored = starmap(with_scores, enumerate(chain.from_iterable(groups)))
        return [list(islice(scored, len(group))) for group in groups]

    def _begin_round(self, groups: Groups, objective: Objective) -> Round:
        """With several iterations, each step has read only a part of the prompts that an update has."""
        steps, iterations, temperature = self._upcoming, self._needs.iterations, self.sampling.temperature
        remaining, updates = iter(groups), list[tuple[Groups, Record]]()
        for first in range(0, len(steps), iterations):
            size = sum(len(step.rows) for step in steps[first : first + iterations])
            updates.append(self._prepared(list(islice(remaining, size)), objective))
        for index, (of_update, fields) in enumerate(updates):
            if index or len(steps) > len(updates):  # it is trained on after the weights have changed
                updates[index] = self.batches.with_logprobs("old", of_update, temperature), fields
        if self._reference:
            with self._reference.in_place():
                updates = [(self.batches.with_logprobs("reference", g, temperature), fields) for g, fields in updates]
        return Round(steps[0].progress.step, [step.progress.rows for step in steps], updates)

    def _prepared(self, groups: Groups, objective: Objective) -> tuple[Groups, Record]:
        def updated(document: RolloutDocument, rollout: Rollout) -> RolloutDocument:
            # The experts' balancing loss has a gradient for every token, whatever the objective's loss is.
            if rollout.use == "count" and self._engine.model.network.routing:
                rollout = replace(rollout, use="train")
            return replace(document, rollout=rollout)

        prepared, fields = objective.prepare_rollouts([[document.rollout for document in group] for group in groups])
        return [list(map(updated, *pair)) for pair in zip(groups, prepared, strict=True)], fields
