"""Causal attention over documents packed end to end. No mask over the whole pass is ever built.

Queries are (1, heads, tokens, dim); keys and values may have fewer heads. The result is
(1, tokens, heads, dim).
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention as registry
from torch.nn.attention.varlen import varlen_attn

from samestep.kernels import cpu_attention

_FLASH_SHARES_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # from torch 2.13
# Not cuDNN, which makes a plan for each length that it meets.
_FOR_ANY_LENGTH = [getattr(registry.SDPBackend, name) for name in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH")]
# torch's name for each, the package that has it, and the GPU generations that it runs on.
_NEWER_FLASH = {"flash3": ("FA3", "flash_attn_interface", (9,)), "flash4": ("FA4", "flash_attn.cute", (9, 10))}
_CAUSAL = 1  # the memory-efficient kernel's `custom_mask_type`
_MOST_PADDING = 4
_efficient_forward = torch.ops.aten._efficient_attention_forward  # the public function takes no boundaries


@dataclass(frozen=True)
class AttentionMask:
    """Which keys a query sees: earlier ones of its document, within a window or its chunk."""

    boundaries: Tensor
    host_boundaries: Tensor  # a tensor too, since the compiler would specialise on a tuple's length
    longest: int  # an upper bound that holds for the whole run, so that it causes no recompile
    window: int | None = None
    chunk: int | None = None
    #: Given, the tokens are spread over ranks, and this attends in the kernel's place. It gets the kernel first.
    exchange: Callable[..., Tensor] | None = None

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """(queries, keys), from their positions within one document."""
        queries = queries[:, None]
        mask = keys <= queries
        if self.window is not None:
            mask &= keys > queries - self.window
        if self.chunk is not None:
            mask &= keys // self.chunk == queries // self.chunk
        return mask

    def __getitem__(self, index: tuple[Any, ...]) -> "AttentionMask":
        """Some models slice their mask to the positions that they keep, which in training are all."""
        if any(not isinstance(part, slice) or part.start or part.stop or part.step for part in index):
            raise NotImplementedError("it slices its attention mask")
        return self


@dataclass(frozen=True)
class ScoreMod:
    """What happens to the scores between the product and the values."""

    scale: float | None = None
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None  # (heads,) logits that take part in the softmax and have no value


def is_available(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a fused kernel is installed, and made for this device and precision."""
    if name == "efficient":  # the others are faster wherever they run
        return device.type == "cuda" and not is_available("flash", device, dtype)
    if device.type != "cuda" or dtype == torch.float32:
        return False
    generation = torch.cuda.get_device_capability(device)[0]
    if name in _NEWER_FLASH:
        _, package, generations = _NEWER_FLASH[name]
        try:
            return generation in generations and find_spec(package) is not None
        except ImportError:  # of its parent
            return False
    if name == "flex":
        return generation >= 8 and find_spec("triton") is not None
    return generation >= 8 and torch.backends.cuda.is_flash_attention_available()


def activate(name: str) -> None:
    """If `name` is a flash kernel, make it the one behind `flash`. torch has one for the whole process."""
    if name.startswith("flash"):
        set_flash_version(_NEWER_FLASH[name][0] if name in _NEWER_FLASH else None)


def set_flash_version(version: str | None) -> None:
    if version == registry.current_flash_attention_impl():
        return
    if version is None:
        registry.restore_flash_attention_impl()
    else:
        registry.activate_flash_attention_impl(version)


def flash(query: Tensor, key: Tensor, value: Tensor, sees: AttentionMask, scores: ScoreMod) -> Tensor:
    """One variable-length flash attention call for all documents."""
    width = value.shape[-1]
    query, key, value = _end_to_end(query, key, value, sees, scores, _FLASH_SHARES_HEADS)
    options = {"enable_gqa": True} if query.shape[1] != key.shape[1] else {}
    reach = (-1 if sees.window is None else sees.window - 1, 0)  # (-1, 0) is plain causal attention
    bounds, longest = sees.boundaries, sees.longest
    output = varlen_attn(
        query,
        key,
        value,
        bounds,
        bounds,
        longest,
        longest,
        scale=scores.scale,
        window_size=reach,
        **options,  # type: ignore[arg-type]
    )
    return output[None, ..., :width]  # type: ignore[call-overload]


@torch.compiler.disable  # the compiler does not know the shapes of this operator's results
def cudnn(query: Tensor, key: Tensor, value: Tensor, sees: AttentionMask, scores: ScoreMod) -> Tensor:
    """One cuDNN call for all documents, through the operator that torch has for nested tensors."""
    if sees.window is not None:
        raise NotImplementedError("it has no windows")
    width, bounds, longest = value.shape[-1], sees.boundaries, sees.longest
    query, key, value = _end_to_end(query, key, value, sees, scores, shares_heads=False)
    output, *_ = torch.ops.aten._cudnn_attention_forward(
        query, key, value, None, bounds, bounds, longest, longest, True, is_causal=True, scale=scores.scale
    )
    return output[None, ..., :width]


@torch.compiler.disable  # its arguments follow the lengths
def efficient(query: Tensor, key: Tensor, value: Tensor, sees: AttentionMask, scores: ScoreMod) -> Tensor:
    """torch's memory-efficient kernel, which also runs in fp32 and on cards before the A100. Mostly one call."""
    lengths = sees.host_boundaries.diff().tolist()
    if sees.window is not None and max(lengths) > sees.window:  # torch's backward pass would ignore the window
        return per_document(query, key, value, sees, scores)
    width, groups = value.shape[-1], document_groups(lengths)
    sizes, first, outputs = [sum(group) for group in groups], 0, []
    tensors = _end_to_end(query, key, value, sees, scores, shares_heads=False)
    parts = zip(*(tensor.split(sizes) for tensor in tensors), strict=True) if len(groups) > 1 else [tensors]
    for group, part in zip(groups, parts, strict=True):
        bounds, longest = sees.boundaries[first : first + len(group) + 1], max(group)
        bounds = bounds - bounds[0] if first else bounds
        output, *_ = _efficient_forward(
            *(tensor[None] for tensor in part),
            None,
            bounds,
            bounds,
            longest,
            longest,
            0.0,
            _CAUSAL,
            True,
            scale=scores.scale,
        )
        outputs.append(output)
        first += len(group)
    return (torch.cat(outputs, dim=1) if len(groups) > 1 else outputs[0])[..., :width]


def document_groups(lengths: list[int]) -> list[list[int]]:
    """Consecutive documents for each call of the memory-efficient kernel.

    Its backward pass allocates an fp32 workspace as if every document were as long as the longest. That
    is kept within `_MOST_PADDING` times the micro-batch's tokens.
    """
    groups: list[list[int]] = [[]]
    room, longest = _MOST_PADDING * sum(lengths), 0
    for length in lengths:
        if max(longest, length) * (len(groups[-1]) + 1) > room:
            groups.append([])
            longest = 0
        groups[-1].append(length)
        longest = max(longest, length)
    return groups


def _end_to_end(
    query: Tensor, key: Tensor, value: Tensor, sees: AttentionMask, scores: ScoreMod, shares_heads: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """As (tokens, heads, dim), for the kernels that take boundaries."""
    if scores.softcap is not None or scores.sinks is not None or sees.chunk is not None:
        raise NotImplementedError("it has no soft caps, sinks or chunks")
    if scores.dropout:
        raise NotImplementedError("it has no dropout")
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if value.shape[-1] < query.shape[-1]:  # they take one width, and DeepSeek's values are narrower
        value = F.pad(value, (0, query.shape[-1] - value.shape[-1]))
    if (group := query.shape[1] // key.shape[1]) > 1 and not shares_heads:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    # The gradients come back dense, and the compiler must expect the same strides.
    return query.contiguous(), key.contiguous(), value.contiguous()


def per_document(query: Tensor, key: Tensor, value: Tensor, sees: AttentionMask, scores: ScoreMod) -> Tensor:
    """Separate calls for each document. Works on any device and in any precision."""
    plain = scores.softcap is None and scores.sinks is None and not scores.dropout
    if not (query.device.type == "cpu" and plain and query.shape[-1] == value.shape[-1]):
        return _one_by_one(query, key, value, sees, scores)
    tokens_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return cpu_attention.attend(*tokens_first, sees.host_boundaries, sees.window, sees.chunk, scores.scale)[0]


@torch.compiler.disable  # its loop follows the lengths, so tracing it would recompile at every pass
def _one_by_one(query: Tensor, key: Tensor, value: Tensor, sees: AttentionMask, scores: ScoreMod) -> Tensor:
    lengths = sees.host_boundaries.diff().tolist()
    # One split, since the backward pass of each slice would fill a whole tensor with zeros.
    # With tokens first, the gradients are joined in the order in which the projections read them.
    parts = zip(*(tensor.transpose(1, 2).split(lengths, dim=1) for tensor in (query, key, value)), strict=True)
    with registry.sdpa_kernel(_FOR_ANY_LENGTH):
        outputs = [_document(*(tensor.transpose(1, 2) for tensor in part), sees=sees, scores=scores) for part in parts]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _document(query: Tensor, key: Tensor, value: Tensor, *, sees: AttentionMask, scores: ScoreMod) -> Tensor:
    length, group = query.shape[2], query.shape[1] // key.shape[1]
    plain = scores.softcap is None and scores.sinks is None
    if group > 1 and not (plain and query.device.type == "cpu"):  # elsewhere shared heads cost the fused kernel
        key, value, group = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1), 1
    mask = None if plain and length <= (sees.window or sees.chunk or length) else _mask(length, sees, query.device)
    if plain:
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            scores.dropout,
            is_causal=mask is None,
            scale=scores.scale,
            enable_gqa=group > 1,
        )
    assert mask is not None
    logits = (query @ key.mT) * (query.shape[-1] ** -0.5 if scores.scale is None else scores.scale)
    if scores.softcap is not None:
        logits = torch.tanh(logits / scores.softcap) * scores.softcap
    logits = logits.masked_fill(~mask, -torch.inf)
    if scores.sinks is not None:
        logits = torch.cat([logits, scores.sinks.view(1, -1, 1, 1).expand(1, -1, length, 1)], dim=-1)
    shares = logits.softmax(dim=-1, dtype=torch.float32)[..., :length].to(value.dtype)
    return F.dropout(shares, scores.dropout) @ value


def _mask(length: int, sees: AttentionMask, device: torch.device) -> Tensor:
    positions = torch.arange(length, device=device)
    return sees.allows(positions, positions)
