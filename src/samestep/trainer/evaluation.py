"""Evaluating the model on the held-out sets, and turning the results into records."""

from collections.abc import Callable, Iterator
from contextlib import closing

from samestep.metrics import strict
from samestep.modalities.base import TRAIN_SAMPLE
from samestep.trainer.build import Setup
from samestep.types import Record, StepData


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


def _evaluate_sets(setup: Setup, split: str, between: Callable[[], None]) -> dict[str, dict[str, float]]:
    def announced(steps: Iterator[StepData]) -> Iterator[StepData]:
        for data in steps:
            between()
            yield data

    modality, engine, results = setup.modality, setup.engine, {}
    for name, feed in modality.evaluation_feeds(split, engine.loader.batching).items():
        with closing(engine.loader.steps(feed)) as steps:
            results[name] = engine.evaluate(announced(steps), setup.eval_objective, modality.batch_metrics)
        results[name] |= modality.set_metrics(engine, split, name, engine.loader.batching, between)
    return results
