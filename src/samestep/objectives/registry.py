"""The objective that a config names."""

from collections.abc import Sequence

from samestep.config import schema
from samestep.config.registry import REGISTERED
from samestep.objectives.dpo import DirectPreference
from samestep.objectives.lm import LanguageModelling
from samestep.types import Objective


def for_training(settings: schema.Objective, sources: Sequence[str] = ()) -> Objective:
    if make := REGISTERED["objective"].get(settings.kind):
        return make()
    if settings.kind == "dpo":
        rejected_beta = settings.rejected_beta or settings.beta
        return DirectPreference(settings.beta, rejected_beta, settings.positive_penalty, settings.sft_weight, sources)
    return LanguageModelling(settings.average, settings.normalize, sources)


def for_evaluation(settings: schema.Objective) -> Objective:
    """Always by token, so that runs can be compared."""
    return for_training(settings.model_copy(update={"average": "token", "normalize": "sum"}))
