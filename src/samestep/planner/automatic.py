"""The layout of a run whose axes are `auto`: the plan's best, for the devices that it finds.

A trace needs a process without a group, so this module also runs as one.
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
from samestep.planner.advice import why_not
from samestep.planner.cluster import GIB
from samestep.planner.job import Job, Sizes
from samestep.planner.search import Option

log = logging.getLogger(__name__)

_ROOMY = 0.5  # of the usable memory. Below it the formula's error does not matter


def best_layout(job: Job, model: Any, training: bool) -> Layout:
    """The fastest that is predicted to fit, or else the smallest."""
    sizes, limit = Sizes.of(model, job.config), job.cluster.usable_bytes
    found = search.options(job, sizes)
    search.require_one(found, model, job)
    chose_stages = job.config.layout.pipeline == "auto" and found[0].layout.pipeline > 1
    if training and (chose_stages or found[0].memory.total > _ROOMY * limit):
        found = _confirmed_apart(job, found)
    fitting = search.fitting(found, limit)
    if not any(option.traced and option.layout.pipeline > 1 for option in found):
        # Only a pass shows that a model can be cut into stages, and the run would refuse one that cannot.
        fitting = [option for option in fitting if option.layout.pipeline == 1] or fitting
    if fitting:
        best = fitting[0]
    else:
        best = min(found, key=lambda option: option.memory.total)
        log.warning(f"Taking the smallest layout, though {why_not(job, sizes, found)}")
    log.info(
        f"Planned for {job.cluster.size} x {job.cluster.device.name}: predicted {best.memory.total / GIB:.1f} GiB "
        f"a device by {'trace' if best.traced else 'formula'}, and {job.step_tokens / best.time.total:,.0f} tokens/s"
    )
    return best.layout


def _confirmed_apart(job: Job, found: list[Option]) -> list[Option]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "plan")
        file.write_bytes(pickle.dumps((job, found)))
        no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run([sys.executable, "-m", __name__, file], env=no_gpu, capture_output=True, text=True)
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
            log.warning(f"Memory is by formula only, since the trace failed: {cause}")
            return found
        for line in done.stderr.splitlines():
            if line.startswith(("warning: Memory", "warning: Leaving")):
                log.warning(line.removeprefix("warning: "))
        return pickle.loads(file.read_bytes())


def _confirm(file: Path) -> None:
    job, found = pickle.loads(file.read_bytes())
    with messages():
        for plugin in job.config.plugins:
            import_plugin(plugin)
        file.write_bytes(pickle.dumps(search.confirmed(job, Sizes.of(job.meta_model(), job.config), found, wanted=1)))


if __name__ == "__main__":
    _confirm(Path(sys.argv[1]))
