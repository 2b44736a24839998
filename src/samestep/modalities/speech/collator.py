"""Putting frames into a pass. It runs ahead of the step, and decodes only the clips of this rank's passes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from samestep.modalities.audio import bestrq
from samestep.modalities.audio.layers import FRAMES, IS_FRAME
from samestep.modalities.speech.rows import Utterance
from samestep.types import Batch


class AudioCollator:
    """Threads will do, since decoding, resampling and the transforms all run outside Python's lock."""

    def __init__(self, width: int, workers: int) -> None:
        self._width, self._threads = width, ThreadPoolExecutor(workers, "samestep-audio")

    def hear(self, utterances: Sequence[Utterance]) -> list[tuple[np.ndarray, np.ndarray | None]]:
        return list(self._threads.map(frames_and_labels, utterances))

    def complete(self, batch: Batch, documents: Sequence[Any]) -> Batch:
        """See `Loader.complete`."""
        heard = self.hear(documents)
        if targets := [labels[1:] for _, labels in heard if labels is not None]:
            batch = replace(batch, target_ids=torch.from_numpy(np.concatenate(targets)))
        return self.with_frames(batch, [frames for frames, _ in heard])

    def with_frames(self, batch: Batch, each: Sequence[np.ndarray]) -> Batch:
        """The first documents begin with these."""
        rows, tokens = batch.input_ids.shape
        frames, is_frame = np.zeros((rows * tokens, self._width), np.float32), np.zeros(rows * tokens, bool)
        starts = batch.boundaries.tolist() if rows == 1 else range(0, rows * tokens, tokens)
        for start, own in zip(starts, each, strict=False):
            frames[start : start + len(own)], is_frame[start : start + len(own)] = own, True
        added = {FRAMES: frames.reshape(rows, tokens, -1), IS_FRAME: is_frame.reshape(rows, tokens)}
        return replace(batch, per_token={name: torch.from_numpy(values) for name, values in added.items()})


def frames_and_labels(utterance: Utterance) -> tuple[np.ndarray, np.ndarray | None]:
    """Without a transcript there are BEST-RQ's labels, and those are of the frames before any is masked."""
    clean, masked = utterance.frames()
    return masked, None if utterance.recordings.marks else bestrq.labels(clean)
