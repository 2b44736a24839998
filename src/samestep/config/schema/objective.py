"""The `objective` section. Each built-in objective declares its keys in a class of its own."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, create_model, model_validator

from samestep.config.registry import REGISTERED, or_registered
from samestep.config.schema.fields import Amount, Positive, Section


class _LanguageModeling(Section):
    average: Literal["token", "document"] = "token"
    normalize: Literal["sum", "count"] = "sum"


class _DPO(Section):
    beta: Positive = 0.1
    rejected_beta: Positive | None = None
    positive_penalty: Amount = 0.0
    sft_weight: Amount = 0.0


_KEYS: dict[str, type[Section]] = {"lm": _LanguageModeling, "dpo": _DPO, "bestrq": _LanguageModeling}


class _Kind(Section):
    kind: Annotated[Literal["lm", "dpo", "bestrq"], or_registered("objective")] = "lm"


class Objective(_DPO, _LanguageModeling, _Kind):
    """It has the keys of all built-in objectives, as stored configs do, and the options of a registered one."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        """The values of the keys that belong to this kind."""
        registered = REGISTERED["objective"].get(self.kind)
        return {key: getattr(self, key) for key in (registered.options if registered else keys_of(self.kind))}

    @model_validator(mode="before")
    @classmethod
    def _check_further_keys(cls, given: Any) -> Any:
        """Refuse unknown keys. A registered objective's options get their defaults, and must have those types."""
        if not isinstance(given, dict):
            return given
        registered = REGISTERED["objective"].get(kind) if isinstance(kind := given.get("kind"), str) else None
        defaults = registered.options if registered else {}
        fields: Any = {key: (Any if value is None else type(value), value) for key, value in defaults.items()}
        further = {key: value for key, value in given.items() if key in defaults or key not in cls.model_fields}
        if not fields and not further:
            return given
        return given | dict(create_model("Options", __base__=Section, **fields).model_validate(further))

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for key, field in type(self).model_fields.items():
            if key not in ("kind", *self.options) and getattr(self, key) != field.default:
                kinds = " or ".join(kind for kind in _KEYS if key in keys_of(kind))
                raise ValueError(f"{key} is for the kind {kinds}, and this is {self.kind}")
        return self


def keys_of(kind: str) -> list[str]:
    """The keys of a built-in objective. Any other kind has none of them."""
    return list(_KEYS[kind].model_fields) if kind in _KEYS else []
