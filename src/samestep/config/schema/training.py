"""The sections that say how weights change: `train`, `optimizer` and `schedule`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from samestep.config.duration import Duration, FirstOf, Length
from samestep.config.registry import REGISTERED, or_registered
from samestep.config.schema.fields import (
    WORK,
    Amount,
    AsWritten,
    Auto,
    BelowOne,
    Count,
    NotBool,
    Phase,
    Positive,
    Section,
    StageLength,
    as_list,
    duration_in,
)
from samestep.config.schema.model import Patterns

#: The keys of `train` that only a bitwise run takes.
BITWISE_KEYS = ("micro_batch_tokens", "micro_batch_rows", "generation_batch_size", "cross_check_every")
_FIXED_TOKENS = 2048


class BatchRamp(Section):
    start: Count = 1
    length: StageLength


def _run_length(value: object) -> object:
    value = value.written if isinstance(value, FirstOf) else value
    if not isinstance(value, list | tuple):
        return duration_in(WORK, auto=True)(value)
    if not value:
        raise ValueError("should have at least one duration")
    durations = tuple(Duration.parse(duration_in(WORK)(item)) for item in value)
    return FirstOf(durations) if len(durations) > 1 else durations[0]


class Train(Section):
    length: Annotated[Length | Auto, PlainValidator(_run_length), AsWritten] = "auto"
    batch_size: Count = 16
    batch_ramp: BatchRamp | None = None
    drop_last: bool = False
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16", "fp8"] = "auto"
    full_precision_reductions: bool = False
    weight_dtype: Literal["fp32", "bf16"] = "fp32"
    max_skipped_steps: Count | None = 20
    bitwise: bool = False
    micro_batch_tokens: Count | Auto = "auto"
    micro_batch_rows: Count | Auto = "auto"
    generation_batch_size: Count = 64
    cross_check_every: Count | None = None

    @property
    def fixed_tokens(self) -> int | None:
        """The size of a bitwise run's micro-batches, and None for any other run."""
        if not self.bitwise:
            return None
        return _FIXED_TOKENS if self.micro_batch_tokens == "auto" else self.micro_batch_tokens

    @model_validator(mode="after")
    def _check_bitwise_keys(self) -> Self:
        for key in () if self.bitwise else BITWISE_KEYS:
            if getattr(self, key) != type(self).model_fields[key].default:
                advice = f", or set layout.{key}" if key.startswith("micro_batch") else ""
                raise ValueError(f"{key} needs train.bitwise=true; leave it out{advice}")
        return self

    @model_validator(mode="after")
    def _the_ramp_rises(self) -> Self:
        if self.batch_ramp and self.batch_ramp.start >= self.batch_size:
            raise ValueError(f"batch_ramp.start should be below batch_size = {self.batch_size}, which it rises to")
        return self

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.batch_ramp and self.drop_last:
            raise ValueError("drop_last needs one batch size for the whole run; leave out it or batch_ramp")
        if self.batch_ramp and self.batch_ramp.length.unit == "percent" and isinstance(self.length, FirstOf):
            raise ValueError("with several lengths, give batch_ramp.length in steps, rows, tokens or epochs")
        if self.full_precision_reductions and self.precision in ("fp32", "tf32"):
            raise ValueError(f"full_precision_reductions is for half precision, and this is {self.precision}")
        return self


class ParameterGroup(Section):
    match: Annotated[Patterns, Field(min_length=1)]
    lr: Amount | None = None
    weight_decay: Amount | None = None


class Optimizer(Section):
    kind: Annotated[Literal["adamw", "adam", "sgd", "adafactor", "muon", "adamw8bit"], or_registered("optimizer")] = (
        "adamw"
    )
    lr: Amount | Auto = "auto"
    lr_at_targets: Count | None = None
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    eps: Positive = 1e-8
    momentum: BelowOne | Auto = "auto"
    weight_decay: Amount = 0.1
    groups: Annotated[list[ParameterGroup], BeforeValidator(as_list)] = []
    clip: Positive | None = 1.0
    skip_spikes: Annotated[float, Field(gt=1, allow_inf_nan=False), NotBool] | None = None

    @property
    def momentum_in_use(self) -> float:
        if self.momentum != "auto":
            return self.momentum
        return 0.95 if self.kind == "muon" else 0.0

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        fields = type(self).model_fields
        if self.kind in ("adafactor", *REGISTERED["optimizer"]):
            if self.momentum_in_use or (self.betas, self.eps) != (fields["betas"].default, fields["eps"].default):
                raise ValueError(f"{self.kind} takes no momentum, betas or eps")
        elif self.momentum_in_use and self.kind not in ("sgd", "muon"):
            raise ValueError(f"momentum is for sgd and muon; {self.kind} takes betas")
        if self.lr == 0 and any(group.lr is not None for group in self.groups):
            raise ValueError("a group's rate follows lr, so lr cannot be 0; use model.freeze to hold weights still")
        return self


class Schedule(Section):
    kind: Annotated[Literal["cosine", "linear", "sqrt", "constant"], or_registered("schedule")] = "cosine"
    warmup: Phase = Duration.parse(0)
    decay: StageLength | None = None
    decay_end: StageLength | None = None
    restart_every: StageLength | None = None
    floor: Annotated[float, Field(ge=0, le=1), NotBool] = 0.0

    @model_validator(mode="after")
    def _something_decays(self) -> Self:
        if self.kind == "constant" and (self.decay or self.decay_end or self.restart_every):
            raise ValueError("a constant rate has no decay and no restarts; choose another kind")
        return self
