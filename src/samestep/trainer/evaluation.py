"""Evaluating the model on the held-out sets, and turning the results into records."""

import copy
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from typing import Any

from samestep.config import schema
from samestep.config.schema.run import GAPS, MINIMIZED, TRAIN_LOSS
from samestep.data.loader import Feed
from samestep.distributed import World
from samestep.errors import InputError, did_you_mean, some
from samestep.metrics import EVAL_SECONDS, strict
from samestep.modalities.base import Modality
from samestep.scoring.scorers import Position
from samestep.trainer.build import Setup
from samestep.trainer.predictions import CONFUSIONS, Predictions
from samestep.trainer.scores import WEIGHTED, AnswerScores
from samestep.types import TRAIN_SAMPLE, Record, StepData

_COMMON_FIELDS = ("kind", "step", "set", *GAPS, EVAL_SECONDS, "answers", "cut_off", WEIGHTED)

#: It gets a set's name, and this rank's micro-batches.
AfterBatch = Callable[[str, Sequence[Any]], None]


def _ignore(*arguments: Any) -> None:
    return None


class Evaluator:
    """All that an evaluation measures: the objective, scores, samples and tasks. Every rank makes every call."""

    def __init__(self, modality: Modality, world: World, sets: Sequence[str], training: bool) -> None:
        """Loads the scorers and the tasks, and checks the records, so that none of these fails after training."""
        self._modality, self._settings, self.sets = modality, modality.config.eval, list(sets)
        self._world = world
        if (tokens := self._settings.micro_batch_tokens) and tokens < (longest := modality.datasets.longest_row):
            raise InputError(f"eval.micro_batch_tokens = {tokens} should be at least {longest}, the longest row")
        self._scores = AnswerScores(modality, world) if self._settings.scores else None
        if self._scores:
            for split, names in {"eval": sets, "test": modality.datasets.test if training else ()}.items():
                for name in names:
                    self._scores.prompts(split, name)
        self._tasks = _load_tasks(modality, world) if self._settings.tasks else None
        self.task_metrics: dict[str, list[str]] = self._tasks.metrics if self._tasks else {}
        if both := self.task_metrics.keys() & {*sets, TRAIN_SAMPLE}:
            raise InputError(f"eval.tasks and data.eval both have a set called {some(both)}; give yours another name")

    def evaluate(
        self,
        setup: Setup,
        split: str,
        position: Position,
        between: Callable[[], None],
        after_batch: AfterBatch = _ignore,
    ) -> list[Record]:
        """The records of "eval" or "test". Every rank calls `between` before each group of micro-batches."""
        settings, step, others = self._settings, position.step, list[Record]()
        if setup.rollouts:
            setup.rollouts.position = position
        sets = _evaluate_sets(setup, split, between, after_batch)
        for name in sets if self._scores else ():
            assert self._scores is not None
            began = time.monotonic()
            fields, answers = self._scores.evaluate(setup, split, name, between, position)
            self._check_score_names(list(sets[name]))
            sets[name] |= fields | {EVAL_SECONDS: sets[name].pop(EVAL_SECONDS) + time.monotonic() - began}
            others += [{"kind": "answer", "step": step, "set": name, **answer} for answer in answers]
        if split == "eval" and settings.train_rows:
            (sample,) = _evaluate_sets(setup, "train", between, after_batch).values()
            sets = {name: values | _gaps(values, sample) for name, values in sets.items()}
            sets[TRAIN_SAMPLE] = sample
        for name, values in sets.items():
            if (confusions := values.pop(CONFUSIONS, None)) is not None:
                others.append({"kind": CONFUSIONS, "step": step, "set": name, CONFUSIONS: confusions})
        if split == "eval" and self._tasks:
            began = time.monotonic()
            tasks = self._tasks.evaluate(setup, between)  # lm-eval runs them together, so each has the time of all
            sets |= {name: values | {EVAL_SECONDS: time.monotonic() - began} for name, values in tasks.items()}
        slowest = self._world.all_reduce_max_float([values[EVAL_SECONDS] for values in sets.values()]) if sets else []
        for values, seconds in zip(sets.values(), slowest, strict=True):
            values[EVAL_SECONDS] = seconds
        if split == "eval" and settings.prompts:
            pairs = zip(settings.prompts, setup.modality.samples(setup.engine, setup.checkpoint, between), strict=True)
            others += [{"kind": "sample", "step": step, "prompt": prompt, "text": text} for prompt, text in pairs]
        return [*(strict({"kind": "eval", "step": step, "set": name, **sets[name]}) for name in sets), *others]

    def metric_fingerprints(self) -> dict[str, str]:
        """For each score and each task, the settings that decide its values, beyond those in a set's fingerprint."""
        settings = self._settings
        of_tasks = repr([settings.max_rows, [task.num_fewshot for task in settings.tasks if task.num_fewshot]])
        return dict.fromkeys(self.task_metrics, of_tasks) | (self._scores.fingerprints() if self._scores else {})

    def check_metrics(self, setup: Setup, callbacks_add_metrics: bool) -> None:
        """Refuse a rule of `eval.best` whose metric no evaluation will have, and a score that would replace a metric.

        The objective's metrics are learned by evaluating one row.
        """
        settings, modality = self._settings, self._modality
        scores = list(self._scores.fingerprints()) if self._scores else []
        rules = {
            name: rule
            for name, rule in settings.best.items()
            if not callbacks_add_metrics and rule.metric != TRAIN_LOSS
        }
        of_sets = ["loss", *scores, *modality.set_metric_names, *["gap"] * bool(settings.train_rows)]
        if modality.needs.head == "module":
            return self._check_own_metrics(setup, {n: r for n, r in rules.items() if r.metric not in of_sets})
        if self.sets and (scores or any(rule.metric not in of_sets for rule in rules.values())):
            row = islice(modality.evaluation_sets("eval")[self.sets[0]], 1)
            of_objective = list(_evaluate(setup, modality.feed_of(row, setup.engine.loader.batching), lambda: None))
            self._check_score_names([*of_objective, *modality.set_metric_names])
            of_sets = list(dict.fromkeys(of_objective + of_sets))
            of_sets += [
                gap for gap, metric in GAPS.items() if settings.train_rows and metric in of_objective and gap != "gap"
            ]
        for name, rule in rules.items():
            for set_name in rule.sets or self.sets or self.task_metrics:
                available = self.task_metrics.get(set_name, of_sets)
                metric = rule.metric.partition("/")[0] if set_name in self.task_metrics else rule.metric
                if metric not in available:
                    hint = did_you_mean(metric, available) or f"; it has {some(available, 20)}"
                    raise InputError(f"eval.best.{name}.metric: {set_name} has no {rule.metric}{hint}")

    def _check_own_metrics(self, setup: Setup, rules: Mapping[str, schema.Best]) -> None:
        """A user's functions may give a metric for some rows only, so all rows are tried before one is refused."""
        feeds = setup.modality.evaluation_feeds("eval", setup.engine.loader.batching) if rules else {}
        for set_name, feed in feeds.items():
            missing = {name: rule.metric for name, rule in rules.items() if set_name in (rule.sets or self.sets)}
            first_rows = replace(feed, steps=lambda: islice(feed.steps(), 1))  # noqa: B023
            for rows in (first_rows, feed):
                if missing:
                    available = list(_evaluate(setup, rows, lambda: None))
                    missing = {
                        n: metric for n, metric in missing.items() if metric.removesuffix("_gap") not in available
                    }
            for name, metric in missing.items():
                hint = did_you_mean(metric, available) or f"; it has {some(available, 20)}"
                raise InputError(f"eval.best.{name}.metric: {set_name} has no {metric}{hint}")

    def _check_score_names(self, metrics: Sequence[str]) -> None:
        for name in (scorer.field for scorer in self._settings.scores):
            if name in (*metrics, *_COMMON_FIELDS):
                raise InputError(f"eval.scores: records have a field {name} already; write {{scorer: ..., name: NAME}}")


def _load_tasks(modality: Modality, world: World) -> Any:
    if find_spec("lm_eval") is None:
        raise InputError("eval.tasks needs a package: pip install lm-eval")
    from samestep.trainer.tasks import Tasks

    return Tasks(modality, world)


def fingerprint_sets(modality: Modality) -> dict[str, str]:
    """For each evaluation set, a hash of all that decides its metrics apart from the weights and the layout."""
    config = modality.config
    contents = {name: [content, config.eval.max_rows] for name, content in modality.evaluation_contents().items()}
    if config.eval.train_rows:
        contents[TRAIN_SAMPLE] = [modality.fingerprints(), config.eval.train_rows]
    # Defaults are left out, so that adding a config key changes no stored fingerprint.
    keys: dict[str, Any] = {"objective": True, "sampling": True, "data": {"audio", "overlong"}}
    settings = config.model_dump(mode="json", include=keys, exclude_defaults=True)
    settings |= teacher.fingerprints() if (teacher := modality.datasets.teacher) else {}
    texts = {name: json.dumps([content, settings], sort_keys=True) for name, content in contents.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}


def _gaps(values: dict[str, Any], sample: dict[str, Any]) -> dict[str, float]:
    """Each is positive if the model does better on its training rows."""
    return {
        gap: values[metric] - sample[metric] if metric in MINIMIZED else sample[metric] - values[metric]
        for gap, metric in GAPS.items()
        if metric in values and metric in sample
    }


def _evaluate_sets(
    setup: Setup, split: str, between: Callable[[], None], after_batch: AfterBatch
) -> dict[str, dict[str, Any]]:
    setup, sets = _with_own_micro_batches(setup), {}
    modality, engine = setup.modality, setup.engine
    for name, feed in modality.evaluation_feeds(split, engine.loader.batching).items():
        began = time.monotonic()
        values = _evaluate(setup, feed, between, partial(after_batch, name))
        values |= modality.set_metrics(engine, split, name, engine.loader.batching, between)
        sets[name] = values | {EVAL_SECONDS: time.monotonic() - began}
    return sets


def _with_own_micro_batches(setup: Setup) -> Setup:
    """It has another loader, because training's goes on prefetching during an evaluation."""
    settings, loader, engine = setup.modality.config.eval, setup.engine.loader, copy.copy(setup.engine)
    tokens, rows = settings.micro_batch_tokens, settings.micro_batch_rows
    if tokens is None and rows is None:
        return setup
    tokens = tokens or max(1, (rows or 0) * setup.modality.datasets.longest_row)
    batching = replace(loader.batching, max_tokens=tokens, max_rows=rows or loader.batching.max_rows)
    engine.loader = replace(loader, batching=batching)
    return replace(setup, engine=engine)


def _evaluate(
    setup: Setup, feed: Feed, between: Callable[[], None], after_batch: Callable[[Sequence[Any]], None] = _ignore
) -> dict[str, float]:
    def announced(steps: Iterator[StepData]) -> Iterator[StepData]:
        for data in steps:
            between()
            yield data
            after_batch(data.batches)

    if setup.rollouts:
        return setup.rollouts.evaluate(feed, setup.eval_objective, between, after_batch)
    with closing(setup.engine.loader.steps(feed)) as steps:
        if (labels := setup.modality.labels) is None:
            return setup.engine.evaluate(announced(steps), setup.eval_objective)
        predictions = Predictions(setup.eval_objective, labels, setup.engine)
        return setup.engine.evaluate(announced(steps), predictions) | predictions.summary()
