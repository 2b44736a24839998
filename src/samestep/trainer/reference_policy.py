"""The weights that a run began with, for an objective that compares the model with them on new samples.

Only the weights that train are copied, so under LoRA the reference is a second adapter and not a second model. The
copy is sharded like the weights, and trades places with them while the reference runs.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from samestep.checkpoint.store import Checkpoint
from samestep.distributed import local_part
from samestep.engine.parallel_model import ParallelModel

log = logging.getLogger(__name__)

_PREFIX = "reference_policy/"


class ReferencePolicy:
    """Every rank makes every call."""

    def __init__(self, model: ParallelModel, continued: Checkpoint | None) -> None:
        """The reference is the one in the checkpoint that this run continues, or else the model as it is now."""
        self._model = model
        self._weights = {_PREFIX + name: weight for name, weight in model.weights.items() if weight.requires_grad}
        self._copies = {name: weight.detach().clone() for name, weight in self._weights.items()}
        if continued and any(name.startswith(_PREFIX) for name in continued.tensors.entries):
            stored = continued.tensors  # a weight that it lacks was frozen until now, and so has not changed
            stored.load_into({name: copy for name, copy in self._copies.items() if name in stored.entries})
        elif continued:
            log.warning(f"The reference model is {continued.path}, since the run had none until now")

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._copies)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """In here, the model has the reference's weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, weight in self._weights.items():
            ours, theirs = local_part(weight.detach()), local_part(self._copies[name])
            held = ours.clone()
            ours.copy_(theirs)
            theirs.copy_(held)
        self._model.refresh()
