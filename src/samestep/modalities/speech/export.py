"""Reads and writes the two files that a speech model adds to its language model's."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.config.schema.audio import FRONT_END, Audio
from samestep.errors import InputError, first_line, reraise_as
from samestep.modalities.audio.front_end import FrontEnd
from samestep.modalities.speech.dataset import SpecialTokens
from samestep.models.hub import find_file, missing_file_error

CONFIG_FILE, WEIGHTS_FILE = "speech.json", "speech.safetensors"
#: The prefix of the speech layers' weights in a checkpoint. The language model's is "model/".
STORED = "speech/"
_FORMAT = 1


@dataclass(frozen=True)
class Description:
    front_end: FrontEnd
    special_tokens: SpecialTokens | None  # None for a BEST-RQ model

    @classmethod
    def of(cls, name: str) -> "Description | None":
        """Read it from a folder or a hub id. Returns None if that is not a speech model."""
        if (file := find_file(name, CONFIG_FILE)) is None:
            return None
        try:
            metadata = json.loads(file.read_text(encoding="utf-8"))
            if metadata["format"] != _FORMAT:
                raise InputError(f"{file} has format {metadata['format']}, which needs a newer samestep")
            front_end = FrontEnd(Audio.model_validate({key: metadata["audio"][key] for key in FRONT_END}))
            if metadata["objective"] == "bestrq":
                return cls(front_end, None)
            return cls(front_end, SpecialTokens(int(metadata["start_token"]), int(metadata["end_token"])))
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            raise InputError(f"{file} is damaged: {type(error).__name__}: {first_line(error)}") from None

    def save(self, folder: Path) -> None:
        objective = "lm" if self.special_tokens else "bestrq"
        metadata = {"format": _FORMAT, "objective": objective, "audio": self.front_end.metadata}
        if self.special_tokens:
            metadata |= {"start_token": self.special_tokens.start, "end_token": self.special_tokens.end}
        (folder / CONFIG_FILE).write_text(json.dumps(metadata, indent=2) + "\n")


def write_weights(checkpoint: Checkpoint, dtype: torch.dtype, folder: Path) -> None:
    """Does nothing for a run that is not on speech."""
    if keys := [key for key in checkpoint.tensors.entries if key.startswith(STORED)]:
        tensors = {key.removeprefix(STORED): tensor.to(dtype) for key, tensor in checkpoint.tensors.read(keys).items()}
        save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
        shutil.copymode(folder / CONFIG_FILE, folder / WEIGHTS_FILE)  # safetensors makes its files private


def read_weights(name: str, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    """Load the speech layers' weights that `shapes` names, and check their shapes."""
    if (file := find_file(name, WEIGHTS_FILE)) is None:
        raise missing_file_error(name, f"{name} has {CONFIG_FILE} and lacks {WEIGHTS_FILE}")
    with reraise_as(InputError, f"cannot read the weights in {file}", SafetensorError, OSError):
        stored = load_file(file)
    for key, shape in shapes.items():
        if key not in stored or stored[key].shape != shape:
            raise InputError(f"{file} has no {key} of the shape {tuple(shape)}, which this model needs")
    return {key: stored[key] for key in shapes}
