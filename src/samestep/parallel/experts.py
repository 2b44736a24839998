"""Expert parallelism: each rank holds some of every layer's experts, and tokens are sent to the ranks of their experts.

A layer costs three all-to-alls (token counts, tokens, results), two more in the backward pass, and one wait for the
device to read the counts. The local computation is transformers' own experts module, with fewer experts.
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


def shard_experts(experts: Any, group: Group, sharder: WeightSharder) -> None:
    for weight in list(experts.parameters(recurse=False)):
        sharder.shard(weight, 0, group)
    experts.num_experts //= group.size
    experts.forward = partial(_dispatch, experts, group)


@torch.compiler.disable  # the shapes depend on the routing
def _dispatch(
    experts: nn.Module, group: Group, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    local_experts, top_k = experts.num_experts, top_k_index.shape[-1]
    assert isinstance(local_experts, int)
    expert_ids, order = top_k_index.flatten().sort(stable=True)
    outgoing = expert_ids.new_zeros(group.size * local_experts).index_add_(0, expert_ids, torch.ones_like(expert_ids))
    # Exchange the counts first, because a rank must know how many tokens it will receive for each expert.
    incoming = group.all_to_all(outgoing, [local_experts] * group.size, [local_experts] * group.size)
    sent, received = _traffic(outgoing, incoming, group.size, len(expert_ids))

    tokens = group.all_to_all(hidden_states[order // top_k], sent, received)
    local_ids = torch.arange(len(incoming), device=expert_ids.device) % local_experts
    local_ids = local_ids.repeat_interleave(incoming, output_size=sum(received))
    # Add a dummy token, so that a rank that received none still has gradients and joins the backward collectives.
    tokens, local_ids = F.pad(tokens, (0, 0, 0, 1)), F.pad(local_ids, (0, 1))
    results = type(experts).forward(experts, tokens, local_ids[:, None], top_k_weights.new_ones(len(tokens), 1))
    results = group.all_to_all(results[:-1], received, sent)[order.argsort()]
    return (results.unflatten(0, (-1, top_k)) * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)


def _traffic(outgoing: Tensor, incoming: Tensor, ranks: int, tokens: int) -> list[list[int]]:
    """Returns how many tokens this rank sends to and receives from each rank. This waits for the device."""
    balanced = [tokens // ranks + (rank < tokens % ranks) for rank in range(ranks)]
    if isinstance(outgoing, FakeTensor):  # the planner's trace has no routing to read
        return [balanced, balanced]
    return read_or_assume(torch.stack([outgoing, incoming]).view(2, ranks, -1).sum(dim=2).tolist(), [balanced] * 2)
