"""The scorers of a model's answers, the tools that it may call, and the tasks of lm-eval."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from samestep.config.schema.fields import Name, NotBool, Section, as_list
from samestep.errors import did_you_mean

BUILT_IN_SCORERS = ("exact_match", "contains", "number", "math", "valid_json")


class Scorer(Section):
    scorer: Name | None = None
    model: Name | None = None
    weight: Annotated[float, Field(allow_inf_nan=False), NotBool] = 1.0
    name: Name | None = None

    @property
    def field(self) -> str:
        """Its name in records."""
        if self.name is None and self.model is not None:
            return re.split(r"[/\\]", self.model.rstrip("/\\"))[-1]
        return self.name or str(self.scorer).rpartition(":")[2]

    @model_validator(mode="after")
    def _check_scorer(self) -> Self:
        if (self.scorer is None) == (self.model is None):
            raise ValueError("give either scorer or model")
        if self.scorer not in (None, *BUILT_IN_SCORERS) and not re.fullmatch(r".+:\w+", str(self.scorer)):
            raise ValueError(
                f"a scorer is {', '.join(BUILT_IN_SCORERS)}, FILE.py:FUNCTION, MODULE:FUNCTION or {{model: NAME}}"
                + did_you_mean(self.scorer, BUILT_IN_SCORERS)
            )
        return self


def _as_scorer(value: object) -> object:
    if isinstance(value, dict) and isinstance(inner := value.get("scorer"), dict):  # {scorer: {model: NAME}, weight: 2}
        return value | {"scorer": None} | inner
    return {"scorer": value} if isinstance(value, str) else value


def _distinct_fields(scorers: list[Scorer]) -> list[Scorer]:
    fields = [scorer.field for scorer in scorers]
    for field in (field for field in fields if fields.count(field) > 1):
        raise ValueError(f"two scorers are called {field}; give one a name, like {{scorer: ..., name: other}}")
    return scorers


def _check_tools(targets: list[str]) -> list[str]:
    names = [target.rpartition(":")[2] for target in targets]
    for target, name in zip(targets, names, strict=True):
        if not re.fullmatch(r".+:\w+", target):
            raise ValueError(f"a tool is FILE.py:FUNCTION or MODULE:FUNCTION, not {target}")
        if names.count(name) > 1:
            raise ValueError(f"two tools are called {name}")
    return targets


class Task(Section):
    task: Name
    num_fewshot: Annotated[int, Field(ge=0), NotBool] | None = None


def _as_task(value: object) -> object:
    return {"task": value} if isinstance(value, str) else value


Scorers = Annotated[
    list[Annotated[Scorer, BeforeValidator(_as_scorer)]], BeforeValidator(as_list), AfterValidator(_distinct_fields)
]
Tools = Annotated[list[Name], BeforeValidator(as_list), AfterValidator(_check_tools)]
Tasks = Annotated[list[Annotated[Task, BeforeValidator(_as_task)]], BeforeValidator(as_list)]
