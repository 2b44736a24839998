"""The `objective` section. Each built-in objective declares its keys in a class of its own, which `_KINDS` lists."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SkipValidation,
    create_model,
    model_serializer,
    model_validator,
)

from samestep.config.registry import REGISTERED, or_registered
from samestep.config.schema.fields import Amount, Auto, BelowOne, Count, Name, NotBool, Positive, Section, Share
from samestep.config.schema.scoring import Scorers, Tools


class BooleanName(str):
    """A label that was given as a boolean. Only the data can tell whether a word such as `no` was meant."""


def _as_name(value: object) -> object:
    """YAML reads the labels 1 and true as a number and a boolean."""
    return str(value).lower() if isinstance(value, int) else value


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("has a name twice")
    return names


class _Keys(Section):
    """The keys of one kind. Another kind may have the same key, with a type and a default of its own."""

    #: The objective's metrics for which higher is better.
    maximized: ClassVar[tuple[str, ...]] = ()


class _LanguageModeling(_Keys):
    maximized = ("accuracy",)

    average: Literal["token", "document"] = "token"
    normalize: Literal["sum", "count"] = "sum"


class _DPO(_Keys):
    maximized = ("reward_accuracy", "reward_margin", "reward_chosen")

    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    beta: Positive = 0.1
    rejected_beta: Positive | None = None
    positive_penalty: Amount = 0.0
    sft_weight: Amount = 0.0
    margin: Amount | None = None

    @model_validator(mode="before")
    @classmethod
    def _simpo_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("loss") != "simpo":
            return given
        return {"beta": 2.0} | given | ({"margin": 0.5} if given.get("margin") is None else {})

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        losses_of = {
            "rejected_beta": ["sigmoid"],
            "positive_penalty": ["sigmoid"],
            "sft_weight": ["sigmoid", "ipo", "simpo"],  # ORPO has that term already
            "margin": ["simpo"],
        }
        for key, losses in losses_of.items():
            if self.loss not in losses and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} is for the loss {' or '.join(losses)}, and this is {self.loss}")
        return self


class _KTO(_Keys):
    maximized = ("reward_margin", "reward_chosen")

    beta: Positive = 0.1
    desirable_weight: Amount = 1.0
    undesirable_weight: Amount = 1.0


class _GRPO(_Keys):
    maximized = ("reward",)

    rewards: Scorers = []
    group_size: Annotated[int, Field(ge=2), NotBool] = 8
    scale_by_std: bool = True
    clip_low: Share = 0.2
    clip_high: Positive | None = None
    ratio: Literal["token", "sequence"] = "token"
    iterations: Count = 1
    steps_per_round: Count = 1
    kl_weight: Amount = 0.0
    drop_cut_off: bool = False
    drop_no_signal: bool = False
    sampler_correction: bool | Auto = "auto"
    correction_cap: Annotated[float, Field(gt=1, allow_inf_nan=False), NotBool] = 2.0
    tools: Tools = []
    max_turns: Annotated[int, Field(ge=2), NotBool] = 8
    max_tool_tokens: Count = 1024

    @model_validator(mode="after")
    def _limits_need_tools(self) -> Self:
        for key in ("max_turns", "max_tool_tokens"):
            if not self.tools and getattr(self, key) != _GRPO.model_fields[key].default:
                raise ValueError(f"{key} needs objective.tools")
        return self

    @model_validator(mode="after")
    def _cap_needs_correction(self) -> Self:
        if self.sampler_correction is False and self.correction_cap != _GRPO.model_fields["correction_cap"].default:
            raise ValueError("correction_cap needs objective.sampler_correction")
        return self


#: Keys of other kinds that TRL's GRPO has too, and their names here.
_GRPO_NAMES = {"beta": "objective.kl_weight", "temperature": "sampling.temperature"}


class _Classify(_Keys):
    maximized = ("accuracy", "f1", "pearson")

    problem_type: Literal["auto", "single_label_classification", "multi_label_classification", "regression"] = "auto"
    labels: Annotated[list[Annotated[Name, BeforeValidator(_as_name)]], AfterValidator(_distinct)] = []

    @model_validator(mode="wrap")
    @classmethod
    def _mark_booleans(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        keys = validate(given)
        for index, label in enumerate(given.get("labels", ())):
            if isinstance(label, bool | BooleanName):
                keys.labels[index] = BooleanName(keys.labels[index])
        return keys


class _Reward(_Keys):
    maximized = ("reward_accuracy", "reward_margin")

    margin: Amount = 0.0


class _Distillation(_LanguageModeling):
    teacher: Name | None = None
    teacher_quantize: Literal["nf4"] | None = None
    divergence: Literal["forward", "reverse", "jsd"] = "forward"
    temperature: Positive = 1.0
    lm_share: BelowOne = 0.0
    on_policy: bool = False

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.teacher is None:
            raise ValueError("the kind distill needs objective.teacher: a model's Hub id or folder")
        if self.on_policy and self.lm_share:
            raise ValueError("on_policy trains on no given answers, so it has no plain loss; leave out lm_share")
        return self


# New kinds go at the end, because the first kind that has a key gives it the default in `DEFAULTS`.
_KINDS: dict[str, type[_Keys]] = {
    "lm": _LanguageModeling,
    "dpo": _DPO,
    "bestrq": _LanguageModeling,
    "grpo": _GRPO,
    "classify": _Classify,
    "reward": _Reward,
    "distill": _Distillation,
    "kto": _KTO,
}

#: The names that were built in before any could be registered. Any other name means a registered objective if there
#: is one, so that a new built-in objective breaks nobody's program.
RESERVED_KINDS = ("lm", "dpo", "bestrq")
_LOSSES_OF_DPO = get_args(_DPO.model_fields["loss"].annotation)
_FIRST_KEYS = ("average", "normalize", "beta", "rejected_beta", "positive_penalty", "sft_weight")
MAXIMIZED = tuple(dict.fromkeys(metric for keys in _KINDS.values() for metric in keys.maximized))


def _all_fields() -> dict[str, Any]:
    """Every key with all its types, for the JSON Schema. A value is validated by the class of its kind."""
    types: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    for key, field in (entry for keys in _KINDS.values() for entry in keys.model_fields.items()):
        types[key] = types[key] | field.rebuild_annotation() if key in types else field.rebuild_annotation()
        defaults.setdefault(key, field.default)
    kind: Any = Literal[tuple(_KINDS)]
    by_value = PlainSerializer(lambda value: value)  # a registered option may have a key's name and another type
    fields = {key: (Annotated[types[key], SkipValidation, by_value], default) for key, default in defaults.items()}
    return {"kind": (Annotated[kind, or_registered("objective")], "lm"), **fields}


if TYPE_CHECKING:

    class _AllKeys(Section):
        kind: str = "lm"

        def __getattr__(self, key: str) -> Any: ...
else:
    _AllKeys = create_model("_AllKeys", __base__=Section, **_all_fields())

#: What each key is under a kind that does not have it. It may be given with this value, as older stored configs do.
DEFAULTS = {key: field.default for key, field in _AllKeys.model_fields.items()}


class Objective(_AllKeys):
    """The keys of every built-in objective, and the options of a registered one."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        """The values of the keys that belong to this kind."""
        registered = REGISTERED["objective"].get(self.kind)
        return {key: getattr(self, key) for key in (registered.options if registered else keys_of(self.kind))}

    @model_validator(mode="before")
    @classmethod
    def _validate_by_kind(cls, given: Any) -> Any:
        kind = given.get("kind", "lm") if isinstance(given, dict) else None
        if kind in _LOSSES_OF_DPO and not _class_of(str(kind)):
            raise ValueError(f"{kind} is a loss of the kind dpo; set objective.kind=dpo objective.loss={kind}")
        if not isinstance(kind, str) or not (keys := _class_of(kind)):
            return given  # which fails for its type, or for its kind
        foreign = {key for key in given if key in DEFAULTS and key not in keys.model_fields}
        own = keys.model_validate({key: value for key, value in given.items() if key not in foreign})
        renamed = _GRPO_NAMES if keys is _GRPO else {}  # TRL's users mean these, even at another kind's default
        for key in (key for key in given if key in foreign - {"kind"}):
            if _is_default(key, given[key]) and key not in renamed:
                continue
            kinds = " or ".join(name for name in _KINDS if key in keys_of(name) and name != kind)
            if not kinds:
                raise ValueError(f"{key} is no option of your {kind}")
            hint = f"; did you mean {renamed[key]}?" if key in renamed else ""
            raise ValueError(f"{key} is for the kind {kinds}, and this is {kind}{hint}")
        return {"kind": kind, **dict(own)}

    @model_serializer(mode="wrap")
    def _serialize_own_keys(self, serialize: Any) -> Any:
        """Without other kinds' keys, whose values would replace the defaults when someone changes the kind."""
        unused = DEFAULTS.keys() - {"kind", *self.options}
        values = {key: value for key, value in serialize(self).items() if key not in unused}
        if self.kind in REGISTERED["objective"]:  # so that `exclude_defaults` gives what it gave before the key existed
            values |= {key: value for key, value in self.options.items() if key not in _FIRST_KEYS}
        return values


def _is_default(key: str, value: Any) -> bool:
    return value == DEFAULTS[key] and isinstance(value, bool) == isinstance(DEFAULTS[key], bool)  # True equals 1


def _class_of(kind: str) -> type[Section] | None:
    """The options of a registered objective must have the types of their defaults."""
    if not (registered := REGISTERED["objective"].get(kind)):
        return _KINDS.get(kind)
    fields: Any = {key: (Any if value is None else type(value), value) for key, value in registered.options.items()}
    return create_model("Options", __base__=Section, **fields)


def keys_of(kind: str) -> list[str]:
    """The keys of a built-in objective. Any other kind has none of them."""
    return list(_KINDS[kind].model_fields) if kind in _KINDS else []


def without_unused_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored section without the keys of other kinds. One that is not at its default is a registered option."""
    unused = DEFAULTS.keys() - {"kind", *keys_of(stored["kind"])}
    return {key: value for key, value in stored.items() if key not in unused or value != DEFAULTS[key]}
