"""The `data` section."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from samestep.config.schema.audio import Audio
from samestep.config.schema.fields import Auto, Count, Name, NotBool, Positive, Section, Share, StageLength, as_list


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("not an encoding; write it like utf-8, utf-16 or cp1252") from None
    return name


def _as_source(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


Role = Literal[
    "text", "input_ids", "labels", "weights", "messages", "conversations", "tools", "system",
    "instruction", "input", "output", "history", "prompt", "completion", "chosen", "rejected",
    "audio", "offset", "duration", "images", "chat_template_kwargs", "label", "text_pair", "margin",
]  # fmt: skip


TextUnit = Literal["file", "paragraph", "line"]
TrainOn = Literal["answers", "last_answer", "each_turn", "all"]
BadRecords = Literal["error", "skip"]
TokenType = Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"]
TokenId = Annotated[int, Field(ge=0), NotBool]
Encoding = Annotated[Name, AfterValidator(_known_encoding)]
#: Keys of `data` that a source may also set for itself.
READING = (
    "columns", "text_unit", "encoding", "train_on", "chat_template_kwargs", "bad_records", "max_records",
    "token_dtype", "end_token", "stream",
)  # fmt: skip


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
    chat_template_kwargs: dict[str, JsonValue] | None = None
    bad_records: BadRecords | None = None
    max_records: Count | None = None
    token_dtype: TokenType | None = None
    end_token: TokenId | None = None
    stream: bool | None = None

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        if (self.path is None) == (self.dataset is None) or (self.path and (self.subset or self.split)):
            raise ValueError("a source has a path, or else a dataset and perhaps its subset and split")
        return self


def _all_weighted_or_none(sources: list[Source]) -> list[Source]:
    if len({source.weight is None for source in sources}) > 1:
        raise ValueError("give every source a weight, or none")
    return sources


def _unweighted_and_not_streamed(sources: list[Source]) -> list[Source]:
    if any(source.weight or source.stream for source in sources):
        raise ValueError("each set is evaluated in full and separately, so it takes no weight and no stream")
    return sources


_Sources = Annotated[
    list[Annotated[Source, BeforeValidator(_as_source)]], Field(min_length=1), BeforeValidator(as_list)
]
Mixture = Annotated[_Sources, AfterValidator(_all_weighted_or_none)]
Sets = Annotated[_Sources, AfterValidator(_unweighted_and_not_streamed)]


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
    chat_template_kwargs: dict[str, JsonValue] = {}
    bad_records: BadRecords = "error"
    max_records: Count | None = None
    token_dtype: TokenType | None = None
    end_token: TokenId | None = None
    stream: bool = False
    stream_block: Count = 10_000
    seq_len: Annotated[int, Field(ge=2), NotBool] | Auto = "auto"
    packing: Literal["auto", "concat", "whole", "none"] = "auto"
    overlong: Literal["cut", "split", "drop", "error"] = "cut"
    shuffle: bool = True
    audio: Audio = Audio()

    @property
    def training_stages(self) -> list[Stage]:
        return self.stages or ([Stage(train=self.train)] if self.train else [])

    @model_validator(mode="after")
    def _check_train_or_stages(self) -> Self:
        if self.train and self.stages:
            raise ValueError("stages replace train; give only one of them")
        return self
