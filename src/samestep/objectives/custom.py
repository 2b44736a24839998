"""The objective of a run with a user's parts: their loss function, the module's own loss, or next-token prediction.

A step minimizes the sum of the means of its named losses. The engine divides by one count only, the sum of all counts,
so each named loss is weighted by that sum over its own count.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.data.custom_batch import IGNORED_LABEL, CustomBatch
from samestep.distributed import World
from samestep.errors import InputError, brief
from samestep.metrics import FAILED_CHECK, sum_exactly, summed_over_ranks, widest_float
from samestep.types import Metrics, Needs, Objective, StepData

_UNNAMED = ""

#: By name, a sum and the count that it is to be divided by. Each is a number or a tensor.
_Sums = dict[str, tuple[Any, Any]]


class CustomObjective(Objective):
    def __init__(
        self,
        world: World,
        loss: Callable[[Any, Any], Any] | None,
        count: Callable[[Any], Any] | None,
        metrics: Callable[[Any, Any], Mapping[str, Any]] | None,
        training: bool,
        bitwise: bool = False,
    ) -> None:
        """The user's `metrics` function runs only in evaluations."""
        self._world, self._loss, self._count, self._training = world, loss, count, training
        self._metrics = None if training else metrics
        self._loss_names: set[str] = set()
        self._bitwise = bitwise
        self.needs = Needs(head="module", counts_first=training and count is not None)

    def prepare(self, step: StepData, engine: Any) -> StepData:
        if self._count is None:
            return step
        batches = [batch.to(self._world.device) for batch in step.batches]
        counts = [_named(self._count(batch.value)) for batch in batches]
        real = [named for batch, named in zip(batches, counts, strict=True) if not batch.is_dummy]
        weights = self._loss_weights(real) if self._training else {}
        prepared = [replace(b, counts=c, loss_weights=weights) for b, c in zip(batches, counts, strict=True)]
        return replace(step, batches=prepared)

    def count(self, batch: Any) -> Tensor:
        return sum(map(self._tensor, () if batch.is_dummy else batch.counts.values()), self._tensor(0))

    def __call__(self, batch: Any, head: Any) -> tuple[Tensor, Metrics]:
        """`batch` is a `CustomBatch`, and `head` is the model."""
        metrics: Metrics = {}
        result = self._loss(head, batch.value) if self._loss else _default_loss(head, batch)
        total = self._tensor(0)
        for name, (value, count) in self._with_counts(_named(result), batch.counts, metrics).items():
            _check(metrics, count < 0, f"{_title(name)} has a count of {_shown(count)}; a count cannot be negative")
            loss, count = self._ratio(value, count)
            total = total + loss * batch.loss_weights.get(name, 1.0)
            metrics[f"loss/{name}" if name else "loss"] = loss.detach(), count
        if self._training:  # where "loss" is the weighted sum, which the engine reports if it knows the count
            metrics.pop("loss", None)
            if not self.needs.counts_first:
                metrics["loss"] = total.detach(), count
        if self._metrics:
            metrics |= self._user_metrics(self._metrics(head, batch.value), taken=metrics)
        if batch.is_dummy:
            zero = self._tensor(0)
            return zero, {"loss": (zero, zero)} if self._training and not self.needs.counts_first else {}
        return total, metrics

    def derive(self, values: Mapping[str, float]) -> dict[str, float]:
        means = [values.get(f"loss/{name}", math.nan) for name in self._on_any_rank(self._loss_names)]
        return {"loss": sum(known) if (known := [mean for mean in means if not math.isnan(mean)]) else math.nan}

    def _on_any_rank(self, names: Iterable[str]) -> list[str]:
        return sorted(summed_over_ranks(dict.fromkeys(names, (0, 0)), self._world))

    def _loss_weights(self, counts: list[dict[str, Any]]) -> dict[str, Tensor]:
        names = self._on_any_rank(name for named in counts for name in named)
        if len(names) < 2:
            return {}
        terms = [torch.stack([self._tensor(named.get(name, 0)) for name in names]) for named in ({}, *counts)]
        if self._bitwise:
            totals = sum_exactly(torch.stack(terms), self._world)
        else:
            totals = self._world.all_reduce_sum(sum(terms[1:], terms[0]))
        return dict(zip(names, totals.sum() / torch.where(totals > 0, totals, 1.0), strict=True))

    def _with_counts(self, losses: Mapping[str, Any], counts: Mapping[str, Any] | None, metrics: Metrics) -> _Sums:
        """Each loss as (sum, count). A loss may leave out its count if the user's count function gives it."""
        self._loss_names.update(losses)
        if counts is None:
            if self._training and len(self._loss_names) != 1:
                raise InputError("several losses need Trainer's count=, which is batch -> {name: count}")
            return {name: _pair(value, "loss") for name, value in losses.items()}
        sums = {}
        for name in {**counts, **losses}:
            mismatch = f"loss and count should give the same names, and only one of them has {_title(name)}"
            _check(metrics, name not in counts or (name not in losses and counts[name] != 0), mismatch)
            if name in losses:
                value, expected = losses[name], counts[name]
                sums[name] = _, count = _pair(value if isinstance(value, tuple | list) else (value, expected), "loss")
                message = f"count gave {_shown(expected)} for {_title(name)}, and loss {_shown(count)}"
                _check(metrics, abs(count - expected) > 1e-5 * abs(expected), message)
        return sums

    def _user_metrics(self, result: Any, taken: Metrics) -> Metrics:
        if not isinstance(result, Mapping):
            raise InputError(f"metrics should return a dict of names to (sum, count), not {brief(result)}")
        for name in result.keys() & {*taken, "loss", "kind", "step", "set"}:
            raise InputError(f"a record has a field called {name}; give that metric another name")
        return {name: self._ratio(*_pair(value, f"the metric {name}")) for name, value in result.items()}

    def _ratio(self, value: Any, count: Any) -> tuple[Tensor, Tensor]:
        """With a count of 0 the sum is taken as 0, because the mean of nothing times 0 is NaN."""
        if _is_on_host(count):
            return self._tensor(value if count else 0), self._tensor(count).detach()
        count = self._tensor(count).detach()
        return torch.where(count > 0, self._tensor(value), 0), count

    def _tensor(self, number: Any) -> Tensor:
        device = self._world.device
        if isinstance(number, Tensor) and (number.requires_grad or number.device.type == device.type):
            return number.reshape(()).to(widest_float(device)).to(device)
        return torch.full((), float(number), dtype=widest_float(device), device=device)


def _check(metrics: Metrics, failed: Any, message: str) -> None:
    """Raise now if the result is on the host. Otherwise it is raised when the metrics are read, before any save."""
    if not _is_on_host(failed):
        metrics[FAILED_CHECK + message] = failed.reshape(()), None
    elif failed:
        raise InputError(message)


def _is_on_host(number: Any) -> bool:
    return not isinstance(number, Tensor) or number.is_cpu


def _shown(number: Any) -> str:
    return f"{float(number.item() if isinstance(number, Tensor) else number):g}" if _is_on_host(number) else "a number"


def _title(name: str) -> str:
    return f"the loss {name}".strip()


def _named(result: Any) -> dict[str, Any]:
    return dict(result) if isinstance(result, Mapping) else {_UNNAMED: result}


def _default_loss(model: nn.Module, batch: CustomBatch) -> Any:
    """The loss of a module that was given without a loss function."""
    value = batch.value
    is_text = isinstance(value, Mapping) and "input_ids" in value
    if is_text and isinstance(labels := value.get("labels"), Tensor) and _is_causal(model):
        _check_labels(value["input_ids"], labels)
    if is_text and ("weights" in value or ("labels" not in value and _is_causal(model))):
        return _next_token_loss(model, value)
    if isinstance(value, Mapping) and not _takes_one_argument(model, value):
        output = model(**value)
    elif isinstance(value, tuple | list) and not _takes_one_argument(model):
        output = model(*value)
    else:
        output = model(value)
    if isinstance(output, tuple) and len(output) == 2 and _is_number(output[0]) and _is_count(output[1]):
        return output
    mean = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    mean = mean[0] if isinstance(mean, tuple) else mean
    if not isinstance(mean, Tensor) or mean.ndim:
        raise InputError("the model returns no loss; give Trainer a loss=, which is (model, batch) -> (sum, count)")
    if batch.counts is not None:
        count = sum(batch.counts.values())
    else:
        count = batch.label_counts[_is_causal(model)] if batch.label_counts else batch.rows
    return mean * count, count


def _check_labels(ids: Any, labels: Tensor) -> None:
    if isinstance(ids, Tensor) and labels.ndim == ids.ndim and labels.shape != ids.shape:
        raise InputError(
            f"labels has {labels.shape[-1]} entries and input_ids has {ids.shape[-1]}; "
            "a causal language model needs a label for each token, which is that token or -100"
        )


def _takes_one_argument(model: nn.Module, keys: Any = ()) -> bool:
    """Whether the model's forward takes the batch as it is, and not unpacked."""
    parameters = list(inspect.signature(model.forward).parameters.values())
    if len(parameters) != 1:
        return False
    return parameters[0].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD and parameters[0].name not in keys


def _next_token_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    ids, accepted = batch["input_ids"], inspect.signature(model.forward).parameters
    weights = batch.get("weights", batch.get("attention_mask", torch.ones_like(ids)))[:, 1:].float()
    if "labels" in batch:
        weights = weights * (batch["labels"][:, 1:] != IGNORED_LABEL)
    output = model(ids, **{key: batch[key] for key in ("attention_mask",) if key in batch and key in accepted})
    logits = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
        raise InputError("the model returns no logits for each token; give Trainer a loss=")
    losses = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none")
    return (losses * weights.flatten()).sum(), weights.sum()


def _is_causal(model: Any) -> bool:
    """A causal language model shifts its labels, and so never predicts the first."""
    from transformers import PreTrainedModel
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    names = [kind.__name__ for kind in type(inner).__mro__]
    return any(name.endswith("ForCausalLM") or name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for name in names)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))


def _is_count(value: Any) -> bool:
    """A count has no axes and no gradient, which tells it from the prediction for a batch of one row."""
    return _is_number(value) and getattr(value, "shape", ()) == () and not getattr(value, "requires_grad", False)


def _pair(value: Any, title: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2 or not all(map(_is_number, value)):
        raise InputError(
            f"{title} should give two numbers, (sum, count), not {brief(value)}: a mean would depend on the layout"
        )
    if not _is_count(value[1]):
        raise InputError(f"{title} should give a count with no dimension and no gradient, not {brief(value[1])}")
    return value[0], value[1]
