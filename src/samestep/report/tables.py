"""The report's tables."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from samestep.config import Config
from samestep.config.schema.objective import DEFAULTS, without_unused_keys
from samestep.report.records import MAX_EVENTS
from samestep.report.run import RunData
from samestep.report.settings import flat, public

_ABSENT = object()


class Event(NamedTuple):
    step: int
    kind: str
    details: str


def span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s" if seconds >= 0.01 else f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def scores(answer: dict[str, Any]) -> str:
    """Each on a line: the reward if it has one, each scorer's value, and what the scorers noted."""
    values = answer["scores"] if isinstance(answer.get("scores"), dict) else {}
    notes = answer["notes"] if isinstance(answer.get("notes"), dict) else {}
    numbers = [*([("reward", answer["reward"])] if "reward" in answer and values else []), *values.items()]
    lines = [f"{name} {f'{value:.4g}' if isinstance(value, float) else 'n/a'}" for name, value in numbers]
    return "\n".join([*lines, *(f"{name}: {note}" for name, note in notes.items())])


def confusions(record: dict[str, Any]) -> list[list[str]]:
    """Returns the label, the prediction and the count of each. A missed or a surplus label has nothing opposite."""
    entries = record["confusions"] if isinstance(record.get("confusions"), list) else []
    rows = ([entry.get(key) for key in ("label", "predicted", "count")] for entry in entries if isinstance(entry, dict))
    return [["(none)" if value is None else str(value) for value in row] for row in rows]


def events(run: RunData) -> list[Event]:
    """Returns the newest events in step order. Consecutive skipped steps form one event."""
    result = [Event(record["step"], record["kind"], _details(record)) for record in run.records.events]
    for first, last in _consecutive_ranges(run.records.skipped)[-MAX_EVENTS:]:
        result.append(Event(first, "skipped", f"{last - first + 1:,} steps, to {last:,}" if last > first else ""))
    return sorted(result, key=lambda event: event.step)


def events_left_out(run: RunData) -> int:
    return run.records.all_events + len(_consecutive_ranges(run.records.skipped)) - len(events(run))


def _consecutive_ranges(steps: list[int]) -> list[tuple[int, int]]:
    known = set(steps)
    firsts, lasts = (sorted(step for step in known if step + side not in known) for side in (-1, 1))
    return list(zip(firsts, lasts, strict=True))


def _details(record: dict[str, Any]) -> str:
    rest = {key: value for key, value in record.items() if key not in ("kind", "step") and value not in ([], {})}
    changes = rest.pop("changes") if isinstance(rest.get("changes"), dict) else {}

    def describe(key: str, value: Any) -> str:
        before_and_after = record["kind"] != "control" and key in changes and isinstance(value, list)
        return f"{key}: " + " → ".join(_shown(item, key) for item in (value if before_and_after else [value]))

    return "\n".join(describe(key, value) for key, value in (changes | rest).items())


def settings(runs: Sequence[RunData]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Returns the keys that differ between the runs, and the rest. Keys newer than a run get their defaults."""
    configs = [_with_defaults(run.config) if run.config else {} for run in runs]
    order = {section: number for number, section in enumerate(Config.model_fields)}
    keys = sorted(
        dict.fromkeys(key for config in configs for key in config), key=lambda k: order.get(k.split(".")[0], 99)
    )
    sections = {key[:at] for key in keys for at, letter in enumerate(key) if letter == "."}
    differing, same = {}, {}
    for key in (key for key in keys if key not in sections):
        values = [config.get(key, _ABSENT) for config in configs]
        known = [value for value, config in zip(values, configs, strict=True) if config]
        if any(value != known[0] for value in known):
            differing[key] = [_shown(value, key) for value in values]
        else:
            same[key] = [_shown(known[0], key)]
    return differing, same


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    if isinstance(objective := config.get("objective", {}), dict):
        config = config | {"objective": without_unused_keys(DEFAULTS | objective)}
    return flat(Config().model_dump(mode="json", exclude={"objective"})) | flat(config)


def _shown(value: Any, key: str) -> str:
    if value is _ABSENT:
        return ""
    value = public(value, key)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
