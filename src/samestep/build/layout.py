"""Filling in the layout's `auto` fields. The choice changes speed and memory, never the result."""

from dataclasses import dataclass
from itertools import product

from samestep.config import schema
from samestep.errors import InputError
from samestep.models.cost import Cost

# Tokens per pass beyond which the matrix products get no faster.
_ENOUGH_TOKENS = {"cuda": 16384, "mps": 4096, "cpu": 2048}
_RECOMPUTED_SHARE = {"none": 0.0, "selective": 0.5, "full": 1.0}
_LOSS_WORKSPACE_BYTES = {"cuda": 3 << 30}


@dataclass(frozen=True)
class Layout:
    replicate: int
    shard: int
    micro_batch_tokens: int
    recompute: str
    reshard: bool
    compile: bool


@dataclass(frozen=True)
class Load:
    """What has to fit, and into what."""

    cost: Cost
    device: str
    processes: int
    memory_bytes: float  # per rank
    bytes_per_number: int
    longest_row: int
    rows_per_step: int


def axes(asked: schema.Layout, processes: int) -> tuple[int, int]:
    """(replicate, shard)"""
    replicate, shard = asked.replicate, asked.shard
    if replicate == "auto":
        replicate = 1 if shard == "auto" else max(1, processes // shard)
    if shard == "auto":
        shard = max(1, processes // replicate)
    if replicate * shard != processes:
        raise InputError(
            f"layout.replicate = {asked.replicate} and layout.shard = {asked.shard} do not multiply to the job's "
            f"{processes} process{'es' * (processes > 1)}; pass --nproc {replicate * shard}, "
            "or set layout.replicate=1 layout.shard=auto"
        )
    return replicate, shard


def choose_layout(asked: schema.Layout, load: Load) -> Layout:
    """The fastest that is estimated to fit, or else the smallest."""
    replicate, shard = axes(asked, load.processes)
    if asked.micro_batch_tokens == "auto":
        enough = _ENOUGH_TOKENS[load.device]
        sizes = [max(load.longest_row, enough >> halvings) for halvings in range(6)]
    elif asked.micro_batch_tokens < load.longest_row:
        raise InputError(
            f"layout.micro_batch_tokens = {asked.micro_batch_tokens} is less than the longest row, of "
            f"{load.longest_row} tokens; raise it, or lower data.seq_len"
        )
    else:
        sizes = [asked.micro_batch_tokens]
    recomputes = list(_RECOMPUTED_SHARE) if asked.recompute == "auto" else [asked.recompute]
    reshards = [False, True] if asked.reshard == "auto" else [asked.reshard]
    one_pass = -(-load.rows_per_step // load.processes) * load.longest_row <= sizes[0]
    if asked.reshard == "auto" and shard > 1 and one_pass and load.device != "cuda":
        reshards = [True]  # the ranks share one memory, and whole copies would save just one gather
    compile = load.device == "cuda" if asked.compile == "auto" else asked.compile
    layouts = [
        Layout(replicate, shard, tokens, recompute, reshard, compile)
        for recompute, reshard, tokens in product(recomputes, reshards, sizes)
    ]
    return next((layout for layout in layouts if _memory(layout, load) <= load.memory_bytes), layouts[-1])


def _memory(layout: Layout, load: Load) -> float:
    """An estimate of one rank's peak, in bytes."""
    cost, size = load.cost, load.bytes_per_number
    # A master, its gradient and Adam's two moments, in fp32.
    state = (16 * cost.trainable + size * (cost.parameters - cost.trainable)) / layout.shard
    if load.processes == 1:
        state += size * cost.trainable * (size < 4)
    else:  # gathered weights and gradients that wait for their reduction
        whole = size * cost.parameters + 4 * cost.trainable
        state += whole * min(1, 4 / cost.layers) if layout.reshard else whole
    recomputed = _RECOMPUTED_SHARE[layout.recompute] * cost.layers
    per_token = cost.kept_per_token * (cost.layers - recomputed + 1) + cost.hidden * recomputed
    return state + layout.micro_batch_tokens * per_token * size + _LOSS_WORKSPACE_BYTES.get(load.device, 0)
