"""Chooses the layout of a run whose axes are `auto`: the best one that the planner finds for the job's devices.

A trace needs a process without a process group, so this module also runs as a subprocess.
"""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from samestep.config.registry import import_plugin
from samestep.console import messages
from samestep.engine.layout import Layout
from samestep.planner import search
from samestep.planner.advice import explain_no_fit
from samestep.planner.cluster import GIB
from samestep.planner.job import Job, Sizes
from samestep.planner.search import Candidate

log = logging.getLogger(__name__)

_TRACE_ABOVE = 0.5  # of the usable memory. Below this share, the formula's error cannot change the choice


def best_layout(job: Job, model: Any, training: bool) -> Layout:
    """The fastest layout that is predicted to fit, or the smallest if none is."""
    sizes, limit = Sizes.of(model, job.config, media=job.architecture.media), job.cluster.usable_bytes
    candidates = search.ranked_candidates(job, sizes)
    search.require_any(candidates, model, job)
    chose_pipeline = job.config.layout.pipeline == "auto" and candidates[0].layout.pipeline > 1
    is_tight = candidates[0].memory.total > _TRACE_ABOVE * limit
    if training and not job.architecture.media and (chose_pipeline or is_tight):
        candidates = _trace_in_subprocess(job, candidates)
    fitting = search.best_fitting(candidates, limit)
    if not any(candidate.traced and candidate.layout.pipeline > 1 for candidate in candidates):
        # Only a trace shows that a model can be split into stages, and the run would refuse one that cannot.
        fitting = [candidate for candidate in fitting if candidate.layout.pipeline == 1] or fitting
    if not fitting:
        log.warning(f"Using the smallest layout, although {explain_no_fit(job, sizes, candidates)}")
    best = fitting[0] if fitting else min(candidates, key=lambda candidate: candidate.memory.total)
    log.info(
        f"Planned for {job.cluster.size} x {job.cluster.device.name}: predicted {best.memory.total / GIB:.1f} GiB per "
        f"device (from a {'trace' if best.traced else 'formula'}) and {job.step_tokens / best.time.total:,.0f} tokens/s"
    )
    return best.layout


def _trace_in_subprocess(job: Job, candidates: list[Candidate]) -> list[Candidate]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "plan")
        file.write_bytes(pickle.dumps((job, candidates)))
        no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        process = subprocess.run([sys.executable, "-m", __name__, file], env=no_gpu, capture_output=True, text=True)
        if process.returncode:
            cause = (process.stderr.strip().splitlines() or [f"status {process.returncode}"])[-1]
            log.warning(f"{search.FORMULA_ONLY} the trace failed: {cause}")
            return candidates
        for line in process.stderr.splitlines():
            if line.startswith(("warning: Memory", "warning: Leaving")):
                log.warning(line.removeprefix("warning: "))
        return pickle.loads(file.read_bytes())


def _subprocess_main(file: Path) -> None:
    job, candidates = pickle.loads(file.read_bytes())
    with messages():
        for plugin in job.config.plugins:
            import_plugin(plugin)
        sizes = Sizes.of(job.meta_model(), job.config)
        file.write_bytes(pickle.dumps(search.trace_best(job, sizes, candidates, count=1)))


if __name__ == "__main__":
    _subprocess_main(Path(sys.argv[1]))
