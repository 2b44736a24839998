"""Steps, made ahead of time on a background thread. Nothing here has state that a checkpoint would need."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from samestep.data.collate import collate
from samestep.data.deal import deal
from samestep.data.order import Order, permute
from samestep.data.rows import Rows
from samestep.mesh import World
from samestep.schedule import Timeline, derive_seed
from samestep.types import Form, Progress, StepData

_STEPS_AHEAD = 2
_EVAL_ROWS_PER_RANK = 64


@dataclass(frozen=True)
class Loader:
    world: World
    form: Form
    micro_batch_tokens: int

    def training(self, rows: Rows, order: Order, timeline: Timeline, start: Progress) -> Generator[StepData]:
        def steps(progress: Progress) -> Iterator[StepData]:
            while progress.step < timeline.total_steps:
                step = self._step(rows, order.rows_at(progress.rows, timeline.next_rows(progress)))
                progress = timeline.advance(progress, step.rows, step.tokens)
                yield step

        return self._ahead(steps(start))

    def evaluation(self, rows: Rows, max_rows: int | None) -> Generator[StepData]:
        """Every row once, or the same sample of `max_rows` each time."""
        chosen = np.arange(min(len(rows), max_rows or len(rows)))
        if len(chosen) < len(rows):
            chosen = np.sort(permute(chosen, len(rows), derive_seed("evaluation")))
        size = _EVAL_ROWS_PER_RANK * self.world.size
        return self._ahead(self._step(rows, chosen[at : at + size]) for at in range(0, len(chosen), size))

    def _step(self, rows: Rows, chosen: np.ndarray) -> StepData:
        corpus, documents = rows.corpus, [rows[row] for row in chosen.tolist()]
        batches = []
        for hand in deal(documents, self.world.size, self.micro_batch_tokens, self.form)[self.world.rank]:
            batch = collate([(corpus.tokens[at : at + n], corpus.weights_of(at, n)) for at, n in hand], self.form)
            batches.append(batch.map(torch.Tensor.pin_memory) if self.world.device.type == "cuda" else batch)
        lengths = [document.length for row in documents for document in row]
        return StepData(batches, len(chosen), sum(lengths), sum(n * (n + 1) // 2 for n in lengths))

    def _ahead(self, steps: Iterator[StepData]) -> Generator[StepData]:
        with ThreadPoolExecutor(1, "samestep-loader", self._use_device) as thread:
            coming = deque(thread.submit(next, steps, None) for _ in range(_STEPS_AHEAD))
            while (step := coming.popleft().result()) is not None:
                coming.append(thread.submit(next, steps, None))
                yield step

    def _use_device(self) -> None:
        if self.world.device.type == "cuda":  # or pinning would open a context on GPU 0 from every rank
            torch.cuda.set_device(self.world.device)
