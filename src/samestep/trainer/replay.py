"""Recomputing a bitwise run from one checkpoint to the next. Nothing is written to the run folder."""

import copy
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint import weights_hash
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.store import Checkpoint
from samestep.config import Config, schema
from samestep.console import progress_logger
from samestep.data.randomness import preserved_rng
from samestep.distributed import World, local_part
from samestep.engine import hardware
from samestep.errors import InputError, some
from samestep.metrics import CHECKSUM, CHECKSUM_RANGE, read, strict
from samestep.modalities.base import Modality
from samestep.modalities.custom import UserComponents
from samestep.scoring.scorers import Position
from samestep.trainer import optimization, resume
from samestep.trainer.build import build, choose_modality
from samestep.trainer.live_config import LiveConfig
from samestep.types import Record

log = logging.getLogger(__name__)

#: The fields of a step's record that are compared, in the order in which a step computes them.
_COMPARED = ("loss", "grad_norm", CHECKSUM)


@dataclass
class Replay:
    first_step: int
    last_step: int
    weights_hash: str | None  # of the newest checkpoint
    difference: str | None = None
    unrecorded: list[int] = field(default_factory=list)  # steps that metrics.jsonl lacks

    @property
    def agrees(self) -> bool:
        return self.difference is None

    def __bool__(self) -> bool:
        return self.agrees

    @property
    def summary(self) -> str:
        if self.difference is None:
            return (
                f"Steps {self.first_step} to {self.last_step} give the same bits. "
                f"The hash of the weights is {self.weights_hash}."
            )
        if not self.unrecorded:
            return self.difference
        return f"{self.difference}. It may be earlier: metrics.jsonl lacks step {some(map(str, self.unrecorded))}"


def replay(config: Config, components: UserComponents | None = None) -> Replay:
    """Every rank calls it, and gets the same result. With only one checkpoint, it starts from the initial weights.

    A user's module is copied, and stays as it is.
    """
    if not config.train.bitwise:
        raise InputError(f"{config.output} did not train with train.bitwise=true, so it cannot be replayed")
    components = components or UserComponents()
    with preserved_rng():
        modality = choose_modality(config, replace(components, model=copy.deepcopy(components.model)))
        modality.prepare(training=True)
        world, folder = World.join(config.layout.device), RunFolder(str(config.output))
        steps = world.on_rank0(folder.checkpoints.steps)
        if not steps or not steps[-1]:
            raise InputError(f"{folder.path} has no checkpoint of a trained step, so there is nothing to replay")
        *earlier, newest = (folder.checkpoints.verified(step, world) for step in steps[-2:])
        start = _start(modality, earlier[0] if earlier else None, newest)
        with hardware.process_settings(world.device, config.layout, config.train):
            return _recompute(modality, world, folder, start, newest)


def _start(modality: Modality, earlier: Checkpoint | None, newest: Checkpoint) -> resume.Start:
    """The recipe is the newest checkpoint's, which may have been changed at the earlier one."""
    advice = "A replay needs the recipe and the files that the run had."
    began = resume.start_from(modality, newest, accept_changes=False, advice=advice).origin.step
    chosen = schema.Resume(**newest.metadata["config"].get("resume", {}))
    if began > (earlier.step if earlier else 0):
        raise InputError(f"the recipe changed after step {began}, whose checkpoint is gone; a replay needs it")
    if earlier is None:
        if chosen != schema.Resume() or modality.model.module is not None:
            raise InputError(f"{newest.path} is the run's only checkpoint, and the weights before it are not at hand")
        return resume.Start()
    start = resume.start_from(modality, earlier, accept_changes=True)
    return replace(start, chosen=chosen) if (chosen.run, chosen.step) == (None, earlier.step) else start


def _recompute(modality: Modality, world: World, folder: RunFolder, start: resume.Start, newest: Checkpoint) -> Replay:
    state = start.state
    result = Replay(state.step + 1, newest.step, newest.metadata.get(weights_hash.KEY))
    log.info(f"Replaying steps {result.first_step} to {result.last_step}")
    records = world.on_rank0(lambda: list(_records(folder, result.first_step, result.last_step)))
    stored = {record["step"]: record for record in records if record["kind"] == "train"}
    controls = [record for record in records if record["kind"] == "control"]

    sampler = modality.sampler(start.origin)
    live = LiveConfig(modality.config, sampler, state, wall_time=False)
    setup = build(modality, world, start.checkpoint, sampler)
    optimizer, report = optimization.optimizer_for(setup), progress_logger(log)
    resume.load_optimizer(start, optimizer.tensors(), setup.precision)
    with closing(live.steps(setup)) as steps:
        for step, data in zip(range(result.first_step, result.last_step + 1), steps, strict=False):
            if rollouts := setup.rollouts:
                rollouts.position = Position(state.step, state.total_steps, state.epoch, in_step=True)
                rollouts.sample_round()
                data, _ = rollouts.sampled(data, state.progress, setup.objective)
            optimizer.clip = live.config.optimizer.clip
            sums = setup.engine.train_step(data, setup.objective, optimizer, step, lr := live.lr(step))
            (values,), _ = read([sums], world)
            state.advance(data.progress, data.micro_batches, lr)
            if step not in stored:
                result.unrecorded.append(step)
            elif differing := _differing_fields(stored[step], values):
                result.difference = f"step {step} is the first that differs: {differing}"
                return result
            for control in (control for control in controls if control["step"] == step):
                live.prepare(control["changes"])()
            report(f"Replayed step {step}")
    tensors = setup.state_dict() | optimizer.tensors()
    tensors |= setup.rollouts.state_dict(state.step) if setup.rollouts else {}
    if names := _differing_tensors(tensors, newest, world):
        result.difference = f"after step {newest.step}, the checkpoint differs in {some(names)}"
    return result


def _records(folder: RunFolder, first: int, last: int) -> Iterator[Record]:
    with suppress(FileNotFoundError), (folder.path / "metrics.jsonl").open("rb") as stream:
        for line in stream:
            with suppress(ValueError, KeyError, TypeError):  # a job may be writing the line
                if (record := json.loads(line))["kind"] in ("train", "control") and first <= record["step"] <= last:
                    yield record


def _differing_fields(record: Record, values: dict[str, Any]) -> str:
    values = strict(values | {CHECKSUM: values[CHECKSUM] % CHECKSUM_RANGE})
    differing = (name for name in _COMPARED if record.get(name) != values[name])
    return ", ".join(f"{name} was {record.get(name)} and is {values[name]}" for name in differing)


def _differing_tensors(tensors: Mapping[str, Tensor], checkpoint: Checkpoint, world: World) -> list[str]:
    """Each rank compares its own shards, one at a time. A reference's scores are left out, as they may have grown."""

    def differs(name: str, tensor: Tensor) -> bool:
        if name not in checkpoint.tensors.entries or checkpoint.tensors.entries[name].size != tensor.shape:
            return True
        checkpoint.tensors.load_into({name: (stored := torch.empty_like(tensor))})
        return not torch.equal(_bytes_of(stored), _bytes_of(tensor))

    compared = {name: tensor.detach() for name, tensor in tensors.items() if not name.startswith("reference/")}
    local = world.on_all_ranks(lambda: [name for name, tensor in compared.items() if differs(name, tensor)])
    return sorted({name for names in world.all_gather(local) for name in names})


def _bytes_of(tensor: Tensor) -> Tensor:
    return local_part(tensor).flatten().contiguous().view(torch.uint8)
