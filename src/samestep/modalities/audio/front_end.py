"""Turns a clip into the stacked feature frames that a language model gets in place of token embeddings."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.config.schema.audio import FRONT_END, Audio
from samestep.modalities.audio import features
from samestep.modalities.audio.augment import spec_augment
from samestep.modalities.audio.clips import Clip, resampled_length


@dataclass(frozen=True)
class FrontEnd:
    settings: Audio

    @property
    def metadata(self) -> dict[str, Any]:
        """The settings that a trained model depends on."""
        return {key: getattr(self.settings, key) for key in FRONT_END}

    @property
    def width(self) -> int:
        settings = self.settings
        return settings.stack * (settings.coefficients if settings.features == "mfcc" else settings.bins)

    def count(self, samples: Any, rate: Any, speed: Any = 1.0) -> Any:
        """The number of stacked frames for `samples` samples recorded at `rate`. The arguments may be arrays."""
        settings = self.settings
        resampled = resampled_length(samples, rate, settings.sample_rate, speed)
        frames = features.frame_count(resampled, settings.sample_rate, centered=settings.features == "log_mel")
        return -(-frames // settings.stride)

    def frames(self, clip: Clip, speed: float = 1.0, seed: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the frames (count, width) without masks, and with the SpecAugment masks that `seed` draws."""
        settings = self.settings
        arguments = clip.samples(settings.sample_rate, speed), settings.sample_rate, settings.bins
        if settings.features == "mfcc":
            values = features.mfcc(*arguments, settings.coefficients)
        else:
            values = (features.fbank if settings.features == "fbank" else features.log_mel)(*arguments)
        values = features.normalized(values).astype(np.float32)
        clean = features.stacked(values, settings.stack, settings.stride)
        if seed is None or settings.spec_augment is None:
            return clean, clean
        masked = spec_augment(values, settings.spec_augment, seed)
        return clean, features.stacked(masked, settings.stack, settings.stride)
