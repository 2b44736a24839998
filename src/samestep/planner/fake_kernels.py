"""The kernels of a traced step.

A trace runs on fake CPU tensors, where the GPU's and the compiler's kernels do not exist. Each replacement
here allocates, and saves for the backward pass, the same tensors as the kernel that it stands for.
"""

from typing import Any

import torch
from torch import Tensor

from samestep.engine.layout import Layout
from samestep.kernels import norm_rope
from samestep.kernels.cross_entropy import LogitRule, rows_per_chunk
from samestep.models import layers
from samestep.models.kernel_set import Kernels
from samestep.models.network import Network
from samestep.planner.job import Job


def use_fake_kernels(network: Network, job: Job, layout: Layout, head_trains: bool) -> None:
    """Switch `network` to the equivalents of the kernels that a run uses if they all pass the probe."""
    library: str = job.config.layout.kernels.layers
    if layout.compile or library == "liger":  # the compiler fuses the same layers as Liger
        library = "fake_liger"
    elif library != "plain":
        library = "fake_lean" if job.on_gpus else "lean"
    attention = "flex" if job.on_gpus else "per_document"  # on fake tensors, flex stands for any fused kernel
    rule = LogitRule(cap=getattr(job.architecture.text, "final_logit_softcapping", None))
    network.use(
        Kernels("packed", attention, None if network.score_outputs else rule, network.has_experts, layers=library)
    )

    if job.on_gpus and not network.score_outputs:
        vocabulary = -(-network.vocabulary // layout.tensor)
        network.loss_options["chunk_rows"] = rows_per_chunk("cuda", vocabulary, head_trains or layout.tensor > 1)
        network.loss_options["add_product"] = lambda *_, first: None  # cuBLAS adds in place, with no temporary
    if layout.compile:
        network.loss_options["score"] = _fused_score


def _fused_score(logits: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """A chunk's losses, hits and gradient. The compiled kernel makes no fp32 copy of the logits."""
    losses, hits = (logits.new_empty(len(logits), dtype=dtype) for dtype in (torch.float32, torch.bool))
    return losses, hits, torch.empty_like(logits)


class _FusedSwiGLU(torch.autograd.Function):
    """Saves only its inputs, where eager code also saves the activation function's output."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return gate * up

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


layers.LIBRARIES["fake_lean"] = lambda: layers.Library(norm_rope.RMSNorm.apply, norm_rope.rope)
layers.LIBRARIES["fake_liger"] = lambda: layers.Library(norm_rope.RMSNorm.apply, norm_rope.rope, _FusedSwiGLU.apply)
