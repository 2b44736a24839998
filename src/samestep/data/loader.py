"""Steps, made ahead of time on a background thread. Each carries the progress that it leads to."""

from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from samestep.data.collate import collate
from samestep.data.deal import deal
from samestep.data.permutation import permute
from samestep.data.plan import Plan
from samestep.data.rows import Rows
from samestep.data.store import Document
from samestep.mesh import World
from samestep.schedule import derive_seed
from samestep.types import Batch, Form, Progress, StepData

_STEPS_AHEAD = 2
_EVAL_ROWS_PER_RANK = 64


@dataclass(frozen=True)
class Loader:
    world: World
    form: Form
    micro_batch_tokens: int

    def training(self, plan: Plan, start: Progress) -> Generator[StepData]:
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
                yield StepData(self._batches(rows), progress, counts, pairs)

        plan.seek(start)
        return self._ahead(steps(start))

    def evaluation(self, parts: Sequence[Rows], max_rows: int | None) -> Generator[StepData]:
        """Every row once, or the same sample of `max_rows` each time."""
        firsts = np.cumsum([0, *map(len, parts)])
        size = int(firsts[-1])
        chosen = np.arange(min(size, max_rows or size))
        if len(chosen) < size:
            chosen = np.sort(permute(chosen, size, derive_seed("evaluation")))
        owners = firsts.searchsorted(chosen, side="right") - 1
        rows = (parts[owner].documents(row - firsts[owner]) for row, owner in zip(chosen, owners, strict=True))
        groups = iter(lambda: list(islice(rows, _EVAL_ROWS_PER_RANK * self.world.size)), [])
        return self._ahead(StepData(self._batches(group)) for group in groups)

    def _batches(self, rows: list[list[Document]]) -> list[Batch]:
        hands = deal(rows, self.world.size, self.micro_batch_tokens, self.form)[self.world.rank]
        batches = [collate([d.read() for d in hand], self.form, [d.source for d in hand]) for hand in hands]
        return (
            [batch.map(torch.Tensor.pin_memory) for batch in batches] if self.world.device.type == "cuda" else batches
        )

    def _ahead(self, steps: Iterator[StepData]) -> Generator[StepData]:
        with ThreadPoolExecutor(1, "samestep-loader", self._use_device) as thread:
            coming = deque(thread.submit(next, steps, None) for _ in range(_STEPS_AHEAD))
            while (step := coming.popleft().result()) is not None:
                coming.append(thread.submit(next, steps, None))
                yield step

    def _use_device(self) -> None:
        if self.world.device.type == "cuda":  # or pinning would open a context on GPU 0 from every rank
            torch.cuda.set_device(self.world.device)
