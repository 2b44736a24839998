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


def _length_or_auto(value: object) -> object:
    return value if value == "auto" else _duration(_WORK)(value)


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


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("not an encoding; write it like utf-8, utf-16 or cp1252") from None
    return name


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def _as_source(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


_Number = BeforeValidator(_no_truth_value)
_Written = PlainSerializer(lambda duration: getattr(duration, "written", duration))
_WORK = ("steps", "rows", "tokens", "epochs")

Count = Annotated[int, Field(ge=1), _Number]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _Number]
BelowOne = Annotated[float, Field(ge=0, lt=1), _Number]
Share = Annotated[float, Field(gt=0, lt=1), _Number]
Name = Annotated[str, Field(min_length=1)]
LocalPath = Annotated[Name, AfterValidator(_local)]
StageLength = Annotated[Duration, PlainValidator(_duration((*_WORK, "percent"))), _Written]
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


TextUnit = Literal["file", "paragraph", "line"]
TrainOn = Literal["answers", "last_answer", "all"]
BadRecords = Literal["error", "skip"]
TokenType = Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"]
TokenId = Annotated[int, Field(ge=0), _Number]
Encoding = Annotated[Name, AfterValidator(_known_encoding)]
#: Keys of `data` that a source may also set for itself.
READING = ("columns", "text_unit", "encoding", "train_on", "bad_records", "token_dtype", "end_token", "stream")


class Source(Section):
    path: Name | None = None
    dataset: Name | None = None
    subset: Name | None = None
    split: Annotated[str, Field(pattern=r"^[\w.]+$")] | None = None
    name: Name | None = None
    weight: Positive | None = None
    columns: dict[Role, Name] | None = None
    text_unit: TextUnit | None = None
    encoding: Encoding | None = None
    train_on: TrainOn | None = None
    bad_records: BadRecords | None = None
    token_dtype: TokenType | None = None
    end_token: TokenId | None = None
    stream: bool | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.path is None) == (self.dataset is None) or (self.path and (self.subset or self.split)):
            raise ValueError("a source has a path, or else a dataset and perhaps its subset and split")
        return self


def _all_weighted_or_none(sources: list[Source]) -> list[Source]:
    if len({source.weight is None for source in sources}) > 1:
        raise ValueError("give every source a weight, or none")
    return sources


def _whole_sets(sources: list[Source]) -> list[Source]:
    if any(source.weight or source.stream for source in sources):
        raise ValueError("each set is evaluated whole and by itself, so it takes no weight and no stream")
    return sources


_Sources = Annotated[
    list[Annotated[Source, BeforeValidator(_as_source)]], Field(min_length=1), BeforeValidator(_as_list)
]
Mixture = Annotated[_Sources, AfterValidator(_all_weighted_or_none)]
Sets = Annotated[_Sources, AfterValidator(_whole_sets)]


class Stage(Section):
    train: Mixture
    length: StageLength | None = None


class Data(Section):
    train: Mixture | None = None
    stages: Annotated[list[Stage], Field(min_length=1)] | None = None
    eval: Sets | Share | None = None
    test: Sets | Share | None = None
    columns: dict[Role, Name] = {}
    text_unit: TextUnit = "file"
    encoding: Encoding | None = None
    train_on: TrainOn = "answers"
    bad_records: BadRecords = "error"
    token_dtype: TokenType | None = None
    end_token: TokenId | None = None
    stream: bool = False
    stream_block: Count = 10_000
    seq_len: Annotated[int, Field(ge=2), _Number] | Auto = "auto"
    packing: Literal["auto", "concat", "whole", "none"] = "auto"
    overlong: Literal["cut", "split", "drop", "error"] = "cut"
    shuffle: bool = True

    @property
    def training_stages(self) -> list[Stage]:
        return self.stages or ([Stage(train=self.train)] if self.train else [])

    @model_validator(mode="after")
    def _train_or_stages(self) -> Self:
        if self.train and self.stages:
            raise ValueError("stages stand in place of train; give one of them")
        return self


class Objective(Section):
    kind: Annotated[Literal["lm", "dpo", "bestrq"], _only("lm")] = "lm"
    average: Literal["token", "document"] = "token"
    normalize: Literal["sum", "count"] = "sum"


class Train(Section):
    length: Annotated[Duration | Auto, PlainValidator(_length_or_auto), _Written] = "auto"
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
    after: Annotated[list[Literal["stage", "file", "epoch"]], BeforeValidator(_as_list)] = []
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
    def _files_end(self) -> Self:
        streams = [source.stream for stage in self.data.training_stages for source in stage.train]
        if "file" in self.checkpoint.after and self.data.shuffle and not (self.data.stream or any(streams)):
            raise ValueError(
                "checkpoint.after = file needs data.shuffle=false or a stream: shuffled files end together"
            )
        return self

    @model_validator(mode="after")
    def _a_row_fits_a_pass(self) -> Self:
        tokens, seq_len = self.layout.micro_batch_tokens, self.data.seq_len
        if tokens != "auto" and seq_len != "auto" and tokens < seq_len:
            raise ValueError(f"layout.micro_batch_tokens = {tokens} should be at least data.seq_len = {seq_len}")
        return self
