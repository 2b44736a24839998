"""Dealing a step's rows to passes, and decoding their media ahead of the step."""

import copy
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.data.collate import collate
from samestep.data.items import in_workers
from samestep.data.loader import evaluation_rows
from samestep.data.rows import Rows
from samestep.data.sampler import Sampler
from samestep.data.token_dataset import Document
from samestep.distributed import World
from samestep.engine.own_step import Passes
from samestep.errors import InputError
from samestep.modalities.audio.augment import spec_augment
from samestep.modalities.processor.dataset import AUDIO, UNANSWERED, MediaDataset
from samestep.modalities.processor.datasets import MediaDatasets
from samestep.modalities.processor.records import FAULTS, cause_of
from samestep.modalities.text import held_out
from samestep.models.processor import Processor, per_token
from samestep.schedule import derive_seed
from samestep.types import Batch, Progress, StepData

_TOKENS_PER_PASS, _ROWS_PER_PASS = 2048, 8
_EVAL_ROWS_PER_RANK, _STEPS_AHEAD = 16, 2


@dataclass(frozen=True)
class MediaPass:
    batch: Batch
    inputs: dict[str, Tensor]  # of the model's forward
    answers_audio: bool  # whether each row has clips, and its last answer comes after them


class _Row(NamedTuple):
    """A document as numbers, which a worker can be sent."""

    kinds: int
    length: int
    corpus: int
    record: int
    start: int
    source: int
    position: int | None  # in the run, which seeds its augmentation; none in an evaluation


@dataclass(frozen=True)
class _Job:
    passes: list[Any]  # this rank's: lists of rows, and once loaded (MediaPass, rows)
    most_passes: int = 0  # of any rank
    progress: Progress = field(default_factory=Progress)
    counts: dict[str, int] = field(default_factory=dict)
    failure: InputError | None = None


class MediaFeeds:
    """See `modalities.whole_rig.Feeding`."""

    def __init__(self, inputs: MediaDatasets, world: World) -> None:
        self._inputs, self._world, layout = inputs, world, inputs.config.layout
        rows, tokens = layout.micro_batch_rows, layout.micro_batch_tokens
        # Either key by itself lifts the other's default.
        self.most_rows = rows if rows != "auto" else _ROWS_PER_PASS if tokens == "auto" else tokens
        self.most_tokens = tokens if tokens != "auto" else _TOKENS_PER_PASS if rows == "auto" else rows * inputs.seq_len

    def training(self, course: Sampler, start: Progress) -> Generator[StepData]:
        def jobs(progress: Progress) -> Iterator[_Job]:
            while progress.step < timeline.total_steps:
                first, (rows, progress) = progress.rows, course.step(progress, timeline.next_rows(progress))
                tokens: Counter[int] = Counter()
                for (document,) in rows:
                    tokens[document.source] += document.length
                counts = {"rows": len(rows), "tokens": tokens.total()}
                if len(course.sources) > 1:
                    counts |= {f"tokens/{source.name}": tokens[at] for at, source in enumerate(course.sources)}
                dp_size = self._deal([self._row(document, at) for at, (document,) in enumerate(rows, start=first)])
                yield _Job(dp_size[self._world.rank], max(map(len, dp_size)), progress, counts)

        timeline = course.timeline
        with closing(self._loaded(jobs(start))) as loaded:
            for job in loaded:
                yield StepData(job.passes + [None] * (job.most_passes - len(job.passes)), job.progress, job.counts)

    def held_out(self, split: str) -> Iterator[tuple[str, Generator[Passes]]]:
        sets, max_rows = held_out(self._inputs, split)
        for name, parts in sets.items():
            yield name, self._evaluation(parts, max_rows)

    def _evaluation(self, parts: Sequence[Rows], max_rows: int | None) -> Generator[Passes]:
        rows = (self._row(document, None) for (document,) in evaluation_rows(parts, max_rows))
        groups = iter(lambda: list(islice(rows, _EVAL_ROWS_PER_RANK * self._world.size)), [])
        with closing(self._loaded(_Job(self._deal(group)[self._world.rank]) for group in groups)) as loaded:
            yield from (each.passes for each in loaded)

    def _row(self, document: Document, position: int | None) -> _Row:
        number, corpus = next((at, each) for at, each in enumerate(self._inputs.corpora) if each is document.store)
        record = corpus.record_of(document)
        return _Row(
            int(corpus.kinds[record]), document.length, number, record, document.start, document.source, position
        )

    def _deal(self, rows: list[_Row]) -> list[list[list[_Row]]]:
        """Each rank's passes. The rows of one have the same kinds of media, since not every processor mixes them."""
        rows = sorted(rows, key=lambda row: (-row.kinds, -row.length))
        dp_size: list[list[list[_Row]]] = [[] for _ in range(self._world.size)]
        for at, row in enumerate(rows):
            dp_rank = dp_size[at % len(dp_size)]
            first, count = (dp_rank[-1][0], len(dp_rank[-1]) + 1) if dp_rank else (None, 0)
            if first and first.kinds == row.kinds and count <= min(self.most_rows, self.most_tokens // first.length):
                dp_rank[-1].append(row)
            else:
                dp_rank.append([row])
        return dp_size

    def _loaded(self, jobs: Iterator[_Job]) -> Generator[_Job]:
        """A file that fails on one rank ends the job on all."""
        config = self._inputs.config
        # A tokenizer keeps the padding that it was last asked for, and cannot serve two threads at once.
        processor = Processor(copy.deepcopy(self._inputs.processor.inner))
        loading = _Loading(self._inputs.corpora, processor, config.data.audio, config.seed)
        workers = config.layout.loader_workers
        with closing(in_workers(loading, jobs, workers) if workers else _in_a_thread(loading, jobs)) as loaded:
            for job in loaded:
                self._world.on_all_ranks(lambda: _raise(job.failure))  # noqa: B023
                yield job


def _raise(failure: InputError | None) -> None:
    if failure is not None:
        raise failure


def _in_a_thread(loading: "_Loading", jobs: Iterator[_Job]) -> Generator[_Job]:
    thread, coming = ThreadPoolExecutor(1, "samestep-media"), deque[Any]()
    try:
        for job in jobs:
            coming.append(thread.submit(loading.__getitem__, job))
            if len(coming) > _STEPS_AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        thread.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class _Loading:
    corpora: Sequence[MediaDataset]
    processor: Processor
    audio: Any
    seed: int

    def __getitem__(self, job: _Job) -> _Job:
        try:
            return replace(job, passes=[(self._pass(rows), len(rows)) for rows in job.passes])
        except InputError as error:
            return replace(job, failure=InputError(str(error)))

    def _pass(self, rows: list[_Row]) -> MediaPass:
        documents = [Document(row.start, row.length, self.corpora[row.corpus]).read() for row in rows]
        batch, processor = collate(documents, "padded", [row.source for row in rows]), self.processor
        ids = batch.input_ids.masked_fill(~batch.attention_mask, processor.tokenizer.pad_token_id)
        text = {"input_ids": ids, "attention_mask": batch.attention_mask.long()}
        if not rows[0].kinds:
            return MediaPass(batch, dict.fromkeys(self._token_types, torch.zeros_like(ids)) | text, answers_audio=False)
        texts, images, clips = zip(*map(self._decoded, rows), strict=True)
        inputs = processor(texts, images, [samples for each in clips for samples in each])
        if self.audio.spec_augment and rows[0].position is not None and rows[0].kinds & AUDIO:
            self._mask(inputs["input_features"], rows, clips)
        if processor.is_whisper:
            return MediaPass(batch, inputs | {"decoder_input_ids": ids}, answers_audio=True)
        for row, made, stored in zip(rows, inputs["input_ids"], ids, strict=True):
            if not torch.equal(made[: row.length], stored[: row.length]):
                cause = "its media give other tokens than when the data was prepared; has a file changed?"
                raise self.corpora[row.corpus].bad_record(row.record, cause)
        inputs |= {name: inputs[name][:, : ids.shape[1]] for name in per_token(inputs)}  # rows may have been cut
        return MediaPass(batch, inputs | text, rows[0].kinds & (AUDIO | UNANSWERED) == AUDIO)

    def _decoded(self, row: _Row) -> tuple[str, list[Any], list[np.ndarray]]:
        corpus, speeds = self.corpora[row.corpus], self.audio.speeds
        source, manifest = corpus.source(row.record), corpus.files[corpus.origins[row.record, 0]]
        speed = 1.0 if row.position is None else speeds[derive_seed(self.seed, "speed", row.position) % len(speeds)]
        try:
            images = [medium.image(manifest) for medium in source.media if medium.kind == "image"]
            clips = [medium.clip(manifest) for medium in source.media if medium.kind == "audio"]
            return source.text, images, [clip.samples(self.processor.rate, speed) for clip in clips]
        except FAULTS as fault:
            raise corpus.bad_record(row.record, cause_of(fault)) from None

    def _mask(self, features: Tensor, rows: list[_Row], clips: Sequence[list[np.ndarray]]) -> None:
        """Only the frames of the clip itself, and not the silence that fills it up."""
        extractor: Any = self.processor.extractor
        heard = [(row, at, samples) for row, each in zip(rows, clips, strict=True) for at, samples in enumerate(each)]
        for frames, (row, at, samples) in zip(features, heard, strict=True):
            own = frames[:, : -(-len(samples) // extractor.hop_length)].T
            seed = derive_seed(self.seed, "masks", row.position or 0, at)
            own.copy_(torch.from_numpy(spec_augment(own.numpy(), self.audio.spec_augment, seed)))

    @cached_property
    def _token_types(self) -> list[str]:
        """Some models want to be told that no token is an image's."""
        return [name for name in self.processor(["a"], [], []) if name.endswith("token_type_ids")]
