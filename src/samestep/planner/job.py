"""The planner's inputs: a config on a cluster, and the sizes of its model."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch

from samestep.config import Config
from samestep.engine.divisibility import Divisible
from samestep.engine.hardware import DTYPES, check_weight_dtype
from samestep.engine.layout import Layout, Workload
from samestep.errors import InputError
from samestep.modalities.datasets import DEFAULT_SEQ_LEN
from samestep.modalities.scored.model_spec import architecture_without_data
from samestep.modalities.speech.model_spec import add_speech_layers
from samestep.modalities.teacher_spec import TeacherSpec
from samestep.models.architecture import Architecture
from samestep.models.cost import Cost, block_flops, setting
from samestep.models.quantize import choose_packings, packings_in
from samestep.models.structure import blocks, decoder_blocks, experts_in
from samestep.models.towers import TowerSizes, frames_per_clip
from samestep.models.trainable import choose_trainable
from samestep.objectives.registry import needs_of
from samestep.parallel.mesh import MODEL_AXES
from samestep.parallel.pipeline_schedule import balance
from samestep.parallel.tensor_plan import is_attention
from samestep.planner.cluster import Cluster
from samestep.types import Needs

_CLIPS_PER_MICRO_BATCH = 8  # for a tower that pads each clip, whose memory therefore does not follow from the tokens


@dataclass(frozen=True)
class Job:
    """A run to plan. Every row is assumed to be one document of `seq_len` tokens."""

    config: Config
    architecture: Architecture
    cluster: Cluster
    precision: str
    seq_len: int
    compile: bool
    new_tokens: bool = False
    has_audio: bool = False  # whether the model has the speech layers
    runs_towers: bool = False  # if so, every token is assumed to stand for a part of an image or a clip
    teacher: "Sizes | None" = None

    @classmethod
    def of(cls, config: Config, cluster: Cluster, media: bool = False) -> "Job":
        """Reads the model's config.json, and nothing else. With `media`, the model is loaded with its towers."""
        has_scores, device = needs_of(config.objective).head == "score", cluster.device
        architecture = architecture_without_data(config) if has_scores else Architecture.load(config.model, media=media)
        precision = device.precisions[0] if config.train.precision == "auto" else config.train.precision
        if precision not in device.precisions:
            raise InputError(f"train.precision is {precision}, which the {device.name} lacks; use auto")
        check_weight_dtype(config.train.weight_dtype, precision)
        seq_len = config.data.seq_len
        if seq_len == "auto":
            seq_len = min(DEFAULT_SEQ_LEN, architecture.positions or DEFAULT_SEQ_LEN)
        needs, requested = needs_of(config.objective), config.layout
        if needs.pairs or needs.samples:  # a micro-batch holds at least one pair, or one prompt with its answer
            with_answer = seq_len + needs.answer_tokens(config.sampling.max_new_tokens)
            seq_len = 2 * seq_len if needs.pairs else min(with_answer, architecture.positions or with_answer)
            if requested.micro_batch_tokens != "auto" and requested.micro_batch_tokens < seq_len:
                layout = requested.model_copy(update={"micro_batch_tokens": seq_len})
                config = config.model_copy(update={"layout": layout})
        config = with_processor_layout(config, architecture, seq_len).with_fixed_layout(seq_len)
        compile = device.kind == "cuda" if config.layout.compile == "auto" else config.layout.compile
        teacher = Sizes.of_teacher(TeacherSpec.of(config)) if needs_of(config.objective).divergence else None
        return cls(
            config, architecture, cluster, precision, seq_len, compile, bool(config.model.add_tokens),
            runs_towers=media, teacher=teacher,
        )  # fmt: skip

    @cached_property
    def needs(self) -> Needs:
        return needs_of(self.config.objective)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def fp32_masters(self) -> bool:
        return self.config.train.weight_dtype == "fp32"

    @property
    def on_gpus(self) -> bool:
        return self.cluster.device.kind == "cuda"

    @property
    def step_tokens(self) -> int:
        return rows_per_step(self.config) * self.seq_len

    @property
    def steps(self) -> float | None:
        """The length of the run, or None if it depends on the data."""
        length = self.config.train.length
        rows = self.config.train.batch_size / self.needs.iterations
        per_step = {"steps": 1, "rows": rows, "tokens": self.step_tokens}
        if isinstance(length, str) or any(each.unit not in per_step for each in length.alternatives):
            return None
        return float(min(each.amount / per_step[each.unit] for each in length.alternatives))

    def workload(self, cost: Cost) -> Workload:
        return Workload(cost, self.cluster.device.kind, self.cluster.size, self.seq_len, rows_per_step(self.config))

    def meta_model(self) -> Any:
        model = self.architecture.meta_model(self.config.seed)
        if self.has_audio:
            add_speech_layers(model, self.config, self.needs, self.new_tokens)
        else:
            choose_trainable(model, self.config.model, self.new_tokens)
        choose_packings(model, self.config.model, None, not self.config.obstacle_to_4bit)
        return model

    def micro_batches(self, layout: Layout) -> "MicroBatches":
        """One step's micro-batches on the data-parallel rank that gets the most rows."""
        rows = -(-rows_per_step(self.config) // (layout.replicate * layout.shard))
        capacity = min(max(1, layout.micro_batch_tokens // self.seq_len), layout.micro_batch_rows or rows)
        count = -(-rows // (capacity * layout.pipeline)) * layout.pipeline
        return MicroBatches(count, -(-rows // count), rows)

    def max_micro_batch_tokens(self, layout: Layout) -> int:
        """The most tokens in a micro-batch. Documents that are shorter than a row can fill one of any size."""
        return min(layout.micro_batch_tokens, self.max_micro_batch_rows(layout) * self.seq_len)

    def max_micro_batch_rows(self, layout: Layout) -> int:
        rows = self.micro_batches(layout).total_rows
        return min(rows, layout.micro_batch_rows or rows)


def rows_per_step(config: Config) -> int:
    """Those that the model trains on. Each sample of a prompt is one."""
    return config.train.batch_size * max(1, needs_of(config.objective).samples)


def with_processor_layout(config: Config, architecture: Architecture, longest_row: int) -> Config:
    """Resolves the layout keys that have one sensible value for a model with a processor. Other configs stay."""
    if not architecture.media:
        return config
    requested = config.layout
    resolved = {axis: 1 for axis in MODEL_AXES if getattr(requested, axis) == "auto"}
    if requested.micro_batch_tokens != "auto":  # a longer row gets a micro-batch of its own
        resolved["micro_batch_tokens"] = max(requested.micro_batch_tokens, longest_row)
    elif requested.micro_batch_rows == "auto" and frames_per_clip(architecture.config):
        resolved["micro_batch_rows"] = _CLIPS_PER_MICRO_BATCH
    return config.model_copy(update={"layout": requested.model_copy(update=resolved)})


@dataclass(frozen=True)
class MicroBatches:
    count: int
    rows: int  # in the largest micro-batch
    total_rows: int


@dataclass(frozen=True)
class Sizes:
    """A model's sizes, in elements. Those of a block are the mean over all blocks."""

    cost: Cost
    divisible: Divisible
    dense: float  # a block's weights outside its routed experts
    experts: float  # a block's weights in them
    block_trainable: float  # the share of a block's weights that train
    embedding: int
    head: int
    tied: bool
    head_trains: bool
    others: int  # the other weights outside the blocks
    outer_trainable: float  # the share of all weights outside the blocks that train
    query_width: float  # summed over the heads, as is `key_width`
    key_width: float
    mlp_width: float
    expert_width: float  # the MLP width, summed over the experts that a token is routed to
    experts_per_token: float
    block_flops: tuple[float, ...]
    uniform: bool  # whether all blocks have the same shapes and frozen weights
    packed: float = 0.0  # a block's weights that are held in 4 bits
    packed_bytes: float = 0.0  # the bytes that those take
    largest_packed: int = 0  # of a single weight, which is dequantized as a whole
    tower: TowerSizes | None = None  # its weights count among `others`

    @classmethod
    def of(cls, model: Any, config: Config, with_plan: bool = True, media: bool = False) -> "Sizes":
        """Reading the tensor-parallel plan can fail, so a run without that axis passes `with_plan=False`."""
        cost, all_blocks = Cost.of(model), list(blocks(model).values())
        if media:
            all_blocks, with_plan = decoder_blocks(model) or all_blocks, False
            unused = sum(block_flops(block, model) for block in blocks(model).values() if block not in all_blocks)
            skipped = cost.skipped_flops[0] - unused, *cost.skipped_flops[1:]
            per_token = cost.flops_per_token - unused
            cost = replace(cost, layers=len(all_blocks), flops_per_token=per_token, skipped_flops=skipped)
        inside = {weight for block in all_blocks for weight in block.parameters()}
        outside = set(model.parameters()) - inside
        stacks = experts_in(model)
        in_experts = {weight for stack in stacks for weight in stack.parameters()}
        attention = {w for module in model.modules() if is_attention(module) for w in module.parameters()}
        embedding, head = model.get_input_embeddings().weight, getattr(model.get_output_embeddings(), "weight", None)
        query_width = cost.flops_per_pair / 12 / cost.layers
        divisible = Divisible.of(model, config.layout, with_plan)
        experts_per_token = setting(model, "num_experts_per_tok")
        signatures = {tuple((w.shape, w.requires_grad) for w in block.parameters()) for block in all_blocks}
        mlp_weights_per_unit = 3 * cost.hidden * cost.layers
        packings = [packing for block in all_blocks for packing in packings_in(block)]
        return cls(
            cost=cost,
            divisible=divisible,
            dense=_numel(inside - in_experts) / cost.layers,
            experts=_numel(in_experts) / cost.layers,
            block_trainable=_trainable_share(inside),
            embedding=embedding.numel(),
            head=0 if head is None else head.numel(),
            tied=head is embedding,
            head_trains=head is not None and head.requires_grad,
            others=_numel(outside - {embedding, head}),
            outer_trainable=_trainable_share(outside),
            query_width=query_width,
            key_width=query_width * divisible.key_heads / divisible.heads,
            mlp_width=_numel(inside - in_experts - attention) / mlp_weights_per_unit,
            expert_width=_numel(in_experts) / mlp_weights_per_unit * experts_per_token / max(1, divisible.experts),
            experts_per_token=experts_per_token * len(stacks) / cost.layers,
            block_flops=tuple(block_flops(block, model) for block in all_blocks) or (cost.flops_per_token,),
            uniform=len(signatures) == 1,
            packed=sum(math.prod(packing.shape) for packing in packings) / cost.layers,
            packed_bytes=sum(packing.nbytes for packing in packings) / cost.layers,
            largest_packed=max((math.prod(packing.shape) for packing in packings), default=0),
            tower=TowerSizes.of(model) if media else None,
        )

    @classmethod
    def of_teacher(cls, spec: TeacherSpec) -> "Sizes":
        return cls.of(spec.build(torch.float32, open_files=False), spec.config, with_plan=False)

    @property
    def has_dense_mlp(self) -> bool:
        return self.mlp_width * 4 > self.cost.hidden

    def bytes_saved_by_packing(self, itemsize: int) -> float:
        """Of one block, compared with weights of `itemsize` bytes."""
        return self.packed * itemsize - self.packed_bytes

    def blocks_by_rank(self, layout: Layout) -> list[int]:
        spans = _balance(self.block_flops, self.cost.flops_per_target, layout.pipeline * layout.pipeline_chunks)
        return [sum(map(len, spans[rank :: layout.pipeline])) for rank in range(layout.pipeline)]

    def outer_weights(self, layout: Layout, rank: int) -> float:
        """The elements outside the blocks that a pipeline rank holds, before FSDP shards them."""
        first, last = rank == 0, rank == layout.pipeline - 1
        embeddings = self.embedding * first + self.head * (last and not (first and self.tied))
        return embeddings / layout.tensor + self.others

    def block_weights(self, layout: Layout) -> float:
        """The elements of one block's weights that a rank holds once FSDP has gathered them."""
        return self.dense / layout.tensor + self.experts / layout.expert


_balance = cache(balance)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silence what a run logs while it builds its model."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous)


def _numel(weights: set[Any]) -> int:
    return sum(weight.numel() for weight in weights)


def _trainable_share(weights: set[Any]) -> float:
    return _numel({weight for weight in weights if weight.requires_grad}) / max(1, _numel(weights))
