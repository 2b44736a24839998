"""Adds to an export what it takes from the base model, the one that its run started from.

A checkpoint alone gives an export that loads. So if the base model is gone or has changed, the export is
written without it, and a warning says what is missing.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from samestep.checkpoint.store import Checkpoint
from samestep.config.registry import REGISTERED
from samestep.errors import InputError
from samestep.export import files as export_files
from samestep.export.base_files import BaseFiles, files_in, read_json
from samestep.export.check import check_export
from samestep.export.files import PROCESSOR_FILES, TOKENIZER_FILES, matching
from samestep.export.plan import ExportPlan, plan_export
from samestep.modalities.model_spec import SCORE_HEAD, model_of, saved_architecture
from samestep.models.tokenizer import tokenizer_source

log = logging.getLogger(__name__)


class ExportBase:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._metadata, self._spec = checkpoint.metadata, model_of(checkpoint)
        self._checkpoint, self._saved = checkpoint, checkpoint.model_files.absolute()
        self._is_custom = bool(self._metadata.get("own_model"))
        loaded = self._metadata.get("base_model") or {}
        self._name = loaded.get("name") if self._is_custom else self._spec.source.base
        self._is_pretrained = bool(loaded.get("pretrained")) if self._is_custom else self._spec.init == "pretrained"
        self._is_named = not self._is_custom  # whether the run read this model's own files
        if (given := self._spec.source.loaded) and given.origin != self._name:  # The run read a copy in the cache.
            self._name, self._is_pretrained, self._is_named = given.origin, given.pretrained, False

    def plan(self, meta_model: Any, config: Any, *, weights: bool) -> ExportPlan:
        if self._model is not None:
            with _skip_on_error(f"the tensor names and the untrained tensors of {self._name}"):
                return plan_export(meta_model, config, self._model, self._is_pretrained, weights)
        return plan_export(meta_model, config, None, self._is_pretrained, weights)

    def add_files(self, plan: ExportPlan | None, folder: Path) -> None:
        """`folder` already has the run's files. `plan` is None for a module that transformers cannot build."""
        export_files.make_tokenizer_portable(folder)
        model, tokenizer = self._model, self._tokenizer
        if not matching(files_in(folder), TOKENIZER_FILES):
            self._add_base_tokenizer(folder)
        elif tokenizer is not None:
            with _skip_on_error(f"the tokenizer files of {tokenizer.name}"):
                export_files.write_tokenizer(tokenizer, self._saved, folder, self._spec.trust_remote_code)
        sources = [source for source in (model, tokenizer) if source is not None]
        with _skip_on_error(f"the processor, the code or the license of {self._name}"):
            if plan is None or plan.has_processor:
                for source in [source for source in sources if matching(source.files, PROCESSOR_FILES)][-1:]:
                    export_files.write_processor(source, self._spec.processor, folder)
            export_files.copy_code(sources, folder)
            if model is not None and self._is_pretrained:
                export_files.copy_licenses(model, folder)
        export_files.drop_missing_code(folder)

    def check(self, folder: Path) -> None:
        if self._model is not None and SCORE_HEAD not in self._metadata:  # which is not meant to replace its base
            with _skip_on_error(f"its comparison with {self._name}"):
                uses_base_tokenizer = self._spec.tokenizer in (None, self._spec.name, self._name)
                check_export(self._model, folder, tensors=self._is_pretrained, tokenizer=uses_base_tokenizer)

    @cached_property
    def _model(self) -> BaseFiles | None:
        if self._name is None:
            return None
        with _skip_on_error(f"what it would copy from {self._name}, such as untrained tensors and processor files"):
            base = BaseFiles(self._name)
            _ = base.files, base.path("config.json")
            if self._is_named:
                now = saved_architecture(self._checkpoint, self._name)
                if now.fingerprint[:16] not in self._metadata["fingerprints"].values():
                    raise InputError("its config.json has changed since the run")
                return BaseFiles(self._name, now.code.config_class) if now.code.config_class else base
            return base
        return None

    @cached_property
    def _tokenizer(self) -> BaseFiles | None:
        name = None
        with _skip_on_error(f"the tokenizer files of {self._spec.name}"):
            name = tokenizer_source(self._spec) or self._name
        if name == self._name:
            return self._model
        if name is None or name in ("bytes", *REGISTERED["tokenizer"]):
            return None
        source = BaseFiles(name)
        if "/" not in name and source.cached_folder is None:  # a name that only the run's process had registered
            return None
        with _skip_on_error(f"the tokenizer files of {name}"):
            _ = source.files
            return source
        return None

    def _add_base_tokenizer(self, folder: Path) -> None:
        """A user's module comes without a tokenizer, so take the base model's if the vocabulary is the same size."""
        if not self._is_custom or not (folder / "config.json").exists():
            return
        size = _vocabulary_size(folder / "config.json")
        if (base := self._model) is not None and (files := matching(base.files, TOKENIZER_FILES)):
            with _skip_on_error("a tokenizer"):
                if size != _vocabulary_size(base.path("config.json")):
                    raise InputError(f"the module's vocabulary is not that of {base.name}; {_ADVICE}")
                export_files.copy_files(base, files, folder)
        elif size is not None:
            log.warning(f"The export is written without a tokenizer, which `pipeline` needs; {_ADVICE}")


_ADVICE = "set model.tokenizer, or save yours into the export"


def _vocabulary_size(config: Path) -> int | None:
    fields = read_json(config)
    return (fields.get("text_config") or fields).get("vocab_size")


@contextmanager
def _skip_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        log.warning(f"The export is written without {what}: {error}")
