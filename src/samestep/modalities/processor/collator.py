"""Collating documents with media: their files are decoded and run through the processor ahead of the step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data.examples import BadRecord
from samestep.data.loader import CollateJob, collate_tokens
from samestep.data.microbatch import BatchingConfig
from samestep.data.prompts import Prompt
from samestep.data.token_dataset import Document
from samestep.modalities.audio.augment import spec_augment
from samestep.modalities.processor.dataset import AUDIO, MediaDataset
from samestep.models.processor import Processor, beside_ids, per_token
from samestep.schedule import derive_seed
from samestep.types import Batch


@dataclass(frozen=True)
class MediaDocument:
    start: int
    length: int
    dataset: Any
    source: int
    kind: int  # see `MediaDataset.kinds`
    dataset_index: int
    record: int
    position: int | None  # of its row in the run, which seeds its augmentation. None in an evaluation

    def __getstate__(self) -> dict[str, Any]:
        """A worker process has the datasets already, so they are not sent to it with each document."""
        return vars(self) | {"dataset": None}


@dataclass(frozen=True)
class MediaCollator:
    datasets: Sequence[MediaDataset]
    processor: Processor
    audio: Any
    seed: int

    def describe(self, rows: Sequence[Sequence[Document]], first_position: int | None) -> list[list[MediaDocument]]:
        def described(document: Document, position: int | None) -> MediaDocument:
            index = next(index for index, dataset in enumerate(self.datasets) if dataset is document.dataset)
            record = self.datasets[index].record_of(document)
            return MediaDocument(*document, int(self.datasets[index].kinds[record]), index, record, position)

        positions = [None if first_position is None else first_position + offset for offset in range(len(rows))]
        return [[described(document, at) for document in row] for row, at in zip(rows, positions, strict=True)]

    def __call__(self, job: CollateJob) -> Batch:
        rows, processor = list(job.documents), self.processor
        documents = [Document(row.start, row.length, self.datasets[row.dataset_index], row.source) for row in rows]
        batch = collate_tokens(job._replace(documents=documents))
        if not (kind := rows[0].kind if rows else 0):
            return self._without_media(batch, job.batching)
        texts, images, clips = zip(*map(self._decoded, rows), strict=True)
        inputs = processor(texts, images, [samples for row_clips in clips for samples in row_clips])
        if self.audio.spec_augment and rows[0].position is not None and kind & AUDIO:
            self._mask(inputs["input_features"], rows, clips)
        if processor.is_whisper:
            return replace(batch, model_inputs=inputs)
        cached_ids = batch.input_ids[batch.attention_mask].split(list(batch.lengths))
        for row, processed, cached in zip(rows, inputs["input_ids"], cached_ids, strict=False):
            if not torch.equal(processed[: row.length], cached):
                cause = "its media give other tokens than when the data was prepared; has a file changed?"
                raise self.datasets[row.dataset_index].bad_record(row.record, cause)
        return with_media(batch, inputs)

    def with_media_of(self, prompts: Sequence[Prompt], batch: Batch, batching: BatchingConfig) -> Batch:
        """See `Modality.with_media_of`. All of the prompts have media, or none."""
        decoded = {media: media() for media in dict.fromkeys(prompt.media for prompt in prompts) if media}
        if not decoded:
            return self._without_media(batch, batching)
        texts, images, clips = zip(*(decoded[prompt.media] for prompt in prompts if prompt.media), strict=True)
        return with_media(batch, self.processor(texts, images, [samples for of_row in clips for samples in of_row]))

    def prompt_inputs(self, row: MediaDocument, tokens: int) -> dict[str, Tensor]:
        """The `GenerationRequest.inputs` of a document's first `tokens`."""
        text, images, clips = self._decoded(row)
        return beside_ids(self.processor([text], [images], clips), tokens)

    def _without_media(self, batch: Batch, batching: BatchingConfig) -> Batch:
        token_types = [] if batching.format == "packed" or self.processor.is_whisper else self._token_types
        return replace(batch, model_inputs=dict.fromkeys(token_types, torch.zeros_like(batch.input_ids)))

    def _decoded(self, row: MediaDocument) -> tuple[str, list[Any], list[np.ndarray]]:
        dataset, speeds = self.datasets[row.dataset_index], self.audio.speeds
        source, manifest = dataset.source(row.record), dataset.files[dataset.origins[row.record, 0]]
        speed = 1.0 if row.position is None else speeds[derive_seed(self.seed, "speed", row.position) % len(speeds)]
        try:
            images = [medium.image(manifest) for medium in source.media if medium.kind == "image"]
            clips = [medium.clip(manifest) for medium in source.media if medium.kind == "audio"]
            return source.text, images, [clip.samples(self.processor.rate, speed) for clip in clips]
        except BadRecord as error:
            raise dataset.bad_record(row.record, str(error)) from None

    def _mask(self, features: Tensor, rows: list[MediaDocument], clips: Sequence[list[np.ndarray]]) -> None:
        """Apply SpecAugment to each clip's own frames, and not to its padding."""
        extractor: Any = self.processor.extractor
        numbered = [(row, *clip) for row, row_clips in zip(rows, clips, strict=True) for clip in enumerate(row_clips)]
        for frames, (row, index, samples) in zip(features, numbered, strict=True):
            unpadded = frames[:, : -(-len(samples) // extractor.hop_length)].T
            seed = derive_seed(self.seed, "masks", row.position or 0, index)
            unpadded.copy_(torch.from_numpy(spec_augment(unpadded.numpy(), self.audio.spec_augment, seed)))

    @cached_property
    def _token_types(self) -> list[str]:
        """The token type inputs, which some models require even without an image."""
        return [name for name in self.processor(["a"], [], []) if name.endswith("token_type_ids")]


def with_media(batch: Batch, inputs: dict[str, Tensor]) -> Batch:
    """Add a processor's outputs for the first documents of `batch`, which may be shorter or longer than its rows."""
    media = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
    rows, tokens = batch.input_ids.shape
    starts = batch.boundaries.tolist() if rows == 1 else range(0, rows * tokens, tokens)
    for name in media.keys() & per_token(inputs):
        laid_out = inputs[name].new_zeros(rows, tokens, *inputs[name].shape[2:])
        for start, length, values in zip(starts, batch.lengths, inputs[name], strict=False):
            laid_out.flatten(0, 1)[start : start + min(length, len(values))] = values[:length]
        media[name] = laid_out
    return replace(batch, model_inputs=media)
