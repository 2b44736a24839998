"""Runs operators on fake tensors, and caches each result's metadata by the shapes of the arguments.

torch has such a cache too. This one covers only what a trace needs, and is several times faster.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed._tools.fake_collectives
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode

_ATEN, _CPU = torch.ops.aten, torch.device("cpu")


class _TensorMetadata(NamedTuple):
    source: int | None  # the index of the input whose storage the result shares
    is_input: bool
    storage_bytes: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]


class FakeDispatcher:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._cache: dict[Any, Any] = {}

    def run(self, op: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        """`inputs` are the tensors among the arguments."""
        if not _is_cacheable(op) or not all(isinstance(tensor, FakeTensor) for tensor in inputs):
            return self._run_uncached(op, args, kwargs)
        key = op, _cache_key(args), _cache_key(list(kwargs.items()))
        if key in self._cache:
            return self._from_metadata(self._cache[key], inputs)
        result = self._run_uncached(op, args, kwargs)
        if all(tensor.device == _CPU for tensor in tensors_in([result])):
            self._cache[key] = _metadata(result, inputs)
        return result

    def _run_uncached(self, op: Any, args: Any, kwargs: Any) -> Any:
        with self._mode:
            if op is _ATEN._grouped_mm.default:  # torch's shape function for it accepts only bf16
                left, right, groups = args[:3]
                stacked = (len(groups),) if right.ndim == 2 else ()
                return left.new_empty(*stacked, left.shape[-2], right.shape[-1])
            try:
                return op(*args, **kwargs)
            except DataDependentOutputException:
                if op is not _ATEN._local_scalar_dense.default:
                    raise
                # `.item()` reads as True or 1.
                return args[0].dtype == torch.bool or (1.0 if args[0].is_floating_point() else 1)

    def _from_metadata(self, metadata: Any, inputs: list[Tensor]) -> Any:
        if not isinstance(metadata, _TensorMetadata):
            nested = isinstance(metadata, list | tuple)
            return type(metadata)(self._from_metadata(item, inputs) for item in metadata) if nested else metadata
        if metadata.source is None:
            storage = torch.UntypedStorage(metadata.storage_bytes, device="meta")
        elif metadata.is_input:
            return inputs[metadata.source]
        else:
            storage = inputs[metadata.source].untyped_storage()
        shape_only = torch.empty(0, dtype=metadata.dtype, device="meta").set_(storage, *metadata.geometry)
        return FakeTensor(self._mode, shape_only, _CPU)


def tensors_in(values: Any) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_in(value)
    return tensors


@cache
def _is_cacheable(op: Any) -> bool:
    """An operator that may change the shape of an argument has to run every time."""
    reshapes = torch.Tag.inplace_view in op.tags or any(argument.is_out for argument in op._schema.arguments)
    return op.namespace in ("aten", "samestep", "_c10d_functional") and not reshapes


def _cache_key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride(), value.storage_offset()
    return tuple(map(_cache_key, value)) if isinstance(value, list | tuple) else (type(value), value)


def _metadata(result: Any, inputs: list[Tensor]) -> Any:
    if not isinstance(result, Tensor):
        return type(result)(_metadata(item, inputs) for item in result) if isinstance(result, list | tuple) else result
    storage = result.untyped_storage()
    same = [i for i, tensor in enumerate(inputs) if tensor is result]
    sharing = same or [i for i, tensor in enumerate(inputs) if tensor.untyped_storage() is storage]
    geometry = result.storage_offset(), result.shape, result.stride()
    return _TensorMetadata(sharing[0] if sharing else None, bool(same), storage.nbytes(), result.dtype, geometry)
