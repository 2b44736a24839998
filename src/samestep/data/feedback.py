"""The dataset formats of unpaired feedback: single answers, each labeled as desirable or undesirable."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from samestep.data import pairs
from samestep.data.examples import Annotated, BadRecord, Example, Tokens
from samestep.data.formats import Fields, Format, alpaca_prompt, column_key, prompt_and_completion, token_ids
from samestep.data.messages import CHAT_COLUMNS, as_chat, as_text, from_json
from samestep.errors import brief

# The words for a desirable answer, each with its opposite.
_OPPOSITES = {
    "true": "false", "t": "f", "yes": "no", "y": "n", "good": "bad", "desirable": "undesirable",
    "positive": "negative", "chosen": "rejected", "up": "down", "thumbs_up": "thumbs_down", "like": "dislike",
}  # fmt: skip
_LABELS = dict.fromkeys(_OPPOSITES, True) | dict.fromkeys(_OPPOSITES.values(), False)
_ADVICE = (
    "this objective needs answers with a label that is true or false, or preference pairs, and the columns are {}; "
    "name the roles in data.columns, like `columns: {prompt: question, completion: answer, label: is_good}`"
)


def is_desirable(label: Any) -> bool:
    """A CSV file holds numbers and booleans as text."""
    try:
        meaning = {1: True, 0: False, -1: False}.get(float(label))  # type: ignore[call-overload]
    except (TypeError, ValueError, OverflowError):
        meaning = _LABELS.get(column_key(label)) if isinstance(label, str) else None
    if meaning is None:
        raise BadRecord(
            f"its label is {'null' if label is None else brief(label)}, and should be true or false; "
            "1 and 0 or -1, yes and no, and good and bad work too"
        )
    return meaning


def _token_ids(fields: Fields) -> Example:
    tokens = token_ids(fields)
    return Tokens(tokens.ids, np.ones(len(tokens.ids)) if tokens.weights is None else tokens.weights)


def _completion(fields: Fields) -> Example:
    if pairs.is_ids(fields["completion"]) and fields["completion"]:
        return pairs.token_side(fields["prompt"], "completion", fields["completion"])
    return prompt_and_completion(fields)


def _last_turn(turns: Any, fields: Fields) -> Example:
    """The label judges the last answer, so earlier ones are only context."""
    chat = as_chat(turns, fields, context=len(turns) - 1 if isinstance(turns, list) else 0)
    if chat.messages[-1]["role"] != "assistant":
        raise BadRecord("the conversation should end with the assistant's answer, which its label judges")
    return chat


def _conversation(column: str, fields: Fields) -> Example:
    return _last_turn(from_json(fields[column], column), fields)


def _alpaca(fields: Fields) -> Example:
    answer = {"role": "assistant", "content": as_text(fields["output"], "output")}
    return _last_turn([*alpaca_prompt(fields), answer], fields)


def _labeled(read: Callable[[Fields], Any], column: str, fields: Fields) -> Annotated:
    return Annotated(read(fields), {"label": is_desirable(fields[column])})


_ANSWERS = (
    Format("token ids", ("input_ids",), ("labels", "weights", "attention_mask"), _token_ids),
    Format("prompt and completion", ("prompt", "completion"), CHAT_COLUMNS, _completion),
    Format("messages", ("messages",), CHAT_COLUMNS, partial(_conversation, "messages")),
    Format("ShareGPT", ("conversations",), CHAT_COLUMNS, partial(_conversation, "conversations")),
    Format("Alpaca", ("instruction", "output"), ("input", "history", *CHAT_COLUMNS), _alpaca),
)
#: The first match wins. A preference pair becomes a desirable answer and an undesirable one.
FORMATS = (
    *(
        Format(f"labeled {f.name}", (*f.required, column), f.optional, partial(_labeled, f.read, column), _ADVICE)
        for f in _ANSWERS
        for column in ("label", "kto_tag")
    ),
    *pairs.FORMATS,
)
