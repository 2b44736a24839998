"""The result of `samestep plan`, as records and as text."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from samestep.config import Config
from samestep.engine.kernel_selection import check_fp8_schedule, worth_compiling
from samestep.engine.layout import should_compile
from samestep.errors import InputError
from samestep.modalities.detect import is_speech, plans_with_processor
from samestep.modalities.model_source import with_model_source
from samestep.objectives.registry import needs_of
from samestep.parallel.mesh import MODEL_AXES
from samestep.planner import search
from samestep.planner.advice import explain_no_fit
from samestep.planner.cluster import GIB, Cluster
from samestep.planner.job import Job, Sizes, rows_per_step
from samestep.planner.search import AXES, Candidate
from samestep.planner.timing import peak_flops

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    job: Job
    sizes: Sizes
    candidates: list[Candidate]  # those that fit, the best first
    problem: str | None  # the explanation, if none fits

    @classmethod
    def of(cls, config: Config, cluster: Cluster) -> "Plan":
        config = with_model_source(config, may_resume=False)
        media = plans_with_processor(config, needs_of(config.objective))
        requested = search.with_auto_axes(config.layout, config.train.bitwise)
        job = Job.of(config.model_copy(update={"layout": requested}), cluster, media)
        # A plan reads the data only if these keys are set, because their patterns may match the speech layers.
        look = bool(config.model.freeze or config.model.keep_trainable or config.optimizer.groups)
        if not media and not job.architecture.classifier:
            job = replace(job, has_audio=is_speech(config, needs_of(config.objective), look=look, download=False))
        _check_untraced_options(job)
        model = job.meta_model()
        sizes = Sizes.of(model, config, media=media)
        job = replace(job, compile=_compiles(job, sizes))
        ranked = search.ranked_candidates(job, sizes)
        search.require_any(ranked, model, job)
        if rows_per_step(config) < cluster.size:
            log.warning(f"train.batch_size is {config.train.batch_size}, which is less than one row per device")
        ranked = search.trace_best(job, sizes, ranked)
        fitting = search.best_fitting(ranked, cluster.usable_bytes)
        return cls(job, sizes, fitting, None if fitting else explain_no_fit(job, sizes, ranked))

    def records(self) -> list[dict[str, Any]]:
        job, requested = self.job, self.job.config.layout
        work = job.step_tokens, job.step_tokens, job.step_tokens * (job.seq_len + 1) // 2
        flops = sum(sizes.cost.flops(*work) for sizes in (self.sizes, job.teacher) if sizes)
        if tower := self.sizes.tower:
            flops += tower.flops_per_position * tower.positions(job.step_tokens, rows_per_step(job.config))
        explicit = requested.model_dump(mode="json", exclude_unset=True)
        return [
            {
                "layout": explicit | search.overrides(candidate.layout),
                "memory_gib": candidate.memory.total / GIB,
                "tokens_per_s": job.step_tokens / candidate.time.total,
                "memory_parts_gib": {part: size / GIB for part, size in candidate.memory._asdict().items()},
                "memory_from": "trace" if candidate.traced else "formula",
                "step_s": candidate.time.total,
                "step_parts_s": candidate.time._asdict(),
                "mfu": flops / (candidate.time.total * peak_flops(job) * job.cluster.size),
                "hours": None if job.steps is None else job.steps * candidate.time.total / 3600,
                "overrides": [f"layout.{k}={str(v).lower()}" for k, v in search.overrides(candidate.layout).items()],
            }
            for candidate in self.candidates
        ]

    def text(self, top: int) -> str:
        job, cluster, records = self.job, self.job.cluster, self.records()
        lines = [
            f"Predictions, not measurements, for {self.sizes.cost.parameters:,} parameters in {job.precision} on "
            f"{cluster.size} x {cluster.device.name} ({min(cluster.size, cluster.node_size)} per node).",
            f"Each step has {rows_per_step(job.config)} full rows of {job.seq_len} tokens. "
            f"Usable memory is {cluster.usable_bytes / GIB:.1f} GiB per device.",
        ]
        if job.needs.samples:
            lines += ["A row is a prompt with one sample. The times leave out sampling, which uses the free memory."]
        if tower := self.sizes.tower:
            lines += ["Each row is assumed to " + ("be all images." if tower.positions_per_token else "have one clip.")]
        if job.teacher:
            lines += [f"The memory and the time include a teacher of {job.teacher.cost.parameters:,} parameters."]
        for number, record in enumerate(records[:top], start=1):
            axes = ", ".join(f"{axis} {n}" for axis in AXES if (n := record["layout"][axis]) > 1) or "one device"
            memory = ", ".join(f"{part} {size:.1f}" for part, size in record["memory_parts_gib"].items())
            time = ", ".join(f"{part} {seconds:.2f}" for part, seconds in record["step_parts_s"].items())
            finish = "" if record["hours"] is None else f", {_duration(record['hours'])} to finish"
            lines += [
                "",
                f"{number}. {axes}: {record['tokens_per_s']:,.0f} tokens/s, MFU {record['mfu']:.0%}{finish}",
                f"   Peak memory {record['memory_gib']:.1f} GiB (from a {record['memory_from']}): {memory}",
                f"   Step time {record['step_s']:.2f} s: {time}",
                f"   {' '.join(record['overrides'])}",
            ]
        if len(records) > top:
            lines += ["", f"{len(records) - top} slower layouts also fit. To see them, use --top or --json."]
        if job.steps is None:
            lines += ["", "To see the time to finish, set train.length in steps, rows or tokens."]
            if job.on_gpus and job.config.layout.compile == "auto":
                lines += ["This assumes a run long enough to compile. For a short one, set layout.compile=false."]
        return "\n".join(lines)


def _check_untraced_options(job: Job) -> None:
    """Refuse what a run would refuse. A trace uses neither fp8 nor compiled autograd, so it would miss these."""
    requested = job.config.layout
    check_fp8_schedule(requested, job.precision)
    model_axes = [axis for axis in MODEL_AXES if getattr(requested, axis) != 1]
    if job.architecture.media and (model_axes or job.precision == "fp8"):
        refused = f"layout.{model_axes[0]}" if model_axes else "train.precision = fp8"
        raise InputError(f"{refused} is not possible with a model that takes images or audio through its processor")
    if requested.compiled_autograd and requested.reshard is True and (job.cluster.size > 1 or requested.offload):
        raise InputError("layout.compiled_autograd reduces gradients once a step; set layout.reshard=false")


def _compiles(job: Job, sizes: Sizes) -> bool:
    """A short run is not compiled, and then needs more memory."""
    workload = job.workload(sizes.cost)
    worthwhile = None if job.steps is None else worth_compiling(workload, round(job.steps))
    return should_compile(job.config.layout, workload, worthwhile)


def _duration(hours: float) -> str:
    if hours > 48:
        return f"{hours / 24:.1f} days"
    return f"{hours:.1f} hours" if hours > 1 else f"{hours * 60:.1f} minutes"
