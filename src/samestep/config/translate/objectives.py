"""The keys of the training methods."""

from samestep.config.translate.translation import Translation
from samestep.errors import InputError

#: The methods by the names that the other trainers give them.
METHODS = ("sft", "dpo")


def carry_method(source: Translation, method: str, *switches: str) -> None:
    """`switches` are the keys that name the method."""
    if method not in METHODS:
        raise InputError(f"samestep has no training method {method!r}; it has {', '.join(METHODS)}")
    if method == "sft":
        source.carry("objective.kind", "lm", *switches)
        if source.get("loss_type") in ("nll", "chunked_nll"):
            source.carry("objective.kind", "lm", "loss_type")
        return
    source.carry("objective.kind", method, *switches)
    source.rename("beta", "objective.beta")
