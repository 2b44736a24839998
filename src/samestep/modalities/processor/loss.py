"""The config's objective on a pass with media, and the errors of its transcripts. See `objectives.custom.WholeLoss`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from samestep.modalities.audio.scoring import count_errors
from samestep.modalities.processor.answers import answers
from samestep.modalities.processor.collator import MediaPass
from samestep.modalities.processor.datasets import MediaDatasets
from samestep.models.heads import FullHead
from samestep.models.processor import per_token
from samestep.objectives.custom import Sums
from samestep.types import Objective


@dataclass(frozen=True)
class MediaLoss:
    model: Any
    objective: Objective
    inputs: MediaDatasets
    counts_first = True

    def counts(self, batch: MediaPass) -> dict[str, float]:
        return {"": float(self.objective.count(batch.batch))}

    def __call__(self, batch: MediaPass, rows: int, counts: Mapping[str, float] | None) -> tuple[Sums, Sums]:
        assert counts is not None
        loss, figures = self.objective(batch.batch, self._head(batch))
        return {"": (loss, counts[""])}, dict(figures)

    def measure(self, batch: MediaPass) -> Sums:
        """For rows with audio: the model's own last answer, by the likeliest tokens, against the record's."""
        if not batch.answers_audio:
            return {}
        config, processor, tokens = self.inputs.config, self.inputs.processor, batch.batch
        if processor.is_whisper:
            spans = [(len(processor.tokenizer.prefix_tokens), length) for length in tokens.lengths]
            prompts = batch.inputs | {"decoder_input_ids": tokens.input_ids[:, : spans[0][0]]}
        else:
            spans = _last_answers(batch)
            prompts = _before([start for start, _ in spans], batch.inputs)
        room = self.inputs.architecture.positions or self.inputs.seq_len
        limits = [min(max(config.eval.sample_tokens, 2 * (end - start)), max(1, room - start)) for start, end in spans]
        found = answers(self.model, prompts, max(limits), temperature=0, stop=self.inputs.stop_token)
        given = [ids[start:end].tolist() for ids, (start, end) in zip(tokens.input_ids, spans, strict=True)]
        said = [processor.decode(ids[:limit]) for ids, limit in zip(found, limits, strict=True)]
        errors = count_errors(list(map(processor.decode, given)), said, config.data.audio.normalise_text)
        return {"wer": (errors.word_errors, errors.words), "cer": (errors.character_errors, errors.characters)}

    def _head(self, batch: MediaPass) -> FullHead:
        """Most places are an image's or a prompt's, so the output layer gets only those that predict a target."""
        tokens, narrowed = batch.batch, []

        def narrow(layer: Any, arguments: tuple[Tensor, ...]) -> Any:
            if arguments and arguments[0].shape[:-1] == tokens.input_ids.shape:
                narrowed.append(True)
                return (arguments[0].flatten(0, 1)[tokens.target_positions][None], *arguments[1:])

        with self.model.get_output_embeddings().register_forward_pre_hook(narrow):
            logits = self.model(**batch.inputs, use_cache=False).logits
        if narrowed:
            tokens = replace(tokens, target_positions=torch.arange(len(tokens.target_ids), device=logits.device))
        return FullHead(tokens, logits)


def _last_answers(batch: MediaPass) -> list[tuple[int, int]]:
    """Where each row's last unbroken run of targets begins and ends."""
    tokens, spans = batch.batch, []
    for row in range(len(tokens.lengths)):
        places = (tokens.target_positions[tokens.target_documents == row] % tokens.input_ids.shape[1] + 1).tolist()
        known = set(places)
        spans.append((max(place for place in places if place - 1 not in known), places[-1] + 1))
    return spans


def _before(ends: list[int], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each row up to its end, padded on the left."""
    prompts, width = dict(inputs), max(ends)
    for name in per_token(inputs):
        prompts[name] = torch.zeros_like(inputs[name][:, :width])
        for row, end in enumerate(ends):
            prompts[name][row, width - end :] = inputs[name][row, :end]
    return prompts
