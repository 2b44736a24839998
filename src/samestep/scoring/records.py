"""Answers and their scores as the fields of records."""

from collections.abc import Iterable, Mapping
from statistics import fmean

from samestep.scoring.function import Answer
from samestep.types import Record

_SHOWN_CHARACTERS = 2000


def known_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def answer_record(answer: Answer, notes: Mapping[str, str]) -> Record:
    """`notes` are from scorers. A long text keeps its beginning and its end."""

    def shortened(text: str | None) -> str | None:
        half = _SHOWN_CHARACTERS // 2
        return f"{text[:half]} […] {text[-half:]}" if text and len(text) > _SHOWN_CHARACTERS else text

    prompt = answer.prompt
    texts = {"prompt": prompt.text, "text": answer.text, "reference": prompt.reference}
    record: Record = {"record": prompt.origin} | {key: shortened(text) for key, text in texts.items()}
    return record | ({"notes": {name: shortened(note) for name, note in notes.items()}} if notes else {})
