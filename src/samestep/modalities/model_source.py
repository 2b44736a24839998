"""Resolves `model.name` and `model.revision` to the files that a run reads, and keeps a resumed run on them."""

import logging
from contextlib import suppress
from dataclasses import replace

from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.config.schema.model import Lora, Model, ModelSource
from samestep.data.locations import File
from samestep.data.snapshot import Snapshot
from samestep.errors import InputError, RunError
from samestep.modalities.model_spec import model_of
from samestep.models.hub import is_folder, pinned, split_revision
from samestep.models.pretrained import weights_files
from samestep.models.stored_adapter import StoredAdapter

log = logging.getLogger(__name__)


def with_model_source(config: Config, *, may_resume: bool) -> Config:
    """Sets `config.model.source`. If `model.name` is an adapter, `model.lora` becomes that adapter's settings.

    With `may_resume`, the run folder is read, and the commits that its checkpoints recorded are used.
    """
    spec = config.model
    if spec.name is None:
        return config
    if spec.revision and is_folder(spec.name):
        raise InputError(f"model.revision is for a model on the Hub, and {spec.name} is a folder; leave it out")
    previous = model_of(checkpoint) if may_resume and (checkpoint := checkpoint_so_far(config)) else None
    if previous and (previous.name, previous.revision) == (spec.name, spec.revision):
        source = previous.source
        source = replace(source, base=pinned(source.base)) if source.legacy else source
    else:
        source = replace(source_of(spec.source.base), legacy=bool(previous and previous.source.legacy))
    source = replace(source, loaded=spec.source.loaded or source.loaded)
    for repository, commit in map(split_revision, filter(None, (source.adapter, source.base))):
        if commit:
            log.info(f"Reading {repository} at commit {commit}")
    if source.adapter:
        spec = spec.model_copy(update={"lora": _lora_from(StoredAdapter(source.adapter), spec)})
        log.info(f"Starting from the adapter {source.adapter}, on its base model {source.base}")
    return config.model_copy(update={"model": spec.with_source(source)})


def source_of(name: str) -> ModelSource:
    """The files that a model's or an adapter's name stands for now."""
    name = pinned(name)
    adapter = StoredAdapter.find(name)
    return ModelSource(pinned(adapter.base), name) if adapter else ModelSource(name)


def weights_hashes(name: str) -> list[str]:
    """Of each file with a model's or an adapter's weights. They are cached, so only the first start reads the files."""
    adapter = StoredAdapter.find(name)
    files = [adapter.weights_file] if adapter else weights_files(name)
    return [str(digest) for digest, *_ in Snapshot([File(str(path.resolve())) for path in files]).key]


def checkpoint_so_far(config: Config) -> Checkpoint | None:
    """The run's newest readable checkpoint, or else that of the run that it starts from. Resuming reports damage."""
    for run in filter(None, (config.output, config.resume.run)):
        checkpoints = RunFolder(run).checkpoints
        for step in reversed(checkpoints.steps()):
            with suppress(RunError, KeyError, TypeError, ValueError):
                model_of(checkpoint := checkpoints.at(step))
                return checkpoint
    return None


def _lora_from(adapter: StoredAdapter, spec: Model) -> Lora:
    """Only the dropout is the config's to choose."""
    stored, requested, defaults = adapter.settings, spec.lora, Lora()
    if spec.init == "random":
        raise InputError(f"{adapter.name} is an adapter for pretrained weights; leave out model.init")
    if requested is None:
        return stored
    for key in ("rank", "alpha", "dora"):
        if (value := getattr(requested, key)) != getattr(stored, key):
            conflict = f"model.lora.{key} is {value}, and the adapter {adapter.name} has {getattr(stored, key)}"
            if value != getattr(defaults, key):
                raise InputError(f"{conflict}; leave it out")
            log.warning(f"{conflict}, which is kept")
    targets = stored.targets if requested.targets == defaults.targets else requested.targets
    return stored.model_copy(update={"dropout": requested.dropout, "targets": targets})
