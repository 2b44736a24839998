"""Finds the checkpoint that a run starts from, and checks that the recipe has not changed since."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from samestep.callbacks.base import Requests, State
from samestep.callbacks.best import BestRules
from samestep.callbacks.metrics_file import MetricsFile
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.store import Checkpoint
from samestep.config import Config, schema
from samestep.config.live_control import still_in_force
from samestep.config.problems import describe
from samestep.config.recipe import differences, recipe
from samestep.distributed import World
from samestep.errors import InputError, RunError, some
from samestep.modalities.base import Modality
from samestep.modalities.model_spec import SOURCE, WEIGHTS_ID
from samestep.types import Progress, Record

log = logging.getLogger(__name__)

#: The metadata key that marks a recovery checkpoint. It holds a `Pending`.
PENDING = "pending"
#: Increment this when a fix gives some files other tokens or targets than before. Checkpoints without it have 1.
_DATA_RULES = 2
_GIVEN_WEIGHTS = "model (its initial weights)"
_ACCEPT = "Pass --accept-changes to continue with the new one, or set another output."
_CORRECTED = (
    "The checkpoint is from an earlier samestep, and this one corrects which tokens some files give and which of them "
    "are trained on: tool calls and their results, stop tokens, reasoning, weights on turns and parts, Json columns "
    "and the documents of token files"
)


@dataclass
class Pending:
    """What the loop has yet to do for the last trained step. A run that resumes from a recovery checkpoint does it."""

    requests: Requests = field(default_factory=Requests)
    step_end: bool = False  # whether the user's `on_step_end`, and everything after it, is still to run
    records: list[Record] = field(default_factory=list)  # read from the device, and not yet published
    notes: list[Record] = field(default_factory=list)


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None = None
    state: State = field(default_factory=State)
    origin: Progress = field(default_factory=Progress)  # see Timeline
    changes: dict[str, list[Any]] = field(default_factory=dict)  # the recipe changes that this start accepts
    callbacks: dict[str, Any] = field(default_factory=dict)
    chosen: schema.Resume | None = None  # the `resume` section, if it chose the checkpoint
    is_ours: bool = False  # whether the checkpoint is in this run's folder
    pending: Pending | None = None  # if it is a recovery checkpoint


def metadata(modality: Modality, state: State, origin: Progress) -> dict[str, Any]:
    """What `find_start` reads back."""
    return {
        "state": asdict(state),
        "origin": asdict(origin),
        "config": modality.config.model_dump(mode="json"),
        "fingerprints": modality.fingerprints(),
        "data_rules": _DATA_RULES,
        WEIGHTS_ID: modality.model.weights_id,
        SOURCE: asdict(modality.config.model.source) if modality.config.model.name else None,
    }


def find_start(modality: Modality, folder: RunFolder, world: World, accept_changes: bool) -> Start:
    """Find the checkpoint to start from, without changing the folder.

    The `resume` section applies only once. Later checkpoints have it in their config, and the same command then resumes
    from the newest of them, as a requeued job must.
    """
    _agree_on_weights(modality, world)
    requested, newest = modality.config.resume, folder.checkpoints.newest(world)
    applied = newest.metadata["config"].get("resume", {}) if newest else {}
    if requested in (schema.Resume(), schema.Resume(**applied)):
        return start_from(modality, newest, accept_changes) if newest else Start()
    source = folder if requested.run is None else RunFolder(requested.run)
    if source.path == folder.path:
        if requested.step is None or "data" in requested.without:
            raise InputError("resume.run is this run's own output; set another output, or give resume.step alone")
    elif newest is not None:
        raise InputError(
            f"{folder.path} has checkpoints of its own, which did not start as the resume section says; "
            "remove that section to resume from them, or set another output"
        )

    if requested.step is not None:
        step = requested.step
        if world.on_rank0(lambda: source.store_of(step) is source.checkpoints):
            checkpoint = source.checkpoints.verified(step, world)
        elif source.path != folder.path and "optimizer" in requested.without:
            checkpoint = source.snapshots.verified(step, world)
        else:
            raise InputError(
                f"{source.path} has only the weights of step {step}; "
                "start from them in another output, with resume.run and resume.without=optimizer"
            )
    elif (newest_of_source := source.checkpoints.newest(world)) is not None:
        checkpoint = newest_of_source
    else:
        raise InputError(f"resume.run: {source.path} is not a run folder with a checkpoint")
    log.info(f"Starting from {checkpoint.path}" + "".join(f", without its {part}" for part in requested.without))

    if "data" in requested.without:  # a new run, which may have any recipe
        return Start(checkpoint, chosen=requested)
    start = replace(start_from(modality, checkpoint, accept_changes), chosen=requested)
    if source.path == folder.path:
        return start
    # The records, the best checkpoints and the kept ones stay in the other run's folder.
    state = replace(start.state, best={}, stopped_early=False, kept=[], evaluation_due=None)
    state = replace(state, finish_asked=False, run_id=State().run_id)
    callbacks = {name: saved for name, saved in start.callbacks.items() if name != MetricsFile.__name__}
    return replace(start, state=state, callbacks=callbacks, is_ours=False, pending=None)


def check_same_weights(modality: Modality, checkpoint: Checkpoint, world: World) -> None:
    """For an evaluation, which also gives the checkpoint's weights to a model that the Trainer was given."""
    _agree_on_weights(modality, world)
    if _other_weights(modality, checkpoint, may_be_redrawn=True):
        raise InputError(f"{checkpoint.path} was trained from another model than the one given; set another output")


def _agree_on_weights(modality: Modality, world: World) -> None:
    """Each rank may have drawn its own module, and rank 0's is the one that trains."""
    if modality.model.module is not None:
        modality.model.weights_id = world.on_rank0(lambda: modality.model.weights_id)


def _other_weights(modality: Modality, checkpoint: Checkpoint, may_be_redrawn: bool) -> list[str]:
    """The ids of the checkpoint's initial weights and of the given model's, if both are known and they differ.

    A program that sets no seed gives other random weights each time. With `may_be_redrawn`, that is only a warning.
    """
    ids = [checkpoint.metadata.get(WEIGHTS_ID), modality.model.weights_id]
    if None in ids or ids[0] == ids[1]:
        return []
    if may_be_redrawn and modality.model.has_random_weights:
        log.warning(f"The model has other weights than the run began with, and gets those of {checkpoint.path}")
        return []
    return [*map(str, ids)]


def start_from(
    modality: Modality,
    checkpoint: Checkpoint,
    accept_changes: bool,
    advice: str = _ACCEPT,
) -> Start:
    saved = checkpoint.metadata
    try:
        previous = Config.model_validate(saved["config"])
    except ValidationError as error:
        problems = "; ".join(describe(error, saved["config"]))
        raise InputError(
            f"{checkpoint.path} needs a part that is not registered, or a newer samestep: {problems}"
        ) from None
    changes = differences(recipe(previous) | saved["fingerprints"], recipe(modality.config) | modality.fingerprints())
    if ids := _other_weights(modality, checkpoint, may_be_redrawn=not State(**saved["state"]).finished):
        changes[_GIVEN_WEIGHTS] = ids
    elif modality.config.model.source.loaded and saved.get(WEIGHTS_ID):  # The same model, perhaps in another cache.
        changes = {key: change for key, change in changes.items() if key not in ("model.name", "model.revision")}
    details = "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())
    new_tokens = any(key.startswith("data.train (its tokens") for key in changes)
    if saved.get("data_rules", 1) < _DATA_RULES:
        if new_tokens:
            details += (
                f"\n{_CORRECTED}. If you changed neither the data nor the tokenizer, the corrected mask is the change; "
                "`samestep data` shows what is trained on now."
            )
        elif previous.data.stream or any(s.stream for stage in previous.data.training_stages for s in stage.train):
            log.warning(f"{_CORRECTED}. The stream's first block is as it was, and later ones may not be")
    loaded = modality.config.model.source.loaded
    if ids and (modality.model.has_random_weights or (loaded and not loaded.pretrained)):
        details += "\nA model with random weights is the same only if torch.manual_seed is called before it is made."
    if changes and not accept_changes:
        if ids and advice == _ACCEPT:  # Accepting would replace the given model's weights by the checkpoint's.
            advice = "To train this model, set another output."
        raise InputError(f"{checkpoint.path} was trained with another recipe:{details}\n{advice}")
    if changes:
        log.warning("Continuing with a changed recipe:%s", details)
    if changes.keys() & {"model.name", "model.revision", "model.init", _GIVEN_WEIGHTS}:
        log.warning("The weights are still the checkpoint's")
    if new_tokens:
        log.warning("A new or changed source starts at its first row. The rows done so far count towards train.length")
    state = State(**saved["state"])
    state.steered = still_in_force(state.steered, previous, modality.config)
    origin = state.progress if changes else Progress(**saved["origin"])
    return Start(checkpoint, state, origin, changes, saved["callbacks"], is_ours=True, pending=_pending(saved))


def _pending(saved: Mapping[str, Any]) -> Pending | None:
    if (pending := saved.get(PENDING)) is None:
        return None
    # A stop is not replayed, because the user has restarted the run in order to continue.
    return Pending(**pending | {"requests": Requests(**pending["requests"] | {"stop": False})})


def changed_evaluation_sets(start: Start, config: Config, fingerprints: Mapping[str, str]) -> list[str]:
    """The sets whose coming results cannot be compared with those from before the checkpoint."""
    if start.checkpoint is None:
        return []

    def settings(config: Config) -> list[Any]:  # Version 0.1.0 stored no fingerprints of these sets.
        return [config.data.eval, config.data.seq_len, config.eval.max_rows, config.eval.train_rows, config.objective]

    if saved := start.callbacks.get(BestRules.__name__):
        changed = [name for name, value in fingerprints.items() if saved["fingerprints"].get(name) != value]
    else:
        previous = Config.model_validate(start.checkpoint.metadata["config"])
        changed = list(fingerprints) if settings(previous) != settings(config) else []
    state = start.state
    if changed and (state.last_step or state.finish_asked) and state.evaluation_due != "eval":
        log.warning(
            f"The evaluation set {some(changed)} has changed since this run finished. Its best steps and its export "
            "are still those of the old data. `samestep eval` evaluates the newest checkpoint on the new data"
        )
        return []
    return changed


def load_optimizer(start: Start, tensors: Mapping[str, Tensor], precision: str) -> None:
    if start.checkpoint is None or (start.chosen and "optimizer" in start.chosen.without):
        return
    stored, previous = start.checkpoint.tensors, start.checkpoint.metadata["precision"]
    is_new_run = bool(start.chosen and "data" in start.chosen.without)
    if previous != precision and "train.precision" not in start.changes and not is_new_run:
        log.warning(f"train.precision is auto, which was {previous} until now and is {precision} on this device")
    if missing := [name for name in tensors if name not in stored.entries]:
        if not start.changes and previous == precision and not is_new_run:
            raise RunError(f"{start.checkpoint.path} lacks {some(missing)}")
        log.warning(f"This optimizer state is not in the checkpoint, and starts afresh: {some(missing)}")
    stored.load_into({name: tensor for name, tensor in tensors.items() if name in stored.entries})
