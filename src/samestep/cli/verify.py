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
        worst = max(verdict.differences, key=verdict.differences.__getitem__)
        summary = (
            f"the worst gradient is off by {verdict.differences[worst]:.1e} ({worst}), and {WITHIN:.0e} is allowed"
        )
        if first:
            for name, difference in verdict.differences.items():
                print(f"{difference:8.1e}  {name}" + "  DIFFERS" * (difference > WITHIN))
            for step, (ours, plain) in enumerate(verdict.losses, start=1):
                print(f"step {step}: loss {ours:.7f}, and {plain:.7f} in plain PyTorch")
            if verdict.agrees:
                print(f"This layout takes the same step as plain PyTorch: {summary}.")
        if not verdict.agrees:
            raise RunError(f"this layout and plain PyTorch disagree: {summary}")
