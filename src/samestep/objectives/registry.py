"""The objective that a config names, whether it is built in or registered."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from samestep.config import schema
from samestep.config.registry import REGISTERED
from samestep.errors import InputError
from samestep.objectives.classify import Classify
from samestep.objectives.distill import Distillation
from samestep.objectives.dpo import DPO
from samestep.objectives.grpo import GRPO
from samestep.objectives.kto import KTO
from samestep.objectives.lm import BestRQ, LanguageModeling
from samestep.objectives.reward import Reward
from samestep.types import Batch, Head, Metrics, Needs, Objective

# Making one has to be cheap, because `needs_of` does. `needs` may be a `cached_property` that reads the settings.
_BUILT_IN: dict[str, Any] = {
    "lm": LanguageModeling,
    "bestrq": BestRQ,
    "dpo": DPO,
    "grpo": GRPO,
    "classify": Classify,
    "reward": Reward,
    "distill": Distillation,
    "kto": KTO,
}


def needs_of(settings: schema.Objective) -> Needs:
    """Known without making a registered objective, which may be slow."""
    if not (registered := REGISTERED["objective"].get(settings.kind)):
        return _BUILT_IN[settings.kind](settings).needs
    needs = getattr(registered.make, "needs", None)
    return needs if isinstance(needs, Needs) else Needs()


def for_training(settings: schema.Objective, sources: Sequence[str] = ()) -> Objective:
    if not (registered := REGISTERED["objective"].get(settings.kind)):
        return _BUILT_IN[settings.kind](settings, sources)
    objective = registered.make(**settings.options)
    needs = getattr(objective, "needs", None)
    if isinstance(needs, Needs) and needs != needs_of(settings):
        raise InputError(f"the objective {settings.kind} has needs, so register its class, with `needs` on the class")
    return objective if Objective in type(objective).__mro__ else WrappedObjective(objective, needs_of(settings))


def for_evaluation(settings: schema.Objective) -> Objective:
    """An evaluation always averages by token, so that runs can be compared."""
    return for_training(settings.model_copy(update={"average": "token", "normalize": "sum"}))


class WrappedObjective(Objective):
    """Gives the default methods to a registered objective that does not subclass `Objective`."""

    def __init__(self, objective: Any, needs: Needs) -> None:
        self._objective, self.needs = objective, needs
        self.progress_metrics = getattr(objective, "progress_metrics", {})

    def count(self, batch: Batch) -> Tensor:
        return self._objective.count(batch)

    def __call__(self, batch: Batch, head: Head) -> tuple[Tensor, Metrics]:
        return self._objective(batch, head)

    def derive(self, values: Mapping[str, float]) -> dict[str, float]:
        return self._objective.derive(values) if hasattr(self._objective, "derive") else {}
