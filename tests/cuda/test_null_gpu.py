"""The stand-in itself: it has to notice what the other tests say is absent."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist

from nullgpu import launch, nccl_order
from nullgpu.counters import Counts


def _counted():
    matrix, found = torch.ones(64, 64, device="cuda", dtype=torch.bfloat16), {}
    actions = {
        "product": lambda: matrix @ matrix,
        "item": lambda: matrix[0, 0].item(),
        "copy": lambda: torch.ones(4).cuda(non_blocking=True),
        "pinned copy": lambda: torch.ones(4).pin_memory().cuda(non_blocking=True),
    }
    for name, action in actions.items():
        before = Counts.now()
        action()
        found[name] = Counts.now() - before
    return found


def test_it_counts_products_waits_and_copies_from_pageable_memory():
    (found,) = launch.run(_counted)
    assert (found["product"].launches, found["product"].flops, found["product"].waits) == (1, 2 * 64**3, 0)
    assert found["item"].waits == 1
    assert (found["copy"].pageable_copies, found["pinned copy"].pageable_copies) == (1, 0)


def _allocate(gib):
    return torch.empty(gib << 30, dtype=torch.uint8, device="cuda").numel()


def test_a_card_has_only_its_own_memory():
    assert launch.run(_allocate, 20, card="4090") == [20 << 30]
    with pytest.raises(AssertionError, match="out of memory"):
        launch.run(_allocate, 20, card="T4")


def _reduce_in_opposite_orders():
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())
    for size in (4, 8)[:: 1 if dist.get_rank() else -1]:
        dist.all_reduce(torch.ones(size, device="cuda"))


def test_ranks_whose_collectives_differ_fail():
    with pytest.raises(AssertionError, match="deadlock"):
        launch.run(_reduce_in_opposite_orders, ranks=2)


def test_two_sends_that_wait_for_each_other_deadlock_unless_they_are_grouped():
    there, back = (nccl_order.Call("all", "send", 4, 0, ends, 2) for ends in [(0, 1), (1, 0)])
    assert nccl_order.replay([[Counter([there, back])]] * 2) == 2
    with pytest.raises(AssertionError, match="deadlock"):
        nccl_order.replay([[Counter([there]), Counter([back])], [Counter([back]), Counter([there])]])
