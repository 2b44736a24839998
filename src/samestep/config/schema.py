"""Every config key, with its type and default. docs/config.md says what each one does."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from samestep.config.duration import Duration

Auto = Literal["auto"]


def _no_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _duration(units: tuple[str, ...], *, zero: bool = False) -> Callable[[object], Duration]:
    def check(value: object) -> Duration:
        duration = Duration.parse(value)
        if duration.unit not in units:
            raise ValueError(f"cannot be given in {duration.unit.replace('seconds', 'wall time')}")
        if not duration.amount and not zero:
            raise ValueError("should be above 0" + ("; null means never" if "seconds" in units else ""))
        return duration

    return check


def _only(*supported: object) -> AfterValidator:
    """For keys whose other values are reserved: refusing them is better than ignoring them."""

    def check(value: object) -> object:
        if value not in supported:
            raise ValueError("not supported in this version of samestep")
        return value

    return AfterValidator(check)


def _local(path: str) -> str:
    if "://" in path:
        raise ValueError("URLs are not supported in this version of samestep; give a local path")
    return path


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def _as_source(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


_Number = BeforeValidator(_no_truth_value)
_Written = PlainSerializer(lambda duration: duration.written)
_WORK = ("steps", "rows", "tokens", "epochs")

Count = Annotated[int, Field(ge=1), _Number]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _Number]
BelowOne = Annotated[float, Field(ge=0, lt=1), _Number]
Share = Annotated[float, Field(gt=0, lt=1), _Number]
Name = Annotated[str, Field(min_length=1)]
LocalPath = Annotated[Name, AfterValidator(_local)]
Length = Annotated[Duration, PlainValidator(_duration(_WORK)), _Written]
Phase = Annotated[Duration, PlainValidator(_duration((*_WORK, "percent"), zero=True)), _Written]
Interval = Annotated[Duration, PlainValidator(_duration((*_WORK, "percent", "seconds"))), _Written]
ReservedAxis = Annotated[Count | Auto, _only(1, "auto")]
Role = Literal[
    "text", "input_ids", "labels", "weights", "messages", "conversations", "tools", "system",
    "instruction", "input", "output", "history", "prompt", "completion",
]  # fmt: skip


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Model(Section):
    name: Name | None = None
    init: Literal["pretrained", "random"] = "pretrained"
    overrides: dict[str, Any] = {}
    tokenizer: Name | None = None
    chat_template: LocalPath | None = None
    freeze: Annotated[list[Name], BeforeValidator(_as_list)] = []
    lora: Annotated[Any, _only(None)] = None


class Source(Section):
    path: LocalPath
    name: Name | None = None
    weight: Annotated[Any, _only(None)] = None
    columns: dict[Role, Name] = {}


Sources = Annotated[
    list[Annotated[Source, BeforeValidator(_as_source)]], Field(min_length=1), BeforeValidator(_as_list)
]


class Data(Section):
    train: Sources | None = None
    eval: Sources | Share | None = None
    test: Sources | Share | None = None
    stages: Annotated[Any, _only(None)] = None
    columns: dict[Role, Name] = {}
    seq_len: Annotated[int, Field(ge=2), _Number] | Auto = "auto"
    packing: Literal["auto", "concat", "whole", "none"] = "auto"
    overlong: Literal["cut", "split", "drop", "error"] = "cut"
    shuffle: bool = True


class Objective(Section):
    kind: Annotated[Literal["lm", "dpo", "bestrq"], _only("lm")] = "lm"
    average: Literal["token", "document"] = "token"


class Train(Section):
    length: Length = Duration.parse("1 epoch")
    batch_size: Count = 16
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16", "fp8"], _only("auto", "fp32", "bf16", "fp16")] = "auto"
    max_skipped_steps: Count | None = 20


class Optimizer(Section):
    kind: Annotated[Literal["adamw", "adam", "sgd", "adafactor", "muon"], _only("adamw", "adam", "sgd")] = "adamw"
    lr: Amount | Auto = "auto"
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    eps: Positive = 1e-8
    momentum: BelowOne = 0.0
    weight_decay: Amount = 0.1
    clip: Positive | None = 1.0

    @model_validator(mode="after")
    def _momentum_needs_sgd(self) -> Self:
        if self.momentum and self.kind != "sgd":
            raise ValueError(f"momentum is for sgd; {self.kind} takes betas")
        return self


class Schedule(Section):
    kind: Literal["cosine", "linear", "sqrt", "constant"] = "cosine"
    warmup: Phase = Duration.parse(0)
    floor: Annotated[float, Field(ge=0, le=1), _Number] = 0.0


class Layout(Section):
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    replicate: Count | Auto = 1
    shard: Count | Auto = "auto"
    tensor: ReservedAxis = 1
    context: ReservedAxis = 1
    pipeline: ReservedAxis = 1
    expert: ReservedAxis = 1
    micro_batch_tokens: Count | Auto = "auto"
    micro_batch_rows: Annotated[Count | Auto, _only("auto")] = "auto"
    recompute: Literal["auto", "none", "selective", "full"] = "auto"
    reshard: bool | Auto = "auto"
    compile: bool | Auto = "auto"


class Checkpoint(Section):
    every: Interval | None = Duration.parse(500)
    keep: Count | None = 3


class Eval(Section):
    every: Interval | None = Duration.parse(500)
    max_rows: Count | None = None
    best: Annotated[Any, _only({})] = {}


class Log(Section):
    every: Interval | None = Duration.parse(10)
    to: Annotated[list[Literal["tensorboard"]], BeforeValidator(_as_list)] = ["tensorboard"]
    peak_tflops: Positive | None = None


class Config(Section):
    """A whole run. `layout`, `checkpoint`, `eval` and `log` never change the weights that come out."""

    output: LocalPath | None = None
    seed: Annotated[int, Field(ge=0), _Number] = 0
    model: Model = Model()
    data: Data = Data()
    objective: Objective = Objective()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    layout: Layout = Layout()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()

    @model_validator(mode="after")
    def _a_row_fits_a_pass(self) -> Self:
        tokens, seq_len = self.layout.micro_batch_tokens, self.data.seq_len
        if tokens != "auto" and seq_len != "auto" and tokens < seq_len:
            raise ValueError(f"layout.micro_batch_tokens = {tokens} should be at least data.seq_len = {seq_len}")
        return self
