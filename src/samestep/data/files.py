"""Which files a path, a folder or a glob stands for, and what they hold."""

import glob
import json
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from samestep.errors import InputError, some

log = logging.getLogger(__name__)

Records = Iterator[tuple[int, Any]]  # (line, record)

_SPACE = re.compile(r"[ \t\r\n]*")


def bad_input(file: Path, line: int, cause: object) -> InputError:
    return InputError(f"{file}, line {line}: {cause}")


def find_files(pattern: str) -> list[Path]:
    path, kinds = Path(pattern), ", ".join(_READERS)
    if path.is_file():  # first, since a real name may hold brackets
        if path.suffix.lower() not in _READERS:
            raise InputError(f"{path}: cannot read this kind of file; the kinds are {kinds}")
        return [path]
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    matches = glob.glob("**" if root == path else str(path.relative_to(root)), root_dir=root, recursive=True)
    found = sorted(file for match in matches if (file := root / match).is_file())
    if not found:
        raise InputError(f"{path}: {'the folder is empty' if root == path else 'no such file'}")
    readable = [file for file in found if file.suffix.lower() in _READERS]
    others = some(file.name for file in found if file.suffix.lower() not in _READERS)
    if not readable:
        raise InputError(f"{path}: cannot read {others}; the kinds of file are {kinds}")
    if others:
        log.warning("%s: only %s files are read, so not %s", path, kinds, others)
    return readable


def read_records(file: Path) -> Records:
    return _READERS[file.suffix.lower()](file)


def _decode(content: bytes, file: Path, first_line: int = 1) -> str:
    try:
        text = content.decode("utf-8")
    except UnicodeDecodeError as error:
        line = first_line + content.count(b"\n", 0, error.start)
        raise bad_input(file, line, "not UTF-8 text; save the file as UTF-8") from None
    return text.removeprefix("\ufeff")


def _parse(text: str, start: int, file: Path, first_line: int = 1) -> tuple[Any, int]:
    """The JSON value at `start`, and where the next thing after it begins."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise bad_input(file, first_line + error.lineno - 1, cause) from None
    except (RecursionError, ValueError):
        line = first_line + text.count("\n", 0, start)
        raise bad_input(file, line, "the JSON is nested too deeply, or a number is too long") from None
    return value, _skip_space(text, end)


def _skip_space(text: str, start: int) -> int:
    match = _SPACE.match(text, start)
    return match.end() if match else start


def _read_text(file: Path) -> Records:
    yield 1, {"text": _decode(file.read_bytes(), file).replace("\r\n", "\n")}


def _read_lines(file: Path) -> Records:
    with file.open("rb") as stream:
        for line, content in enumerate(stream, start=1):
            if text := _decode(content, file, line).strip():
                record, end = _parse(text, 0, file, line)
                if end < len(text):
                    raise bad_input(file, line, f"not valid JSON: more follows the record at column {end + 1}")
                yield line, record


def _read_json(file: Path) -> Records:
    """An array of records, or records one after the other. Parsed one by one, so that each has its line."""
    text = _decode(file.read_bytes(), file)
    at = _skip_space(text, 0)
    in_array = text.startswith("[", at)
    if in_array:
        at = _skip_space(text, at + 1)
    line, counted = 1, 0
    while at < len(text) and not (in_array and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        record, at = _parse(text, at, file)
        yield line, record
        if in_array and text.startswith(",", at):
            at = _skip_space(text, at + 1)
        elif in_array:
            break
    if in_array and text[at:].strip() != "]":
        cause = "not valid JSON: expected a comma, or one closing ] at the end of the file"
        raise bad_input(file, line + text.count("\n", counted, at), cause)


_READERS: dict[str, Callable[[Path], Records]] = {
    ".txt": _read_text,
    ".json": _read_json,
    ".jsonl": _read_lines,
    ".ndjson": _read_lines,
}
