import sys
from pathlib import Path
from typing import Annotated

import typer

from samestep.errors import InputError, did_you_mean

_DTYPES = {
    "fp32": "fp32",
    "bf16": "bf16",
    "fp16": "fp16",
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
}


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, or an earlier export.")],
    step: Annotated[int | None, typer.Option(metavar="N", help="Default: the newest checkpoint.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="D", help="fp32, bf16 or fp16. Default: the run's.")] = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"--dtype {dtype}: should be fp32, bf16 or fp16{did_you_mean(dtype, _DTYPES)}")

    from samestep.checkpoint.run_folder import RunFolder

    store = RunFolder(run).checkpoints
    if not (steps := store.steps()):
        raise InputError(f"{run} is not a run folder with a checkpoint")
    if step is not None and step not in steps:
        raise InputError(f"{run} has no checkpoint of step {step}; it has {', '.join(map(str, steps))}")

    from samestep.build.export import export_checkpoint

    step = steps[-1] if step is None else step
    folder = export_checkpoint(store.at(step), to, _DTYPES.get(dtype or ""))
    print(f"Exported step {step} to {folder}", file=sys.stderr)
