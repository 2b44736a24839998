"""Choosing the fastest kernels that the probe lets through, and saying what it did not."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from samestep.distributed import World
from samestep.engine.probe import Probe
from samestep.errors import InputError, first_line
from samestep.models.network import Kernels, Network
from samestep.models.packed import known_obstacle

log = logging.getLogger(__name__)

TITLES = {
    "flash4": "FlashAttention 4",
    "flash3": "FlashAttention 3",
    "flash": "variable-length flash attention",
    "flex": "FlexAttention",
    "cudnn": "cuDNN attention",
    "efficient": "memory-efficient attention",
    "per_document": "attention per document",
}


def choose_kernels(network: Network, probe: Probe, world: World, wanted: Kernels, attentions: Sequence[str]) -> Kernels:
    """As much of `wanted` as works, with the first of `attentions` that does.

    Most models pass with everything on, at the cost of one trial. Otherwise each part is tried in turn.
    """

    def objection(kernels: Kernels) -> str | None:
        try:
            reason = probe.objection(kernels)
        except InputError:
            raise
        except Exception as error:  # whatever a kernel or a model raises, the slower path is still there
            reason = first_line(error)
        (anyone,) = world.all_reduce_max([reason is not None])
        return (reason or "it failed on another rank") if anyone else None

    try:
        _ = probe.reference
    except (RuntimeError, ValueError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
            raise
        cause = first_line(error)
        raise InputError(
            f"transformers cannot run this model as it is configured, even on one short text: {cause}"
        ) from error
    rule, obstacle = None, known_obstacle(network.model)
    try:
        rule = probe.logit_rule()
    except Exception as error:
        log.warning("Computing full logits, which takes more memory, for this model: %s", first_line(error))

    # fp8 rounds too coarsely to judge other kernels by. They are tried without it, and compiled only with it.
    exact = replace(wanted, fp8=False, compile=False, cuda_graphs=False) if wanted.fp8 else wanted
    chosen = replace(exact, form="padded", logit_rule=rule, grouped_experts=network.has_experts)
    if not obstacle:
        chosen = replace(chosen, form="packed", attention=attentions[0] if attentions else "per_document")
    if objection(chosen):
        chosen = Kernels()

        def upgrade(to: Kernels, otherwise: str) -> Kernels:
            if reason := objection(to):
                log.warning("%s: %s", otherwise, reason)
            return chosen if reason else to

        if rule:
            chosen = upgrade(replace(chosen, logit_rule=rule), "Not using the chunked loss")
        if network.has_experts:
            chosen = upgrade(replace(chosen, grouped_experts=True), "Not using grouped products for the experts")
        if exact.triton_experts and chosen.grouped_experts:
            chosen = upgrade(replace(chosen, triton_experts=True), "Not using Triton's grouped products")
        if obstacle := obstacle or objection(replace(chosen, form="packed")):
            chosen = upgrade(replace(chosen, form="padded"), "Running one document at a time, as padding fails too")
        else:
            chosen = replace(chosen, form="packed")
            for name in attentions:
                chosen = upgrade(replace(chosen, attention=name), f"Not using {TITLES[name]}")
                if chosen.attention == name:
                    break
        if exact.layers != "plain":
            chosen = upgrade(replace(chosen, layers=exact.layers), f"Not using {exact.layers} layers")
        if exact.compile:
            chosen = upgrade(replace(chosen, compile=True), "Not compiling")
        if exact.merge_products and chosen.compile:
            chosen = upgrade(replace(chosen, merge_products=True), "Not merging products")
        if exact.cuda_graphs and chosen.compile:
            chosen = upgrade(replace(chosen, cuda_graphs=True), "Not using CUDA graphs")
    if wanted.fp8:
        eager = replace(chosen, fp8=True)
        chosen = replace(eager, compile=wanted.compile, cuda_graphs=wanted.cuda_graphs)
        if reason := objection(chosen):
            # The precision is part of the recipe, so there is nothing to fall back on.
            if chosen == eager or objection(eager):
                raise InputError(f"train.precision is fp8, which fails here: {reason}; use bf16")
            log.warning("Not compiling: %s", reason)
            chosen = eager
    if obstacle:
        instead = "padded rows" if chosen.form == "padded" else "single documents"
        log.warning("This model cannot be packed (%s), so it runs on %s, with the same result", obstacle, instead)
    network.use(chosen)
    return chosen
