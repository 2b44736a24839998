import time
from typing import Annotated

import typer

from samestep.cli.arguments import Processes, Settings, config_from
from samestep.cli.launch import as_rank
from samestep.config.duration import parse_seconds
from samestep.errors import InputError, reraise_as


def command(
    settings: Settings = None,
    nproc: Processes = None,
    stop_at: Annotated[int | None, typer.Option(min=1, metavar="STEP", help="Save and pause after this step.")] = None,
    time_limit: Annotated[
        str | None, typer.Option(metavar="3h50m", help="Save and pause before this much time has passed.")
    ] = None,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Resume even if the model, data or training settings differ.")
    ] = False,
) -> None:
    """Start a run, resume it, or say that it is finished."""
    began = time.monotonic()
    config = config_from(settings, needs=["model.name", "data.train", "output"])
    with reraise_as(InputError, f"--time-limit {time_limit}", ValueError):
        seconds = None if time_limit is None else parse_seconds(time_limit)

    with as_rank(config, nproc):
        from samestep.trainer.trainer import Trainer

        remaining = None if seconds is None else seconds - (time.monotonic() - began)
        Trainer(config).fit(stop_at=stop_at, time_limit_s=remaining, accept_changes=accept_changes)
