"""What a Trainer does with a user's module during a call, and what it remembers of it afterwards.

A module that a run has trained no longer has that run's initial weights. It is remembered, so that a cell which gives
it to a new Trainer resumes the run.
"""

import gc
import logging
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.distributed import World, rank_and_world_size
from samestep.errors import SamestepError
from samestep.modalities.custom import HALF_DTYPES, UserComponents
from samestep.modalities.model_source import checkpoint_so_far
from samestep.modalities.model_spec import WEIGHTS_ID, model_of
from samestep.models.loaded import LoadedModel, is_packed
from samestep.parallel.filling import fill_from_rank0
from samestep.trainer.given_files import ModelFiles, Origin
from samestep.trainer.write_back import free_weights, write_back

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Trained:
    run_id: str
    content: Any = None  # from `_content_of`, when it got the run's weights
    files: ModelFiles | None = None  # which stood for it in that run


_TRAINED: WeakKeyDictionary[nn.Module, _Trained] = WeakKeyDictionary()
_ADAPTED: WeakSet[nn.Module] = WeakSet()  # the modules that a run's `model.lora` has put adapters in


class GivenModel:
    """A loaded model that files stand for. The run builds a model of its own from them."""

    def __init__(self, module: nn.Module) -> None:
        #: The module, or peft's wrapper of it. None if a run has trained a model of another class.
        self.trained: nn.Module | None = module
        self._module = module
        self._files: ModelFiles | None = None
        self._held: Checkpoint | None = None  # if the module has its weights, and not those of the files

    def named_in(self, config: Config, world: Callable[[], World]) -> Config:
        """The config with the files that stand for the model as it is now. Every rank calls it."""
        checkpoint = checkpoint_so_far(config)
        if not self.holds(checkpoint):
            if self._module in _ADAPTED and LoadedModel(self._module).adapters:
                log.warning(
                    "The model still has the adapters that model.lora added in an earlier run, so this run goes on "
                    "training those, with or without model.lora. To train without them, load the model again"
                )
            if rank_and_world_size()[1] > 1:
                _take_rank0s_weights(LoadedModel(self._module), world())
            self._files = ModelFiles.of(LoadedModel(self._module), model_of(checkpoint) if checkpoint else None)
        assert self._files is not None
        return config.model_copy(update={"model": self._files.applied_to(config.model)})

    def holds(self, checkpoint: Checkpoint | None) -> bool:
        """Whether the model is as the checkpoint's run left it. If so, that run's files stand for it."""
        model, self._held = LoadedModel(self._module), None
        known = _TRAINED.get(model.inner)
        if known and checkpoint and (known.run_id, known.content) == (_run_id(checkpoint), _content_of(model)):
            self._files, self._held = known.files, checkpoint
        return self._held is not None

    @contextmanager
    def updating(self, base: str, result: Callable[[], Checkpoint | None]) -> Iterator[None]:
        """Its weights are freed inside. Afterwards it has those of `result`, or else those that it had."""
        model = LoadedModel(self._module)
        restore = free_weights(model, base)
        try:
            yield
        except (SamestepError, KeyboardInterrupt) as error:
            traceback.clear_frames(error.__traceback__)  # A notebook keeps the last error, and so the run's memory.
            raise
        finally:
            with _without_interrupts():
                gc.collect()
                restore(checkpoint := result() or self._held)
                if checkpoint:
                    self.trained = write_back(self._module, checkpoint)
                    self._module = self._module if self.trained is None else self.trained
                    updated = LoadedModel(self._module)
                    _TRAINED[model.inner] = _Trained(_run_id(checkpoint), _content_of(updated), self._files)
                    if updated.adapters and not model.adapters:
                        _ADAPTED.add(model.inner)


def identified(own: UserComponents, config: Config) -> UserComponents:
    """`own`, with what identifies the initial weights of its module."""
    if own.model is None:
        return own
    known, checkpoint = _TRAINED.get(own.model), checkpoint_so_far(config)
    if known and checkpoint and known.run_id == _run_id(checkpoint):
        return replace(own, weights_id=checkpoint.metadata.get(WEIGHTS_ID))
    with suppress(RuntimeError, TypeError):  # Some subclasses of Tensor do not give their values.
        model = LoadedModel(own.model)
        weights = origin.weights if (origin := Origin.of(model)) else None
        own = replace(own, weights_id=model.identity(weights.rows if weights else None), is_pretrained=bool(weights))
    return own


@contextmanager
def trained_in_place(module: nn.Module, result: Callable[[], Checkpoint | None]) -> Iterator[None]:
    try:
        yield
    finally:
        if checkpoint := result():
            _TRAINED[module] = _Trained(_run_id(checkpoint))


@contextmanager
def settings_restored(module: nn.Module | None, in_fp32: bool) -> Iterator[None]:
    """Afterwards a user's own module has its `requires_grad` flags again, and its dtypes if it ran `in_fp32`."""
    with ExitStack() as stack:
        if module is not None:
            for weight in module.parameters():
                stack.callback(weight.requires_grad_, weight.requires_grad)
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                if in_fp32 and tensor.dtype in HALF_DTYPES and not is_packed(tensor):
                    stack.callback(_cast, module, name, tensor.dtype)
                    _cast(module, name, torch.float32)
        yield


def _cast(module: nn.Module, name: str, dtype: torch.dtype) -> None:
    """By name, because moving a module replaces its buffers."""
    owner, _, attribute = name.rpartition(".")
    tensor: Tensor = getattr(module.get_submodule(owner), attribute)
    tensor.grad, tensor.data = None, tensor.data.to(dtype)


def _take_rank0s_weights(model: LoadedModel, world: World) -> None:
    """Unless the program has set a seed, each rank has drawn its own adapter or new head."""
    if len(set(world.all_gather(model.digest()))) > 1:
        for tensors in (model.base, model.adapter):
            plain = {name: tensor for name, tensor in tensors.items() if not is_packed(tensor)}
            fill_from_rank0(plain, plain, world)


def _content_of(model: LoadedModel) -> Any:
    return model.digest(), [weight.requires_grad for weight in model.inner.parameters()]


@contextmanager
def _without_interrupts() -> Iterator[None]:
    """A further Ctrl-C would leave the model with half of its weights."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        yield


def _run_id(checkpoint: Checkpoint) -> str:
    return str(checkpoint.metadata["state"].get("run_id"))
