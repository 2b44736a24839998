"""The model, placed on the job's devices with its weights and its kernels."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.config import schema
from samestep.data.loader import Loader
from samestep.distributed import World
from samestep.engine import divisibility, hardware, kernel_selection
from samestep.engine.engine import Engine
from samestep.engine.layout import Layout, Workload, compiles
from samestep.engine.parallelize import place
from samestep.engine.prefixes import has_shared_prefixes
from samestep.engine.probe import Probe
from samestep.engine.running import dealing, engine_for
from samestep.errors import InputError, some
from samestep.modalities import model_spec
from samestep.modalities.datasets import Datasets
from samestep.models.cost import Cost
from samestep.models.network import Network
from samestep.models.structure import random_settings
from samestep.optim.norm import Norm
from samestep.planner.automatic import best_layout
from samestep.planner.autotune import Candidates, MemoryAutotuner
from samestep.planner.cluster import Cluster
from samestep.planner.job import Job, Sizes

log = logging.getLogger(__name__)

_COMPILE_PROBE_TOKENS = 4096


@dataclass(frozen=True)
class Machine:
    engine: Engine
    network: Network
    loader: Loader
    cost: Cost
    fitting: MemoryAutotuner
    precision: str
    circumstances: dict[str, Any]  # what `layout` was chosen for
    saved: dict[str, Tensor]
    norm: Norm

    @property
    def layout(self) -> Layout:
        return self.fitting.layout

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.saved)


class Assembly:
    """The steps at which a modality adds to a language model. Inputs that bring one have it as `assembly`."""

    def meta_model(self, inputs: Datasets, dtype: torch.dtype, *, training: bool) -> Any:
        return model_spec.meta_model(inputs, dtype, training=training)

    def network(self, model: Any, longest_document: int) -> Network:
        return Network(model, longest_document)

    def load(self, held: Mapping[str, Tensor], inputs: Datasets, checkpoint: Checkpoint | None, world: World) -> None:
        model_spec.load(held, inputs, checkpoint, world)

    def saved(self, held: Mapping[str, Tensor], inputs: Datasets) -> dict[str, Tensor]:
        return model_spec.saved(held, inputs)

    def connect(self, loader: Loader) -> None:
        """Before the loader makes its first pass."""


def assembly_of(inputs: Datasets) -> Assembly:
    return getattr(inputs, "assembly", Assembly())


def assemble(inputs: Datasets, world: World, checkpoint: Checkpoint | None, *, training: bool) -> Machine:
    """With the weights of `checkpoint`, or else the initial ones. The data that it will run must be prepared."""
    config, asked = inputs.config, inputs.config.layout
    precision = hardware.precision_for(config.train.precision, world.device)
    dtype = hardware.DTYPES[precision]
    assembly = assembly_of(inputs)
    model = assembly.meta_model(inputs, dtype, training=training)
    skipping = [key for key in random_settings(model) if key.endswith("layerdrop")]
    if training and world.size > 1 and skipping:
        raise InputError(f"ranks that skip different layers would hang; set model.overrides.{skipping[0]}=0.0")
    if not (planned := divisibility.need_a_plan(asked, world.size)):
        divisibility.checked(model, asked, world.size)
    kernel_selection.adapt(model, config, precision)
    sizes = Sizes.of(model, config, with_plan=asked.tensor != 1)
    cost = sizes.cost

    load = Workload(cost, world.device.type, world.size, inputs.longest_row, config.train.batch_size)
    circumstances = {
        "device": hardware.device_name(world.device),
        "processes": world.size,
        "asked": asked.model_dump(mode="json"),
        "work": [precision, cost.trainable, load.longest_row, load.rows_per_step],
    }
    chosen_before = checkpoint is not None and same_circumstances(checkpoint.metadata["circumstances"], circumstances)
    candidates = None
    if checkpoint is not None and chosen_before:
        layout = Layout(**checkpoint.metadata["layout"])
    else:
        worth_compiling = training and kernel_selection.worth_compiling(load, inputs.train.timeline.total_steps)
        job = _job(inputs, model, world, precision, compiles(asked, load, worth_compiling))
        if planned:
            layout = world.on_rank0(lambda: best_layout(job, model, training))
        else:
            candidates = Candidates.of(job, sizes)
            layout = world.on_rank0(candidates.by_formula)

    network = assembly.network(model, inputs.longest_document)
    network.activation_policy = layout.activation_policy
    only_text = type(assembly) is Assembly  # beside audio, equal token ids do not mean equal inputs
    prefixes = training and only_text and has_shared_prefixes(inputs.train, config.train.batch_size)
    placed = place(network, world, asked, layout, dtype, prefixes)
    assembly.load(placed.held, inputs, checkpoint, world)
    placed.placement.refresh()

    compile_tokens = min(layout.micro_batch_tokens, _COMPILE_PROBE_TOKENS) if world.device.type == "cuda" else 0
    probe = Probe(network, placed.placement, world.device, dtype, compile_tokens, placed.runner, world)
    kernels = kernel_selection.pick(network, probe, world, config, layout, dtype, training)
    _check_unpacked(network, layout)
    layout = replace(layout, attention=kernels.attention)

    loader = Loader(world, kernels.form, layout.micro_batch_tokens, dealing(network, placed, world, cost))
    assembly.connect(loader)
    fitting = MemoryAutotuner(layout, load, network, loader)
    engine = replace(engine_for(network, placed, world, config.seed), on_oom=fitting.on_oom)
    prediction = fitting.by_trial(candidates, engine) if training and candidates else None

    share = cost.trainable / cost.parameters
    log.info(
        f"Model: {model.config.model_type}, {cost.parameters:,} parameters"
        + (f" ({cost.trainable:,} train, {share:.2%})" if training and share < 1 else "")
        + f", {precision} on {world.size} x {circumstances['device']}"
    )
    log.info(f"Layout: {'; '.join([str(fitting.layout), *placed.notes])}")
    log.info(f"Kernels: {kernel_selection.describe(kernels)}")
    if prediction:
        prediction.announce()
    if training:
        _announce_exceptions(network, asked.reduce_dtype, drops_out=config.objective.kind != "dpo")
    saved = assembly.saved(placed.held, inputs)
    return Machine(engine, network, loader, cost, fitting, precision, circumstances, saved, placed.norm)


def same_circumstances(stored: dict[str, Any] | None, circumstances: dict[str, Any]) -> bool:
    """A layout key that is newer than the checkpoint counts as having been at its default."""
    defaults = schema.Layout().model_dump(mode="json")
    return stored is not None and stored | {"asked": defaults | stored.get("asked", {})} == circumstances


def _job(inputs: Datasets, model: Any, world: World, precision: str, compile: bool) -> Job:
    """All ranks plan with the memory of the one that has the least."""
    (least,) = world.all_reduce_max_float([-hardware.memory_bytes(world)])
    cluster = Cluster.found(hardware.device_name(world.device), -least, world.size, world.local_size)
    return Job(
        inputs.config, inputs.architecture, cluster, precision, inputs.longest_row, compile,
        inputs.has_new_tokens, has_audio=hasattr(model, "speech"),
    )  # fmt: skip


def _check_unpacked(network: Network, layout: Layout) -> None:
    """Only packed passes can be divided by token."""
    if network.kernels.form == "packed":
        return
    if layout.context > 1:
        raise InputError(
            f"layout.context = {layout.context} is not possible: the model cannot be packed. "
            f"The nearest layout that works here is layout.context=1 layout.shard={layout.shard * layout.context}"
        )
    if network.spread.sequence_shares("packed") > 1:
        log.warning("Running without sequence parallelism, which needs packed passes")


def _announce_exceptions(network: Network, reduce_dtype: str, drops_out: bool) -> None:
    text = network.model.config.get_text_config()
    if drops_out and (sources := random_settings(network.model)):
        log.info(f"This model has {some(sources)}, so its results depend on the layout. Resuming on one is exact")
    rope = str(getattr(text, "rope_parameters", None))
    if "'dynamic'" in rope or "'longrope'" in rope:
        log.info("This model's RoPE follows the longest document of a pass, so past its original length "
                 "results depend on the layout")  # fmt: skip
    if reduce_dtype == "bf16":
        log.info("Gradients are summed in bf16 (layout.reduce_dtype), so layouts agree less closely")
    if coefficient := getattr(text, "router_aux_loss_coef", 0):
        if network.routing:
            log.info(f"Balancing the experts within each document, with router_aux_loss_coef {coefficient:g}")
        else:
            log.warning("The experts' balancing loss (router_aux_loss_coef) is not applied: no router can be read")
