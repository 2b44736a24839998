"""Expert parallelism: each rank holds some of every layer's experts, and tokens travel to them.

The experts' module is transformers' own, with fewer experts, so its grouped products do the work.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from samestep.null_gpu import read_or_assume
from samestep.parallel.collectives import Group
from samestep.parallel.sharding import WeightSharder


def spread_experts(experts: Any, group: Group, cutter: WeightSharder) -> None:
    for weight in list(experts.parameters(recurse=False)):
        cutter.cut(weight, 0, group)
    experts.num_experts //= group.size
    experts.forward = partial(_dispatch, experts, group)


@torch.compiler.disable  # its sizes follow the routing
def _dispatch(
    experts: nn.Module, group: Group, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    held, choices = experts.num_experts, top_k_index.shape[-1]
    assert isinstance(held, int)
    chosen, order = top_k_index.flatten().sort(stable=True)
    leaving = chosen.new_zeros(group.size * held).index_add_(0, chosen, torch.ones_like(chosen))
    arriving = group.all_to_all(leaving, [held] * group.size, [held] * group.size)
    sent, received = _traffic(leaving, arriving, group.size, len(chosen))

    tokens = group.all_to_all(hidden_states[order // choices], sent, received)
    wanted = (torch.arange(len(arriving), device=chosen.device) % held).repeat_interleave(
        arriving, output_size=sum(received)
    )
    # One spare token, so that a rank that got none still has gradients and takes part in the backward pass.
    tokens, wanted = F.pad(tokens, (0, 0, 0, 1)), F.pad(wanted, (0, 1))
    results = type(experts).forward(experts, tokens, wanted[:, None], top_k_weights.new_ones(len(tokens), 1))
    results = group.all_to_all(results[:-1], received, sent)[order.argsort()]
    return (results.unflatten(0, (-1, choices)) * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)


def _traffic(leaving: Tensor, arriving: Tensor, ranks: int, tokens: int) -> list[list[int]]:
    """How many of its `tokens` this rank sends to each, and how many it gets. The step's only wait for the device."""
    evenly = [tokens // ranks + (rank < tokens % ranks) for rank in range(ranks)]
    if isinstance(leaving, FakeTensor):  # the planner's trace has no routing to read
        return [evenly, evenly]
    return read_or_assume(torch.stack([leaving, arriving]).view(2, ranks, -1).sum(dim=2).tolist(), [evenly, evenly])
