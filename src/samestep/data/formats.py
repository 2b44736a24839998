"""Recognising a record's shape and turning it into an example. A new shape is one entry in SHAPES."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from samestep.config.registry import REGISTERED
from samestep.data.examples import BadRecord, Example, Pair, Text, Tokens
from samestep.data.messages import CHAT_COLUMNS, as_chat, as_text, unquoted
from samestep.errors import brief

Fields = Mapping[str, Any]

_IGNORED_LABEL = -100
_ANSWER_NAMES = ("response", "answer", "output", "completion", "target")
_CONTEXT_NAMES = ("context", "input", "passage")
_PAIRS = ({"chosen", "rejected"}, {"preferred_output", "non_preferred_output"})
_MEDIA = ("audio", "image", "images")


@dataclass(frozen=True)
class Format:
    name: str
    needs: tuple[str, ...]
    may_have: tuple[str, ...]
    read: Callable[[Fields], Example | Pair]


#: The example, its shape, and the record's columns that the shape does not use.
Found = tuple[Example | Pair, Format, set[str]]


@lru_cache(1024)
def plain_name(column: object) -> str:
    """Letter case, and spaces or hyphens in place of underscores, make no other column."""
    return "_".join(str(column).replace("-", " ").lower().split())


def has_a_shape(names: Iterable[str], columns: Mapping[str, str]) -> bool:
    names = list(names)
    fields = _by_role(dict.fromkeys(names), columns)
    return bool(_registered_for(names, columns) or _fitting(fields, columns, SHAPES) or _is_pair(fields))


def to_example(record: Any, columns: Mapping[str, str], shapes: Sequence[Format] = ()) -> Found:
    """`shapes` stand in for SHAPES."""
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, dict):
        raise BadRecord(f"a record should be a JSON object, not {brief(record)}")
    if name := _registered_for(record, columns):
        return _converted(record, name, shapes or SHAPES)
    return _built_in(record, columns, shapes or SHAPES)


def registered_shapes() -> list[Any]:
    """For the key of prepared data."""
    return [identity for _, _, identity in REGISTERED["shape"].values()]


def _registered_for(names: Collection[str], columns: Mapping[str, str]) -> str | None:
    shapes = {} if columns else REGISTERED["shape"]
    return next((name for name, (needs, _, _) in shapes.items() if all(each in names for each in needs)), None)


def _converted(record: dict[str, Any], name: str, shapes: Sequence[Format]) -> Found:
    try:
        converted = dict(REGISTERED["shape"][name][1](record))
    except (KeyError, ValueError, TypeError) as error:
        raise BadRecord(f"the shape {name} cannot convert it: {type(error).__name__}: {error}") from None
    example, shape, unused = _built_in(converted, {}, shapes)
    return example, replace(shape, name=name), unused


def _built_in(record: dict[str, Any], columns: Mapping[str, str], shapes: Sequence[Format]) -> Found:
    fields = _by_role(record, columns)
    if len(set(map(plain_name, record))) < len(record):
        raise BadRecord(f"two of the columns {', '.join(map(str, record))} differ in case or spacing only")
    if media := [name for name in _MEDIA if fields.get(name) and not columns]:
        raise BadRecord(
            f"this model or objective cannot train on {media[0]}; choose one that can, "
            "or set data.columns to train on the text alone"
        )
    if not columns and shapes is SHAPES:
        _refuse_other_kinds(fields)
    if not (fitting := _fitting(fields, columns, shapes)):
        raise BadRecord(_why_no_shape(record, fields, columns, for_pairs="chosen" in shapes[-1].needs))
    # Tables of mixed records hold null in the columns of the other shapes.
    shape = next((s for s in fitting if all(fields[name] is not None for name in s.needs)), fitting[0])
    return shape.read(fields), shape, fields.keys() - {*shape.needs, *shape.may_have}


def _refuse_other_kinds(fields: Fields) -> None:
    """These have a known shape's columns, and would train on something else than they mean."""
    node = fields["prompt"] if isinstance(fields.get("prompt"), dict) else fields
    if {"parent_id", "role", "text"} <= fields.keys() or {"message_id", "role", "text"} <= node.keys():
        raise BadRecord(
            "this is part of a message tree, as OpenAssistant's data is, whose turns would become unrelated texts; "
            "write each path through the tree as a record of messages, or set data.columns to {text: text}"
        )
    answered = fields.keys() & {"completion", "messages", "conversations", "output", "response"}
    for name in ("label", "kto_tag") if answered else ():
        label = fields.get(name)
        if str(label).strip().lower() == "false" or (label in (0, "0") and "completion" in answered):
            raise BadRecord(
                f"its {name} is false, as in unpaired preference data, which needs a kto objective. This "
                "one would learn the bad answer; set data.bad_records=skip to train on the good ones alone, or "
                f"data.columns if {name} means something else"
            )


def _by_role(record: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    fields = {plain_name(name): value for name, value in record.items()}
    if not columns:
        return fields
    sources = {role: plain_name(column) for role, column in columns.items()}
    others = {name: value for name, value in fields.items() if name not in sources and name not in sources.values()}
    return others | {role: fields[column] for role, column in sources.items() if column in fields}


def _is_pair(fields: Fields) -> bool:
    return any(sides <= fields.keys() for sides in _PAIRS)


def _is_plain_text(value: Any) -> bool:
    return isinstance(value, str) and not value.startswith("[{")


def _fitting(fields: Fields, columns: Mapping[str, str], shapes: Sequence[Format]) -> list[Format]:
    fitting = [shape for shape in shapes if all(name in fields for name in shape.needs)]
    # Retrieval corpora have a column `contents` too, which holds text.
    fitting = [shape for shape in fitting if shape.name != "Gemini" or not _is_plain_text(fields["contents"])]
    return [shape for shape in fitting if not columns or columns.keys() <= {*shape.needs, *shape.may_have}]


def _why_no_shape(record: Mapping[str, Any], fields: Fields, columns: Mapping[str, str], for_pairs: bool) -> str:
    listed = ", ".join(map(str, record)) or "(none)"
    for role, column in columns.items():
        if role not in fields:
            return f"no column {column!r} for the role {role}; the columns are {listed}"
    if for_pairs:
        return (
            f"objective.kind = dpo needs preference pairs, and the columns are {listed}; name the roles in "
            "data.columns, like `columns: {prompt: question, chosen: better, rejected: worse}`"
        )
    if _is_pair(fields):
        return (
            "this is a preference pair; set objective.kind=dpo, or to train on the chosen answers alone, "
            "set data.columns, like {prompt: prompt, completion: chosen}"
        )
    texts = [name for name, value in record.items() if isinstance(value, str) and plain_name(name) != "id"]
    if not texts and len(record) == 1 and isinstance(next(iter(record.values())), list):
        return f"this is a list under the key {listed}; save records as a bare JSON array, or set data.columns"
    texts.sort(key=lambda name: plain_name(name) in _CONTEXT_NAMES)
    first, second = [*texts, "COLUMN", "COLUMN"][:2]
    second = next((name for name in texts[1:] if plain_name(name) in _ANSWER_NAMES), second)
    more = next((f"input: {name}, " for name in texts[1:] if plain_name(name) in _CONTEXT_NAMES and name != second), "")
    return (
        f"no known shape has the columns {listed}; name their roles in data.columns, like "
        f"`columns: {{instruction: {first}, {more}output: {second}}}` for a chat in the model's template, "
        f"`columns: {{prompt: {first}, completion: {second}}}` for plain text without it, "
        f"or `columns: {{text: {first}}}`"
    )


def _numbers(fields: Fields, name: str, kinds: set[type], length: int | None = None) -> np.ndarray:
    values = unquoted(fields[name], name)
    if isinstance(values, np.ndarray):  # a long tensor of a .pt file. Its extremes stand for all of it
        _numbers({name: [values.min().item(), values.max().item()]}, name, kinds)
    elif not isinstance(values, list) or not set(map(type, values)) <= kinds:
        what = "numbers" if float in kinds else "whole numbers"
        raise BadRecord(f"{name} should be a list of {what}, not {brief(values)}")
    if length is not None and len(values) != length:
        raise BadRecord(f"{name} has {len(values)} entries and input_ids has {length}")
    try:
        return np.array(values, dtype=np.float64 if float in kinds else np.int32)
    except OverflowError:
        raise BadRecord(f"{name} holds a number that is too large") from None


def token_ids(fields: Fields) -> Tokens:
    ids, weights = _numbers(fields, "input_ids", {int}), None
    if (ids < 0).any():
        raise BadRecord(f"input_ids holds {ids.min()}; token ids are not negative")
    if fields.get("weights") is not None:
        weights = _numbers(fields, "weights", {int, float}, len(ids))
        if not ((weights >= 0) & (weights <= np.finfo(np.float32).max)).all():
            raise BadRecord("weights should be finite and not negative")
    if fields.get("labels") is not None:
        labels = _numbers(fields, "labels", {int}, len(ids))
        trained = labels != _IGNORED_LABEL
        if (wrong := np.flatnonzero(trained & (labels != ids))).size:
            raise BadRecord(
                f"labels[{wrong[0]}] is {labels[wrong[0]]} and input_ids[{wrong[0]}] is {ids[wrong[0]]}; "
                "labels are unshifted, so each is its token or -100"
            )
        weights = trained * (1.0 if weights is None else weights)
    if fields.get("attention_mask") is not None:  # padding is no part of the document
        real = _numbers(fields, "attention_mask", {int, bool}, len(ids))
        if not np.isin(real, (0, 1)).all():
            raise BadRecord("attention_mask should hold 0 and 1 only")
        ids, weights = ids[real == 1], None if weights is None else weights[real == 1]
    return Tokens(ids, weights)


def alpaca_prompt(fields: Fields) -> list[dict[str, Any]]:
    """The messages before the answer."""
    request = [as_text(fields["instruction"], "instruction")]
    if fields.get("input") is not None:
        request.append(as_text(fields["input"], "input"))
    history = unquoted(fields.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(p, list) and len(p) == 2 for p in history):
        raise BadRecord(f"history should be a list of [question, answer] pairs, not {brief(history)}")
    return [
        {"role": role, "content": content}
        for exchange in (*history, ["\n\n".join(filter(None, request))])
        for role, content in zip(("user", "assistant"), exchange, strict=False)
    ]


def _alpaca(fields: Fields) -> Example:
    prompt = alpaca_prompt(fields)
    return as_chat([*prompt, {"role": "assistant", "content": as_text(fields["output"], "output")}], fields)


def messages_if_any(value: Any) -> Any:
    """A CSV cell holds messages as JSON."""
    if isinstance(value, str) and value.startswith("[{"):
        with suppress(BadRecord):
            turns = unquoted(value, "")
            if all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns):
                return turns
    return value


def _completion(fields: Fields) -> Example:
    prompt, completion = (messages_if_any(fields[name]) for name in ("prompt", "completion"))
    if isinstance(prompt, list):
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        if not isinstance(completion, list):
            raise BadRecord(f"completion should be text or messages, not {brief(completion)}")
        return as_chat(prompt + completion, fields, context=len(prompt))
    if fields.get("system") or fields.get("tools"):
        raise BadRecord("a prompt in plain text has no place for system or tools; write it as messages")
    prompt = as_text(prompt, "prompt")
    return Text(prompt + as_text(completion, "completion"), trained_from=len(prompt))


def _dolly(fields: Fields) -> Example:
    return _alpaca({**fields, "input": fields.get("context") or fields.get("input"), "output": fields["response"]})


def _gemini(fields: Fields) -> Example:
    system = fields.get("systeminstruction") or fields.get("system_instruction")
    turns = unquoted(fields["contents"], "contents")
    if isinstance(turns, list):  # a turn without a role is the user's
        turns = [{"role": "user"} | turn if isinstance(turn, dict) else turn for turn in turns]
    return as_chat(turns, {**fields, "system": system.get("parts") if isinstance(system, dict) else system})


_CHAT = CHAT_COLUMNS

#: The first that fits wins. Prepared sets often carry `text` beside the real columns, so it comes late. A new shape
#: goes last, so that no record changes its meaning.
SHAPES = (
    Format("token ids", ("input_ids",), ("labels", "weights", "attention_mask"), token_ids),
    Format("messages", ("messages",), _CHAT, lambda fields: as_chat(unquoted(fields["messages"], "messages"), fields)),
    Format(
        "ShareGPT",
        ("conversations",),
        _CHAT,
        lambda fields: as_chat(unquoted(fields["conversations"], "conversations"), fields),
    ),
    Format("Alpaca", ("instruction", "output"), ("input", "history", *_CHAT), _alpaca),
    Format("prompt and completion", ("prompt", "completion"), _CHAT, _completion),
    Format("text", ("text",), (), lambda fields: Text(as_text(fields["text"], "text"))),
    Format("Dolly", ("instruction", "response"), ("context", "input", *_CHAT), _dolly),
    Format(
        "Gemini", ("contents",), ("systeminstruction", "system_instruction", "tools", "chat_template_kwargs"), _gemini
    ),
)
