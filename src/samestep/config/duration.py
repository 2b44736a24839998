"""Lengths and intervals: `500`, `2B tokens`, `1e6 rows`, `3 epochs`, `5%`, `30 minutes`."""

import re
from dataclasses import dataclass, field
from fractions import Fraction

from samestep.errors import did_you_mean

NUMBER = r"(?:\d[\d_]*(?<!_)\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"
_DURATION = re.compile(rf"({NUMBER})\s*(?:([kmbt])(?=\s|$))?\s*(%|[a-z]+)?", re.IGNORECASE)
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}
_INTEGER_UNITS = ("steps", "rows", "tokens")
UNITS = (*_INTEGER_UNITS, "epochs", *_SECONDS)
_EXAMPLES = "write it like 500, 2B tokens, 1e6 rows or 3 epochs, or for an interval also 5% or 30 minutes"


@dataclass(frozen=True)
class Duration:
    amount: Fraction
    unit: str  # steps, rows, tokens, epochs, percent or seconds
    written: int | str = field(compare=False)

    @property
    def alternatives(self) -> tuple["Duration", ...]:
        return (self,)

    @classmethod
    def parse(cls, value: object) -> "Duration":
        if isinstance(value, Duration):
            return value
        text = str(value).strip()
        match = _DURATION.fullmatch(text)
        if match is None:
            raise ValueError(f"not a duration: {_EXAMPLES}")
        number, multiple, word = match.groups()
        amount = Fraction(number.replace("_", "")) * _MULTIPLES.get((multiple or "").lower(), 1)
        if multiple == "m" and not word:
            raise ValueError(f"could be minutes or millions: write '{number} minutes' or '{number}M steps'")
        unit = "percent" if word == "%" else (word or "steps").lower().removesuffix("s") + "s"
        if word != "%" and unit not in UNITS:
            raise ValueError(f"unknown unit {word}" + (did_you_mean(word, UNITS) or f": {_EXAMPLES}"))
        if unit in _INTEGER_UNITS and amount.denominator != 1:
            raise ValueError(f"{unit} are whole numbers; a fraction of the run is written like 5%")
        if unit == "percent" and amount > 100:
            raise ValueError("a fraction of the run is at most 100%")
        if unit in _SECONDS:
            amount, unit = amount * _SECONDS[unit], "seconds"
        return cls(amount, unit, int(amount) if unit == "steps" and not word else text)


@dataclass(frozen=True)
class FirstOf:
    """The length of a run that ends when the first of several durations has passed."""

    alternatives: tuple[Duration, ...]

    @property
    def written(self) -> list[int | str]:
        return [duration.written for duration in self.alternatives]


Length = Duration | FirstOf


def parse_seconds(text: str) -> float:
    """Parse a wall time such as `3h50m`, `90s` or `30 minutes`."""
    parts = re.fullmatch(r"(?:(\d+)d)?(?:(\d+(?:\.\d+)?)h)?(?:(\d+(?:\.\d+)?)m)?(?:(\d+(?:\.\d+)?)s)?", text)
    if parts and text:
        return sum(float(n or 0) * s for n, s in zip(parts.groups(), (86400, 3600, 60, 1), strict=True))
    if text.removesuffix("s").endswith(tuple(unit[:-1] for unit in _SECONDS)):
        return float(Duration.parse(text).amount)
    raise ValueError("not a span of time: write it like 3h50m, 90s or 30 minutes")
