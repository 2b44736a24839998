"""The engine's part of `train.bitwise`: each micro-batch's seed, each step's checksum, and the check between ranks."""

import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.data.randomness import seed_all
from samestep.distributed import local_part
from samestep.engine.parallel_model import ParallelModel
from samestep.errors import RanksDisagree
from samestep.metrics import CHECKSUM_RANGE, sum_exactly
from samestep.schedule import derive_seed
from samestep.types import Batch

_COMPARED_AT_ONCE = 1 << 22


def is_dummy(batch: Any) -> bool:
    return isinstance(batch, Batch) and not batch.documents


@contextmanager
def numbered(model: ParallelModel, batches: Sequence[Any], numbers: Sequence[int], *seed: int | str) -> Iterator[None]:
    """While `batches` run in order, each draws the random numbers of its number, and a dummy adds no gradient."""
    remaining, ordered = iter(zip(batches, numbers, strict=True)), model.ordered_sums
    # The ranks that share a micro-batch draw differently, unless they hold the same activations.
    stage, index = model.place
    place = stage, index - (model.world.rank - model.dropout_rank)
    current: Any = None

    def before_forward(network: nn.Module, args: Any) -> None:
        nonlocal current
        current, number = next(remaining)
        seed_all(derive_seed(*seed, number, *place), model.world.device)

    def after_forward(network: nn.Module, args: Any, output: Any) -> None:
        result, dummy = output[0] if isinstance(output, tuple) else output, is_dummy(current)
        if result.requires_grad:
            result.register_hook(lambda _: setattr(ordered, "is_dummy", dummy))

    with ExitStack() as stack:
        stack.enter_context(model.network.register_forward_pre_hook(before_forward))
        if ordered and torch.is_grad_enabled():
            stack.enter_context(model.network.register_forward_hook(after_forward))
        yield


def sum_over_step(model: ParallelModel, counts: Sequence[Tensor], numbers: Sequence[int]) -> Tensor:
    """The exact sum of the micro-batches' `counts` over all ranks, followed by that of each of the `numbers`."""
    terms = torch.zeros(1 + len(counts), 1 + len(numbers), dtype=torch.float64, device=model.world.device)
    for term, number in zip(terms[0, 1:], numbers, strict=True):
        term.fill_(number)
    if counts:
        terms[1:, 0] = torch.stack(list(counts)).flatten()
    return sum_exactly(terms * model.reports_metrics, model.world).float()


@torch.no_grad()
def weights_checksum(model: ParallelModel) -> Tensor:
    """This rank's share of a checksum of the weights that train. The shares add up to it, modulo `CHECKSUM_RANGE`."""
    sums, zero = [], torch.zeros((), dtype=torch.int32, device=model.world.device)
    for _, weight in sorted(model.weights.items()):
        if weight.requires_grad:
            shard = local_part(weight).flatten()
            bits = shard.view(torch.int16 if shard.itemsize == 2 else torch.int32)
            sums.append(bits.sum(dtype=torch.int32) if _is_first_replica(weight, model.world.rank) else zero)
    odd_factors = torch.arange(1, 2 * len(sums), 2, device=zero.device)
    return (torch.stack(sums or [zero]) * odd_factors).sum() % CHECKSUM_RANGE


def cross_check(
    model: ParallelModel, batches: Sequence[Any], run: Callable[[Any], list[Any]], seed: tuple[int | str, ...]
) -> None:
    """Every data-parallel rank `run`s the step's first micro-batch. Raises on all ranks if their bits differ."""
    world, ordered = model.world, model.ordered_sums
    assert ordered is not None
    is_sender = (model.mesh.dp_rank if model.mesh else world.rank) == 0
    shared = world.all_gather({model.place: batches[0].map(Tensor.cpu)} if is_sender else {})
    batch = next(by_place[model.place] for by_place in shared if model.place in by_place).to(world.device)
    sums: list[Tensor] = []

    def add_up(tensor: Tensor) -> None:
        sums.extend(part.sum() for part in tensor.flatten().view(torch.int16).split(_COMPARED_AT_ONCE))

    ordered.divert = add_up
    try:
        with numbered(model, [batch], [0], *seed):
            (result,) = run(batch)
    finally:
        ordered.divert = None
    model.zero_grad()
    if result:
        add_up(result[0])
    digest = hash(tuple(torch.stack(sums).tolist() if sums else ()))
    _compare(world.all_gather((model.place, digest, socket.gethostname())))


def _is_first_replica(weight: Tensor, rank: int) -> bool:
    if not isinstance(weight, DTensor):
        return rank == 0
    coordinate: Any = weight.device_mesh.get_coordinate()
    return not any(
        index for index, placement in zip(coordinate, weight.placements, strict=True) if placement.is_replicate()
    )


def _compare(by_rank: Sequence[tuple[Any, int, str]]) -> None:
    """Names the first rank that differs from most of those with its place, and one of these."""
    for place in dict.fromkeys(entry[0] for entry in by_rank):
        digests = {rank: digest for rank, (other, digest, _) in enumerate(by_rank) if other == place}
        (usual, count), *others = Counter(digests.values()).most_common()
        if others:
            agreeing = next(rank for rank, digest in digests.items() if digest == usual)
            differing = next(rank for rank, digest in digests.items() if digest != usual)
            names = " and ".join(f"rank {rank} (on {by_rank[rank][2]})" for rank in sorted((agreeing, differing)))
            majority = f". {count} of {len(digests)} ranks agree with rank {agreeing}" if count > 1 else ""
            raise RanksDisagree(f"{names} computed different bits for the same micro-batch{majority}")
