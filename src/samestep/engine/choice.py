"""Choosing the fastest kernels that the probe lets through, and saying what it did not."""

import logging
from dataclasses import replace

import torch

from samestep.engine.probe import Probe
from samestep.errors import InputError, first_line
from samestep.mesh import World
from samestep.models.network import Kernels, Network
from samestep.models.packed import known_obstacle

log = logging.getLogger(__name__)


def choose_kernels(network: Network, probe: Probe, world: World, *, flash: bool, compile: bool) -> Kernels:
    """Most models pass with everything on, at the cost of one trial. Otherwise each part is tried in turn."""

    def objection(kernels: Kernels) -> str | None:
        try:
            reason = probe.objection(kernels)
        except InputError:
            raise
        except Exception as error:  # whatever a kernel or a model raises, the slower path is still there
            reason = first_line(error)
        (anyone,) = world.largest([reason is not None])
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

    chosen = Kernels("padded" if obstacle else "packed", flash and not obstacle, rule, network.has_experts, compile)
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
        if obstacle := obstacle or objection(replace(chosen, form="packed")):
            chosen = upgrade(replace(chosen, form="padded"), "Running one document at a time, as padding fails too")
        else:
            chosen = replace(chosen, form="packed")
            if flash:
                chosen = upgrade(replace(chosen, flash=True), "Not using variable-length flash attention")
        if compile:
            chosen = upgrade(replace(chosen, compile=True), "Not compiling")
    if obstacle:
        instead = "padded rows" if chosen.form == "padded" else "single documents"
        log.warning("This model cannot be packed (%s), so it runs on %s, with the same result", obstacle, instead)
    network.use(chosen)
    return chosen
