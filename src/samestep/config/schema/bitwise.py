"""What `train.bitwise` does to the layout: the keys that it refuses, those that it fixes, and those in its recipe."""

from collections.abc import Iterator
from typing import Any

from samestep.config.registry import REGISTERED
from samestep.config.schema.layout import Layout
from samestep.config.schema.training import Optimizer, Train

_MODEL_AXES = ("tensor", "context", "pipeline")
_OPTIONS_OF_AXES = ("tensor_plan", "sequence_parallel", "context_exchange")
#: The layout's keys that a replay takes from the run.
KEPT_KEYS = ("device", "kernels", *_MODEL_AXES, *_OPTIONS_OF_AXES)
_COMPILES = "the compiler tunes its kernels for the shapes that it sees first"


def obstacles(layout: Layout, optimizer: Optimizer) -> Iterator[tuple[str, str]]:
    """Each setting under which the bits would depend on the number of devices, and why."""
    for axis in (*_MODEL_AXES, "expert"):
        if getattr(layout, axis) == "auto":
            yield f"layout.{axis} = auto", "the planner's choice follows the number of devices"
    for key in ("compile", "compiled_autograd", "tensor_overlap"):
        if getattr(layout, key) is True:
            yield f"layout.{key} = true", _COMPILES
    for key in ("merge_products", "cuda_graphs"):
        if getattr(layout.kernels, key):
            yield f"layout.kernels.{key} = true", f"it needs compilation, and {_COMPILES}"
    if "flex" in layout.kernels.attention:
        yield "layout.kernels.attention = flex", f"it needs compilation, and {_COMPILES}"
    if "cudnn" in layout.kernels.attention:
        yield "layout.kernels.attention = cudnn", "it is not deterministic"
    if layout.expert != 1:
        yield f"layout.expert = {layout.expert}", "an expert multiplies the tokens of several micro-batches at once"
    out_of_order = "it computes weights' gradients out of the micro-batches' order"
    if layout.pipeline_schedule not in ("auto", "1f1b"):
        yield f"layout.pipeline_schedule = {layout.pipeline_schedule}", out_of_order
    if layout.pipeline_chunks not in ("auto", 1):
        yield f"layout.pipeline_chunks = {layout.pipeline_chunks}", out_of_order
    if layout.reduce_dtype != "fp32":
        yield f"layout.reduce_dtype = {layout.reduce_dtype}", "it rounds the sum of each rank"
    if layout.offload:
        yield "layout.offload = true", "it moves the update to another kind of device"
    if layout.blocks:
        yield "layout.blocks", "a sharded module runs other code than a replicated one"
    if optimizer.kind in REGISTERED["optimizer"]:
        yield f"optimizer.kind = {optimizer.kind}", "a registered optimizer sees only its rank's shard of a weight"


def layout_in_recipe(layout: Layout) -> dict[str, Any]:
    """The keys that change a bitwise run's rounding."""
    keys = {f"layout.{key}": getattr(layout, key) for key in (*_MODEL_AXES, *_OPTIONS_OF_AXES)}
    return keys | {f"layout.kernels.{key}": getattr(layout.kernels, key) for key in ("attention", "layers")}


def fixed_layout(layout: Layout, train: Train, longest_row: int) -> Layout:
    """`layout` with the values that a bitwise run takes on every machine. Memory is planned for the largest size."""
    if train.fixed_tokens is None:
        return layout
    fixed = {
        "micro_batch_tokens": max(train.fixed_tokens, longest_row),
        "micro_batch_rows": train.micro_batch_rows,
        "compile": False,
        # Saving some operators' results takes a dispatch mode, under which others choose another implementation.
        "recompute": "full" if layout.recompute == "operations" else layout.recompute,
        "kernels": layout.kernels.model_copy(update={"deterministic": True}),
    }
    return layout.model_copy(update=fixed)
