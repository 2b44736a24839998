from typing import Annotated

import typer

from samestep.cli.arguments import Processes, Settings, config_from, config_of_run
from samestep.cli.launch import as_rank
from samestep.config import Config
from samestep.errors import InputError, RunError


def command(
    settings: Settings = None,
    nproc: Processes = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Steps to compare. Default: 2.")] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Recompute a bitwise RUN's newest checkpoint from the one before.")
    ] = False,
) -> None:
    """Run a few steps on this layout and in plain PyTorch, and compare every parameter's gradient."""
    if replay:
        if not settings or steps:
            raise InputError("--replay takes a run folder and no --steps, as in: samestep verify runs/chat --replay")
        return _replay(config_of_run(settings[0], settings[1:], replays=True), nproc)
    config = config_from(settings, needs=["model.name"])
    with as_rank(config, nproc):
        from samestep.console import messages
        from samestep.distributed import rank_and_world_size
        from samestep.trainer.verify import WITHIN, verify

        first = rank_and_world_size()[0] == 0
        with messages(is_rank0=first):
            verdict = verify(config, steps or 2)
        if first:
            for name, difference in verdict.differences.items():
                print(f"{difference:8.1e}  {name}" + "  DIFFERS" * (difference > WITHIN))
            for step, (ours, plain) in enumerate(verdict.losses, start=1):
                print(f"step {step}: loss {ours:.7f}, and {plain:.7f} in plain PyTorch")
            if verdict.agrees:
                print(verdict.summary)
        if not verdict.agrees:
            raise RunError(verdict.summary)


def _replay(config: Config, nproc: int | None) -> None:
    with as_rank(config, nproc):
        from samestep.console import messages
        from samestep.distributed import rank_and_world_size
        from samestep.trainer.replay import replay

        first = rank_and_world_size()[0] == 0
        with messages(is_rank0=first):
            result = replay(config)
        if not result.agrees:
            raise RunError(result.summary)
        if first:
            print(result.summary)
