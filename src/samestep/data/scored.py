"""The dataset formats and the tokens of documents that a model scores as a whole.

A text gets the tokens that transformers' `pipeline` would give it, and a chat those of `apply_chat_template`, so that
an export needs no special treatment. No token has a loss weight. The weights' array holds each token's type plus 1,
where a tokenizer gives its second text another type.
"""

import ast
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from samestep.data import formats, pairs
from samestep.data.encoder import Encoder, refuse_surrogates
from samestep.data.examples import Annotated, BadRecord, Chat, Example, Text, Tokens
from samestep.data.formats import Fields, Format
from samestep.data.labels import as_number
from samestep.data.messages import as_text, from_json
from samestep.data.token_dataset import Document
from samestep.errors import brief

_ADVICE = (
    "this objective needs a text or messages with a label, and the columns are {}; "
    "name the roles in data.columns, like `columns: {text: sentence, label: category}`"
)
_JOINED = "the tokenizer puts nothing between text and text_pair; begin text_pair with a separator, such as a newline"


class ScoredEncoder(Encoder):
    def __init__(self, tokenizer: Any | None, missing: str, cut_at: int | None) -> None:
        """`cut_at` is the length to which a longer document will be cut."""
        super().__init__(tokenizer, missing)
        self._cut_at = cut_at

    @cached_property
    def fingerprint(self) -> str:
        inputs = getattr(self.tokenizer, "model_input_names", None), getattr(self.tokenizer, "truncation_side", None)
        return f"scored {self._cut_at} {inputs} {super().fingerprint}"

    @cached_property
    def _separates_pairs(self) -> bool:
        tokenizer: Any = self.tokenizer
        return tokenizer.num_special_tokens_to_add(pair=True) > tokenizer.num_special_tokens_to_add()

    def render(self, example: Example, train_on: str, remarks: Counter[str]) -> Tokens:
        if isinstance(example, Tokens):
            return _with_types(example.ids, example.token_types)
        if self.tokenizer is None:
            raise BadRecord(f"text needs a tokenizer; {self._missing}")
        texts = (self.template.text(example), None) if isinstance(example, Chat) else (example.text, example.second)
        refuse_surrogates("".join(filter(None, texts)))
        if texts[1] is not None and not self._separates_pairs:
            remarks.update([_JOINED])
        tokenize = partial(self.tokenizer, *texts, add_special_tokens=not isinstance(example, Chat), verbose=False)
        encoded = tokenize()
        ids, types = encoded["input_ids"], encoded.get("token_type_ids")
        if self._cut_at and len(ids) > self._cut_at:
            # The tokenizer keeps its special tokens, and shortens the longer of two texts. What follows its result
            # here only keeps the record's length, so that it is counted when the rows cut it.
            cut = tokenize(truncation=True, max_length=self._cut_at)
            ids[: self._cut_at] = cut["input_ids"]
            if types:
                types[: self._cut_at] = cut["token_type_ids"]
        return _with_types(np.array(ids, np.int32), types)


def _with_types(ids: np.ndarray, types: Any) -> Tokens:
    return Tokens(ids, np.add(types, 1) if types is not None and np.any(types) else None)


def token_types(document: Document) -> np.ndarray | None:
    weights = document.dataset.weights
    return None if weights is None else weights[document.start : document.start + document.length].astype(np.int64) - 1


def _label(value: Any) -> Any:
    """A name, a number, a boolean, or a list of them. A CSV cell may hold a list as JSON or as Python writes it."""
    if isinstance(value, str) and value.strip().startswith("[") and value.strip().endswith("]"):
        for parse in (partial(from_json, name="label"), ast.literal_eval):
            with suppress(BadRecord, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value.strip())
                break
    items = [item.strip() if isinstance(item, str) else item for item in (value if type(value) is list else [value])]
    for item in items:
        if item is None or item == "" or (isinstance(item, float) and not math.isfinite(item)):
            raise BadRecord(f"its label is {'missing' if item in (None, '') else item}")
        if not isinstance(item, str | int | float):
            raise BadRecord(f"a label should be a name, a number or a list of them, not {brief(value)}")
    return items if type(value) is list else items[0]


def _text(fields: Fields) -> Example:
    second = fields.get("text_pair")
    return Text(as_text(fields["text"], "text"), second=None if second is None else as_text(second, "text_pair"))


def _token_ids(fields: Fields) -> Example:
    """The token types take the place of the weights, so that the attention mask removes their padding too."""
    inputs = {name: fields.get(name) for name in ("input_ids", "attention_mask")}
    tokens = formats.token_ids(inputs | {"weights": fields.get("token_type_ids")})
    return Tokens(tokens.ids, token_types=tokens.weights)


def _with_label(read: Callable[[Fields], Any], column: str, fields: Fields) -> Annotated:
    return Annotated(read(fields), {"label": _label(fields[column])})


def _with_margin(read: Callable[[Fields], Any], fields: Fields) -> Annotated:
    if (given := fields.get("margin")) in (None, ""):
        return Annotated(read(fields), {})
    if (margin := as_number(given)) is None:
        raise BadRecord(f"margin should be a number, not {brief(given)}")
    return Annotated(read(fields), {"margin": margin})


_UNLABELED = (
    Format("token ids", ("input_ids",), ("attention_mask", "token_type_ids"), _token_ids, _ADVICE),
    *(entry for entry in formats.FORMATS if entry.name in ("messages", "ShareGPT")),
    Format("text", ("text",), ("text_pair",), _text),
    *(entry for entry in formats.FORMATS if entry.name in ("Alpaca", "prompt and completion")),
)
#: The first match wins.
FORMATS = tuple(
    replace(entry, required=(*entry.required, column), read=partial(_with_label, entry.read, column))
    for column in ("label", "labels")
    for entry in _UNLABELED
)
PAIR_FORMATS = tuple(
    replace(entry, optional=(*entry.optional, "margin"), read=partial(_with_margin, entry.read))
    for entry in pairs.FORMATS
)
