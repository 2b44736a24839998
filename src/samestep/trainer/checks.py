"""Refusing the combinations of modality, objective and layout that cannot run, and announcing the inexact ones."""

import logging
from typing import Any

from torch import nn

from samestep.config import schema
from samestep.distributed import rank_and_world_size
from samestep.engine import divisibility
from samestep.engine.layout import Layout
from samestep.errors import InputError, some
from samestep.modalities.base import Modality
from samestep.modalities.custom import BLOCK_KEYS, HALF_DTYPES
from samestep.modalities.text import TextModality
from samestep.models.network import Network
from samestep.models.structure import random_settings
from samestep.optim.kinds import OPTIMIZERS
from samestep.parallel.mesh import MODEL_AXES

log = logging.getLogger(__name__)

_KEYS_WITHOUT_FSDP = (
    "device", "replicate", "shard", "micro_batch_rows", "micro_batch_tokens", "loader_workers", "prefetch_steps",
    "gc_every_steps", "kernels", *MODEL_AXES,
)  # fmt: skip


def check_config(modality: Modality) -> None:
    """Refuse the keys that the modality's model does not support. This needs no data and no weights."""
    config, supports, when = modality.config, modality.model.supports, modality.when
    is_causal_on_text = isinstance(modality, TextModality) and "model_parallel" in supports
    if (modality.needs.feedback or modality.needs.divergence) and not is_causal_on_text:
        raise InputError(f"objective.kind = {config.objective.kind} is for causal language models on text, not {when}")
    if modality.needs.reference and (config.data.audio.speeds != [1.0] or config.data.audio.spec_augment):
        raise InputError(
            f"objective.kind = {config.objective.kind} compares with a reference model that scores each clip once, "
            "without augmentation; leave out data.audio.speeds and data.audio.spec_augment"
        )
    if modality.needs.samples and not modality.trains_on_samples:
        raise InputError(f"objective.kind = {config.objective.kind} trains on samples, which is not possible {when}")
    if (iterations := modality.needs.iterations) > 1 and (
        config.train.batch_size % iterations or config.train.batch_ramp
    ):
        raise InputError(
            f"objective.iterations = {iterations} needs a train.batch_size that is a multiple of it, "
            "and no train.batch_ramp"
        )
    if not modality.needs.samples and config.sampling != schema.Sampling():
        raise InputError(
            f"the sampling section is for training on the model's own answers, and this run's objective "
            f"({config.objective.kind}) samples none; leave it out"
            + ", or set objective.on_policy=true"
            * bool(modality.needs.divergence)
        )
    for_fixed_rows = {
        "eval.micro_batch_tokens": config.eval.micro_batch_tokens,
        "eval.micro_batch_rows": config.eval.micro_batch_rows,
        "layout.prefetch_steps": config.layout.prefetch_steps != schema.Layout().prefetch_steps,
        "layout.loader_workers": config.layout.loader_workers,
        "data.audio.speeds": config.data.audio.speeds != [1.0],
        "data.audio.spec_augment": config.data.audio.spec_augment,
    }
    for key in (key for key, is_set in for_fixed_rows.items() if is_set and modality.needs.samples):
        raise InputError(f"{key} does not apply to a run that samples its own answers; leave it out")
    if config.layout.blocks and "blocks" not in supports:
        raise InputError(f"layout.blocks does not apply {when}, whose blocks are known; leave it out")
    if config.train.weight_dtype == "bf16" and (kind := config.optimizer.kind) not in OPTIMIZERS:
        raise InputError(f"train.weight_dtype = bf16 needs a built-in optimizer, and {kind} is not one")
    predicts_tokens = modality.needs.head == "lm" and modality.needs.labels == "tokens"
    if config.eval.scores and not predicts_tokens:
        cause = when if modality.needs.head == "module" else f"with objective.kind = {config.objective.kind}"
        raise InputError(f"eval.scores does not apply {cause}; leave it out")
    if config.eval.tasks and not (predicts_tokens and is_causal_on_text):
        raise InputError("eval.tasks is for a causal language model that trains on text; leave it out")
    if "model_parallel" in supports:
        return
    layout, processes, defaults = config.layout, rank_and_world_size()[1], schema.Layout()
    for key, value in layout:
        if key in MODEL_AXES and value not in (1, "auto"):
            raise InputError(f"layout.{key} = {value} is not possible {when}; use layout.replicate and layout.shard")
        applies = key != "compiled_autograd" if "fsdp" in supports else key in (*_KEYS_WITHOUT_FSDP, *supports)
        if not applies and value not in (getattr(defaults, key), False, "none"):
            advice = ", or name its blocks in layout.blocks" if "blocks" in supports and key in BLOCK_KEYS else ""
            raise InputError(f"layout.{key} = {value} does not apply {when}; leave it out{advice}")
    dims = divisibility.resolve_degrees(layout, processes)
    if dims.replicate * dims.shard != processes:
        raise InputError(
            f"layout.replicate x layout.shard is {dims.replicate} x {dims.shard}, and the job has {processes} ranks"
        )
    kernels = layout.kernels.model_dump(exclude={"deterministic"}, exclude_defaults=True)
    unused = {
        "layout.kernels (except deterministic)": kernels and "fsdp" not in supports,
        "layout.kernels.cuda_graphs": layout.kernels.cuda_graphs,
        "train.precision = fp8": config.train.precision == "fp8",
        "eval.prompts": config.eval.prompts and "prompts" not in supports,
        "train.weight_dtype": config.train.weight_dtype != "fp32" and "fsdp" not in supports,
    }
    for key in (key for key, is_set in unused.items() if is_set):
        raise InputError(f"{key} does not apply {when}; leave it out")


def check_layerdrop(model: Any, processes: int) -> None:
    if processes > 1 and (keys := [key for key in random_settings(model) if key.endswith("layerdrop")]):
        raise InputError(f"ranks that skip different layers would hang; set model.overrides.{keys[0]}=0.0")


def announce_recomputed_statistics(network: Any, layout: Layout) -> None:
    modules = (module for block in getattr(network, "blocks", ()) for module in block.modules())
    if layout.recompute != "none" and any(getattr(module, "track_running_stats", False) for module in modules):
        log.warning("Activation checkpointing runs a block twice, so its BatchNorm counts each micro-batch twice")


def announce_half_weights(module: nn.Module, precision: str) -> None:
    """`train.precision = auto` leaves a user's module in its dtype, whatever it resolves to."""
    if precision == "fp32" and (dtypes := {weight.dtype for weight in module.parameters()} & {*HALF_DTYPES}):
        log.warning(
            f"The module has weights in {some(map(str, dtypes))}, and computes in that; set train.precision=fp32"
        )


def check_batch_format(modality: Modality, network: Network, layout: Layout) -> None:
    """Only the probe can tell whether the model takes packed or padded micro-batches."""
    if network.kernels.batch_format == "single" and modality.needs.pairs:
        raise InputError(
            f"objective.kind = {modality.config.objective.kind} needs both sides of a pair in one micro-batch, "
            "and this model takes only one document at a time"
        )
    if network.kernels.batch_format == "packed":
        return
    if layout.context > 1:
        raise InputError(
            f"layout.context = {layout.context} is not possible: the model cannot be packed. "
            f"The nearest layout that works here is layout.context=1 layout.shard={layout.shard * layout.context}"
        )
    if network.sharding.sequence_shards("packed") > 1:
        log.warning("Running without sequence parallelism, which needs packed micro-batches")


def announce_exceptions(modality: Modality, network: Any) -> None:
    """Say what makes this run's results depend on its layout."""
    sources, is_bitwise = _sources_of_randomness(modality, network.model), modality.config.train.bitwise
    if sources and modality.needs.dropout and not is_bitwise:
        log.info(
            f"This model has {some(sources)}, so its results depend on the layout. "
            "Resuming with the same layout is bit-identical"
        )
    elif sources and not modality.needs.dropout:
        log.warning(
            f"Training without {some(sources)}, which objective.kind = {modality.config.objective.kind} turns off"
        )
    if modality.needs.samples and not modality.config.train.bitwise:
        log.info("Another layout gives the same samples, except where rounding decides between two tokens")
    if not isinstance(network, Network):
        return
    text = network.model.config.get_text_config()
    rope = str(getattr(text, "rope_parameters", None))
    if ("'dynamic'" in rope or "'longrope'" in rope) and not is_bitwise:
        log.info(
            "This model's RoPE scaling follows the longest document of a micro-batch, "
            "so past its original length the results depend on the layout"
        )
    if modality.config.layout.reduce_dtype == "bf16":
        log.info("Gradients are summed in bf16 (layout.reduce_dtype), so layouts agree less closely")
    if coefficient := getattr(text, "router_aux_loss_coef", 0):
        if network.routing:
            log.info(f"Balancing the experts within each document, with router_aux_loss_coef {coefficient:g}")
        else:
            log.warning("The experts' balancing loss (router_aux_loss_coef) is not applied: no router can be read")


def _sources_of_randomness(modality: Modality, model: nn.Module) -> list[str]:
    if modality.model.module is None:  # transformers' models may apply dropout without a module for it
        return random_settings(model, towers=modality.model.architecture.media)
    kinds = nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd
    return sorted({type(m).__name__ for m in model.modules() if isinstance(m, kinds) and getattr(m, "p", True)})
