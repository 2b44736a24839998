"""Steps, made ahead of time on a background thread. Each carries the progress that it leads to."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch

from samestep.data.collate import collate
from samestep.data.microbatch import deal
from samestep.data.permutation import permute
from samestep.data.rows import Rows
from samestep.data.sampler import Sampler
from samestep.data.token_dataset import Document
from samestep.distributed import World
from samestep.schedule import derive_seed
from samestep.types import Batch, BatchFormat, Progress, StepData

_STEPS_AHEAD = 2
_EVAL_ROWS_PER_RANK = 64


@dataclass(frozen=True)
class BatchingConfig:
    """What the layout asks of a step's passes."""

    dp_rank: int  # ranks that run a pass together get the same hand
    dp_size: int
    count_multiple: int = 1
    pair_cost: float = 0.0
    token_multiple: int = 1
    longest_document: int = 2
    divide: Callable[[Batch], Batch] = lambda batch: batch


def evaluation_rows(parts: Sequence[Rows], max_rows: int | None) -> Iterator[list[Document]]:
    """Every row once, or the same sample of `max_rows` each time."""
    firsts = np.cumsum([0, *map(len, parts)])
    size = int(firsts[-1])
    chosen = np.arange(min(size, max_rows or size))
    if len(chosen) < size:
        chosen = np.sort(permute(chosen, size, derive_seed("evaluation")))
    owners = firsts.searchsorted(chosen, side="right") - 1
    return (parts[owner].documents(row - firsts[owner]) for row, owner in zip(chosen, owners, strict=True))


@dataclass
class Loader:
    world: World
    form: BatchFormat
    micro_batch_tokens: int  # may fall during a run
    dealing: BatchingConfig = None  # type: ignore[assignment]  # by default, each rank has a hand of its own
    #: Adds to a collated pass what its documents hold beside tokens. Its fillers come after them.
    complete: Callable[[Batch, Sequence[Document]], Batch] = lambda batch, documents: batch
    whole_rows: bool = False  # whether the objective needs a row's documents side by side in one pass

    def __post_init__(self) -> None:
        self.dealing = self.dealing or BatchingConfig(self.world.rank, self.world.size)

    def training(self, plan: Sampler, start: Progress) -> Generator[StepData]:
        timeline = plan.timeline

        def steps(progress: Progress) -> Iterator[StepData]:
            while progress.step < timeline.total_steps:
                rows, progress = plan.step(progress, timeline.next_rows(progress))
                tokens: Counter[int] = Counter()
                for row in rows:
                    tokens[row[0].source] += sum(document.length for document in row)
                counts = {"rows": len(rows), "tokens": tokens.total()}
                if len(plan.sources) > 1:
                    counts |= {f"tokens/{source.name}": tokens[at] for at, source in enumerate(plan.sources)}
                pairs = sum(document.length * (document.length + 1) // 2 for row in rows for document in row)
                again = partial(self._dealt_again, rows, self.micro_batch_tokens)
                yield StepData(self.batches(rows), progress, counts, pairs, again)

        plan.seek(start)
        return self._ahead(steps(start))

    def evaluation(self, parts: Sequence[Rows], max_rows: int | None) -> Generator[StepData]:
        rows = evaluation_rows(parts, max_rows)
        groups = iter(lambda: list(islice(rows, _EVAL_ROWS_PER_RANK * self.dealing.dp_size)), [])
        return self._ahead(StepData(self.batches(group)) for group in groups)

    def batch(self, documents: Sequence[tuple[np.ndarray, np.ndarray]], sources: Sequence[int] = ()) -> Batch:
        return self.ready(self.collated(documents, sources))

    def collated(self, documents: Sequence[tuple[np.ndarray, np.ndarray]], sources: Sequence[int] = ()) -> Batch:
        how = self.dealing
        return collate(documents, self.form, sources, multiple=how.token_multiple, longest=how.longest_document)

    def ready(self, batch: Batch) -> Batch:
        batch = self.dealing.divide(batch) if self.form == "packed" else batch
        return batch.map(torch.Tensor.pin_memory) if self.world.device.type == "cuda" else batch

    def batches(self, rows: list[list[Document]]) -> list[Batch]:
        how = self.dealing
        dp_size = deal(
            rows, how.dp_size, self.micro_batch_tokens, self.form, how.count_multiple, how.pair_cost, self.whole_rows
        )
        return [
            self.ready(self.complete(self.collated([d.read() for d in each], [d.source for d in each]), each))
            for each in dp_size[how.dp_rank]
        ]

    def _dealt_again(self, rows: list[list[Document]], dealt_for: int) -> list[Batch] | None:
        return None if dealt_for == self.micro_batch_tokens else self.batches(rows)

    def _ahead(self, steps: Iterator[StepData]) -> Generator[StepData]:
        with ThreadPoolExecutor(1, "samestep-loader", self._use_device) as thread:
            coming = deque(thread.submit(next, steps, None) for _ in range(_STEPS_AHEAD))
            while (step := coming.popleft().result()) is not None:
                coming.append(thread.submit(next, steps, None))
                yield step

    def _use_device(self) -> None:
        if self.world.device.type == "cuda":  # or pinning would open a context on GPU 0 from every rank
            torch.cuda.set_device(self.world.device)
