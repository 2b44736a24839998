"""Configs of TRL's command line, and its Python config classes. The defaults are those of TRL 1.20."""

import re
from typing import Any

from samestep.config.translate import models, objectives, training
from samestep.config.translate.sources import sources_of
from samestep.config.translate.translation import Translation

DEFAULTS: dict[str, Any] = training.DEFAULTS | {
    "bf16": True, "logging_steps": 10, "max_length": 1024, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05,
    "dataset_train_split": "train", "dataset_test_split": "test",
}  # fmt: skip
_BY_METHOD: dict[str, dict[str, Any]] = {
    "sft": {"learning_rate": 2e-5},
    "reward": {"learning_rate": 1e-4},
    "kto": {"learning_rate": 1e-6, "train_sampling_strategy": "sequential"},
    **{method: {"learning_rate": 1e-6} for method in ("dpo", "ipo", "simpo", "orpo", "grpo", "distillation")},
}
_OTHER_METHODS = ("rloo", "ppo", "prm", "gkd", "cpo", "bco", "xpo")
#: Keys that only one method's config has. The first match wins.
_TELLING_KEYS = {
    "grpo": ("num_generations", "reward_funcs", "reward_model_name_or_path"),
    "distillation": ("teacher_model_name_or_path",),
    "kto": ("desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
    "simpo": ("simpo_gamma",),
    "sft": ("packing", "assistant_only_loss", "completion_only_loss", "dataset_text_field"),
}


def method_of(source: Translation, file_name: str) -> str:
    """In TRL the command names the method, so it has to be guessed from the keys or from the file's name."""
    words = re.split(r"[^a-z]+", file_name.lower())
    guesses = [
        *(word for word in words if word in _OTHER_METHODS),  # whose keys look like those of ours
        *(method for method, keys in _TELLING_KEYS.items() if any(map(source.has, keys))),
        *(word for word in words if word in objectives.METHODS),
    ]
    method = guesses[0] if guesses else "dpo" if source.has("beta") else "sft"
    source.notes.append(f"This is read as a config of trl {method}. If it is another command's, add --method")
    return method


def translate(source: Translation, method: str) -> None:
    source.defaults = DEFAULTS | _BY_METHOD.get(method, {}) | source.defaults
    if method in ("grpo", "distillation") or source.trainer != "TRL":  # These trainers truncate nothing.
        del source.defaults["max_length"]
    elif source.is_null("max_length"):
        del source.defaults["max_length"]
        source.values["data.overlong"] = "error"
        source.mark_unsupported(
            "there is always a limit; a longer example stops the run until you raise data.seq_len", "max_length"
        )
    objectives.carry_method(source, method)
    models.carry_lora(source, bool(source.get("use_peft", bool)), "use_peft")
    models.carry_weights(source, bool(source.get("load_in_4bit", bool)), "load_in_4bit")
    if (template := source.get("chat_template_path", str)) and template.endswith((".jinja", ".j2")):
        source.carry("model.chat_template", template, "chat_template_path")
    elif template:
        source.mark_unsupported(
            "save that model's template as a Jinja file, for model.chat_template", "chat_template_path"
        )
    _datasets(source)
    if method == "reward" and not source.is_null("max_length"):
        source.carry("data.overlong", "drop")
    if method == "sft" and source.trainer == "TRL":
        _targets(source)
        _packing(source)


def _datasets(source: Translation) -> None:
    if prefixes := source.entries("datasets"):
        keys = [[prefix + key for key in ("path", "name", "split", "data_files")] for prefix in prefixes]
        entries = [entry for names in keys for entry in sources_of(source, *names)]
        source.carry("data.train", entries, *(key for names in keys for key in names))
        source.mark_needless("datasets takes priority", "dataset_name", "dataset_config")
    elif source.has("dataset_name"):
        where = "dataset_name", "dataset_config"
        source.carry("data.train", sources_of(source, *where, "dataset_train_split"), *where, "dataset_train_split")
        if source.get("eval_strategy") not in ("no", False):
            source.carry("data.eval", sources_of(source, *where, "dataset_test_split"), *where, "dataset_test_split")
        else:
            source.mark_needless("eval_strategy is no", "dataset_test_split")
    if (column := source.get("dataset_text_field", str)) not in (None, "text"):
        source.carry("data.columns", {"text": column}, "dataset_text_field")
    else:
        source.mark_needless("samestep finds that column by itself", "dataset_text_field")


def _targets(source: Translation) -> None:
    """TRL trains on all of a chat, and on the completion alone where the data has a prompt and a completion."""
    switches = "assistant_only_loss", "completion_only_loss"
    source.carry("data.train_on", "answers" if any(source.get(key, bool) for key in switches) else "all", *switches)
    if not any(source.get(key) is not None for key in switches):
        source.notes.append(
            "data.train_on is all, because TRL trains on every turn of a chat. "
            "For columns prompt and completion it trains on the completion alone, which is data.train_on: answers"
        )


def _packing(source: Translation) -> None:
    strategy = source.get("packing_strategy", str) if source.get("packing", bool) else "none"
    source.carry(
        "data.packing", {"none": "none", "wrapped": "concat"}.get(strategy, "whole"), "packing", "packing_strategy"
    )
    if strategy in ("bfd_split", "bfd-requeue"):
        source.carry("data.overlong", "split", "packing_strategy")
