"""Chooses a run's kernels: the fastest that the config and the device allow, and that pass the probe."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from samestep.config import Config, schema
from samestep.console import record_auto_values
from samestep.distributed import World
from samestep.engine.attention_ranking import rank_attention
from samestep.engine.layout import Layout, Workload
from samestep.engine.parallel_model import ParallelModel
from samestep.engine.probe import Probe
from samestep.errors import InputError, first_line
from samestep.models import experts, hybrid
from samestep.models.kernel_set import Kernels
from samestep.models.layers import fp8_layers
from samestep.models.network import Network
from samestep.models.packed import known_obstacle
from samestep.types import MediaSample

log = logging.getLogger(__name__)

_ATTENTION_NAMES = {
    "flash4": "FlashAttention 4",
    "flash3": "FlashAttention 3",
    "flash": "variable-length flash attention",
    "flex": "FlexAttention",
    "cudnn": "cuDNN attention",
    "efficient": "memory-efficient attention",
    "per_document": "attention per document",
}
# Estimates for an H100. Only their order of magnitude matters.
_COMPILING_S, _COMPILED_SAVING = 60.0, 0.25
_EAGER_FLOPS, _EAGER_BLOCK_S = 3e14, 2e-3


def worth_compiling(workload: Workload, total_steps: int) -> bool:
    """`layout.compile: auto` compiles on a GPU, if the run is long enough to win back the compilation time."""
    tokens = workload.rows_per_step * workload.longest_row / workload.processes
    step_s = max(workload.cost.flops_per_token * tokens / _EAGER_FLOPS, workload.cost.layers * _EAGER_BLOCK_S)
    return workload.device == "cuda" and total_steps * step_s * _COMPILED_SAVING > _COMPILING_S


def check_supported(model: Any, config: Config, precision: str) -> None:
    """Refuse kernels that the model or the installed packages cannot support, before any weight is loaded."""
    if config.layout.kernels.layers == "liger" and not find_spec("liger_kernel"):
        raise InputError("layout.kernels.layers is liger, which needs a package: pip install 'samestep[liger]'")
    if precision == "fp8" and not find_spec("torchao"):
        raise InputError("train.precision is fp8, which needs a package: pip install 'samestep[torchao]'")
    check_fp8_schedule(config.layout, precision)
    if precision == "fp8" and not fp8_layers(model):
        raise InputError("train.precision is fp8, but no block has a linear layer whose dimensions are multiples of 16")


def check_fp8_schedule(requested: schema.Layout, precision: str) -> None:
    if precision == "fp8" and requested.pipeline_schedule == "zero_bubble":
        raise InputError("the zero_bubble schedule does not work in fp8; set layout.pipeline_schedule=auto")


def select_kernels(
    model: ParallelModel,
    config: Config,
    layout: Layout,
    dtype: torch.dtype,
    training: bool,
    media: MediaSample | None = None,
) -> Kernels:
    """Choose the kernels, and switch `model` to them."""
    network, world = model.network, model.world
    requested, compile = config.layout.kernels, layout.compile and training
    layers = requested.layers
    if layers == "auto":
        layers = "plain" if compile or world.device.type == "mps" else "lean"

    def enabled(key: str, requirements: dict[str, bool]) -> bool:
        missing = [text for text, is_met in {"layout.compile=true": compile, **requirements}.items() if not is_met]
        if getattr(requested, key) and training and missing:
            log.warning(f"Not using layout.kernels.{key}, which needs {' and '.join(missing)}")
        return getattr(requested, key) and not missing

    graphs_need = {
        "a single GPU": world.device.type == "cuda" and world.size == 1,  # FSDP moves the gathered weights
        "half precision": dtype != torch.float32,  # in fp32 a gradient would stay in the graph's memory
        "layout.recompute=none": layout.recompute == "none",
        "no offload or swap_activations": not (layout.offload or layout.swap_activations),
        "a model without recurrent or convolution layers": not network.hybrid,  # they run between compiled graphs
    }
    fp8 = config.train.precision == "fp8" and training
    merging_needs = {
        "a precision other than fp8": not fp8,
        "a schedule other than zero_bubble": config.layout.pipeline_schedule != "zero_bubble",
    }
    wanted = Kernels(
        compile=compile,
        layers=layers,
        merge_products=enabled("merge_products", merging_needs),
        cuda_graphs=enabled("cuda_graphs", graphs_need),
        fp8=fp8,
        triton_experts=network.has_experts and experts.suits(world.device, dtype),
        fused_mixing=() if layout.bitwise else _installed_mixing_kernels(network, world),  # they are tuned by timing
    )
    if fp8:
        _announce_fp8(world, compile, layout.bitwise)
    if layout.padded:
        network.padding_reason = "it has dropout, and this run began on padded rows"
    attentions = rank_attention(network, world, config, layout, dtype, compile)
    probe = Probe(model, dtype, layout.micro_batch_tokens, media)
    kernels = _passing_kernels(network, probe, world, wanted, attentions)
    record_auto_values({"layout.kernels.layers": kernels.layers})
    if kernels.batch_format == "packed":
        record_auto_values({"layout.kernels.attention": kernels.attention})
    if layout.tensor > 1:
        record_auto_values({"layout.sequence_parallel": network.sharding.sequence_shards(kernels.batch_format) > 1})
    return kernels


def describe(kernels: Kernels, has_logits: bool = True) -> str:
    packed = f"no padding, {_ATTENTION_NAMES[kernels.attention].removeprefix('variable-length ')}"
    formats = {"packed": packed, "padded": "padded rows", "single": "one document at a time"}
    parts = {
        formats[kernels.batch_format]: True,
        " and ".join(map(hybrid.PACKAGES.__getitem__, kernels.fused_mixing)): kernels.fused_mixing,
        "chunked loss" if kernels.logit_rule else "full logits": has_logits,
        "grouped experts in Triton" if kernels.triton_experts else "grouped experts": kernels.grouped_experts,
        "compiled blocks": kernels.compile,
        f"{kernels.layers} layers": kernels.layers != "plain",
        "merged products": kernels.merge_products,
        "CUDA graphs": kernels.cuda_graphs,
        "fp8 products": kernels.fp8,
    }
    return ", ".join(part for part, used in parts.items() if used)


def _installed_mixing_kernels(network: Network, world: World) -> tuple[str, ...]:
    """The packages with fused kernels for the model's recurrent and convolution layers that every rank has."""
    if network.hybrid is None:
        return ()
    packages = network.hybrid.packages
    lacking = world.all_reduce_max([not hybrid.is_available(package, world.device) for package in packages])
    missing = [package for package, is_lacking in zip(packages, lacking, strict=True) if is_lacking]
    if missing and world.device.type == "cuda":
        names = " ".join(hybrid.PACKAGES[package] for package in missing)
        log.info(f"This model's recurrent or convolution layers have fused kernels: pip install {names}")
    return tuple(package for package in packages if package not in missing)


def _passing_kernels(
    network: Network, probe: Probe, world: World, wanted: Kernels, attentions: Sequence[str]
) -> Kernels:
    """As many of the `wanted` kernels as pass the probe, with the first of `attentions` that does.

    Most models pass with all of them at once, in one trial. Otherwise the kernels are added one by one.
    """

    def failure(kernels: Kernels) -> str | None:
        try:
            reason = probe.failure(kernels)
        except InputError:
            raise
        except Exception as error:  # whatever a kernel or a model raises, a slower kernel may still work
            reason = first_line(error)
        (on_any_rank,) = world.all_reduce_max([reason is not None])
        return (reason or "it failed on another rank") if on_any_rank else None

    try:
        _ = probe.reference
    except (RuntimeError, ValueError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
            raise
        cause = first_line(error)
        raise InputError(
            f"transformers cannot run this model as it is configured, even on one short text: {cause}"
        ) from error
    rule, obstacle = None, network.padding_reason or known_obstacle(network.model)
    try:
        rule = None if network.score_outputs else probe.logit_rule()
    except Exception as error:
        log.warning("Computing full logits for this model, which takes more memory: %s", first_line(error))

    # fp8's rounding would hide other kernels' errors, so those are tried without it. Compiling waits for fp8.
    without_fp8 = replace(wanted, fp8=False, compile=False, cuda_graphs=False) if wanted.fp8 else wanted
    chosen = replace(without_fp8, batch_format="padded", logit_rule=rule, grouped_experts=network.has_experts)
    if not obstacle:
        chosen = replace(chosen, batch_format="packed", attention=attentions[0] if attentions else "per_document")
    if failure(chosen):
        chosen = Kernels()

        def try_upgrade(upgraded: Kernels, warning: str) -> Kernels:
            if reason := failure(upgraded):
                log.warning("%s: %s", warning, reason)
            return chosen if reason else upgraded

        if rule:
            chosen = try_upgrade(replace(chosen, logit_rule=rule), "Not using the chunked loss")
        if network.has_experts:
            chosen = try_upgrade(replace(chosen, grouped_experts=True), "Not using grouped products for the experts")
        if without_fp8.triton_experts and chosen.grouped_experts:
            chosen = try_upgrade(replace(chosen, triton_experts=True), "Not using Triton's grouped products")
        if obstacle := obstacle or failure(replace(chosen, batch_format="packed")):
            chosen = try_upgrade(
                replace(chosen, batch_format="padded"), "Running one document at a time, as padding fails too"
            )
        else:
            chosen = replace(chosen, batch_format="packed")
            for name in attentions:
                chosen = try_upgrade(replace(chosen, attention=name), f"Not using {_ATTENTION_NAMES[name]}")
                if chosen.attention == name:
                    break
        for package in without_fp8.fused_mixing:
            with_package = replace(chosen, fused_mixing=(*chosen.fused_mixing, package))
            chosen = try_upgrade(with_package, f"Not using {hybrid.PACKAGES[package]}")
        if without_fp8.layers != "plain":
            chosen = try_upgrade(replace(chosen, layers=without_fp8.layers), f"Not using {without_fp8.layers} layers")
        if without_fp8.compile:
            chosen = try_upgrade(replace(chosen, compile=True), "Not compiling")
        if without_fp8.merge_products and chosen.compile:
            chosen = try_upgrade(replace(chosen, merge_products=True), "Not merging products")
        if without_fp8.cuda_graphs and chosen.compile:
            chosen = try_upgrade(replace(chosen, cuda_graphs=True), "Not using CUDA graphs")
    if wanted.fp8:
        eager = replace(chosen, fp8=True)
        chosen = replace(eager, compile=wanted.compile, cuda_graphs=wanted.cuda_graphs)
        if reason := failure(chosen):
            # Another precision would change the result, so the run does not fall back to bf16.
            if chosen == eager or failure(eager):
                raise InputError(f"train.precision is fp8, which fails here: {reason}; use bf16")
            log.warning("Not compiling: %s", reason)
            chosen = eager
    if obstacle:
        instead = "padded rows" if chosen.batch_format == "padded" else "single documents"
        level = logging.INFO if network.padding_reason else logging.WARNING
        log.log(level, "This model cannot be packed (%s), so it runs on %s, with the same result", obstacle, instead)
    network.use(chosen)
    return chosen


def _announce_fp8(world: World, compile: bool, bitwise: bool) -> None:
    consequence = "" if bitwise else ", so results depend on the layout"
    log.info(f"The blocks' linear layers multiply in fp8, scaled per micro-batch{consequence}")
    if world.device.type != "cuda":
        log.warning("This device has no fp8, so it is emulated: the rounding is real, and it is slower than bf16")
    elif not compile:
        log.warning("Without layout.compile=true, fp8 is likely to be slower than bf16")
