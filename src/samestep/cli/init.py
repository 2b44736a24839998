import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from samestep.errors import InputError, reraise_as

_SCHEMA_FILE = "samestep.schema.json"
_HEADER = f"# yaml-language-server: $schema=./{_SCHEMA_FILE}\n"
_CONFIG = """\
# Relative paths start at this file's folder. On the command line, KEY=VALUE overrides a key.
output: runs/first # checkpoints, metrics.jsonl, and at the end model/

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # a hub id or a folder
  # lora: {rank: 16, alpha: 32} # train an adapter, and leave the rest frozen
  # init: random # pretrain from random weights

data:
  train: chats.jsonl # chats or text: a file, folder, glob or URL
  eval: 0.05 # the fraction of data.train to hold out, or separate files
  # columns: {instruction: question, output: answer} # if your columns have other names

train:
  length: 1 epoch # or 500 (steps), 2B tokens, 1e6 rows
  batch_size: 16 # the global batch size: rows per step over all devices

optimizer:
  lr: auto # 2e-5 for pretrained weights, 2e-4 for LoRA, 3e-4 for random ones

schedule:
  warmup: 5%

eval:
  every: 25%
  # prompts: ["Who are you?"] # answered at each evaluation

checkpoint:
  every: 15 minutes
"""


def command(
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="A new .yaml file.")] = Path("config.yaml"),
    schema: Annotated[bool, typer.Option("--schema", help="Only print the config's JSON Schema.")] = False,
    other: Annotated[
        Path | None,
        typer.Option("--from", metavar="OTHER.yaml", help="Translate a TRL, Axolotl or LLaMA-Factory config."),
    ] = None,
    devices: Annotated[
        int | None, typer.Option(min=1, help="With --from: how many devices it ran on, which decides the batch size.")
    ] = None,
    method: Annotated[str | None, typer.Option(help="With --from: TRL's command, such as sft or dpo.")] = None,
) -> None:
    """Write a short commented config to start from, and a JSON Schema for editors."""
    from samestep.config.json_schema import TITLE, json_schema

    if (devices or method) and not other:
        raise InputError("--devices and --method describe the config that --from names")
    schema_text = json.dumps(json_schema(), indent=1)
    if schema and other:
        raise InputError("--schema only prints the schema; leave out --from")
    if schema:
        print(schema_text)
        return
    if file.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"{file}: the name should end in .yaml")
    text, advice = _translated(other, file, devices, method) if other else (_CONFIG, "Set data.train, and then:")
    schema_file = file.with_name(_SCHEMA_FILE)
    with reraise_as(InputError, f"cannot write {file}", OSError):
        if file.exists() and (file.is_dir() or file.stat().st_size):
            raise InputError(f"{file} is there already; give another name, as in samestep init other.yaml")
        if schema_file.exists() and TITLE.encode() not in schema_file.read_bytes():
            raise InputError(f"{schema_file} is there already, and is not samestep's schema")
        file.parent.mkdir(parents=True, exist_ok=True)
        schema_file.write_text(schema_text + "\n", encoding="utf-8")
        file.write_text(_HEADER + text, encoding="utf-8")
    print(_HEADER + text, end="")
    quoted = shlex.quote(str(file))
    print(
        f"\nWrote {file}, and {_SCHEMA_FILE} for your editor. {advice}\n"
        f"  samestep data {quoted}     # see what would be trained on\n  samestep train {quoted}",
        file=sys.stderr,
    )


def _translated(other: Path, file: Path, devices: int | None, method: str | None) -> tuple[str, str]:
    """The text of the new config, and what to tell the user."""
    from samestep.config import translate
    from samestep.config.load import load_config, resolve_paths
    from samestep.config.syntax import read_file
    from samestep.config.translate import document

    given = read_file(other)
    try:
        translation = translate.from_file(given, other, devices, method)
        load_config(translation.config, has_eval=True)
    except InputError as error:
        raise InputError(f"cannot translate {other}: {error}") from None
    config = translation.config
    if file.absolute().parent != Path.cwd():  # Their paths start at the working directory, and ours at the file.
        config = resolve_paths(config, (), Path.cwd())
    lines = [f"It translates a config of {translation.trainer}.", *(f"{note}." for note in translation.notes)]
    if not devices:
        lines.append("If that job ran on more devices, translate it again with --devices.")
    if translation.unsupported:
        lines += ["These keys are not supported, so the run will differ:"]
        lines += [f"  {line}" for line in document.by_reason(translation.unsupported)]
    missing = [key for key in ("model.name", "data.train") if key not in translation.values]
    lines.append(f"Set {' and '.join(missing)}, and then:" if missing else "Next:")
    return document.to_text(translation, config), "\n".join(lines)
