"""A step in plain PyTorch: transformers' eager code on the CPU, one document at a time, with full logits."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.console import quiet_libraries
from samestep.data.token_dataset import Document
from samestep.distributed import World
from samestep.modalities.datasets import Datasets
from samestep.models.structure import stored_tensors
from samestep.objectives.dpo import ROUNDING
from samestep.parallel.single import SingleDevice
from samestep.trainer.build import assembly_of


class Reference:
    def __init__(self, inputs: Datasets, balancing: float) -> None:
        """With the run's initial weights. `balancing` is the weight of the experts' balancing loss."""
        self._objective, self._balancing = inputs.config.objective, balancing
        self._model: Any = assembly_of(inputs).meta_model(inputs, torch.float32, training=True)
        SingleDevice(self._model, torch.device("cpu"), torch.float32)
        assembly_of(inputs).load(stored_tensors(self._model), inputs, None, World(torch.device("cpu")))
        with quiet_libraries():
            self._model.set_attn_implementation("eager")
            self._model.set_experts_implementation("eager")

    def step(self, documents: Sequence[Document], lr: float) -> tuple[float, dict[str, Tensor]]:
        """The loss and the gradients, after which it takes a step of plain gradient descent."""
        total, gradients = self._backward([document for document in documents if document.length > 1]), {}
        with torch.no_grad():
            for name, weight in self._model.named_parameters():
                if weight.grad is not None:
                    gradients[name], weight.grad = weight.grad, None
                    weight.sub_(gradients[name], alpha=lr)
        return total, gradients

    def _backward(self, documents: Sequence[Document]) -> float:
        masks = (document.read()[1] for document in documents)
        sizes = [float((w if self._objective.normalize == "sum" else w > 0).sum(dtype=float)) for w in masks]
        tokens, counted, total = sum(d.length for d in documents), sum(size > 0 for size in sizes), 0.0
        for document, size in zip(documents, sizes, strict=True):
            summed, balancing = self._losses(self._model, document)
            loss = summed / ((sum(sizes) if self._objective.average == "token" else size * counted) or 1)
            total += loss.item()
            (loss + balancing / tokens).backward()
        return total

    def _losses(self, model: Any, document: Document) -> tuple[Tensor, Tensor | float]:
        """The weighted sum over its targets, and the balancing loss times its tokens."""
        ids, token_weights = document.read()
        input_ids = torch.tensor(ids.astype(np.int64))
        options = {"output_router_logits": True} if self._balancing else {}
        output = model(input_ids=input_ids[None], use_cache=False, **options)
        losses = F.cross_entropy(output.logits[0, :-1], input_ids[1:], reduction="none")
        summed = (losses * torch.tensor(token_weights[1:], dtype=torch.float64)).sum()
        return summed, self._balancing and self._balancing * len(ids) * self._imbalance(output.router_logits)

    def _imbalance(self, layers: Sequence[Tensor]) -> Tensor:
        choices, terms = self._model.config.get_text_config().num_experts_per_tok, []
        for logits in layers:
            chosen = F.one_hot(logits.topk(choices).indices, logits.shape[-1]).sum(dim=1).float()
            terms.append(logits.shape[-1] * (chosen.mean(dim=0) * logits.softmax(dim=-1).mean(dim=0)).sum())
        return torch.stack(terms).mean()


class PairReference(Reference):
    """DPO as it is usually written, with a second model."""

    def __init__(self, inputs: Datasets, balancing: float) -> None:
        super().__init__(inputs, balancing)
        self._initial = copy.deepcopy(self._model).requires_grad_(False)

    def _backward(self, documents: Sequence[Document]) -> float:
        settings, tokens, total = self._objective, sum(document.length for document in documents), 0.0
        for pair in zip(documents[0::2], documents[1::2], strict=True):
            now, balancing = zip(*(self._losses(self._model, side) for side in pair), strict=True)
            before = [self._losses(self._initial, side)[0] for side in pair]
            chosen, rejected = before[0] - now[0], before[1] - now[1]
            if chosen < -ROUNDING * before[0]:
                chosen = chosen + settings.positive_penalty * chosen
            loss = -F.logsigmoid(settings.beta * chosen - (settings.rejected_beta or settings.beta) * rejected)
            loss = (loss + settings.sft_weight * now[0] / pair[0].read()[1].sum(dtype=float)) * 2 / len(documents)
            total += loss.item()
            (loss + sum(balancing) / tokens).backward()
        return total
