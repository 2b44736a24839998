"""The loss of a user's module: theirs, the module's own, or next-token prediction."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.errors import InputError, brief

_IGNORED_LABEL = -100
_UNNAMED = ""

#: By name, a sum and what it is to be divided by.
Sums = dict[str, tuple[Any, Any]]


class WholeLoss(Protocol):
    """What `engine.own_step` runs on a pass."""

    @property
    def model(self) -> Any: ...

    @property
    def counts_first(self) -> bool:
        """Whether `counts` can tell, before any pass has run."""

    def counts(self, batch: Any) -> dict[str, float] | None: ...

    def __call__(self, batch: Any, rows: int, counts: Mapping[str, float] | None) -> tuple[Sums, Sums]:
        """The losses, and further figures. One of those that is divided by None is a plain count."""

    def measure(self, batch: Any) -> Sums:
        """The figures that only an evaluation has."""


@dataclass(frozen=True)
class OwnLoss:
    model: nn.Module
    loss: Callable[[Any, Any], Any] | None
    count: Callable[[Any], Any] | None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None

    @property
    def counts_first(self) -> bool:
        return self.count is not None

    def counts(self, batch: Any) -> dict[str, float] | None:
        """None if only the loss can tell."""
        if self.count is None:
            return None
        counts = self.count(batch)
        return {name: float(n) for name, n in (counts if isinstance(counts, Mapping) else {_UNNAMED: counts}).items()}

    def __call__(self, batch: Any, rows: int, counts: Mapping[str, float] | None) -> tuple[Sums, Sums]:
        given = self.loss(self.model, batch) if self.loss else self._own(batch, rows, counts)
        named = given if isinstance(given, Mapping) else {_UNNAMED: given}
        if counts is None:
            return {name: _pair(value, "loss") for name, value in named.items()}, {}
        sums = {}
        for name in {**counts, **named}:
            title = f"the loss {name}".strip()
            if name not in counts or (name not in named and counts[name]):
                raise InputError(f"loss and count should give the same names, and only one of them has {title}")
            if name in named:
                value = named[name]
                sums[name] = _pair(value if isinstance(value, tuple | list) else (value, counts[name]), "loss")
                if abs(float(sums[name][1]) - counts[name]) > 1e-5 * abs(counts[name]):
                    raise InputError(f"count gave {counts[name]:g} for {title}, and loss {float(sums[name][1]):g}")
        return sums, {}

    def measure(self, batch: Any) -> Sums:
        found = self.metrics(self.model, batch) if self.metrics else {}
        if not isinstance(found, Mapping):
            raise InputError(f"metrics should return a dict of names to (sum, count), not {brief(found)}")
        return {name: _pair(value, f"the metric {name}") for name, value in found.items()}

    def _own(self, batch: Any, rows: int, counts: Mapping[str, float] | None) -> Any:
        is_text = isinstance(batch, Mapping) and "input_ids" in batch
        if is_text and ("weights" in batch or ("labels" not in batch and _is_causal(self.model))):
            return self._next_token(batch)
        if isinstance(batch, Mapping) and not self._takes_one(batch):
            output = self.model(**batch)
        else:
            output = (
                self.model(*batch) if isinstance(batch, tuple | list) and not self._takes_one() else self.model(batch)
            )
        if isinstance(output, tuple) and len(output) == 2 and _is_number(output[0]) and _is_count(output[1]):
            return output
        mean = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        mean = mean[0] if isinstance(mean, tuple) else mean
        if not isinstance(mean, Tensor) or mean.ndim:
            raise InputError("the model returns no loss; give Trainer a loss=, which is (model, batch) -> (sum, count)")
        count = sum(counts.values()) if counts is not None else self._averaged_over(batch, rows)
        return (mean * count, count) if count else (0.0, 0)  # a mean of nothing is NaN

    def _takes_one(self, names: Any = ()) -> bool:
        """Whether the model's forward wants the batch as it is."""
        taken = list(inspect.signature(self.model.forward).parameters.values())
        return len(taken) == 1 and taken[0].kind == taken[0].POSITIONAL_OR_KEYWORD and taken[0].name not in names

    def _averaged_over(self, batch: Any, rows: int) -> int:
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return rows
        return int(((labels[..., 1:] if _is_causal(self.model) else labels) != _IGNORED_LABEL).sum())

    def _next_token(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        ids, accepted = batch["input_ids"], inspect.signature(self.model.forward).parameters
        weights = batch.get("weights", batch.get("attention_mask", torch.ones_like(ids)))[:, 1:].float()
        if "labels" in batch:
            weights = weights * (batch["labels"][:, 1:] != _IGNORED_LABEL)
        output = self.model(ids, **{key: batch[key] for key in ("attention_mask",) if key in batch and key in accepted})
        logits = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
            raise InputError("the model returns no logits for each token; give Trainer a loss=")
        losses = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none")
        return (losses * weights.flatten()).sum(), weights.sum()


def _is_causal(model: Any) -> bool:
    """Such a model shifts its labels, and so never predicts the first."""
    from transformers import PreTrainedModel
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    inner = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    names = [kind.__name__ for kind in type(inner).__mro__]
    return any(name.endswith("ForCausalLM") or name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for name in names)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))


def _is_count(value: Any) -> bool:
    """Unlike a prediction for one row."""
    return _is_number(value) and getattr(value, "shape", ()) == () and not getattr(value, "requires_grad", False)


def _pair(value: Any, title: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2 or not all(map(_is_number, value)):
        raise InputError(
            f"{title} should give two numbers, (sum, count), not {brief(value)}: a mean would depend on the layout"
        )
    if not _is_count(value[1]):
        raise InputError(f"{title} should give a count with no dimension and no gradient, not {brief(value[1])}")
    return value[0], value[1]
