"""A config's plan, as data and as text."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from samestep.config import Config
from samestep.engine.kernel_selection import worth_compiling
from samestep.engine.layout import compiles
from samestep.errors import InputError
from samestep.modalities.detect import is_speech
from samestep.objectives.registry import needs_of
from samestep.planner import search
from samestep.planner.advice import why_not
from samestep.planner.cluster import GIB, Cluster
from samestep.planner.job import Job, Sizes
from samestep.planner.search import AXES, Option
from samestep.planner.timing import peak_flops

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    job: Job
    sizes: Sizes
    options: list[Option]  # that fit, the best first
    problem: str | None  # if there is none

    @classmethod
    def of(cls, config: Config, cluster: Cluster) -> "Plan":
        job = Job.of(config.model_copy(update={"layout": search.opened(config.layout)}), cluster)
        # A plan needs no data, but these keys may mean something else where there is a projection of frames.
        look = bool(config.model.freeze or config.model.keep_trainable or config.optimizer.groups)
        job = replace(job, has_audio=is_speech(config, needs_of(config.objective), look=look, download=False))
        _refuse_as_a_run_would(job)
        model = job.meta_model()
        sizes = Sizes.of(model, config)
        job = replace(job, compile=_compiles(job, sizes))
        found = search.options(job, sizes)
        search.require_one(found, model, job)
        if config.train.batch_size < cluster.size:
            log.warning(f"train.batch_size is {config.train.batch_size}, which is less than a row for each device")
        found = search.confirmed(job, sizes, found)
        fitting = search.fitting(found, cluster.usable_bytes)
        return cls(job, sizes, fitting, None if fitting else why_not(job, sizes, found))

    def records(self) -> list[dict[str, Any]]:
        job, asked = self.job, self.job.config.layout
        flops = self.sizes.cost.flops(job.step_tokens, job.step_tokens, job.step_tokens * (job.seq_len + 1) // 2)
        given = asked.model_dump(mode="json", exclude_unset=True)
        return [
            {
                "layout": given | search.overrides(option.layout),
                "memory_gib": option.memory.total / GIB,
                "tokens_per_s": job.step_tokens / option.time.total,
                "memory_parts_gib": {part: size / GIB for part, size in option.memory._asdict().items()},
                "memory_from": "trace" if option.traced else "formula",
                "step_s": option.time.total,
                "step_parts_s": option.time._asdict(),
                "mfu": flops / (option.time.total * peak_flops(job) * job.cluster.size),
                "hours": None if job.steps is None else job.steps * option.time.total / 3600,
                "overrides": [f"layout.{k}={str(v).lower()}" for k, v in search.overrides(option.layout).items()],
            }
            for option in self.options
        ]

    def text(self, top: int) -> str:
        job, cluster, records = self.job, self.job.cluster, self.records()
        lines = [
            f"Predictions, not measurements, for {self.sizes.cost.parameters:,} parameters in {job.precision} on "
            f"{cluster.size} x {cluster.device.name} ({min(cluster.size, cluster.node_size)} a node).",
            f"A step is {job.config.train.batch_size} full rows of {job.seq_len} tokens. "
            f"{cluster.usable_bytes / GIB:.1f} GiB of a device can be used.",
        ]
        for number, record in enumerate(records[:top], start=1):
            axes = ", ".join(f"{axis} {n}" for axis in AXES if (n := record["layout"][axis]) > 1) or "one device"
            memory = ", ".join(f"{part} {size:.1f}" for part, size in record["memory_parts_gib"].items())
            time = ", ".join(f"{part} {seconds:.2f}" for part, seconds in record["step_parts_s"].items())
            finish = "" if record["hours"] is None else f", {_span(record['hours'])} to finish"
            lines += [
                "",
                f"{number}. {axes}: {record['tokens_per_s']:,.0f} tokens/s, MFU {record['mfu']:.0%}{finish}",
                f"   {record['memory_gib']:.1f} GiB by {record['memory_from']}: {memory}",
                f"   {record['step_s']:.2f} s a step: {time}",
                f"   {' '.join(record['overrides'])}",
            ]
        if len(records) > top:
            lines += ["", f"{len(records) - top} slower layouts fit too: see --top and --json."]
        if job.steps is None:
            lines += ["", "For the time to finish, give train.length in steps, rows or tokens."]
            if job.on_gpus and job.config.layout.compile == "auto":
                lines += ["The run is taken as long enough to compile for. If it is short, set layout.compile."]
        return "\n".join(lines)


def _refuse_as_a_run_would(job: Job) -> None:
    """A trace has neither fp8 nor compiled autograd, so it would not."""
    asked = job.config.layout
    if job.precision == "fp8" and asked.pipeline_schedule == "zero_bubble":
        raise InputError("the zero_bubble schedule does not work in fp8; set layout.pipeline_schedule=auto")
    if asked.compiled_autograd and asked.reshard is True and (job.cluster.size > 1 or asked.offload):
        raise InputError("layout.compiled_autograd reduces gradients once a step; set layout.reshard=false")


def _compiles(job: Job, sizes: Sizes) -> bool:
    """A short run does not, and then needs more memory."""
    load = job.load(sizes.cost)
    return compiles(job.config.layout, load, None if job.steps is None else worth_compiling(load, round(job.steps)))


def _span(hours: float) -> str:
    if hours > 48:
        return f"{hours / 24:.1f} days"
    return f"{hours:.1f} hours" if hours > 1 else f"{hours * 60:.1f} minutes"
