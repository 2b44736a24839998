"""The dataset formats of preference pairs. Each side becomes its own example, with the prompt as context."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy as np

from samestep.data.examples import BadRecord, Chat, Pair, Text, Tokens
from samestep.data.formats import Fields, Format, alpaca_prompt, messages_if_any, token_ids
from samestep.data.messages import CHAT_COLUMNS, as_chat, as_text, from_json
from samestep.errors import brief

_SIDES = ("chosen", "rejected")


def remarks(pair: Pair) -> Iterator[str]:
    chosen, rejected = pair.chosen, pair.rejected
    if isinstance(chosen, Tokens) and isinstance(rejected, Tokens):
        same = np.array_equal(chosen.ids, rejected.ids)
    else:
        same = chosen == rejected
    if same:
        yield "chosen and rejected are the same, so neither is preferred"
    elif isinstance(chosen, Text) and not chosen.trained_from:
        yield "the pair has no prompt; if a column holds it, name that in data.columns, like {prompt: question}"
    if any(isinstance(side, Chat) and _speaks_twice(side) for side in (chosen, rejected)):
        yield "a role speaks twice in a row, as it does if the prompt holds an answer or a side repeats the prompt"


def _speaks_twice(chat: Chat) -> bool:
    turns = pairwise(chat.messages)
    return any(one["role"] == two["role"] != "tool" and "tool_calls" not in one | two for one, two in turns)


def aligned(pair: Pair, chosen: Tokens, rejected: Tokens) -> tuple[Tokens, Tokens]:
    """Make both sides' targets start at the same token, since the prompt's end may tokenize differently in each."""
    if not isinstance(pair.chosen, Text) or chosen.weights is None or rejected.weights is None:
        return chosen, rejected
    length = min(len(chosen.ids), len(rejected.ids))
    has_weight = chosen.weights[:length] + rejected.weights[:length] > 0
    first = np.append((chosen.ids[:length] != rejected.ids[:length]) | has_weight, True).argmax()
    chosen, rejected = (Tokens(side.ids, np.arange(len(side.ids)) >= first) for side in (chosen, rejected))
    return chosen, rejected


def _pair(prompt: Any, fields: Fields, names: tuple[str, str] = _SIDES) -> Pair:
    """Build a pair. `prompt` is None if both sides include it."""
    prompt, sides = messages_if_any(prompt), {name: messages_if_any(fields[name]) for name in names}
    for name, side in sides.items():
        if not isinstance(side, str | list | dict) or side in ([], {}):
            raise BadRecord(f"{name} should be text or messages, not {'null' if side is None else brief(side)}")
    if all(is_ids(side) or (isinstance(side, dict) and "input_ids" in side) for side in sides.values()):
        return Pair(*(token_side(prompt, name, side) for name, side in sides.items()))
    if isinstance(prompt, list) or not all(isinstance(side, str) for side in sides.values()):
        return _chat_pair(prompt, sides, fields)
    if fields.get("system") or fields.get("tools"):
        raise BadRecord(
            "a prompt in plain text has no place for system or tools; write it as messages, "
            "or give it the role instruction in data.columns"
        )
    if prompt is None:
        shared = commonprefix(list(sides.values())).removesuffix(" ")  # the space belongs to the next word
        return Pair(*(Text(side, len(shared)) for side in sides.values()))
    return Pair(*(Text(as_text(prompt, "prompt") + side, len(prompt)) for side in sides.values()))


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def token_side(prompt: Any, name: str, side: Any) -> Tokens:
    if prompt is not None and not is_ids(prompt):
        raise BadRecord(f"{name} is token ids, so the prompt should be too, not {brief(prompt)}")
    try:
        records = (item if isinstance(item, dict) else {"input_ids": item} for item in (prompt or [], side))
        before, answer = map(token_ids, records)
    except BadRecord as error:
        raise BadRecord(f"{name}: {error}") from None
    weights = np.ones(len(answer.ids)) if answer.weights is None else answer.weights
    return Tokens(np.append(before.ids, answer.ids), np.append(np.zeros(len(before.ids)), weights))


def _chat_pair(prompt: Any, sides: dict[str, Any], fields: Fields) -> Pair:
    chosen, rejected = (_turns(side) for side in sides.values())
    shared = next((at for at, (a, b) in enumerate(zip(chosen[:-1], rejected[:-1], strict=False)) if a != b), None)
    shared = min(len(chosen), len(rejected)) - 1 if shared is None else shared
    if not prompt or isinstance(prompt, list):
        before = _without_overlap(prompt or [], chosen[:shared])
    else:
        before = [{"role": "user", "content": as_text(prompt, "prompt")}]
        # Some datasets have the full conversation on both sides, and repeat the question in `prompt`.
        messages = as_chat(chosen[:shared], {}).messages if shared else []
        if questions := [message["content"] for message in messages if message["role"] == "user"]:
            if not any(question.strip() in prompt for question in questions):
                raise BadRecord("chosen and rejected begin with a question of their own, and prompt is another")
            before = []
    if not before and not shared:
        raise BadRecord(
            f"{' and '.join(sides)} begin with no message in common, and there is no prompt; "
            "if a column holds it, name that in data.columns, like {prompt: question}"
        )
    chats = []
    for name, turns in zip(sides, (chosen, rejected), strict=True):
        try:
            chats.append(as_chat(before + turns, fields, context=len(before) + shared))
        except BadRecord as error:
            raise BadRecord(f"{name}, with its prompt: {error}") from None
    return Pair(*chats)


def _without_overlap(prompt: list[Any], shared: list[Any]) -> list[Any]:
    """Remove the prompt's turns that both sides repeat at their start."""
    if all(turn in shared for turn in prompt):
        return []
    return next(prompt[:at] for at in range(len(prompt) + 1) if prompt[at:] == shared[: len(prompt) - at])


def _turns(side: Any) -> list[Any]:
    if isinstance(side, str):
        return [{"role": "assistant", "content": side}]
    return side if isinstance(side, list) else [side]


def _pair_after(name: str, fields: Fields, names: tuple[str, str] = _SIDES) -> Pair:
    """Build a pair whose prompt is the conversation in the column `name`."""
    prompt = from_json(fields[name], name)
    if not isinstance(prompt, list) or not prompt:
        raise BadRecord(f"{name} should be a list of messages, not {brief(prompt)}")
    if prompt == messages_if_any(fields[names[0]]):  # a copy of the chosen side, for supervised training
        return _pair(None, fields, names)
    return _pair(prompt, fields, names)


def _alpaca(fields: Fields) -> Pair:
    return _pair(alpaca_prompt(fields), fields)


def _openai(fields: Fields) -> Pair:
    request = from_json(fields["input"], "input")
    if not isinstance(request, dict) or "messages" not in request:
        raise BadRecord(f"input should be an object with messages, not {brief(request)}")
    fields = {**fields, "messages": request["messages"], "tools": request.get("tools"), "system": None}
    return _pair_after("messages", fields, ("preferred_output", "non_preferred_output"))


#: The first match wins.
FORMATS = (
    Format("preferred output", ("input", "preferred_output", "non_preferred_output"), (), _openai),
    Format("prompt and pair", ("prompt", *_SIDES), CHAT_COLUMNS, lambda fields: _pair(fields["prompt"], fields)),
    Format("messages and pair", ("messages", *_SIDES), CHAT_COLUMNS, partial(_pair_after, "messages")),
    Format("ShareGPT pair", ("conversations", *_SIDES), CHAT_COLUMNS, partial(_pair_after, "conversations")),
    Format("Alpaca pair", ("instruction", *_SIDES), ("input", "history", *CHAT_COLUMNS), _alpaca),
    Format("pair with a shared prompt", _SIDES, CHAT_COLUMNS, lambda fields: _pair(None, fields)),
)
