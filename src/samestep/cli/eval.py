import json
import os
from typing import Annotated

import typer

from samestep.cli.arguments import Processes, config_from, config_of_run
from samestep.cli.launch import as_rank
from samestep.errors import InputError


def command(
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN | CONFIG] [KEY=VALUE]...",
            help="A run folder or a config file, and overrides such as eval.scores=exact_match.",
            show_default=False,
        ),
    ] = None,
    nproc: Processes = None,
) -> None:
    """Evaluate the run's newest checkpoint, or the initial model."""
    words = settings or []
    is_run = bool(words) and (os.path.isdir(words[0]) or "://" in words[0].partition("=")[0])
    config = config_of_run(words[0], words[1:]) if is_run else config_from(words, needs=["model.name"])
    if config.data.eval is None and not config.eval.tasks:
        raise InputError("data.eval is missing; set it like data.eval=held_out.jsonl, or set eval.tasks")
    with as_rank(config, nproc):
        from samestep.distributed import rank_and_world_size
        from samestep.trainer.trainer import Trainer

        records = Trainer(config).evaluate()
        if rank_and_world_size()[0] == 0:
            print("\n".join(map(json.dumps, records)))
