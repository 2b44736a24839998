"""Files, tokenised once into memory-mapped arrays.

tokens    int32    every record's tokens, end to end
weights   float32  of predicting each token; absent while every weight is 1
lengths   int64    per record
lines     int64    per record: where it stands in its file
facts.json
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samestep.console import is_live, terminal
from samestep.data.cache import cached, content_hash, mapped
from samestep.data.encoder import Encoder, Rendered
from samestep.data.examples import BadRecord, Tokens
from samestep.data.files import bad_input, read_records
from samestep.data.shapes import to_example
from samestep.errors import InputError

_CHUNK_SIZE = 1 << 21  # characters or tokens given to the tokenizer at a time


@dataclass(frozen=True)
class File:
    path: Path
    columns: Mapping[str, str]


class Corpus:
    def __init__(self, files: Sequence[File], encoder: Encoder) -> None:
        self.paths = [file.path for file in files]
        contents = [[content_hash(f.path), f.path.suffix.lower(), dict(f.columns)] for f in files]
        folder = cached("tokens", [contents, encoder.fingerprint], lambda to: _Writer(to).write(files, encoder))
        self.tokens = mapped(folder / "tokens", np.int32)
        self.weights = mapped(folder / "weights", np.float32) if (folder / "weights").exists() else None
        self.lengths = mapped(folder / "lengths", np.int64)
        self._lines = mapped(folder / "lines", np.int64)
        facts = json.loads((folder / "facts.json").read_text())
        #: Of the tokens and weights themselves: moving or re-saving a file leaves it as it is.
        self.fingerprint: str = facts["fingerprint"]
        self.shapes: dict[str, int] = facts["shapes"]
        self.unused_columns: list[str] = facts["unused_columns"]
        self._records_per_file: list[int] = facts["records_per_file"]
        self._largest_id, self._largest_id_record = facts["largest_id"]

    def weights_of(self, start: int, length: int) -> np.ndarray:
        """The weights of a stretch that stands alone: nothing predicts its first token."""
        weights = np.ones(length, np.float32) if self.weights is None else self.weights[start : start + length].copy()
        weights[:1] = 0
        return weights

    def bad_record(self, record: int, cause: str) -> InputError:
        file = int(np.searchsorted(np.cumsum(self._records_per_file), record, side="right"))
        return bad_input(self.paths[file], int(self._lines[record]), cause)

    def check_vocabulary(self, size: int, advice: str) -> None:
        if self._largest_id >= size:
            cause = f"token id {self._largest_id} is outside the model's vocabulary of {size}{advice}"
            raise self.bad_record(self._largest_id_record, cause)


class _Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._hashes = {name: hashlib.sha256() for name in ("tokens", "weights", "lengths", "lines")}
        self._shapes: Counter[str] = Counter()
        self._unused: set[str] = set()
        self._records_per_file: list[int] = []
        self._records = self._tokens = 0
        self._largest_id = (-1, 0)
        self._weighted = False

    def write(self, files: Sequence[File], encoder: Encoder) -> None:
        for name in ("tokens", "lengths", "lines"):
            (self._folder / name).touch()
        with ExitStack() as stack:
            status = stack.enter_context(terminal.status("Preparing the data")) if is_live() else None
            for lines, items in self._chunks(files, encoder):
                self._add(lines, encoder.encode(items))
                if status:
                    status.update(f"Preparing the data: {self._records:,} records, {self._tokens:,} tokens")
        content = b"".join(self._hashes[name].digest() for name in ("tokens", "weights", "lengths"))
        facts: dict[str, Any] = {
            "fingerprint": hashlib.sha256(content).hexdigest(),
            "shapes": self._shapes,
            "unused_columns": sorted(self._unused),
            "records_per_file": self._records_per_file,
            "largest_id": self._largest_id,
        }
        (self._folder / "facts.json").write_text(json.dumps(facts))

    def _chunks(self, files: Sequence[File], encoder: Encoder) -> Iterator[tuple[list[int], list[Rendered | Tokens]]]:
        lines: list[int] = []
        items: list[Rendered | Tokens] = []
        size = 0
        for file in files:
            self._records_per_file.append(0)
            for line, record in read_records(file.path):
                try:
                    example, shape, unused = to_example(record, file.columns)
                    item = encoder.render(example)
                except BadRecord as error:
                    raise bad_input(file.path, line, error) from None
                self._shapes[shape.name] += 1
                self._unused |= unused
                self._records_per_file[-1] += 1
                lines.append(line)
                items.append(item)
                size += 1 + len(item.ids if isinstance(item, Tokens) else item.text)
                if size >= _CHUNK_SIZE:
                    yield lines, items
                    lines, items, size = [], [], 0
        if items:
            yield lines, items

    def _add(self, lines: list[int], examples: list[Tokens]) -> None:
        tokens = np.concatenate([example.ids for example in examples])
        lengths = np.array([len(example.ids) for example in examples])
        if not self._weighted and any(example.weights is not None for example in examples):
            self._weighted = True
            for start in range(0, self._tokens, _CHUNK_SIZE):
                self._append("weights", np.ones(min(_CHUNK_SIZE, self._tokens - start)), np.float32)
        if self._weighted:
            weights = [np.ones(len(e.ids)) if e.weights is None else e.weights for e in examples]
            self._append("weights", np.concatenate(weights), np.float32)
        self._append("tokens", tokens, np.int32)
        self._append("lengths", lengths, np.int64)
        self._append("lines", np.array(lines), np.int64)
        if tokens.size and tokens.max() > self._largest_id[0]:
            record = np.searchsorted(np.cumsum(lengths), tokens.argmax(), side="right")
            self._largest_id = (int(tokens.max()), self._records + int(record))
        self._records += len(examples)
        self._tokens += len(tokens)

    def _append(self, name: str, values: np.ndarray, dtype: type) -> None:
        content = values.astype(dtype).tobytes()
        self._hashes[name].update(content)
        with (self._folder / name).open("ab") as stream:
            stream.write(content)
