from typing import Annotated

import typer


def command(
    run_or_model: Annotated[
        str, typer.Argument(metavar="RUN_OR_MODEL", help="A run folder, a model or adapter folder, or a hub id.")
    ],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="Text, or an audio file to transcribe.")],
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
) -> None:
    """Generate text in the prompt format that the model was trained on, or transcribe an audio file."""
    from samestep.inference import sample

    print(sample(run_or_model, prompt, max_new_tokens, temperature, seed, image or (), audio or (), trust_remote_code))
