"""Operations on fake tensors, remembered by their arguments' shapes.

torch has such a cache too. This one covers only what a trace needs, and is several times as quick.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed._tools.fake_collectives
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode

_ATEN, _CPU = torch.ops.aten, torch.device("cpu")


class _Result(NamedTuple):
    source: int | None  # the input whose storage it has
    is_input: bool
    storage_bytes: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]


class FakeDispatcher:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._known: dict[Any, Any] = {}

    def run(self, operation: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        """`inputs` are the tensors among the arguments."""
        if not _repeats(operation) or not all(isinstance(tensor, FakeTensor) for tensor in inputs):
            return self._work_out(operation, args, kwargs)
        key = operation, _described(args), _described(list(kwargs.items()))
        if key in self._known:
            return self._rebuilt(self._known[key], inputs)
        result = self._work_out(operation, args, kwargs)
        if all(tensor.device == _CPU for tensor in tensors_in([result])):
            self._known[key] = _recipe(result, inputs)
        return result

    def _work_out(self, operation: Any, args: Any, kwargs: Any) -> Any:
        with self._mode:
            if operation is _ATEN._grouped_mm.default:  # whose own rule takes only bf16
                left, right, groups = args[:3]
                stacked = (len(groups),) if right.ndim == 2 else ()
                return left.new_empty(*stacked, left.shape[-2], right.shape[-1])
            try:
                return operation(*args, **kwargs)
            except DataDependentOutputException:
                if operation is not _ATEN._local_scalar_dense.default:
                    raise
                return args[0].dtype == torch.bool or (1.0 if args[0].is_floating_point() else 1)

    def _rebuilt(self, recipe: Any, inputs: list[Tensor]) -> Any:
        if not isinstance(recipe, _Result):
            nested = isinstance(recipe, list | tuple)
            return type(recipe)(self._rebuilt(each, inputs) for each in recipe) if nested else recipe
        if recipe.source is None:
            storage = torch.UntypedStorage(recipe.storage_bytes, device="meta")
        elif recipe.is_input:
            return inputs[recipe.source]
        else:
            storage = inputs[recipe.source].untyped_storage()
        shape_only = torch.empty(0, dtype=recipe.dtype, device="meta").set_(storage, *recipe.geometry)
        return FakeTensor(self._mode, shape_only, _CPU)


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


@cache
def _repeats(operation: Any) -> bool:
    """Not if it may change an argument's shape."""
    reshapes = torch.Tag.inplace_view in operation.tags or any(each.is_out for each in operation._schema.arguments)
    return operation.namespace in ("aten", "samestep", "_c10d_functional") and not reshapes


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride(), value.storage_offset()
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)


def _recipe(result: Any, inputs: list[Tensor]) -> Any:
    if not isinstance(result, Tensor):
        return type(result)(_recipe(each, inputs) for each in result) if isinstance(result, list | tuple) else result
    storage = result.untyped_storage()
    same = [at for at, tensor in enumerate(inputs) if tensor is result]
    sharing = same or [at for at, tensor in enumerate(inputs) if tensor.untyped_storage() is storage]
    geometry = result.storage_offset(), result.shape, result.stride()
    return _Result(sharing[0] if sharing else None, bool(same), storage.nbytes(), result.dtype, geometry)
