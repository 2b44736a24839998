"""The model, placed on the job's devices with its weights and its kernels."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from samestep.build import hardware
from samestep.build.inputs import EvalSets, Inputs
from samestep.build.layout import Layout, Load, choose_layout
from samestep.checkpoint.store import Checkpoint
from samestep.data.loader import Loader
from samestep.engine.choice import choose_kernels
from samestep.engine.probe import Probe
from samestep.engine.step import Engine
from samestep.errors import InputError
from samestep.kernels.attention import has_flash
from samestep.mesh import World, fill
from samestep.metrics import strict
from samestep.models.cost import Cost
from samestep.models.network import Kernels, Network
from samestep.models.pretrained import pretrained_weights, with_new_tokens
from samestep.models.random_weights import random_weights
from samestep.models.structure import adopt_tables, freeze, random_settings, stored_tensors
from samestep.objectives.lm import LanguageModelling
from samestep.parallel.single import SingleDevice
from samestep.types import Placement, Record

log = logging.getLogger(__name__)

_COMPILE_PROBE_TOKENS = 4096


@dataclass(frozen=True)
class Machine:
    engine: Engine
    network: Network
    loader: Loader
    cost: Cost
    layout: Layout
    precision: str
    circumstances: dict[str, Any]  # what `layout` was chosen for

    def tensors(self) -> dict[str, Tensor]:
        return _model_tensors(self.network, self.engine.placement)

    def evaluate(self, sets: EvalSets, max_rows: int | None, step: int) -> Iterator[Record]:
        for name, rows in sets.items():
            with closing(self.loader.evaluation(rows, max_rows)) as steps:
                values = self.engine.evaluate(steps, LanguageModelling("token"))
            yield strict({"kind": "eval", "step": step, "set": name, **values})


def assemble(inputs: Inputs, world: World, checkpoint: Checkpoint | None, *, training: bool) -> Machine:
    """With the weights of `checkpoint`, or else the initial ones. The data that it will run must be prepared."""
    config = inputs.config
    precision = hardware.precision_for(config.train.precision, world.device)
    dtype = hardware.DTYPES[precision]
    model = inputs.architecture.skeleton(config.seed)
    if precision != "fp32":
        adopt_tables(model, inputs.architecture.skeleton(config.seed, dtype))
    if training:
        if world.size > 1 and (skipping := [key for key in random_settings(model) if key.endswith("layerdrop")]):
            raise InputError(f"ranks that skip different layers would hang; set model.overrides.{skipping[0]}=0.0")
        freeze(model, config.model.freeze)
    else:
        model.requires_grad_(False)
    cost = Cost.of(model)

    load = Load(
        cost, world.device.type, world.size, hardware.memory_bytes(world), dtype.itemsize,
        inputs.longest_row, config.train.batch_size,
    )  # fmt: skip
    circumstances = {
        "device": hardware.device_name(world.device),
        "processes": world.size,
        "asked": config.layout.model_dump(),
        "work": [precision, cost.trainable, load.longest_row, load.rows_per_step],
    }
    if checkpoint is not None and checkpoint.facts["circumstances"] == circumstances:
        layout = Layout(**checkpoint.facts["layout"])
    else:
        layout = world.on_first(lambda: choose_layout(config.layout, load))

    network = Network(model, inputs.longest_document, layout.recompute)
    placement = _place(network, world, layout, precision)
    if checkpoint is not None:
        checkpoint.tensors.load_into(_model_tensors(network, placement))
    else:
        _initialise(_model_tensors(network, placement), inputs)
    placement.refresh()

    compile_tokens = min(layout.micro_batch_tokens, _COMPILE_PROBE_TOKENS) if world.device.type == "cuda" else 0
    probe = Probe(network, placement, world.device, dtype, compile_tokens)
    flash = has_flash(world.device, dtype)
    kernels = choose_kernels(network, probe, world, flash=flash, compile=layout.compile and training)
    log.info(
        f"Model: {model.config.model_type}, {cost.parameters:,} parameters"
        + (f" ({cost.trainable:,} train)" if training and cost.trainable < cost.parameters else "")
        + f", {precision} on {world.size} x {circumstances['device']}"
    )
    log.info("Layout: " + ", ".join(f"{key} {str(value).lower()}" for key, value in asdict(layout).items()))
    log.info(f"Kernels: {_describe(kernels)}")
    engine = Engine(network, placement, world, config.seed)
    loader = Loader(world, kernels.form, layout.micro_batch_tokens)
    return Machine(engine, network, loader, cost, layout, precision, circumstances)


def _place(network: Network, world: World, layout: Layout, precision: str) -> Placement:
    dtype = hardware.DTYPES[precision]
    if world.size == 1:
        return SingleDevice(network.model, world.device, dtype)
    from samestep.parallel.sharded import DataParallel  # FSDP takes a while to import

    return DataParallel(
        network,
        network.model,
        network.blocks,
        world,
        replicate=layout.replicate,
        dtype=dtype,
        reshard=layout.reshard,
    )


def _model_tensors(network: Network, placement: Placement) -> dict[str, Tensor]:
    stored = stored_tensors(network.model) | placement.weights
    return {f"model/{name}": tensor for name, tensor in stored.items()}


def _initialise(tensors: dict[str, Tensor], inputs: Inputs) -> None:
    spec, seed = inputs.config.model, inputs.config.seed
    if spec.init == "random":
        weights = random_weights(inputs.architecture.skeleton(seed), seed)
    else:
        weights = pretrained_weights(inputs.architecture.as_stored().skeleton(seed), str(spec.name))
    for name, whole in weights:
        target = tensors[f"model/{name}"]
        fill(target, whole if whole.shape == target.shape else with_new_tokens(whole, len(target)))


def _describe(kernels: Kernels) -> str:
    attention = "flash attention" if kernels.flash else "attention per document"
    parts = {
        f"no padding, {attention}": kernels.form == "packed",
        "padded rows": kernels.form == "padded",
        "one document at a time": kernels.form == "single",
        "chunked loss" if kernels.logit_rule else "full logits": True,
        "grouped experts": kernels.grouped_experts,
        "compiled blocks": kernels.compile,
    }
    return ", ".join(part for part, used in parts.items() if used)
