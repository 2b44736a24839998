"""Validating a conversation, and converting it to the OpenAI roles and keys that chat templates expect."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from samestep.data import providers
from samestep.data.examples import BadRecord, Chat
from samestep.data.rendering import with_arguments, wrapped
from samestep.errors import brief

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "chatbot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}
# The keys with which other trainers weight or mask a turn, or a part of its content.
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
_MASK_KEYS = ("loss", "train", "training", "loss_mask", "step_loss_mask")

#: The columns that any chat may have beside its turns.
CHAT_COLUMNS = ("system", "tools", "functions", "toolconfig", "chat_template_kwargs")


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"{name} should be text, not {'null' if value is None else brief(value)}")
    return value


def as_chat(turns: Any, fields: Mapping[str, Any], context: int = 0) -> Chat:
    """Build a chat from its turns and any CHAT_COLUMNS in `fields`. The first `context` turns are not trained on."""
    if not isinstance(turns, list) or not turns:
        raise BadRecord(f"a conversation should be a list of messages, not {brief(turns)}")
    kwargs = from_json(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(kwargs, dict):
        raise BadRecord(f"chat_template_kwargs should be an object, not {brief(kwargs)}")
    chat = Chat([], [], _tools(fields), kwargs)
    if system := fields.get("system"):
        content = system if isinstance(system, list) else as_text(system, "system")
        _append_message(chat, {"role": "system", "content": content}, 0)
    for number, turn in enumerate(turns, start=1):
        try:
            for message in _normalize_turn(turn):
                _append_message(chat, message, int(number > context))
        except BadRecord as error:
            raise BadRecord(f"message {number}: {error}") from None
    return chat


def _tools(fields: Mapping[str, Any]) -> list[Any] | None:
    config = from_json(fields.get("toolconfig") or {}, "toolConfig")
    columns = {"tools": fields.get("tools") or (config.get("tools") if isinstance(config, dict) else None)}
    all_tools: list[Any] = []
    for name, value in (columns | {"functions": fields.get("functions")}).items():
        tools = from_json(value or [], name)
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise BadRecord(f"{name} should be a list of objects, not {brief(tools)}")
        all_tools += providers.openai_tools(tools) if name == "tools" else map(wrapped, tools)
    return all_tools or None


def _normalize_turn(turn: Any) -> list[dict[str, Any]]:
    """Convert a turn to OpenAI's keys. A turn that contains tool results becomes several messages."""
    if not isinstance(turn, dict):
        raise BadRecord(f"should be an object with a role and content, not {brief(turn)}")
    # Tables fill absent keys with null, and templates ask whether a key is there.
    message = {key.strip().lower(): value for key, value in turn.items() if value is not None}
    speaker = message.pop("from", message.get("role"))
    content = message.pop("value", message.pop("parts", message.get("content")))
    speaker = speaker.strip().lower() if isinstance(speaker, str) else speaker
    if not isinstance(speaker, str) or speaker not in _ROLES:
        raise BadRecord(f"unknown role {brief(speaker)}; the roles are {', '.join(_ROLES)}")
    message["role"] = _ROLES[speaker]
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, None
    if calls := from_json(calls, "a tool call"):
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    message["content"] = "" if content is None and calls else content
    if responses := message.get("tool_responses"):
        if not isinstance(responses, list) or not all(isinstance(response, dict) for response in responses):
            raise BadRecord(f"tool_responses should be a list of objects, not {brief(responses)}")
        return providers.split_at_responses(message)
    if message["role"] == "tool" and not (isinstance(content, list) and all(isinstance(p, dict) for p in content)):
        message["content"] = providers.as_result(content)
    return providers.openai_turns(message) if isinstance(message["content"], list) else [message]


def _append_message(chat: Chat, message: dict[str, Any], scale: int) -> None:
    role = message["role"]
    weight = _pop_weight(message, role)
    if "tool_calls" in message:
        if role != "assistant":
            raise BadRecord(f"only the assistant calls tools, and this {role} turn has a call")
        message["tool_calls"] = list(map(_normalize_call, message["tool_calls"]))
    if isinstance(message["content"], list):
        parts = [_read_part(part, role, chat.remarks) for part in message["content"]]
        message["content"] = "".join(text for text, _ in parts)
        if parts and not any(part_weight for _, part_weight in parts) and "tool_calls" not in message:
            weight = 0
        elif role == "assistant" and any(part_weight != 1 for _, part_weight in parts):
            chat.parts[len(chat.messages)] = parts
    as_text(message["content"], "content")
    chat.messages.append(message)
    chat.weights.append(weight * scale if role == "assistant" else 0.0)


def _pop_weight(turn_or_part: dict[str, Any], role: str) -> float:
    """Remove the weight and mask keys, and return the loss weight that they give."""
    weight = 1.0
    for key in _MASK_KEYS:
        if (value := turn_or_part.pop(key, True)) not in (True, False):
            raise BadRecord(f"{key} should be true or false, or 1 or 0, not {brief(value)}")
        weight *= value
    if turn_or_part.pop("masked", False):
        weight = 0.0
    for key in (key for key in _WEIGHT_KEYS if key in turn_or_part):
        if not (isinstance(value := turn_or_part.pop(key), int | float) and 0 <= value < math.inf):
            raise BadRecord(f"{key} should be a number, 0 or more, not {brief(value)}")
        if (weight := weight * value) and role != "assistant":
            raise BadRecord(f"only the assistant's turns are trained on, and this {role} turn has a weight")
    return weight


def _normalize_call(call: Any) -> dict[str, Any]:
    """Convert a tool call to OpenAI's form, with its arguments parsed if they are a JSON string."""
    if not isinstance(call, dict) or not isinstance(call.get("function", call), dict):
        raise BadRecord(f"a tool call should be an object, not {brief(call)}")
    call = call if "function" in call else {"type": "function", "function": call}
    if isinstance(arguments := call["function"].get("arguments"), str):
        with suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads(arguments.strip() or "{}"), dict):
                return with_arguments(call, arguments)
    return call


def _read_part(part: Any, role: str, remarks: set[str]) -> tuple[str, float]:
    if not isinstance(part, dict) or part.get("type", "text" if "text" in part else None) != "text":
        raise BadRecord(f"this model or objective trains on text parts only, not {brief(part)}")
    rest = {key: value for key, value in part.items() if value is not None and key not in ("type", "text")}
    weight = _pop_weight(rest, role)
    remarks.update(f"the key {key} of a message's part is not used" for key in rest)
    return as_text(part.get("text"), "a part's text"), weight


def from_json(value: Any, name: str) -> Any:
    """Parse `value` as JSON if it is a string. ShareGPT stores tools that way, and CSV files store lists that way."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRecord(f"{name} should be JSON, not {brief(value)}") from None
