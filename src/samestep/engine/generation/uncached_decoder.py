"""Decoding without a cache: each token runs its entire sequence again, as a micro-batch of an evaluation does."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from samestep.data.loader import Loader
from samestep.engine.generation.samples import Capacity, Decoder, Draw, Group, Sample, upload
from samestep.engine.parallel_model import ParallelModel
from samestep.types import Batch


class UncachedDecoder(Decoder):
    reads_every_token = True

    def __init__(self, model: ParallelModel, loader: Loader, limits: Capacity) -> None:
        self._model, self._loader, self._limits = model, loader, limits
        self._inputs: dict[Sample, Mapping[str, Tensor]] = {}

    def group_size(self, sample: Sample) -> int:
        return 1

    def admit(self, waiting: list[Group], running: Sequence[Sample]) -> list[Group]:
        self._inputs = {sample: self._inputs[sample] for sample in running}
        if not waiting:
            return []
        longest = max(sample.max_length for sample in (*running, *waiting[-1])) + 1
        capacity = 1 if self._loader.batching.format == "single" else max(1, self._limits.prompt_tokens // longest)
        return [waiting.pop() for _ in range(min(len(waiting), min(capacity, self._limits.samples) - len(running)))]

    def prefill(self, groups: Sequence[Group], draw: Draw) -> Tensor | None:
        self._inputs |= {sample: sample.request.inputs() if sample.request.inputs else {} for (sample,) in groups}
        return self._forward([sample for (sample,) in groups], draw)

    def step(self, running: Sequence[Sample], tokens: Tensor, draw: Draw) -> Tensor | None:
        return self._forward(running, draw)

    def idle(self) -> None:
        self._forward([], None)

    def _forward(self, samples: Sequence[Sample], draw: Draw | None) -> Tensor | None:
        sequences = [np.array([*sample.request.prompt, *sample.tokens]) for sample in samples]
        batch = self._loader.collate([(ids, np.zeros(len(ids), np.float32)) for ids in sequences])
        (rows, width), device, per_token = batch.input_ids.shape, self._model.world.device, dict[str, Tensor]()
        starts = batch.boundaries.tolist() if rows == 1 else range(0, rows * width, width)
        for start, sample in zip(starts, samples, strict=False):
            for name, (values,) in self._inputs[sample].items():
                if name not in per_token:
                    per_token[name] = values.new_zeros(rows, width, *values.shape[1:])
                per_token[name].flatten(0, 1)[start : start + len(values)] = values
        last = upload([start + len(ids) - 1 for start, ids in zip(starts, sequences, strict=False)], device)

        def read(batch: Batch, head: Any) -> tuple[Tensor, None]:
            return draw(head.logits_at(last)) if draw else last, None

        (result,) = self._model.forward([replace(batch, per_token=per_token).map(partial(upload, device=device))], read)
        return None if result is None else result[0]
