"""What a record means, whatever shape it came in."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

#: Where a message may have its reasoning.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class BadRecord(Exception):
    """The cause alone. Whoever reads the file adds its name and the line."""


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    weights: np.ndarray | None = None  # of predicting each token; None: all weigh 1


@dataclass(frozen=True)
class Text:
    text: str
    trained_from: int | None = None  # the character at which a prompt ends


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]  # as the template gets them
    weights: list[float]  # one per message; 0 for context
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    #: By message, the parts of its content with their weights, if they have any.
    parts: dict[int, list[tuple[str, float]]] = field(default_factory=dict)
    remarks: set[str] = field(default_factory=set)  # on what was not used


Example = Tokens | Text | Chat


@dataclass(frozen=True)
class Pair:
    chosen: Example
    rejected: Example
