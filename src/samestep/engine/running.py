"""What runs a placed network's steps. A run and a plan's trace both get it here."""

from dataclasses import replace

from samestep.data.loader import BatchingConfig
from samestep.distributed import World
from samestep.engine.engine import Engine
from samestep.engine.parallelize import Placed
from samestep.models.cost import Cost
from samestep.models.network import Network


def engine_for(network: Network, placed: Placed, world: World, seed: int) -> Engine:
    """Once the network has its kernels."""
    engine = Engine(network, placed.placement, world, seed, placed.runner, auxiliary=network.routing)
    if axes := placed.axes:
        same_tokens = network.spread.sequence_shares(network.kernels.form) == 1
        engine = replace(engine, reports=axes.reports, random_rank=world.rank - axes.tensor.rank * same_tokens)
    return engine


def dealing(network: Network, placed: Placed, world: World, cost: Cost) -> BatchingConfig:
    axes = placed.axes
    return BatchingConfig(
        dp_rank=axes.dp_rank if axes else world.rank,
        dp_size=axes.dp_size if axes else world.size,
        count_multiple=axes.pipeline.size if axes else 1,
        pair_cost=cost.flops_per_pair / max(1.0, cost.flops_per_token + cost.flops_per_target),
        token_multiple=network.kernels.token_multiple * network.spread.token_multiple,
        longest_document=network.longest_document,
        divide=network.spread.divide,
    )
