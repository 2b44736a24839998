"""Converting Google's, Bedrock's and Anthropic's turns and tools to OpenAI's format.

All three store tool calls, results and reasoning as parts of a turn's content. OpenAI uses separate keys and turns.
"""

import json
from typing import Any

from samestep.data.examples import REASONING_KEYS
from samestep.data.rendering import wrapped


def as_result(content: Any) -> Any:
    """A tool's result as text or text parts."""
    if isinstance(content, list) and all(isinstance(part, dict) and part.keys() & {"text", "json"} for part in content):
        return [{"text": as_result(part["json"])} if "json" in part else part for part in content]
    return content if content is None or isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def openai_turns(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a turn whose `content` is a list of parts. Its tool results come first, as separate turns."""
    results, calls, thoughts, rest = [], [], [], []
    for part in turn["content"]:
        if not isinstance(part, dict):
            rest.append(part)
        elif call := _find_block(part, "tool_use", "toolUse", "functionCall", "function_call"):
            function = {"name": call.get("name"), "arguments": call.get("input", call.get("args", {}))}
            calls.append(_without_none(id=call.get("id", call.get("toolUseId")), type="function", function=function))
        elif result := _find_block(part, "tool_result", "toolResult", "functionResponse", "function_response"):
            call_id = next(filter(None, map(result.get, ("tool_use_id", "toolUseId", "id"))), None)
            content = as_result(result.get("content", result.get("response", "")))
            results.append(_without_none(role="tool", content=content, name=result.get("name"), tool_call_id=call_id))
        elif (thought := _reasoning_text(part)) is not None:
            thoughts.append(thought)
        else:
            rest.append(part)
    extracted = _without_none(tool_calls=calls or None, reasoning_content="".join(thoughts) or None)
    message = turn | {"content": rest} | extracted
    return [*results, message] if rest or calls or thoughts or not results else results


def split_at_responses(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a Gemma turn into its tool calls, their `tool_responses`, and the text that follows them."""
    message = {key: value for key, value in turn.items() if key != "tool_responses"}
    results = [
        _without_none(role="tool", name=item.get("name"), content=as_result(item.get("response", "")))
        for item in turn["tool_responses"]
    ]
    calling = [message | {"content": ""}] if "tool_calls" in message else []
    answer = {key: value for key, value in message.items() if not calling or key not in ("tool_calls", *REASONING_KEYS)}
    return [*calling, *results, *([answer] if answer["content"] else [])]


def openai_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    converted = []
    for tool in tools:
        if isinstance(declared := tool.get("functionDeclarations", tool.get("function_declarations")), list):
            converted += [wrapped(item) for item in declared if isinstance(item, dict)]
        elif isinstance(spec := tool.get("toolSpec", tool), dict) and spec.keys() & {"inputSchema", "input_schema"}:
            schema = spec.get("inputSchema", spec.get("input_schema"))
            schema = schema.get("json", schema) if isinstance(schema, dict) else schema
            function = _without_none(name=spec.get("name"), description=spec.get("description"), parameters=schema)
            converted.append(wrapped(function))
        else:
            converted.append(tool)
    return converted


def _find_block(part: dict[str, Any], kind: str, *keys: str) -> dict[str, Any] | None:
    """The part's payload if it is of this kind. Anthropic sets `type`, and the others nest it under a key."""
    return part if part.get("type") == kind else next((part[k] for k in keys if isinstance(part.get(k), dict)), None)


def _reasoning_text(part: dict[str, Any]) -> str | None:
    thought = part.get("text") if part.get("thought") is True else part.get("thinking", part.get("reasoningContent"))
    if isinstance(thought, dict) and isinstance(thought := thought.get("reasoningText"), dict):
        thought = thought.get("text")
    return thought if isinstance(thought, str) else None


def _without_none(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
