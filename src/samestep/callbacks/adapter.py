"""Runs transformers' TrainerCallbacks, with the arguments that transformers' Trainer would give them."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, asdict, fields
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers.trainer_callback import EarlyStoppingCallback, ExportableState, TrainerControl, TrainerState
from transformers.trainer_utils import IntervalStrategy, SaveStrategy
from transformers.training_args import TrainingArguments

from samestep.callbacks.base import Callback, Requests, State
from samestep.callbacks.best import mode_of
from samestep.config import Config, Duration, schema
from samestep.config.schema.run import TRAIN_LOSS
from samestep.distributed import World
from samestep.errors import RunError
from samestep.metrics import EVAL_SECONDS
from samestep.schedule import Timeline
from samestep.storage import Place
from samestep.types import Record

log = logging.getLogger(__name__)

_REQUESTS = {
    "should_log": "log",
    "should_evaluate": "evaluate",
    "should_save": "save",
    "should_training_stop": "finish",
}


class TransformersCallbacks(Callback):
    """Wraps all of a run's TrainerCallbacks, which share one TrainerState. `hook_kwargs` goes to every hook."""

    def __init__(
        self,
        callbacks: Sequence[Any],
        config: Config,
        timeline: Timeline,
        world: World,
        sets: Sequence[str],
        hook_kwargs: Mapping[str, Any],
        changed_sets: Collection[str],
    ) -> None:
        self._callbacks, self._epoch_rows, self._sets = callbacks, timeline.epoch_info.epoch_rows, sets
        unavailable = dict.fromkeys(("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader"))
        self._hook_kwargs = unavailable | dict(hook_kwargs)
        self._rule = rule = next((r for r in config.eval.best.values() if r.metric != TRAIN_LOSS), schema.Best())
        self._metric = self._metric_name(rule.sets[0], rule.metric) if len(rule.sets) == 1 else f"eval_{rule.metric}"

        self._best_is_stale = any(name in changed_sets for name in rule.sets or sets)

        def steps(interval: Duration | None) -> int:
            return timeline.steps(interval) if interval and interval.unit in ("steps", "percent") else 0

        shared: dict[str, Any] = {
            "logging_steps": steps(config.log.every),
            "eval_steps": steps(config.eval.every),
            "save_steps": steps(config.checkpoint.every),
            "max_steps": timeline.total_steps,
            "num_train_epochs": math.ceil(timeline.total_rows / self._epoch_rows) if self._epoch_rows else 0,
            "train_batch_size": config.train.batch_size,
        }
        local_rank = world.rank % world.local_size
        self.control = TrainerControl()
        ranks = {"is_world_process_zero": world.rank == 0, "is_local_process_zero": local_rank == 0}
        self.state = TrainerState(**shared, **ranks)
        # A real TrainingArguments would set up devices and another process group.
        defaults = {f.name: None if f.default is MISSING else f.default for f in fields(TrainingArguments)}
        self.args = SimpleNamespace(**defaults | shared | {
            "output_dir": config.output, "seed": config.seed, "device": world.device, "report_to": [],
            "world_size": world.size, "process_index": world.rank, "local_process_index": local_rank,
            "should_log": world.rank == 0, "should_save": world.rank == 0,
            "per_device_train_batch_size": -(-config.train.batch_size // world.size),
            "learning_rate": config.optimizer.lr, "weight_decay": config.optimizer.weight_decay,
            "max_grad_norm": config.optimizer.clip,
            "eval_strategy": IntervalStrategy.STEPS if sets else IntervalStrategy.NO,
            "logging_strategy": IntervalStrategy.STEPS, "save_strategy": SaveStrategy.STEPS,
            "metric_for_best_model": self._metric, "greater_is_better": mode_of(rule) == "max",
            "load_best_model_at_end": config.eval.export_best is not None,
        })  # fmt: skip

    def on_start(self, state: State) -> None:
        self._call("on_init_end", state)
        self._call("on_train_begin", state)
        if state.epoch_step:  # transformers' Trainer does this when it resumes within an epoch.
            self._call("on_epoch_begin", state)

    def on_epoch_start(self, state: State) -> None:
        self._call("on_epoch_begin", state)

    def on_step_start(self, state: State) -> None:
        self._call("on_step_begin", state)

    def on_before_update(self, state: State, gradients: Mapping[str, Tensor]) -> None:
        self._call("on_pre_optimizer_step", state)

    def on_step_end(self, state: State, requests: Requests) -> None:
        self._call("on_optimizer_step", state, progress=False)
        self._call("on_step_end", state, requests)

    def on_epoch_end(self, state: State, requests: Requests) -> None:
        self._call("on_epoch_end", state, requests)

    def on_log(self, state: State, record: Record) -> None:
        if record["kind"] == "train":
            logs = {"loss": record["loss"], "grad_norm": record["grad_norm"], "learning_rate": record["lr"]}
        elif not (logs := self._metrics([record] if record["kind"] == "eval" else [])):
            return
        self._update_progress(state)
        logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": record["step"]})
        self._call("on_log", state, logs=logs)

    def on_evaluation_batch(self, state: State, set_name: str, micro_batches: Sequence[Any]) -> None:
        self._call("on_prediction_step", state)

    def on_evaluate(self, state: State, records: Sequence[Record], requests: Requests) -> None:
        metrics, sets = self._metrics(records), self._rule.sets or self._sets
        values = [record.get(self._rule.metric) for record in records if record["set"] in sets]
        if None not in values:  # Several sets are averaged.
            metrics[self._metric] = sum(filter(None, values)) / len(values)
        self._call("on_evaluate", state, requests, metrics=metrics)
        value, best = metrics.get(self._metric), self.state.best_metric
        if value is not None and (best is None or (value > best if self.args.greater_is_better else value < best)):
            self.state.best_metric, self.state.best_global_step = value, state.step

    def on_save(self, state: State, path: Place) -> None:
        if state.step == self.state.best_global_step:
            self.state.best_model_checkpoint = str(path)
        self._call("on_save", state)

    def on_end(self, state: State) -> None:
        self._call("on_train_end", state)

    def state_dict(self) -> dict[str, Any]:
        kept = ("log_history", "best_metric", "best_global_step", "best_model_checkpoint")
        state = {key: getattr(self.state, key) for key in kept}
        attributes = {key: callback.state().get("attributes", {}) for key, callback in self._exportable().items()}
        return {"state": state, "control": asdict(self.control), "own": attributes}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self.state).update(saved["state"])
        vars(self.control).update(saved["control"])
        for key, callback in self._exportable().items():
            if not (self._best_is_stale and isinstance(callback, EarlyStoppingCallback)):
                vars(callback).update(saved["own"].get(key, {}))
        if self._best_is_stale and self.state.best_metric is not None:
            log.warning("The TrainerCallbacks' best metric and patience start afresh, because the evaluation changed")
            self.state.best_metric = self.state.best_global_step = self.state.best_model_checkpoint = None

    def _exportable(self) -> dict[str, Any]:
        numbered = enumerate(callback for callback in self._callbacks if isinstance(callback, ExportableState))
        return {f"{index}-{type(callback).__name__}": callback for index, callback in numbered}

    def _metric_name(self, name: str, metric: str) -> str:
        return f"eval_{metric}" if name == "eval" else f"eval_{name}_{metric}"

    def _metrics(self, records: Sequence[Record]) -> dict[str, Any]:
        return {
            self._metric_name(record["set"], "runtime" if name == EVAL_SECONDS else name): value
            for record in records
            for name, value in record.items()
            if name not in ("kind", "step", "set")
        }

    def _update_progress(self, state: State) -> None:
        self.state.global_step, self.state.max_steps = state.step, state.total_steps
        self.state.epoch = state.rows / self._epoch_rows if self._epoch_rows else float(state.epoch)
        self.state.num_input_tokens_seen = state.tokens

    def _call(
        self, hook: str, state: State, requests: Requests | None = None, progress: bool = True, **kwargs: Any
    ) -> None:
        """A flag that is set in a hook without `requests` stays set until the next hook that has them."""
        if progress:
            self._update_progress(state)
        for callback in self._callbacks:
            control = getattr(callback, hook)(self.args, self.state, self.control, **self._hook_kwargs, **kwargs)
            self.control = self.control if control is None else control
        if self.control.should_epoch_stop:
            raise RunError("a TrainerCallback set should_epoch_stop, but a run cannot skip the rest of an epoch")
        if requests is not None:
            for flag, request in _REQUESTS.items():
                if getattr(self.control, flag):
                    setattr(requests, request, True)
                    setattr(self.control, flag, False)
