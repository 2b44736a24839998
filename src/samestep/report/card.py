"""The model card, an export's README.md: its base model, recipe and metrics."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from samestep.config.schema.audio import Audio
from samestep.config.schema.objective import without_unused_keys
from samestep.config.schema.sampling import Sampling
from samestep.config.schema.training import BITWISE_KEYS
from samestep.report.settings import public
from samestep.storage import Place
from samestep.version import installed_version

log = logging.getLogger(__name__)

NAME, BESIDE = "README.md", "README.samestep.md"
_RECIPE = ("seed", "model", "data", "objective", "sampling", "train", "optimizer", "schedule")
_SHOWN_LABELS = 100
_PATH_KEYS = ("name", "tokenizer", "chat_template", "path", "dataset", "run", "teacher")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TRAIN_STEP = re.compile(rb'\{"kind": "train", "step": (\d+),')
_CHECKSUM_LINE = "<!-- A later export replaces this card, unless it was edited. {} -->\n"
_LOADING_A_SCORE_HEAD = (
    "`pipeline` cannot load this adapter with its labels. Merge it with `samestep export RUN --to DIR --merge`, and "
    'use `pipeline("text-classification", DIR)`. Without the run folder, give `pipeline` this folder as `tokenizer`, '
    "and as its model `AutoModelForSequenceClassification.from_pretrained(FOLDER, "
    'config=AutoConfig.from_pretrained("FOLDER/classifier_config.json"))`.'
)


def write(metadata: Mapping[str, Any], run: Place, folder: Path, to: Place, task: str | None = None) -> None:
    """Writes the card into `folder`, an export that will be moved to `to`. `task` is the Hub's `pipeline_tag`."""
    adapter = (folder / "adapter_config.json").exists()
    library = "peft" if adapter else "transformers" if (folder / "config.json").exists() else None
    text = "\n".join(_lines(metadata, _last_records(run, metadata["state"]["step"]), library, task)) + "\n\n"
    (folder / NAME).write_bytes(_with_checksum(text.encode(errors="backslashreplace")))
    keep_edited_card(folder, to)


def keep_edited_card(folder: Path, to: Place) -> None:
    """Renames the new card in `folder` if `to` has a README.md that someone wrote or edited."""
    if (folder / NAME).exists() and (to / NAME).exists():
        with (to / NAME).open("rb") as stream:
            existing = stream.read()
        if existing != _with_checksum(existing.rpartition(b"<!--")[0]):
            log.warning(f"{to / NAME} was written or edited by hand, so it is kept. The new model card is {BESIDE}")
            (folder / NAME).rename(folder / BESIDE)


def _with_checksum(content: bytes) -> bytes:
    return content + _CHECKSUM_LINE.format(hashlib.sha256(content).hexdigest()[:16]).encode()


def _last_records(run: Place, step: int) -> list[dict[str, Any]]:
    """Returns the last record of each evaluation set and of training, up to `step`."""
    last_train, sets = b"", {}
    with suppress(FileNotFoundError), (run / "metrics.jsonl").open("rb") as stream:
        for line in stream:
            if (train := _TRAIN_STEP.match(line)) and line.endswith(b"\n"):  # most lines are these, so skip parsing
                if int(train[1]) > step:
                    break
                last_train = line
            elif (record := _parsed(line)).get("kind") == "eval" and record["step"] <= step:
                sets[str(record.get("set"))] = record
    return [record for record in (*sets.values(), _parsed(last_train)) if record]


def _parsed(line: bytes) -> dict[str, Any]:
    with suppress(ValueError):  # a job may be writing it
        if isinstance(record := json.loads(line), dict) and isinstance(record.get("step"), int):
            return record
    return {}


def _recipe(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the recipe without credentials, local folders, and the keys that do not apply to this run."""
    recipe = _without_folders(public({key: config[key] for key in _RECIPE if key in config}))
    for key in ("cross_check_every",) if recipe["train"].get("bitwise") else ("bitwise", *BITWISE_KEYS):
        recipe["train"].pop(key, None)
    if recipe["data"].get("audio") == Audio().model_dump(mode="json"):
        del recipe["data"]["audio"]
    if recipe.get("sampling") == Sampling().model_dump(mode="json"):
        del recipe["sampling"]
    return recipe | {"objective": without_unused_keys(recipe["objective"])}


def _without_folders(value: Any, key: str = "") -> Any:
    """Keeps only the last part of each local path, since the rest reveals the user's name and folders."""
    if isinstance(value, dict):
        return {name: _without_folders(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item, key) for item in value]
    if isinstance(value, str) and (path := Path(value.removeprefix("file://"))).is_absolute():
        return path.name if key in _PATH_KEYS or len(path.parts) > 2 else value  # text may begin with a slash too
    return value


def _hub_datasets(data: Mapping[str, Any]) -> list[str]:
    sources = [source for stage in data.get("stages") or [data] for source in stage.get("train") or ()]
    names = (source.get("dataset") or "" for source in sources)
    return [name for name in dict.fromkeys(names) if "/" in name and _HUB_ID.fullmatch(name)]


def _lines(
    metadata: Mapping[str, Any], records: list[dict[str, Any]], library: str | None, task: str | None
) -> Iterator[str]:
    state, recipe, is_custom = metadata["state"], _recipe(metadata["config"]), metadata.get("own_model")
    loaded, model = metadata.get("base_model") or {}, metadata["config"]["model"]
    resolved = metadata.get("model_source") or {"base": model["name"], "adapter": None}
    source = loaded.get("name") if is_custom else resolved["base"]
    pretrained = source and (loaded["pretrained"] if is_custom else model["init"] == "pretrained")
    if given := resolved.get("loaded"):
        source, pretrained, is_custom = given["origin"], given["pretrained"], True
    name, repository = _without_folders(source, "name"), str(source).partition("@")[0]
    header = {
        "library_name": library,
        "pipeline_tag": task,
        "base_model": repository if pretrained and _HUB_ID.fullmatch(repository) else None,
        "datasets": _hub_datasets(metadata["config"]["data"]) or None,
    }
    yield f"---\n{yaml.safe_dump(_without_nulls(header) | {'tags': ['samestep']})}---\n"
    yield "# A LoRA adapter\n" if library == "peft" else "# A trained model\n"
    yield "| | |\n| --- | --- |"
    if is_custom and not source:
        yield "| Base model | A module that was given to `samestep.Trainer` |"
    else:
        yield f"| Base model | {'' if pretrained else 'Random weights, with the shape of '}{_code(name)} |"
    if resolved["adapter"] and not given:
        yield f"| Started from the adapter | {_code(_without_folders(resolved['adapter'], 'name'))} |"
    if started := metadata["config"].get("resume", {}).get("run"):
        yield f"| Started from the run | {_code(_without_folders(public(started), 'run'))} |"
    if head := metadata.get("score_head"):
        names = [*map(_code, head["names"][:_SHOWN_LABELS]), *["and more"] * (len(head["names"]) > _SHOWN_LABELS)]
        yield f"| Outputs | {head['problem_type']}: {', '.join(names)} |"
    yield f"| Step | {state['step']:,} of {state['total_steps']:,}, with {state['skipped_steps']:,} skipped |"
    yield f"| Trained on | {state['rows']:,} rows" + (f", {state['tokens']:,} tokens |" if state["tokens"] else " |")
    yield f"| Precision | {metadata['precision']} |"
    if weights_hash := metadata.get("weights_hash"):
        yield f"| Hash of the checkpoint's weights | {_code(weights_hash)} |"
    if bitwise := metadata.get("bitwise"):
        yield f"| Bitwise on | {_code('; '.join(f'{key} {value}' for key, value in bitwise['environment'].items()))} |"
    yield f"| Exported by | samestep {installed_version()} |"

    if head and library == "peft":
        yield f"\n## Loading\n\n{_LOADING_A_SCORE_HEAD}"

    yield "\n## Metrics\n"
    if not records:
        yield "The run folder has no records up to this step."
    else:
        yield "The latest values up to this step. Training metrics are those of one batch, before its update.\n"
        yield "| Set | Step | Metric | Value |\n| --- | --- | --- | --- |"
    for record in records:
        training = record["kind"] == "train"
        for metric in ("loss", "accuracy", "reward", "reward_accuracy") if training else record:
            if metric not in ("step", "eval_s") and isinstance(value := record.get(metric), int | float):
                shown = f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
                where = "training" if training else _code(_without_folders(record.get("set")))
                yield f"| {where} | {record['step']:,} | {_code(metric)} | {shown} |"

    yield "\n## Fingerprints\n"
    yield "Equal fingerprints mean equal inputs. Sources are in the recipe's order, and `|` separates stages.\n"
    yield "| Input | Fingerprint |\n| --- | --- |"
    yield from (f"| {_code(subject)} | {_code(value)} |" for subject, value in metadata["fingerprints"].items())

    yield "\n## Recipe\n"
    recipe_yaml = yaml.safe_dump(_without_nulls(recipe), sort_keys=False, allow_unicode=True, width=120)
    yield f"{_fence(recipe_yaml, 3)}yaml\n{recipe_yaml}{_fence(recipe_yaml, 3)}"
    if (changed := metadata.get("origin", {}).get("step")) and changed < state["step"]:
        yield f"\nThis recipe took effect after step {changed:,}. Earlier steps used a different one."
    if state.get("steered"):
        yield f"\nChanged during the run: {_code(json.dumps(state['steered']), in_table=False)}"


def _without_nulls(value: Any, key: str = "") -> Any:
    """Drops null values, except where null differs from the default."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict) or key == "overrides":
        return value
    null_is_a_choice = ("clip", "max_skipped_steps")
    return {
        name: _without_nulls(item, name) for name, item in value.items() if item is not None or name in null_is_a_choice
    }


def _fence(text: str, minimum: int) -> str:
    return "`" * max([minimum, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(value: object, in_table: bool = True) -> str:
    """Returns a Markdown code span that shows the value literally."""
    text = "".join(item if item.isprintable() else ascii(item)[1:-1] for item in str(value))
    text = text.replace("|", r"\|") if in_table else text
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text or not text else f"`{text}`"
