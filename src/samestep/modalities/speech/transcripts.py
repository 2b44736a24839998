"""The word and character error rates of an evaluation set, from the model's greedy transcripts."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from samestep.data.microbatch import BatchingConfig
from samestep.modalities.audio.scoring import Errors, count_errors
from samestep.modalities.speech.collator import AudioCollator
from samestep.modalities.speech.dataset import SpecialTokens
from samestep.modalities.speech.datasets import SpeechDatasets
from samestep.modalities.speech.rows import Utterance
from samestep.types import Batch, GenerationRequest, Generator

_CLIPS_PER_RANK = 128
_SPARE_TOKENS = 8


def error_rates(
    engine: Generator,
    datasets: SpeechDatasets,
    collator: AudioCollator,
    rows: Iterator[Any],
    batching: BatchingConfig,
    between: Callable[[], None],
) -> dict[str, float]:
    """Every rank gets every transcript, and so computes the same rates."""
    tokenizer: Any = datasets.model.tokenizer
    room = max(datasets.max_positions, datasets.longest_document)  # rotary embeddings work past their positions

    def transcribe(utterances: list[Utterance]) -> list[str]:
        local = range(batching.dp_rank, len(utterances), batching.dp_size)
        decoded = dict(zip(local, collator.decode([utterances[number] for number in local]), strict=True))

        def add_frames(batch: Batch, numbers: list[int]) -> Batch:
            return collator.with_frames(batch, [decoded[number][0] for number in numbers])

        requests = [_request(utterance, room) for utterance in utterances]
        answers = engine.generate(requests, {SpecialTokens.of(tokenizer).end}, between, add_inputs=add_frames)
        return [tokenizer.decode(ids, skip_special_tokens=True) for ids in answers]

    remaining, sums = chain.from_iterable(rows), np.zeros(len(Errors._fields), np.int64)
    while group := list(islice(remaining, _CLIPS_PER_RANK * batching.dp_size)):
        references = [utterance.text for utterance in group]
        sums += count_errors(references, transcribe(group), datasets.config.data.audio.normalise_text)
    return Errors(*sums.tolist()).rates()


def _request(utterance: Utterance, room: int) -> GenerationRequest:
    """The reference serves as the draft. The limit keeps a model that has not learned to stop from filling the room."""
    ids, start = utterance.read()[0].tolist(), utterance.heard.frames + 1
    return GenerationRequest(ids[:start], min(2 * len(ids[start:]) + _SPARE_TOKENS, room - start), draft=ids[start:])
