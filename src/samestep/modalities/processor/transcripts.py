"""The word and character errors of a model's greedy answers to audio."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.rnn import pad_sequence

from samestep.modalities.audio.scoring import count_errors
from samestep.modalities.processor.answers import answers
from samestep.modalities.processor.collator import TRANSCRIBE
from samestep.modalities.processor.model_spec import ProcessorModelSpec
from samestep.models.kernel_set import for_text_only
from samestep.models.processor import per_token
from samestep.types import Batch, Metrics


def error_counts(model: Any, batch: Batch, spec: ProcessorModelSpec, seq_len: int) -> Metrics:
    """Generate each row's last answer, and compare it with the record's."""
    with _as_plain_model(model):
        return _error_counts(model, batch, spec, seq_len) if TRANSCRIBE in batch.per_document else {}


@contextmanager
def _as_plain_model(model: Any) -> Iterator[None]:
    """Gather all weights and suspend FSDP, since each rank generates another number of tokens. Every rank calls it."""
    attention = model.config._attn_implementation
    hooks = {block: (block._forward_pre_hooks, block._forward_hooks) for block in model.modules()}
    hooks = {block: pair for block, pair in hooks.items() if isinstance(block, FSDPModule)}
    for block in hooks:
        block.unshard()
        block._forward_pre_hooks, block._forward_hooks = OrderedDict(), OrderedDict()
    model.set_attn_implementation("sdpa")
    try:
        yield
    finally:
        model.set_attn_implementation(for_text_only(model.config, attention))
        for block, pair in hooks.items():
            block._forward_pre_hooks, block._forward_hooks = pair


def _error_counts(model: Any, batch: Batch, spec: ProcessorModelSpec, seq_len: int) -> Metrics:
    config, processor = spec.config, spec.processor
    inputs = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in batch.model_inputs.items()}
    documents = _by_document(batch.input_ids, batch)
    if processor.is_whisper:
        spans = [(len(processor.tokenizer.prefix_tokens), length) for length in batch.lengths]
        prompts = inputs | {"decoder_input_ids": batch.input_ids[:, : spans[0][0]]}
    else:
        spans = _last_answers(batch)
        inputs |= {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask.long()}
        prompts = inputs | {name: _prefixes(inputs[name], batch, spans) for name in per_token(inputs)}
    room = spec.architecture.positions or seq_len
    limits = [min(max(config.eval.sample_tokens, 2 * (end - start)), max(1, room - start)) for start, end in spans]
    generated = answers(model, prompts, max(limits), temperature=0, stop=spec.stop_token)
    references = [processor.decode(ids[a:b].tolist()) for ids, (a, b) in zip(documents, spans, strict=True)]
    hypotheses = [processor.decode(ids[:limit]) for ids, limit in zip(generated, limits, strict=True)]
    errors = count_errors(references, hypotheses, config.data.audio.normalise_text)
    pairs = {"wer": (errors.word_errors, errors.words), "cer": (errors.character_errors, errors.characters)}
    return {name: (batch.sources.new_tensor(a), batch.sources.new_tensor(b)) for name, (a, b) in pairs.items()}


def _last_answers(batch: Batch) -> list[tuple[int, int]]:
    """Where each row's last unbroken run of targets begins and ends."""
    spans = []
    for row in range(len(batch.lengths)):
        places = (batch.position_ids.flatten()[batch.target_positions[batch.target_documents == row]] + 1).tolist()
        is_target = set(places)
        spans.append((max(place for place in places if place - 1 not in is_target), places[-1] + 1))
    return spans


def _by_document(values: Tensor, batch: Batch) -> list[Tensor]:
    starts = batch.boundaries.tolist() if len(values) == 1 else range(0, values.shape[:2].numel(), values.shape[1])
    return [values.flatten(0, 1)[start : start + length] for start, length in zip(starts, batch.lengths, strict=False)]


def _prefixes(values: Tensor, batch: Batch, spans: list[tuple[int, int]]) -> Tensor:
    """Each document up to its answer, padded on the left."""
    prefixes = [document[:start] for document, (start, _) in zip(_by_document(values, batch), spans, strict=True)]
    return pad_sequence(prefixes, batch_first=True, padding_side="left")
