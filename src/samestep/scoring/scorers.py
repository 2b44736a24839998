"""A config's list of scorers, applied to a model's answers."""

import hashlib
import inspect
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

from samestep.config.schema.scoring import BUILT_IN_SCORERS, Scorer
from samestep.data.prompts import Prompt
from samestep.data.randomness import preserved_rng
from samestep.distributed import World
from samestep.errors import InputError
from samestep.scoring import builtin
from samestep.scoring.function import Answer, FunctionScorer, checked, import_function
from samestep.scoring.reward_model import RewardModel

#: By scorer, a value for each answer. None means that the scorer does not apply to it.
Scores = dict[str, list[float | None]]


class Scorers:
    """Functions run on rank 0 and get all answers in one call, so their results cannot depend on the layout."""

    def __init__(self, specs: Sequence[Scorer]) -> None:
        self.specs = {spec.field: spec for spec in specs}
        targets = {name: spec.scorer for name, spec in self.specs.items() if spec.scorer}
        self._built_in = {name: target for name, target in targets.items() if target in BUILT_IN_SCORERS}
        if "math" in self._built_in.values() and find_spec("math_verify") is None:
            raise InputError("the scorer math needs a package: pip install math-verify")
        self._functions = {
            name: FunctionScorer(name, import_function(target))
            for name, target in targets.items()
            if name not in self._built_in
        }
        self._models: dict[str, RewardModel] = {}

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
                model.encode(prompt, "")

    def fingerprint(self, name: str) -> str:
        """Changes with the scorer, and with the source of its function."""
        spec = self.specs[name]
        source = spec.model or str(spec.scorer).rpartition(":")[2]
        with suppress(KeyError, OSError, TypeError):
            source = inspect.getsource(self._functions[name].function)
        return hashlib.sha256(source.encode()).hexdigest()[:16]

    def score(self, answers: Sequence[Answer], world: World) -> Scores:
        """Every rank passes the same answers and gets all scores, or the same error."""
        with preserved_rng():
            scores = world.on_rank0(partial(self._call_functions, answers))
        local = answers[world.rank :: world.size]
        for name, model in self._models.items():
            work = partial(model, [answer.prompt for answer in local], [answer.text for answer in local])
            by_rank = world.all_gather(world.on_all_ranks(work))
            values = [by_rank[index % world.size][index // world.size] for index in range(len(answers))]
            scores[name] = checked(name, values, answers)
        return {name: scores[name] for name in self.specs}

    def weighted(self, scores: Scores) -> list[float | None]:
        """Each answer's weighted sum over the scorers that apply to it."""
        weights = [self.specs[name].weight for name in scores]
        rows = (zip(weights, values, strict=True) for values in zip(*scores.values(), strict=True))
        terms = ([weight * value for weight, value in row if value is not None] for row in rows)
        return [sum(row) if row else None for row in terms]

    def _call_functions(self, answers: Sequence[Answer]) -> Scores:
        """Async functions run side by side, and beside the others."""
        pool = ThreadPoolExecutor(max(1, len(self._functions)))
        try:
            running = {name: pool.submit(f, answers) for name, f in self._functions.items() if f.is_async}
            scores = {name: f(answers) for name, f in self._functions.items() if name not in running}
            for name, kind in self._built_in.items():
                values = [builtin.score(kind, answer.text, answer.prompt.reference) for answer in answers]
                scores[name] = checked(name, values, answers)
            return scores | {name: future.result() for name, future in running.items()}
        finally:
            pool.shutdown(wait=False)
