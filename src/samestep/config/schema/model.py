"""The `model` section."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from samestep.config.schema.fields import BelowOne, Count, LocalPath, Name, Positive, Section, as_list

Patterns = Annotated[list[Name], BeforeValidator(as_list)]


class Lora(Section):
    rank: Count = 16
    alpha: Positive = 32.0
    dropout: BelowOne = 0.0
    targets: Annotated[Patterns, Field(min_length=1)] = ["all-linear"]
    dora: bool = False


@dataclass(frozen=True)
class LoadedSource:
    """What the files that stand for a loaded model do not say about it."""

    weights: str  # identifies its initial weights
    origin: str | None  # the folder or repository that its config came from
    pretrained: bool  # whether its weights came from there too
    is_based_on_origin: bool  # whether an adapter for it fits the origin's weights
    generation: dict[str, Any] | None  # its generation config, if the program has changed it


@dataclass(frozen=True)
class ModelSource:
    """What `model.name` and `model.revision` resolve to. Each name is a folder, or REPOSITORY@COMMIT on the Hub."""

    base: str  # the model that has the config and the weights
    adapter: str | None = None  # the adapter that training goes on from
    #: Set for a run that began in version 0.1.0, which added no embeddings for a tokenizer's own added tokens and
    #: trained only the decoder of an encoder-decoder.
    legacy: bool = False
    loaded: LoadedSource | None = None  # if the model was given to a Trainer

    @property
    def named(self) -> str:
        """The one that `model.name` names."""
        return self.adapter or self.base


class Model(Section):
    name: Name | None = None
    revision: Name | None = None
    trust_remote_code: bool = False
    init: Literal["pretrained", "random"] = "pretrained"
    overrides: dict[str, Any] = {}
    tokenizer: Name | None = None
    add_tokens: Annotated[list[Name], BeforeValidator(as_list)] = []
    bos_token: Name | None = None
    eos_token: Name | None = None
    pad_token: Name | None = None
    chat_template: LocalPath | None = None
    processor: dict[Name, Any] = {}
    freeze: Patterns = []
    keep_trainable: Patterns = []
    lora: Lora | None = None
    quantize: Literal["nf4"] | None = None
    _source: ModelSource | None = PrivateAttr(None)

    @property
    def source(self) -> ModelSource:
        """Where the model's files are read from. `samestep.modalities.model_source` resolves it."""
        return self._source or ModelSource(f"{self.name}@{self.revision}" if self.revision else str(self.name))

    @property
    def special_tokens(self) -> dict[str, str]:
        """Those that the config overrides, by the tokenizer's names for them."""
        return {key: token for key in ("bos_token", "eos_token", "pad_token") if (token := getattr(self, key))}

    def with_source(self, source: ModelSource) -> Self:
        resolved = self.model_copy()
        resolved._source = source
        return resolved

    @model_validator(mode="after")
    def _check_keep_trainable(self) -> Self:
        if self.keep_trainable and not self.freeze and self.lora is None:
            raise ValueError("keep_trainable makes exceptions to freeze or lora; to train nothing else, set freeze='*'")
        if self.quantize and self.lora is None:
            raise ValueError("quantize freezes the weights that it rounds, so it needs model.lora")
        return self
