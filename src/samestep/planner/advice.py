"""When no layout fits, this finds changes to the config or the cluster after which one would."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from samestep.config.schema.model import Lora
from samestep.errors import InputError
from samestep.modalities.teacher_spec import TeacherSpec
from samestep.objectives.registry import needs_of
from samestep.planner.cluster import GIB
from samestep.planner.job import Job, Sizes, without_warnings
from samestep.planner.memory import estimate, offloaded_bytes
from samestep.planner.search import Candidate, ranked_candidates, with_auto_axes

_MAX_DEVICES, _MIN_SEQ_LEN = 4096, 128


def explain_no_fit(job: Job, sizes: Sizes, candidates: list[Candidate]) -> str:
    smallest, cluster = min(candidate.memory.total for candidate in candidates), job.cluster
    # Remedies are judged by formula, so the limit is lowered by as much as a trace has exceeded the formula.
    ratios = (c.memory.total / estimate(job, sizes, c.layout)[0].total for c in candidates if c.traced)
    remedies = [f"  {remedy}" for remedy in _remedies(job, sizes, cluster.usable_bytes / max([1, *ratios]))]
    return "\n".join([
        f"no layout is predicted to fit on {cluster.size} x {cluster.device.name}: the smallest needs "
        f"{smallest / GIB:.1f} GiB per device, and {cluster.usable_bytes / GIB:.1f} GiB is usable.",
        "Any one of these changes is predicted to fit:" if remedies else "No single change was found that would fit.",
        *remedies,
    ])  # fmt: skip


def _remedies(job: Job, sizes: Sizes, limit: float) -> Iterator[str]:
    config, cluster = job.config, job.cluster

    def fits(changed: Job, sizes: Sizes = sizes) -> bool:
        return any(candidate.memory.total <= limit for candidate in ranked_candidates(changed, sizes))

    def with_sections(**sections: Any) -> Job:
        return replace(job, config=config.model_copy(update=sections))

    if fits(with_sections(layout=with_auto_axes(type(config.layout)()))):
        yield "another layout: set all six axes to auto, and remove the other layout keys"
    larger = (cluster.size << n for n in range(1, (_MAX_DEVICES // cluster.size).bit_length()))
    if size := next((n for n in larger if fits(replace(job, cluster=replace(cluster, size=n)))), None):
        yield f"more GPUs: --gpus {size}"
    adapters, rank = config.model.lora or Lora(), "" if config.model.lora else f" model.lora.rank={Lora().rank}"
    methods = [] if config.model.lora else [(None, f"LoRA:{rank}")]
    can_quantize = not (config.model.quantize or config.obstacle_to_4bit)
    for quantize, remedy in [*methods, *[("nf4", f"QLoRA:{rank} model.quantize=nf4")] * can_quantize]:
        lora_job = with_sections(model=config.model.model_copy(update={"lora": adapters, "quantize": quantize}))
        if (lora_sizes := _lora_sizes(lora_job)) and fits(lora_job, lora_sizes):
            yield remedy
            break
    if job.teacher and not job.teacher.packed:
        objective = config.objective.model_copy(update={"teacher_quantize": "nf4"})
        packed = Sizes.of_teacher(TeacherSpec.of(config.model_copy(update={"objective": objective})))
        if fits(replace(job, teacher=packed)):
            yield "a teacher in 4 bits: objective.teacher_quantize=nf4"
    if job.fp32_masters and job.dtype == torch.bfloat16 and config.optimizer.kind == "adamw":
        train = config.train.model_copy(update={"weight_dtype": "bf16"})
        if fits(with_sections(train=train, optimizer=config.optimizer.model_copy(update={"kind": "adamw8bit"}))):
            yield "weights and optimizer state in fewer bits: train.weight_dtype=bf16 optimizer.kind=adamw8bit"
    swapping = config.layout.model_copy(update={"recompute": "full", "swap_activations": True})
    if job.on_gpus and fits(with_sections(layout=swapping)):
        yield "activations in host memory: layout.recompute=full layout.swap_activations=true"
    for keys in (["offload"], ["offload", "swap_activations"]) if job.on_gpus else ():
        if fits(with_sections(layout=config.layout.model_copy(update=dict.fromkeys(keys, True)))):
            overrides = " ".join(f"layout.{key}=true" for key in keys)
            yield f"offload, with at least {offloaded_bytes(job, sizes) / GIB:,.0f} GiB of host memory: {overrides}"
            break
    shorter = (job.seq_len >> n for n in range(1, (job.seq_len // _MIN_SEQ_LEN).bit_length()))
    if length := next((n for n in shorter if fits(replace(job, seq_len=n))), None):
        yield f"a shorter row: data.seq_len={length // 2 if needs_of(config.objective).pairs else length}"


def _lora_sizes(job: Job) -> Sizes | None:
    try:
        with without_warnings():  # or the log would announce adapters that the user did not ask for
            return Sizes.of(job.meta_model(), job.config)
    except InputError:  # the model has no layer that takes an adapter
        return None
