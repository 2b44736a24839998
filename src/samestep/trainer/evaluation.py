"""Evaluating the model on the held-out sets, and turning the results into records."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from samestep.metrics import strict
from samestep.modalities.base import Modality
from samestep.trainer.build import Setup
from samestep.types import TRAIN_SAMPLE, Record, StepData


def evaluate(setup: Setup, split: str, step: int, between: Callable[[], None]) -> list[Record]:
    """The records of "eval" or "test". Every rank calls `between` before each group of micro-batches."""
    settings, sets = setup.modality.config.eval, _evaluate_sets(setup, split, between)
    if split == "eval" and settings.train_rows:
        (sample,) = _evaluate_sets(setup, "train", between).values()
        sets = {name: values | {"gap": values["loss"] - sample["loss"]} for name, values in sets.items()}
        sets[TRAIN_SAMPLE] = sample
    records = [strict({"kind": "eval", "step": step, "set": name, **values}) for name, values in sets.items()]
    if split == "eval" and settings.prompts:
        pairs = zip(settings.prompts, setup.modality.samples(setup.engine, setup.checkpoint, between), strict=True)
        records += [{"kind": "sample", "step": step, "prompt": prompt, "text": text} for prompt, text in pairs]
    return records


def fingerprint_sets(modality: Modality) -> dict[str, str]:
    """For each evaluation set, a hash of all that decides its metrics apart from the weights and the layout."""
    config = modality.config
    contents = {name: [content, config.eval.max_rows] for name, content in modality.evaluation_contents().items()}
    if config.eval.train_rows:
        contents[TRAIN_SAMPLE] = [modality.fingerprints(), config.eval.train_rows]
    # Defaults are left out, so that adding a config key changes no stored fingerprint.
    keys: dict[str, Any] = {"objective": True, "data": {"audio", "overlong"}}
    settings = config.model_dump(mode="json", include=keys, exclude_defaults=True)
    texts = {name: json.dumps([content, settings], sort_keys=True) for name, content in contents.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}


def _evaluate_sets(setup: Setup, split: str, between: Callable[[], None]) -> dict[str, dict[str, float]]:
    def announced(steps: Iterator[StepData]) -> Iterator[StepData]:
        for data in steps:
            between()
            yield data

    modality, engine, results = setup.modality, setup.engine, {}
    for name, feed in modality.evaluation_feeds(split, engine.loader.batching).items():
        with closing(engine.loader.steps(feed)) as steps:
            results[name] = engine.evaluate(announced(steps), setup.eval_objective)
        results[name] |= modality.set_metrics(engine, split, name, engine.loader.batching, between)
    return results
