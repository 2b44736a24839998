"""Turns the model and the tokenizer that a Trainer is given into names of files, which then load as any others do.

A model that equals the files that it was loaded from is named by those, so that nothing is copied, and the run is the
one that their name gives. Any other model, an adapter and a changed tokenizer are written to the cache.
"""

import copy
import hashlib
import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from samestep import storage
from samestep.config.schema.model import LoadedSource, Model, ModelSource
from samestep.console import quiet_libraries
from samestep.data.cache import cache_root
from samestep.data.encoder import Encoder
from samestep.errors import InputError, reraise_as
from samestep.export.base_files import BaseFiles
from samestep.export.config import changed_fields
from samestep.export.files import PROCESSOR_FILES, TOKENIZER_FILES, copy_files, matching, write_tokenizer
from samestep.export.plan import ExportPlan, sub_config_key
from samestep.export.weights import write_weights
from samestep.models import custom_model, lora
from samestep.models.architecture import read_json
from samestep.models.hub import is_folder, pinned, split_revision
from samestep.models.loaded import Comparison, LoadedModel
from samestep.models.stored_adapter import StoredAdapter
from samestep.models.tokenizer import read_tokenizer, tokenizer_source

log = logging.getLogger(__name__)

# These decide which kind of model is built, before `model.overrides` is read.
_STRUCTURAL_FIELDS = {"is_encoder_decoder", "is_decoder", "id2label", "label2id", "problem_type", "vocab_size"}


@dataclass(frozen=True)
class Origin:
    """The folder or Hub repository that a model's config came from."""

    files: BaseFiles
    config: Any  # of the loaded model's class, so perhaps a part of the one in the files
    weights: Comparison | None  # None if the weights did not come from there, or cannot be read now

    @classmethod
    def of(cls, model: LoadedModel) -> "Origin | None":
        if not model.is_transformers or (loaded := custom_model.loaded_from(model.inner)) is None:
            return None
        name, commit = loaded["name"], getattr(model.inner.config, "_commit_hash", None)
        files = BaseFiles(name if is_folder(name) or not commit else f"{name}@{commit}", type(model.inner.config))
        try:
            is_part = (read_json(files.name, "config.json") or {}).get("model_type") != model.inner.config.model_type
            files = BaseFiles(files.name) if is_part else files
            config = files.config.get_text_config() if is_part else files.config
        except InputError:
            return None
        if loaded["pretrained"]:
            with suppress(Exception):  # The class may be the user's own, whose constructor can raise anything.
                return cls(files, config, model.compare(files.name, config))
        return cls(files, config, None)


@dataclass(frozen=True)
class ModelFiles:
    """What stands for a loaded model in the `model` section."""

    name: str
    revision: str | None
    source: LoadedSource
    overrides: dict[str, Any]
    trains: dict[str, bool]  # the `requires_grad` of each base weight
    has_adapter: bool
    is_4bit: bool

    @classmethod
    def of(cls, model: LoadedModel, earlier: Model | None) -> "ModelFiles":
        """`earlier` is the model of the run that is resumed. Its files serve again, if they are of the same model."""
        origin = Origin.of(model)
        weights = origin and origin.weights
        is_pretrained = bool((custom_model.loaded_from(model.inner) or {}).get("pretrained"))
        source = LoadedSource(
            weights=model.identity(weights.rows if weights else None),
            origin=origin.files.name if origin else None,
            pretrained=is_pretrained,
            is_based_on_origin=bool(weights and weights.is_based_on),
            generation=_changed_generation(model, origin),
        )
        overrides = _overrides(model, origin) if origin and weights and weights.is_equal else None
        if earlier and earlier.source.loaded and earlier.source.loaded.weights == source.weights and _exists(earlier):
            name, revision = str(earlier.name), earlier.revision
        else:
            name = _write_base(model, origin) if overrides is None else str(source.origin)
            name, revision = (_write_adapter(model, name), None) if model.adapters else _name_and_revision(name)
        trains = {key: model.base[key].requires_grad for key, w in model.skeleton.named_parameters() if w.requires_grad}
        return cls(name, revision, source, overrides or {}, trains, bool(model.adapters), model.is_4bit)

    def applied_to(self, spec: Model) -> Model:
        if spec.init == "random":
            raise InputError("model.init = random would discard the weights of the model that is given; leave it out")
        is_adapted = self.has_adapter or spec.lora is not None
        if not is_adapted and not any(self.trains.values()):
            raise InputError("the model has no parameter that trains; call its requires_grad_(), or set model.lora")
        if self.is_4bit and not is_adapted:
            raise InputError("the model is held in 4 bits, so only an adapter can train; set model.lora")
        frozen = [] if is_adapted else [name for name, flag in self.trains.items() if not flag]
        kept = [name for name, flag in self.trains.items() if flag and self.has_adapter]
        changes = {
            "name": self.name,
            "revision": self.revision,
            "overrides": self.overrides | spec.overrides,
            "freeze": [*spec.freeze, *frozen],
            "keep_trainable": [*spec.keep_trainable, *kept],
            "quantize": "nf4" if self.is_4bit else spec.quantize,
        }
        is_origin = spec.name == split_revision(self.source.origin or "")[0]
        if spec.name and not is_origin and not spec.tokenizer and read_tokenizer(spec.source.base):
            changes["tokenizer"] = spec.source.base
        spec = spec.model_copy(update=changes)
        return spec.with_source(replace(spec.source, loaded=self.source))


def write_tokenizer_files(tokenizer: Any) -> str:
    """The folder of a tokenizer or a processor. It has the files that the tokenizer came from, with its changes."""
    if not hasattr(tokenizer, "save_pretrained") or not hasattr(getattr(tokenizer, "tokenizer", tokenizer), "encode"):
        raise InputError(
            f"tokenizer should be a tokenizer or a processor of transformers, and is a {type(tokenizer).__name__}; "
            "a name goes in model.tokenizer"
        )
    tokenizer = copy.deepcopy(tokenizer)
    inner = getattr(tokenizer, "tokenizer", tokenizer)
    if inner.is_fast:  # It remembers these from its last call.
        inner.backend_tokenizer.no_truncation()
        inner.backend_tokenizer.no_padding()
    with tempfile.TemporaryDirectory() as scratch, quiet_libraries():
        tokenizer.save_pretrained(saved := Path(scratch))
        files = BaseFiles(scratch)
        content = [(file, hashlib.sha256(files.path(file).read_bytes()).hexdigest()) for file in files.files]

        def write(folder: Path) -> None:
            copy_files(files, files.files, folder)
            if origin := custom_model.loaded_from(inner):
                with suppress(InputError):
                    write_tokenizer(BaseFiles(origin["name"]), saved, folder)

        return _in_cache("tokenizer", [content, inner.name_or_path], write)


def with_tokenizer(spec: Model, folder: str) -> Model:
    """`model.tokenizer` stays unset if the model's own files give the same tokenizer."""
    if spec.name and not matching(BaseFiles(folder).files, PROCESSOR_FILES):
        with suppress(InputError):
            adapter = StoredAdapter.find(spec.source.base)
            own = tokenizer_source(spec.with_source(ModelSource(adapter.base, adapter.name)) if adapter else spec)
            ours, theirs = (read_tokenizer(str(name), spec.trust_remote_code) for name in (folder, own))
            if Encoder(ours).fingerprint == Encoder(theirs).fingerprint:
                return spec
    return spec.model_copy(update={"tokenizer": folder})


def _overrides(model: LoadedModel, origin: Origin) -> dict[str, Any] | None:
    """The program's changes to the config, or None if `model.overrides` cannot make them."""
    changes = changed_fields(origin.config, model.inner.config)
    changes.pop("use_cache", None)  # Scripts switch it off for training, and an export should not inherit that.
    if changes.keys() & _STRUCTURAL_FIELDS or not all(hasattr(origin.config, key) for key in changes):
        return None
    part = sub_config_key(origin.files.config, origin.config)
    return {part: changes} if part and changes else changes


def _changed_generation(model: LoadedModel, origin: Origin | None) -> dict[str, Any] | None:
    """The generation config, if the model's files would give another."""
    if origin is None or (config := getattr(model.inner, "generation_config", None)) is None:
        return None
    stored = read_json(origin.files.name, "generation_config.json")
    with quiet_libraries():
        original = type(config).from_dict(stored) if stored else type(config).from_model_config(origin.config)
    ours, theirs = config.to_diff_dict(), original.to_diff_dict()
    changed = {key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key) and not key.startswith("_")}
    return {k: v for k, v in ours.items() if not k.startswith("_")} if changed - {"transformers_version"} else None


def _name_and_revision(name: str) -> tuple[str, str | None]:
    repository, commit = split_revision(name)
    return repository, None if commit is None or pinned(repository) == name else commit


def _exists(spec: Model) -> bool:
    return all(Path(name).is_dir() for name in (spec.source.base, spec.source.named) if is_folder(name))


def _write_base(model: LoadedModel, origin: Origin | None) -> str:
    if model.is_4bit:
        raise InputError("this 4-bit model differs from its files; load it unquantized, and set model.quantize=nf4")

    def read(names: list[str]) -> dict[str, Tensor]:
        return {name: model.base[name].detach().cpu() for name in names}

    def write(folder: Path) -> None:
        reason = f"it differs from {origin.files.name}" if origin else "it was not loaded from files"
        size = sum(tensor.nbytes for tensor in model.base.values()) / 2**30
        log.info(f"Copying the model ({size:.2f} GiB) to {folder.parent}, since {reason}")
        custom_model.save_files(model.inner, folder)
        plan = ExportPlan(type(model.inner).__name__, model.inner.config)
        write_weights(model.skeleton, read, plan, None, folder)
        if origin:
            copy_files(origin.files, matching(origin.files.files, (*TOKENIZER_FILES, *PROCESSOR_FILES, "*.py")), folder)

    generation = getattr(model.inner, "generation_config", None)
    key = [model.digest(with_adapter=False), origin and origin.files.name, generation and generation.to_json_string()]
    return _in_cache("model", key, write)


def _write_adapter(model: LoadedModel, base: str) -> str:
    (config,) = copy.deepcopy(list(model.adapters.values()))
    config.base_model_name_or_path, config.revision = split_revision(base)
    config.init_lora_weights = True  # The base weights already have the changes of an initialization such as PiSSA.

    def write(folder: Path) -> None:
        config.save_pretrained(str(folder))
        lora.save_weights(model.adapter_file(), folder)

    return _in_cache("adapter", [model.digest(), base], write)


def _in_cache(kind: str, key: Any, write: Callable[[Path], None]) -> str:
    """One process writes the folder, and the others wait for it."""
    folder = cache_root() / "given" / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    with reraise_as(InputError, f"cannot write the {kind} to the cache {folder.parent}", OSError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():
                with storage.building(folder) as staging:
                    write(staging)
    return str(folder)
