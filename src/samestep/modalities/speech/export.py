"""Reads and writes the two files that a speech model adds to its language model's, and transcribes with them."""

import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.config.schema.audio import FRONT_END, Audio
from samestep.console import quiet_libraries
from samestep.errors import InputError, first_line
from samestep.modalities.audio.clips import read_clip
from samestep.modalities.audio.front_end import FrontEnd
from samestep.modalities.audio.layers import Projection
from samestep.modalities.speech.dataset import SpecialTokens
from samestep.models.hub import find_file, missing_file_error

log = logging.getLogger(__name__)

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


def is_speech_model(name: str) -> bool:
    return find_file(name, CONFIG_FILE) is not None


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
    try:
        stored = load_file(file)
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read the weights in {file}: {first_line(error)}") from None
    for key, shape in shapes.items():
        if key not in stored or stored[key].shape != shape:
            raise InputError(f"{file} has no {key} of the shape {tuple(shape)}, which this model needs")
    return {key: stored[key] for key in shapes}


@torch.no_grad()
def transcribe(model: Any, tokenizer: Any, name: str, path: str, max_new_tokens: int, temperature: float) -> str:
    """`model` and `tokenizer` are those of `name`, as transformers loads them."""
    description = Description.of(name)
    if description is None or (special := description.special_tokens) is None:
        raise InputError("this model is pretrained on audio alone; train a recogniser with it as model.name")
    embedding, text = model.get_input_embeddings(), model.config.get_text_config()
    projection = Projection(description.front_end.width, embedding.weight.shape[-1])
    stored = read_weights(name, {key: weight.shape for key, weight in projection.named_parameters("projection")})
    projection.load_state_dict({key.removeprefix("projection."): t for key, t in stored.items()}, assign=True)
    frames, _ = description.front_end.frames(read_clip(path))
    projected = projection.to(embedding.weight)(torch.from_numpy(frames).to(embedding.weight.device))
    if positions := getattr(text, "max_position_embeddings", None):
        if len(frames) + 2 > positions:
            raise InputError(f"{path} makes {len(frames)} frames, and the model has {positions} positions; split it")
        max_new_tokens = min(max_new_tokens, positions - len(frames) - 1)

    def insert_frames(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
        """With a KV cache, only the first call contains the frames' placeholders."""
        return (
            torch.cat([projected[None], embedded[:, len(projected) :]], dim=1)
            if embedded.shape[1] > len(projected)
            else embedded
        )

    ids = torch.full((1, len(frames) + 1), special.start, device=projected.device)
    options = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    options |= {"eos_token_id": special.end, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1}
    with quiet_libraries(), embedding.register_forward_hook(insert_frames):
        (output,) = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, **options
        )
    if output[-1] != special.end:
        log.warning(f"The transcript is broken off after {max_new_tokens} tokens; see --max-new-tokens")
    return tokenizer.decode(output[ids.shape[1] :], skip_special_tokens=True)
