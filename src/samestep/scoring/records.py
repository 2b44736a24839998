"""Answers and their scores as the fields of records."""

import json
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean

from samestep.data.examples import REASONING_KEYS
from samestep.data.prompts import Messages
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

    prompt, text = answer.prompt, "\n".join(_lines(answer.messages)) if answer.messages else answer.text
    texts = {"prompt": prompt.text, "text": text, "reference": prompt.reference}
    record: Record = {"record": prompt.origin} | {key: shortened(text) for key, text in texts.items()}
    return record | ({"notes": {name: shortened(note) for name, note in notes.items()}} if notes else {})


def _lines(messages: Messages) -> Iterator[str]:
    """A conversation with tools, for people to read."""
    for message in messages:
        yield from (f"[reasoning] {message[key]}" for key in REASONING_KEYS if message.get(key))
        if message["content"]:
            yield "[result] " * (message["role"] == "tool") + message["content"]
        for function in (call["function"] for call in message.get("tool_calls", ())):
            yield f"[call] {function['name']} {json.dumps(function['arguments'], ensure_ascii=False)}"
