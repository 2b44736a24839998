from typing import Annotated

import typer

from samestep.cli.arguments import Processes, Settings, config_from
from samestep.cli.launch import as_rank
from samestep.errors import RunError


def command(
    settings: Settings = None,
    nproc: Processes = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Steps to compare.")] = 2,
) -> None:
    """Run a few steps on this layout and in plain PyTorch, and compare every parameter's gradient."""
    config = config_from(settings, needs=["model.name"])
    with as_rank(config, nproc):
        from samestep.console import messages
        from samestep.distributed import rank_and_world_size
        from samestep.trainer.verify import WITHIN, verify

        first = rank_and_world_size()[0] == 0
        with messages(is_rank0=first):
            verdict = verify(config, steps)
        if first:
            for name, difference in verdict.differences.items():
                print(f"{difference:8.1e}  {name}" + "  DIFFERS" * (difference > WITHIN))
            for step, (ours, plain) in enumerate(verdict.losses, start=1):
                print(f"step {step}: loss {ours:.7f}, and {plain:.7f} in plain PyTorch")
            if verdict.agrees:
                print(verdict.summary)
        if not verdict.agrees:
            raise RunError(verdict.summary)
