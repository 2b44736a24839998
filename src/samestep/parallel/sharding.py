"""Edits a meta-device model from outside: shards its weights, and replaces its modules with proxies."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samestep.parallel.collectives import Group


@dataclass(frozen=True)
class WeightShard:
    """Describes a weight of which the model holds only a shard, as a plain tensor."""

    dim: int
    full_shape: torch.Size


class WeightSharder:
    def __init__(self, model: nn.Module) -> None:
        self.shards: dict[str, WeightShard] = {}
        self._model = model
        self._names: dict[nn.Parameter, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._names.setdefault(parameter, []).append(name)

    def shard(self, weight: nn.Parameter, dim: int, group: Group) -> None:
        """Replaces `weight` with its shard under all its names, so that tied weights stay tied and are sharded once."""
        if names := self._names.pop(weight, None):
            chunk = group.chunk_range(weight.shape[dim])
            local = nn.Parameter(weight.detach().narrow(dim, chunk.start, len(chunk)).clone(), weight.requires_grad)
            for name in names:
                set_tensor(self._model, name, local)
            self.shards[names[0]] = WeightShard(dim, weight.shape)


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


class ProxyModule(nn.Module):
    """Exposes the attributes of `module` without registering its weights, and runs `call` as its forward."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_original=module, forward=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


@contextmanager
def replaced_layers(layers: nn.ModuleList, calls: Mapping[int, Callable[..., Any]]) -> Iterator[None]:
    """Temporarily makes the model's own loop run `calls` in place of those layers and their hooks."""
    originals = {index: layers[index] for index in calls}
    try:
        for index, call in calls.items():
            layers[index] = ProxyModule(originals[index], call)
        yield
    finally:
        for index, layer in originals.items():
            layers[index] = layer


def hidden_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def with_hidden(hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def map_hidden(output: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Applies `function` to a module's output, which is the hidden state or a tuple that starts with it."""
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)
