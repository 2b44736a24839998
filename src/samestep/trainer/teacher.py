"""Placing the teacher of an objective with `Needs.divergence`."""

import logging

import torch

from samestep.config import Config, schema
from samestep.data.loader import Loader
from samestep.distributed import World
from samestep.engine import kernel_selection
from samestep.engine.layout import Layout, teacher_layout
from samestep.engine.parallelize import batching_for, parallelize
from samestep.engine.teacher import Teacher
from samestep.errors import InputError
from samestep.modalities.base import Modality
from samestep.modalities.teacher_spec import TeacherSpec
from samestep.models.cost import Cost

log = logging.getLogger(__name__)


def place_teacher(spec: TeacherSpec, modality: Modality, world: World, student: Layout, dtype: torch.dtype) -> Teacher:
    """Load it and select its kernels, in the way of a model that is only evaluated."""
    layout, meta_model = teacher_layout(student), spec.build(dtype)
    cost = Cost.of(meta_model)
    network = spec.network(meta_model, modality.datasets.longest_document, world.device, dtype)
    held = f", {len(spec.packings)} matrices in 4 bits" if spec.packings else ""
    log.info(
        f"Teacher: {spec.config.model.source.named}, {meta_model.config.model_type}, {cost.parameters:,} parameters"
        f"{held}, replicate {layout.replicate}, shard {layout.shard}"
    )
    requested = schema.Layout(kernels=modality.config.layout.kernels)
    model = parallelize(network, world, requested, layout, dtype)
    spec.load(model.tensors(), None, world)
    model.refresh()
    kernels = kernel_selection.select_kernels(model, Config(layout=requested), layout, dtype, training=False)
    if kernels.logit_rule is None:
        raise InputError(f"the output layer of objective.teacher = {spec.name} cannot be computed in chunks")
    log.info(f"The teacher's kernels: {kernel_selection.describe(kernels)}")
    network.eval()

    sizes = modality.model.architecture.text.vocab_size, network.vocabulary
    if sizes[0] != sizes[1]:
        log.info(
            f"The student has {sizes[0]:,} logits and the teacher {sizes[1]:,}; the first {min(sizes):,} are compared"
        )
    assert modality.needs.divergence is not None
    loader = Loader(world, batching_for(model, layout, cost, keep_rows_together=False), shard=network.sharding.divide)
    return Teacher(model, loader, min(sizes), cost, modality.needs.divergence)
