"""Log output. Messages go to standard error, and to the run's train.log once the run folder exists."""

import logging
import os
import sys
import textwrap
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from rich.console import Console

_HUB_TOKEN_ADVICE = "unauthenticated requests"
_VERBOSITIES = {"transformers": "TRANSFORMERS_VERBOSITY", "huggingface_hub": "HF_HUB_VERBOSITY"}
_NOISE = {"torchao": ("Failed to load", "Skipping import of cpp"), "torch.utils._pytree": ("register_constant",)}


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


#: Shared by messages and progress bars, so that a message appears above a live bar and not through it.
#: A notebook gets standard output, because it shows standard error in red.
terminal = Console(stderr=not in_notebook(), force_jupyter=False, markup=False, highlight=False, emoji=False)


class Messages(logging.Handler):
    def __init__(self, is_rank0: bool) -> None:
        super().__init__(logging.INFO if is_rank0 else logging.CRITICAL)
        self.chosen: dict[str, Any] = {}  # the resolved values of `auto` settings
        self._is_rank0 = is_rank0
        self._file: Path | None = None
        self._pending_lines: list[str] = []
        self._library_warnings: dict[str, None] = {}  # an ordered set
        self._said_once: set[str] = set()
        self._mentioned_log_file = False

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = ("warning: " if warning else "") + record.getMessage()
        if getattr(record, "once", False):
            if text in self._said_once:
                return
            self._said_once.add(text)
        if not getattr(record, "file_only", False):
            live = is_live()
            style = "yellow" if live and warning else None
            terminal.print(_wrapped(text) if live else text, style=style, soft_wrap=True)
        self._log_to_file(text)

    def copy_to(self, file: Path, is_lost: Callable[[], bool]) -> None:
        """Append all messages to `file`, beginning with those logged so far, until its folder `is_lost`."""
        self._file, self._is_lost = file if self._is_rank0 else None, is_lost
        self._flush()

    def note_failure(self, error: Exception) -> None:
        """Write an error to the log file only. The code that catches it prints it."""
        self._log_to_file(f"stopped: {error}")

    def add_library_warning(self, text: str) -> None:
        """Write a library's warning to the log file. If no file is ever opened, it is printed at the end."""
        if text not in self._library_warnings:
            self._library_warnings[text] = None
            self._log_to_file(text)

    def show_library_warnings(self) -> None:
        for text in self._library_warnings if self._is_rank0 and self._file is None else ():
            terminal.print(text, soft_wrap=True)

    def _log_to_file(self, text: str) -> None:
        with self.lock or nullcontext():  # trackers log from their own threads
            self._pending_lines.append(text + "\n")
            self._flush()

    def _flush(self) -> None:
        if self._file is not None and not self._is_lost():
            from_transformers = any(_HUB_TOKEN_ADVICE not in text for text in list(self._library_warnings))
            if from_transformers and not self._mentioned_log_file:
                self._mentioned_log_file = True
                terminal.print(f"Warnings from transformers are in {self._file.name}", soft_wrap=True)
            # If the disk is full, keep the lines. The next metric or checkpoint write reports the error.
            with suppress(OSError):
                lines = list(self._pending_lines)
                with self._file.open("a", encoding="utf-8") as stream:
                    stream.writelines(lines)
                del self._pending_lines[: len(lines)]


@contextmanager
def messages(is_rank0: bool = True) -> Iterator[Messages]:
    """Show samestep's messages inside the block. In a distributed job, only rank 0 shows them."""
    logger, handler = logging.getLogger("samestep"), Messages(is_rank0)
    before = logger.level, logger.propagate, logger.handlers
    logger.setLevel(logging.INFO)
    logger.propagate, logger.handlers = False, [handler]
    try:
        with _redirect_library_warnings(handler.add_library_warning):
            yield handler
    finally:
        handler.show_library_warnings()
        logger.setLevel(before[0])
        logger.propagate, logger.handlers = before[1:]


@contextmanager
def _redirect_library_warnings(add_library_warning: Callable[[str], None]) -> Iterator[None]:
    """Keep Hugging Face's advice off the terminal unless its verbosity is set. Retries stay, to explain a wait."""

    def is_shown(record: logging.LogRecord) -> bool:
        text = f"{record.name}: {record.getMessage()}"
        is_advice = record.levelno == logging.WARNING and (text.startswith("transformers") or _HUB_TOKEN_ADVICE in text)
        if is_advice:
            add_library_warning(text)
        return not is_advice

    libraries = [name for name, variable in _VERBOSITIES.items() if variable not in os.environ]
    with ExitStack() as stack:
        for handler in (handler for name in libraries for handler in logging.getLogger(name).handlers):
            handler.addFilter(is_shown)
            stack.callback(handler.removeFilter, is_shown)
        yield


def record_auto_values(values: Mapping[str, Any]) -> None:
    """Report the values that `auto` settings resolved to, by dotted key, for the start-up summary."""
    for handler in logging.getLogger("samestep").handlers:
        if isinstance(handler, Messages):
            handler.chosen |= values


def quiet_imports() -> None:
    """Silence import-time warnings. transformers imports torchao, which warns about kernels that no run needs."""
    for name in _NOISE:
        logging.getLogger(name).addFilter(_is_not_noise)
    warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's, in a notebook without widgets


def _is_not_noise(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in _NOISE[record.name])


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence transformers' progress bars and warnings, for callers that check and report the outcome themselves."""
    from transformers.utils import logging as hf_logging

    verbosity, bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        hf_logging.disable_progress_bar()
        try:
            yield
        finally:
            hf_logging.set_verbosity(verbosity)
            if bars:
                hf_logging.enable_progress_bar()


def is_live() -> bool:
    """Whether progress bars can be drawn. Under srun, a pseudo-terminal's output may end up in a file."""
    is_watched = os.environ.get("RANK", "0") == "0" and "SLURM_JOB_ID" not in os.environ
    return is_watched and sys.stderr.isatty() and terminal.is_interactive


def progress_logger(log: logging.Logger) -> Callable[[str], None]:
    """A function that logs the progress of long work, at most every 30 seconds."""
    logged_at = time.monotonic()

    def report(message: str) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at > 30:
            logged_at = time.monotonic()
            log.info(message)

    return report


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours // 24:,}d {hours % 24}h" if hours >= 48 else f"{hours}:{minutes:02}:{seconds:02}"


def _wrapped(text: str) -> str:
    """Wrap at spaces only. Indented lines are not wrapped, because they may be commands to copy."""
    wrapper = textwrap.TextWrapper(
        terminal.width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(line if line.startswith(" ") else wrapper.fill(line) for line in text.split("\n"))
