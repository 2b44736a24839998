"""`eval.scores`: the model answers each record of an evaluation set, and scorers judge the answers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from samestep.data.prompts import Prompt
from samestep.distributed import World
from samestep.modalities.base import Modality
from samestep.scoring.function import Answer
from samestep.scoring.records import answer_record, known_mean
from samestep.scoring.scorers import Position, Scorers
from samestep.trainer.build import Setup
from samestep.types import Record, Sampling

log = logging.getLogger(__name__)

WEIGHTED = "weighted_score"
_SHOWN_ANSWERS = 8


class AnswerScores:
    """Every rank makes every call."""

    def __init__(self, modality: Modality, world: World) -> None:
        config = modality.config
        self._modality, self._world, self._settings = modality, world, config.eval
        self._scorers = Scorers(self._settings.scores, config.timeout, config.seed)
        self._scorers.load_models(world)
        self._is_weighted = any(spec.weight != 1 for spec in self._settings.scores)
        self._prompts: dict[tuple[str, str], list[Prompt]] = {}
        self._warned: set[tuple[str, str]] = set()

    def fingerprints(self) -> dict[str, str]:
        """For each field that scores add to a record, a hash of the settings that decide it."""
        specs, limit = self._scorers.specs, self._settings.max_new_tokens
        fields = {name: f"{self._scorers.fingerprint(name)} {limit}" for name in specs}
        if self._is_weighted:
            fields[WEIGHTED] = " ".join(f"{spec.weight} {fields[name]}" for name, spec in specs.items())
        return fields | dict.fromkeys(("answers", "cut_off"), str(limit))

    def prompts(self, split: str, name: str) -> list[Prompt]:
        """They are read and checked once."""
        if (split, name) not in self._prompts:
            prompts = self._world.on_all_ranks(lambda: self._modality.evaluation_prompts(split, name))
            self._scorers.check(prompts)
            self._prompts[split, name] = prompts
        return self._prompts[split, name]

    def evaluate(
        self, setup: Setup, split: str, name: str, between: Callable[[], None], position: Position
    ) -> tuple[dict[str, float | None], list[Record]]:
        """The set's fields, and a few of its answers. Those are to the same records each time."""
        prompts, modality = self.prompts(split, name), self._modality
        prompt_format = modality.prompt_format(setup.checkpoint)
        if any(not isinstance(prompt.content, str) for prompt in prompts):  # even if the training data has no chats
            prompt_format = replace(prompt_format, plain_text=False)
        sampling = modality.sampling(prompt_format, max_new_tokens=self._settings.max_new_tokens)
        answers, stopped = _answers(setup, prompts, sampling, between)
        scores = self._scorers.score(answers, self._world, position)
        for field, values in scores.items():
            if None in values and (name, field) not in self._warned:
                self._warned.add((name, field))
                log.warning(
                    f"{name}: {field} gives no score to {values.count(None):,} of {len(values):,} records, such as "
                    f"{prompts[values.index(None)].origin}. Its mean is over the others"
                )
        if self._is_weighted:
            scores[WEIGHTED] = self._scorers.weighted(scores)
        fields = {field: known_mean(values) for field, values in scores.items()}
        fields |= scores.metrics
        fields |= {"answers": len(answers), "cut_off": fmean(not ended for ended in stopped)}
        count = min(_SHOWN_ANSWERS, len(answers))
        shown = [
            answer_record(answers[index], scores.notes_on(index))
            | {"scores": {field: values[index] for field, values in scores.items()}}
            for index in (number * len(answers) // count for number in range(count))
        ]
        return fields, shown


def _answers(
    setup: Setup, prompts: Sequence[Prompt], sampling: Sampling, between: Callable[[], None]
) -> tuple[list[Answer], list[bool]]:
    """Each prompt's answer, with calls of the run's tools if it has any, and whether the model ended it."""
    requests = [replace(prompt.request, row=row) for row, prompt in enumerate(prompts)]
    generate = partial(setup.engine.generate, sampling=sampling, between=between)
    if conversations := setup.rollouts and setup.rollouts.conversations:
        rollouts = [first for (first,) in conversations.sample(generate, prompts, requests, sampling, between)]
        return list(map(Answer.of, prompts, rollouts)), [rollout.stopped for rollout in rollouts]
    completions = [first for (first,) in generate(requests)]
    answers = [Answer(p, sampling.text(c), c.tokens) for p, c in zip(prompts, completions, strict=True)]
    return answers, [completion.stopped for completion in completions]
