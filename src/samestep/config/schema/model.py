"""The `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from samestep.config.schema.fields import BelowOne, Count, LocalPath, Name, Positive, Section, as_list

Patterns = Annotated[list[Name], BeforeValidator(as_list)]


class Lora(Section):
    rank: Count = 16
    alpha: Positive = 32.0
    dropout: BelowOne = 0.0
    targets: Annotated[Patterns, Field(min_length=1)] = ["all-linear"]


class Model(Section):
    name: Name | None = None
    init: Literal["pretrained", "random"] = "pretrained"
    overrides: dict[str, Any] = {}
    tokenizer: Name | None = None
    chat_template: LocalPath | None = None
    processor: dict[Name, Any] = {}
    freeze: Patterns = []
    keep_trainable: Patterns = []
    lora: Lora | None = None
    quantize: Literal["nf4"] | None = None

    @model_validator(mode="after")
    def _check_keep_trainable(self) -> Self:
        if self.keep_trainable and not self.freeze and self.lora is None:
            raise ValueError("keep_trainable makes exceptions to freeze or lora; to train nothing else, set freeze='*'")
        if self.quantize and self.lora is None:
            raise ValueError("quantize freezes the weights that it rounds, so it needs model.lora")
        return self
