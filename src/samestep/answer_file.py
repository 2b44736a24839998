"""Answering every record of a data file, for `samestep generate --input`.

Records are answered in groups, and each group's lines are appended to the output. A hidden file beside the output says
which model, input and settings made it, so that a killed command can go on, and no other can add to it.
"""

import base64
import hashlib
import json
import logging
import os
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from samestep.callbacks.bars import make_bar
from samestep.config import Config, schema
from samestep.console import clock
from samestep.data.examples import BadRecord
from samestep.data.formats import column_key
from samestep.data.locations import TOKEN_KINDS, File
from samestep.data.prompts import ANSWER_ROLES, Prompt, TemplateUse
from samestep.data.readers import read_records
from samestep.data.readers.base import Record, Request
from samestep.data.source_files import SourceFiles
from samestep.devices import planned_as
from samestep.distributed import World
from samestep.errors import InputError, RunError, some, why_unwritten
from samestep.inference import sampling_for
from samestep.modalities.media_index import MediaIndex
from samestep.models.hub import is_folder, pinned
from samestep.trainer.loading import Loaded, load, locate
from samestep.types import Sampling

log = logging.getLogger(__name__)

FIELD = "generated"
_FORMAT = 1
_RECORDS_PER_RANK = {"cuda": 2048, "mps": 128, "cpu": 64}  # in one group, which is the most work that a kill loses
_MODEL_FILES = ("*.safetensors", "*.bin", "*config.json", "tokenizer.json", "*.jinja")


@dataclass(frozen=True)
class Options:
    max_new_tokens: int
    temperature: float | None  # None stands for the default, which is 0 if the input has audio
    raw: bool = False
    trust_remote_code: bool = False


def answer_file(run_or_model: str, source: str, output: Path, config: Config, options: Options) -> None:
    """Every rank calls this. `config` has the seed, the layout, and the keys of `data` that say how to read."""
    world = World.join(config.layout.device)
    files = SourceFiles.of(schema.Source(path=source), config.data, "train")
    for file in files.files:
        if file.kind in TOKEN_KINDS:
            raise InputError(f"{file} holds bare token ids, and --input needs records")
    with ExitStack() as stack:
        writer = _Output(output)
        world.on_rank0(lambda: stack.enter_context(writer.claimed()))
        media = world.on_rank0(lambda: _has_media(files))
        settings: dict[str, Any] = {"layout": config.layout, "trust_remote_code": options.trust_remote_code}
        setup = stack.enter_context(load(run_or_model, world, config.seed, media=media, **settings))
        if setup.modality.model.tokenizer is None:
            raise InputError(f"{run_or_model} has no tokenizer, so it cannot be given text")
        records = _Input(setup, files, options.raw)
        total, digest, has_audio = world.on_rank0(records.check)
        sampling = _sampling(setup, options, has_audio)
        identity = {
            "model": setup.checkpoint.digest if setup.checkpoint else _identity_of(run_or_model, world),
            "input": digest,
            "--max-new-tokens": sampling.max_new_tokens,
            "--temperature": sampling.temperature,
            "--seed": config.seed if sampling.temperature else None,
        }
        done = world.on_rank0(lambda: writer.resume(identity))
        if done >= total:
            return log.info(f"{output} has all {total:,} answers already")
        if done:
            log.info(f"{output} has {done:,} of {total:,} answers, and gets the rest")
        _answer(setup, records, sampling, writer, done, total)


def _answer(setup: Loaded, records: "_Input", sampling: Sampling, writer: "_Output", done: int, total: int) -> None:
    world, engine = setup.engine.world, setup.engine
    size, began, first, cut_off = (
        _RECORDS_PER_RANK[planned_as(world.device.type)] * world.size,
        time.monotonic(),
        done,
        0,
    )
    start = done - done % size  # The groups stay the same, since rounding depends on a prompt's neighbors.
    with closing(make_bar()) as bar, closing(records.read()) as remaining:
        bar.show(done, total, "")
        next(islice(remaining, start, start), None)
        while group := list(islice(remaining, size)):
            prompts = {row: prompt for row, entry in enumerate(group, start) if (prompt := records.prompt(*entry))}
            requests = [replace(prompt.request, row=row) for row, prompt in prompts.items()]
            results = engine.generate(setup.modality.completed_requests(engine, requests), sampling)
            completions = {row: completion for row, (completion,) in zip(prompts, results, strict=True)}
            lines = [
                _line(record.value, sampling.text(completions[row]) if row in completions else None)
                for row, (_, record) in enumerate(group, start)
                if row >= done
            ]
            world.on_rank0(lambda: writer.append(lines))  # noqa: B023
            cut_off += sum(not completion.stopped for row, completion in completions.items() if row >= done)
            start = done = start + len(group)
            left = f"{clock((time.monotonic() - began) / (done - first) * (total - done))} left"
            bar.show(done, total, left)
            if not bar.is_drawn and done < total:
                log.info(f"{done:,} of {total:,} records  {left}")
    if cut_off:
        log.warning(f"{cut_off:,} of {total - first:,} answers are cut off; see --max-new-tokens")
    log.info(f"Wrote {total:,} records to {writer.path}")


class _Input:
    def __init__(self, setup: Loaded, source: SourceFiles, raw: bool) -> None:
        self._modality, self._source = setup.modality, source
        self._format = setup.modality.prompt_format(setup.checkpoint)
        self._template: TemplateUse = (
            "never" if raw else "always" if self._format.is_chat(setup.modality.model.tokenizer) else "chats"
        )
        kwargs = self._format.chat_template_kwargs | dict(source.reading.chat_template_kwargs)
        self._reading = replace(source.reading, chat_template_kwargs=kwargs)
        data = setup.checkpoint.metadata["config"]["data"] if setup.checkpoint else {}
        sources = [
            *(data.get("train") or ()),
            *(entry for stage in data.get("stages") or () for entry in stage["train"]),
        ]
        self._trained_columns = list(filter(None, (entry.get("columns") for entry in (*sources, data))))

    def read(self, notes: bool = False) -> Generator[tuple[File, Record]]:
        for file in self._source.files:
            note = (lambda text: log.warning(f"{file}: {text}")) if notes else (lambda text: None)  # noqa: B023
            with closing(read_records(Request(file, self._reading, note))) as records:
                yield from ((file, record) for record in records)

    def prompt(self, file: File, record: Record) -> Prompt | None:
        """None for a bad record that is to be skipped."""
        try:
            if isinstance(record.value, Mapping) and FIELD in record.value:
                raise BadRecord(f"it has a column {FIELD} already, which the answer would replace; rename that")
            reading = replace(self._reading, columns=self._reading.columns or self._columns_for(record.value))
            return self._modality.prompt(file, record, reading, needs_answer=False, template=self._template)
        except BadRecord as error:
            if self._reading.bad_records == "skip":
                return None
            raise file.bad(record.line, error) from None

    def check(self) -> tuple[int, str, bool]:
        """Find bad records before any is answered. Returns the number of records, their hash, and if any has audio."""
        digest, total, skipped, has_audio = hashlib.sha256(), 0, [], False
        for file, record in self.read(notes=True):
            if (prompt := self.prompt(file, record)) is None:
                skipped.append(record.line)
            digest.update(_line(record.value, repr(prompt and list(prompt.request.prompt))))
            total, has_audio = total + 1, has_audio or bool(prompt and prompt.is_audio)
        if total == len(skipped):
            raise InputError(f"{some(map(str, self._source.files))} has no record to answer")
        if skipped:
            log.warning(
                f"{len(skipped):,} bad records get null as their answer, on the lines {some(map(str, skipped))}"
            )
        return total, digest.hexdigest(), has_audio

    def _columns_for(self, record: Any) -> Mapping[str, str]:
        """The `data.columns` that the run was trained with, if the record has those of the prompt."""
        names = set(map(column_key, record)) if isinstance(record, Mapping) else set()
        for trained in self._trained_columns:
            columns = {role: name for role, name in trained.items() if role != "label"}
            answer_roles = (*ANSWER_ROLES, "text") if columns.keys() & {"audio", "images"} else ANSWER_ROLES
            if all(column_key(name) in names for role, name in columns.items() if role not in answer_roles):
                return columns
        return {}


class _Output:
    """Only rank 0 uses it."""

    def __init__(self, path: Path) -> None:
        self.path, self._marker = path, path.with_name(f".{path.name}.samestep")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self._writing():
            if self.path.exists() and self.path.stat().st_size and not self._marker.exists():
                raise InputError(f"{self.path} exists, and samestep generate did not write it; give another --to")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(f"{self._marker}.lock")
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise InputError(f"another command is writing {self.path}") from None
        try:
            yield
        finally:
            lock.release()

    def resume(self, identity: dict[str, Any]) -> int:
        """The number of complete lines. An incomplete last line is removed."""
        with self._writing(), self.path.open("ab+") as stream:
            stream.seek(0)
            lines = size = 0
            for line in (line for line in stream if line.endswith(b"\n")):
                lines, size = lines + 1, size + len(line)
            if not lines:
                with self._marker.open("w") as marker:
                    json.dump({"format": _FORMAT} | identity, marker)
                    marker.flush()
                    os.fsync(marker.fileno())
            elif other := self._differences({"format": _FORMAT} | identity):
                raise InputError(
                    f"{self.path} has answers that were made with another {' and '.join(other)}; "
                    "delete it, or give another --to"
                )
            stream.truncate(size)
        return lines

    def append(self, lines: list[bytes]) -> None:
        with self._writing(), self.path.open("ab") as stream:
            stream.writelines(lines)
            stream.flush()
            os.fsync(stream.fileno())

    def _differences(self, identity: dict[str, Any]) -> list[str]:
        try:
            stored = dict(json.loads(self._marker.read_text()))
        except (ValueError, TypeError):
            raise InputError(f"{self._marker} is damaged; delete {self.path}, or give another --to") from None
        return [key for key, value in identity.items() if stored.get(key) != value]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {why_unwritten(error)}") from None


def _has_media(source: SourceFiles) -> bool:
    """Media columns are left out if `data.columns` names only others, as in training."""
    kinds, columns = MediaIndex(source).kinds, source.reading.columns
    return bool(kinds.in_messages or (kinds.in_columns and (not columns or columns.keys() & {"images", "audio"})))


def _sampling(setup: Loaded, options: Options, has_audio: bool) -> Sampling:
    modality, prompt_format = setup.modality, setup.modality.prompt_format(setup.checkpoint)
    prompt_format = replace(prompt_format, plain_text=True) if options.raw else prompt_format
    return sampling_for(modality, prompt_format, options.max_new_tokens, options.temperature, has_audio)


def _identity_of(run_or_model: str, world: World) -> str:
    """A checkpoint has a digest. Other models are known by their files' versions, which is quicker than hashing."""
    name, checkpoint = locate(run_or_model, world)
    if checkpoint:
        return checkpoint.digest
    if not is_folder(name):
        return pinned(name)
    files = sorted(file for pattern in _MODEL_FILES for file in Path(name).glob(pattern))
    versions = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(versions).encode()).hexdigest()[:32]


def _line(record: Any, answer: str | None) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return base64.b64encode(value).decode()
        return value.tolist() if hasattr(value, "tolist") else str(value)

    columns = record if isinstance(record, dict) else {} if isinstance(record, BadRecord) else {"text": record}
    text = json.dumps(columns | {FIELD: answer}, ensure_ascii=False, default=plain)
    for separator in "\x85\u2028\u2029":  # Many readers would end the line there.
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"
