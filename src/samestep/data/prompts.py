"""Records as prompts to answer: the model gets what precedes a record's last answer, and that answer is held back."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from samestep.data import feedback, pairs
from samestep.data.examples import Annotated, BadRecord, Chat, Example, Pair, Text, Tokens
from samestep.data.formats import FORMATS, Fields, Format, alpaca_prompt, messages_if_any
from samestep.data.messages import CHAT_COLUMNS, as_chat, as_text
from samestep.data.readers.base import Reading
from samestep.errors import some
from samestep.types import GenerationRequest

Messages = list[dict[str, Any]]
#: Which prompts are put in the chat template. With "always", a text becomes a user's message.
TemplateUse = Literal["chats", "always", "never"]
ANSWER_ROLES = ("output", "completion", "chosen", "rejected")
_REFERENCE_COLUMNS = ("reference", "answer", "solution")


@dataclass(frozen=True)
class Prompt:
    """A record that is ready to be answered, and to be scored."""

    request: GenerationRequest
    content: str | Messages  # a chat's messages, or else the text
    reference: str | None  # the record's own answer
    columns: Mapping[str, Any]  # the record as it is in its file
    origin: str  # its file and line
    is_audio: bool = False
    #: Returns what a processor takes: the prompt's text, its images and its clips. None if it has no media.
    media: Callable[[], tuple[str, list[Any], list[Any]]] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # with which a chat was rendered

    @property
    def media_kind(self) -> int:
        """Prompts of one kind can go through a processor together."""
        return bool(self.media) + self.is_audio

    @property
    def text(self) -> str:
        """The text, or the last message, to show to people."""
        content = self.content if isinstance(self.content, str) else self.content[-1]["content"]
        return content if isinstance(content, str) else "".join(p.get("text", f"[{p['type']}] ") for p in content)


class Asked(NamedTuple):
    """What a modality makes of a record. See `Prompt` for the fields."""

    request: GenerationRequest
    content: str | Messages
    reference: str | None
    is_audio: bool = False
    media: Callable[[], tuple[str, list[Any], list[Any]]] | None = None
    template_kwargs: Mapping[str, Any] = {}


class HeldBack(NamedTuple):
    prompt: Example
    reference: str | None


def hold_back(example: Example | Pair | Annotated, tokenizer: Any, needs_answer: bool) -> HeldBack:
    """Separate the last answer from what precedes it. A preference pair's answer is its chosen side.

    Without `needs_answer`, a chat that does not end with an answer is all prompt, and so is a plain text.
    """
    if isinstance(example, Annotated):  # an undesirable answer is nothing to compare with
        held = hold_back(example.example, tokenizer, needs_answer)
        return held if example.values["label"] else held._replace(reference=None)
    example = example.chosen if isinstance(example, Pair) else example
    if isinstance(example, Chat):
        answers = [index for index, message in enumerate(example.messages) if message["role"] == "assistant"]
        if not answers or (answers[-1] < len(example.messages) - 1 and not needs_answer):
            return HeldBack(example, None)
        if not (last := answers[-1]):
            raise BadRecord("the chat begins with its only answer, so there is nothing to ask the model")
        prompt, answer = replace(example, messages=example.messages[:last]), example.messages[last]
        calls = [json.dumps(call["function"], default=str) for call in answer.get("tool_calls", ())]
        return HeldBack(prompt, answer["content"] or "\n".join(calls) or None)
    if isinstance(example, Text) and example.trained_from is not None:
        return HeldBack(Text(example.text[: example.trained_from]), example.text[example.trained_from :] or None)
    if isinstance(example, Tokens) and example.weights is not None and example.weights.any():
        end = int(np.flatnonzero(example.weights)[-1]) + 1
        if start := int(np.flatnonzero(example.weights[:end] == 0).max(initial=-1)) + 1:
            answer_text = tokenizer.decode(example.ids[start:end].tolist(), skip_special_tokens=True)
            return HeldBack(Tokens(example.ids[:start]), answer_text)
    if needs_answer:
        raise BadRecord("it is one text, and scores need a prompt with an answer; name those in data.columns")
    return HeldBack(example, None)


def reference_in(columns: Mapping[str, Any]) -> str | None:
    """The answer of a record whose format has none, from a column that is named for it."""
    value = next((columns[name] for name in _REFERENCE_COLUMNS if columns.get(name) is not None), None)
    return value if value is None or isinstance(value, str) else json.dumps(value, default=str)


def in_form(prompt: Example, template: TemplateUse, reading: Reading) -> Example:
    """The prompt as a chat if the chat template is to render it, and otherwise as a text."""
    if isinstance(prompt, Chat) and template == "never":
        return Text("\n\n".join(message["content"] for message in prompt.messages))
    if isinstance(prompt, Text) and template == "always":
        prompt = Chat([{"role": "user", "content": prompt.text}], [0.0])
    return with_template_kwargs(_with_tools(prompt, reading) if reading.tools else prompt, reading)


def _with_tools(prompt: Example, reading: Reading) -> Chat:
    """A record may list tools too, as one for fine-tuning does. The functions' own schemas replace those."""
    if not isinstance(prompt, Chat):
        raise BadRecord("objective.tools needs the chat template, so a prompt has to be a list of messages")
    known = [tool["function"]["name"] for tool in reading.tools]
    listed = (str(tool.get("function", tool).get("name")) for tool in prompt.tools or ())
    if unknown := [name for name in listed if name not in known]:
        raise BadRecord(f"it lists the tool {some(unknown)}, which is not in objective.tools")
    return replace(prompt, tools=list(reading.tools))


def with_template_kwargs(example: Example, reading: Reading) -> Example:
    """Add the source's `chat_template_kwargs` to a chat. The record's own take precedence."""
    if not isinstance(example, Chat) or not reading.chat_template_kwargs:
        return example
    return replace(example, template_kwargs={**reading.chat_template_kwargs, **example.template_kwargs})


def formats_for(reading: Reading) -> tuple[Format, ...]:
    """The formats that training knows, and those of records without an answer."""
    if reading.feedback:
        return feedback.FORMATS
    return pairs.FORMATS if reading.pairs else _FORMATS


def _prompt_only(fields: Fields) -> Example:
    prompt = messages_if_any(fields["prompt"])
    if isinstance(prompt, list):
        return as_chat(prompt, fields)
    prompt = as_text(prompt, "prompt")
    return Text(prompt, len(prompt))


def _question(fields: Fields) -> Example:
    question, answer = as_text(fields["question"], "question"), fields.get("answer")
    return Text(question + (answer if isinstance(answer, str) else ""), len(question))


_FORMATS = (
    *(entry for entry in FORMATS if entry.name != "text"),
    *pairs.FORMATS,
    Format("prompt", ("prompt",), (*ANSWER_ROLES, *CHAT_COLUMNS), _prompt_only),
    Format(
        "instruction",
        ("instruction",),
        ("input", "history", *ANSWER_ROLES, *CHAT_COLUMNS),
        lambda fields: as_chat(alpaca_prompt(fields), fields),
    ),
    Format("question", ("question",), ("answer",), _question),
    *(entry for entry in FORMATS if entry.name == "text"),
)
#: For records whose prompt is their clip or image alone. Their text, if they have any, is the answer.
TRANSCRIPT_FORMATS = (
    Format("text", ("text",), (), lambda fields: Text(as_text(fields["text"], "text"), 0)),
    Format("pair", ("chosen",), ("rejected",), lambda fields: Text(as_text(fields["chosen"], "chosen"), 0)),
    Format("no text", (), ("text", "chosen", "rejected"), lambda fields: Text("", 0)),
)
