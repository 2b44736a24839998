"""What a run logs before its first step and after its last."""

import logging
import shlex
from collections.abc import Mapping
from typing import Any

from samestep.callbacks.base import State
from samestep.callbacks.best import mode_of
from samestep.checkpoint.run_folder import RunFolder
from samestep.console import clock
from samestep.errors import counted
from samestep.modalities.base import Modality
from samestep.models.module_table import module_table
from samestep.report.settings import flat
from samestep.trainer import optimization
from samestep.trainer.context import RunContext
from samestep.types import Record

log = logging.getLogger(__name__)

_LEAST_SHARE = 0.005  # a phase that takes less of the time is not named


def resolved(run: RunContext, reported: Mapping[str, Any]) -> dict[str, Any]:
    """The value that each `auto` in this run's config has become. `reported` is from `record_auto_values`."""
    config, sampler, layout = run.live.config, run.live.sampler, dict(run.setup.metadata()["layout"])
    known: dict[str, Any] = {
        "train.length": sampler.timeline.length.written,
        "train.precision": run.setup.precision,
        "optimizer.lr": optimization.peak_lr(config),
        "layout.device": run.world.device.type,
        **{f"eval.best.{name}.mode": mode_of(rule) for name, rule in config.eval.best.items()},
    }
    if rows := [source.rows for source in getattr(sampler, "sources", ())]:
        known["data.seq_len"] = getattr(rows[0], "seq_len", None)
        known["data.packing"] = "/".join(dict.fromkeys(getattr(part, "packing", "none") for part in rows))
    if config.optimizer.kind in ("sgd", "muon"):
        known["optimizer.momentum"] = config.optimizer.momentum_in_use
    chunks = layout.pop("pipeline_chunks", 1)
    if layout.get("pipeline", 1) > 1:
        layout |= {"pipeline_chunks": chunks, "pipeline_schedule": "interleaved" if chunks > 1 else "1f1b"}
    known |= dict(reported) | {f"layout.{key}": value for key, value in layout.items()}
    auto_keys = [key for key, value in flat(config.model_dump(mode="json")).items() if value in ("auto", ["auto"])]
    return {key: known[key] for key in auto_keys if known.get(key) is not None}


def opening(run: RunContext, chosen: Mapping[str, Any]) -> None:
    config, start, state = run.live.config, run.start, run.start.state
    if config.log.note:
        log.info(f"Note: {config.log.note}")
    if config.log.model_summary and run.world.rank == 0:
        log.info(module_table(run.setup.modality.model.unplaced()))
    if chosen:  # as overrides, ready to be copied
        values = {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in chosen.items()}
        log.info(f"Auto: {' '.join(f'{key}={shlex.quote(value)}' for key, value in values.items())}")
    if config.optimizer.lr == "auto":
        log.info(optimization.default_lr_reason(config, run.setup.modality.model.module))
    if state.steered:
        log.info(f"As control files asked: {', '.join(f'{key} = {value}' for key, value in state.steered.items())}")
    warmup = run.live.sampler.timeline.steps(config.schedule.warmup)
    if warmup > state.total_steps:
        log.warning(f"The warm-up of {warmup} steps is longer than the run, so optimizer.lr is never reached")
    log.info(
        (f"Resuming at step {state.step} of" if start.is_ours or state.step else "Training for")
        + f" {counted(state.total_steps, 'step')} of {counted(config.train.batch_size, 'row')}: "
        f"{config.optimizer.kind}, lr {optimization.peak_lr(config):g}, {config.schedule.kind} schedule"
    )
    run.live.announce_new_length()


def time_spent(summary: Mapping[str, Any] | None, last_step: Record | None) -> None:
    """Log where this start's time went. See `callbacks.time_split`."""
    if summary is None or not (total := sum(phase["mean_s"] for phase in summary["phases"].values())):
        return
    shares = sorted(((phase["mean_s"] / total, name) for name, phase in summary["phases"].items()), reverse=True)
    named = ", ".join(f"{name} {share:.0%}" for share, name in shares if share > _LEAST_SHARE)
    peak = last_step and last_step["peak_memory_gib"]
    log.info(f"Took {clock(total)}: {named}" + (f". Peak memory {peak:.1f} GiB" if peak else ""))
    if slowest := summary["straggler"]:
        log.info(
            f"Rank {slowest['rank']} on {slowest['host']} was the straggler, by {slowest['behind_s']:.1f} s "
            f"({slowest['behind_s'] / total:.0%} of the time), mostly in {slowest['phase']}"
        )


def finished(modality: Modality, state: State, folder: RunFolder) -> None:
    seen = f"{state.tokens:,} tokens" if state.tokens else f"{state.rows:,} rows"
    log.info(f"Finished after {counted(state.step, 'step')} and {seen}. The model is in {folder.model}")
    run, commands = shlex.quote(str(folder.path)), []
    if modality.example_prompt:
        commands.append(f"samestep generate {run} {modality.example_prompt}")
    if modality.needs.head == "score" and modality.config.model.lora:
        commands.append(f"samestep export {run} --to merged --merge    # for transformers' pipeline")
    commands.append(f"samestep report {run} --to report.html")
    if "tensorboard" in modality.config.log.to:
        commands.append(f"tensorboard --logdir {shlex.quote(str(folder.path / 'tensorboard'))}")
    log.info("Next:%s", "".join(f"\n  {command}" for command in commands))
