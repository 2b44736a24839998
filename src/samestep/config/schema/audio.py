"""The `data.audio` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from samestep.config.schema.fields import Amount, Count, NotBool, Positive, Section, Share

_MaskCount = Annotated[int, Field(ge=0), NotBool]
_Speed = Annotated[float, Field(ge=0.5, le=2), NotBool]
#: The keys for feature extraction. A model with a processor extracts its own features.
FRONT_END = ("sample_rate", "features", "bins", "coefficients", "stack", "stride")


class SpecAugment(Section):
    frequency_masks: _MaskCount = 2
    frequency_share: Share = 0.2  # the largest fraction of the bins that one mask hides
    time_masks: _MaskCount = 2
    time_share: Share = 0.05  # the same for the clip's frames


class Audio(Section):
    min_seconds: Amount = 0.0
    max_seconds: Positive | None = None
    sample_rate: Annotated[int, Field(ge=4000, le=192_000), NotBool] = 16_000
    features: Literal["fbank", "log_mel", "mfcc"] = "fbank"
    bins: Count = 80
    coefficients: Count = 13
    stack: Count = 7
    stride: Count = 6
    speeds: Annotated[list[_Speed], Field(min_length=1)] = [1.0]
    spec_augment: SpecAugment | None = None
    normalise_text: bool = True  # for wer and cer only

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.max_seconds is not None and self.max_seconds < self.min_seconds:
            raise ValueError("max_seconds should be at least min_seconds")
        if self.stride > self.stack:
            raise ValueError("stride should be at most stack, or frames would be left out")
        if self.features == "mfcc" and self.coefficients > self.bins:
            raise ValueError("coefficients should be at most bins")
        if self.features != "mfcc" and self.coefficients != 13:
            raise ValueError("coefficients is for features: mfcc")
        return self
