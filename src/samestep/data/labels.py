"""A classifier's labels: which there are, in which order, and the tensors that stand for them."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from samestep.data.examples import BadRecord
from samestep.data.formats import column_key
from samestep.data.locations import File
from samestep.errors import brief, some

# The problem types, by transformers' names.
SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"

_INTEGER = re.compile(r"[+-]?\d{1,18}", re.ASCII)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def as_number(value: Any) -> float | None:
    """A CSV file holds its numbers as text. None if `value` is no finite number."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number or isinstance(value, str)) or not _NUMBER.fullmatch(str(value).strip()):
        return None
    return number if math.isfinite(number := float(str(value))) else None


@dataclass(frozen=True)
class LabelColumn:
    """How one dataset writes its labels."""

    class_names: tuple[str, ...] = ()  # those of a `ClassLabel` column, whose values are their indices
    flags: int = 0  # if every label is a list with a 0 or a 1 for each class, the number of classes

    @classmethod
    def of(cls, values: Iterable[Any], class_names: tuple[str, ...]) -> "LabelColumn":
        lengths = {len(value) if type(value) is list and _are_flags(value) else 0 for value in values}
        return cls(class_names, lengths.pop() if len(lengths) == 1 else 0)

    def names(self, value: Any) -> list[str]:
        """The names of the classes that a record's label stands for."""
        items = value if type(value) is list else [value]
        items = [index for index, flag in enumerate(items) if flag] if self.flags else items
        return [self.class_names[item] if _is_index(item, self.class_names) else _name(item) for item in items]


@dataclass(frozen=True)
class Labels:
    problem_type: str
    names: tuple[str, ...]  # of the model's outputs
    unseen: tuple[str, ...] = ()  # the labels that only held-out sets have
    is_ordered: bool = True  # False if the names were only sorted, so that their positions mean nothing

    @property
    def has_positions(self) -> bool:
        """Whether a whole number stands for the class at that position. It does not if numbers are classes' names."""
        return self.is_ordered and self.problem_type != REGRESSION and not any(map(is_whole_number, self.names))

    def unknown(self, value: Any, column: LabelColumn) -> list[str]:
        """The classes of a record's label that the model has no output for. Raises `BadRecord`."""
        if self.problem_type == REGRESSION:
            self._numbers(value)
            return []
        names = column.names(value)
        if self.problem_type == SINGLE_LABEL and len(names) != 1:
            raise BadRecord(f"its label is {brief(value)}, and in {SINGLE_LABEL} a record has exactly one")
        return [name for name in names if self._index(name, missing=-1) < 0]

    def tensor(self, labels: Sequence[tuple[Any, LabelColumn]]) -> Tensor:
        """The labels of a micro-batch's documents, in a form that depends on the problem type.

        One label:       int64 (documents,), each an output's index. Those of `unseen` labels are negative.
        Several labels:  bool (documents, outputs), with further columns for `unseen` labels.
        Regression:      fp32 (documents, outputs).
        """
        if self.problem_type == REGRESSION:
            numbers = [self._numbers(value) for value, _ in labels]
            return torch.tensor(numbers, dtype=torch.float32).view(-1, len(self.names))
        indices = [[self._index(name) for name in column.names(value)] for value, column in labels]
        if self.problem_type == SINGLE_LABEL:
            return torch.tensor([index for (index,) in indices], dtype=torch.long)
        flags = torch.zeros(len(labels), len(self.names) + len(self.unseen), dtype=torch.bool)
        for row, columns in zip(flags, indices, strict=True):
            row[columns] = True
        return flags

    def _index(self, name: str, missing: int | None = None) -> int:
        key = name if name in self._indices else _without_zero_decimals(name)
        return self._indices[key] if missing is None else self._indices.get(key, missing)

    @cached_property
    def _indices(self) -> dict[str, int]:
        by_name = {name: index for index, name in enumerate(self.names)}
        numbered = {str(index): index for index in by_name.values()} if self.has_positions else {}
        numbered |= {_without_zero_decimals(name): index for name, index in by_name.items()}
        return numbered | by_name | {name: index - len(self.unseen) for index, name in enumerate(self.unseen)}

    def _numbers(self, value: Any) -> list[float]:
        items = value if type(value) is list else [value]
        numbers = [float(item) if isinstance(item, bool) else as_number(item) for item in items]
        if None in numbers or len(numbers) != len(self.names):
            expected = "a number" if len(self.names) == 1 else f"a list of {len(self.names)} numbers"
            raise BadRecord(f"its label is {brief(value)}, and this regression needs {expected}")
        return [number or 0.0 for number in numbers]


def infer_problem_type(values: Sequence[Any]) -> tuple[str, str]:
    """The problem type that the training labels suggest, and the reason."""
    has_lists = any(type(value) is list for value in values)
    items = [item for value in values for item in (value if type(value) is list else [value])]
    numbers = [item for item in items if as_number(item) is not None]
    # A stray "n/a" among decimal numbers should be refused, and not turn each of them into a class.
    has_decimals = 2 * len(numbers) > len(items) and not all(_INTEGER.fullmatch(str(item)) for item in numbers)
    if has_decimals and not (has_lists and _are_flags(items)):
        return REGRESSION, "the labels are decimal numbers"
    if has_lists:
        return MULTI_LABEL, "the labels are lists"
    return SINGLE_LABEL, "the labels are whole numbers" if numbers == items else "the labels are names"


def names_in(labels: Sequence[tuple[Any, LabelColumn]], problem_type: str) -> tuple[str, ...]:
    """The outputs that these training labels need, in an order that does not depend on that of the records."""
    if problem_type == REGRESSION:
        width = max(len(value) if type(value) is list else 1 for value, _ in labels)
        return ("score",) if width <= 1 else tuple(map(str, range(width)))
    columns = dict.fromkeys(column for _, column in labels)
    declared = dict.fromkeys(name for column in columns for name in column.class_names or map(str, range(column.flags)))
    found = {name for value, column in labels if not column.class_names for name in column.names(value)}
    return *declared, *sorted(found - declared.keys(), key=_numbers_first)


def likely_mistakes(values: Sequence[Any], labels: Labels, is_inferred: bool) -> Iterator[str]:
    """Warnings about the training labels `values`. `is_inferred` says that they chose the problem type."""
    names = labels.names
    if labels.problem_type == REGRESSION:
        if is_inferred and {*map(as_number, values)} == {0, 1}:
            yield f"0.0 and 1.0 are taken as amounts. For two classes, set objective.problem_type={SINGLE_LABEL}"
        return
    joined = [value for value in values if isinstance(value, str) and re.search("[,;|]", value)]
    if joined and labels.problem_type == MULTI_LABEL:
        example = json.dumps([part.strip() for part in re.split("[,;|]", joined[0])], ensure_ascii=False)
        yield f"{brief(joined[0])} is one class. For several, write a list, like {example}"
    spellings = Counter(name.casefold() for name in names)
    if alike := sorted((name for name in names if spellings[name.casefold()] > 1), key=str.casefold):
        yield f"{some(alike, 8)} differ only in case, and each is a class of its own"
    negative = [number for number in map(as_number, names) if number is not None and number < 0]
    if negative == [-1]:
        yield "-1 is a class of its own. If it marks records without a label, remove those"


def is_whole_number(name: str) -> bool:
    return bool(_INTEGER.fullmatch(_without_zero_decimals(name)))


def class_names_in(file: File, column: str | None) -> tuple[str, ...]:
    """The names of a `ClassLabel` column, which the `datasets` package writes into a table's schema."""
    if file.kind not in (".parquet", ".arrow", ".feather"):
        return ()
    import pyarrow.ipc
    import pyarrow.parquet

    with file.open() as stream:
        is_indexed = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if file.kind == ".parquet":
            schema = pyarrow.parquet.read_schema(stream)
        else:
            schema = (pyarrow.ipc.open_file if is_indexed else pyarrow.ipc.open_stream)(stream).schema
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    features = {column_key(name): feature for name, feature in features.items()}
    feature = features.get(column_key(column or "label")) or features.get("labels") or {}
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # a list of them
    return tuple(feature["names"]) if feature.get("_type") == "ClassLabel" else ()


def _are_flags(items: list[Any]) -> bool:
    return len(items) > 1 and all(item in (0, 1) for item in items)


def _is_index(item: Any, names: Sequence[str]) -> bool:
    return type(item) is int and 0 <= item < len(names)


def _name(item: Any) -> str:
    if isinstance(item, bool):
        return str(item).lower()
    return str(int(item)) if isinstance(item, float) and item.is_integer() else str(item)


def _without_zero_decimals(name: str) -> str:
    """pandas writes 1 as 1.0 in a column that has ever had a gap."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def _numbers_first(name: str) -> tuple[float, str]:
    number = as_number(name)
    return math.inf if number is None else number, name
