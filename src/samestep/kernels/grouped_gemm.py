"""Grouped matrix multiplications in Triton, for GPUs on which torch's `grouped_mm` loops over the groups on the host.

Rows are sorted by group, and `ends` holds the end of each group. The kernels read `ends` on the
device, so the host never waits for it. Importing this module needs Triton.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE, _DEPTH = 128, 32  # a program computes a square tile of the result, and sums this many terms at a time
_LAUNCH = {"num_warps": 4, "num_stages": 4}  # 64 KiB of shared memory, which every card from the A100 on has
_BAND = 8  # tiles of rows that run concurrently, so that they find the same weights in the L2 cache


@triton.jit
def _linear_kernel(  # type: ignore[no-untyped-def]
    inputs, weights, outputs, ends, groups, in_features, out_features, group_stride, out_stride, in_stride,
    GROUPS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    in_band = BAND * tl.cdiv(out_features, TILE)
    row_tile = tl.program_id(0) // in_band * BAND + tl.program_id(0) % BAND
    columns = tl.program_id(0) % in_band // BAND * TILE + tl.arange(0, TILE)

    # Each group's rows are cut into tiles, and the tiles of all groups are numbered in order.
    group_ids = tl.arange(0, GROUPS)
    all_ends = tl.load(ends + group_ids, mask=group_ids < groups, other=0)
    all_starts = tl.load(ends + group_ids - 1, mask=(group_ids > 0) & (group_ids < groups), other=0)
    tiles = tl.cdiv(all_ends - all_starts, TILE)
    before = tl.cumsum(tiles, 0) <= row_tile
    group = tl.sum(before.to(tl.int32), 0)
    if group >= groups:
        return
    group_start = tl.sum(tl.where(group_ids == group, all_starts, 0), 0)
    first = group_start + (row_tile - tl.sum(tl.where(before, tiles, 0), 0)) * TILE
    rows = first.to(tl.int64) + tl.arange(0, TILE)
    has_row, has_column = rows[:, None] < tl.load(ends + group), columns[None, :] < out_features

    terms = tl.arange(0, DEPTH)
    left = inputs + rows[:, None] * in_features + terms[None, :]
    right = weights + group.to(tl.int64) * group_stride + terms[:, None] * in_stride + columns[None, :] * out_stride
    total = tl.zeros((TILE, TILE), tl.float32)
    for done in range(0, in_features, DEPTH):
        has_term = terms < in_features - done
        a = tl.load(left, mask=has_row & has_term[None, :], other=0)
        b = tl.load(right, mask=has_term[:, None] & has_column, other=0)
        total = tl.dot(a, b, total)
        left += DEPTH
        right += DEPTH * in_stride
    destination = outputs + rows[:, None] * out_features + columns[None, :]
    tl.store(destination, total.to(outputs.dtype.element_ty), mask=has_row & has_column)


@triton.jit
def _outer_kernel(lefts, rights, outputs, ends, height, width, TILE: tl.constexpr, DEPTH: tl.constexpr):  # type: ignore[no-untyped-def]
    group, column_tiles = tl.program_id(1), tl.cdiv(width, TILE)
    out_rows = tl.program_id(0) // column_tiles * TILE + tl.arange(0, TILE)
    out_columns = tl.program_id(0) % column_tiles * TILE + tl.arange(0, TILE)
    start, end = tl.load(ends + group - 1, mask=group > 0, other=0), tl.load(ends + group)

    terms = tl.arange(0, DEPTH)
    rows = start.to(tl.int64) + terms
    left = lefts + rows[None, :] * height + out_rows[:, None]
    right = rights + rows[:, None] * width + out_columns[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for done in range(start, end, DEPTH):
        has_term = terms < end - done
        a = tl.load(left, mask=(out_rows[:, None] < height) & has_term[None, :], other=0)
        b = tl.load(right, mask=has_term[:, None] & (out_columns[None, :] < width), other=0)
        total = tl.dot(a, b, total)
        left += DEPTH * height
        right += DEPTH * width
    destination = outputs + (group.to(tl.int64) * height + out_rows[:, None]) * width + out_columns[None, :]
    in_bounds = (out_rows[:, None] < height) & (out_columns[None, :] < width)
    tl.store(destination, total.to(outputs.dtype.element_ty), mask=in_bounds)


@torch.library.custom_op("samestep::grouped_linear", mutates_args=())
def grouped_linear(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each row of `inputs` times the transpose of its group's weight. `weights` is (groups, out, in)."""
    groups, out_features, in_features = weights.shape
    outputs = inputs.new_empty(len(inputs), out_features)
    # The host does not know the groups' sizes. Each adds at most one partly filled tile, and spare programs return.
    bands = triton.cdiv(len(inputs) // _TILE + groups, _BAND)
    _linear_kernel[(bands * _BAND * triton.cdiv(out_features, _TILE),)](
        inputs.contiguous(), weights, outputs, ends, groups, in_features, out_features, *weights.stride(),
        triton.next_power_of_2(groups), _TILE, _DEPTH, _BAND, **_LAUNCH,
    )  # fmt: skip
    return outputs


@torch.library.custom_op("samestep::grouped_outer", mutates_args=())
def _grouped_outer(lefts: Tensor, rights: Tensor, ends: Tensor) -> Tensor:
    """For each group, `lefts[rows].T @ rights[rows]`. An empty group gives zeros."""
    height, width = lefts.shape[1], rights.shape[1]
    outputs = lefts.new_empty(len(ends), height, width)
    _outer_kernel[triton.cdiv(height, _TILE) * triton.cdiv(width, _TILE), len(ends)](
        lefts.contiguous(), rights.contiguous(), outputs, ends, height, width, _TILE, _DEPTH, **_LAUNCH
    )
    return outputs


@grouped_linear.register_fake
def _(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weights.shape[1])


@_grouped_outer.register_fake
def _(lefts: Tensor, rights: Tensor, ends: Tensor) -> Tensor:
    return lefts.new_empty(ends.shape[0], lefts.shape[1], rights.shape[1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    inputs, weights, ends = ctx.saved_tensors
    d_inputs = grouped_linear(gradient, weights.mT, ends) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return d_inputs, None, None
    # The gradient is made in the layout that the weights have in memory, so that autograd need not copy it.
    if weights.is_contiguous():
        return d_inputs, _grouped_outer(gradient, inputs, ends), None
    return d_inputs, _grouped_outer(inputs, gradient, ends).mT, None


grouped_linear.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
