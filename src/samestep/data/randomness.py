"""Seeding and restoring the global random generators, from which dropout and a user's code draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from samestep.schedule import derive_seed


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_item(*position: int | str) -> None:
    """Seed the generators for a user's dataset or collate function."""
    seed_host(derive_seed("item", *position))


def seed_all(seed: int, device: torch.device) -> None:
    if device.type != "cpu":  # on a CPU, torch.manual_seed would format a traceback for each absent device
        torch.manual_seed(seed)
    seed_host(seed)


@contextmanager
def preserved_rng(enabled: bool = True) -> Iterator[None]:
    """Restore the CPU generators of torch, `random` and NumPy afterwards. CUDA's is not restored."""
    before = (torch.get_rng_state(), random.getstate(), np.random.get_state()) if enabled else None
    try:
        yield
    finally:
        if before:
            torch.set_rng_state(before[0])
            random.setstate(before[1])
            np.random.set_state(before[2])
