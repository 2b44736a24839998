"""SpecAugment's masks."""

import numpy as np

from samestep.config.schema.audio import SpecAugment


def spec_augment(features: np.ndarray, settings: SpecAugment, seed: int) -> np.ndarray:
    """Return a copy of (frames, bins) with random frequency bands and time spans set to 0."""
    rng, masked = np.random.RandomState(divmod(seed, 2**32)), features.copy()  # stable across numpy versions
    for lines, masks, max_fraction in (
        (masked.T, settings.frequency_masks, settings.frequency_share),
        (masked, settings.time_masks, settings.time_share),
    ):
        for _ in range(masks):
            width = rng.randint(int(max_fraction * len(lines)) + 1)
            first = rng.randint(len(lines) - width + 1)
            lines[first : first + width] = 0
    return masked
