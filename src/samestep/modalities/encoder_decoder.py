"""An encoder-decoder such as T5, on prompts and their completions.

A record is cached as one document: the encoder's ids, the decoder's start token, and then the completion. Only the
completion has weights above 0, so the collator finds the boundary from those. In a `Batch`, `input_ids` are the
decoder's, and `model_inputs` has the encoder's.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.config import Config
from samestep.data import examples
from samestep.data.collate import collate
from samestep.data.encoder import Encoder
from samestep.data.examples import BadRecord, Example, Tokens
from samestep.data.loader import CollateJob, Feed
from samestep.data.rows import RowRules, Rows
from samestep.data.splits import Split
from samestep.data.steps import StepRows
from samestep.errors import InputError
from samestep.modalities.datasets import Datasets
from samestep.modalities.model_spec import ENCODER_DECODER, ModelSpec
from samestep.modalities.text import TextModality
from samestep.models.architecture import Architecture
from samestep.models.encoder_decoder_network import EncoderDecoderNetwork, run_teacher_forced
from samestep.types import Batch, GenerationRequest, Needs

_WHEN = "with an encoder-decoder"
_MICRO_BATCH_TOKENS = 2048
_NEEDS_TWO_TEXTS = (
    "an encoder-decoder trains on a prompt and a completion in plain text; "
    "name their columns like data.columns={prompt: question, completion: answer}"
)


class EncoderDecoderSpec(ModelSpec):
    supports = frozenset({"recompute", "prompts"})

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture.load(self.config.model, self.vocabulary, encoder_decoder=True)

    @cached_property
    def start_token(self) -> int:
        """The decoder's first input, chosen as transformers' `generate` chooses it."""
        architecture = self.architecture
        for key in ("decoder_start_token_id", "bos_token_id"):
            for settings in (architecture.generation, architecture.config, architecture.text):
                if isinstance(token := getattr(settings, key, None), int):
                    return token
        raise InputError(f"{self.config.model.name} has no decoder_start_token_id; set it in model.overrides")

    def metadata(self) -> dict[str, Any]:
        return {ENCODER_DECODER: True}

    def network(self, model: Any, longest_document: int, device: torch.device, dtype: torch.dtype) -> Any:
        return EncoderDecoderNetwork(model, device, dtype)

    def plain_forward(self, model: Any, batch: Batch, **options: Any) -> Any:
        return run_teacher_forced(model, batch, **options)


class _TwoTextEncoder(Encoder):
    """Tokenizes the prompt and the completion separately, since some tokenizers have other rules for targets."""

    def __init__(self, tokenizer: Any | None, start_token: int) -> None:
        super().__init__(tokenizer)
        self._start_token = start_token

    @cached_property
    def fingerprint(self) -> str:
        return f"encoder-decoder {self._start_token} {super().fingerprint}"

    def render(self, example: Example, train_on: str, remarks: Counter[str]) -> Tokens:
        if not isinstance(example, examples.Text) or example.trained_from is None:
            raise BadRecord(_NEEDS_TWO_TEXTS)
        if train_on != "answers":
            raise InputError(f"data.train_on = {train_on} is not possible {_WHEN}, which predicts only the completion")
        super().render(examples.Text(example.text), train_on, remarks)  # for its checks of the text
        prompt, completion = example.text[: example.trained_from], example.text[example.trained_from :]
        tokenizer = self.tokenizer
        source = tokenizer(prompt, verbose=False).input_ids
        target = tokenizer(text_target=completion, verbose=False).input_ids
        if not source:
            raise BadRecord("the prompt is empty")
        if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in target:
            target.append(tokenizer.eos_token_id)
        remarks.update(["an answer is empty"] * (not completion))
        if tokenizer.unk_token_id in {*source, *target} - {tokenizer.eos_token_id}:
            remarks[f"the tokenizer turns some characters into {tokenizer.unk_token}; model.add_tokens adds them"] += 1
        ids = np.array([*source, self._start_token, *target], np.int32)
        return Tokens(ids, (np.arange(len(ids)) > len(source)).astype(np.float32))


class _EncoderDecoderDatasets(Datasets):
    model_class = EncoderDecoderSpec
    model: EncoderDecoderSpec

    def __init__(self, config: Config, needs: Needs | None = None) -> None:
        super().__init__(config, needs)
        unusable = {
            "data.packing": config.data.packing not in ("auto", "none") and config.data.packing,
            "data.overlong": config.data.overlong == "split" and "split",
            "model.chat_template": config.model.chat_template,
        }
        for key, value in ((key, value) for key, value in unusable.items() if value):
            raise InputError(f"{key} = {value} is not possible {_WHEN}, where a row is one prompt and its completion")

    def _has_chats(self) -> bool:
        return False

    @cached_property
    def encoder(self) -> Encoder:
        return _TwoTextEncoder(self.tokenizer, self.model.start_token)

    def _rules(self, share: Split | None = None) -> RowRules:
        return replace(super()._rules(share), packing="none")

    def _check(self, rows: Rows) -> None:
        if rows.dataset.weights is None:
            raise InputError(f"{rows.dataset.files[0]} holds bare token ids, and {_NEEDS_TWO_TEXTS}")
        super()._check(rows)


class EncoderDecoder(TextModality):
    datasets_class = _EncoderDecoderDatasets
    model: EncoderDecoderSpec
    when = _WHEN
    trains_on_samples = False

    def micro_batch_limits(self) -> tuple[int, int | None]:
        tokens = self.config.layout.micro_batch_tokens
        return _MICRO_BATCH_TOKENS if tokens == "auto" else tokens, None

    def request(self, prompt: Sequence[int]) -> GenerationRequest:
        return GenerationRequest([self.model.start_token], inputs=lambda: _encoder_inputs([np.array(prompt)]))

    def _feed(self, steps: Callable[[], Iterator[StepRows]]) -> Feed:
        return Feed(steps, _collate)


def _collate(job: CollateJob) -> Batch:
    prompts, completions = [], []
    for ids, weights in (document.read() for document in job.documents):
        start = int(np.flatnonzero(weights)[0]) - 1
        prompts.append(ids[:start])
        completions.append((ids[start:], weights[start:]))
    batch = collate(completions, "padded", [document.source for document in job.documents])
    return replace(batch, model_inputs=_encoder_inputs(prompts))


def _encoder_inputs(prompts: Sequence[np.ndarray]) -> dict[str, Tensor]:
    padded = collate([(ids, np.zeros(len(ids), np.float32)) for ids in prompts], "padded")
    return {"input_ids": padded.input_ids, "attention_mask": padded.attention_mask.long()}
