"""Loading a config from a file or a dict: apply overrides, make paths absolute, and validate."""

import logging
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from samestep.config.problems import describe
from samestep.config.registry import REGISTERED, import_plugin
from samestep.config.schema import Config
from samestep.config.schema.run import TRAIN_LOSS
from samestep.config.syntax import LimitError, check_limits, read_file, read_override
from samestep.config.translate import trainer_of
from samestep.errors import InputError, did_you_mean, reraise_as

log = logging.getLogger(__name__)

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]

_SOURCES = {("data", "train"), ("data", "eval"), ("data", "test"), ("data", "stages", "train")}
_PATHS = {("output",), ("resume", "run"), ("model", "chat_template"), *_SOURCES, *((*key, "path") for key in _SOURCES)}
_FUNCTIONS = {("eval", "scores"), ("objective", "rewards"), ("objective", "tools")}
_PATHS_OR_IDS = {
    ("model", "name"),
    ("model", "tokenizer"),
    ("objective", "teacher"),
    *((*key, "dataset") for key in _SOURCES),
}
_BUILT_IN = {(("model", "tokenizer"), "bytes"), (("model", "chat_template"), "chatml")}
_EXAMPLES = {
    "model.name": "HuggingFaceTB/SmolLM2-135M",
    "data.train": "chats.jsonl",
    "output": "runs/first",
    "data.eval": "held_out.jsonl",
}


def load_config(
    source: ConfigLike | None = None, overrides: Sequence[str] = (), needs: Sequence[str] = (), has_eval: bool = False
) -> Config:
    """Load a config that must set the keys in `needs`. `has_eval`: the caller's own data replaces `data.eval`."""
    if isinstance(source, Config):
        source = source.model_dump()
    if isinstance(source, str | os.PathLike):
        raw = resolve_paths(read_file(Path(source)), (), Path(source).absolute().parent)
        if trainer := trainer_of(raw):
            command = f"samestep init config.yaml --from {shlex.quote(str(source))}"
            raise InputError(f"{source} is a config of {trainer}; translate it with: {command}")
    else:
        raw = resolve_paths(_within_limits(source or {}), (), Path.cwd())
    _apply_overrides(raw, overrides)
    _within_limits(raw)
    plugins = raw.get("plugins")
    for plugin in plugins if isinstance(plugins, list) else [plugins]:
        if plugin and isinstance(plugin, str):
            import_plugin(plugin)

    problems = [f"{key} is missing; set it like {key}={_EXAMPLES[key]}" for key in needs if _is_missing(raw, key)]
    try:
        config = Config.model_validate(raw)
        problems += _missing_prerequisites(config, has_eval)
    except ValidationError as error:
        problems = describe(error, raw) + problems
    if problems:
        raise InputError("bad config:\n" + "\n".join(f"  {problem}" for problem in problems))
    return config


def _within_limits(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    with reraise_as(InputError, "bad config", LimitError):
        check_limits(raw)
    return raw


def _missing_prerequisites(config: Config, has_eval: bool) -> Iterator[str]:
    """Checks that depend on the caller. They are outside the schema, so a checkpoint's config always validates."""
    settings, has_eval = config.eval, has_eval or config.data.eval is not None
    on_training_loss = all(rule.metric == TRAIN_LOSS for rule in settings.best.values())
    alternatives = {"best": settings.tasks or on_training_loss, "train_rows": None, "scores": config.data.test}
    alternatives |= dict.fromkeys(("micro_batch_tokens", "micro_batch_rows"), config.data.test)
    for key, alternative in alternatives.items():
        if getattr(settings, key) and not has_eval and not alternative:
            yield f"eval.{key} needs data.eval"
    if settings.at_start and not (has_eval or settings.prompts or settings.tasks):
        yield "eval.at_start needs data.eval or eval.prompts or eval.tasks"
    if settings.max_new_tokens != type(settings)().max_new_tokens and settings.prompts and not settings.scores:
        yield "eval.max_new_tokens is for eval.scores; eval.sample_tokens limits the answers to eval.prompts"
    for name in (name for name in config.callbacks if name not in REGISTERED["callback"]):
        hint = did_you_mean(name, REGISTERED["callback"]) or "; list the module that does so under plugins"
        yield f"callbacks.{name}: nothing has registered that name{hint}"


def to_yaml(config: Config) -> str:
    content = config.model_dump(mode="json")
    data = content["data"]
    stages = [(stage, "train") for stage in data["stages"] or ()]
    for section, key in [(data, "train"), (data, "eval"), (data, "test"), *stages]:
        if isinstance(section[key], list):
            sources = [{name: value for name, value in source.items() if value is not None} for source in section[key]]
            section[key] = sources[0]["path"] if [*map(list, sources)] == [["path"]] else sources
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def _apply_overrides(raw: dict[str, Any], overrides: Sequence[str]) -> None:
    seen: dict[tuple[str, ...], Any] = {}
    for override in overrides:
        parts, value = read_override(override)
        key = tuple(parts)
        if seen.get(key, value) != value:
            log.warning("%s is given twice on the command line; the last one counts: %s", ".".join(key), override)
        seen[key] = value
        section = raw
        for depth, part in enumerate(parts[:-1], start=1):
            if section.get(part) is None:
                section[part] = {}
            section = section[part]
            if not isinstance(section, dict):
                raise InputError(f"{override}: {'.'.join(parts[:depth])} is a value, and has no keys to set")
        section[parts[-1]] = resolve_paths(value, key, Path.cwd())


def _is_missing(raw: Any, key: str) -> bool:
    if key == "data.train" and not _is_missing(raw, "data.stages"):
        return False
    for part in key.split("."):
        raw = raw.get(part) if isinstance(raw, dict) else None
    return raw is None


def resolve_paths(value: Any, key: tuple[str, ...], folder: Path) -> Any:
    """Copy `value`, the config's entry at `key`, with its relative paths resolved against `folder`."""
    if isinstance(value, Mapping):
        return {name: resolve_paths(item, (*key, name), folder) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [resolve_paths(item, key, folder) for item in value]
    if value is None and len(key) == 1 and key[0] not in ("output", "seed"):
        return [] if key == ("plugins",) else {}  # a section whose keys are all commented out
    if isinstance(value, os.PathLike) or (key in (("output",), ("resume", "run")) and type(value) is int):
        value = str(value)
    if not isinstance(value, str) or not value or "://" in value or (key, value) in _BUILT_IN:
        return value
    path = os.path.abspath(folder / os.path.expanduser(value))
    if key == ("plugins",) and value.endswith(".py"):
        return path
    if key[:2] == ("eval", "tasks") and value.endswith((".yaml", ".yml")):
        return path
    if key[:2] in _FUNCTIONS and key[-1] not in ("model", "name") and value.rpartition(":")[0].endswith(".py"):
        return path
    is_path_or_id = key in _PATHS_OR_IDS or (key[:2] in _FUNCTIONS and key[-1] == "model")
    if key in _PATHS or (is_path_or_id and (value[0] in ".~" or os.path.exists(path))):
        return path
    return value
