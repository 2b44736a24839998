"""The modality of a classifier or a reward model.

In its micro-batches each document has one target, whose position is the document's last token. So whatever divides
a micro-batch's targets among ranks divides the documents' scores too.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from samestep.config import Config
from samestep.config.schema.audio import Audio
from samestep.data.collate import collate
from samestep.data.labels import Labels
from samestep.data.loader import CollateJob, Feed
from samestep.data.scored import token_types
from samestep.data.steps import StepRows
from samestep.data.token_dataset import Document
from samestep.errors import InputError
from samestep.modalities.base import Modality
from samestep.modalities.scored.datasets import LabeledDatasets, PairDatasets, ScoredDatasets
from samestep.modalities.scored.model_spec import ScoredModelSpec
from samestep.modalities.text import TextModality
from samestep.models.encoder_network import TOKEN_TYPES
from samestep.types import Batch, Needs

_ENCODER_MICRO_BATCH_TOKENS = 4096


class Scored(TextModality):
    datasets: ScoredDatasets
    model: ScoredModelSpec

    def __init__(self, config: Config, needs: Needs) -> None:
        unused = {
            "eval.prompts": config.eval.prompts,
            "model.processor": config.model.processor,
            "data.audio": config.data.audio != Audio(),
        }
        for key in (key for key, is_set in unused.items() if is_set):
            raise InputError(f"{key} does not apply with objective.kind = {config.objective.kind}; leave it out")
        self.datasets_class = PairDatasets if needs.pairs else LabeledDatasets
        super().__init__(config, needs)
        if not self.model.is_decoder:
            self.when = "with an encoder"

    @property
    def labels(self) -> Labels | None:
        return self.datasets.labels if isinstance(self.datasets, LabeledDatasets) else None

    def prepare(self, *, training: bool) -> list[str]:
        self._check_layout_keys()
        return Modality.prepare(self, training=training)

    def save_assets(self, folder: Path) -> None:
        self.model.save(folder, self.datasets.last_tokens, self.datasets.prompt_format.chat_template_kwargs)

    def micro_batch_limits(self) -> tuple[int, int | None]:
        tokens = self.config.layout.micro_batch_tokens
        return _ENCODER_MICRO_BATCH_TOKENS if tokens == "auto" else tokens, None

    def _feed(self, steps: Callable[[], Iterator[StepRows]]) -> Feed:
        return Feed(steps, self._collate)

    def _collate(self, job: CollateJob) -> Batch:
        documents, batching = job.documents, job.batching
        batch = collate(
            [(document.read()[0], np.arange(document.length) == document.length - 1) for document in documents],
            batching.format,
            [document.source for document in documents],
            multiple=batching.token_multiple,
            longest=batching.longest_document,
        )
        if isinstance(self.datasets, LabeledDatasets):
            values = {"label": self.datasets.labels.tensor(list(map(self.datasets.label_of, documents)))}
        else:
            values = {"margin": torch.tensor([document.annotation.get("margin", math.nan) for document in documents])}
        per_token = {} if self.model.is_decoder else _token_types(documents, batch)
        # `collate` gives the position before a target, where a language model would predict it.
        return replace(batch, target_positions=batch.target_positions + 1, per_document=values, per_token=per_token)


def _token_types(documents: Sequence[Document], batch: Batch) -> dict[str, Tensor]:
    """Empty if no document has a second text, since the model's default is then right."""
    padded = torch.zeros_like(batch.input_ids)
    for row, types in zip(padded, map(token_types, documents), strict=False):
        if types is not None:
            row[: len(types)] = torch.from_numpy(types)
    return {TOKEN_TYPES: padded} if padded.any() else {}
