"""The config's model as a sequence classifier, and the files that its export needs."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.data.labels import REGRESSION, SINGLE_LABEL, Labels
from samestep.distributed import World
from samestep.errors import InputError, some
from samestep.modalities.model_spec import SCORE_HEAD, ModelSpec
from samestep.models import classifier
from samestep.models.architecture import Architecture, read_json
from samestep.models.encoder_network import EncoderNetwork, run_encoder
from samestep.models.tokenizer import Vocabulary, load_vocabulary
from samestep.types import Batch, Needs

log = logging.getLogger(__name__)

#: The key of `Labels.is_ordered` in a checkpoint's metadata.
LABELS_ORDERED = "labels_ordered"
# For an encoder that has no chat template. It needs no new token, and the model pools at the one that it expects.
_ENCODER_TEMPLATE = "{{ cls_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ sep_token }}{% endfor %}"


class ScoredModelSpec(ModelSpec):
    """Its architecture has the outputs of the stored config until `use_labels` is called."""

    def __init__(self, config: Config, needs: Needs, has_chats: Callable[[], bool]) -> None:
        super().__init__(config, needs, has_chats)
        for key in {"num_labels", "id2label", "label2id", "problem_type"} & config.model.overrides.keys():
            raise InputError(f"model.overrides.{key}: the objective decides the model's outputs; leave it out")
        fields = read_json(config.model.source.base, "config.json") if config.model.name else None
        self.is_decoder = classifier.reads_last_token(fields or {})
        self.supports = ModelSpec.supports - {"prompts"} if self.is_decoder else frozenset({"recompute"})
        adapter = config.model.source.adapter
        self._adapter_labels = _labels_in(read_json(adapter, classifier.ADAPTER_CONFIG_FILE) if adapter else None)
        #: The labels that the pretrained model or its adapter was trained for, if it is a classifier.
        self.stored_labels = self._adapter_labels or _labels_in(fields if config.model.init == "pretrained" else None)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if not self.is_decoder:
            vocabulary = load_vocabulary(self.config.model, lambda: False)
            if (tokenizer := vocabulary.tokenizer) is not None and tokenizer.cls_token and tokenizer.sep_token:
                if not tokenizer.chat_template and self._has_chats():
                    log.info("Chats are written as `role: content` between separators. The export gets that template")
                    tokenizer.chat_template = _ENCODER_TEMPLATE
                return vocabulary
        return load_vocabulary(self.config.model, self._has_chats)

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture.load(self.config.model, self.vocabulary, classifier=True)

    @cached_property
    def positions(self) -> int | None:
        """The most tokens of a document. RoBERTa's positions begin after its pad id."""
        positions = self.architecture.positions
        if self.is_decoder or positions is None:
            return positions
        embeddings = getattr(self.architecture.meta_model().base_model, "embeddings", None)
        skipped = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        return positions if skipped is None else positions - skipped - 1

    def use_labels(self, labels: Labels) -> None:
        if (theirs := self._adapter_labels) and theirs.names != labels.names:
            raise InputError(
                f"the adapter {self.config.model.source.adapter} has a head for {some(theirs.names)}, and this run "
                f"needs one for {some(labels.names)}; merge it with `samestep export --merge`, and start from that"
            )
        self._labels = labels
        if self.config.model.name:
            self.architecture = self.architecture.with_labels(labels.problem_type, labels.names)

    def metadata(self) -> dict[str, Any]:
        head = {"problem_type": self._labels.problem_type, "names": list(self._labels.names)}
        return {SCORE_HEAD: head, LABELS_ORDERED: self._labels.is_ordered}

    def network(self, model: Any, longest_document: int, device: torch.device, dtype: torch.dtype) -> Any:
        if self.is_decoder:
            return super().network(model, longest_document, device, dtype)
        return EncoderNetwork(model, device, dtype)

    def plain_forward(self, model: Any, batch: Batch, **options: Any) -> Any:
        if not self.is_decoder:
            return run_encoder(model, batch)
        model.config.get_text_config().pad_token_id = None  # so that transformers reads the last token
        output = super().plain_forward(model, batch)
        if options:  # a classifier does not return the routers' logits
            output.router_logits = super().plain_forward(model.base_model, batch, **options).router_logits
        return output

    def load(self, tensors: Mapping[str, Tensor], checkpoint: Checkpoint | None, world: World) -> None:
        name, names = self.config.model.name, self._labels.names
        if checkpoint is not None:
            self._check_same_head(checkpoint)
        elif self.stored_labels and (self._adapter_labels or self.architecture.keeps_head):
            log.info(f"The score head of {name} is kept, since it has the same outputs")
        elif self.stored_labels:
            log.warning(
                f"The score head is new: that of {name} is for {some(self.stored_labels.names)}, "
                f"and this run needs one for {some(names)}"
            )
        elif self.config.model.init == "pretrained" and not self._adapter:
            log.info(f"The score head is new, since {name} is no classifier")
        super().load(tensors, checkpoint, world)

    def save(self, folder: Path, last_tokens: set[int], chat_template_kwargs: Mapping[str, Any]) -> None:
        """transformers reads a decoder at the last token that is not padding, so none of `last_tokens` may be that."""
        config, tokenizer = copy.deepcopy(self.architecture.config), copy.deepcopy(self.tokenizer)
        if chat_template_kwargs:  # for a scorer, which has to render chats in the same way
            config.chat_template_kwargs = dict(chat_template_kwargs)
        if self.is_decoder:
            padding = config.get_text_config().pad_token_id = self._padding_id(last_tokens)
            if tokenizer is not None:
                tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"  # as positions begin at 0
                if padding not in (None, tokenizer.pad_token_id):
                    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)
                    level = logging.WARNING if self.config.model.pad_token else logging.INFO
                    log.log(level, f"The export pads with {tokenizer.pad_token}, since that token ends no document")
            if padding is None:
                log.warning("Each special token ends some document, so the export has no pad id and takes no batches")
        replace(self.architecture, config=config).save(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)

    def _padding_id(self, last_tokens: set[int]) -> int | None:
        tokenizer, text = self.tokenizer, self.architecture.text
        if tokenizer is None:
            candidates = chain([getattr(text, "pad_token_id", None)], range(text.vocab_size))
        else:
            special = (number for number, token in tokenizer.added_tokens_decoder.items() if token.special)
            candidates = chain([tokenizer.pad_token_id, tokenizer.eos_token_id], special)
        return next(
            (n for n in candidates if n is not None and 0 <= n < text.vocab_size and n not in last_tokens), None
        )

    def _check_same_head(self, checkpoint: Checkpoint) -> None:
        if (stored := checkpoint.metadata.get(SCORE_HEAD)) is None:
            raise InputError(f"{checkpoint.path} has no score head; start a new run with its export as model.name")
        if stored["names"] != list(self._labels.names):
            raise InputError(
                f"{checkpoint.path} has a head for {some(stored['names'])}, and this run needs one for "
                f"{some(self._labels.names)}; start a new run with its export as model.name"
            )


def _labels_in(fields: dict[str, Any] | None) -> Labels | None:
    """The labels in a config.json, if it is a classifier's. transformers leaves out those that are its defaults."""
    if not fields or not classifier.describes_classifier(fields):
        return None
    by_index = fields.get("id2label") or {index: f"LABEL_{index}" for index in range(fields.get("num_labels", 2))}
    names = tuple(str(by_index[index]) for index in sorted(by_index, key=int))
    return Labels(fields.get("problem_type") or (REGRESSION if len(names) == 1 else SINGLE_LABEL), names)


def architecture_without_data(config: Config) -> Architecture:
    """For `samestep plan`. A score head takes next to no memory, so the stored config's number of outputs serves."""
    architecture = Architecture.load(config.model, classifier=True)
    if not classifier.reads_last_token(architecture.config.to_dict()):
        raise InputError(
            f"{config.model.name} is an encoder, which every device holds in full, so there is no layout to plan"
        )
    return architecture
