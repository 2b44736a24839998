"""The keys that say which weights train: LoRA, quantization and new tokens."""

import re

from samestep.config.translate.translation import Translation

_LORA_KEYS = {
    "lora_r": "model.lora.rank",
    "lora_alpha": "model.lora.alpha",
    "lora_dropout": "model.lora.dropout",
    "use_dora": "model.lora.dora",
}
_ALL_LAYERS = (["all"], ["all-linear"])


def carry_lora(source: Translation, is_used: bool, *switches: str) -> None:
    """`switches` are the keys that turn LoRA on or off."""
    layers = "lora_target_modules", "lora_target_linear"
    if not is_used:
        source.mark_needless(
            "LoRA is off", *switches, *_LORA_KEYS, *layers, "lora_modules_to_save", "loraplus_lr_ratio"
        )
        return
    source.carry("model.lora", {}, *switches)
    for key, target in _LORA_KEYS.items():
        source.rename(key, target)
    targets = source.names("lora_target_modules")
    if source.get("lora_target_linear", bool) or targets in _ALL_LAYERS:
        source.carry("model.lora.targets", ["all-linear"], *layers)
    elif not targets:
        source.carry("model.lora.targets", ["q_proj", "v_proj"])
        source.notes.append("model.lora.targets is peft's default for Llama and models like it")
    elif all(re.fullmatch(r"[\w.]+", target) for target in targets):
        source.carry("model.lora.targets", targets, *layers)
    elif len(targets) == 1 and (globs := _as_globs(targets[0])):
        source.carry("model.lora.targets", globs, *layers)
        source.notes.append("model.lora.targets keeps the start and the end of the regular expression, with * between")
    else:
        source.mark_unsupported("model.lora.targets takes names and globs, so all linear layers are adapted", layers[0])
    if modules := source.names("lora_modules_to_save"):
        source.carry("model.keep_trainable", [f"*{module}.*" for module in modules], "lora_modules_to_save")


def _as_globs(expression: str) -> list[str]:
    """For the usual form, `model.language_model.layers.[\\d]+.(mlp|self_attn).(up|q)_proj`, which takes every layer."""
    parts = re.fullmatch(r"([\w.]+)\.(?:\[\\d\]|\\d)\+\.[\w.()|?]+\.\(([\w|]+)\)(\w*)", expression.replace("\\.", "."))
    return [f"{parts[1]}.*.{name}{parts[3]}" for name in parts[2].split("|")] if parts else []


def carry_weights(source: Translation, is_4bit: bool, *switches: str) -> None:
    """Call it after `carry_lora`. `switches` are the keys that ask for a base in 4 bits."""
    if is_4bit and "model.lora" in source.values:
        source.carry("model.quantize", "nf4", *switches)
    elif is_4bit:
        source.mark_unsupported("a base in 4 bits needs LoRA", *switches)
    if source.get("train_from_scratch", bool):
        source.carry("model.init", "random", "train_from_scratch")
    adapters = source.names("adapter_name_or_path")
    if len(adapters) == 1 and "model.lora" in source.values and not source.get("create_new_adapter", bool):
        source.carry("model.name", adapters[0], "adapter_name_or_path")
        source.mark_needless("the adapter names its base model", "model_name_or_path")
    elif adapters:
        source.mark_unsupported("merge the adapter first, and give the result as model.name", "adapter_name_or_path")
    if isinstance(source.get("add_tokens"), str | list):
        source.carry("model.add_tokens", source.names("add_tokens"), "add_tokens")


def carry_template(source: Translation, key: str) -> None:
    """Axolotl and LLaMA-Factory choose among templates of their own by name."""
    if source.get(key, str) == "chatml":
        source.carry("model.chat_template", "chatml", key)
    elif source.has(key):
        source.mark_needless("samestep uses the tokenizer's template", key)
        if not (name := source.get(key, str)).startswith("tokenizer_default"):
            source.notes.append(
                f"Chats get the tokenizer's template, or ChatML if it has none. If that is not the template {name!r}, "
                "the run will differ; model.chat_template takes a Jinja file"
            )
