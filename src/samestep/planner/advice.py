"""When nothing fits: the changes after which something would, by formula."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from samestep.config.schema.model import Lora
from samestep.errors import InputError
from samestep.planner.cluster import GIB
from samestep.planner.job import Job, Sizes
from samestep.planner.memory import estimate
from samestep.planner.search import Option, opened, options

_MOST_DEVICES, _SHORTEST_ROW = 4096, 128


def why_not(job: Job, sizes: Sizes, found: list[Option]) -> str:
    least, cluster = min(option.memory.total for option in found), job.cluster
    errors = (each.memory.total / estimate(job, sizes, each.layout)[0].total for each in found if each.traced)
    limit = cluster.usable_bytes / max([1, *errors])  # or it would advise what a trace has just ruled out
    remedies = [f"  {remedy}" for remedy in _remedies(job, sizes, limit)]
    return "\n".join([
        f"no layout is predicted to fit on {cluster.size} x {cluster.device.name}: the smallest needs "
        f"{least / GIB:.1f} GiB, and {cluster.usable_bytes / GIB:.1f} GiB of a device can be used.",
        "Each of these is predicted to fit:" if remedies else "No single change that was tried would fit either.",
        *remedies,
    ])  # fmt: skip


def _remedies(job: Job, sizes: Sizes, limit: float) -> Iterator[str]:
    config, asked, cluster = job.config, job.config.layout, job.cluster

    def fits(other: Job, own: Sizes = sizes) -> bool:
        return any(option.memory.total <= limit for option in options(other, own))

    def laid_out(layout: Any) -> Job:
        return replace(job, config=config.model_copy(update={"layout": layout}))

    if fits(laid_out(opened(type(asked)()))):
        yield "another layout: set all six axes to auto, and leave its other keys out"
    more = (cluster.size << n for n in range(1, (_MOST_DEVICES // cluster.size).bit_length()))
    if size := next((n for n in more if fits(replace(job, cluster=replace(cluster, size=n)))), None):
        yield f"more GPUs: --gpus {size}"
    if config.model.lora is None:
        tuned = replace(
            job, config=config.model_copy(update={"model": config.model.model_copy(update={"lora": Lora()})})
        )
        if (own := _sizes_of(tuned)) and fits(tuned, own):
            yield f"LoRA: model.lora.rank={Lora().rank}"
    for keys in (["offload"], ["offload", "swap_activations"]) if job.on_gpus else ():
        if fits(laid_out(asked.model_copy(update=dict.fromkeys(keys, True)))):
            host = 16 * sizes.cost.trainable + job.dtype.itemsize * (sizes.cost.parameters - sizes.cost.trainable)
            words = " ".join(f"layout.{key}=true" for key in keys)
            yield f"offload, with at least {host / GIB:,.0f} GiB of host memory in all: {words}"
            break
    shorter = (job.seq_len >> n for n in range(1, (job.seq_len // _SHORTEST_ROW).bit_length()))
    if length := next((n for n in shorter if fits(replace(job, seq_len=n))), None):
        yield f"a shorter row: data.seq_len={length // 2 if job.config.objective.kind == 'dpo' else length}"


def _sizes_of(job: Job) -> Sizes | None:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it would announce adapters that nobody asked for
    try:
        return Sizes.of(job.meta_model(), job.config)
    except InputError:  # the model has no layer for them
        return None
    finally:
        logging.disable(before)
