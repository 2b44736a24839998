"""Axolotl's configs. The defaults are those of Axolotl 0.21."""

import re
from typing import Any

from samestep.config.translate import models, objectives, training
from samestep.config.translate.sources import sources_of
from samestep.config.translate.translation import Translation

_DEFAULTS: dict[str, Any] = training.DEFAULTS | {
    "bf16": "auto", "eval_strategy": "epoch", "logging_steps": 10, "lr_scheduler_type": "cosine", "max_length": 512,
    "num_train_epochs": 1, "output_dir": "model-out", "per_device_train_batch_size": 1, "save_strategy": "epoch",
    "save_total_limit": 4, "warmup_ratio": 0.03, "lora_dropout": 0.0,
}  # fmt: skip
_KERNEL_PLUGINS = ("CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin")
# Dataset types whose columns samestep reads as they are.
_KNOWN_TYPES = re.compile(r"alpaca|sharegpt|completion|pretrain|chat_template(\.\w+)?|bradley_terry\.chat_template")
_COLUMNS = {
    "field": "text", "text_column": "text", "field_messages": "messages", "field_tools": "tools",
    "field_system": "system", "field_chosen": "chosen", "field_rejected": "rejected",
}  # fmt: skip
_MESSAGE_KEYS = {"role", "content", "from", "value"}
_ROLES = {"system", "user", "assistant", "tool", "human", "gpt", "model"}


def translate(source: Translation) -> None:
    source.defaults = dict(_DEFAULTS)
    if source.get("process_reward_model", bool):
        method = "process_reward_model"
    else:
        method = "reward" if source.get("reward_model", bool) else source.get("rl", str) or "sft"
    objectives.carry_method(source, method, "rl", "reward_model")
    adapter = source.get("adapter", str)
    models.carry_lora(source, bool(adapter), "adapter")
    if adapter not in (None, "", "lora", "qlora"):
        source.mark_unsupported(f"samestep has no adapter {adapter!r}, so LoRA is used", "adapter")
    models.carry_weights(source, bool(source.get("load_in_4bit", bool)), "load_in_4bit")
    _warmup(source)
    _freezing(source)
    _template(source)
    _datasets(source, method)
    if others := [name for name in source.names("plugins") if not name.endswith(_KERNEL_PLUGINS)]:
        source.mark_unsupported(f"samestep does not have {', '.join(map(repr, others))}", "plugins")
    else:
        source.mark_needless("samestep picks its own kernels", "plugins")


def _warmup(source: Translation) -> None:
    """By default it is 3% of the run, and at most 100 steps."""
    if source.has("warmup_steps") or source.has("warmup_ratio"):
        return
    if (steps := source.get("max_steps", int) or 0) > 0:
        source.defaults["warmup_ratio"] = min(int(0.03 * steps), 100)
    else:
        source.notes.append("Axolotl limits its default warm-up to 100 steps, so set that in a run of over 3,333")


def _freezing(source: Translation) -> None:
    if source.get("freeze_mm_modules", bool):
        source.carry("model.freeze", ["vision"], "freeze_mm_modules")
    if not (patterns := source.names("unfrozen_parameters")):
        return
    # Each is a regular expression that has to match at the start of a name.
    globs = [(p.removeprefix("^").replace(".*", "*").rstrip("*") + "*").removesuffix("$*") for p in patterns]
    if all(re.fullmatch(r"[\w.*]+", glob) for glob in globs):
        source.carry("model.freeze", ["*"], "unfrozen_parameters")
        source.carry("model.keep_trainable", globs, "unfrozen_parameters")
    else:
        source.mark_unsupported(
            "write these as globs in model.keep_trainable, with model.freeze: '*'", "unfrozen_parameters"
        )


def _template(source: Translation) -> None:
    models.carry_template(source, "chat_template")
    if (template := source.get("chat_template_jinja", str)) and "{" not in template:
        source.carry("model.chat_template", template, "chat_template_jinja")
    elif template:
        source.mark_unsupported("save the template as a file, for model.chat_template", "chat_template_jinja")


def _datasets(source: Translation, method: str) -> None:
    lists = {"datasets": "data.train", "pretraining_dataset": "data.train", "test_datasets": "data.eval"}
    for key, target in lists.items():
        for prefix in source.entries(key):
            _dataset(source, prefix, target, is_stream=key == "pretraining_dataset")
    is_text = bool(source.entries("pretraining_dataset"))
    if method == "sft":
        packing = "concat" if is_text else "whole" if source.get("packing", bool) else "none"
        source.carry("data.packing", packing, "packing")
        if source.get("train_on_prompt", bool):
            source.carry("data.train_on", "all", "train_on_prompt")
    if method == "sft" and any(source.get(prefix + "type") == "completion" for prefix in source.entries("datasets")):
        source.carry("data.overlong", "split")
    elif not is_text and method != "grpo":
        strategy = source.get("excess_length_strategy", str)
        overlong = {"truncate": "cut", "raise": "error"}.get(strategy, "drop")
        source.carry("data.overlong", overlong, "excess_length_strategy")


def _dataset(source: Translation, prefix: str, target: str, is_stream: bool) -> None:
    where = [prefix + key for key in ("path", "name", "split", "data_files")]
    columns = {role: source.get(prefix + key, str) for key, role in _COLUMNS.items() if source.has(prefix + key)}
    columns = {
        role: name for role, name in columns.items() if name != role and (role, name) != ("messages", "conversations")
    }
    options: dict[str, Any] = ({"columns": columns} if columns else {}) | ({"stream": True} if is_stream else {})
    entries = [entry | options for entry in sources_of(source, *where)]
    source.carry(target, [*source.values.get(target, ()), *entries], *where, *(prefix + key for key in _COLUMNS))

    kind = source.get(prefix + "type")
    if isinstance(kind, str) and _KNOWN_TYPES.fullmatch(kind):
        source.mark_needless("samestep detects the dataset's format", prefix + "type")
    elif kind:
        source.mark_unsupported("samestep detects common formats, and data.columns maps other columns", prefix + "type")
    if kind == "alpaca":
        note = "Alpaca records are formatted with the chat template, and not with Axolotl's Alpaca prompt"
        source.notes += [note] * (note not in source.notes)
    source.mark_needless("samestep goes by the file's name", prefix + "ds_type")
    _messages(source, prefix)


def _messages(source: Translation, prefix: str) -> None:
    """The keys that describe a chat's messages are needless as long as they describe a form that samestep reads."""
    mappings = source.get(prefix + "message_property_mappings", dict[str, str]) or {}
    roles = source.get(prefix + "roles", dict[str, list[str]]) or {}
    is_standard = {
        "message_property_mappings": {*mappings.values()} <= _MESSAGE_KEYS,
        "message_field_role": source.get(prefix + "message_field_role", str) in _MESSAGE_KEYS,
        "message_field_content": source.get(prefix + "message_field_content", str) in _MESSAGE_KEYS,
        "roles": {name for names in roles.values() for name in names} <= _ROLES,
        "roles_to_train": {*source.names(prefix + "roles_to_train")} <= {"assistant", "gpt"},
        "train_on_eos": source.get(prefix + "train_on_eos") == "turn",
    }
    source.mark_needless("samestep reads chats in that way", *(prefix + key for key, ok in is_standard.items() if ok))
