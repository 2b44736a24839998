"""The report's charts, as plotly traces."""

import html
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samestep.report.curves import MAX_BUCKETS, Curve
from samestep.report.run import RunData
from samestep.report.tables import events

Trace = dict[str, Any]

_COLORS = (
    "#2f6fde", "#e8710a", "#1a9870", "#c2419a", "#7c5cd6", "#b39200", "#1497b8", "#d64541", "#6b7785", "#7a9a01",
)  # fmt: skip
_DASHES = ("solid", "dot", "dash", "dashdot", "longdash")
_SYMBOLS = ("circle", "diamond", "square", "triangle-up", "cross")
# A name that ends in a slash covers all metrics with that prefix. Unlisted metrics go into the Learning section.
_LEARNING = {
    "loss": "Loss", "loss/": "Loss by source or term", "accuracy": "Token accuracy", "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}  # fmt: skip
# These lead the Learning section of a run that trains on its own answers, whose loss says little.
_SAMPLING = {
    "reward": "Reward", "reward/": "Reward by scorer", "answer_tokens": "Answer length, in tokens",
    "cut_off": "Share of answers cut off", "no_signal": "Share of groups without signal",
    "entropy": "Entropy per token", "sampler_gap": "Gap between sampler and trainer, in log-probability",
    "reward_std": "Deviation of a group's rewards", "kl": "KL divergence", "clipped": "Share of tokens clipped",
    "tool_calls": "Tool calls", "tool_failures": "Failed tool calls", "scorer/": "Logged by scorers",
}  # fmt: skip
_STEP_PARTS = {"sampling_s": "seconds/sampling", "scoring_s": "seconds/scoring", "training_s": "seconds/training"}
_SPEED = {
    "seconds/": "Seconds in each part of a step",
    "tokens_per_s": "Tokens per second", "rows_per_s": "Rows per second", "mfu": "MFU",
    "tflops_per_device": "TFLOP/s per device", "data_share": "Fraction of a step spent waiting for data",
    "peak_memory_gib": "Peak memory, GiB", "gpu_temperature_c": "GPU temperature, °C", "gpu_power_w": "GPU power, W",
}  # fmt: skip
_MORE = (
    "perplexity", "loss_per_token", "loss_per_document", "loss_worst_rank", "accuracy_worst_rank", "step_s",
    "model_share", "tokens_per_s_per_device", "allocator_retries", "time_left_s", "rows", "tokens", "tokens/",
    "target_tokens", "tokens_seen", "epoch", "stage", "skipped_steps", "answers", "cut_off", "eval_s",
)  # fmt: skip


@dataclass
class Chart:
    title: str
    traces: list[Trace] = field(default_factory=list)
    kind: str = "curve"
    width: int = 1  # the largest number of steps that one point averages


def color(number: int) -> str:
    return _COLORS[number % len(_COLORS)]


def curves(runs: Sequence[RunData]) -> dict[str, list[Chart]]:
    """Returns the charts by section. A metric's chart shows training and every evaluation set, for all runs."""
    lines: defaultdict[str, list[tuple[int, str, Curve, bool]]] = defaultdict(list)
    for number, run in enumerate(runs):
        for (metric, name), curve in sorted(run.records.curves.items(), key=lambda item: item[0][1] is not None):
            family, slash, member = _STEP_PARTS.get(metric, metric).partition("/")
            label = " · ".join(filter(None, (name, member))) or "training"
            lines[family + slash].append((number, label, curve, name is not None))

    def chart(metric: str, title: str) -> Chart:
        result, labels = Chart(title), list(dict.fromkeys(label for _, label, _, _ in lines[metric]))
        by_run = len(runs) > 1 and not metric.endswith("/")
        for number, label, curve, held_out in lines[metric]:
            hue, style = (number, labels.index(label)) if by_run else (labels.index(label), number)
            name = label if len(runs) == 1 else runs[number].name + f": {label}" * (labels != ["training"])
            result.traces += _line(curve, name, hue, style, held_out)
            result.width = max(result.width, curve.width)
        if metric == ("reward" if "answer_tokens" in lines and "reward" in lines else "loss"):
            result.kind = "wide"
            result.traces += [trace for run in runs for trace in _marks(run, f"{run.name}: " * (len(runs) > 1))]
        return result

    learning = (_SAMPLING if "answer_tokens" in lines else {}) | _LEARNING
    if "f1" in lines or any(map(_classifies, runs)):
        learning["accuracy"] = "Accuracy"
    others = {metric: metric for metric in lines if metric not in (*learning, *_SPEED, *_MORE, "weights_checksum")}
    more = {metric: metric for metric in _MORE if metric not in learning}
    sections = {"learning": learning | others, "speed": _SPEED, "more": more}
    return {
        section: [chart(metric, title) for metric, title in titles.items() if metric in lines]
        for section, titles in sections.items()
    }


def time_split(shares: dict[str, dict[str, float]]) -> Chart:
    """`shares` maps each run to the fraction of its time in each phase."""
    phases = dict.fromkeys(phase for run_shares in shares.values() for phase in run_shares)
    bar = {"type": "bar", "orientation": "h", "y": [*map(_text, shares)], "hovertemplate": "%{x:.1%}"}
    bars = [
        bar | {"name": _text(phase), "x": [s.get(phase, 0) for s in shares.values()], "marker": {"color": color(n)}}
        for n, phase in enumerate(phases)
    ]
    return Chart("Share of the run's time", bars, "bars")


def _classifies(run: RunData) -> bool:
    return isinstance(objective := run.config.get("objective"), dict) and "problem_type" in objective


def _text(name: str) -> str:
    """Escapes a label, since plotly interprets HTML in labels, including links."""
    return html.escape(name, quote=False)


def _points(steps: np.ndarray, values: np.ndarray) -> Trace:
    return {"x": steps.round().astype(int).tolist(), "y": [float(f"{value:.7g}") for value in values]}


def _line(curve: Curve, name: str, hue: int, style: int, held_out: bool) -> Iterator[Trace]:
    common = {"name": _text(name), "legendgroup": f"{hue} {style}", "hovertemplate": "step %{x:,}: %{y:.5~g}"}
    if curve.width > 1:
        band = {"mode": "lines", "fill": "toself", "fillcolor": f"{color(hue)}40", "hoveron": "points"}
        faint = {"opacity": 0.6, "showlegend": False, "line": {"color": color(hue), "width": 0.8}}
        yield common | band | faint | _points(*curve.extremes())
        common["hovertemplate"] = "mean near step %{x:,}: %{y:.5~g}"
    points = _points(*curve.means())
    yield common | points | {
        "mode": "lines+markers" if len(points["x"]) <= (100 if held_out else 1) else "lines",
        "line": {"color": color(hue), "width": 1.6, "dash": _DASHES[style % len(_DASHES)]},
        "marker": {"size": 7, "symbol": _SYMBOLS[style % len(_SYMBOLS)]},
    }  # fmt: skip


def _marks(run: RunData, prefix: str) -> Iterator[Trace]:
    """Yields markers for events and skipped steps, along the chart's top edge."""

    def marks(name: str, steps: list[int], labels: list[str], symbol: str, hue: str, y: float) -> Trace:
        return {
            "name": _text(prefix + name), "x": steps, "y": [y] * len(steps), "yaxis": "y2", "mode": "markers",
            "text": [*map(_text, labels)], "hovertemplate": "step %{x:,}: %{text}",
            "marker": {"symbol": symbol, "size": 8, "color": hue},
        }  # fmt: skip

    if run_events := [event for event in events(run) if event.kind != "skipped"]:
        steps, kinds = [event.step for event in run_events], [event.kind for event in run_events]
        yield marks("events", steps, kinds, "triangle-down", "#6b7785", 0.97)
    if skipped := run.records.skipped:
        thinned = list({step // (1 + run.records.step // MAX_BUCKETS): step for step in skipped}.values())
        yield marks("skipped steps", thinned, ["skipped"] * len(thinned), "x", "#d64541", 0.92)
