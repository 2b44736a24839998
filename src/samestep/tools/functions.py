"""The user's functions: their schemas, and calling them with arguments that the model wrote."""

import copy
import functools
import inspect
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import ConfigDict, ValidationError, validate_call
from transformers.utils import get_json_schema

from samestep.data.randomness import preserved_rng, seed_host
from samestep.errors import InputError, brief, reraise_as
from samestep.scoring.function import import_function
from samestep.user_calls import Call, wait_for

log = logging.getLogger(__name__)

_VALIDATION = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
_BUSY_SECONDS = 30.0


class ToolCall(NamedTuple):
    name: str
    arguments: Any
    seed: int  # of the global random generators


class Result(NamedTuple):
    content: str
    failed: bool = False

    @classmethod
    def error(cls, cause: str) -> "Result":
        """In TRL's form."""
        return cls(str({"error": cause}), failed=True)


class Functions:
    def __init__(self, targets: Sequence[str]) -> None:
        """`targets` are FILE.py:FUNCTION or MODULE:FUNCTION."""
        self.schemas: list[dict[str, Any]] = []
        self._validating: dict[str, Callable[..., Any]] = {}
        self._warned: set[str] = set()
        for target in targets:
            name, function = target.rpartition(":")[2], import_function(target, "tool")
            # transformers' and pydantic's errors share no narrower class.
            with reraise_as(InputError, f"the tool {name} needs type hints and a Google-style docstring", Exception):
                self.schemas.append(_schema(name, function))
                self._validating[name] = validate_call(config=_VALIDATION)(function)

    def run_some(self, calls: Sequence[ToolCall], seconds: float) -> list[Result]:
        """The results of the first calls. It starts none after half a minute, so that other ranks hear of progress.

        Plain functions run in order, and async ones side by side. Each call has `seconds`.
        """
        started, deadline = list[Call | Result](), time.monotonic() + _BUSY_SECONDS
        with preserved_rng():
            for call in calls:
                started.append(self._start(call, seconds))
                if time.monotonic() > deadline:
                    break
            wait_for([call for call in started if isinstance(call, Call)])
        pairs = zip(calls, started, strict=False)
        return [self._result(call, outcome) if isinstance(outcome, Call) else outcome for call, outcome in pairs]

    def _start(self, call: ToolCall, seconds: float) -> Call | Result:
        if call.name not in self._validating:
            return Result.error(f"there is no tool {brief(call.name)}; the tools are {', '.join(self._validating)}")
        if not isinstance(call.arguments, Mapping):
            return Result.error(f"the arguments should be an object, not {brief(call.arguments)}")
        seed_host(call.seed)
        subject = f"the tool {call.name}, given {brief(call.arguments)},"
        # The function may change its arguments, and the scorers get them too.
        return Call(lambda: self._validating[call.name](**copy.deepcopy(call.arguments)), seconds, subject)

    def _result(self, call: ToolCall, finished: Call) -> Result:
        error = finished.error
        if isinstance(error, ValidationError) and not finished.timed_out:
            problems = (f"{'.'.join(map(str, entry['loc']))}: {entry['msg']}" for entry in error.errors())
            return Result.error(f"bad arguments: {'; '.join(problems)}")
        if not error and not finished.timed_out:
            try:
                return Result(str(finished.value))
            except ValueError as too_long:  # Python refuses to print a huge integer.
                error = too_long
        cause = f"no result in {finished.seconds:g} s" if finished.timed_out else f"{type(error).__name__}: {error}"
        if call.name not in self._warned:
            self._warned.add(call.name)
            log.warning(
                f"The tool {call.name} failed for {brief(call.arguments)}, and the model is told {brief(cause, 200)}. "
                "Its later failures are only counted"
            )
        return Result.error(cause)


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """transformers insists on a description of each argument. Without an "Args:" section, its name stands for that."""
    described = functools.wraps(function)(lambda: None)
    text, parameters = inspect.getdoc(function) or name, inspect.signature(function).parameters
    if parameters and "Args:" not in text:
        summary, *returns = text.partition("\nReturns:")
        listed = "".join(f"    {parameter}: {parameter}\n" for parameter in parameters)
        described.__doc__ = f"{summary}\n\nArgs:\n{listed}{''.join(returns)}"
    else:
        described.__doc__ = text
    described.__name__ = name
    return get_json_schema(described)
