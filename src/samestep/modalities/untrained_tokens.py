"""Warns if the training data has special tokens whose embeddings are frozen, and were never trained.

A base model often has the tokens of a chat template, or spare rows, that its pretraining never saw. Their input rows
have decayed to nothing, or their output rows have all moved in the same way. An adapter cannot tell such rows apart,
so the model never learns to end its turn.
"""

import logging
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from samestep.errors import some
from samestep.modalities.base import Modality
from samestep.models.pretrained import StoredWeights

log = logging.getLogger(__name__)

_DOCUMENTS, _SAMPLED_ROWS = 1000, 4096
_NEARLY_ZERO = 0.01  # of the median norm of an input row
# A share of the median distance between an output row and the mean row. The row that ends a turn is 0.02 from its
# nearest neighbor in SmolLM2-135M, and 0.2 in its instruction-tuned version.
_NEARLY_EQUAL = 0.1


def warn_of_untrained_tokens(modality: Modality) -> None:
    spec, model_spec = modality.config.model, modality.model
    may_be_frozen = spec.init == "pretrained" and (spec.lora or spec.freeze) and modality.needs.labels == "tokens"
    if modality.needs.head == "score":  # which predicts no token
        return
    if not may_be_frozen or model_spec.module is not None or model_spec.has_new_tokens:
        return
    if not (tokens := _added_tokens_in_use(modality)):
        return
    model = model_spec.unplaced()
    names = {id(weight): name for name, weight in model.named_parameters() if not weight.requires_grad}
    inputs, outputs = (
        layer and names.get(id(layer.weight)) for layer in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    stored, untrained = StoredWeights(model_spec.architecture.meta_model(), spec.source.base), set[int]()
    for name, find in ((inputs, _nearly_zero), (outputs, _nearly_equal_to_another)):
        if name and name in stored.expected:
            untrained.update(find(stored.read([name])[name], tokens))
    if untrained and model_spec.tokenizer is not None:
        texts = model_spec.tokenizer.convert_ids_to_tokens(sorted(untrained))
        log.warning(
            f"The data has the tokens {some(map(repr, texts))}, whose embeddings look untrained and are frozen, so "
            "the model may never learn them. Train them with model.keep_trainable=[embeddings,head]"
        )


def _added_tokens_in_use(modality: Modality) -> list[int]:
    """Those in the first documents. A special token counts only as a target, which leaves out an image's tokens."""
    added = getattr(modality.model.tokenizer, "added_tokens_decoder", {})
    ordinary, used = [number for number, token in added.items() if not token.special], set[int]()
    for source in modality.datasets.train.sources if added and modality.datasets.trains else ():
        for document in islice(source.rows.examples(), _DOCUMENTS):
            ids, weights = document.read()
            used.update(ids[(weights > 0) | np.isin(ids, ordinary)].tolist())
    return sorted(used & added.keys())


def _nearly_zero(rows: Tensor, tokens: list[int]) -> list[int]:
    typical = _sample(rows).norm(dim=1).median()
    return [token for token in tokens if rows[token].norm() < _NEARLY_ZERO * typical]


def _nearly_equal_to_another(rows: Tensor, tokens: list[int]) -> list[int]:
    """Resizing the embeddings gives each new row about the mean of the others, so the mean counts as a row too."""
    mean = rows.mean(dim=0)
    limit = _NEARLY_EQUAL * (_sample(rows) - mean).norm(dim=1).median()
    neighbors = sum((torch.cdist(rows[tokens], part) < limit).sum(dim=1) for part in rows.split(_SAMPLED_ROWS))
    is_untrained = (neighbors > 1) | ((rows[tokens] - mean).norm(dim=1) < limit)  # a row is its own neighbor
    return [token for token, flag in zip(tokens, is_untrained.tolist(), strict=True) if flag]


def _sample(rows: Tensor) -> Tensor:
    return rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
