"""Google's, Bedrock's and Anthropic's spellings of turns and tools, rewritten as OpenAI's.

All three put tool calls, results and reasoning among a turn's parts, where OpenAI has keys and turns of their own.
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
    """`turn` has its parts in `content`. The results among them come first, as turns of their own."""
    results, calls, thoughts, rest = [], [], [], []
    for part in turn["content"]:
        if not isinstance(part, dict):
            rest.append(part)
        elif call := _block(part, "tool_use", "toolUse", "functionCall", "function_call"):
            function = {"name": call.get("name"), "arguments": call.get("input", call.get("args", {}))}
            calls.append(_present(id=call.get("id", call.get("toolUseId")), type="function", function=function))
        elif result := _block(part, "tool_result", "toolResult", "functionResponse", "function_response"):
            call_id = next(filter(None, map(result.get, ("tool_use_id", "toolUseId", "id"))), None)
            content = as_result(result.get("content", result.get("response", "")))
            results.append(_present(role="tool", content=content, name=result.get("name"), tool_call_id=call_id))
        elif (thought := _thought(part)) is not None:
            thoughts.append(thought)
        else:
            rest.append(part)
    own = turn | {"content": rest} | _present(tool_calls=calls or None, reasoning_content="".join(thoughts) or None)
    return [*results, own] if rest or calls or thoughts or not results else results


def split_at_responses(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Gemma's turn may hold its calls, their `tool_responses`, and the text that it goes on with."""
    own = {key: value for key, value in turn.items() if key != "tool_responses"}
    results = [
        _present(role="tool", name=each.get("name"), content=as_result(each.get("response", "")))
        for each in turn["tool_responses"]
    ]
    calling = [own | {"content": ""}] if "tool_calls" in own else []
    answer = {key: value for key, value in own.items() if not calling or key not in ("tool_calls", *REASONING_KEYS)}
    return [*calling, *results, *([answer] if answer["content"] else [])]


def openai_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    found = []
    for tool in tools:
        if isinstance(declared := tool.get("functionDeclarations", tool.get("function_declarations")), list):
            found += [wrapped(each) for each in declared if isinstance(each, dict)]
        elif isinstance(spec := tool.get("toolSpec", tool), dict) and spec.keys() & {"inputSchema", "input_schema"}:
            schema = spec.get("inputSchema", spec.get("input_schema"))
            schema = schema.get("json", schema) if isinstance(schema, dict) else schema
            found.append(
                wrapped(_present(name=spec.get("name"), description=spec.get("description"), parameters=schema))
            )
        else:
            found.append(tool)
    return found


def _block(part: dict[str, Any], kind: str, *keys: str) -> dict[str, Any] | None:
    """Anthropic names a part's kind in `type`. The others nest it under a key."""
    return part if part.get("type") == kind else next((part[k] for k in keys if isinstance(part.get(k), dict)), None)


def _thought(part: dict[str, Any]) -> str | None:
    thought = part.get("text") if part.get("thought") is True else part.get("thinking", part.get("reasoningContent"))
    if isinstance(thought, dict) and isinstance(thought := thought.get("reasoningText"), dict):
        thought = thought.get("text")
    return thought if isinstance(thought, str) else None


def _present(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
