"""Reads a metrics.jsonl once, block by block, and keeps a bounded summary of it."""

import json
import sys
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from samestep.report.curves import Curve
from samestep.types import Record

MAX_EVENTS, MAX_SAMPLES = 500, 16
_BLOCK_BYTES = 16 << 20
_TRAIN = b'{"kind": "train"'


@dataclass
class Answers:
    """The samples for one prompt, or those of training: evenly spaced ones from the first on, and the newest."""

    seen: int = 0
    _stride: int = 1
    _kept: list[Record] = field(default_factory=list)
    _newest: Record = field(default_factory=dict)

    def add(self, record: Record) -> None:
        if self.seen % self._stride == 0:
            self._kept.append(record)
        if len(self._kept) > MAX_SAMPLES:
            self._kept, self._stride = self._kept[::2], self._stride * 2
        self.seen, self._newest = self.seen + 1, record

    @property
    def kept(self) -> list[Record]:
        return self._kept if self._kept[-1] is self._newest else [*self._kept, self._newest]


class Records:
    def __init__(self) -> None:
        # By metric and evaluation set, or None for training.
        self.curves: defaultdict[tuple[str, str | None], Curve] = defaultdict(Curve)
        self.events: deque[Record] = deque(maxlen=MAX_EVENTS)
        self.samples: defaultdict[str, Answers] = defaultdict(Answers)
        self.answers: dict[str, list[Record]] = {}  # by set, those of its newest evaluation
        self.confusions: dict[str, Record] = {}  # by set, the newest record of them
        self.rollouts = Answers()  # each entry has a step, and its `records`
        self.skipped: list[int] = []
        self.step = self.tokens = self.all_events = self.unreadable = 0

    def read(self, stream: BinaryIO) -> None:
        """An incomplete last line is still being written, so it does not count as damaged."""
        rest = b""
        while block := stream.read(_BLOCK_BYTES):
            *lines, rest = (rest + block).split(b"\n")
            self._add(lines)
        if _parsed(rest) is not None:
            self._add([rest])

    def _add(self, lines: list[bytes]) -> None:
        train, others = list[bytes](), list[bytes]()
        for line in lines:
            (train if line.startswith(_TRAIN) else others).append(line)
        with suppress(ValueError):  # there is no training record, or a damaged one: parse line by line below
            self._add_columns(None, _columns(b"\n".join(train)))
            lines = others
        sets: defaultdict[str | None, list[Record]] = defaultdict(list)
        for record in map(_parsed, filter(bytes.strip, lines)):
            if record is None:
                self.unreadable += 1
            elif record["kind"] in ("train", "eval"):
                sets[None if record["kind"] == "train" else str(record.get("set"))].append(record)
            elif record["kind"] == "sample":
                self.samples[str(record.get("prompt"))].add(record)
            elif record["kind"] == "answer":
                self._add_answer(record)
            elif record["kind"] == "rollout":
                self._add_rollout(record)
            elif record["kind"] == "confusions":
                self.confusions[str(record.get("set"))] = record
            else:
                self.events.append(record)
                self.all_events += 1
        for name, records in sets.items():
            metrics = dict.fromkeys(metric for record in records for metric in record)
            columns = {metric: np.array([_number(r.get(metric)) for r in records]) for metric in metrics}
            self._add_columns(name, columns)

    def _add_answer(self, record: Record) -> None:
        kept = self.answers.setdefault(str(record.get("set")), [])
        if kept and kept[0]["step"] != record["step"]:
            kept.clear()
        if len(kept) < MAX_SAMPLES:
            kept.append(record)

    def _add_rollout(self, record: Record) -> None:
        if not self.rollouts.seen or self.rollouts.kept[-1]["step"] != record["step"]:
            self.rollouts.add({"step": record["step"], "records": []})
        if len(of_step := self.rollouts.kept[-1]["records"]) < MAX_SAMPLES:
            of_step.append(record)

    def _add_columns(self, name: str | None, columns: dict[str, np.ndarray]) -> None:
        steps = columns.pop("step")
        if name is None:
            self.step = max(self.step, int(steps.max()))
            self.tokens += int(np.nansum(columns.get("tokens", 0)))
            self.skipped += steps[columns.pop("skipped", np.zeros_like(steps)) == 1].astype(int).tolist()
            columns.pop("spike", None)
        for metric, values in columns.items():
            if np.isfinite(values).any():
                self.curves[metric, name].add(steps, values)


def _columns(lines: bytes) -> dict[str, np.ndarray]:
    """Parses with Arrow, which is faster than `json` and uses every core."""
    table = arrow_json.read_json(pa.BufferReader(lines))
    if "step" not in table.column_names or table["step"].null_count or table["step"].type != pa.int64():
        raise ValueError("a record without a step")
    return {
        name: column.cast(pa.float64(), safe=False).to_numpy()
        for name, column in zip(table.column_names, table.columns, strict=True)
        if column.type in (pa.int64(), pa.float64(), pa.bool_())
    }


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_record = isinstance(record, dict) and isinstance(record.get("kind"), str) and type(record.get("step")) is int
    return record if is_record and 0 <= record["step"] < 2**53 else None


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) <= sys.float_info.max else np.nan
