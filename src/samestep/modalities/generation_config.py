"""The decoding settings that a model comes with. `samestep generate` follows them, and evaluation does not."""

import logging
from dataclasses import replace
from typing import Any

from samestep.errors import InputError, brief
from samestep.modalities.base import Modality
from samestep.models.architecture import read_json
from samestep.types import Sampling

log = logging.getLogger(__name__)

_DEFAULT_TOP_K = 50  # as in transformers
# The keys that change transformers' answer and are not applied here, each with a value at which it has no effect.
_NOT_APPLIED = {
    "num_beams": 1, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1,
    "min_length": 0, "min_new_tokens": 0, "exponential_decay_length_penalty": None, "max_time": None,
    "stop_strings": None, "bad_words_ids": None, "force_words_ids": None, "constraints": None, "sequence_bias": None,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "guidance_scale": 1, "penalty_alpha": 0,
    "dola_layers": None, "token_healing": False, "watermarking_config": None,
}  # fmt: skip
_NOT_APPLIED_WHEN_SAMPLING = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


def with_generation_config(sampling: Sampling, modality: Modality) -> Sampling:
    """Add the model's own settings to `sampling`, and warn of those that cannot be applied."""
    architecture = modality.model.architecture
    if architecture.generation is None:  # transformers then looks in config.json, where older models have them
        stored = read_json(modality.config.model.source.base, "config.json") or {}
    else:
        stored = architecture.generation.to_dict()
    settings = {
        key: value
        for key, value in stored.items()
        if value not in (None, []) and key not in modality.foreign_generation_keys
    }
    neutral = _NOT_APPLIED | (_NOT_APPLIED_WHEN_SAMPLING if sampling.temperature else {})
    if unused := [f"{key} = {brief(value)}" for key, value in settings.items() if value != neutral.get(key, value)]:
        log.warning(
            f"samestep does not apply {', '.join(unused)} of the model's generation config, "
            "so transformers may give other answers"
        )

    def number(key: str, default: float, is_valid: Any, expected: str) -> Any:
        value = settings.get(key, default)
        if not isinstance(value, int | float) or not is_valid(value):
            raise InputError(f"the model's generation config has {key} = {brief(value)}, which is not {expected}")
        return value

    def tokens(key: str) -> frozenset[int]:
        return frozenset(token for token in settings.get(key, ()) if 0 <= token < architecture.text.vocab_size)

    if sampling.temperature:
        top_k = number("top_k", _DEFAULT_TOP_K, lambda k: isinstance(k, int), "an integer")
        top_p = number("top_p", 1.0, lambda p: p >= 0, "a probability")
        sampling = replace(sampling, top_k=max(top_k, 0), top_p=top_p)  # some models write -1 for no top-k
    return replace(
        sampling,
        repetition_penalty=number("repetition_penalty", 1.0, lambda penalty: penalty > 0, "a positive number"),
        suppressed=sampling.suppressed | tokens("suppress_tokens"),
        suppressed_first=sampling.suppressed_first | tokens("begin_suppress_tokens"),
    )
