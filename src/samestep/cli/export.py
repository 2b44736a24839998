import sys
from typing import Annotated

import typer

from samestep.errors import InputError, did_you_mean

_DTYPES = {"fp32": "fp32", "bf16": "bf16", "fp16": "fp16", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder: a path or a URL.")],
    to: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder, or an earlier export.")],
    step: Annotated[int | None, typer.Option(metavar="N", help="Default: the newest checkpoint.")] = None,
    best: Annotated[str | None, typer.Option(metavar="NAME", help="The best step under this eval.best rule.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="D", help="fp32, bf16 or fp16. Default: the run's.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge a LoRA adapter into the base weights.")] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python files that come with the model.")
    ] = False,
) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"--dtype {dtype}: should be fp32, bf16 or fp16{did_you_mean(dtype, _DTYPES)}")
    if step is not None and best is not None:
        raise InputError("give --step or --best, not both")

    from samestep import storage
    from samestep.checkpoint.run_folder import RunFolder
    from samestep.console import messages

    with messages():
        checkpoint = RunFolder(run).checkpoint(step, best)

        from samestep.export.publish import publish_export
        from samestep.modalities.model_spec import check_trusted

        check_trusted(checkpoint, trust_remote_code)
        folder = publish_export(checkpoint, storage.place(to), _DTYPES.get(dtype or ""), merge)
    print(f"Exported step {checkpoint.metadata['state']['step']} to {folder}", file=sys.stderr)
