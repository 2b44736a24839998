"""Drops clips by their duration, and counts them for the warning."""

from collections import Counter
from dataclasses import dataclass, field

from samestep.config.schema.audio import Audio


@dataclass
class LengthFilter:
    settings: Audio
    dropped: Counter[str] = field(default_factory=Counter)  # by reason

    def keeps(self, seconds: float) -> bool:
        low, high = self.settings.min_seconds, self.settings.max_seconds
        if seconds < low:
            self.dropped[f"shorter than data.audio.min_seconds = {low:g}"] += 1
        elif high is not None and seconds > high:
            self.dropped[f"longer than data.audio.max_seconds = {high:g}"] += 1
        else:
            return True
        return False

    def __str__(self) -> str:
        return "; ".join(f"{count:,} dropped, being {reason}" for reason, count in self.dropped.items())
