"""The word and character error rates of a model's greedy answers to audio."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

import numpy as np

from samestep.data.token_dataset import Document
from samestep.modalities.audio.scoring import Errors, count_errors
from samestep.modalities.processor.collator import MediaCollator, MediaDocument
from samestep.modalities.processor.dataset import AUDIO, UNANSWERED
from samestep.modalities.processor.datasets import MediaDatasets
from samestep.types import GenerationRequest, Generator, Sampling

_CLIPS_AT_ONCE = 4096


def error_rates(
    engine: Generator,
    datasets: MediaDatasets,
    collator: MediaCollator,
    documents: Iterable[MediaDocument],
    sampling: Sampling,
    between: Callable[[], None],
) -> dict[str, float]:
    """Generate the last answer of each document where that follows a clip, and compare it with the record's."""
    config, processor = datasets.config, collator.processor
    room = datasets.model.architecture.positions or datasets.seq_len

    def request_and_reference(document: MediaDocument) -> tuple[GenerationRequest, str]:
        ids, weights = Document(document.start, document.length, datasets.encoded[document.dataset_index]).read()
        start, end = (
            (len(processor.tokenizer.prefix_tokens), len(ids)) if processor.is_whisper else _last_answer(weights)
        )
        limit = min(max(config.eval.sample_tokens, 2 * (end - start)), max(1, room - start))
        inputs = partial(collator.prompt_inputs, document, start)
        request = GenerationRequest(ids[:start].tolist(), max_new_tokens=limit, inputs=inputs)
        return request, processor.decode(ids[start:end].tolist())

    remaining = (d for d in documents if d.kind and (processor.is_whisper or d.kind & (AUDIO | UNANSWERED) == AUDIO))
    counts = []
    while group := list(islice(remaining, _CLIPS_AT_ONCE)):
        requests, references = zip(*map(request_and_reference, group), strict=True)
        transcripts = [sampling.text(completion) for (completion,) in engine.generate(requests, sampling, between)]
        counts.append(count_errors(references, transcripts, config.data.audio.normalise_text))
    return Errors(*np.sum(counts, axis=0).tolist()).rates() if counts else {}


def _last_answer(weights: np.ndarray) -> tuple[int, int]:
    """Where the last unbroken run of targets begins and ends."""
    end = int(np.flatnonzero(weights)[-1]) + 1
    return int(np.flatnonzero(weights[:end] == 0)[-1]) + 1, end
