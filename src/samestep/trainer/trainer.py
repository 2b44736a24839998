"""The public Trainer."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn

from samestep import null_gpu, storage
from samestep.callbacks.base import State
from samestep.callbacks.watchdog import Watchdog, start_seconds
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.store import Checkpoint
from samestep.config import Config, schema
from samestep.config.load import ConfigLike, load_config
from samestep.console import Messages, messages
from samestep.distributed import World, rank_and_world_size
from samestep.engine import hardware
from samestep.errors import InputError
from samestep.export.publish import publish_export
from samestep.modalities.base import Modality
from samestep.modalities.custom import UserComponents
from samestep.modalities.model_source import with_model_source
from samestep.modalities.model_spec import model_of
from samestep.models.tokenizer import read_tokenizer
from samestep.scoring.scorers import Position
from samestep.storage import Place
from samestep.trainer import answering, arguments, given_config, given_model, given_rewards, resume
from samestep.trainer.build import build, choose_modality
from samestep.trainer.evaluation import Evaluator
from samestep.trainer.given_data import items_of
from samestep.trainer.given_files import with_tokenizer, write_tokenizer_files
from samestep.trainer.loading import load, load_initial
from samestep.trainer.loop import Limits
from samestep.trainer.predictions import CONFUSIONS
from samestep.trainer.replay import Replay, replay
from samestep.trainer.run import Run
from samestep.trainer.verify import Verdict, verify
from samestep.types import Record

log = logging.getLogger(__name__)


class Trainer:
    """A run. Its state is its folder: every method starts from the newest checkpoint there.

    `config` is a path, a dict, a `Config`, or the `TrainingArguments` of transformers or TRL. Under torchrun, every
    rank makes the same calls. docs/python.md has the other arguments.
    """

    def __init__(
        self,
        config: ConfigLike | Any,
        *,
        model: nn.Module | str | None = None,
        tokenizer: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
        collate: Callable[[list[Any]], Any] | None = None,
        loss: Callable[[Any, Any], Any] | None = None,
        count: Callable[[Any], Any] | None = None,
        metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None,
        rewards: Any = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        with messages(is_rank0=rank_and_world_size()[0] == 0):
            name, module = (model, None) if isinstance(model, str | os.PathLike) else (None, model)
            given = arguments.components_of(
                module, train_data, eval_data, collate=collate, loss=loss, count=count, metrics=metrics
            )
            weights = getattr(config, "reward_weights", None)  # of TRL's GRPOConfig
            config, overrides = given_config.as_config(config, given), given_config.overrides(name)
            config = load_config(config, overrides, ["model.name"] * (model is None), has_eval=bool(given.sets))
            self._rewards: given_rewards.Functions = {}
            if rewards is not None:
                settings, self._rewards = given_rewards.with_rewards(config, rewards, weights)
                config = load_config(settings, has_eval=bool(given.sets))
            self._callbacks, self._has_fitted = list(callbacks), False
            if tokenizer is not None and config.model.tokenizer:
                raise InputError("model.tokenizer and the argument tokenizer are both given; leave out one of them")
            self._tokenizer_files = None if tokenizer is None else write_tokenizer_files(tokenizer)
            parts = arguments.resolve(config, given, tokenizer is not None, bool(callbacks or config.callbacks))
        self.config, self._components, self._stream = parts.config, parts.own, parts.stream
        self._loaded = None if parts.model is None else given_model.GivenModel(parts.model)
        self._given_tokenizer = tokenizer
        self._plain_model: tuple[str, Any] | None = None  # with the digest of its checkpoint

    @property
    def model(self) -> Any:
        """The trained model: the one that was given, with peft's wrapper if the run added adapters.

        Otherwise the newest checkpoint is loaded, as transformers or peft loads its export.
        """
        if (given := self._loaded.trained if self._loaded else self._components.model) is not None:
            return given
        if (checkpoint := self._last_written()) is None:
            raise InputError("the run has no checkpoint yet, so there is no model; call fit first")
        if self._plain_model is None or self._plain_model[0] != checkpoint.digest:
            with self._call_scope():
                self._plain_model = checkpoint.digest, answering.plain_model(checkpoint, self._world())
        return self._plain_model[1]

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that goes with `model`, with any tokens and chat template that the run added."""
        if (checkpoint := self._last_written()) is None:
            return self._given_tokenizer
        return read_tokenizer(str(checkpoint.model_files.absolute()), self.config.model.trust_remote_code)

    def fit(
        self, *, stop_at: int | None = None, time_limit_s: float | None = None, accept_changes: bool = False
    ) -> State:
        """Start or resume the run, and export it to `output/model` once it is finished.

        `stop_at` and `time_limit_s` save and pause, without changing the schedule.
        """
        deadline, self._plain_model = None if time_limit_s is None else time.monotonic() + time_limit_s, None
        with self._call_scope() as console, ExitStack() as updating, ExitStack() as stack:
            run = self._open_run(console, accept_changes, stack)
            if self._has_fitted and (self._loaded or self._components.model is not None) and not run.start.checkpoint:
                log.warning(
                    "The last fit left no checkpoint, so this one starts from the model's weights as it left them"
                )
            self._has_fitted = True
            updating.enter_context(self._updating(run.config, run.checkpoint))
            stack.callback(run.free)
            return run.fit(Limits(stop_at, deadline))

    def evaluate(self) -> list[Record]:
        """Evaluate the newest checkpoint, or the initial model if there is none, and return the records."""
        if self.config.data.eval is None and not self._components.sets and not self.config.eval.tasks:
            raise InputError("data.eval is missing; set it like data.eval=held_out.jsonl")
        with self._call_scope():
            modality = self._modality(self.config)
            sets = modality.prepare(training=False)
            world, config = self._world(), modality.config
            if checkpoint := self._newest(world):
                resume.check_same_weights(modality, checkpoint, world)
            elif config.output is not None:
                log.warning(f"{config.output} has no checkpoint, so this evaluates the initial model")
            numerics = hardware.process_settings(world.device, config.layout, config.train)
            with self._updating(config, lambda: checkpoint), Watchdog(world, config.timeout) as watchdog, numerics:
                return _evaluate(modality, world, sets, checkpoint, watchdog)

    def generate(self, prompts: Any, *, max_new_tokens: int = 256, temperature: float = 0.0) -> Any:
        """The answers to a list of prompts, which are formatted as in training. A single text gets a single answer.

        A prompt is a text, a chat's messages, or a record, whose own last answer is held back.
        """
        if isinstance(prompts, str):
            return self.generate([prompts], max_new_tokens=max_new_tokens, temperature=temperature)[0]
        if max_new_tokens < 1 or temperature < 0:
            raise InputError("max_new_tokens should be at least 1, and temperature should not be negative")
        listed = [] if isinstance(prompts, list) and not prompts else list(items_of("prompts", prompts).dataset)
        with self._call_scope(), ExitStack() as stack:
            world, config = self._world(), self.config
            is_custom = self._components != UserComponents()  # whose layout keys are not those of generation
            layout = schema.Layout(device=config.layout.device) if is_custom else config.layout
            if checkpoint := self._newest(world):
                if self._loaded and self._loaded.holds(checkpoint):
                    stack.enter_context(self._loaded.updating(model_of(checkpoint).source.base, lambda: checkpoint))
                options: Any = {"layout": layout, "trust_remote_code": config.model.trust_remote_code}
                loaded = load(str(config.output), world, config.seed, **options)
            elif self._components.model is None:
                config = with_model_source(self._with_objects(config), may_resume=False)
                stack.enter_context(self._updating(config, lambda: None))
                loaded = load_initial(config.model_copy(update={"layout": layout}), world)
            else:
                raise InputError("the run has no checkpoint yet; call fit first")
            return answering.answers(loaded, listed, config.data.columns, max_new_tokens, temperature)

    def save(self) -> Place:
        """The path of a checkpoint of the run as it stands. `fit` leaves one; before it, one is written."""
        if checkpoint := self._newest(self._world()):
            return checkpoint.path
        with self._call_scope() as console, ExitStack() as stack:
            return self._open_run(console, False, stack).save()

    def export(self, path: str | os.PathLike[str], *, best: str | None = None, merge: bool = False) -> Place:
        """Write the run as it stands, or its best step by a rule of `eval.best`, as a Hugging Face folder."""
        newest = Checkpoint(self.save())

        def write() -> Place:
            checkpoint = newest if best is None else RunFolder(str(self.config.output)).checkpoint(best=best)
            return publish_export(checkpoint, storage.place(path), merge=merge)

        return self._world().on_rank0(write)

    def verify(self, steps: int = 2) -> Verdict:
        """Compare the gradients of a few steps with those of plain PyTorch. The result is true if they agree."""
        with self._call_scope():
            verdict = verify(self._with_objects(self.config), steps, self._components)
            log.log(logging.INFO if verdict else logging.WARNING, verdict.summary)
            return verdict

    def replay(self) -> Replay:
        """Recompute a bitwise run's newest checkpoint from the one before. The result is true if every bit agrees."""
        with self._call_scope():
            config = load_config(self.config, needs=["output"], has_eval=True)
            result = replay(self._with_objects(config), given_model.identified(self._components, config))
            log.log(logging.INFO if result else logging.WARNING, result.summary)
            return result

    @contextmanager
    def _call_scope(self) -> Iterator[Messages]:
        """Send the log to the console. Afterwards a user's own module has its settings again."""
        restored = given_model.settings_restored(self._components.model, self._components.is_widened)
        rewards = given_rewards.available(self._rewards)
        with messages(is_rank0=rank_and_world_size()[0] == 0) as console, restored, rewards:
            yield console

    def _with_objects(self, config: Config) -> Config:
        """With the files that stand for the model and the tokenizer, as these are now."""
        if self._loaded:
            config = self._loaded.named_in(config, self._world)
        if self._tokenizer_files:
            config = config.model_copy(update={"model": with_tokenizer(config.model, self._tokenizer_files)})
        return config

    def _modality(self, config: Config) -> Modality:
        return choose_modality(self._with_objects(config), given_model.identified(self._components, config))

    def _updating(self, config: Config, result: Callable[[], Checkpoint | None]) -> AbstractContextManager[None]:
        """The part of a call at whose end the given model has the weights of the checkpoint `result`."""
        if self._loaded:
            return self._loaded.updating(config.model.source.base, result)
        module = self._components.model
        return nullcontext() if module is None else given_model.trained_in_place(module, result)

    def _world(self) -> World:
        return World.join(self.config.layout.device, start_seconds(self.config.timeout))

    def _newest(self, world: World) -> Checkpoint | None:
        output = self.config.output
        return None if output is None else RunFolder(output).checkpoints.newest(world)

    def _last_written(self) -> Checkpoint | None:
        """Unlike `_newest`, it needs no other rank."""
        checkpoints = None if self.config.output is None else RunFolder(self.config.output).checkpoints
        return checkpoints.at(steps[-1]) if checkpoints and (steps := checkpoints.steps()) else None

    def _open_run(self, console: Messages, accept_changes: bool, stack: ExitStack) -> Run:
        needs = ["output"] if self._components.train else ["data.train", "output"]
        config = load_config(self.config, needs=needs, has_eval=bool(self._components.sets))
        if null_gpu.ACTIVE:
            log.warning(null_gpu.WARNING)
        return Run(self._modality(config), self._callbacks, console, accept_changes, stack)


def _evaluate(
    modality: Modality, world: World, sets: list[str], checkpoint: Checkpoint | None, watchdog: Watchdog
) -> list[Record]:
    evaluator = Evaluator(modality, world, sets, training=False)
    setup = build(modality, world, checkpoint, sampler=None)
    setup.engine.model.write_back()
    step = checkpoint.metadata["state"]["step"] if checkpoint else 0
    beat = partial(watchdog.beat, "evaluating", slow=True)
    records = evaluator.evaluate(setup, "eval", Position(step, max(step, 1)), beat)
    return [record for record in records if record["kind"] not in ("answer", CONFUSIONS)]
