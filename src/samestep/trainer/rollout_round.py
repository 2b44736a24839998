"""A round: the steps whose prompts are sampled together, with the weights before the first of them.

A checkpoint in the middle of a round holds all its prompts and rollouts, since those weights are gone.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.config.recipe import differences, recipe
from samestep.data.prompt_records import prompt_from_json, prompt_to_json
from samestep.errors import InputError
from samestep.modalities.base import Modality
from samestep.trainer.rollout_batches import Groups, RolloutDocument
from samestep.types import Progress, Record, Rollout

_FORMAT = 1
_TENSOR = "rollouts/round"


@dataclass(frozen=True)
class Round:
    first_step: int
    ends: list[int]  # the position in the data after each of its steps
    #: The groups of one update, with the objective's fields for its record. The steps take these in turn.
    updates: list[tuple[Groups, Record]]

    def covers(self, progress: Progress) -> bool:
        """Whether the step that ends with `progress` is one of its own. A changed recipe may have moved that step."""
        return (progress.step, progress.rows) in enumerate(self.ends, self.first_step)

    def update_at(self, step: int) -> tuple[Groups, Record]:
        return self.updates[(step - self.first_step) % len(self.updates)]

    def state_dict(self, step: int) -> dict[str, Tensor]:
        """For a checkpoint after `step`."""
        if not self.first_step <= step < self.first_step + len(self.ends) - 1:
            return {}
        updates = [
            ([(prompt_to_json(group[0].row), [asdict(d.rollout) for d in group]) for group in groups], fields)
            for groups, fields in self.updates
        ]
        content = json.dumps({"format": _FORMAT, "first_step": self.first_step, "ends": self.ends, "updates": updates})
        return {_TENSOR: torch.frombuffer(bytearray(content.encode()), dtype=torch.uint8)}

    @classmethod
    def load(cls, checkpoint: Checkpoint, modality: Modality) -> "Round | None":
        """None if the checkpoint is between two rounds, or its round was made from other data or settings."""
        if _TENSOR not in checkpoint.tensors.entries or _has_changed(checkpoint, modality):
            return None
        stored = json.loads(checkpoint.tensors.read([_TENSOR])[_TENSOR].numpy().tobytes())
        if stored["format"] > _FORMAT:
            raise InputError(f"{checkpoint.path} was written by a newer samestep")

        def group(stored_prompt: Any, rollouts: list[dict[str, Any]]) -> list[RolloutDocument]:
            row = prompt_from_json(stored_prompt, [source.rows.dataset for source in modality.datasets.train.sources])
            prompt = modality.prompt_of(row)
            return [RolloutDocument(prompt, Rollout(**fields), row) for fields in rollouts]

        updates: Any = [([group(*entry) for entry in groups], fields) for groups, fields in stored["updates"]]
        return cls(stored["first_step"], stored["ends"], updates)


def _has_changed(checkpoint: Checkpoint, modality: Modality) -> bool:
    changes = differences(recipe(Config.model_validate(checkpoint.metadata["config"])), recipe(modality.config))
    is_other_data = checkpoint.metadata["fingerprints"] != modality.fingerprints()
    return is_other_data or any(key.startswith(("objective.", "sampling.")) for key in changes)
