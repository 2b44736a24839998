"""Answering over several turns: the model writes, rank 0 calls the tools, and their results become context.

Every rank has all turns and results, so all make the same requests. A token's random numbers depend on its sample and
its position, so later turns need no seeds of their own.
"""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from samestep.data.examples import BadRecord
from samestep.data.prompts import Messages, Prompt
from samestep.data.template import ChatTemplate
from samestep.distributed import World
from samestep.errors import RunError, reraise_as
from samestep.schedule import derive_seed
from samestep.tools.call_format import UNKNOWN, CallFormat, Turn
from samestep.tools.functions import Functions, Result, ToolCall
from samestep.types import Completion, GenerationRequest, Rollout, Sampling, ToolUse

log = logging.getLogger(__name__)

_PARSED_CONTEXT_TOKENS = 64  # the generation prompt may open the reasoning


@dataclass(eq=False)
class _Conversation:
    prompt: Prompt
    request: GenerationRequest  # of this sample alone
    format: CallFormat
    tokens: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    messages: Messages = field(default_factory=list)
    calls: int = 0
    failures: int = 0
    stopped: bool = False  # whether it has ended with an answer
    turn: Turn = Turn({})  # noqa: RUF009 (the model's last one)
    ending: str = ""  # the stop token of that turn

    @property
    def sampled(self) -> int:
        return int(sum(self.weights))

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float] | None) -> None:
        """Tokens without `logprobs` are context."""
        self.tokens += tokens
        self.weights += [float(logprobs is not None)] * len(tokens)
        self.logprobs += [0.0] * len(tokens) if logprobs is None else logprobs

    def as_rollout(self) -> Rollout:
        return Rollout(
            self.tokens, self.weights, self.logprobs, self.stopped, self.turn.message["content"],
            messages=self.messages, tool_calls=self.calls, tool_failures=self.failures,
        )  # fmt: skip


@dataclass
class Conversations:
    """Every rank makes every call."""

    settings: ToolUse
    functions: Functions
    template: ChatTemplate
    template_name: str
    tokenizer: Any
    #: The request whose prompt goes on with these tokens.
    continued: Callable[[GenerationRequest, Sequence[int]], GenerationRequest]
    positions: int | None  # the most tokens that the model takes
    world: World
    seed: int
    seconds: float  # for one call
    _formats: dict[str, CallFormat] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def format_for(self, prompt: Prompt) -> CallFormat:
        """Raises `InputError` if the template's calls cannot be parsed."""
        if (key := json.dumps(prompt.template_kwargs, default=str)) not in self._formats:
            finder = self.template.finder(prompt.template_kwargs, with_tools=True)
            self._formats[key] = CallFormat(finder, self.template_name)
        return self._formats[key]

    def sample(
        self,
        generate: Callable[[Sequence[GenerationRequest]], list[list[Completion]]],
        prompts: Sequence[Prompt],
        requests: Sequence[GenerationRequest],
        sampling: Sampling,
        between: Callable[[], None],
    ) -> list[list[Rollout]]:
        """`generate` follows `sampling`, whose `max_new_tokens` limits the model's own tokens, over all turns."""
        groups = [
            [
                _Conversation(prompt, replace(request, samples=1, first_sample=number), self.format_for(prompt))
                for number in range(request.samples)
            ]
            for prompt, request in zip(prompts, requests, strict=True)
        ]
        running = [conversation for group in groups for conversation in group]
        for number in range(1, self.settings.max_turns + 1):
            completions = [c for of_request in generate(requests) for c in of_request]
            for conversation, completion in zip(running, completions, strict=True):
                self._add_turn(conversation, completion, sampling)
            running = [
                conversation
                for conversation, completion in zip(running, completions, strict=True)
                if completion.stopped and not conversation.stopped and conversation.sampled < sampling.max_new_tokens
            ]
            if not running or number == self.settings.max_turns:
                break
            results = self._results(running, sampling.step, between)
            running = [c for c, of_turn in zip(running, results, strict=True) if self._add_results(c, of_turn)]
            requests = [
                replace(self.continued(c.request, c.tokens), max_new_tokens=sampling.max_new_tokens - c.sampled)
                for c in running
            ]
        return [[conversation.as_rollout() for conversation in group] for group in groups]

    def _add_turn(self, conversation: _Conversation, completion: Completion, sampling: Sampling) -> None:
        decode = partial(self.tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        before = decode([*conversation.request.prompt, *conversation.tokens][-_PARSED_CONTEXT_TOKENS:])
        tokens = completion.tokens
        if tokens and tokens[-1] in sampling.stop_tokens:
            text, conversation.ending = decode(tokens[:-1]), decode(tokens[-1:])
        else:
            text = decode(tokens)
            end = min((text.index(stop) for stop in sampling.stop_strings if stop in text), default=len(text))
            text, conversation.ending = text[:end], text[end:]
        conversation.turn = turn = conversation.format.parse(before, text, self.functions.schemas)
        conversation.extend(tokens, completion.logprobs)
        conversation.messages.append(turn.message)
        conversation.stopped = completion.stopped and not turn.problem and "tool_calls" not in turn.message

    def _results(
        self, conversations: Sequence[_Conversation], step: int, between: Callable[[], None]
    ) -> list[list[tuple[str, Result]]]:
        """For each conversation, the name and the result of each call in its last turn."""

        def calls_of(conversation: _Conversation) -> list[ToolCall]:
            place = step, conversation.request.row, conversation.request.first_sample
            functions = [call["function"] for call in conversation.turn.message.get("tool_calls", ())]
            return [
                ToolCall(function["name"], function["arguments"], derive_seed(self.seed, "tool", *place, number))
                for number, function in enumerate(functions, conversation.calls)
            ]

        by_conversation = list(map(calls_of, conversations))
        calls, results = [call for calls in by_conversation for call in calls], list[Result]()
        while len(results) < len(calls):
            results += self.world.on_rank0(partial(self.functions.run_some, calls[len(results) :], self.seconds))
            between()
        remaining = iter(results)
        return [
            [(UNKNOWN, Result.error(c.turn.problem))] if c.turn.problem else [(t.name, next(remaining)) for t in calls]
            for c, calls in zip(conversations, by_conversation, strict=True)
        ]

    def _add_results(self, conversation: _Conversation, results: Sequence[tuple[str, Result]]) -> bool:
        """Returns whether they fit, with room for a token of the next turn. If not, the conversation is cut off."""
        conversation.calls += len(results)
        conversation.failures += sum(result.failed for _, result in results)
        messages = [
            {"role": "tool", "name": _encodable(name), "content": _encodable(result.content)}
            for name, result in results
        ]
        origin = conversation.prompt.origin
        with reraise_as(RunError, f"cannot add a tool's result to an answer to {origin}", BadRecord):
            ids, spells_control_token = conversation.format.result_ids(messages, conversation.ending)
        if spells_control_token:
            self._warn_once("A tool's result spells out a special token. The model gets it as ordinary text", origin)
        length = len(conversation.tokens) + len(ids)
        if length - conversation.sampled > self.settings.max_tokens:
            self._warn_once("Tools' results exceed objective.max_tool_tokens, so an answer is cut off", origin)
        elif self.positions and len(conversation.request.prompt) + length >= self.positions:
            self._warn_once("A tool's result exceeds the model's positions, so an answer is cut off", origin)
        else:
            conversation.extend(ids, None)
            conversation.messages += messages
            return True
        return False

    def _warn_once(self, message: str, origin: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(f"{message}. This first happened for {origin}")


def _encodable(text: str) -> str:
    """A tokenizer refuses an unpaired surrogate, which JSON can spell."""
    return text.encode(errors="backslashreplace").decode()
