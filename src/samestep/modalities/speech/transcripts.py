"""The word and character error rates of an evaluation set, from the model's greedy transcripts."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.data.microbatch import BatchingConfig
from samestep.modalities.audio.layers import FRAMES, IS_FRAME
from samestep.modalities.audio.scoring import Errors, count_errors
from samestep.modalities.speech.datasets import SpeechDatasets
from samestep.modalities.speech.rows import Utterance
from samestep.types import GenerationRequest, Generator, Sampling

_CLIPS_PER_RANK = 128
_SPARE_TOKENS = 8


def error_rates(
    engine: Generator,
    datasets: SpeechDatasets,
    rows: Iterator[Any],
    sampling: Sampling,
    batching: BatchingConfig,
    between: Callable[[], None],
) -> dict[str, float]:
    """Every rank gets every transcript, and so computes the same rates."""
    room = max(datasets.max_positions, datasets.longest_document)  # rotary embeddings work past their positions

    def transcribe(utterances: list[Utterance]) -> list[str]:
        requests = [_request(utterance, room) for utterance in utterances]
        answers = engine.generate(requests, sampling, between)
        return [sampling.text(completion) for (completion,) in answers]

    remaining, sums = chain.from_iterable(rows), np.zeros(len(Errors._fields), np.int64)
    while group := list(islice(remaining, _CLIPS_PER_RANK * batching.nominal_ranks)):
        references = [utterance.text for utterance in group]
        sums += count_errors(references, transcribe(group), datasets.config.data.audio.normalise_text)
    return Errors(*sums.tolist()).rates()


def _request(utterance: Utterance, room: int) -> GenerationRequest:
    """The limit keeps a model that has not learned to stop from filling the room."""
    ids, start = utterance.read()[0].tolist(), utterance.audio.frames + 1
    limit = min(2 * len(ids[start:]) + _SPARE_TOKENS, room - start)
    return GenerationRequest(ids[:start], max_new_tokens=limit, inputs=lambda: prompt_inputs(utterance.frames()[1]))


def prompt_inputs(frames: np.ndarray) -> dict[str, Tensor]:
    """The inputs of a prompt that has these frames, followed by the token that starts the transcript."""
    padded = F.pad(torch.from_numpy(frames).float(), (0, 0, 0, 1))
    return {FRAMES: padded[None], IS_FRAME: torch.arange(len(padded))[None] < len(frames)}
