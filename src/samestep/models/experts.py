"""Runs a mixture of experts on samestep's grouped matrix product, through transformers' experts registry.

torch has a grouped kernel only for Hopper and data-center Blackwell cards, in bf16. Elsewhere it reads each expert's
token count on the host, which synchronizes with the device six times per layer.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

NAME = "samestep_grouped"


def suits(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or dtype == torch.float32 or torch.version.hip or not find_spec("triton"):
        return False
    major = torch.cuda.get_device_capability(device)[0]
    # Triton does not use the tensor cores of cards before the A100.
    return major >= 8 and not (major in (9, 10) and dtype == torch.bfloat16)


def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Replaces the forward method of transformers' experts modules, which stack their weights in 3-D tensors."""
    from samestep.kernels.grouped_gemm import grouped_linear

    top_k = top_k_index.shape[-1]
    expert_ids, order = torch.sort(top_k_index.flatten(), stable=True)
    ends = torch.searchsorted(expert_ids, torch.arange(experts.num_experts, device=expert_ids.device), right=True).int()

    def project(name: str, rows: Tensor) -> Tensor:
        weights = getattr(experts, name)
        rows = grouped_linear(rows.to(weights.dtype), weights.mT if experts.is_transposed else weights, ends)
        return rows + getattr(experts, f"{name}_bias")[expert_ids] if experts.has_bias else rows

    rows = hidden_states[order // top_k]
    rows = (
        experts._apply_gate(project("gate_up_proj", rows))
        if experts.has_gate
        else experts.act_fn(project("up_proj", rows))
    )
    rows = project("down_proj", rows)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, expert_ids)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, (-1, top_k))
    return (by_token * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
