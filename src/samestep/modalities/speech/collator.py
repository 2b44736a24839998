"""Adding audio frames to a micro-batch. It runs ahead of the step, and decodes only this rank's clips."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from samestep.data.loader import CollateJob, collate_tokens
from samestep.modalities.audio import bestrq
from samestep.modalities.audio.layers import FRAMES, IS_FRAME
from samestep.modalities.speech.rows import Utterance, utterance
from samestep.types import Batch


class AudioCollator:
    """Threads are enough, since decoding, resampling and the transforms all run without the GIL."""

    def __init__(self, width: int, workers: int) -> None:
        self._width, self._threads = width, ThreadPoolExecutor(workers, "samestep-audio")

    def __call__(self, job: CollateJob) -> Batch:
        utterances = [
            document if isinstance(document, Utterance) else utterance(document) for document in job.documents
        ]
        batch = collate_tokens(job._replace(documents=utterances))
        decoded = list(self._threads.map(frames_and_labels, utterances))
        if targets := [labels[1:] for _, labels in decoded if labels is not None]:
            batch = replace(batch, target_ids=torch.from_numpy(np.concatenate(targets)))
        return self.with_frames(batch, [frames for frames, _ in decoded])

    def with_frames(self, batch: Batch, clips: Sequence[np.ndarray]) -> Batch:
        """Put these frames at the starts of the batch's first documents."""
        rows, tokens = batch.input_ids.shape
        frames, is_frame = np.zeros((rows * tokens, self._width), np.float32), np.zeros(rows * tokens, bool)
        starts = batch.boundaries.tolist() if rows == 1 else range(0, rows * tokens, tokens)
        for start, clip in zip(starts, clips, strict=False):
            frames[start : start + len(clip)], is_frame[start : start + len(clip)] = clip, True
        added = {FRAMES: frames.reshape(rows, tokens, -1), IS_FRAME: is_frame.reshape(rows, tokens)}
        return replace(batch, per_token={name: torch.from_numpy(values) for name, values in added.items()})


def frames_and_labels(clip: Utterance) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the masked frames, and for a clip without a transcript BEST-RQ's labels of the unmasked ones."""
    clean, masked = clip.frames()
    return masked, None if clip.dataset.special_tokens else bestrq.labels(clean)
