"""The rules of `eval.best`: tracking the best step, and early stopping."""

import logging
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

from samestep.callbacks.base import Callback, Requests, State
from samestep.config import schema
from samestep.config.schema.run import GAPS, MINIMIZED, TRAIN_LOSS
from samestep.errors import InputError, did_you_mean, some
from samestep.types import TRAIN_SAMPLE, Record

log = logging.getLogger(__name__)


def mode_of(rule: schema.Best) -> str:
    return rule.mode if rule.mode != "auto" else "min" if rule.metric.partition("/")[0] in MINIMIZED else "max"


def _mean_over_sets(rule: str, metric: str, records: Sequence[Record]) -> float | None:
    for record in (record for record in records if metric not in record):
        available = [key for key in record if key not in ("kind", "step", "set")]
        raise InputError(f"eval.best.{rule}.metric: {record['set']} has no {metric}; it has {some(available, 10)}")
    values = [record[metric] for record in records]
    return None if None in values else fmean(values)


class BestRules(Callback):
    """Updates `state.best` and `state.stopped_early`, which are saved with the weights that they describe."""

    def __init__(
        self,
        rules: Mapping[str, schema.Best],
        sets: Sequence[str],
        tasks: Collection[str] = (),
        settings: Mapping[str, str] | None = None,
    ) -> None:
        """`settings` has, by score or task, what else decides its values. A rule starts afresh when that changes."""
        self._rules = rules
        #: A hash of all that decides each evaluation set's metrics, apart from the weights.
        self.fingerprints: dict[str, str] = {}
        self._definitions: dict[str, dict[str, Any]] = {}
        for name, rule in rules.items():
            for unknown in sorted(set(rule.sets) - {*sets, *tasks}):
                hint = did_you_mean(unknown, [*sets, *tasks]) or f"; it has {some([*sets, *tasks])}"
                raise InputError(f"eval.best.{name}.sets: data.eval has no set called {unknown}{hint}")
            rule_sets = [] if rule.metric == TRAIN_LOSS else sorted(set(rule.sets or sets or tasks))
            self._definitions[name] = {"metric": rule.metric, "mode": mode_of(rule), "sets": rule_sets}
            if relevant := [text for key, text in (settings or {}).items() if key in (rule.metric, *rule_sets)]:
                self._definitions[name]["settings"] = relevant

    def adopt(self, state: State, saved_steps: Collection[int], changed_sets: Collection[str] = ()) -> None:
        """Match the saved results to the current rules. Raising the patience lets a stopped run continue.

        A rule starts afresh if its values depend on one of `changed_sets`, since old and new values cannot be compared.
        """
        saved, state.best, causes = dict(state.best), {}, {}
        for name, step in [(name, result["step"]) for name, result in saved.items()]:
            if step is not None and step not in saved_steps:  # The run has resumed from before that step.
                log.warning(f"The checkpoint of step {step} is gone, so eval.best.{name} starts afresh")
                del saved[name]
        for name, definition in self._definitions.items():
            inputs = [*definition["sets"], *[TRAIN_SAMPLE] * (definition["metric"] in GAPS)]
            if name in saved and (changed := [set_name for set_name in inputs if set_name in changed_sets]):
                causes[name] = f"starts afresh, because the data or the settings of the set {some(changed)} changed"
            elif name in saved and all(saved[name].get(key) == value for key, value in definition.items()):
                state.best[name] = saved.pop(name)
                continue
            state.best[name] = {**definition, "value": None, "step": None, "waited": 0}
        for name, result in saved.items():
            if result["step"] is not None:
                cause = causes.get(name, "was changed or removed")
                log.warning(f"eval.best.{name} {cause}. Its best checkpoint so far, step {result['step']}, is kept")
                state.kept = sorted({*state.kept, result["step"]})
        self._update_patience(state)

    def on_evaluate(self, state: State, records: Sequence[Record], requests: Requests) -> None:
        for name, result in state.best.items():
            if result["metric"] != TRAIN_LOSS:
                value = _mean_over_sets(name, result["metric"], [r for r in records if r["set"] in result["sets"]])
            elif state.step:
                total, steps = state.recent_losses
                value = total / steps if steps else None
            else:  # eval.at_start
                continue
            sign = 1 if result["mode"] == "max" else -1
            best, threshold = result["value"], self._rules[name].threshold
            if value is not None and (best is None or sign * (value - best) > threshold):
                result.update(value=value, step=state.step, waited=0)
                requests.save = True
                log.info(f"Step {state.step} is the best so far by {name}: {result['metric']} {value:.4f}")
            else:
                result["waited"] += 1
        self._update_patience(state)

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprints": self.fingerprints} if self.fingerprints else {}

    def _update_patience(self, state: State) -> None:
        for name, result in state.best.items():
            patience = self._rules[name].patience
            result["patience_left"] = None if patience is None else max(0, patience - result["waited"])
        left = [result["patience_left"] for result in state.best.values() if result["patience_left"] is not None]
        state.stopped_early = (state.finish_asked or (bool(left) and not any(left))) and state.step < state.total_steps
