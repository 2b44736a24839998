"""The keys of the training methods."""

import itertools
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from samestep.config.translate.translation import Translation
from samestep.errors import InputError

#: samestep's objective for each method of the other trainers.
METHODS = {
    "sft": "lm", "dpo": "dpo", "ipo": "dpo", "simpo": "dpo", "orpo": "dpo", "kto": "kto", "reward": "reward",
    "grpo": "grpo", "distillation": "distill",
}  # fmt: skip
_SAMPLING = {
    "max_completion_length": "sampling.max_new_tokens",
    "temperature": "sampling.temperature",
    "top_p": "sampling.top_p",
}
_GRPO = {
    "num_generations": "objective.group_size",
    "num_iterations": "objective.iterations",
    "epsilon": "objective.clip_low",
    "epsilon_high": "objective.clip_high",
    "importance_sampling_level": "objective.ratio",
    "mask_truncated_completions": "objective.drop_cut_off",
    "beta": "objective.kl_weight",
}
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


def carry_method(source: Translation, method: str, *switches: str) -> None:
    """`switches` are the keys that name the method."""
    if method not in METHODS:
        raise InputError(f"samestep has no training method {method!r}; it has {', '.join(METHODS)}")
    source.carry("objective.kind", kind := METHODS[method], *switches)
    if kind == "dpo":
        _pairs(source, method, switches)
    elif kind == "kto":
        for key in ("beta", "desirable_weight", "undesirable_weight"):
            source.rename(key, f"objective.{key}")
    elif kind == "grpo":
        _grpo(source)
    elif kind == "distill":
        _distillation(source)
    own_losses = {"lm": ("nll", "chunked_nll", "sigmoid"), "kto": ("kto",), "grpo": ("dapo",)}.get(kind, ())
    if source.get("loss_type") in own_losses:
        source.mark_needless("that is the loss here too", "loss_type")
    if kind in ("dpo", "kto", "reward") and source.get("disable_dropout", bool) is False:
        source.mark_unsupported("this objective always trains without dropout", "disable_dropout")
    elif kind in ("dpo", "kto", "reward", "grpo") and source.get("disable_dropout", bool):
        source.mark_needless("this objective always trains without dropout", "disable_dropout")


def _pairs(source: Translation, method: str, switches: tuple[str, ...]) -> None:
    losses = source.names("loss_type") or ["sigmoid" if method == "dpo" else method]
    weights = dict(zip(losses, source.get("loss_weights", list[float]) or itertools.repeat(1.0), strict=False))
    sft_weight = weights.pop("sft", None) or source.get("pref_ftx", float)
    if (
        len(weights) != 1
        or (loss := next(iter(weights))) not in ("sigmoid", "ipo", "simpo", "orpo")
        or weights[loss] != 1
    ):
        raise InputError(f"samestep has no preference loss {' + '.join(losses)}; it has sigmoid, ipo, simpo and orpo")
    source.carry("objective.loss", loss, "loss_type", *switches)
    source.carry("objective.beta", source.get("beta", float) or 0.1, "beta")
    if loss == "simpo":
        source.carry(
            "objective.margin", 0.5 if source.get("simpo_gamma") is None else source.get("simpo_gamma"), "simpo_gamma"
        )
        if source.trainer != "LLaMA-Factory":  # TRL's CPOTrainer adds the chosen answer's loss unless it is told not to
            sft_weight = source.get("cpo_alpha", float) if source.has("cpo_alpha") else 1.0
    if sft_weight and loss != "orpo":
        source.carry("objective.sft_weight", sft_weight, "loss_weights", "pref_ftx", "cpo_alpha")


def _grpo(source: Translation) -> None:
    source.defaults |= {"num_generations": 8, "max_completion_length": 512} | source.defaults
    for key, target in (_SAMPLING | _GRPO).items():
        source.rename(key, target)
    if (scaling := source.get("scale_rewards")) in (True, False, "group", "none"):
        source.carry("objective.scale_by_std", scaling in (True, "group"), "scale_rewards")
    # TRL counts the micro-batches that share a round of samples.
    accumulation = source.get("gradient_accumulation_steps", PositiveInt)
    if (micro_batches := source.get("steps_per_generation", PositiveInt)) and micro_batches % accumulation == 0:
        source.carry("objective.steps_per_round", micro_batches // accumulation, "steps_per_generation")
    if source.get("loss_type") not in (None, "dapo"):
        source.mark_unsupported("the loss is the mean over all the step's tokens, which TRL calls dapo", "loss_type")
    _rewards(source)


def _rewards(source: Translation) -> None:
    scorers: list[dict[str, Any]] = [{"model": name} for name in source.names("reward_model_name_or_path")]
    for name in source.names("reward_funcs"):
        module, _, function = name.rpartition(".")
        if name in _TRL_REWARDS:
            scorers.append({"scorer": f"trl.rewards:{name}"})
        elif "/" in name:
            scorers.append({"model": name})
        elif module:
            file = Path(*module.split(".")).with_suffix(".py")
            scorers.append({"scorer": f"{file if file.is_file() else module}:{function}"})
        else:
            raise InputError(f"reward_funcs: write {name!r} as MODULE.FUNCTION")
    if not scorers:  # they are passed in Python
        return
    weights = source.get("reward_weights", list[float]) or [1.0] * len(scorers)
    if len(weights) != len(scorers):
        raise InputError(f"reward_weights has {len(weights)} entries, for {len(scorers)} rewards")
    weighted = [scorer | ({"weight": w} if w != 1 else {}) for scorer, w in zip(scorers, weights, strict=True)]
    source.carry("objective.rewards", weighted, "reward_funcs", "reward_model_name_or_path", "reward_weights")


def _distillation(source: Translation) -> None:
    source.defaults |= {"beta": 1.0, "max_completion_length": 512} | source.defaults
    source.carry("objective.on_policy", True)
    source.rename("teacher_model_name_or_path", "objective.teacher")
    source.rename("temperature", "objective.temperature")
    for key, target in _SAMPLING.items():
        source.rename(key, target)
    beta = source.get("beta", float)
    source.carry("objective.divergence", {0: "forward", 1: "reverse"}.get(beta, "jsd"), "beta")
    if beta not in (0, 0.5, 1):
        source.mark_unsupported("the Jensen-Shannon divergence weights both models equally", "beta")
