"""A translation in progress. It records what becomes of each of the other trainer's keys, so that none is lost."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from samestep.config.schema import Config
from samestep.config.schema.model import Lora
from samestep.config.translate import keys
from samestep.errors import InputError, brief

# Sections and lists whose entries are translated one by one.
_SECTIONS = ("trl", "special_tokens", "lr_scheduler_kwargs", "model_init_kwargs")
_DATASET_LISTS = ("datasets", "test_datasets", "pretraining_dataset")


class Translation:
    """Methods take keys by their standard names (see keys.yaml). The results have them as the user wrote them."""

    def __init__(self, trainer: str, given: Mapping[str, Any]) -> None:
        self.trainer = trainer
        #: The other trainer's values for the keys that the user left out.
        self.defaults: dict[str, Any] = {}
        #: The samestep config by dotted key, and the user's keys that each value comes from. A default has none.
        self.values: dict[str, Any] = {}
        self.origins: dict[str, list[str]] = {}
        #: The keys that are not carried over, each with the reason.
        self.needless: dict[str, str] = {}
        self.unsupported: dict[str, str] = {}
        #: Assumptions, and differences that belong to no single key.
        self.notes: list[str] = []
        self._given = dict(_flattened(given))
        set_keys = [key for key, value in self._given.items() if value is not None]
        self._written_as = {keys.standard_name(key): key for key in reversed(set_keys)}

    @property
    def config(self) -> dict[str, Any]:
        """The samestep config, with nested keys."""
        config: dict[str, Any] = {}
        for key, value in sorted(self.values.items(), key=lambda item: _place_in_schema(item[0])):
            *sections, name = key.split(".")
            section = config
            for part in sections:
                section[part] = dict(section.get(part, {}))  # a copy, because it may be one of `values`
                section = section[part]
            section[name] = value
        return config

    def has(self, key: str) -> bool:
        """Whether the user set the key."""
        return key in self._written_as

    def is_null(self, key: str) -> bool:
        """Whether the user wrote the key with the value null, which otherwise counts as leaving it out."""
        return key in self._given and self._given[key] is None

    def get(self, key: str, kind: Any = Any) -> Any:
        """The user's value, or else the other trainer's default, or else None. It has to be of the type `kind`."""
        if not self.has(key):
            return self.defaults.get(key)
        value = self._given[self._written_as[key]]
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ")
            raise InputError(f"{self._written_as[key]} = {brief(value)}: {problem}") from None

    def names(self, key: str) -> list[str]:
        """A list of names, which the user may also have written as one string with commas."""
        value = self.get(key, str | list[str]) or []
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    def entries(self, key: str) -> list[str]:
        """The key prefix of each dataset in a list, such as `datasets[0].`."""
        prefixes = (name.partition(".")[0] + "." for name in self._written_as if name.startswith(f"{key}["))
        return sorted(set(prefixes), key=lambda prefix: int(prefix[len(key) + 1 : -2]))

    def carry(self, target: str, value: Any, *sources: str) -> None:
        """Set a samestep key from these keys. A default that is samestep's too is not written."""
        written = self._written(sources)
        if written or target not in _our_defaults() or value != _our_defaults()[target]:
            self.values[target] = value
            self.origins[target] = list(dict.fromkeys([*self.origins.get(target, ()), *written]))

    def rename(self, source: str, target: str) -> None:
        if self.has(source) or source in self.defaults:
            self.carry(target, self.get(source), source)

    def mark_needless(self, reason: str, *sources: str) -> None:
        self.needless |= dict.fromkeys(self._written(sources), reason)

    def mark_unsupported(self, reason: str, *sources: str) -> None:
        """If the other trainer's default is what cannot be carried over, that is named too."""
        self.unsupported |= dict.fromkeys(self._written(sources) or sources[:1], reason)

    def finish(self) -> None:
        """Classify the keys that no rule has taken."""
        taken = {*self.needless, *self.unsupported, *(key for origin in self.origins.values() for key in origin)}
        for key, value in self._given.items():
            name = keys.standard_name(key)
            if key in taken:
                continue
            if value is None:
                self.needless[key] = "not set"
            elif reason := keys.why_needless(key):
                self.needless[key] = reason
            elif self._written_as[name] != key:
                self.unsupported[key] = f"{self._written_as[name]} sets the same, and is used"
            elif keys.has_no_effect(name, value):
                self.needless[key] = "this value has no effect"
            else:
                self.unsupported[key] = keys.advice_for(key) or "samestep has no such setting for this kind of run"

    def _written(self, sources: tuple[str, ...]) -> list[str]:
        return [self._written_as[key] for key in sources if self.has(key)]


def _flattened(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in given.items():
        if key in _SECTIONS and value and isinstance(value, Mapping):
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        elif key in _DATASET_LISTS and value:
            for index, entry in enumerate(value if isinstance(value, list) else [value]):
                fields = entry if entry and isinstance(entry, Mapping) else {"path": entry}
                yield from ((f"{key}[{index}].{name}", item) for name, item in fields.items())
        else:
            yield str(key), value


@cache
def _our_defaults() -> dict[str, Any]:
    """By dotted key, in the schema's order. A section that is off by default has the defaults of its keys."""

    def flat(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in section.items():
            yield prefix + name, value
            inner = Lora().model_dump(mode="json") if prefix + name == "model.lora" else value
            if isinstance(inner, dict):
                yield from flat(inner, f"{prefix}{name}.")

    return dict(flat(Config().model_dump(mode="json"), ""))


def _place_in_schema(key: str) -> tuple[int, str]:
    order = list(_our_defaults())
    return order.index(key) if key in order else _place_in_schema(key.rpartition(".")[0])[0], key
