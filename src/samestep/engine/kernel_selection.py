"""From the config and the device to the kernels that a run uses."""

import logging
from importlib.util import find_spec
from typing import Any

import torch

from samestep.config import Config
from samestep.console import chose
from samestep.distributed import World
from samestep.engine import attention_ranking as ranking
from samestep.engine.kernel_checks import TITLES, choose_kernels
from samestep.engine.layout import Layout, Workload
from samestep.engine.probe import Probe
from samestep.errors import InputError
from samestep.models import experts
from samestep.models.kernel_set import Kernels
from samestep.models.layers import fp8_layers
from samestep.models.network import Network

log = logging.getLogger(__name__)

# Estimates, for an H100. Only their order of magnitude matters.
_COMPILING_S, _SAVED_SHARE = 60.0, 0.25
_EAGER_FLOPS, _EAGER_BLOCK_S = 3e14, 2e-3


def worth_compiling(load: Workload, total_steps: int) -> bool:
    """What `layout.compile: auto` means: a GPU, and a run long enough to win back the compiler's time."""
    tokens = load.rows_per_step * load.longest_row / load.processes
    step_s = max(load.cost.flops_per_token * tokens / _EAGER_FLOPS, load.cost.layers * _EAGER_BLOCK_S)
    return load.device == "cuda" and total_steps * step_s * _SAVED_SHARE > _COMPILING_S


def adapt(model: Any, config: Config, precision: str) -> None:
    """Refuses, before any weight is loaded, what the skeleton or the installation cannot do."""
    if config.layout.kernels.layers == "liger" and not find_spec("liger_kernel"):
        raise InputError("layout.kernels.layers is liger, which needs a package: pip install 'samestep[liger]'")
    if precision == "fp8" and not find_spec("torchao"):
        raise InputError("train.precision is fp8, which needs a package: pip install 'samestep[torchao]'")
    if precision == "fp8" and config.layout.pipeline_schedule == "zero_bubble":
        raise InputError("the zero_bubble schedule does not work in fp8; set layout.pipeline_schedule=auto")
    if precision == "fp8" and not fp8_layers(model):
        raise InputError("train.precision is fp8, but no block has a linear layer whose sides are multiples of 16")


def pick(
    network: Network, probe: Probe, world: World, config: Config, layout: Layout, dtype: torch.dtype, training: bool
) -> Kernels:
    """The network is left using them."""
    asked, compile = config.layout.kernels, layout.compile and training
    layers = asked.layers
    if layers == "auto":
        layers = "plain" if compile or world.device.type == "mps" else "lean"

    def granted(key: str, needs: dict[str, bool]) -> bool:
        lacking = [need for need, met in {"layout.compile=true": compile, **needs}.items() if not met]
        if getattr(asked, key) and training and lacking:
            log.warning(f"Not using layout.kernels.{key}, which needs {' and '.join(lacking)}")
        return getattr(asked, key) and not lacking

    for_graphs = {
        "a single GPU": world.device.type == "cuda" and world.size == 1,  # gathered weights change their address
        "half precision": dtype != torch.float32,  # in fp32 a gradient would stay in the graph's memory
        "layout.recompute=none": layout.recompute == "none",
        "no offload or swap_activations": not (layout.offload or layout.swap_activations),
    }
    fp8 = config.train.precision == "fp8" and training
    for_merging = {
        "a precision other than fp8": not fp8,
        "a schedule other than zero_bubble": config.layout.pipeline_schedule != "zero_bubble",
    }
    wanted = Kernels(
        compile=compile,
        layers=layers,
        merge_products=granted("merge_products", for_merging),
        cuda_graphs=granted("cuda_graphs", for_graphs),
        fp8=fp8,
        triton_experts=network.has_experts and experts.suits(world.device, dtype),
    )
    if fp8:
        _announce_fp8(world, compile)
    kernels = choose_kernels(network, probe, world, wanted, _attentions(network, world, config, layout, dtype, compile))
    chose({"layout.kernels.layers": kernels.layers})
    if kernels.form == "packed":
        chose({"layout.kernels.attention": kernels.attention})
    if layout.tensor > 1:
        chose({"layout.sequence_parallel": network.spread.sequence_shares(kernels.form) > 1})
    return kernels


def describe(kernels: Kernels) -> str:
    parts = {
        f"no padding, {TITLES[kernels.attention].removeprefix('variable-length ')}": kernels.form == "packed",
        "padded rows": kernels.form == "padded",
        "one document at a time": kernels.form == "single",
        "chunked loss" if kernels.logit_rule else "full logits": True,
        "grouped experts in Triton" if kernels.triton_experts else "grouped experts": kernels.grouped_experts,
        "compiled blocks": kernels.compile,
        f"{kernels.layers} layers": kernels.layers != "plain",
        "merged products": kernels.merge_products,
        "CUDA graphs": kernels.cuda_graphs,
        "fp8 products": kernels.fp8,
    }
    return ", ".join(part for part, used in parts.items() if used)


def _attentions(
    network: Network, world: World, config: Config, layout: Layout, dtype: torch.dtype, compile: bool
) -> list[str]:
    """The attention kernels to try, best first."""
    asked = config.layout.kernels
    names = ranking.candidates(asked.attention, world, dtype)
    work = ranking.work_of(network.model, world, layout.micro_batch_tokens, network.longest_document)
    automatic = asked.attention == ["auto"]
    if automatic:
        names = ranking.able(names, work)
    before = layout.attention  # what this run used on this hardware
    if before != "auto":
        return [before, *(name for name in names if name != before)]
    # A run too short to compile for is too short to measure for, since that compiles FlexAttention.
    if work is None or len(names) < 2 or asked.deterministic or (automatic and not compile):
        return names
    return ranking.fastest_first(names, work, world, dtype)


def _announce_fp8(world: World, compile: bool) -> None:
    log.info(
        "The blocks' linear layers multiply in fp8. Their scales follow each pass, so results depend on the layout"
    )
    if world.device.type != "cuda":
        log.warning("This device has no fp8, so it is emulated: the rounding is real, and it is slower than bf16")
    elif not compile:
        log.warning("Without layout.compile=true, fp8 is likely to be slower than bf16")
