"""The recipe: the config's keys that affect the trained weights. A resume compares them with the checkpoint's."""

from typing import Any

from samestep.config.registry import REGISTERED
from samestep.config.schema import READING, Config, Section
from samestep.config.schema.bitwise import layout_in_recipe


def recipe(config: Config) -> dict[str, Any]:
    """The recipe by dotted key. The data, tokenizer and template are omitted, as their fingerprint covers them."""
    flat: dict[str, Any] = {"seed": config.seed}
    for section in ("model", "data", "objective", "sampling", "train", "optimizer", "schedule"):
        flat.update({f"{section}.{key}": _to_json(value) for key, value in getattr(config, section)})
    fingerprinted = ("model.tokenizer", "model.chat_template", "data.train", *(f"data.{key}" for key in READING))
    for key in (*fingerprinted, "train.max_skipped_steps", "train.cross_check_every"):
        del flat[key]
    flat |= {f"data.audio.{key}": value for key, value in flat.pop("data.audio").items() if key != "normalise_text"}
    flat["optimizer.momentum"] = config.optimizer.momentum_in_use
    if flat.get("objective.rewards") and config.objective.kind not in REGISTERED["objective"]:
        flat["objective.rewards"] = {  # A function's file may move, or be mended.
            scorer.field: [scorer.model or scorer.scorer.rpartition(":")[2], scorer.weight]
            for scorer in config.objective.rewards
        }
    if config.train.bitwise:
        flat |= {"train.micro_batch_tokens": config.train.fixed_tokens, **layout_in_recipe(config.layout)}
    if flat.get("objective.tools") and config.objective.kind not in REGISTERED["objective"]:
        flat["objective.tools"] = [target.rpartition(":")[2] for target in config.objective.tools]
    stages = config.data.training_stages
    flat["data.stages"] = [stage.length and stage.length.written for stage in stages]
    flat["data.train (its weights)"] = [[source.weight for source in stage.train] for stage in stages]
    for key in ("data.eval", "data.test"):
        if not isinstance(flat[key], float):  # only a held-out fraction removes rows from training
            flat[key] = None
    return flat


def differences(saved: dict[str, Any], requested: dict[str, Any]) -> dict[str, list[Any]]:
    """Map each key that differs to its [saved, requested] values, as JSON."""
    return {
        key: [getattr(value, "written", value) for value in (saved.get(key), requested[key])]
        for key in requested
        if saved.get(key) != requested[key]
    }


def _to_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return value.model_dump(mode="json") if isinstance(value, Section) else value
