"""What is planned: a config on a cluster, and the sizes that follow from its model."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from samestep.config import Config
from samestep.engine.divisibility import Divisible
from samestep.engine.hardware import DTYPES
from samestep.engine.layout import Layout, Workload
from samestep.errors import InputError
from samestep.modalities.datasets import DEFAULT_SEQ_LEN
from samestep.modalities.speech.model_spec import add_speech_layers
from samestep.models.architecture import Architecture
from samestep.models.cost import Cost, block_flops, setting
from samestep.models.structure import blocks, experts_in
from samestep.models.trainable import choose_trainable
from samestep.objectives.registry import needs_of
from samestep.parallel.pipeline_schedule import balance
from samestep.parallel.tensor_plan import is_attention
from samestep.planner.cluster import Cluster


@dataclass(frozen=True)
class Job:
    """Every row is taken as full, and as one document."""

    config: Config
    architecture: Architecture
    cluster: Cluster
    precision: str
    seq_len: int
    compile: bool
    new_tokens: bool = False
    has_audio: bool = False  # whether the model has the speech layers

    @classmethod
    def of(cls, config: Config, cluster: Cluster) -> "Job":
        """Reads the model's config.json, and nothing else."""
        architecture, device = Architecture.load(config.model), cluster.device
        if config.model.processor or architecture.config.model_type == "whisper":
            raise InputError("plan does not cover a model that takes images or audio through its processor")
        precision = device.precisions[0] if config.train.precision == "auto" else config.train.precision
        if precision not in device.precisions:
            raise InputError(f"train.precision is {precision}, which the {device.name} lacks; use auto")
        seq_len, compile = config.data.seq_len, config.layout.compile
        if seq_len == "auto":
            seq_len = min(DEFAULT_SEQ_LEN, architecture.positions or DEFAULT_SEQ_LEN)
        if needs_of(config.objective).pairs:  # a row is a pair, and a pass holds at least one
            seq_len, asked = 2 * seq_len, config.layout
            if asked.micro_batch_tokens != "auto" and asked.micro_batch_tokens < seq_len:
                config = config.model_copy(update={"layout": asked.model_copy(update={"micro_batch_tokens": seq_len})})
        if compile == "auto":
            compile = device.kind == "cuda"
        return cls(config, architecture, cluster, precision, seq_len, compile)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def on_gpus(self) -> bool:
        return self.cluster.device.kind == "cuda"

    @property
    def step_tokens(self) -> int:
        return self.config.train.batch_size * self.seq_len

    @property
    def steps(self) -> float | None:
        """None if that depends on the data."""
        length = self.config.train.length
        per_step = {"steps": 1, "rows": self.config.train.batch_size, "tokens": self.step_tokens}
        if isinstance(length, str) or length.unit not in per_step:
            return None
        return float(length.amount / per_step[length.unit])

    def load(self, cost: Cost) -> Workload:
        return Workload(cost, self.cluster.device.kind, self.cluster.size, self.seq_len, self.config.train.batch_size)

    def meta_model(self) -> Any:
        model = self.architecture.meta_model(self.config.seed)
        if self.has_audio:
            add_speech_layers(model, self.config, needs_of(self.config.objective), self.new_tokens)
        else:
            choose_trainable(model, self.config.model, self.new_tokens)
        return model

    def passes(self, layout: Layout) -> "Passes":
        """Of the hand that gets the most rows."""
        rows = -(-self.config.train.batch_size // (layout.replicate * layout.shard))
        fit = max(1, layout.micro_batch_tokens // self.seq_len)
        count = -(-rows // (fit * layout.pipeline)) * layout.pipeline
        return Passes(count, -(-rows // count), rows)

    def fullest_micro_batch(self, layout: Layout) -> int:
        """In tokens. Documents that are shorter than a row can fill a micro-batch of any size."""
        return min(layout.micro_batch_tokens, self.passes(layout).all_rows * self.seq_len)


@dataclass(frozen=True)
class Passes:
    count: int
    rows: int  # in the fullest
    all_rows: int


@dataclass(frozen=True)
class Sizes:
    """Counts of numbers. Those of a block are the mean over the blocks."""

    cost: Cost
    divisible: Divisible
    dense: float  # a block's weights
    experts: float
    block_trains: float  # the share of them
    embedding: int
    head: int
    tied: bool
    others: int  # outside the blocks
    ends_train: float
    queries: float  # a token's, in one block
    keys: float
    mlp: float  # the inner width
    routed: float  # the same, over all the experts that a token is sent to
    choices: float
    block_flops: tuple[float, ...]
    alike: bool  # whether all blocks have the same weights

    @classmethod
    def of(cls, model: Any, config: Config, with_plan: bool = True) -> "Sizes":
        """Only a run that cannot have a tensor axis may leave out the tensor plan, whose reading can fail."""
        cost, found = Cost.of(model), list(blocks(model).values())
        inside = {weight for block in found for weight in block.parameters()}
        outside = set(model.parameters()) - inside
        stacks = experts_in(model)
        routed = {weight for stack in stacks for weight in stack.parameters()}
        attention = {w for module in model.modules() if is_attention(module) for w in module.parameters()}
        embedding, head = model.get_input_embeddings().weight, getattr(model.get_output_embeddings(), "weight", None)
        queries = cost.flops_per_pair / 12 / cost.layers
        divisible = Divisible.of(model, config.layout, with_plan)
        choices = setting(model, "num_experts_per_tok")
        kinds = {tuple((weight.shape, weight.requires_grad) for weight in block.parameters()) for block in found}
        gated = 3 * cost.hidden * cost.layers
        return cls(
            cost=cost,
            divisible=divisible,
            dense=_count(inside - routed) / cost.layers,
            experts=_count(routed) / cost.layers,
            block_trains=_trains(inside),
            embedding=embedding.numel(),
            head=0 if head is None else head.numel(),
            tied=head is embedding,
            others=_count(outside - {embedding, head}),
            ends_train=_trains(outside),
            queries=queries,
            keys=queries * divisible.key_heads / divisible.heads,
            mlp=_count(inside - routed - attention) / gated,
            routed=_count(routed) / gated * choices / max(1, divisible.experts),
            choices=choices * len(stacks) / cost.layers,
            block_flops=tuple(block_flops(block, model) for block in found) or (cost.flops_per_token,),
            alike=len(kinds) == 1,
        )

    def blocks_by_rank(self, layout: Layout) -> list[int]:
        spans = self._stages(layout.pipeline * layout.pipeline_chunks)
        return [sum(map(len, spans[rank :: layout.pipeline])) for rank in range(layout.pipeline)]

    def ends_on(self, layout: Layout, rank: int) -> float:
        """The weights outside the blocks that a pipeline rank holds, before they are sharded."""
        first, last = rank == 0, rank == layout.pipeline - 1
        tables = self.embedding * first + self.head * (last and not (first and self.tied))
        return tables / layout.tensor + self.others

    def block_on(self, layout: Layout) -> float:
        """A block's weights as a rank gathers them."""
        return self.dense / layout.tensor + self.experts / layout.expert

    @cached_property
    def _stages(self) -> Any:
        return cache(lambda stages: balance(self.block_flops, self.cost.flops_per_target, stages))


def _count(weights: set[Any]) -> int:
    return sum(weight.numel() for weight in weights)


def _trains(weights: set[Any]) -> float:
    return _count({weight for weight in weights if weight.requires_grad}) / max(1, _count(weights))
