"""Detecting a record's dataset format, and converting it to an example. A new format is one entry in FORMATS."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from samestep.config.registry import REGISTERED
from samestep.data.examples import Annotated, BadRecord, Example, Pair, Text, Tokens
from samestep.data.messages import CHAT_COLUMNS, as_chat, as_text, from_json
from samestep.errors import brief

Fields = Mapping[str, Any]

_IGNORED_LABEL = -100
_ANSWER_NAMES = ("response", "answer", "output", "completion", "target")
_GEMINI_SYSTEM = ("systeminstruction", "system_instruction")
_CONTEXT_NAMES = ("context", "input", "passage")
_PAIR_COLUMNS = ({"chosen", "rejected"}, {"preferred_output", "non_preferred_output"})
#: The objective to suggest for data that the chosen objective cannot train on.
OBJECTIVE_FOR = {"preference pairs": "dpo", "unpaired feedback": "kto", "audio alone": "bestrq"}
_MEDIA_COLUMNS = ("audio", "image", "images")


@dataclass(frozen=True)
class Format:
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[Fields], Example | Pair | Annotated]
    #: On the first of a list of formats, the message for a record that has none of them. `{}` stands for its columns.
    advice: str = ""

    @cached_property
    def columns(self) -> set[str]:
        return {*self.required, *self.optional}


#: What the format's `read` returns, the format, and the record's columns that it does not use.
ParsedRecord = tuple[Any, Format, set[str]]


@lru_cache(1024)
def column_key(column: object) -> str:
    """Normalize a column name: lower case, with underscores for spaces and hyphens."""
    return "_".join(str(column).replace("-", " ").lower().split())


def has_known_format(names: Iterable[str], columns: Mapping[str, str]) -> bool:
    names = list(names)
    fields = _by_role(dict.fromkeys(names), columns)
    return bool(
        _registered_for(names, columns)
        or _matching_formats(fields, columns, FORMATS)
        or _is_pair(fields)
        or {"text", "label"} <= fields.keys()
    )


def to_example(record: Any, columns: Mapping[str, str], formats: Sequence[Format] = ()) -> ParsedRecord:
    """Convert a record. `columns` maps roles to column names, and `formats` replaces the default FORMATS."""
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, dict):
        raise BadRecord(f"a record should be a JSON object, not {brief(record)}")
    if name := _registered_for(record, columns):
        return _read_registered(record, name, formats or FORMATS)
    return _read_built_in(record, columns, formats or FORMATS)


def registered_formats() -> list[Any]:
    """The identities of the registered formats, which are part of the cache key."""
    return [identity for _, _, identity in REGISTERED["shape"].values()]


def _registered_for(names: Collection[str], columns: Mapping[str, str]) -> str | None:
    formats = {} if columns else REGISTERED["shape"]
    return next((name for name, (required, _, _) in formats.items() if {*required} <= {*names}), None)


def _read_registered(record: dict[str, Any], name: str, formats: Sequence[Format]) -> ParsedRecord:
    try:
        converted = dict(REGISTERED["shape"][name][1](record))
    except (KeyError, ValueError, TypeError) as error:
        raise BadRecord(f"the format {name} cannot convert it: {type(error).__name__}: {error}") from None
    example, record_format, unused = _read_built_in(converted, {}, formats)
    return example, replace(record_format, name=name), unused


def _read_built_in(record: dict[str, Any], columns: Mapping[str, str], formats: Sequence[Format]) -> ParsedRecord:
    fields = _by_role(record, columns)
    if len(set(map(column_key, record))) < len(record):
        raise BadRecord(f"two of the columns {', '.join(map(str, record))} differ in case or spacing only")
    if media := [name for name in _MEDIA_COLUMNS if fields.get(name) and not columns]:
        raise BadRecord(
            f"this model or objective cannot train on {media[0]}; choose one that can, "
            "or set data.columns to train on the text alone"
        )
    if not columns and formats is FORMATS:
        _refuse_lookalikes(fields)
    if not (matching := _matching_formats(fields, columns, formats)):
        raise BadRecord(_why_no_format(record, fields, columns, formats))
    # A table that mixes formats has nulls in the other formats' columns.
    record_format = next((s for s in matching if all(fields[name] is not None for name in s.required)), matching[0])
    return record_format.read(fields), record_format, fields.keys() - record_format.columns


def _refuse_lookalikes(fields: Fields) -> None:
    """Refuse records that have a known format's columns, but would train the wrong thing in that format."""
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
                f"its {name} is false, as in unpaired preference data, and this objective would learn the bad "
                f"answer; set objective.kind={OBJECTIVE_FOR['unpaired feedback']}, or data.bad_records=skip to train "
                f"on the good answers alone, or data.columns if {name} means something else"
            )


def _by_role(record: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    fields = {column_key(name): value for name, value in record.items()}
    if not columns:
        return fields
    sources = {role: column_key(column) for role, column in columns.items()}
    others = {name: value for name, value in fields.items() if name not in sources and name not in sources.values()}
    return others | {role: fields[column] for role, column in sources.items() if column in fields}


def _is_pair(fields: Fields) -> bool:
    return any(sides <= fields.keys() for sides in _PAIR_COLUMNS)


def _is_plain_text(value: Any) -> bool:
    return isinstance(value, str) and not value.startswith("[{")


def _matching_formats(fields: Fields, columns: Mapping[str, str], formats: Sequence[Format]) -> list[Format]:
    def matches(candidate: Format) -> bool:
        has_columns = {*candidate.required} <= fields.keys() and columns.keys() <= candidate.columns
        # Retrieval corpora have a column `contents` too, which holds text.
        return has_columns and not (candidate.name == "Gemini" and _is_plain_text(fields["contents"]))

    return list(filter(matches, formats))


def _why_no_format(
    record: Mapping[str, Any], fields: Fields, columns: Mapping[str, str], formats: Sequence[Format]
) -> str:
    listed = ", ".join(map(str, record)) or "(none)"
    for role, column in columns.items():
        if role not in fields:
            return f"no column {column!r} for the role {role}; the columns are {listed}"
    if formats[0].advice:
        return formats[0].advice.replace("{}", listed)
    if "chosen" in formats[-1].required:
        return (
            f"this objective needs preference pairs, and the columns are {listed}; name the roles in "
            "data.columns, like `columns: {prompt: question, chosen: better, rejected: worse}`"
        )
    if _is_pair(fields):
        return (
            f"this is a preference pair; set objective.kind={OBJECTIVE_FOR['preference pairs']}, or to train on the "
            "chosen answers alone, set data.columns, like {prompt: prompt, completion: chosen}"
        )
    texts = [name for name, value in record.items() if isinstance(value, str) and column_key(name) != "id"]
    if not texts and len(record) == 1 and isinstance(next(iter(record.values())), list):
        return f"this is a list under the key {listed}; save records as a bare JSON array, or set data.columns"
    texts.sort(key=lambda name: column_key(name) in _CONTEXT_NAMES)
    first, second = [*texts, "COLUMN", "COLUMN"][:2]
    second = next((name for name in texts[1:] if column_key(name) in _ANSWER_NAMES), second)
    more = next((f"input: {name}, " for name in texts[1:] if column_key(name) in _CONTEXT_NAMES and name != second), "")
    return (
        f"no known format has the columns {listed}; name their roles in data.columns, like "
        f"`columns: {{instruction: {first}, {more}output: {second}}}` for a chat in the model's template, "
        f"`columns: {{prompt: {first}, completion: {second}}}` for plain text without it, "
        f"or `columns: {{text: {first}}}`"
    )


def _number_array(fields: Fields, name: str, kinds: set[type], length: int | None = None) -> np.ndarray:
    values = from_json(fields[name], name)
    if isinstance(values, np.ndarray):  # a long tensor from a .pt file; checking its extremes is enough
        _number_array({name: [values.min().item(), values.max().item()]}, name, kinds)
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
    ids, weights = _number_array(fields, "input_ids", {int}), None
    if (ids < 0).any():
        raise BadRecord(f"input_ids holds {ids.min()}; token ids are not negative")
    if fields.get("weights") is not None:
        weights = _number_array(fields, "weights", {int, float}, len(ids))
        if not ((weights >= 0) & (weights <= np.finfo(np.float32).max)).all():
            raise BadRecord("weights should be finite and not negative")
    if fields.get("labels") is not None:
        labels = _number_array(fields, "labels", {int}, len(ids))
        trained = labels != _IGNORED_LABEL
        if (wrong := np.flatnonzero(trained & (labels != ids))).size:
            raise BadRecord(
                f"labels[{wrong[0]}] is {labels[wrong[0]]} and input_ids[{wrong[0]}] is {ids[wrong[0]]}; "
                "labels are unshifted, so each is its token or -100"
            )
        weights = trained * (1.0 if weights is None else weights)
    if fields.get("attention_mask") is not None:  # remove the padding
        mask = _number_array(fields, "attention_mask", {int, bool}, len(ids))
        if not np.isin(mask, (0, 1)).all():
            raise BadRecord("attention_mask should hold 0 and 1 only")
        ids, weights = ids[mask == 1], None if weights is None else weights[mask == 1]
    return Tokens(ids, weights)


def alpaca_prompt(fields: Fields) -> list[dict[str, Any]]:
    """The messages before the answer."""
    request = [as_text(fields["instruction"], "instruction")]
    if fields.get("input") is not None:
        request.append(as_text(fields["input"], "input"))
    history = from_json(fields.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(p, list) and len(p) == 2 for p in history):
        raise BadRecord(f"history should be a list of [question, answer] pairs, not {brief(history)}")
    return [
        {"role": role, "content": content}
        for exchange in (*history, ["\n\n".join(filter(None, request))])
        for role, content in zip(("user", "assistant"), exchange, strict=False)
    ]


def _chat(column: str, fields: Fields) -> Example:
    return as_chat(from_json(fields[column], column), fields)


def _alpaca(fields: Fields) -> Example:
    prompt = alpaca_prompt(fields)
    return as_chat([*prompt, {"role": "assistant", "content": as_text(fields["output"], "output")}], fields)


def messages_if_any(value: Any) -> Any:
    """Parse a string that holds a JSON list of messages, as a CSV cell may. Other values are returned unchanged."""
    if isinstance(value, str) and value.startswith("[{"):
        with suppress(BadRecord):
            turns = from_json(value, "")
            if all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns):
                return turns
    return value


def prompt_and_completion(fields: Fields) -> Example:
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
    turns = from_json(fields["contents"], "contents")
    if isinstance(turns, list):  # a turn without a role is the user's
        turns = [{"role": "user"} | turn if isinstance(turn, dict) else turn for turn in turns]
    return as_chat(turns, {**fields, "system": system.get("parts") if isinstance(system, dict) else system})


#: The first match wins. Datasets often have a `text` column beside the real ones, so that format comes late.
#: Add a new format at the end, so that no existing record changes its meaning.
FORMATS = (
    Format("token ids", ("input_ids",), ("labels", "weights", "attention_mask"), token_ids),
    Format("messages", ("messages",), CHAT_COLUMNS, partial(_chat, "messages")),
    Format("ShareGPT", ("conversations",), CHAT_COLUMNS, partial(_chat, "conversations")),
    Format("Alpaca", ("instruction", "output"), ("input", "history", *CHAT_COLUMNS), _alpaca),
    Format("prompt and completion", ("prompt", "completion"), CHAT_COLUMNS, prompt_and_completion),
    Format("text", ("text",), (), lambda fields: Text(as_text(fields["text"], "text"))),
    Format("Dolly", ("instruction", "response"), ("context", "input", *CHAT_COLUMNS), _dolly),
    Format("Gemini", ("contents",), (*_GEMINI_SYSTEM, "tools", "chat_template_kwargs"), _gemini),
)
