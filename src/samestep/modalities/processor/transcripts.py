"""The word and character errors of a model's greedy answers to audio."""

from typing import Any

import torch
from torch import Tensor

from samestep.modalities.audio.scoring import count_errors
from samestep.modalities.processor.answers import answers
from samestep.modalities.processor.model_spec import ProcessorModelSpec
from samestep.models.processor import per_token
from samestep.types import Batch, Metrics


def error_counts(model: Any, batch: Batch, spec: ProcessorModelSpec, seq_len: int) -> Metrics:
    """Generate each row's last answer, and compare it with the record's."""
    config, processor, inputs = spec.config, spec.processor, dict(batch.model_inputs)
    if processor.is_whisper:
        spans = [(len(processor.tokenizer.prefix_tokens), length) for length in batch.lengths]
        prompts = inputs | {"decoder_input_ids": batch.input_ids[:, : spans[0][0]]}
    else:
        spans = _last_answers(batch)
        prompts = _left_padded_prefixes([start for start, _ in spans], inputs)
    room = spec.architecture.positions or seq_len
    limits = [min(max(config.eval.sample_tokens, 2 * (end - start)), max(1, room - start)) for start, end in spans]
    generated = answers(model, prompts, max(limits), temperature=0, stop=spec.stop_token)
    references = [processor.decode(ids[a:b].tolist()) for ids, (a, b) in zip(batch.input_ids, spans, strict=True)]
    hypotheses = [processor.decode(ids[:limit]) for ids, limit in zip(generated, limits, strict=True)]
    errors = count_errors(references, hypotheses, config.data.audio.normalise_text)
    pairs = {"wer": (errors.word_errors, errors.words), "cer": (errors.character_errors, errors.characters)}
    return {name: (batch.sources.new_tensor(a), batch.sources.new_tensor(b)) for name, (a, b) in pairs.items()}


def _last_answers(batch: Batch) -> list[tuple[int, int]]:
    """Where each row's last unbroken run of targets begins and ends."""
    spans = []
    for row in range(len(batch.lengths)):
        places = (batch.target_positions[batch.target_documents == row] % batch.input_ids.shape[1] + 1).tolist()
        is_target = set(places)
        spans.append((max(place for place in places if place - 1 not in is_target), places[-1] + 1))
    return spans


def _left_padded_prefixes(ends: list[int], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    prompts, width = dict(inputs), max(ends)
    for name in per_token(inputs):
        prompts[name] = torch.zeros_like(inputs[name][:, :width])
        for row, end in enumerate(ends):
            prompts[name][row, width - end :] = inputs[name][row, :end]
    return prompts
