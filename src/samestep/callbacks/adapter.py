"""transformers' TrainerCallbacks, with the state and the control that its Trainer would give them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, fields
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers.trainer_callback import ExportableState, TrainerControl, TrainerState
from transformers.trainer_utils import IntervalStrategy, SaveStrategy
from transformers.training_args import TrainingArguments

from samestep.callbacks.base import Callback, Requests, State
from samestep.callbacks.best import mode_of
from samestep.config import Config, Duration, schema
from samestep.distributed import World
from samestep.errors import RunError
from samestep.schedule import Timeline
from samestep.storage import Place
from samestep.types import Record

_REQUESTS = {
    "should_log": "log",
    "should_evaluate": "evaluate",
    "should_save": "save",
    "should_training_stop": "finish",
}


class TransformersCallbacks(Callback):
    """All of a run's together, since they share one state. `parts` are the keyword arguments of their hooks."""

    def __init__(
        self,
        members: Sequence[Any],
        config: Config,
        timeline: Timeline,
        world: World,
        sets: Sequence[str],
        parts: Mapping[str, Any],
    ) -> None:
        self._members, self._epoch_rows, self._sets = members, timeline.course.epoch_rows, sets
        self._parts = dict.fromkeys(("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")) | dict(parts)
        self._rule = rule = next(iter(config.eval.best.values()), schema.Best())
        self._metric = self._key(rule.sets[0], rule.metric) if len(rule.sets) == 1 else f"eval_{rule.metric}"

        def steps(interval: Duration | None) -> int:
            return timeline.steps(interval) if interval and interval.unit in ("steps", "percent") else 0

        known: dict[str, Any] = {
            "logging_steps": steps(config.log.every),
            "eval_steps": steps(config.eval.every),
            "save_steps": steps(config.checkpoint.every),
            "max_steps": timeline.total_steps,
            "num_train_epochs": math.ceil(timeline.total_rows / self._epoch_rows) if self._epoch_rows else 0,
            "train_batch_size": config.train.batch_size,
        }
        local_rank = world.rank % world.local_size
        self.control = TrainerControl()
        self.state = TrainerState(**known, is_world_process_zero=world.rank == 0, is_local_process_zero=local_rank == 0)
        # A real TrainingArguments would set up devices and a process group of its own.
        defaults = {f.name: None if f.default is MISSING else f.default for f in fields(TrainingArguments)}
        self.args = SimpleNamespace(**defaults | known | {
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
        if state.epoch_step:  # as their Trainer does when it resumes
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
        self._follow(state)
        logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": record["step"]})
        self._call("on_log", state, logs=logs)

    def on_evaluate(self, state: State, records: Sequence[Record], requests: Requests) -> None:
        metrics, sets = self._metrics(records), self._rule.sets or self._sets
        values = [record.get(self._rule.metric) for record in records if record["set"] in sets]
        if None not in values:  # of several sets, the mean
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
        own = {key: member.state().get("attributes", {}) for key, member in self._exportable().items()}
        return {"state": {key: getattr(self.state, key) for key in kept}, "control": asdict(self.control), "own": own}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self.state).update(saved["state"])
        vars(self.control).update(saved["control"])
        for key, member in self._exportable().items():
            vars(member).update(saved["own"].get(key, {}))

    def _exportable(self) -> dict[str, Any]:
        numbered = enumerate(member for member in self._members if isinstance(member, ExportableState))
        return {f"{at}-{type(member).__name__}": member for at, member in numbered}

    def _key(self, name: str, metric: str) -> str:
        return f"eval_{metric}" if name == "eval" else f"eval_{name}_{metric}"

    def _metrics(self, records: Sequence[Record]) -> dict[str, Any]:
        return {
            self._key(record["set"], name): value
            for record in records
            for name, value in record.items()
            if name not in ("kind", "step", "set")
        }

    def _follow(self, state: State) -> None:
        self.state.global_step, self.state.max_steps = state.step, state.total_steps
        self.state.epoch = state.rows / self._epoch_rows if self._epoch_rows else float(state.epoch)
        self.state.num_input_tokens_seen = state.tokens

    def _call(
        self, hook: str, state: State, requests: Requests | None = None, progress: bool = True, **more: Any
    ) -> None:
        """What is asked for in a hook that takes no requests is passed on by the next one that does."""
        if progress:
            self._follow(state)
        for member in self._members:
            answer = getattr(member, hook)(self.args, self.state, self.control, **self._parts, **more)
            self.control = self.control if answer is None else answer
        if self.control.should_epoch_stop:
            raise RunError("a TrainerCallback set should_epoch_stop, but a run cannot skip the rest of an epoch")
        if requests is not None:
            for flag, request in _REQUESTS.items():
                if getattr(self.control, flag):
                    setattr(requests, request, True)
                    setattr(self.control, flag, False)
