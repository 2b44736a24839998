"""Shows the run's progress: as a bar on a terminal or in a notebook, and otherwise as log lines."""

import logging
from collections.abc import Mapping

from samestep.callbacks.bars import make_bar
from samestep.callbacks.base import Callback, Requests, State
from samestep.console import clock
from samestep.errors import brief
from samestep.metrics import EVAL_SECONDS
from samestep.storage import Place
from samestep.types import Record

log = logging.getLogger(__name__)

_HIDDEN_FIELDS = ("kind", "step", "set", "target_tokens", "loss_per_document", EVAL_SECONDS)
_LABELS = {"accuracy": "token accuracy"}  # which would otherwise be read as the share of right answers
# Of a step that trains on the model's own answers: each field's label, and the format of its value.
_SAMPLING_FIELDS = {
    "answer_tokens": "answer length {:,.1f}", "cut_off": "cut off {:.0%}", "no_signal": "no signal {:.0%}",
    "entropy": "entropy {:.3f}", "sampler_gap": "sampler gap {:.1e}", "tool_calls": "tool calls {:,}",
    "tool_failures": "failed {:,}", "sampling_s": "sampling {:.1f} s", "scoring_s": "scoring {:.1f} s",
    "training_s": "training {:.1f} s",
}  # fmt: skip
_SHOWN_CHARACTERS = 200


class Display(Callback):
    def __init__(self, metrics: Mapping[str, str]) -> None:
        """`metrics` are the objective's `progress_metrics`."""
        self._metrics = metrics
        self.last_step: Record | None = None
        self._bar, self._summary = make_bar(), ""
        self._warned_of_skipping = False

    def on_start(self, state: State) -> None:
        self._bar.show(state.step, state.total_steps, self._summary)

    def on_step_end(self, state: State, requests: Requests) -> None:
        self.on_start(state)

    def on_metrics(self, state: State, record: Record) -> None:
        if record["kind"] == "train":
            self.last_step = record
            if self._bar.is_drawn:
                self._summary = _summarize(record, self._metrics)
                self.on_start(state)
            if record.get("skipped") and not self._warned_of_skipping:
                self._warned_of_skipping = True
                cause = "a spike" if record.get("spike") else "not finite"
                log.warning(f"Step {record['step']} is skipped: its gradient is {cause}. Later skips are only counted")
        elif record["kind"] == "rollout":
            reward = "" if record.get("reward") is None else f"reward {record['reward']:.3f}  "
            prompt, text = (brief(record[key], _SHOWN_CHARACTERS) for key in ("prompt", "text"))
            log.info("step %s/%s  %s%s -> %s", record["step"], state.total_steps, reward, prompt, text)

    def on_log(self, state: State, record: Record) -> None:
        step = f"step {record['step']}/{state.total_steps}"
        if record["kind"] == "train":
            skipped = f"  {state.skipped_steps} skipped" if state.skipped_steps else ""
            summary = _summarize(record, self._metrics)
            log.info("%s  %s%s", step, summary, skipped, extra={"file_only": self._bar.is_drawn})
            if "answer_tokens" in record:  # The bar has no room for these.
                log.info("%s  %s", step, _summarize_sampling(record))
        elif record["kind"] == "eval":
            labels = _LABELS if "target_tokens" in record else {}
            values = {labels.get(name, name): record[name] for name in record if name not in _HIDDEN_FIELDS}
            metrics = (
                f"{label} {_format(value, ',' if label == 'answers' else '.4f')}" for label, value in values.items()
            )
            log.info("%s  %s: %s", step, record["set"], "  ".join(metrics))
        elif record["kind"] == "sample":
            log.info("%s  %r -> %r", step, record["prompt"], record["text"])

    def on_save(self, state: State, path: Place) -> None:
        log.info("Saved %s", path, extra={"file_only": self._bar.is_drawn})

    def on_end(self, state: State) -> None:
        self._bar.close()


def _summarize(record: Record, metrics: Mapping[str, str]) -> str:
    unit = "tokens" if record["tokens"] else "rows"
    parts = [f"loss {_format(record['loss'], '.4f')}", f"{_format(record[f'{unit}_per_s'], ',.0f')} {unit}/s"]
    shown = (name for name in metrics if record.get(name) is not None)
    parts[1:1] = (f"{name.replace('_', ' ')} {record[name]:{metrics[name]}}" for name in shown)
    if record["mfu"] is not None:
        parts.append(f"MFU {record['mfu']:.0%}")
    if record["time_left_s"] is not None:
        parts.append(f"{clock(record['time_left_s'])} left")
    return "  ".join(parts)


def _summarize_sampling(record: Record) -> str:
    rewards = [f"{name} {_format(value, '.3f')}" for name, value in record.items() if name.startswith("reward/")]
    others = [label.format(record[name]) for name, label in _SAMPLING_FIELDS.items() if record.get(name) is not None]
    return "  ".join(rewards + others)


def _format(value: float | None, style: str) -> str:
    return "n/a" if value is None else format(value, style)
