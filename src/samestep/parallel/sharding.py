"""Changing a skeleton from outside: cutting its weights, and standing in for its modules."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samestep.parallel.collectives import Group


@dataclass(frozen=True)
class Cut:
    """The model holds a part of this weight, as a plain tensor."""

    dim: int
    whole: torch.Size


class WeightSharder:
    def __init__(self, model: nn.Module) -> None:
        self.cuts: dict[str, Cut] = {}
        self._model = model
        self._names: dict[nn.Parameter, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._names.setdefault(parameter, []).append(name)

    def cut(self, weight: nn.Parameter, dim: int, group: Group) -> None:
        """Everywhere that it is used, so that tied weights stay tied. A part is not cut again."""
        if names := self._names.pop(weight, None):
            span = group.span(weight.shape[dim])
            part = nn.Parameter(weight.detach().narrow(dim, span.start, len(span)).clone(), weight.requires_grad)
            for name in names:
                owner, _, attribute = name.rpartition(".")
                setattr(self._model.get_submodule(owner), attribute, part)
            self.cuts[names[0]] = Cut(dim, weight.shape)


class StandIn(nn.Module):
    """Has the attributes of `module` and none of its weights. Calling it calls `call`."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_original=module, forward=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


@contextmanager
def rewired(layers: nn.ModuleList, calls: Mapping[int, Callable[..., Any]]) -> Iterator[None]:
    """The model's own loop runs on, and meets `calls` in place of those layers and their hooks."""
    before = {index: layers[index] for index in calls}
    try:
        for index, call in calls.items():
            layers[index] = StandIn(before[index], call)
        yield
    finally:
        for index, layer in before.items():
            layers[index] = layer


def hidden_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def with_hidden(hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def changed(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A module's output, which is the hidden state or a tuple that starts with it."""
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)
