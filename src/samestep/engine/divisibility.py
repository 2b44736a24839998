"""Resolves the degree of each parallel axis, and checks that the model supports it. This needs no weights."""

import inspect
import math
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from samestep.config import schema
from samestep.errors import InputError
from samestep.models.classifier import is_classifier
from samestep.models.cost import setting
from samestep.models.hybrid import HybridLayers
from samestep.models.lora import dora_weights
from samestep.models.packed import known_obstacle
from samestep.models.quantize import packings_in
from samestep.models.structure import decoder_layers, experts_in
from samestep.parallel.mesh import MODEL_AXES, ParallelDims
from samestep.parallel.tensor_plan import TensorPlan, is_attention, read_plan


def needs_planner(requested: schema.Layout, processes: int) -> bool:
    """Whether the planner has to choose degrees. A single `auto` among `replicate` and `shard` takes the rest."""
    has_auto_axis = any(getattr(requested, axis) == "auto" for axis in MODEL_AXES)
    return processes > 1 and (has_auto_axis or requested.replicate == requested.shard == "auto")


def resolve_degrees(requested: schema.Layout, processes: int) -> ParallelDims:
    """The degrees without the planner, where `auto` means 1 for the tensor, context, pipeline and expert axes."""
    tensor, context, pipeline, expert = (1 if (n := getattr(requested, key)) == "auto" else n for key in MODEL_AXES)
    remaining = max(1, processes // (tensor * context * pipeline))
    replicate, shard = requested.replicate, requested.shard
    if replicate == "auto":
        replicate = 1 if shard == "auto" else max(1, remaining // shard)
    if shard == "auto":
        shard = max(1, remaining // replicate)
    return ParallelDims(replicate, shard, tensor, context, pipeline, expert)


def pipeline_chunks(requested: schema.Layout, pipeline: int) -> int:
    if pipeline == 1 or requested.pipeline_chunks == "auto":
        return 2 if pipeline > 1 and requested.pipeline_schedule == "interleaved" else 1
    return requested.pipeline_chunks


@dataclass(frozen=True)
class Divisible:
    """The properties of a model that limit its parallel degrees."""

    layers: str | None  # the name of its list of blocks
    blocks: int
    heads: int
    key_heads: int
    experts: int
    plan: TensorPlan | None
    no_packing: str | None  # why it cannot be packed, if it cannot
    no_pipeline: str | None
    is_hybrid: bool
    is_quantized: bool = False
    has_dora: bool = False

    @classmethod
    def of(cls, model: Any, requested: schema.Layout, with_plan: bool = True) -> "Divisible":
        config, layers = model.config.get_text_config(), decoder_layers(model)
        heads = setting(model, "num_attention_heads") or 1
        no_packing = known_obstacle(model)
        if not any(map(is_attention, model.modules())) or not type(model)._can_set_attn_implementation():
            no_packing = no_packing or "it has its own attention code, or none"
        if "position_ids" not in inspect.signature(model.forward).parameters:
            no_packing = no_packing or "it takes no positions"
        return cls(
            layers=layers,
            blocks=len(model.get_submodule(layers)) if layers else 0,
            heads=heads,
            key_heads=setting(model, "num_key_value_heads") or heads,
            experts=math.gcd(*(experts.num_experts for experts in experts_in(model))),
            plan=read_plan(model, layers, requested.tensor_plan, is_classifier(model))
            if layers and with_plan
            else None,
            no_packing=no_packing,
            no_pipeline="its blocks share keys and values" if getattr(config, "num_kv_shared_layers", 0) else None,
            is_quantized=bool(packings_in(model)),
            is_hybrid=HybridLayers.of(model) is not None,
            has_dora=bool(dora_weights(model)),
        )

    def heads_per_rank(self, tensor: int) -> tuple[int, int]:
        """The query heads and the key heads of one tensor-parallel rank."""
        shards = tensor if self.plan and self.plan.cuts_heads else 1
        return self.heads // shards, self.key_heads // shards

    def problem(self, requested: schema.Layout, degrees: ParallelDims) -> tuple[str, str] | None:
        """The first axis whose degree the model does not support, and the reason."""
        stages = degrees.pipeline * pipeline_chunks(requested, degrees.pipeline)
        heads, _ = self.heads_per_rank(degrees.tensor)
        unlisted = None if self.layers else "the model's blocks are not one plain list"
        quantized = self.is_quantized and "weights that are held in 4 bits cannot be split this way"
        dora = self.has_dora and "DoRA (model.lora.dora) needs the norm of each complete row of a weight"
        reasons = {
            "tensor": quantized or dora or unlisted or (self.plan and self.plan.problem(degrees.tensor)),
            "context": (self.no_packing and f"the model cannot be packed, as {self.no_packing}")
            or (self.is_hybrid and "the model's recurrent or convolution layers need each document on one rank")
            or (
                requested.context_exchange == "heads"
                and heads % degrees.context
                and f"with layout.context_exchange = heads, it has to divide a rank's {heads} heads"
            ),
            "pipeline": unlisted
            or self.no_pipeline
            or (stages > self.blocks and f"its {stages} stages need a block each, and the model has {self.blocks}"),
            "expert": quantized
            or (not self.experts and "the model has no experts behind transformers' experts interface")
            or (self.experts % degrees.expert and f"it does not divide the model's {self.experts} experts")
            or (
                degrees.shard * degrees.context % degrees.expert
                and f"it does not divide layout.shard x layout.context = {degrees.shard * degrees.context}"
            ),
        }
        return next(((axis, str(text)) for axis, text in reasons.items() if text and getattr(degrees, axis) > 1), None)


def check_degrees(model: Any, requested: schema.Layout, processes: int) -> ParallelDims:
    degrees = resolve_degrees(requested, processes)
    if not degrees.splits_the_model and _ranks(degrees) == processes:
        return degrees
    divisible = Divisible.of(model, requested)
    if _ranks(degrees) != processes:
        named = " x ".join(f"layout.{axis} = {n}" for axis, n in asdict(degrees).items() if n > 1 and axis != "expert")
        plural = "es" * (processes > 1)
        problem = f"the axes ({named or 'all 1'}) do not multiply to the job's {processes} process{plural}"
        if not divisible.problem(requested, degrees):
            problem += f"; pass --nproc {_ranks(degrees)}"
    elif unsupported := divisible.problem(requested, degrees):
        problem = f"layout.{unsupported[0]} = {getattr(degrees, unsupported[0])} is not possible: {unsupported[1]}"
    else:
        return degrees
    nearest = asdict(_nearest(divisible, requested, degrees, processes))
    overrides = [f"layout.{axis}={n}" for axis, n in nearest.items() if n != getattr(degrees, axis)]
    raise InputError(f"{problem}. The nearest layout that works here is {' '.join(overrides)}")


def _ranks(degrees: ParallelDims) -> int:
    return degrees.replicate * degrees.shard * degrees.tensor * degrees.context * degrees.pipeline


def _nearest(divisible: Divisible, requested: schema.Layout, wanted: ParallelDims, processes: int) -> ParallelDims:
    divisors = [n for n in range(1, processes + 1) if processes % n == 0]
    candidates = []
    for tensor, context, pipeline in product(divisors, repeat=3):
        remaining, rest = divmod(processes, tensor * context * pipeline)
        replicate = math.gcd(wanted.replicate, remaining)
        for expert in divisors if not rest else ():
            candidates.append(ParallelDims(replicate, remaining // replicate, tensor, context, pipeline, expert))

    def distance(dims: ParallelDims) -> float:
        return sum(abs(math.log(getattr(dims, axis) / getattr(wanted, axis))) for axis in MODEL_AXES)

    return next(dims for dims in sorted(candidates, key=distance) if not divisible.problem(requested, dims))
