"""Building a run from its modality, its objective and its layout. Training, evaluation and `verify` all start here."""

import logging
import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config, schema
from samestep.console import record_auto_values
from samestep.data.loader import Loader
from samestep.devices import planned_as
from samestep.distributed import World
from samestep.engine import divisibility, hardware, kernel_selection
from samestep.engine.engine import Engine
from samestep.engine.layout import Layout, Workload, base_layout, should_compile
from samestep.engine.parallel_model import ParallelModel
from samestep.engine.parallelize import batching_for, parallelize, replicate, shard_module
from samestep.engine.prefixes import has_shared_prefixes
from samestep.engine.teacher import Teacher
from samestep.kernels.four_bit import Packing
from samestep.modalities.base import Modality
from samestep.modalities.custom import Custom, UserComponents
from samestep.modalities.detect import modality_for
from samestep.modalities.model_source import with_model_source
from samestep.modalities.text import TextModality
from samestep.modalities.untrained_tokens import warn_of_untrained_tokens
from samestep.models.cost import Cost, cost_if_known
from samestep.objectives import registry
from samestep.objectives.custom import CustomObjective
from samestep.parallel.sharded_module import compute_dtype, meta_copy
from samestep.planner.automatic import best_layout
from samestep.planner.autotune import Candidates, MemoryAutotuner
from samestep.planner.cluster import GIB, Cluster
from samestep.planner.job import Job, Sizes, rows_per_step, with_processor_layout
from samestep.trainer import bitwise, checks
from samestep.trainer.reference_logprobs import ReferenceLogprobs
from samestep.trainer.rollouts import Rollouts, load_rewards
from samestep.trainer.teacher import place_teacher
from samestep.trainer.tool_use import check_tools
from samestep.types import Objective, Progress, StepData

log = logging.getLogger(__name__)

# The side of a random image. The probe's reference attention is quadratic, and a trial should be nearly all images.
_PROBE_PIXELS, _TRIAL_PIXELS = 224, 448
# The keys of `layout` that may change on resume without the layout being chosen again.
_UNPLANNED_KEYS = {"prefetch_steps", "gc_every_steps"}


@dataclass
class Setup:
    """A model on the job's devices with its weights, and all that is needed to train and evaluate it."""

    modality: Modality
    engine: Engine
    objective: Objective
    eval_objective: Objective
    checkpoint: Checkpoint | None  # that the weights were loaded from
    precision: str
    cost: Cost | None  # None if a micro-batch is not one plain call of a transformers model
    autotuner: MemoryAutotuner
    hardware_signature: dict[str, Any] | None  # what the planner chose the layout for
    reference: ReferenceLogprobs | None = None
    rollouts: Rollouts | None = None

    def steps(self, sampler: Any, start: Progress) -> Generator[StepData]:
        if self.reference:  # a control file may have made the run longer
            self.reference.require_for_training(sampler)
        return (self.rollouts or self.engine.loader).steps(self.modality.training_feed(sampler, start))

    def state_dict(self) -> dict[str, Tensor]:
        """This rank's tensors for a checkpoint, without the optimizer's. Every rank calls it."""
        weights = self.modality.model.state_dict(self.engine.model.tensors())
        return weights | (self.reference.state_dict() if self.reference else {})

    def metadata(self) -> dict[str, Any]:
        layout = asdict(self.autotuner.layout)
        if not self.engine.model.in_lockstep:
            layout = {key: layout[key] for key in ("replicate", "shard")}
        known = {"precision": self.precision, "layout": layout, "circumstances": self.hardware_signature}
        if self.engine.is_bitwise:
            found = bitwise.environment(self.engine, self.precision)
            known[bitwise.KEY] = {"environment": found, "trusted_until": self.engine.trusted_until}
        return known | self.modality.model.metadata() | (self.reference.metadata() if self.reference else {})

    def flops(self, tokens: int, targets: int, attended_pairs: int) -> float:
        if self.cost is None or not attended_pairs:
            return math.nan
        makes_all_logits = self.objective.needs.head == "module"
        of_teacher = self.engine.teacher.cost.flops(tokens, targets, attended_pairs) if self.engine.teacher else 0
        return self.cost.flops(tokens, tokens if makes_all_logits else targets, attended_pairs) + of_teacher


@dataclass(frozen=True)
class _Placed:
    model: ParallelModel
    layout: Layout
    cost: Cost | None
    hardware_signature: dict[str, Any] | None = None
    candidates: Candidates | None = None  # the layouts that trial micro-batches are still to choose among
    teacher: Teacher | None = None


def choose_modality(config: Config, components: UserComponents) -> Modality:
    is_custom = components != UserComponents()
    config = with_model_source(config, may_resume=True) if components.model is None else config
    modality = Custom(config, components) if is_custom else modality_for(config, registry.needs_of(config.objective))
    checks.check_config(modality)
    return modality


def build(
    modality: Modality,
    world: World,
    checkpoint: Checkpoint | None,
    sampler: Any | None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Setup:
    """With the weights of `checkpoint`, or else the initial ones. Without a `sampler`, it is only for evaluating."""
    config, datasets, training = modality.config, modality.datasets, sampler is not None
    precision = hardware.precision_for(config.train.precision, world.device)
    if training:
        hardware.check_weight_dtype(config.train.weight_dtype, precision)
        check_tools(modality, world)
    scorers = load_rewards(modality, world, training) if modality.needs.rewards else None
    place = _place_with_fsdp if "fsdp" in modality.model.supports else _place_replicated
    placed = place(modality, world, checkpoint, precision, training)
    model, network = placed.model, placed.model.network

    loader = Loader(world, batching_for(model, placed.layout, placed.cost, modality.needs.whole_rows))
    loader.prefetch_steps = config.layout.prefetch_steps
    if model.in_lockstep:
        loader.shard = network.sharding.divide
    engine = Engine(model, loader, config.seed, modality.needs.dropout, teacher=placed.teacher)
    if config.train.bitwise:
        engine.generation_batch_size = config.train.generation_batch_size
    can_recompute = "recompute" in modality.model.supports
    autotuner = MemoryAutotuner(placed.layout, engine, datasets.longest_row, rows_per_step(config), can_recompute)
    engine.on_oom = autotuner.on_oom
    rollouts = Rollouts(modality, engine, scorers, checkpoint, training) if modality.needs.samples else None
    prediction = None
    if training and placed.candidates:
        prediction = autotuner.by_trial(placed.candidates, modality.media_sample(_TRIAL_PIXELS))
    _announce(placed, modality.model.packings, autotuner.layout, precision, training)
    if prediction:
        prediction.announce()
    if training and config.train.bitwise:
        bitwise.set_up(config, engine, precision, checkpoint)
    if training:
        checks.announce_exceptions(modality, network)
        if checkpoint is None:
            world.on_rank0(lambda: warn_of_untrained_tokens(modality))

    objective, eval_objective = objectives_for(modality, world, training)
    setup = Setup(
        modality, engine, objective, eval_objective, checkpoint, precision, placed.cost, autotuner,
        placed.hardware_signature,
    )  # fmt: skip
    if rollouts:
        setup.rollouts = rollouts
        setup.objective = objective.with_sampling(rollouts.sampling, precision)
        setup.eval_objective = eval_objective.with_sampling(rollouts.sampling, precision)
    if modality.needs.reference:
        setup.reference = reference = ReferenceLogprobs(modality, engine, precision, checkpoint, sampler, should_stop)
        setup.objective, setup.eval_objective = reference.added_to(objective, True), reference.added_to(eval_objective)
    return setup


def same_hardware_signature(stored: dict[str, Any] | None, signature: dict[str, Any]) -> bool:
    """A layout key that is newer than the checkpoint counts as having been at its default."""
    defaults = schema.Layout().model_dump(mode="json", exclude=_UNPLANNED_KEYS)
    return stored is not None and stored | {"asked": defaults | stored.get("asked", {})} == signature


def objectives_for(modality: Modality, world: World, training: bool) -> tuple[Objective, Objective]:
    """The objectives for training and for evaluation."""
    if isinstance(modality, Custom):
        functions = modality.components.loss, modality.components.count, modality.components.metrics
        custom = partial(CustomObjective, world, *functions, bitwise=modality.config.train.bitwise)
        return custom(training=True), custom(training=False)
    sources = [source.name for source in modality.datasets.train.sources] if training else []
    return registry.for_training(modality.config.objective, sources), registry.for_evaluation(modality.config.objective)


def _place_replicated(
    modality: Modality, world: World, checkpoint: Checkpoint | None, precision: str, training: bool
) -> _Placed:
    requested, spec, train = modality.config.with_fixed_layout(0).layout, modality.model, modality.config.train
    dims, (tokens, rows) = divisibility.resolve_degrees(requested, world.size), modality.micro_batch_limits()
    if train.fixed_tokens:
        tokens, rows = train.fixed_tokens, None if train.micro_batch_rows == "auto" else train.micro_batch_rows
    is_sharded = bool(requested.blocks) and dims.shard > 1
    layout = replace(
        base_layout(requested, dims, compile=requested.compile is True),
        micro_batch_tokens=tokens,
        micro_batch_rows=rows,
        recompute="none" if requested.recompute == "auto" else requested.recompute,
        recompute_blocks=None if requested.recompute_blocks == "auto" else requested.recompute_blocks,
        reshard=is_sharded and requested.reshard is not False,
        fixed_tokens=train.fixed_tokens,
    )
    record_auto_values(
        {"layout.recompute": layout.recompute, "layout.compile": layout.compile, "layout.micro_batch_rows": rows}
    )
    module = spec.build(torch.float32, training=training)
    if train.bitwise:
        bitwise.check(modality, module, world)
    network = spec.network(meta_copy(module) if is_sharded else module, 0, world.device, hardware.DTYPES[precision])
    network.activation_policy = layout.activation_policy
    checks.announce_recomputed_statistics(network, layout)
    checks.announce_half_weights(module, precision)
    if layout.compile:
        network.compile_blocks()
    if is_sharded:
        model = shard_module(network, spec.module, world, layout, compute_dtype(module))
    else:
        model = replicate(network, world, layout)
    spec.load(model.tensors(), checkpoint, world)
    model.refresh()
    is_plain_call = isinstance(modality, Custom) and modality.components.loss is None
    return _Placed(model, layout, cost_if_known(module) if is_plain_call else None)


def _place_with_fsdp(
    modality: Modality, world: World, checkpoint: Checkpoint | None, precision: str, training: bool
) -> _Placed:
    """Choose the layout, place the model, load its weights and select its kernels. One device needs no FSDP itself."""
    datasets, spec, dtype = modality.datasets, modality.model, hardware.DTYPES[precision]
    config = with_processor_layout(_with_room_for_rows(modality), spec.architecture, datasets.longest_row)
    config = config.with_fixed_layout(datasets.longest_row)
    requested, meta_model = config.layout, spec.build(dtype, training=training)
    if config.train.bitwise:
        bitwise.check(modality, meta_model, world)
    media = modality.media_sample(_PROBE_PIXELS)
    if training and not spec.architecture.media:
        checks.check_layerdrop(meta_model, world.size)
    if not (needs_plan := divisibility.needs_planner(requested, world.size)):
        divisibility.check_degrees(meta_model, requested, world.size)
    kernel_selection.check_supported(meta_model, config, precision)
    sizes = Sizes.of(meta_model, config, with_plan=requested.tensor != 1, media=spec.architecture.media)

    workload = Workload(
        sizes.cost, planned_as(world.device.type), world.size, datasets.longest_row, rows_per_step(config)
    )
    signature = {
        "device": hardware.device_name(world.device),
        "processes": world.size,
        "asked": requested.model_dump(mode="json", exclude=_UNPLANNED_KEYS),
        "work": [precision, sizes.cost.trainable, workload.longest_row, workload.rows_per_step],
    }
    candidates = None
    if checkpoint is not None and same_hardware_signature(checkpoint.metadata["circumstances"], signature):
        layout = Layout(**checkpoint.metadata["layout"])  # so that the resumed run is bit-identical
    else:
        worth_compiling = training and kernel_selection.worth_compiling(workload, datasets.train.timeline.total_steps)
        job = Job(
            config, spec.architecture, _cluster(world), precision, datasets.longest_row,
            should_compile(requested, workload, worth_compiling), spec.has_new_tokens,
            has_audio=hasattr(meta_model, "speech"),
            runs_towers=media is not None or meta_model.config.is_encoder_decoder,
            teacher=Sizes.of_teacher(datasets.teacher) if datasets.teacher else None,
        )  # fmt: skip
        if needs_plan:
            layout = world.on_rank0(lambda: best_layout(job, meta_model, training))
        else:
            candidates = Candidates.of(job, sizes)
            layout = world.on_rank0(candidates.by_formula)

    layout = replace(layout, fixed_tokens=config.train.fixed_tokens)
    teacher = place_teacher(datasets.teacher, modality, world, layout, dtype) if datasets.teacher else None
    network = spec.network(meta_model, datasets.longest_document, world.device, dtype)
    network.activation_policy = layout.activation_policy
    if (
        spec.architecture.media
        and checkpoint
        and "micro_batch_tokens" not in checkpoint.metadata["layout"]
        and network.random_settings()
        and not layout.bitwise
    ):
        # The run began on replicated weights. Its dropout masks stay the same only in the micro-batches of that time.
        tokens, rows = modality.micro_batch_limits()
        layout, candidates = replace(layout, micro_batch_tokens=tokens, micro_batch_rows=rows, padded=True), None
    # Beside audio, equal token ids do not mean equal inputs.
    prefixes = (
        training
        and isinstance(modality, TextModality)
        and (modality.needs.samples > 1 or has_shared_prefixes(datasets.train, config.train.batch_size))
    )
    fp32_masters = config.train.weight_dtype == "fp32" or not training
    model = parallelize(network, world, requested, layout, dtype, prefixes, fp32_masters)
    spec.load(model.tensors(), checkpoint, world)
    model.refresh()

    kernels = kernel_selection.select_kernels(model, config, layout, dtype, training, media)
    checks.check_batch_format(modality, network, layout)
    return _Placed(model, replace(layout, attention=kernels.attention), sizes.cost, signature, candidates, teacher)


def _with_room_for_rows(modality: Modality) -> Config:
    """A pair cannot be divided between micro-batches, and nor can a prompt and its answer, so the size is raised."""
    config, datasets, limit = modality.config, modality.datasets, modality.config.layout.micro_batch_tokens
    if limit == "auto" or limit >= datasets.longest_row:
        return config
    if not modality.needs.samples and not (modality.needs.pairs and datasets.longest_document <= limit):
        return config
    row = "both sides of a pair" if modality.needs.pairs else "a prompt with its answer"
    log.warning(f"A micro-batch holds {row}, so layout.micro_batch_tokens is raised to {datasets.longest_row}")
    layout = config.layout.model_copy(update={"micro_batch_tokens": datasets.longest_row})
    return config.model_copy(update={"layout": layout})


def _cluster(world: World) -> Cluster:
    """All ranks plan with the memory of the one that has the least."""
    (least,) = world.all_reduce_max_float([-hardware.memory_bytes(world)])
    return Cluster.detected(hardware.device_name(world.device), -least, world.size, world.local_size)


def _announce(placed: _Placed, packings: Mapping[str, Packing], layout: Layout, precision: str, training: bool) -> None:
    model, world, module = placed.model, placed.model.world, placed.model.network.model
    packed, packed_bytes = sum(math.prod(p.shape) for p in packings.values()), sum(p.nbytes for p in packings.values())
    if model.in_lockstep and placed.cost:  # this rank may hold only a part of the module
        name, size, trainable = module.config.model_type, placed.cost.parameters, placed.cost.trainable
    else:
        name, size = (
            type(module).__name__.removeprefix("FSDP"),
            sum(w.numel() for w in module.parameters()) - packed_bytes + packed,
        )
        trainable = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    log.info(
        f"Model: {name}, {size:,} parameters"
        + (f" ({trainable:,} train, {trainable / size:.2%})" if training and trainable < size else "")
        + f", {precision} on {world.size} x {hardware.device_name(world.device)}"
    )
    if packings:
        kinds = " and ".join(sorted({packing.kind.upper() for packing in packings.values()}))
        log.info(f"Base: {packed:,} frozen parameters are held in {kinds}, and take {packed_bytes / GIB:.2f} GiB")
    if model.in_lockstep:
        log.info(f"Layout: {'; '.join([str(layout), *model.notes])}")
        log.info(f"Kernels: {kernel_selection.describe(model.network.kernels, not model.network.score_outputs)}")
    else:
        blocks = len(getattr(model.network, "blocks", ()))
        options = f", {blocks} blocks, recompute {layout.recompute}, compile {str(layout.compile).lower()}"
        log.info(f"Layout: replicate {layout.replicate}, shard {layout.shard}{options if blocks else ''}")
