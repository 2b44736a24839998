"""A user's function with TRL's signature, as a scorer."""

import copy
import inspect
import linecache
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from samestep.config.registry import import_plugin
from samestep.data.prompts import Messages, Prompt
from samestep.errors import Hang, InputError, RunError, brief, did_you_mean, first_line, some
from samestep.types import Rollout
from samestep.user_calls import Call, defining_function, wait_for

_ARGUMENTS = ("prompts", "completions", "completion_ids", "reference")
#: What TRL passes beside the lists that have an entry for each answer.
_OTHER_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")
_RETRY_SECONDS = 10.0
#: Stands in a scorer for the module of a function that a Trainer was given. `GIVEN` has those functions by name.
GIVEN_MODULE = "<python>"
GIVEN: ContextVar[dict[str, Callable[..., Any]] | None] = ContextVar("given_scorers", default=None)


class Answer(NamedTuple):
    prompt: Prompt
    text: str  # after calls of tools, that of the last turn
    tokens: list[int]
    messages: Messages | None = None  # all that follows the prompt, if the model may call tools

    @classmethod
    def of(cls, prompt: Prompt, rollout: Rollout) -> "Answer":
        return cls(prompt, rollout.text, rollout.tokens, rollout.messages)

    @property
    def completion(self) -> str | Messages:
        """As TRL gives it to a reward function."""
        if isinstance(self.prompt.content, str):
            return self.text
        return self.messages or [{"role": "assistant", "content": self.text}]


def import_function(target: str, kind: str = "scorer") -> Callable[..., Any]:
    """`target` is FILE.py:FUNCTION or MODULE:FUNCTION."""
    location, _, name = target.rpartition(":")
    if location == GIVEN_MODULE:
        if (function := (GIVEN.get() or {}).get(name)) is None:
            raise InputError(f"the scorer {name} is a function that was given to a Trainer; give it again in rewards=")
        return function
    module = import_plugin(location, f"the {kind} {name}", follow_edits=True)
    if not callable(function := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{location} has no function {name}{did_you_mean(name, functions)}")
    return function


class FunctionScorer:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._required = [parameter.name for parameter in named if parameter.default is parameter.empty]
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._named, self._takes_any = {parameter.name for parameter in named}, takes_any
        self._file = getattr(getattr(defining_function(function), "__code__", None), "co_filename", "")
        # A function may count on `**columns` having only lists, so it gets the others only if its file names them.
        source = "".join(linecache.getlines(self._file))
        self.other_arguments = [
            name for name in _OTHER_ARGUMENTS if name in self._named or (takes_any and (name in source or not source))
        ]

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse a function that needs a column which no record has."""
        given = [*_ARGUMENTS, *_columns_of(prompts)]
        if missing := [name for name in self._required if name not in (*given, *_OTHER_ARGUMENTS)]:
            raise InputError(
                f"the scorer {self.name} needs the argument {some(missing)}, and the records from "
                f"{prompts[0].origin} on give it {some(given, 20)}"
            )

    def start(self, answers: Sequence[Answer], others: Mapping[str, Any], seconds: float) -> Call:
        """`others` has the values of `other_arguments`."""
        return self._call(answers, self._lists(answers), others, seconds)

    def values(self, call: Call, answers: Sequence[Answer], others: Mapping[str, Any]) -> list[float | None]:
        """The scores from a finished call. If it has failed, the function is called again to find the record."""
        if not (problem := _problem(call, len(answers))):
            return checked(self.name, _plain(call.value), answers)
        lists, seconds = self._lists(answers), call.seconds
        if call.timed_out:  # All these calls together wait for half of the limit at most.
            seconds = min(_RETRY_SECONDS, seconds / (2 * len(answers).bit_length() + 2))

        def fails(part: slice) -> bool:
            again = self._call(answers[part], {key: value[part] for key, value in lists.items()}, others, seconds)
            wait_for([again])
            return _problem(again, len(answers[part])) == problem

        culprits = _narrowed(answers, fails)
        who, whole, found = f"the scorer {self.name}", describe(answers), describe(culprits)
        frames = [frame for frame in call.frames if frame.filename == self._file] or call.frames
        place = f" (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        is_narrowed = len(culprits) < len(answers)
        if call.timed_out:
            again = f". Called again, it does not return in {seconds:.2g} s for {found}" * is_narrowed
            raise Hang(f"{who} did not return in {call.seconds:g} s (timeout.scorer_s) for {whole}{place}{again}")
        if error := call.error:
            raise RunError(f"{who} raised {type(error).__name__}: {first_line(error)}{place} for {found}") from error
        values = _plain(call.value)
        what = f"a list of {len(values)}" if isinstance(values, list | tuple) else brief(values)
        again = f", and does not for {found}" * is_narrowed
        raise RunError(f"{who} returned {what} for {whole}; it should return one value each{again}")

    def _lists(self, answers: Sequence[Answer]) -> dict[str, list[Any]]:
        prompts = [answer.prompt for answer in answers]
        lists: dict[str, list[Any]] = {
            name: [prompt.columns.get(name) for prompt in prompts] for name in _columns_of(prompts)
        }
        lists |= {
            "prompts": [prompt.content for prompt in prompts],
            "completions": [answer.completion for answer in answers],
            "completion_ids": [answer.tokens for answer in answers],
            "reference": [prompt.reference for prompt in prompts],
        }
        return {key: values for key, values in lists.items() if self._takes_any or key in self._named}

    def _call(
        self, answers: Sequence[Answer], lists: Mapping[str, list[Any]], others: Mapping[str, Any], seconds: float
    ) -> Call:
        # Each entry is a copy of its own, since the records are used again, and a group's answers share theirs.
        arguments = {key: list(map(copy.deepcopy, values)) for key, values in lists.items()}
        arguments |= {name: others[name] for name in self.other_arguments}
        subject = f"the scorer {self.name}, given {describe(answers)},"
        return Call(partial(self.function, **arguments), seconds, subject)


def checked(name: str, values: Sequence[Any], answers: Sequence[Answer]) -> list[float | None]:
    """`values` as floats, if each is a finite number or None."""
    values = list(map(_plain, values))
    for value, answer in zip(values, answers, strict=True):
        if value is not None and not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
            raise RunError(
                f"the scorer {name} returned {brief(value)} for {describe([answer])}; "
                "a score is a finite number, or None to leave the record out"
            )
    return [None if value is None else float(value) for value in values]


def describe(answers: Sequence[Answer]) -> str:
    first, records = answers[0], len(_group_starts(answers))
    if len(answers) == 1:
        return f"{first.prompt.origin}, whose answer is {brief(first.text)}"
    if records == 1:
        return f"the {len(answers):,} answers to {first.prompt.origin}"
    answers_to = f"{len(answers):,} answers to the " * (records < len(answers))
    return f"the {answers_to}{records:,} records from {first.prompt.origin} on"


def _problem(call: Call, answers: int) -> str | None:
    """The kind of failure, by which a call on fewer answers is known to fail in the same way."""
    if call.timed_out or call.error:
        return "time" if call.timed_out else type(call.error).__name__
    values = _plain(call.value)
    if not isinstance(values, list | tuple):
        return "type"
    return None if len(values) == answers else "length"


def _narrowed(answers: Sequence[Answer], fails: Callable[[slice], bool]) -> Sequence[Answer]:
    """Halve the answers while a half fails. A function may need whole groups, so only the last one left is split."""
    start, end = 0, len(answers)
    while end - start > 1:
        groups = _group_starts(answers[start:end])
        middle = start + (groups[len(groups) // 2] if len(groups) > 1 else (end - start) // 2)
        if (half := next(filter(fails, (slice(start, middle), slice(middle, end))), None)) is None:
            break
        start, end = half.start, half.stop
    return answers[start:end]


def _group_starts(answers: Sequence[Answer]) -> list[int]:
    return [at for at, answer in enumerate(answers) if not at or answer.prompt is not answers[at - 1].prompt]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # of NumPy or torch


def _columns_of(prompts: Sequence[Prompt]) -> list[str]:
    names = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
    return [name for name in names if isinstance(name, str) and name not in (*_ARGUMENTS, "prompt", "completion")]
