import os
from pathlib import Path
from typing import Annotated

import typer

from samestep.cli.arguments import Processes
from samestep.cli.launch import as_rank
from samestep.config import load_config
from samestep.config.schema import READING
from samestep.errors import InputError

_KEYS = ("layout", *(f"data.{key}" for key in READING if key not in ("train_on", "token_dtype", "end_token", "stream")))


def command(
    run_or_model: Annotated[
        str, typer.Argument(metavar="RUN_OR_MODEL", help="A run folder, a model or adapter folder, or a hub id.")
    ],
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PROMPT",
            help="Text, or an audio file to transcribe. With --input, overrides such as data.columns.prompt=question.",
            show_default=False,
        ),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N")] = 128,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, metavar="T", help="0 is greedy decoding. Default: 0 with audio, otherwise 0.7."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N")] = 0,
    image: Annotated[list[str] | None, typer.Option(metavar="FILE", help="An image to ask about. Repeatable.")] = None,
    audio: Annotated[list[str] | None, typer.Option(metavar="FILE", help="A clip to ask about. Repeatable.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python files that come with the model.")
    ] = False,
    source: Annotated[str | None, typer.Option("--input", metavar="FILE", help="Answer every record of it.")] = None,
    to: Annotated[str | None, typer.Option(metavar="FILE.jsonl", help="The records, with `generated` added.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not use the chat template.")] = False,
    nproc: Processes = None,
) -> None:
    """Generate text in the prompt format that the model was trained on, or transcribe an audio file."""
    words = words or []
    if source is None:
        if len(words) != 1 or to or nproc:
            raise InputError("give one PROMPT, in quotes, or else --input FILE --to FILE.jsonl")
        from samestep.inference import sample

        media = image or (), audio or ()
        return print(sample(run_or_model, words[0], max_new_tokens, temperature, seed, *media, trust_remote_code, raw))
    if to is None or "://" in to or not to.endswith(".jsonl"):
        raise InputError("--input needs --to FILE.jsonl, a local file")
    if image or audio:
        raise InputError("--image and --audio are for a PROMPT; with --input, the records name their files")
    for word in words:
        if not f"{word.partition('=')[0]}.".startswith(tuple(f"{key}." for key in _KEYS)):
            raise InputError(f"--input takes no PROMPT, and only the keys {', '.join(_KEYS)}; leave out {word!r}")
    config = load_config({"seed": seed, "data": {"text_unit": "line"}}, words)
    with as_rank(config, nproc):
        from samestep.answer_file import Options, answer_file
        from samestep.console import messages
        from samestep.distributed import rank_and_world_size

        source = source if "://" in source else os.path.abspath(os.path.expanduser(source))
        options = Options(max_new_tokens, temperature, raw, trust_remote_code)
        with messages(is_rank0=rank_and_world_size()[0] == 0):
            answer_file(run_or_model, source, Path(to).expanduser(), config, options)
