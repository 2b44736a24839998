"""Causal convolutions and recurrences over documents packed end to end. No state crosses a document's boundary.

The fused kernels are those of the packages causal-conv1d, flash-linear-attention and mamba-ssm, which take the
boundaries as an argument. Without them, a convolution masks what it would read from the previous document, and a
recurrence runs each document as its own row.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint


class PackedDocuments:
    """The boundaries of a packed micro-batch, in the form that each kernel takes.

    It is no dataclass, because FSDP would copy one for each block, without its cached tensors.
    """

    def __init__(self, positions: Tensor, boundaries: Tensor, lengths: tuple[int, ...]) -> None:
        self.positions = positions  # (1, tokens): each token's position in its document
        self.boundaries = boundaries  # (documents + 1,)
        self.lengths = lengths  # compiled code must not read these, or it would be compiled for each micro-batch

    @cached_property
    def seq_idx(self) -> Tensor:
        """Each token's document, counted from 0."""
        return (self.positions == 0).cumsum(dim=1, dtype=torch.int32) - 1

    @cached_property
    def cu_seqlens(self) -> dict[str, Tensor]:
        """flash-linear-attention caches its chunk tables by these tensors' identity, so all layers share them."""
        on_host = torch.tensor([0, *accumulate(self.lengths)], device="cpu")
        return {"cu_seqlens": self.boundaries.long(), "cu_seqlens_cpu": on_host}


def masked_convolution(hidden: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    """A depthwise causal convolution of `hidden` (1, channels, tokens) with `weight` (channels, width).

    It is a sum of shifted copies of the input, which the compiler fuses into one kernel.
    """
    tokens, width = hidden.shape[-1], weight.shape[-1]
    padded = F.pad(hidden.mT, (0, 0, width - 1, 0))
    output = padded[:, width - 1 :] * weight[:, -1]
    for distance in range(1, width):
        start = width - 1 - distance
        # Masking the product, and not the input, lets all terms save the same tensor for the backward pass.
        in_document = (positions >= distance)[..., None].to(output.dtype)
        output = output.addcmul(padded[:, start : start + tokens] * weight[:, start], in_document)
    return (output if bias is None else output + bias).to(hidden.dtype).mT


@torch.compiler.disable  # its loop depends on the lengths
def per_document(
    recurrence: Callable[..., Tensor], inputs: Sequence[Tensor], documents: PackedDocuments, chunk_size: int
) -> Tensor:
    """Runs a causal `recurrence` on each document of `inputs`, which are (1, tokens, ...), as a row of its own.

    The recurrence pads its rows to full chunks anyway, so documents with as many chunks run in one call. It is run
    again in the backward pass, because its fp32 intermediates are several times the rest of a block's activations.
    """
    lengths = documents.lengths
    parts = [tensor.squeeze(0).split(list(lengths)) for tensor in inputs]
    outputs: dict[int, Tensor] = {}
    for group in similar_lengths(lengths, chunk_size, coarse=not inputs[0].is_cpu):
        rows = [_pad_into_rows([of_input[index] for index in group]) for of_input in parts]
        output = checkpoint(recurrence, *rows, use_reentrant=False, preserve_rng_state=False)
        sizes = [size for index in group for size in (lengths[index], output.shape[1] - lengths[index])]
        outputs.update(zip(group, output.flatten(0, 1).split(sizes)[::2], strict=True))
    return torch.cat([outputs[index] for index in range(len(lengths))])[None]


def similar_lengths(lengths: Sequence[int], chunk_size: int, coarse: bool) -> list[list[int]]:
    """Groups the documents' indices by their number of chunks.

    `coarse` rounds that number up to a power of two. That suits a GPU, where launches cost more than padding.
    """
    groups: dict[int, list[int]] = {}
    for index, length in enumerate(lengths):
        last_chunk = (length - 1) // chunk_size
        groups.setdefault(last_chunk.bit_length() if coarse else last_chunk, []).append(index)
    return list(groups.values())


def _pad_into_rows(parts: list[Tensor]) -> Tensor:
    """Like `pad_sequence`, whose backward pass would copy the entire result once for each part."""
    longest = max(parts, key=len)
    zeros = torch.zeros_like(longest)
    pieces = [piece for part in parts for piece in (part, zeros[len(part) :])]
    return torch.cat(pieces).view(len(parts), *longest.shape)


@torch.compiler.disable
def fused_convolution(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, documents: PackedDocuments
) -> Tensor:
    from causal_conv1d import causal_conv1d_fn

    # With `seq_idx`, the kernel needs the channels to be contiguous, and the other strides to be multiples of 8.
    if hidden.stride(1) != 1 or hidden.stride(0) % 8 or hidden.stride(2) % 8:
        hidden = hidden.mT.contiguous().mT
    return causal_conv1d_fn(hidden, weight, bias, seq_idx=documents.seq_idx, activation=activation)


@torch.compiler.disable
def fused_delta_rule(inputs: Sequence[Tensor], documents: PackedDocuments, **options: Any) -> Tensor:
    """`inputs` are the queries, keys, values, log decays and betas."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # Selective checkpointing requires the same operations in both runs of a block, and the package's cache varies them.
    with _disable_current_modes():
        return chunk_gated_delta_rule(*inputs, **documents.cu_seqlens, **options)[0]


@torch.compiler.disable
def fused_scan(inputs: Sequence[Tensor], documents: PackedDocuments, **options: Any) -> Tensor:
    """`inputs` are Mamba-2's x, dt, A, B and C."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    return mamba_chunk_scan_combined(*inputs, seq_idx=documents.seq_idx, **options)
