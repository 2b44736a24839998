"""A config's list of scorers, applied to a model's answers."""

import hashlib
import inspect
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from statistics import fmean
from typing import Any, NamedTuple

from samestep.config.schema.run import Timeout
from samestep.config.schema.scoring import BUILT_IN_SCORERS, Scorer
from samestep.data.prompts import Prompt
from samestep.data.randomness import preserved_rng, seed_host
from samestep.distributed import World
from samestep.errors import InputError, RunError, first_line
from samestep.schedule import derive_seed
from samestep.scoring import builtin
from samestep.scoring.function import Answer, FunctionScorer, checked, describe, import_function
from samestep.scoring.reward_model import RewardModel
from samestep.user_calls import Call, is_async, wait_for

log = logging.getLogger(__name__)


class Scores(dict[str, list[float | None]]):
    """By scorer, a value for each answer. None means that the scorer does not apply to it."""

    #: What the functions gave to `log_metric`, as fields of a record, and to `log_extra`, for each answer.
    metrics: Mapping[str, float] = {}
    columns: Mapping[str, list[str]] = {}

    def notes_on(self, index: int) -> dict[str, str]:
        return {column: values[index] for column, values in self.columns.items()}


class Position(NamedTuple):
    """How far the run had come when the model wrote the answers."""

    step: int = 0  # steps done
    total_steps: int = 1
    epoch: int = 0  # completed epochs
    in_step: bool = False  # False in an evaluation

    def as_trainer_state(self) -> Any:
        from transformers import TrainerState  # It takes long to import.

        return TrainerState(global_step=self.step, max_steps=self.total_steps, epoch=float(self.epoch))


_START = Position()


class Scorers:
    """Functions run on rank 0 and get all answers in one call, so their results cannot depend on the layout."""

    def __init__(self, specs: Sequence[Scorer], timeout: Timeout | None = None, seed: int = 0) -> None:
        self._timeout, self._seed = timeout or Timeout(), seed
        self.specs = {spec.field: spec for spec in specs}
        targets = {name: spec.scorer for name, spec in self.specs.items() if spec.scorer}
        self._built_in = {name: target for name, target in targets.items() if target in BUILT_IN_SCORERS}
        if "math" in self._built_in.values():
            if find_spec("math_verify") is None:
                raise InputError("the scorer math needs a package: pip install math-verify")
            builtin.math("x", "1")  # Loading its parser must not count toward the first answer's time limit.
        self._functions = {
            name: FunctionScorer(name, import_function(target))
            for name, target in targets.items()
            if name not in self._built_in
        }
        self._models: dict[str, RewardModel] = {}

    @property
    def need_references(self) -> bool:
        """Whether it is known that no scorer applies to a record without a reference."""
        return all(spec.scorer in builtin.COMPARING for spec in self.specs.values())

    def load_models(self, world: World) -> None:
        """Every rank calls this before `check` and `score`."""
        for name, spec in self.specs.items():
            if spec.model:
                with preserved_rng():
                    self._models[name] = world.on_all_ranks(partial(RewardModel, spec.model, world.device))

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse prompts that a scorer cannot take, whatever the answers will be."""
        for function in self._functions.values():
            function.check(prompts)
        for model in self._models.values():
            for prompt in prompts:
                model.encode(Answer(prompt, "", []))

    def fingerprint(self, name: str) -> str:
        """Changes with the scorer, and with the source of its function."""
        spec = self.specs[name]
        source = spec.model or str(spec.scorer).rpartition(":")[2]
        with suppress(KeyError, OSError, TypeError):
            source = inspect.getsource(self._functions[name].function)
        return hashlib.sha256(source.encode()).hexdigest()[:16]

    def score(self, answers: Sequence[Answer], world: World, position: Position = _START) -> Scores:
        """Every rank passes the same answers and gets all scores, or the same error.

        The answers of a group are next to each other, and have the same `Prompt` object.
        """
        with preserved_rng():
            scores = world.on_rank0(partial(self._call_functions, answers, position))
        for name, model in self._models.items():
            scores[name] = checked(name, model(answers, world), answers)
        scores.update({name: scores.pop(name) for name in self.specs})  # in the config's order
        return scores

    def weighted(self, scores: Scores) -> list[float | None]:
        """Each answer's weighted sum over the scorers that apply to it."""
        weights = [self.specs[name].weight for name in scores]
        rows = (zip(weights, values, strict=True) for values in zip(*scores.values(), strict=True))
        terms = ([weight * value for weight, value in row if value is not None] for row in rows)
        return [sum(row) if row else None for row in terms]

    def _call_functions(self, answers: Sequence[Answer], position: Position) -> Scores:
        """Async functions start first, so that they run beside the others."""
        scores, metrics, columns = Scores(), defaultdict[str, list[float]](list), defaultdict[str, list[str]](list)
        others: dict[str, Any] = {
            "log_metric": lambda name, value: metrics[str(name)].append(float(value)),
            "log_extra": lambda column, values: columns[str(column)].extend(map(str, values)),
        }
        if any("trainer_state" in scorer.other_arguments for scorer in self._functions.values()):
            others["trainer_state"] = position.as_trainer_state()
        seed_host(derive_seed(self._seed, "score", position.step))  # A function's random numbers survive a resume.
        functions = sorted(self._functions.values(), key=lambda scorer: not is_async(scorer.function))
        seconds = self._timeout.scorer_seconds(in_step=position.in_step)
        calls = {scorer: scorer.start(answers, others, seconds) for scorer in functions}
        for name, kind in self._built_in.items():
            scores[name] = checked(name, [_built_in_score(kind, answer) for answer in answers], answers)
        wait_for(list(calls.values()))
        # A function that hangs can hold up the async ones, so those are the last to be blamed.
        for scorer in sorted(calls, key=lambda scorer: (is_async(scorer.function), calls[scorer].was_held_up)):
            scores[scorer.name] = scorer.values(calls[scorer], answers, others)
        for column, values in columns.items():
            if len(values) != len(answers):
                raise RunError(f"a scorer gave log_extra {len(values)} values of {column} for {describe(answers)}")
        scores.metrics = {f"scorer/{name}": fmean(metrics[name]) for name in sorted(metrics)}
        scores.columns = dict(columns)
        return scores


def _built_in_score(kind: str, answer: Answer) -> bool | None:
    """Only `math` can take long, as on a tower of powers. The model wrote that, so it is a wrong answer."""
    work = partial(builtin.score, kind, answer.text, answer.prompt.reference)
    if kind != "math":
        return work()
    call = Call(work, builtin.MATH_SECONDS, f"the scorer math, given {describe([answer])},")
    if call.timed_out:
        log.warning(f"The scorer math gives 0 to {describe([answer])}, which takes over {call.seconds:g} s to compare")
        return False
    if call.error:
        raise RunError(f"the scorer math failed for {describe([answer])}: {first_line(call.error)}") from call.error
    return call.value
