"""Where a run goes on from, and whether it is still the same run."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from samestep.build.inputs import Inputs
from samestep.callbacks.base import State
from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.config.recipe import differences, recipe
from samestep.errors import InputError, RunError, some
from samestep.types import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None = None
    state: State = field(default_factory=State)
    origin: Progress = field(default_factory=Progress)  # see Timeline
    changes: dict[str, list[Any]] = field(default_factory=dict)  # of the recipe, accepted just now
    callbacks: dict[str, Any] = field(default_factory=dict)


def fingerprints(inputs: Inputs) -> dict[str, str]:
    """What the config only points to."""
    plan = inputs.train
    return {
        "data.train (its tokens, after the tokenizer and template)": " | ".join(
            " ".join(plan.sources[member].fingerprint[:16] for member in stage.members) for stage in plan.stages
        ),
        "model.name (its config.json)": inputs.architecture.fingerprint[:16],
    }


def facts(inputs: Inputs, state: State, origin: Progress) -> dict[str, Any]:
    """What `find_start` reads back."""
    return {
        "state": asdict(state),
        "origin": asdict(origin),
        "config": inputs.config.model_dump(mode="json"),
        "fingerprints": fingerprints(inputs),
    }


def find_start(inputs: Inputs, checkpoint: Checkpoint | None, accept_changes: bool) -> Start:
    if checkpoint is None:
        return Start()
    saved = checkpoint.facts
    changes = differences(
        recipe(Config.model_validate(saved["config"])) | saved["fingerprints"],
        recipe(inputs.config) | fingerprints(inputs),
    )
    listed = "".join(f"\n  {key}: {before} -> {now}" for key, (before, now) in changes.items())
    if changes and not accept_changes:
        raise InputError(
            f"{checkpoint.path} was trained with another recipe:{listed}\n"
            "Pass --accept-changes to go on with the new one, or set another output."
        )
    if changes:
        log.warning("Going on with a changed recipe:%s", listed)
    if changes.keys() & {"model.name", "model.init"}:
        log.warning("The weights are still the checkpoint's")
    if any(key.startswith("data.train (its tokens") for key in changes):
        log.warning("A new or changed source starts at its first row. The rows done so far count towards train.length")
    state = State(**saved["state"])
    origin = state.progress if changes else Progress(**saved["origin"])
    return Start(checkpoint, state, origin, changes, saved["callbacks"])


def load_optimizer(start: Start, tensors: Mapping[str, Tensor], precision: str) -> None:
    if start.checkpoint is None:
        return
    stored, before = start.checkpoint.tensors, start.checkpoint.facts["precision"]
    if before != precision and "train.precision" not in start.changes:
        log.warning(f"train.precision is auto, which was {before} until now and is {precision} on this device")
    if absent := [name for name in tensors if name not in stored.entries]:
        if not start.changes and before == precision:
            raise RunError(f"{start.checkpoint.path} lacks {some(absent)}")
        log.warning(f"Starting afresh, as the checkpoint has no such state: {some(absent)}")
    stored.load_into({name: tensor for name, tensor in tensors.items() if name in stored.entries})
