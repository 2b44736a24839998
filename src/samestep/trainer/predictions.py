"""The metrics of a classifier that are not sums over examples: macro F1, the confusions and the correlation."""

import math
from collections import Counter
from contextlib import suppress
from statistics import correlation, fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data.labels import MULTI_LABEL, REGRESSION, Labels
from samestep.engine.engine import Engine
from samestep.null_gpu import read_or_assume
from samestep.objectives.registry import WrappedObjective
from samestep.types import Batch, Head, Metrics, Objective, StepData

#: The field of `Predictions.summary` that becomes a record of its own, and that record's kind.
CONFUSIONS = "confusions"
_MAX_CONFUSIONS = 20

#: Counts of (label, prediction). With several labels per example, None stands opposite a missed or a surplus one.
_Outcomes = Counter[tuple[str | None, str | None]]


class Predictions(WrappedObjective):
    """Keeps the labels and the predictions of the micro-batches that one evaluation gives to an objective."""

    def __init__(self, objective: Objective, labels: Labels, engine: Engine) -> None:
        super().__init__(objective, objective.needs)
        self._labels, self._engine, self._seen = labels, engine, list[tuple[Tensor, Tensor]]()

    def prepare(self, step: StepData, engine: Any) -> StepData:
        return self._objective.prepare(step, engine)

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        scores = head.scores()  # on every rank, since it may communicate
        if self._engine.model.reports_metrics:
            if self._labels.problem_type != REGRESSION:
                scores = scores > 0 if self._labels.problem_type == MULTI_LABEL else scores.argmax(dim=1)
            self._seen.append((batch.per_document["label"], scores))
        return super().__call__(batch, head)

    def summary(self) -> dict[str, Any]:
        """Every rank calls it, and gets the same values."""
        local = [[torch.cat(parts).cpu().numpy() for parts in zip(*self._seen, strict=True)]] if self._seen else []
        ranks = [arrays for gathered in self._engine.world.all_gather(local) for arrays in gathered]
        labels, predictions = map(np.concatenate, zip(*ranks, strict=True))
        if self._labels.problem_type == REGRESSION:
            return {"pearson": fmean(map(_correlation, labels.T, predictions.T))}
        outcomes = self._outcomes(*(read_or_assume(read, np.zeros_like(read)) for read in (labels, predictions)))
        wrong = sorted((pair for pair in outcomes if pair[0] != pair[1]), key=lambda pair: (-outcomes[pair], str(pair)))
        confusions = [{"label": pair[0], "predicted": pair[1], "count": outcomes[pair]} for pair in wrong]
        return {"f1": macro_f1(outcomes), CONFUSIONS: confusions[:_MAX_CONFUSIONS]}

    def _outcomes(self, labels: np.ndarray, predictions: np.ndarray) -> _Outcomes:
        names = (*self._labels.names, *self._labels.unseen)  # a negative index counts from the end
        if self._labels.problem_type != MULTI_LABEL:
            return Counter((names[label], names[index]) for label, index in zip(labels, predictions, strict=True))
        predictions = np.pad(predictions, ((0, 0), (0, labels.shape[1] - predictions.shape[1])))
        return Counter(
            (names[index] if labels[row, index] else None, names[index] if predictions[row, index] else None)
            for row, index in np.argwhere(labels | predictions)
        )


def macro_f1(outcomes: _Outcomes) -> float:
    """The mean F1 of the labels that the examples have or that were predicted."""
    occurrences = Counter[str | None]()
    for (label, predicted), count in outcomes.items():
        occurrences[label] += count
        occurrences[predicted] += count
    scores = [2 * outcomes[name, name] / count for name, count in occurrences.items() if name is not None]
    return fmean(scores) if scores else math.nan


def _correlation(labels: np.ndarray, predictions: np.ndarray) -> float:
    """NaN if either is constant. Its sums are exact, so the order in which the ranks saw the examples is no matter."""
    with suppress(ValueError):
        return correlation(labels.tolist(), predictions.tolist())
    return math.nan
