"""Runs a command on several local processes, with torchrun's launcher."""

import faulthandler
import logging
import os
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from samestep.cli import slurm
from samestep.config import Config
from samestep.errors import InputError, LostPeer, RunError, SamestepError

_LAUNCHER = "SAMESTEP_LAUNCHER_PID"
_FLIGHT_RECORDER_SIZE = 2000  # The number of recent collectives in a hang report.
_LOST_PEER_DELAY_SECONDS = 2


@contextmanager
def as_rank(config: Config, processes: int | None) -> Iterator[None]:
    """Run the block as one rank. If this process should launch several, start them and exit with their status."""
    in_job = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if in_job and processes and _LAUNCHER not in os.environ and str(processes) != os.environ.get("LOCAL_WORLD_SIZE"):
        raise InputError(f"--nproc {processes} contradicts the launcher that started this process; leave it out")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        parent = int(os.environ.get(_LAUNCHER) or os.getppid())
        threading.Thread(target=_exit_with_launcher, args=(parent,), daemon=True).start()

    task = None if in_job else slurm.task(os.environ)
    if task and task.size > task.nodes and processes and processes != task.local_size:
        raise InputError(f"--nproc {processes} contradicts srun's {task.local_size} tasks on this node; leave it out")
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:  # The same setting's older name.
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", str(_FLIGHT_RECORDER_SIZE))
    with suppress(OSError, ValueError):  # Standard error may not be a real file.
        faulthandler.enable()  # Print the Python stack after a crash in native code.

    import torch

    if not in_job:
        gpus = torch.accelerator.device_count() if config.layout.device != "cpu" else 0
        if (task is None or task.size == task.nodes) and (processes or gpus) > 1:
            sys.exit(_launch(processes or gpus, task))
        os.environ.update(task.variables() if task else {})
    try:
        yield
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)  # Do not wait for other ranks or for a save.
    except Exception as error:
        if "TORCHELASTIC_ERROR_FILE" in os.environ:
            from torch.distributed.elastic.multiprocessing.errors import get_error_handler

            if isinstance(error, LostPeer):  # The launcher reports the first failure, which should be the cause.
                time.sleep(_LOST_PEER_DELAY_SECONDS)
            with suppress(OSError):
                get_error_handler().record_exception(error)
        if torch.distributed.is_initialized() and (isinstance(error, LostPeer) or not isinstance(error, SamestepError)):
            message = f"error: {error}" if isinstance(error, LostPeer) else traceback.format_exc()
            print(message, file=sys.stderr, flush=True)
            os._exit(1)  # A clean shutdown would deadlock with ranks that are waiting for this one.
        raise
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _exit_with_launcher(launcher: int) -> None:
    """torchrun starts each rank in a new session, so the ranks would outlive a killed launcher."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


def _launch(processes: int, task: slurm.Task | None) -> int:
    """Start the ranks and return their exit status. With a `task`, srun has started one launcher on each node."""
    import psutil
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from samestep.callbacks.stopping import STOP_SIGNALS

    received: list[int] = []

    def forward_signal(number: int, frame: FrameType | None) -> None:
        # A rank that is blocked in a collective would not notice a second Ctrl-C, so it is killed.
        is_second_ctrl_c, ranks = bool(received) and number == signal.SIGINT, psutil.Process().children()
        received.append(number)
        for rank in ranks:
            # Windows cannot send SIGINT and raises ValueError, but there the console gives Ctrl-C to every rank.
            with suppress(psutil.NoSuchProcess, ValueError):
                rank.kill() if is_second_ctrl_c else rank.send_signal(number)
        if is_second_ctrl_c or not ranks:
            os._exit(128 + number)

    # torchrun would kill the ranks 30 s after these signals, however long their checkpoint takes.
    for number in STOP_SIGNALS:
        signal.signal(number, forward_signal)
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith("torch.distributed.") and isinstance(logger, logging.Logger):
            logger.setLevel(logging.CRITICAL)  # The ranks print clearer errors themselves.

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // processes)))
    os.environ[_LAUNCHER] = str(os.getpid())
    rendezvous: dict[str, Any] = {"rdzv_backend": "c10d", "rdzv_endpoint": "localhost:0", "local_addr": "localhost"}
    if task:
        rendezvous = {"rdzv_backend": "static", "rdzv_endpoint": f"{task.address}:{task.port}"}
    job = LaunchConfig(
        min_nodes=task.nodes if task else 1,
        max_nodes=task.nodes if task else 1,
        nproc_per_node=processes,
        run_id=f"slurm-{task.port}" if task else uuid.uuid4().hex,
        rdzv_configs={"rank": task.rank} if task else {},
        max_restarts=0,
        signals_to_handle="SIGHUP,SIGQUIT",
        **rendezvous,
    )
    try:
        elastic_launch(job, sys.executable)("-m", "samestep", *sys.argv[1:])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        statuses = [other.exitcode for other in error.failures.values() if other.exitcode > 0]
        if received and not statuses and -failure.exitcode == received[0]:  # Stopped before the first step.
            return 128 + received[0]
        if statuses and failure.exitcode in (*statuses, -signal.SIGTERM):
            return max(statuses)
        raise RunError(f"rank {rank} was killed by {failure.signal_name()}; run the same command to resume") from None
    return 0
