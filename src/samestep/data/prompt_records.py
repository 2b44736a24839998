"""Datasets of prompts, for an objective that trains on the model's own answers.

A prompt's tokens decide its row and whether it is held out. The record itself is stored beside them, as the document's
annotation, because scorers get all its columns and a processor needs its images.
"""

import base64
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from samestep.data.examples import BadRecord, Tokens
from samestep.data.locations import File
from samestep.data.readers.base import Reading, Record
from samestep.data.token_dataset import DatasetStats, Document, TokenDataset

_BYTES = "samestep:bytes"


def encode_prompt_record(ids: Sequence[int], record: Any) -> tuple[Tokens, bytes]:
    """The prompt's tokens, none of which is a target, and the record as JSON. Raises `BadRecord`."""
    if not len(ids):
        raise BadRecord("its prompt is empty")
    return Tokens(np.array(ids, np.int32), np.zeros(len(ids))), json.dumps(record, default=_to_json).encode()


def prompt_dataset(
    encoded: Sequence[tuple[Tokens, bytes]], origins: Any, stats: DatasetStats, reading: Reading, **extra: np.ndarray
) -> TokenDataset:
    dataset = TokenDataset.of([tokens for tokens, _ in encoded], origins, stats, **extra)
    dataset.prompts, dataset.annotations = reading, [record for _, record in encoded]
    return dataset


def record_of(document: Document) -> tuple[File, Record, Reading]:
    """The record that a prompt was made from."""
    dataset = document.dataset
    assert dataset.prompts is not None
    number = int(dataset.records_at(document.start))
    file, line = dataset.origins[number].tolist()
    value = json.loads(dataset.annotations[number], object_hook=_from_json)
    return dataset.files[file], Record(line, value), dataset.prompts


def prompt_to_json(document: Any) -> dict[str, Any]:
    """All that a checkpoint needs to have of a prompt, since a stream cannot go back to it."""
    dataset, number = document.dataset, int(document.dataset.records_at(document.start))
    record = dataset.annotations[number].decode()
    return {"source": document.source, "origin": dataset.origins[number].tolist(), "record": record}


def prompt_from_json(stored: dict[str, Any], sources: Sequence[TokenDataset]) -> Document:
    """A row for `record_of`. Its one token is a placeholder."""
    source = sources[stored["source"]]
    assert source.prompts is not None
    encoded = Tokens(np.zeros(1, np.int32)), stored["record"].encode()
    dataset = prompt_dataset([encoded], stored["origin"], DatasetStats(), source.prompts)
    dataset.files = source.files
    return Document(0, 1, dataset, stored["source"])


def _to_json(value: Any) -> Any:
    """A table's dates and decimals become text."""
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def _from_json(value: dict[str, Any]) -> Any:
    return base64.b64decode(value[_BYTES]) if value.keys() == {_BYTES} else value
