"""The arguments that commands share."""

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from samestep.config import Config, load_config

Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="A YAML, JSON or TOML file, and overrides such as optimizer.lr=1e-4.",
        show_default=False,
    ),
]
Processes = Annotated[
    int | None,
    typer.Option("--nproc", min=1, metavar="N", help="Processes on this machine. Default: one per GPU, or 1."),
]


def config_from(settings: list[str] | None, needs: Sequence[str]) -> Config:
    words = settings or []
    if words and ("=" not in words[0] or os.path.isfile(words[0])):
        return load_config(words[0], words[1:], needs)
    return load_config(None, words, needs)
