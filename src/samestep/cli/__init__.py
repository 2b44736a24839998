"""The command line. Each command imports torch only after its config has been checked."""

import os
import sys
import time
from typing import Annotated

import typer

import samestep
from samestep.cli import data, eval, export, generate, init, plan, report, train, verify
from samestep.errors import Hang, Interrupted, SamestepError

_RANK0_HEAD_START_SECONDS = 20  # Exiting after importing torch takes several seconds on a busy machine.

app = typer.Typer(
    help="Pretrain and fine-tune language models, with the same step on any layout.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Importing rich's help formatter takes longer than everything else.
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in (init, train, eval, export, generate, data, verify, plan, report):
    app.command(_module.__name__.rpartition(".")[2])(_module.command)


def _show_version(requested: bool) -> None:
    if requested:
        print(f"samestep {samestep.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    from samestep.console import quiet_imports  # It imports rich, which --help and --version do not need.

    quiet_imports()


def main() -> None:
    try:
        app(prog_name="samestep")
    except SamestepError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # All ranks usually have the same error. Let local rank 0 print it; the launcher then ends the others.
            time.sleep(_RANK0_HEAD_START_SECONDS)
        print(error if isinstance(error, Interrupted) else f"error: {error}", file=sys.stderr, flush=True)
        if isinstance(error, Hang):  # Python would wait for the function's threads.
            sys.stdout.flush()
            os._exit(error.status)
        sys.exit(error.status)
