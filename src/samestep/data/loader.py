"""The loader: it splits each step's rows into micro-batches, collates this rank's, and prefetches them."""

import logging
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import tee
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from samestep.data import prefetch
from samestep.data.collate import collate
from samestep.data.microbatch import BatchingConfig, split_step
from samestep.data.randomness import preserved_rng
from samestep.data.steps import StepRows
from samestep.devices import is_gpu
from samestep.distributed import World
from samestep.errors import InputError
from samestep.types import Batch, StepData

log = logging.getLogger(__name__)


class CollateJob(NamedTuple):
    """One micro-batch to collate."""

    documents: Sequence[Any]
    batching: BatchingConfig
    step: int = 0  # 0 in an evaluation
    number: int = 0  # among this rank's micro-batches of the step
    spare: Sequence[Any] = ()  # if there are no `documents`, the step's first, for a dummy that has to look real

    @property
    def place(self) -> tuple[int, int]:
        """What tells it from the step's other micro-batches, for a seed. In a bitwise run that is not the rank."""
        rank, ranks = self.batching.dp_rank, self.batching.dp_size
        return (0, self.number * ranks + rank) if self.batching.bitwise else (rank, self.number)


def collate_tokens(job: CollateJob) -> Batch:
    documents = job.documents
    return _collate([document.read() for document in documents], [d.source for d in documents], job.batching)


def collate_feedback(job: CollateJob) -> Batch:
    """With each document's label. A mismatched document has none, and only its log-probability is asked for."""
    labels = torch.tensor([document.annotation.get("label", False) for document in job.documents], dtype=torch.bool)
    return replace(collate_tokens(job), per_document={"label": labels})


@dataclass(frozen=True)
class Feed:
    """What a modality gives the loader: steps of rows, and how to turn rows into tensors."""

    steps: Callable[[], Iterator[StepRows]]
    collate: Callable[[CollateJob], Any] = collate_tokens
    by_rows: bool = False  # see `split_by_rows`
    workers: int = 0  # processes. Without any, a background thread collates
    #: A user's dataset and collate function draw from the global random generators, so they cannot share a process
    #: with training on another thread. An iterable is read by one worker, or its order would depend on their number.
    user_dataset: Literal["map", "iterable"] | None = None


class _Split(NamedTuple):
    rows: StepRows
    jobs: list[CollateJob]  # this rank's
    most_jobs: int  # of any rank
    batching: BatchingConfig


@dataclass
class Loader:
    world: World
    batching: BatchingConfig  # its micro-batch size may fall during a run
    #: Adds this rank's `part` to a packed micro-batch.
    shard: Callable[[Batch], Batch] = lambda batch: batch
    prefetch_steps: int = 2
    # After the size has fallen, the training thread collates too, and a tokenizer serves one thread at a time.
    _collating: threading.Lock = field(default_factory=threading.Lock)
    _has_warned: bool = False  # of idle ranks

    def steps(self, feed: Feed) -> Generator[StepData]:
        """Every rank takes every step."""
        tokens_seen = None
        with closing(self._prefetched(feed)) as loaded:
            while True:
                with preserved_rng(enabled=bool(feed.user_dataset)):
                    split, batches = next(loaded, (None, []))
                if split is None:
                    return
                batches, rows = self._checked(feed, batches), split.rows
                if rows.counts and "tokens" not in rows.counts:  # a user's items have tokens only once collated
                    local = torch.tensor(sum(batch.tokens for batch in batches), device="cpu")
                    tokens = int(self.world.all_reduce_sum(local))
                    tokens_seen = (rows.progress.tokens if tokens_seen is None else tokens_seen) + tokens
                    progress = replace(rows.progress, tokens=tokens_seen)
                    rows = replace(rows, progress=progress, counts={**rows.counts, "tokens": tokens})
                step = self._step(feed, split._replace(rows=rows), batches)
                yield step.split_again() if split.batching != self.batching and step.split_again else step

    def step(self, feed: Feed, rows: StepRows) -> StepData:
        """One step of these rows, collated on this thread."""
        split = self._split(feed, rows)
        with preserved_rng():
            return self._step(feed, split, self._checked(feed, self._load(feed, split)))

    def batch(self, documents: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
        """A micro-batch of documents that are given as (token ids, target weights)."""
        return self.finish(self.collate(documents))

    def collate(self, documents: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
        return _collate(documents, (), self.batching)

    def finish(self, batch: Any) -> Any:
        """Shard a collated micro-batch, and pin it so that copying it to the GPU does not block the host."""
        batch = self.shard(batch) if self.batching.format == "packed" else batch
        return batch.map(self.pinned) if is_gpu(self.world.device) else batch

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        can_pin = is_gpu(self.world.device) and tensor.is_cpu and tensor.layout == torch.strided
        return tensor.pin_memory() if can_pin else tensor

    def _prefetched(self, feed: Feed) -> Generator[tuple[_Split, Any]]:
        def splits() -> Iterator[_Split]:
            return (self._split(feed, rows) for rows in feed.steps())

        def without_rows() -> Iterator[tuple[_Split, Any]]:
            for split in splits():  # a user's items need not be picklable
                yield split._replace(rows=replace(split.rows, rows=()), jobs=[]), _collate_all(feed.collate, split.jobs)

        depth = self.prefetch_steps
        if not feed.workers:
            loaded = ((split, self._load(feed, split)) for split in splits())
            yield from loaded if feed.user_dataset else prefetch.in_thread(loaded, self.world.device, depth)
        elif feed.user_dataset == "iterable":
            with closing(prefetch.in_one_worker(without_rows, depth)) as results:
                yield from ((split, self._finish_all(batches)) for split, batches in results)
        else:
            kept, sent = tee(splits())
            work = partial(_collate_all, feed.collate), (split.jobs for split in sent), feed.workers
            with closing(prefetch.in_workers(*work, depth)) as collated:
                yield from zip(kept, map(self._finish_all, collated), strict=True)

    def _split(self, feed: Feed, rows: StepRows) -> _Split:
        batching = self.batching
        by_rank = split_step(rows.rows, batching, feed.by_rows)
        working = sum(any(batches) for batches in by_rank)
        if batching.bitwise and rows.progress.step and working < len(by_rank) and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Step {rows.progress.step} has micro-batches for only {working} of {len(by_rank)} ranks, so the "
                "others idle. A lower train.micro_batch_tokens or train.micro_batch_rows gives more, in another recipe"
            )
        local = enumerate(by_rank[batching.dp_rank])
        spare = rows.rows[0][:1] if rows.rows else ()
        jobs = [CollateJob(part, batching, rows.progress.step, number, () if part else spare) for number, part in local]
        return _Split(rows, jobs, max(1, *map(len, by_rank)), batching)

    def _load(self, feed: Feed, split: _Split) -> list[Any] | InputError:
        with self._collating:
            return self._finish_all(_collate_all(feed.collate, split.jobs))

    def _finish_all(self, batches: list[Any] | InputError) -> list[Any] | InputError:
        return batches if isinstance(batches, InputError) else list(map(self.finish, batches))

    def _checked(self, feed: Feed, loaded: list[Any] | InputError) -> list[Any]:
        def check() -> list[Any]:
            if isinstance(loaded, InputError):
                raise loaded
            return loaded

        # A media file or an item can fail on one rank alone, and all ranks have to stop with its message.
        return self.world.on_all_ranks(check) if feed.by_rows else check()

    def _step(self, feed: Feed, split: _Split, batches: list[Any]) -> StepData:
        rows, documents = split.rows, [job.documents for job in split.jobs]
        again = partial(self.step, feed, rows) if rows.rows else None
        step = StepData(batches, rows.progress, rows.counts, rows.attended_pairs, documents, split.most_jobs, again)
        return replace(step, rows=rows.rows)


def _collate(
    documents: Sequence[tuple[np.ndarray, np.ndarray]], sources: Sequence[int], batching: BatchingConfig
) -> Batch:
    multiple, longest = batching.token_multiple, batching.longest_document
    return collate(documents, batching.format, sources, multiple=multiple, longest=longest)


def _collate_all(function: Callable[[CollateJob], Any], jobs: list[CollateJob]) -> list[Any] | InputError:
    """Bad input is returned and not raised, because a DataLoader would put a traceback into its message."""
    try:
        return [function(job) for job in jobs]
    except InputError as error:
        return InputError(str(error))
