"""The errors that reach a user as one message and an exit status."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class SamestepError(Exception):
    status = 1


class InputError(SamestepError):
    """The config, the data, the model or the run folder cannot be used as given."""

    status = 2


class RunError(SamestepError):
    """The run started and could not go on."""


class LostPeer(RunError):
    """Another rank is gone. Its own error, or the launcher, has the cause."""


class Hang(RunError):
    """A user's function did not return in time. Threads that it started may still be running."""


class RanksDisagree(RunError):
    """Two ranks of a bitwise run computed different bits from the same inputs."""


class Interrupted(RunError):
    """A signal stopped the run, after a checkpoint was saved."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.status = 128 + signal_number

    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of the traceback."""
        return [str(self)]


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A suffix for an error message that suggests the closest choice. Empty if none is close."""
    nearest = difflib.get_close_matches(str(word).lower(), list(choices), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def brief(value: object, limit: int = 60) -> str:
    """The repr of a value, shortened for an error message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def counted(number: int, noun: str) -> str:
    """Such as "1 step" and "2 steps"."""
    return f"{number} {noun}{'s' * (number != 1)}"


def first_line(error: BaseException) -> str:
    """The first line of a library's error message, without the advice that follows it."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]


def why_unwritten(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full ({error.strerror})"
    return first_line(error)


@contextmanager
def reraise_as(kind: type[Exception], problem: str, *caught: type[Exception], advice: str = "") -> Iterator[None]:
    """Turn the `caught` errors into a `kind` that says "PROBLEM: CAUSE", followed by `advice`."""
    try:
        yield
    except caught as error:
        raise kind(f"{problem}: {why_unwritten(error)}{advice}") from None


def some(names: Iterable[str], limit: int = 4) -> str:
    """Join the first few names, and count the rest."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
