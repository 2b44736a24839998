"""The arguments that commands share."""

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from samestep.config import Config, load_config
from samestep.config.schema.bitwise import KEPT_KEYS
from samestep.errors import InputError, first_line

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


def config_of_run(run: str, overrides: list[str], replays: bool = False) -> Config:
    """The folder may have moved. Its layout was for the machine that trained it, so it is left out.

    A command that `replays` keeps the keys that decide a bitwise run's rounding.
    """
    from samestep import storage
    from samestep.config.syntax import read_yaml

    try:
        stored = read_yaml((storage.place(run) / "config.yaml").read_text(encoding="utf-8").encode())
    except OSError as error:
        cause = "it has no config.yaml" if isinstance(error, FileNotFoundError) else first_line(error)
        advice = "" if replays else f". To evaluate a model, write model.name={run}"
        raise InputError(f"{run} is not a run folder: {cause}{advice}") from None
    model = stored.get("model", {}) | {"trust_remote_code": False}  # The folder may be another person's.
    layout = {key: value for key, value in stored.get("layout", {}).items() if replays and key in KEPT_KEYS}
    return load_config(stored | {"output": run, "layout": layout, "model": model}, overrides, needs=["model.name"])
