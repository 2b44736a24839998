"""A model that stays whole on each rank, since ranks may run different parts of it. See `modalities.base.Rig`."""

import logging
import math
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config, schema
from samestep.distributed import World, launched_as
from samestep.engine import divisibility, hardware
from samestep.engine.own_step import OwnEngine, Passes
from samestep.errors import InputError, some
from samestep.metrics import MetricSums
from samestep.modalities import model_spec
from samestep.modalities.datasets import Datasets
from samestep.models.cost import Cost
from samestep.models.custom_model import loaded_from
from samestep.models.patterns import matching
from samestep.models.structure import random_settings, stored_tensors
from samestep.objectives.custom import WholeLoss
from samestep.optim.optimizer import Optimizer
from samestep.parallel.replicated import Replicated
from samestep.parallel.single import SingleDevice
from samestep.trainer import optimization
from samestep.types import Progress, StepData

log = logging.getLogger(__name__)

_LAYOUT_KEYS = ("device", "replicate", "shard", "micro_batch_rows", "micro_batch_tokens", "loader_workers", "kernels")
_SPLITTING = ("tensor", "context", "pipeline", "expert")


class Feeding(Protocol):
    def training(self, course: Any, start: Progress) -> Generator[StepData]:
        """Each step's `batches` are its (batch, rows), filled up with None to the same number on every rank."""

    def held_out(self, split: str) -> Iterator[tuple[str, Generator[Passes]]]:
        """Each set's groups of passes, of which every rank has the same number."""


class WholeRig:
    """Without a `given` module, it builds the config's."""

    def __init__(
        self,
        inputs: Datasets,
        given: nn.Module | None,
        loss: Callable[[nn.Module], WholeLoss],
        feeds: Feeding,
        world: World,
        checkpoint: Checkpoint | None,
        training: bool,
    ) -> None:
        config = inputs.config
        self._inputs, self._is_given, self._feeds, self._world = inputs, given is not None, feeds, world
        self._axes = divisibility.axes(config.layout, world.size)
        self.precision = hardware.precision_for(config.train.precision, world.device)
        frozen = []
        if (module := given) is None:
            module = model_spec.meta_model(inputs, torch.float32, training=training)
            SingleDevice(module, world.device, torch.float32)
            model_spec.load(stored_tensors(module), inputs, checkpoint, world)
        else:
            frozen = _freeze(module, config.model)
        self.module, self._whole = module, Replicated(module, world, self._axes.replicate, self._axes.shard)
        if not training:  # otherwise when the run ends
            for weight in frozen:
                weight.requires_grad_(True)
        if given is not None and checkpoint is not None:
            checkpoint.tensors.load_into(self.tensors())
            self._whole.refresh()
        self.engine = OwnEngine(loss(module), self._whole, world, config.seed, hardware.DTYPES[self.precision])
        self.scorer = self.engine  # which evaluates
        self.cost: Cost | None = None  # for whoever knows that a pass is one plain call of the module
        self.steps = feeds.training
        self._announce(training)

    def metadata(self) -> dict[str, Any]:
        layout = {"replicate": self._axes.replicate, "shard": self._axes.shard}
        given = {"own_model": self._is_given, "base_model": loaded_from(self.module) if self._is_given else None}
        return {"layout": layout, "circumstances": None} | given

    def tensors(self) -> dict[str, Tensor]:
        self._whole.take_changes()
        if not self._is_given:
            return model_spec.saved(self._whole.stored(), self._inputs)
        return {f"model/{name}": tensor for name, tensor in self._whole.stored().items()}

    def optimizer(self) -> Optimizer:
        held = self._whole.weights
        if not any(weight.requires_grad for weight in held.values()):
            raise InputError("the model has no parameter that trains")
        return optimization.optimizer_over(held, self._inputs.config, self.precision, self._world, lambda: self.module)

    def train(self, data: StepData, optimizer: Optimizer, step: int, lr: float) -> MetricSums:
        passes: Any = [each for each in data.batches if each is not None]
        return self.engine.train(passes, data.counts["rows"], optimizer, step, lr)

    def flops(self, tokens: int, targets: int, pairs: int) -> float:
        """The module's own forward makes every token's logits."""
        return self.cost.flops(tokens, tokens, pairs) if self.cost and pairs else math.nan

    def evaluate(self, split: str, between: Callable[[], None]) -> Iterator[tuple[str, dict[str, float]]]:
        def announced(groups: Iterator[Passes]) -> Iterator[Passes]:
            for passes in groups:
                between()
                yield passes

        for name, groups in self._feeds.held_out(split):
            with closing(groups):
                values = self.scorer.evaluate(announced(groups))
            yield name, values

    def samples(self, between: Callable[[], None]) -> list[str]:
        raise AssertionError("eval.prompts is refused beforehand")

    def _announce(self, training: bool) -> None:
        module, world = self.module, self._world
        size = sum(weight.numel() for weight in module.parameters())
        trainable = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
        log.info(
            f"Model: {type(module).__name__}, {size:,} parameters"
            + (f" ({trainable:,} train, {trainable / size:.2%})" if training and trainable < size else "")
            + f", {self.precision} on {world.size} x {hardware.device_name(world.device)}"
        )
        log.info(f"Layout: replicate {self._axes.replicate}, shard {self._axes.shard}")
        kinds = nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd
        random = {
            type(each).__name__ for each in module.modules() if isinstance(each, kinds) and getattr(each, "p", True)
        }
        if not self._is_given:  # transformers' models may drop out without a module for it
            random.update(random_settings(module))
        if training and random:
            log.info(
                f"This model has {some(sorted(random))}, so its results depend on the layout. Resuming on one is exact"
            )
        if other := [name for name, value in module.state_dict().items() if not isinstance(value, Tensor)]:
            log.warning(f"Checkpoints hold tensors only, and so not {some(other)}")


def _freeze(module: nn.Module, spec: schema.Model) -> list[Tensor]:
    kept = matching(module, spec.keep_trainable, "model.keep_trainable")
    named = map(module.get_parameter, matching(module, spec.freeze, "model.freeze") - kept)
    return [weight.requires_grad_(False) for weight in named if weight.requires_grad]


def check_layout(config: Config, when: str, also: Collection[str] = ()) -> None:
    """Refuses what such a rig cannot do. The caller sees to the keys in `also`."""
    layout, size = config.layout, launched_as()[1]
    for key, value in layout:
        if key in _SPLITTING and value not in (1, "auto"):
            raise InputError(f"layout.{key} = {value} is not possible {when}; use layout.replicate and layout.shard")
        if key not in (*_LAYOUT_KEYS, *_SPLITTING, *also) and value not in (
            getattr(schema.Layout(), key),
            False,
            "none",
        ):
            raise InputError(f"layout.{key} = {value} does not apply {when}; leave it out")
    axes = divisibility.axes(layout, size)
    if axes.replicate * axes.shard != size:
        raise InputError(
            f"layout.replicate x layout.shard is {axes.replicate} x {axes.shard}, and the job has {size} ranks"
        )
    asked = {
        "layout.kernels (but for deterministic)": layout.kernels.model_dump(
            exclude={"deterministic"}, exclude_defaults=True
        ),
        "train.precision = fp8": config.train.precision == "fp8",
        "eval.prompts": config.eval.prompts,
    }
    for key in (key for key, given in asked.items() if given):
        raise InputError(f"{key} does not apply {when}; leave it out")
