"""From a clip to the frames that a language model gets in place of tokens."""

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
        """The frames of so many samples at their own `rate`. Of numbers or of arrays."""
        settings = self.settings
        resampled = resampled_length(samples, rate, settings.sample_rate, speed)
        return -(
            -features.frame_count(resampled, settings.sample_rate, settings.features == "log_mel") // settings.stride
        )

    def frames(self, clip: Clip, speed: float = 1.0, seed: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """(count, width): as they are, and with the masks that `seed` draws."""
        settings = self.settings
        given = clip.samples(settings.sample_rate, speed), settings.sample_rate, settings.bins
        if settings.features == "mfcc":
            found = features.mfcc(*given, settings.coefficients)
        else:
            found = (features.fbank if settings.features == "fbank" else features.log_mel)(*given)
        found = features.normalised(found).astype(np.float32)
        clean = features.stacked(found, settings.stack, settings.stride)
        if seed is None or settings.spec_augment is None:
            return clean, clean
        return clean, features.stacked(
            spec_augment(found, settings.spec_augment, seed), settings.stack, settings.stride
        )
