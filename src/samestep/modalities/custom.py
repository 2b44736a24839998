"""A run with a user's module, dataset, collate function or loss."""

import copy
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config, schema
from samestep.data.announcements import announce_dropped_rows
from samestep.data.custom_batch import CustomBatch, collate_items
from samestep.data.items import ItemCollator, ItemDataset, ItemSampler
from samestep.data.loader import CollateJob, Feed, collate_tokens
from samestep.data.microbatch import BatchingConfig
from samestep.data.steps import StepRows, evaluation_batch_rows, in_groups
from samestep.distributed import World
from samestep.errors import InputError, some
from samestep.modalities.base import Modality, StepSampler
from samestep.modalities.datasets import Datasets
from samestep.modalities.model_spec import ModelSpec
from samestep.models import custom_adapter, custom_model
from samestep.models.eager_network import EagerNetwork
from samestep.models.patterns import matching, matching_blocks
from samestep.types import TRAIN_SAMPLE, Needs, Progress

log = logging.getLogger(__name__)

_MICRO_BATCH_TOKENS = 2048
HALF_DTYPES = (torch.bfloat16, torch.float16)
#: A checkpoint has this fingerprint if its run took the items of `train_data` as they are.
ITEMS_FINGERPRINT = "train_data (its size)"
#: The layout keys that apply once `layout.blocks` names the module's blocks.
BLOCK_KEYS = ("recompute", "recompute_every", "recompute_blocks", "swap_activations", "reshard", "compile")


@dataclass(frozen=True)
class UserComponents:
    """What a Trainer was given beside its config."""

    model: nn.Module | None = None
    train: ItemDataset | None = None
    sets: dict[str, ItemDataset] = field(default_factory=dict)
    collate: Callable[[list[Any]], Any] | None = None
    loss: Callable[[Any, Any], Any] | None = None
    count: Callable[[Any], Any] | None = None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None
    #: Identifies the module's initial weights, and says whether they came from files.
    weights_id: str | None = None
    is_pretrained: bool = False
    #: Whether the module has 16-bit weights that are held in fp32 during a call. Its inputs then are widened too.
    is_widened: bool = False


class CustomModelSpec(ModelSpec):
    """The user's module, or else the config's model."""

    def __init__(self, config: Config, needs: Needs, has_chats: Callable[[], bool]) -> None:
        super().__init__(config, needs, has_chats)
        self.supports = frozenset({"blocks", *(BLOCK_KEYS if config.layout.blocks else ())})

    def fingerprints(self) -> dict[str, str]:
        if self.module is None:
            return super().fingerprints()
        shapes = repr([(name, tuple(weight.shape)) for name, weight in self.module.named_parameters()])
        return {"model (its parameters' names and shapes)": hashlib.sha256(shapes.encode()).hexdigest()[:16]}

    def metadata(self) -> dict[str, Any]:
        if self.module is None:
            return {"own_model": False, "base_model": None}
        return {"own_model": True, "base_model": custom_model.loaded_from(self.module)}

    def build(self, dtype: torch.dtype, *, training: bool) -> Any:
        if (module := self.module) is None:
            return super().build(dtype, training=training)
        kept = matching(module, self.config.model.keep_trainable, "model.keep_trainable")
        for name in matching(module, self.config.model.freeze, "model.freeze") - kept:
            module.get_parameter(name).requires_grad_(False)
        if others := [name for name, value in module.state_dict().items() if not isinstance(value, Tensor)]:
            log.warning(f"Checkpoints hold tensors only, and so not {some(others)}")
        return module

    def unplaced(self) -> Any:
        return super().unplaced() if self.module is None else self.module

    def network(self, model: Any, longest_document: int, device: torch.device, dtype: torch.dtype) -> Any:
        return EagerNetwork(model, device, dtype, matching_blocks(model, self.config.layout.blocks))

    def load(self, tensors: Mapping[str, Tensor], checkpoint: Checkpoint | None, world: World) -> None:
        if self.module is None:
            super().load(tensors, checkpoint, world)
        elif checkpoint is not None:
            checkpoint.tensors.load_into(self.state_dict(tensors))


class _CustomDatasets(Datasets):
    model_class = CustomModelSpec


class Custom(Modality):
    """Each of its sets is either a user's dataset or the config's files."""

    datasets_class = _CustomDatasets
    when = "with a model, a loss, a collate or a dataset of your own"

    def __init__(self, config: Config, components: UserComponents) -> None:
        super().__init__(config, Needs(head="module"))
        self.components, self.model.module = components, components.model
        if components.model is not None:
            self.model.weights_id, self.model.has_random_weights = components.weights_id, not components.is_pretrained

    def prepare(self, *, training: bool) -> list[str]:
        self._check_config()
        if training or self.config.eval.train_rows:
            timeline, train = self.sampler(Progress()).timeline, self.components.train
            _ = timeline.total_steps
            if train and self.config.train.drop_last:
                announce_dropped_rows(timeline.epoch_info, self.config.data.shuffle and train.is_map_style)
        _ = self.model.module is None and self.model.architecture
        _ = self.model.module is not None and matching_blocks(self.model.module, self.config.layout.blocks)
        sets = list(self.components.sets or self.datasets.eval)
        _ = training and self.datasets.test
        self._grow_embeddings()
        return self._checked_names(sets)

    def fingerprints(self) -> dict[str, str]:
        if train := self.components.train:
            return {ITEMS_FINGERPRINT: str(train.size)} | self.model.fingerprints()
        return super().fingerprints()

    def evaluation_contents(self) -> dict[str, Any]:
        contents = {name: items.fingerprint(self.config.seed) for name, items in self.components.sets.items()}
        return contents or super().evaluation_contents()

    def save_assets(self, folder: Path) -> None:
        if (module := self.model.module) is None:
            return super().save_assets(folder)
        (custom_adapter if custom_adapter.is_adapted(module) else custom_model).save_files(module, folder)
        if self.model.tokenizer is not None:
            self.model.tokenizer.save_pretrained(folder)

    def micro_batch_limits(self) -> tuple[int, int | None]:
        layout, longest = self.config.layout, self.datasets.longest_row
        rows = None if layout.micro_batch_rows == "auto" else layout.micro_batch_rows
        if (tokens := layout.micro_batch_tokens) == "auto":
            tokens = rows * longest if rows else _MICRO_BATCH_TOKENS
        return max(longest, tokens), rows

    def sampler(self, origin: Progress) -> StepSampler:
        train = self.components.train
        return ItemSampler(self.config, train, origin) if train else super().sampler(origin)

    def training_feed(self, sampler: Any, start: Progress) -> Feed:
        if (train := self.components.train) is None:
            return super().training_feed(sampler, start)
        _ = self._first_items
        train.begin_reading()
        return self._item_feed(train, lambda: sampler.steps(start))

    def evaluation_feeds(self, split: str, batching: BatchingConfig) -> dict[str, Feed]:
        config, train, sets = self.config, self.components.train, self.components.sets

        def feed(items: ItemDataset, max_rows: int | None) -> Feed:
            size = config.train.batch_size  # without a limit on rows, a rank's share of it is one micro-batch
            size = max(size, evaluation_batch_rows(batching)) if batching.max_rows else size
            return self._item_feed(items, lambda: in_groups(items.evaluation_rows(max_rows, config.seed), size))

        if split == "train" and train is not None:
            # The sample is copied, since a collate function may change its items.
            items = ItemDataset(train.name, copy.deepcopy(self._first_items)) if self._first_items else train
            return {TRAIN_SAMPLE: feed(items, config.eval.train_rows)}
        if split == "eval" and sets:
            return {name: feed(items, config.eval.max_rows) for name, items in sets.items()}
        return super().evaluation_feeds(split, batching)

    def _feed(self, steps: Callable[[], Iterator[StepRows]]) -> Feed:
        return Feed(steps, partial(_or_dummy, lambda job: CustomBatch.of_documents(collate_tokens(job))))

    def _item_feed(self, items: ItemDataset, steps: Callable[[], Iterator[StepRows]]) -> Feed:
        collate = ItemCollator(items, self.components.collate or collate_items, self.config.seed)
        collator = partial(_or_dummy, partial(_widened, collate) if self.components.is_widened else collate)
        return Feed(
            steps, collator, True, self.config.layout.loader_workers, "map" if items.is_map_style else "iterable"
        )

    @cached_property
    def _first_items(self) -> list[Any]:
        """An iterable's sample. It is drawn before training, because reading it again later could disturb its epoch."""
        train, rows = self.components.train, self.config.eval.train_rows
        return train.first(rows, self.config.seed) if train and rows and not train.is_map_style else []

    def _grow_embeddings(self) -> None:
        """For the tokens that the tokenizer has beyond a transformers model's, if the config's files have any."""
        module: Any = self.model.module
        if not hasattr(module, "resize_token_embeddings") or not (largest := self.datasets.largest_id):
            return
        embeddings, size = module.get_input_embeddings(), len(self.model.tokenizer or ())
        if largest >= (rows := embeddings.weight.shape[0]):
            if largest >= size:
                raise InputError(f"the data has the token id {largest}, and the model has {rows} embeddings")
            log.info(f"The model's embeddings grow from {rows:,} to {size:,}, for the tokenizer's added tokens")
            custom_model.grow_embeddings(module, size)
            if not module.get_input_embeddings().weight.requires_grad:
                log.warning("The embeddings are frozen, so the new tokens are not learned")

    def _check_config(self) -> None:
        config, given = self.config, self.components
        unused = {
            "the objective section": config.objective != schema.Objective(),
            "model.lora": given.model is not None and config.model.lora,
            "model.quantize": given.model is not None and config.model.quantize,
            "model.add_tokens": given.model is not None and config.model.add_tokens,
            **{f"model.{key}": given.model is not None for key in config.model.special_tokens},
            "model.overrides": given.model is not None and config.model.overrides,
            "layout.micro_batch_tokens": given.train and config.layout.micro_batch_tokens != "auto",
            "eval.micro_batch_tokens": given.sets and config.eval.micro_batch_tokens,
            "data.max_records": given.train and config.data.max_records,
            "checkpoint.after = file": given.train and "file" in config.checkpoint.after,
        }
        for key in (key for key, is_set in unused.items() if is_set):
            raise InputError(f"{key} does not apply {self.when}; leave it out")
        if (
            given.train
            and not config.layout.loader_workers
            and config.layout.prefetch_steps != schema.Layout().prefetch_steps
        ):
            raise InputError("train_data is prefetched only by workers; set layout.loader_workers with prefetch_steps")
        if given.collate and not (given.train or given.sets):
            raise InputError("collate is for the items of train_data and eval_data, and neither is given")
        if given.train and given.train.is_iterator and config.eval.train_rows:
            raise InputError("train_data can be read only once, so eval.train_rows cannot take a sample of it")
        if given.train and any(isinstance(share, float) for share in (config.data.eval, config.data.test)):
            raise InputError("a share cannot be taken from train_data; split it yourself, and give eval_data")


def _widened(collate: Callable[[CollateJob], CustomBatch], job: CollateJob) -> CustomBatch:
    return collate(job).map(lambda tensor: tensor.float() if tensor.dtype in HALF_DTYPES else tensor)


def _or_dummy(collate: Callable[[CollateJob], CustomBatch], job: CollateJob) -> CustomBatch:
    """Under FSDP, a rank that has run out of rows repeats one, because nothing else is known to suit the model."""
    if job.documents:
        return collate(job)
    return replace(collate(job._replace(documents=job.spare)), is_dummy=True, tokens=0)
