"""A step on speech in plain PyTorch, for `verify`. See `verify.reference`."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.data.token_dataset import Document
from samestep.modalities.speech.collator import frames_and_labels
from samestep.modalities.speech.rows import Utterance
from samestep.verify.reference import Reference


class SpeechReference(Reference):
    def _losses(self, model: Any, document: Document) -> tuple[Tensor, Tensor | float]:
        assert isinstance(document, Utterance)
        (frames, labels), (ids, weights) = frames_and_labels(document), document.read()
        heard = model.speech.projection(torch.from_numpy(frames))[None]
        options = {"output_router_logits": True} if self._balancing else {}
        with model.get_input_embeddings().register_forward_hook(
            lambda module, inputs, embedded: torch.cat([heard, embedded[:, len(frames) :]], dim=1)
        ):
            output = model(input_ids=torch.tensor(ids.astype(np.int64))[None], use_cache=False, **options)
        targets = torch.tensor((ids if labels is None else labels)[1:].astype(np.int64))
        summed = (F.cross_entropy(output.logits[0, :-1], targets, reduction="none") * torch.tensor(weights[1:])).sum()
        return summed, self._balancing and self._balancing * len(ids) * self._imbalance(output.router_logits)
