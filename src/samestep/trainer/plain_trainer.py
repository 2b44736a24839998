"""A step in plain PyTorch: transformers' eager code on the CPU, one document at a time, with full logits."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.console import quiet_libraries
from samestep.data.loader import CollateJob
from samestep.data.microbatch import BatchingConfig
from samestep.distributed import World
from samestep.modalities.base import Modality
from samestep.modalities.model_spec import ModelSpec
from samestep.models.heads import FullHead, ScoreHead
from samestep.models.structure import stored_tensors
from samestep.parallel.single import SingleDevice
from samestep.types import Batch, Head, Objective, StepData, TeacherOutput

_CPU = torch.device("cpu")


class _ExactHead(FullHead):
    """Takes the softmax in fp64. In fp32, a CPU's sum over a real vocabulary loses more than `verify` allows."""

    def logprobs_and_hits(self) -> tuple[Tensor, Tensor]:
        logits, targets = self.logits[0], self.batch.target_ids
        return -F.cross_entropy(logits.double(), targets, reduction="none").float(), logits.argmax(dim=1) == targets


class PlainTrainer:
    """It starts from the run's initial weights. An objective's reference is a second model, as it usually is."""

    def __init__(self, modality: Modality, objective: Objective, device: torch.device, balancing: float) -> None:
        """`balancing` is the weight of the experts' balancing loss. Only a user's module runs on `device`."""
        self._spec, self._objective, self._balancing = modality.model, objective, balancing
        self._model = model = self._spec.build(torch.float32, training=True)
        teacher = modality.datasets.teacher
        self._teacher = _load(teacher, teacher.build(torch.float32), _CPU).eval() if teacher else None
        if self._spec.module is None:
            _load(self._spec, model, device if objective.needs.head == "module" else _CPU)
        else:
            self._model = copy.deepcopy(model).to(device)
        self._model.eval()
        self._device, self._mismatched = device, modality.datasets.mismatched
        has_reference = objective.needs.reference or objective.needs.reference_policy
        self._temperature = modality.config.sampling.temperature
        self._initial = copy.deepcopy(model).requires_grad_(False) if has_reference else None

    def step(
        self, rows: Sequence[Sequence[Any]], collate: Callable[[CollateJob], Any], lr: float
    ) -> tuple[float, dict[str, Tensor]]:
        """The step's loss and gradients. Afterwards it takes a step of gradient descent."""

        def batch_of(documents: Sequence[Any]) -> Any:
            return collate(CollateJob(documents, BatchingConfig("padded", 0)))

        needs = self._objective.needs
        units = rows if needs.whole_rows else [[document] for row in rows for document in row if document.length != 1]
        loss = self._module_backward(units, batch_of) if needs.head == "module" else self._backward(units, batch_of)
        gradients = {}
        with torch.no_grad():
            for name, weight in self._model.named_parameters():
                if weight.grad is not None:
                    gradient, weight.grad = weight.grad.to_dense(), None
                    weight.sub_(gradient, alpha=lr)
                    gradients[name] = gradient.cpu()
        return loss, gradients

    def _module_backward(self, units: Sequence[Sequence[Any]], batch_of: Callable[..., Any]) -> float:
        objective, step = self._objective, StepData([batch_of(unit).to(self._device) for unit in units])
        batches = objective.prepare(step, None).batches
        results = [objective(batch, self._model) for batch in batches]
        counts: Any = [metrics["loss"][1] for _, metrics in results if "loss" in metrics]
        counts = counts or list(map(objective.count, batches))
        loss: Any = sum(loss for loss, _ in results) / (sum(counts) or 1)
        loss.backward()
        return loss.item()

    def _backward(self, units: Sequence[Sequence[Any]], batch_of: Callable[..., Batch]) -> float:
        batches = [batch_of(unit) for unit in units]
        count = sum(float(self._objective.count(batch)) for batch in batches) or 1
        tokens, total = sum(batch.tokens for batch in batches), 0.0
        of_step = {"kl": self._kl_baseline(units, batch_of)} if self._objective.needs.kl_baseline else {}
        for unit, batch in zip(units, batches, strict=True):
            alone = [batch] if len(unit) == 1 else [batch_of([document]) for document in unit]
            if self._objective.needs.reference_policy:
                logprobs = self._head(self._initial, batch, alone)[0].at_temperature(self._temperature).logprobs()
                batch = replace(batch, per_target={**batch.per_target, "reference": logprobs})
            elif self._initial is not None:
                reference = self._logprobs(self._initial, batch, alone)
                batch = replace(batch, per_document={**batch.per_document, **of_step, "reference": reference})
            if self._teacher is not None:
                logits = (self._teacher(d.input_ids, use_cache=False).logits[0, d.target_positions] for d in alone)
                batch = replace(batch, teacher=TeacherOutput(torch.cat([*logits])))
            head, balancing = self._head(self._model, batch, alone)
            loss = self._objective(batch, head)[0] / count
            total += loss.item()
            (loss + balancing / tokens).backward()
        return total

    @torch.no_grad()
    def _kl_baseline(self, units: Sequence[Sequence[Any]], batch_of: Callable[..., Batch]) -> Tensor:
        batches = [batch_of([self._mismatched(document)]) for (document,) in units]
        ratios = [self._logprobs(self._model, b, [b]) - self._logprobs(self._initial, b, [b]) for b in batches]
        return torch.stack(ratios).mean(dim=0).clamp(min=0)

    def _logprobs(self, model: Any, batch: Batch, documents: Sequence[Batch]) -> Tensor:
        return batch.sum_per_document(self._head(model, batch, documents)[0].logprobs() * batch.target_weights)

    def _head(self, model: Any, batch: Batch, documents: Sequence[Batch]) -> tuple[Head, Tensor | float]:
        """The head of `batch`, from running each of its documents alone; and the balancing loss times their tokens."""
        logits, balancing, has_scores = [], torch.zeros(()), self._objective.needs.head == "score"
        for document in documents:
            options = {"output_router_logits": True} if self._balancing else {}
            output = self._spec.plain_forward(model, document, **options)
            logits.append(output.logits if has_scores else output.logits[0, document.target_positions])
            if self._balancing:
                balancing = balancing + self._balancing * document.tokens * self._imbalance(output.router_logits)
        if has_scores:
            return ScoreHead(torch.cat(logits)), balancing
        targets_only = replace(batch, target_positions=torch.arange(len(batch.target_ids)))
        return _ExactHead(targets_only, torch.cat(logits)[None]), balancing

    def _imbalance(self, layers: Sequence[Tensor]) -> Tensor:
        choices, terms = self._model.config.get_text_config().num_experts_per_tok, []
        for logits in layers:
            chosen = F.one_hot(logits.topk(choices).indices, logits.shape[-1]).sum(dim=1).float()
            terms.append(logits.shape[-1] * (chosen.mean(dim=0) * logits.softmax(dim=-1).mean(dim=0)).sum())
        return torch.stack(terms).mean()


def _load(spec: ModelSpec, model: Any, device: torch.device) -> Any:
    """Give a meta-device model its initial weights, and transformers' eager code."""
    SingleDevice(model, device, torch.float32)
    spec.load(stored_tensors(model), None, World(_CPU))
    with quiet_libraries():
        model.set_attn_implementation("eager")
        model.set_experts_implementation("eager")
    return model
