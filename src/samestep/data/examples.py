"""Examples: the content of a record, independent of its dataset format."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

#: The keys under which a message may store its reasoning.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class BadRecord(Exception):
    """A record cannot be used. The message gives the cause, and the caller adds the file and line."""


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    weights: np.ndarray | None = None  # each token's loss weight; None if all are 1
    token_types: np.ndarray | None = None  # for a classifier, which of a document's texts each token is from


@dataclass(frozen=True)
class Text:
    text: str
    trained_from: int | None = None  # the index of the first character after the prompt
    second: str | None = None  # a classifier's second text, such as a hypothesis after its premise


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]  # in the form that is passed to the chat template
    weights: list[float]  # one loss weight per message; 0 for context
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    #: By message index, the (text, weight) of each content part. Only for messages whose parts have weights.
    parts: dict[int, list[tuple[str, float]]] = field(default_factory=dict)
    remarks: set[str] = field(default_factory=set)  # warnings about unused keys


Example = Tokens | Text | Chat


@dataclass(frozen=True)
class Pair:
    chosen: Example
    rejected: Example


@dataclass(frozen=True)
class Annotated:
    """An example or a pair with values that reach the objective, such as a label. See `Document.annotation`."""

    example: Example | Pair
    values: dict[str, Any]  # JSON values
