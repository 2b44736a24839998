"""Puts image features in place of their placeholder tokens without waiting for the device.

transformers finds the placeholders with a boolean mask, compares their number with the features', and then indexes
with the mask. On a GPU each of these waits for the device. Here the model's own search and comparison run on the
host's copy of the token ids, and indexing with the mask uses the indices that were found there.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from samestep.devices import is_gpu


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor without blocking the host."""
    return tensor.pin_memory().to(device, non_blocking=True) if is_gpu(device) else tensor.to(device)


@contextmanager
def found_on_host(model: Any, ids: Tensor, host_ids: Tensor) -> Iterator[None]:
    """In this context, the model looks for the placeholders of `ids` in `host_ids`."""
    owner = model.base_model
    if not _has_usual_signature(search := getattr(owner, "get_placeholder_mask", None)):
        yield
        return
    owner.get_placeholder_mask = partial(_search_on_host, search, ids, host_ids)
    try:
        yield
    finally:
        del owner.get_placeholder_mask


def _has_usual_signature(search: Any) -> bool:
    names = list(inspect.signature(search).parameters) if search else []
    return names[:2] == ["input_ids", "inputs_embeds"] and all(name.endswith("_features") for name in names[2:])


def _search_on_host(
    search: Any, ids: Tensor, host_ids: Tensor, /, input_ids: Any = None, inputs_embeds: Any = None, *args: Any,
    **kwargs: Any,
) -> Any:  # fmt: skip
    if input_ids is not ids or inputs_embeds is None:
        return search(input_ids, inputs_embeds, *args, **kwargs)
    same_shape = torch.zeros((), dtype=inputs_embeds.dtype, device="cpu").expand(inputs_embeds.shape)
    masks = search(host_ids, same_shape, *args, **kwargs)
    return tree_map_only(Tensor, partial(_IndexedMask.of, device=ids.device), masks)


class _IndexedMask(Tensor):
    """A mask of shape (rows, tokens), or with a further axis along which it is constant, that knows its indices."""

    plain: Tensor
    places: tuple[Tensor, ...]  # the rows and the columns where it is true

    @classmethod
    def of(cls, on_host: Tensor, device: torch.device) -> Tensor:
        per_token = on_host if on_host.ndim == 2 else on_host[..., 0]
        mask = to_device(per_token.contiguous(), device)
        mask = mask if on_host.ndim == 2 else mask[..., None].expand(on_host.shape)
        return cls._wrap(mask, to_device(per_token.nonzero().T.contiguous(), device).unbind())

    @classmethod
    def _wrap(cls, plain: Tensor, places: tuple[Tensor, ...]) -> Tensor:
        mask = plain.as_subclass(cls)
        mask.plain, mask.places = plain, places
        return mask

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.masked_scatter and len(args) == 3 and isinstance(mask := args[1], cls):
            return args[0].index_put(mask.places, args[2].reshape(-1, args[0].shape[-1]))
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            first, *others = args[1] if isinstance(args[1], tuple) else (args[1],)
            if isinstance(first, cls) and first.plain.ndim == 2:
                return func(args[0], (*first.places, *others), *args[2:])
        plain_args, plain_kwargs = tree_map_only(cls, lambda mask: mask.plain, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if isinstance(mask := args[0] if args else None, cls):
            drops_last_axis = func is Tensor.__getitem__ and mask.plain.ndim == 3 and args[1] == (..., 0)
            if result is mask.plain or drops_last_axis:
                return cls._wrap(result, mask.places)
        return result
