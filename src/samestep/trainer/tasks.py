"""`eval.tasks`: lm-eval's tasks, on the model that is being trained.

lm-eval runs on rank 0 alone, as a single process. Each time it asks the model for something, rank 0 sends that request
to the other ranks, and all compute it together on the run's layout. Tokenization follows lm-eval's own `HFLM`.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

import lm_eval
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from samestep.config.schema.scoring import Task
from samestep.data.randomness import preserved_rng, seed_host
from samestep.distributed import World
from samestep.engine.likelihood import loglikelihoods
from samestep.errors import InputError, RunError, first_line
from samestep.modalities.base import Modality
from samestep.models.architecture import position_limit
from samestep.trainer.build import Setup
from samestep.types import GenerationRequest, Sampling

log = logging.getLogger(__name__)

_SEED = 1234  # lm-eval's default, which decides the few-shot examples
_DEFAULT_POSITIONS, _DEFAULT_NEW_TOKENS = 2048, 256
_SAMPLING_KEYS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}


class Tasks:
    """Every rank makes every call."""

    def __init__(self, modality: Modality, world: World) -> None:
        if modality.model.tokenizer is None:
            raise InputError("eval.tasks needs a tokenizer; set model.tokenizer")
        self._modality, self._world = modality, world
        self._loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}}
        #: For each task and group, the names of its metrics.
        self.metrics: dict[str, list[str]] = world.on_rank0(self._load)

    def evaluate(self, setup: Setup, between: Callable[[], None]) -> dict[str, dict[str, float]]:
        """The metrics by task and group. One that belongs to a filter is called METRIC/FILTER."""
        model = _LiveModel(setup, between)
        if self._world.rank > 0:
            while (message := self._world.on_rank0(tuple[Any, ...]))[0] != "done":
                model.compute(*message)
            outcome = message[1]
        else:
            try:
                outcome = self._run(model)
            except Exception as error:
                if model.is_computing:  # The other ranks are not waiting for a message.
                    raise
                outcome = RunError(f"eval.tasks: lm-eval failed: {type(error).__name__}: {first_line(error)}")
            self._world.on_rank0(lambda: ("done", outcome))
        if isinstance(outcome, RunError):
            raise outcome
        return outcome

    def _load(self) -> dict[str, list[str]]:
        specs = self._modality.config.eval.tasks
        with _isolated():
            # Indexing the built-in tasks reads thousands of files.
            manager = TaskManager(include_defaults=not all(spec.task.endswith((".yaml", ".yml")) for spec in specs))
            for spec in specs:
                self._add(manager, spec)
        metrics = {name: list(task.aggregation()) for name, task in self._loaded["tasks"].items()}
        for name, group in self._loaded["groups"].items():
            if group.aggregate_metric_list:
                metrics[name] = [entry.metric for entry in group.aggregate_metric_list]
        return metrics

    def _add(self, manager: Any, spec: Task) -> None:
        try:
            loaded = manager.load([spec.task])
        except Exception as error:  # A task runs its own code, and downloads its data.
            raise InputError(f"eval.tasks: lm-eval cannot load {spec.task}: {first_line(error)}") from None
        for name, task in loaded["tasks"].items():
            if name in self._loaded["tasks"]:
                raise InputError(f"eval.tasks has the task {name} twice")
            if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                raise InputError(f"eval.tasks: {name} executes the model's answers, or needs images or audio")
            settings = normalize_gen_kwargs(task.get_config("generation_kwargs") or {})
            if task.get_config("output_type") == "generate_until" and (unknown := settings.keys() - _SAMPLING_KEYS):
                raise InputError(f"eval.tasks: {name} generates with {min(unknown)}, which samestep does not support")
            shots = task.get_config("num_fewshot") if spec.num_fewshot is None else spec.num_fewshot
            task.set_config(key="num_fewshot", value=shots or 0)
        for kind in self._loaded:
            self._loaded[kind] |= loaded[kind]

    def _run(self, model: "_LiveModel") -> dict[str, dict[str, float]]:
        with _isolated():
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(seed=_SEED)
            limit = self._modality.config.eval.max_rows
            results = lm_eval.evaluate(model, self._loaded, limit=limit, bootstrap_iters=0, log_samples=False)[
                "results"
            ]
        return {
            name: {
                key.removesuffix(",none").replace(",", "/"): float(value)
                for key, value in results[name].items()
                if "," in key and "_stderr," not in key and not isinstance(value, str)
            }
            for name in self.metrics
        }


@contextmanager
def _isolated() -> Iterator[None]:
    """Tasks draw from the global random generators, and some print, where `samestep eval` has its records."""
    with preserved_rng(), redirect_stdout(sys.stderr):
        seed_host(_SEED)
        yield


class _LiveModel(TemplateLM):
    def __init__(self, setup: Setup, between: Callable[[], None]) -> None:
        super().__init__()
        self._setup, self._between, self.is_computing = setup, between, False
        self.tokenizer: Any = setup.modality.model.tokenizer
        architecture = setup.modality.model.architecture
        self._positions = architecture.positions or _DEFAULT_POSITIONS
        # A document's last token is an input too, and a model with learned positions needs a place for it.
        self._window = self._positions - bool(position_limit(architecture.config))

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        """The tokenizer adds its BOS token, unless the text has one."""
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **options: Any) -> list[tuple[float, bool]]:
        if any(len(continuation) > self._window for *_, continuation in requests):
            raise ValueError(f"a continuation is longer than the model's {self._positions} positions")
        pairs = [(context, self._window + 1 - len(rest)) for _, context, rest in requests]
        contexts = self._cut_on_the_left(pairs)
        return self._on_all_ranks([(c, r[2]) for c, r in zip(contexts, requests, strict=True)])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        def windows(text: str) -> list[Any]:
            overlapping = utils.get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._window, 1)
            return list(map(utils.make_disjoint_window, overlapping))

        by_text = [windows(*request.args) for request in requests]
        results = iter(self._on_all_ranks([window for text in by_text for window in text]))
        return [sum(next(results)[0] for _ in text) for text in by_text]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        groups: dict[Sampling, list[int]] = {}
        for index, request in enumerate(requests):
            options = normalize_gen_kwargs(request.args[1], _DEFAULT_NEW_TOKENS)
            if options["max_gen_toks"] >= self._positions:
                raise ValueError(
                    f"{request.task_name} generates more tokens than the model's {self._positions} positions"
                )
            temperature, stops = options.get("temperature", 0.0), tuple(filter(None, options["until"]))
            sampling = Sampling(options["max_gen_toks"], temperature, options.get("top_p", 1.0), stop_strings=stops)
            groups.setdefault(sampling, []).append(index)
        texts: dict[int, str] = {}
        for sampling, indices in groups.items():
            room = self._positions - sampling.max_new_tokens
            contexts = [self.tok_encode(requests[index].args[0]) or [self.prefix_token_id] for index in indices]
            prompts = map(GenerationRequest, self._cut_on_the_left([(ids, room) for ids in contexts]), indices)
            texts |= zip(indices, self._on_all_ranks(list(prompts), sampling), strict=True)
        return [texts[index] for index in range(len(requests))]

    def compute(self, requests: list[Any], sampling: Sampling | None = None) -> list[Any]:
        """Generate, or without `sampling` compute log-likelihoods. Every rank passes the same arguments."""
        engine, modality = self._setup.engine, self._setup.modality
        if sampling is None:
            return loglikelihoods(engine, requests, self._between)
        stops = modality.sampling(replace(modality.prompt_format(self._setup.checkpoint), plain_text=True)).stop_tokens
        special = {self.tokenizer.get_added_vocab().get(text) for text in sampling.stop_strings}
        decode = partial(self.tokenizer.decode, skip_special_tokens=True)
        sampling = replace(sampling, stop_tokens=stops | (special - {None}), decode=decode)
        return [sampling.text(first) for (first,) in engine.generate(requests, sampling, self._between)]

    def _on_all_ranks(self, *message: Any) -> list[Any]:
        self.is_computing = True
        self._setup.engine.world.on_rank0(lambda: message)
        results = self.compute(*message)
        self.is_computing = False
        return results

    def _cut_on_the_left(self, contexts_and_limits: list[tuple[list[int], int]]) -> list[list[int]]:
        if count := sum(len(context) > limit for context, limit in contexts_and_limits):
            log.warning(f"eval.tasks: {count:,} contexts lose their beginning to fit in {self._positions} positions")
        return [context[-limit:] for context, limit in contexts_and_limits]
