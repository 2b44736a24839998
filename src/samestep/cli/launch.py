"""Running a command on several local processes, through torchrun's own machinery."""

import logging
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from samestep.config import Config
from samestep.errors import InputError, RunError

_LAUNCHER = "SAMESTEP_LAUNCHER_PID"
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1")


@contextmanager
def as_rank(config: Config, processes: int | None) -> Iterator[None]:
    """Run the block as one rank. If several are wanted and this is none yet, start them and exit as they do."""
    in_job = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if in_job and processes and _LAUNCHER not in os.environ and str(processes) != os.environ.get("LOCAL_WORLD_SIZE"):
        raise InputError(f"--nproc {processes} contradicts the launcher that started this process; leave it out")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        parent = int(os.environ.get(_LAUNCHER) or os.getppid())
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()

    import torch

    if not in_job:
        gpus = torch.cuda.device_count() if config.layout.device in ("auto", "cuda") else 0
        if (processes := processes or gpus) > 1:
            sys.exit(_launch(processes))
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _exit_with(launcher: int) -> None:
    """torchrun gives each rank a session of its own, so a killed launcher would leave them training."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


def _launch(processes: int) -> int:
    import psutil
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    def pass_on(number: int, frame: FrameType | None) -> None:
        ranks = psutil.Process().children()
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)
        if not ranks:
            os._exit(128 + number)

    # torchrun would kill the ranks 30 s after these signals, however long their checkpoint takes.
    for name in _STOP_SIGNALS:
        signal.signal(getattr(signal, name), pass_on)
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith("torch.distributed.") and isinstance(logger, logging.Logger):
            logger.setLevel(logging.CRITICAL)  # the ranks say what went wrong, and say it better

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // processes)))
    os.environ[_LAUNCHER] = str(os.getpid())
    job = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,
        signals_to_handle="SIGHUP,SIGQUIT",
    )
    try:
        elastic_launch(job, sys.executable)("-m", "samestep", *sys.argv[1:])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        statuses = [other.exitcode for other in error.failures.values() if other.exitcode > 0]
        if statuses and failure.exitcode != -signal.SIGKILL:
            return max(statuses)
        raise RunError(f"rank {rank} was killed by {failure.signal_name()}; the same command goes on") from None
    return 0
