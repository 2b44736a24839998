"""What a bitwise run refuses and announces, and what its checkpoints record about the hardware and the software."""

import logging
import platform
from importlib.metadata import version
from typing import Any

import torch

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.distributed import World
from samestep.engine import hardware, kernel_selection
from samestep.engine.engine import Engine
from samestep.errors import InputError, some
from samestep.modalities.base import Modality
from samestep.modalities.custom import Custom
from samestep.models.structure import batch_norms
from samestep.version import installed_version

log = logging.getLogger(__name__)

#: The key in a checkpoint's metadata.
KEY = "bitwise"


def check(modality: Modality, model: Any, world: World) -> None:
    """Refuse what the config does not show. `model` needs no weights."""
    if world.device.type not in ("cpu", "cuda"):
        raise InputError(f"train.bitwise does not work on {world.device.type}; set layout.device=cpu")
    has_items = isinstance(modality, Custom) and modality.components.train is not None
    has_media = modality.model.module is None and modality.model.architecture.media
    if modality.config.train.micro_batch_rows != "auto" and not (has_items or has_media):
        raise InputError("train.micro_batch_rows is for a model with a processor, or your own items; leave it out")
    if modality.needs.dropout and (norms := [norm for norm in batch_norms(model) if norm.track_running_stats]):
        raise InputError(
            f"train.bitwise does not work with {type(norms[0]).__name__}, "
            "whose running statistics follow the micro-batches of one rank"
        )
    teacher = modality.datasets.teacher
    modules = [*model.modules(), *(teacher.architecture.meta_model().modules() if teacher else ())]
    if any("dynamic" in str(getattr(module, "rope_type", "")) for module in modules):
        raise InputError("train.bitwise does not work with dynamic RoPE, which remembers its rank's longest document")
    _refuse_mixed_hardware(world.all_gather(_platform(world.device)))


def environment(engine: Engine, precision: str) -> dict[str, str]:
    """All that decides the bits beside the recipe."""
    found = _platform(engine.world.device) | {"precision": precision}
    if engine.model.in_lockstep:
        found["kernels"] = kernel_selection.describe(engine.model.network.kernels)
    return found


def set_up(config: Config, engine: Engine, precision: str, checkpoint: Checkpoint | None) -> None:
    """Prepare `engine` for training from `checkpoint`, and say what the user should know."""
    train, ranks = config.train, engine.loader.batching.dp_size
    log.info(f"Bitwise: micro-batches of up to {train.fixed_tokens} tokens, added in a fixed order")
    for key in ("micro_batch_tokens", "micro_batch_rows"):
        if getattr(config.layout, key) != "auto":
            log.info(f"layout.{key} has no effect in a bitwise run. train.{key} sets it, as a part of the recipe")
    if config.layout.recompute == "operations":
        log.warning("A bitwise run takes layout.recompute=full in place of operations, which would round differently")
    if checkpoint and not checkpoint.is_continued_by(config):
        checkpoint = None
    stored = checkpoint.metadata.get(KEY, {}) if checkpoint else {}
    if train.cross_check_every and ranks == 1:
        log.warning("train.cross_check_every has no effect, as there is one data-parallel rank")
    elif train.cross_check_every:
        engine.cross_check_every, engine.trusted_until = train.cross_check_every, stored.get("trusted_until")
        if engine.trusted_until is None:
            engine.trusted_until = checkpoint.step if checkpoint else 0
    if changed := _differences(stored.get("environment", {}), environment(engine, precision)):
        log.warning(
            f"The checkpoint is from other hardware or software ({changed}). "
            "From here on the bits may differ from those of a run that stayed there"
        )


def how_to_resume(engine: Engine, saved_steps: list[int]) -> str:
    """The advice after the ranks have disagreed. A checkpoint from after their last agreement may hold the fault."""
    trusted = [step for step in saved_steps if step <= (engine.trusted_until or 0)]
    if not trusted:
        return "No checkpoint is from before they last agreed. Replace the faulty device, and start in a new output"
    return f"The last good checkpoint is kept. Replace the faulty device, and go on with resume.step={trusted[-1]}"


def _platform(device: torch.device) -> dict[str, str]:
    name = hardware.device_name(device)
    if device.type == "cpu":
        model = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        name = f"{model} with {torch.backends.cpu.get_cpu_capability()}"
    versions = {"torch": str(torch.__version__), "transformers": version("transformers")}
    return {"device": name, **versions, "samestep": installed_version()}


def _refuse_mixed_hardware(by_rank: list[dict[str, str]]) -> None:
    for rank, found in enumerate(by_rank):
        if changed := _differences(by_rank[0], found):
            raise InputError(f"train.bitwise needs one kind of machine, and rank {rank} differs from rank 0: {changed}")


def _differences(before: dict[str, str], after: dict[str, str]) -> str:
    return some((f"{key} {old} -> {after.get(key)}" for key, old in before.items() if after.get(key) != old), 10)
