"""The keys that all three trainers share with transformers' `TrainingArguments`."""

import math
import re
from typing import Any

from pydantic import PositiveInt

from samestep.config.translate import keys
from samestep.config.translate.translation import Translation

#: The defaults of transformers 5.27.
DEFAULTS: dict[str, Any] = {
    "adam_beta1": 0.9, "adam_beta2": 0.999, "eval_strategy": "no", "gradient_accumulation_steps": 1,
    "learning_rate": 5e-5, "logging_steps": 500, "lr_scheduler_type": "linear", "max_grad_norm": 1.0,
    "num_train_epochs": 3, "optim": "adamw_torch_fused", "output_dir": "trainer_output",
    "per_device_train_batch_size": 8, "save_steps": 500, "save_strategy": "steps", "save_total_limit": None,
    "seed": 42, "weight_decay": 0.0,
}  # fmt: skip

_OPTIMIZERS = {
    r"(paged_)?adamw(_hf|_torch|_torch_fused|_apex_fused|_32bit)?": "adamw",
    r"(paged_)?adamw(_bnb|_torch)?_8bit": "adamw8bit",
    "sgd": "sgd",
    "adafactor": "adafactor",
    "muon": "muon",
}
_SCHEDULES = {
    "linear": "linear", "cosine": "cosine", "cosine_with_min_lr": "cosine", "cosine_with_restarts": "cosine",
    "warmup_stable_decay": "cosine", "constant": "constant", "constant_with_warmup": "constant",
}  # fmt: skip
_TRACKERS = ("tensorboard", "wandb", "mlflow")
_METRICS = {
    "rewards/accuracies": "reward_accuracy",
    "rewards/margins": "reward_margin",
    "mean_token_accuracy": "accuracy",
}


def carry_all(source: Translation, devices: int | None) -> None:
    """Call it last, since the batch depends on the objective, and the evaluation on the data."""
    for key, target in keys.table("renamed").items():
        if target not in source.values and key not in source.needless:
            source.rename(key, target)
    if source.get("use_cpu", bool):
        source.carry("layout.device", "cpu", "use_cpu")
    _batch(source, devices)
    for rule in (_length, _optimizer, _schedule, _precision, _order, _evaluation, _saving, _logging):
        rule(source)


def _batch(source: Translation, devices: int | None) -> None:
    factors, degrees = (
        ("per_device_train_batch_size", "gradient_accumulation_steps"),
        ("dp_shard_size", "dp_replicate_size"),
    )
    micro_batch, accumulation = (source.get(key, PositiveInt) for key in factors)
    if source.has("batch_size") and not source.has("gradient_accumulation_steps"):  # Axolotl's, for one device
        accumulation = max(1, source.get("batch_size", PositiveInt) // micro_batch)
    model_axes = ("tensor_parallel_size", "context_parallel_size", "pipeline_parallel_size")
    model_parallel = math.prod(source.get(key, PositiveInt) or 1 for key in model_axes)
    if devices := devices or source.get("num_processes", PositiveInt):
        ranks = max(1, devices // model_parallel)
    else:
        ranks = math.prod(source.get(key, PositiveInt) or 1 for key in degrees)
    size = micro_batch * accumulation * ranks
    arithmetic = f"{micro_batch} (micro-batch) x {accumulation} (accumulation) x {ranks} (data-parallel devices)"
    if source.has("global_batch_size"):
        size, arithmetic = source.get("global_batch_size", PositiveInt), "global_batch_size"
    if source.values.get("objective.kind") == "grpo":  # their batch counts samples, and ours counts prompts
        group = source.get("num_generations", PositiveInt)
        size, arithmetic = max(1, size // group), f"{arithmetic} / {group} (samples of a prompt)"
        if (iterations := source.values.get("objective.iterations", 1)) > 1 and size % iterations:
            source.mark_unsupported("objective.iterations has to divide train.batch_size", "num_iterations")
            del source.values["objective.iterations"]
    sources = *factors, *degrees, "batch_size", "global_batch_size", "num_processes"
    source.carry("train.batch_size", size, *sources)
    source.notes.append(f"train.batch_size is {arithmetic}. It stays the same on any number of devices")


def _length(source: Translation) -> None:
    if (steps := source.get("max_steps", int) or 0) > 0:
        source.carry("train.length", steps, "max_steps")
        source.mark_needless("max_steps takes priority", "num_train_epochs")
    else:
        source.carry("train.length", epochs(source.get("num_train_epochs", float)), "num_train_epochs", "max_steps")


def _optimizer(source: Translation) -> None:
    name = "muon" if source.get("use_muon", bool) else source.get("optim", str)
    if kind := next((kind for pattern, kind in _OPTIMIZERS.items() if re.fullmatch(pattern, name)), None):
        source.carry("optimizer.kind", kind, "optim", *["use_muon"] * (name == "muon"))
    else:
        kind = source.values["optimizer.kind"] = "adamw8bit" if re.search("adamw.*(4bit|fp8)", name) else "adamw"
        source.mark_unsupported(f"samestep has no optimizer {name!r}, so {kind} is used", "optim")
    if kind in ("sgd", "adafactor"):
        source.mark_needless(f"{kind} does not use it", "adam_beta1", "adam_beta2", "adam_epsilon")
        source.values.pop("optimizer.eps", None)
    else:
        betas = [source.get("adam_beta1", float), source.get("adam_beta2", float)]
        source.carry("optimizer.betas", betas, "adam_beta1", "adam_beta2")
    if kind == "adafactor":
        source.notes.append("Adafactor's learning rate is relative to each weight's size here, as in torch.optim")
    limit = source.get("max_grad_norm", float)
    source.carry("optimizer.clip", limit if limit > 0 else None, "max_grad_norm")
    if (ratio := source.get("loraplus_lr_ratio", float)) and source.get("learning_rate", float):
        group = {"match": "*lora_B*", "lr": _rounded(ratio * source.get("learning_rate", float))}
        source.carry("optimizer.groups", [group], "loraplus_lr_ratio")


def _schedule(source: Translation) -> None:
    name, options = source.get("lr_scheduler_type", str), "lr_scheduler_kwargs."
    if name in _SCHEDULES:
        source.carry("schedule.kind", _SCHEDULES[name], "lr_scheduler_type")
    else:
        source.mark_unsupported(f"samestep has no schedule {name!r}, so cosine is used", "lr_scheduler_type")
    warmups = "warmup_steps", "warmup_ratio"
    if name == "constant":
        source.mark_needless("a constant schedule has no warm-up there", *warmups)
        return
    given = [source.get(key, float) for key in warmups if source.has(key)]
    if warmup := next(filter(None, given), 0 if given else source.defaults.get("warmup_ratio", 0)):
        source.carry("schedule.warmup", steps_or_share(warmup), *warmups)
    if name == "constant_with_warmup":
        return
    for key in ("cosine_min_lr_ratio", f"{options}min_lr_rate", f"{options}min_lr_ratio"):
        source.rename(key, "schedule.floor")
    if (end := source.get("cosine_constant_lr_ratio", float)) and source.get("cosine_min_lr_ratio", float):
        source.carry("schedule.decay_end", f"{100 * end:.6g}%", "cosine_constant_lr_ratio")
    if (lowest := source.get(f"{options}min_lr", float)) and (peak := source.get("learning_rate", float)):
        source.carry("schedule.floor", _rounded(lowest / peak), f"{options}min_lr")
    if name == "warmup_stable_decay":
        source.rename(f"{options}num_decay_steps", "schedule.decay")
        if kind := {"cosine": "cosine", "linear": "linear", "1-sqrt": "sqrt"}.get(
            source.get(f"{options}decay_type", str)
        ):
            source.carry("schedule.kind", kind, f"{options}decay_type")
    if name == "cosine_with_restarts" and (cycles := source.get(f"{options}num_cycles", PositiveInt) or 1) > 1:
        source.carry("schedule.restart_every", steps_or_share(1 / cycles), f"{options}num_cycles")


def _precision(source: Translation) -> None:
    bf16 = source.get("bf16") or source.get("pure_bf16", bool)
    if source.get("fp8", bool):
        precision = "fp8"
    elif source.get("fp16", bool) and not (source.has("bf16") and bf16):
        precision = "fp16"
    else:
        precision = "auto" if bf16 == "auto" else "bf16" if bf16 else "tf32" if source.get("tf32", bool) else "fp32"
    source.carry("train.precision", precision, "bf16", "fp16", "fp8", "pure_bf16")
    if precision.endswith("32"):
        source.carry("train.precision", precision, "tf32")
    else:
        source.mark_needless("the matrix products are not computed in fp32", "tf32")
    if source.get("pure_bf16", bool):
        source.carry("train.weight_dtype", "bf16", "pure_bf16")


def _order(source: Translation) -> None:
    strategy = source.get("train_sampling_strategy", str)
    in_order = (
        strategy == "sequential" or source.get("disable_shuffling", bool) or source.get("curriculum_sampling", bool)
    )
    source.carry("data.shuffle", not in_order, "train_sampling_strategy", "disable_shuffling", "curriculum_sampling")


def _evaluation(source: Translation) -> None:
    timing = "eval_strategy", "eval_steps", "evals_per_epoch"
    best = "metric_for_best_model", "greater_is_better", "early_stopping_patience", "load_best_model_at_end"
    if share := source.get("val_size", float):
        if share < 1 and "data.eval" not in source.values:
            source.carry("data.eval", share, "val_size")
        else:
            source.mark_unsupported(
                "data.eval takes a fraction of the training data, or else separate sets", "val_size"
            )
    if "data.eval" not in source.values:
        source.mark_needless("data.eval is not set", *timing, *best, "eval_on_start")
        return
    source.carry("eval.every", _interval(source, *timing, fallback=source.get("logging_steps", float)), *timing)
    source.rename("eval_on_start", "eval.at_start")
    metric, higher = source.get(best[0], str), source.get(best[1], bool)
    patience, exports = source.get(best[2], int), source.get(best[3], bool)
    if metric or patience or exports:
        metric = (metric or "loss").removeprefix("eval_")
        higher = not metric.endswith("loss") if higher is None else higher
        rule = {"metric": _METRICS.get(metric, metric), "mode": "max" if higher else "min"}
        source.carry("eval.best", {"best": rule | ({"patience": patience} if patience else {})}, *best[:3])
    if exports:
        source.carry("eval.export_best", "best", best[3])


def _saving(source: Translation) -> None:
    timing = "save_strategy", "save_steps", "saves_per_epoch"
    if source.get("save_strategy") == "best":
        source.mark_needless("a rule in eval.best keeps its best checkpoint", *timing)
    else:
        source.carry("checkpoint.every", _interval(source, *timing, fallback=500), *timing)


def _logging(source: Translation) -> None:
    timing = "logging_strategy", "logging_steps"
    source.carry("log.every", _interval(source, *timing, None, fallback=500), *timing)
    switches = [f"use_{name}" for name in _TRACKERS]
    names = [name for name in source.names("report_to") if name != "none"]
    names += [name for name in _TRACKERS if source.get(f"use_{name}", bool)]
    if source.trainer == "Axolotl" and source.has("project"):
        names.append("wandb")
    source.carry("log.to", [name for name in _TRACKERS if name in names], "report_to", *switches)
    if others := [name for name in names if name not in _TRACKERS]:
        source.mark_unsupported(
            f"log.to takes {', '.join(_TRACKERS)}, and not {', '.join(map(repr, others))}", "report_to"
        )


def _interval(source: Translation, strategy: str, steps: str, per_epoch: str | None, fallback: float) -> Any:
    if per_epoch and (times := source.get(per_epoch, float)):
        return epochs(1 / times)
    kind = source.get(strategy, str | bool)
    if source.trainer == "Axolotl" and source.has(steps):  # there, the number of steps implies the strategy
        kind = "steps"
    if kind in ("no", False):  # YAML reads a bare `no` as false
        return None
    return "1 epoch" if kind == "epoch" else steps_or_share(source.get(steps, float) or fallback)


def steps_or_share(number: float) -> int | str:
    """In transformers, a number of steps below 1 is a fraction of the run."""
    return f"{100 * number:.6g}%" if number < 1 else int(number)


def epochs(number: float) -> str:
    return f"{number:.6g} epoch{'s' * (number != 1)}"


def _rounded(number: float) -> float:
    return float(f"{number:.10g}")
