"""The files of the model that a run started from. The export is written to match them."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from samestep.console import quiet_libraries
from samestep.errors import InputError, first_line, reraise_as
from samestep.models.hub import cached_file, find_file, list_files, missing_file_error
from samestep.models.pretrained import read_tensors, tensor_shapes
from samestep.models.quantized_files import FileFormat

log = logging.getLogger(__name__)

TEMPLATES_FOLDER = "additional_chat_templates"


@dataclass(frozen=True)
class BaseFiles:
    """A model folder or a Hub repository. A file is downloaded only when it is read."""

    name: str
    config_class: Any = None  # if it comes from the model's own, trusted code

    @cached_property
    def files(self) -> list[str]:
        """The top-level files and the named chat templates."""
        if Path(self.name).is_absolute():
            return files_in(Path(self.name))
        try:
            listed = list_files(self.name)
        except OSError as error:
            if (cached := self.cached_folder) is None:
                raise InputError(f"the Hub does not list {self.name}: {first_line(error)}") from None
            log.warning(f"The Hub does not list {self.name}, so the export gets only its cached files")
            return files_in(cached)
        return sorted(file for file in listed if file.rpartition("/")[0] in ("", TEMPLATES_FOLDER))

    @property
    def cached_folder(self) -> Path | None:
        path = self._on_disk("config.json") or self._on_disk("tokenizer_config.json")
        return path.parent if path else None

    def path(self, file: str) -> Path:
        if (path := find_file(self.name, file)) is None:
            raise missing_file_error(self.name, f"{self.name} has no {file}")
        return path

    @cached_property
    def config(self) -> Any:
        return read_config(self.path("config.json"), self.config_class)

    @cached_property
    def tensors(self) -> dict[str, str]:
        """Maps each tensor's name to its file, with one name for a quantized weight. Empty if there are no weights."""
        return {name: self._file_of[min(parts.values())] for name, parts in self._parts.items()}

    @cached_property
    def _format(self) -> FileFormat:
        return FileFormat.of(self.name)

    @cached_property
    def _parts(self) -> dict[str, dict[str, str]]:
        return self._format.parts(self._file_of) if self._file_of else {}

    @cached_property
    def _file_of(self) -> dict[str, str]:
        for file in ("model.safetensors", "pytorch_model.bin"):
            if file in self.files:
                return dict.fromkeys(tensor_shapes(self.path(file)), file)
            if (index := f"{file}.index.json") in self.files:
                return dict(read_json(self.path(index))["weight_map"])
        return {}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the unquantized tensors whose files are on this machine. It downloads nothing."""
        paths = filter(None, map(self._on_disk, set(self.tensors.values())))
        shapes = {key: shape for path in paths for key, shape in tensor_shapes(path).items()}
        return {key: shape for key, shape in shapes.items() if self._parts.get(key) == {"": key}}

    def read(self, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields one tensor at a time, in its stored dtype. A quantized one is dequantized to bf16."""
        sorted_keys = sorted(keys)
        for name in [key for key in sorted_keys if len(self._parts[key]) > 1]:
            sorted_keys.remove(name)
            parts = {s: next(read_tensors(self.path(self._file_of[k]), [k]))[1] for s, k in self._parts[name].items()}
            yield name, self._format.dequantize(name, parts).bfloat16()
        for file in sorted({self.tensors[key] for key in sorted_keys}):
            yield from read_tensors(self.path(file), [key for key in sorted_keys if self.tensors[key] == file])

    def _on_disk(self, file: str) -> Path | None:
        if Path(self.name).is_absolute():
            return find_file(self.name, file)
        try:
            return cached_file(self.name, file)
        except ValueError:  # not a valid repository name
            return None


def files_in(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    paths = (*folder.glob("*"), *folder.glob(f"{TEMPLATES_FOLDER}/*"))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def read_json(file: Path) -> dict[str, Any]:
    with reraise_as(InputError, f"{file} does not hold a JSON object", ValueError, TypeError):
        return dict(json.loads(file.read_text(encoding="utf-8-sig")))


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_config(file: Path, config_class: Any = None) -> Any:
    # The validators' errors share no narrower class.
    with reraise_as(InputError, f"transformers cannot read {file}", Exception), quiet_libraries():
        return (config_class or transformers.AutoConfig).from_pretrained(file, trust_remote_code=False)
