"""Causal attention over documents packed end to end. No mask over the whole micro-batch is ever built.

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

_FLASH_HAS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # from torch 2.13
# cuDNN is left out, because it builds a new plan for each sequence length.
_FOR_ANY_LENGTH = [getattr(registry.SDPBackend, name) for name in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH")]
# torch's name for each, the package that has it, and the GPU generations that it runs on.
_NEWER_FLASH = {"flash3": ("FA3", "flash_attn_interface", (9,)), "flash4": ("FA4", "flash_attn.cute", (9, 10))}
_CAUSAL = 1  # the memory-efficient kernel's `custom_mask_type`
_MAX_PADDING = 4
_efficient_forward = torch.ops.aten._efficient_attention_forward  # the public function takes no boundaries
#: (query, key, value, mask, scores) -> output
AttentionKernel = Callable[..., Tensor]


@dataclass(frozen=True)
class AttentionMask:
    """Which keys a query sees: earlier ones of its document, within a window or its chunk."""

    boundaries: Tensor
    host_boundaries: Tensor  # a tensor, because the compiler would specialize on a tuple's length
    longest: int  # an upper bound that holds for the whole run, so that it causes no recompile
    window: int | None = None
    chunk: int | None = None
    #: Called in place of the kernel, which is its first argument: for context parallelism and shared prefixes.
    exchange: Callable[..., Tensor] | None = None
    #: For each token, the index of the last key that it sees, if that may be a later one: the end of its image.
    last_seen: Tensor | None = None
    #: For each document, the number of its first queries whose output is dropped. A kernel may skip them.
    unused_queries: list[int] | None = None

    def allows(self, queries: Tensor, keys: Tensor, start: int = 0) -> Tensor:
        """A boolean mask of shape (queries, keys), from their positions in the document that begins at `start`."""
        queries = queries[:, None]
        allowed = keys <= (queries if self.last_seen is None else self.last_seen[start + queries] - start)
        if self.window is not None:
            allowed &= keys > queries - self.window
        if self.chunk is not None:
            allowed &= keys // self.chunk == queries // self.chunk
        return allowed

    def __getitem__(self, index: tuple[Any, ...]) -> "AttentionMask":
        """Some models slice their mask to the positions that they keep, which in training are all."""
        if any(not isinstance(part, slice) or part.start or part.stop or part.step for part in index):
            raise NotImplementedError("it slices its attention mask")
        return self


@dataclass(frozen=True)
class ScoreMod:
    """What is applied to the attention scores `query @ key.T` before they weight the values."""

    scale: float | None = None
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None  # (heads,) logits that take part in the softmax and have no value

    def logits(self, scores: Tensor, head_dim: int) -> Tensor:
        """Scale and soft-cap the raw scores."""
        logits = scores * (head_dim**-0.5 if self.scale is None else self.scale)
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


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
        except ImportError:  # the parent package is missing
            return False
    if name == "flex":
        return generation >= 8 and find_spec("triton") is not None
    return generation >= 8 and torch.backends.cuda.is_flash_attention_available()


def activate(name: str) -> None:
    """If `name` is a flash kernel, make `flash` call it. torch's choice applies to the whole process."""
    if name.startswith("flash"):
        set_flash_version(_NEWER_FLASH[name][0] if name in _NEWER_FLASH else None)


def set_flash_version(version: str | None) -> None:
    if version == registry.current_flash_attention_impl():
        return
    if version is None:
        registry.restore_flash_attention_impl()
    else:
        registry.activate_flash_attention_impl(version)


def flash(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scores: ScoreMod) -> Tensor:
    """One variable-length flash attention call for all documents."""
    head_dim = value.shape[-1]
    query, key, value = _to_varlen(query, key, value, mask, scores, _FLASH_HAS_GQA)
    window = (-1 if mask.window is None else mask.window - 1, 0)  # (-1, 0) is plain causal attention
    options: dict[str, Any] = {"scale": scores.scale, "window_size": window}
    if query.shape[1] != key.shape[1]:
        options["enable_gqa"] = True
    output = varlen_attn(query, key, value, mask.boundaries, mask.boundaries, mask.longest, mask.longest, **options)
    return output[None, ..., :head_dim]  # type: ignore[call-overload]


@torch.compiler.disable  # the compiler does not know the shapes of this operator's results
def cudnn(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scores: ScoreMod) -> Tensor:
    """One cuDNN call for all documents, through the operator that torch has for nested tensors."""
    if mask.window is not None:
        raise NotImplementedError("it has no windows")
    head_dim, bounds, longest = value.shape[-1], mask.boundaries, mask.longest
    query, key, value = _to_varlen(query, key, value, mask, scores, has_gqa=False)
    output, *_ = torch.ops.aten._cudnn_attention_forward(
        query, key, value, None, bounds, bounds, longest, longest, True, is_causal=True, scale=scores.scale
    )
    return output[None, ..., :head_dim]


@torch.compiler.disable  # its arguments depend on the documents' lengths
def efficient(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scores: ScoreMod) -> Tensor:
    """torch's memory-efficient kernel, which also runs in fp32 and on GPUs before the A100."""
    lengths = mask.host_boundaries.diff().tolist()
    if mask.window is not None and max(lengths) > mask.window:  # torch's backward pass would ignore the window
        return per_document(query, key, value, mask, scores)
    head_dim, groups = value.shape[-1], document_groups(lengths)
    sizes, first, outputs = [sum(group) for group in groups], 0, []
    tensors = _to_varlen(query, key, value, mask, scores, has_gqa=False)
    parts = zip(*(tensor.split(sizes) for tensor in tensors), strict=True) if len(groups) > 1 else [tensors]
    for group, part in zip(groups, parts, strict=True):
        bounds, longest = mask.boundaries[first : first + len(group) + 1], max(group)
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
    return (torch.cat(outputs, dim=1) if len(groups) > 1 else outputs[0])[..., :head_dim]


def document_groups(lengths: list[int]) -> list[list[int]]:
    """Consecutive documents for each call of the memory-efficient kernel.

    Its backward pass allocates an fp32 workspace as if every document were as long as the longest. That
    is kept within `_MAX_PADDING` times the micro-batch's tokens.
    """
    groups: list[list[int]] = [[]]
    max_padded, longest = _MAX_PADDING * sum(lengths), 0
    for length in lengths:
        if max(longest, length) * (len(groups[-1]) + 1) > max_padded:
            groups.append([])
            longest = 0
        groups[-1].append(length)
        longest = max(longest, length)
    return groups


def _to_varlen(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scores: ScoreMod, has_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Convert to (tokens, heads, dim), the layout of the variable-length kernels."""
    if scores.softcap is not None or scores.sinks is not None or mask.chunk is not None:
        raise NotImplementedError("it has no soft caps, sinks or chunks")
    if scores.dropout:
        raise NotImplementedError("it has no dropout")
    if mask.last_seen is not None:
        raise NotImplementedError("it has no bidirectional attention within images")
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if value.shape[-1] < query.shape[-1]:  # the kernels take one head size, and DeepSeek's values are narrower
        value = F.pad(value, (0, query.shape[-1] - value.shape[-1]))
    if (group := query.shape[1] // key.shape[1]) > 1 and not has_gqa:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    # The gradients come back dense, and the compiler must expect the same strides.
    return query.contiguous(), key.contiguous(), value.contiguous()


def per_document(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scores: ScoreMod) -> Tensor:
    """Separate calls for each document. Works on any device and in any precision."""
    plain = scores.softcap is None and scores.sinks is None and not scores.dropout and mask.last_seen is None
    if not (query.device.type == "cpu" and plain and query.shape[-1] == value.shape[-1]):
        return _sdpa_per_document(query, key, value, mask, scores)
    tokens_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
    options = mask.window, mask.chunk, scores.scale, mask.unused_queries
    return cpu_attention.attend(*tokens_first, mask.host_boundaries, *options)[0]


@torch.compiler.disable  # its loop depends on the lengths, so it would recompile for every micro-batch
def _sdpa_per_document(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scores: ScoreMod) -> Tensor:
    lengths = mask.host_boundaries.diff().tolist()
    # Use `split`, because the backward pass of each slice would fill a full-size tensor with zeros.
    # With tokens first, the gradients are joined in the order in which the projections read them.
    parts = zip(*(tensor.transpose(1, 2).split(lengths, dim=1) for tensor in (query, key, value)), strict=True)
    with registry.sdpa_kernel(_FOR_ANY_LENGTH):
        outputs = [
            _attend_document(mask, scores, start, *(tensor.transpose(1, 2) for tensor in part))
            for start, part in zip(mask.host_boundaries.tolist(), parts, strict=False)
        ]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _attend_document(
    mask: AttentionMask, scores: ScoreMod, start: int, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    length, group = query.shape[2], query.shape[1] // key.shape[1]
    plain = scores.softcap is None and scores.sinks is None
    if group > 1 and not (plain and query.device.type == "cpu"):  # a GPU's fused SDPA may refuse grouped heads
        key, value, group = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1), 1
    dense_mask = None
    if not plain or mask.last_seen is not None or length > (mask.window or mask.chunk or length):
        positions = torch.arange(length, device=query.device)
        dense_mask = mask.allows(positions, positions, start)
    if plain:
        return F.scaled_dot_product_attention(
            query, key, value, dense_mask, scores.dropout, dense_mask is None, scale=scores.scale, enable_gqa=group > 1
        )
    assert dense_mask is not None
    logits = scores.logits(query @ key.mT, query.shape[-1]).masked_fill(~dense_mask, -torch.inf)
    if scores.sinks is not None:
        logits = torch.cat([logits, scores.sinks.view(1, -1, 1, 1).expand(1, -1, length, 1)], dim=-1)
    probabilities = logits.softmax(dim=-1, dtype=torch.float32)[..., :length].to(value.dtype)
    return F.dropout(probabilities, scores.dropout) @ value
