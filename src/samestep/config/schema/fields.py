"""The types that the keys of several sections share."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator

from samestep.config.duration import Duration

Auto = Literal["auto"]


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def duration_in(units: tuple[str, ...], *, zero: bool = False, auto: bool = False) -> Callable[[object], object]:
    def check(value: object) -> object:
        if auto and value == "auto":
            return value
        duration = Duration.parse(value)
        if duration.unit not in units:
            raise ValueError(f"cannot be given in {duration.unit.replace('seconds', 'wall time')}")
        if not duration.amount and not zero:
            raise ValueError("should be above 0" + ("; null means never" if "seconds" in units else ""))
        return duration

    return check


def _local(path: str) -> str:
    if "://" in path:
        raise ValueError("URLs are not supported in this version of samestep; give a local path")
    return path


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


NotBool = BeforeValidator(_reject_bool)
AsWritten = PlainSerializer(lambda duration: getattr(duration, "written", duration))
WORK = ("steps", "rows", "tokens", "epochs")

Count = Annotated[int, Field(ge=1), NotBool]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), NotBool]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), NotBool]
BelowOne = Annotated[float, Field(ge=0, lt=1), NotBool]
Share = Annotated[float, Field(gt=0, lt=1), NotBool]
Name = Annotated[str, Field(min_length=1)]
LocalPath = Annotated[Name, AfterValidator(_local)]
StageLength = Annotated[Duration, PlainValidator(duration_in((*WORK, "percent"))), AsWritten]
Phase = Annotated[Duration, PlainValidator(duration_in((*WORK, "percent"), zero=True)), AsWritten]
Interval = Annotated[Duration, PlainValidator(duration_in((*WORK, "percent", "seconds"))), AsWritten]
WallTimeOrAuto = Annotated[Duration | Auto, PlainValidator(duration_in(("seconds",), auto=True)), AsWritten]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
