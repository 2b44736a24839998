"""A user's function with TRL's signature, as a scorer."""

import asyncio
import copy
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from samestep.config.registry import import_plugin
from samestep.data.prompts import Prompt
from samestep.errors import InputError, RunError, brief, did_you_mean, first_line, some

_ARGUMENTS = ("prompts", "completions", "completion_ids", "reference")


class Answer(NamedTuple):
    prompt: Prompt
    text: str
    tokens: list[int]


def import_function(target: str) -> Callable[..., Any]:
    """`target` is FILE.py:FUNCTION or MODULE:FUNCTION."""
    location, _, name = target.rpartition(":")
    module = import_plugin(location, f"the scorer {name}")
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
        self._accepted = None if takes_any else {parameter.name for parameter in named}

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse a function that needs a column which no record has."""
        given = [*_ARGUMENTS, *_columns_of(prompts)]
        if missing := [name for name in self._required if name not in given]:
            raise InputError(
                f"the scorer {self.name} needs the argument {some(missing)}, and the records from "
                f"{prompts[0].origin} on give it {some(given, 20)}"
            )

    def __call__(self, answers: Sequence[Answer]) -> list[float | None]:
        columns = _columns_of([answer.prompt for answer in answers])
        try:
            values = self._call(answers, columns)
        except (Exception, SystemExit) as error:
            raise self._failure(answers, columns, error) from error
        return checked(self.name, values, answers)

    def _call(self, answers: Sequence[Answer], columns: Sequence[str]) -> Any:
        prompts = [answer.prompt for answer in answers]
        arguments = {name: [prompt.columns.get(name) for prompt in prompts] for name in columns} | {
            "prompts": [prompt.content for prompt in prompts],
            "completions": [
                text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
                for prompt, text, _ in answers
            ],
            "completion_ids": [answer.tokens for answer in answers],
            "reference": [prompt.reference for prompt in prompts],
        }
        accepted = {key: value for key, value in arguments.items() if self._accepted is None or key in self._accepted}
        result = self.function(**copy.deepcopy(accepted))  # The next evaluation needs the records unchanged.
        return (
            asyncio.run_coroutine_threadsafe(result, _event_loop()).result() if inspect.iscoroutine(result) else result
        )

    def _failure(self, answers: Sequence[Answer], columns: Sequence[str], error: BaseException) -> RunError:
        """The function is called again on halves of the answers, to find a record that raises the same error."""

        def fails(part: Sequence[Answer]) -> bool:
            try:
                self._call(part, columns)
            except (Exception, SystemExit) as again:
                return type(again) is type(error)
            return False

        while middle := len(answers) // 2:
            if (half := next(filter(fails, (answers[:middle], answers[middle:])), None)) is None:
                break
            answers = half
        frames = traceback.extract_tb(error.__traceback__)
        file = getattr(getattr(self.function, "__code__", None), "co_filename", None)
        frame = next((frame for frame in reversed(frames) if frame.filename == file), frames[-1])
        cause = f"{type(error).__name__}: {first_line(error)} (at {frame.filename}, line {frame.lineno})"
        return RunError(f"the scorer {self.name} raised {cause} for {_describe(answers)}")


def checked(name: str, values: Any, answers: Sequence[Answer]) -> list[float | None]:
    """`values` as floats, if there is a finite number or None for each answer."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else value  # of NumPy or torch

    values = plain(values)
    if not isinstance(values, list | tuple) or len(values) != len(answers):
        what = f"a list of {len(values)}" if isinstance(values, list | tuple) else brief(values)
        raise RunError(f"the scorer {name} returned {what} for {_describe(answers)}; it should return one value each")
    values = list(map(plain, values))
    for value, answer in zip(values, answers, strict=True):
        if value is not None and not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
            raise RunError(
                f"the scorer {name} returned {brief(value)} for {_describe([answer])}; "
                "a score is a finite number, or None to leave the record out"
            )
    return [None if value is None else float(value) for value in values]


def _describe(answers: Sequence[Answer]) -> str:
    first = answers[0]
    if len(answers) == 1:
        return f"{first.prompt.origin}, whose answer is {brief(first.text)}"
    return f"the {len(answers):,} records from {first.prompt.origin} on"


def _columns_of(prompts: Sequence[Prompt]) -> list[str]:
    names = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
    return [name for name in names if isinstance(name, str) and name not in (*_ARGUMENTS, "prompt", "completion")]


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves every call, since async clients stay bound to theirs. A notebook's main thread has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="samestep-scorers", daemon=True).start()
    return loop
