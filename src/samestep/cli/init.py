import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from samestep.errors import InputError, reraise_as

_SCHEMA_FILE = "samestep.schema.json"
_CONFIG = f"""\
# yaml-language-server: $schema=./{_SCHEMA_FILE}
# Relative paths start at this file's folder. On the command line, KEY=VALUE overrides a key.
output: runs/first # checkpoints, metrics.jsonl, and at the end model/

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # a hub id or a folder
  # lora: {{rank: 16, alpha: 32}} # train an adapter, and leave the rest frozen
  # init: random # pretrain from random weights

data:
  train: chats.jsonl # chats or text: a file, folder, glob or URL
  eval: 0.05 # the fraction of data.train to hold out, or separate files
  # columns: {{instruction: question, output: answer}} # if your columns have other names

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
) -> None:
    """Write a short commented config to start from, and a JSON Schema for editors."""
    from samestep.config.json_schema import TITLE, json_schema

    schema_text = json.dumps(json_schema(), indent=1)
    if schema:
        print(schema_text)
        return
    if file.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"{file}: the name should end in .yaml")
    schema_file = file.with_name(_SCHEMA_FILE)
    with reraise_as(InputError, f"cannot write {file}", OSError):
        if file.exists() and (file.is_dir() or file.stat().st_size):
            raise InputError(f"{file} is there already; give another name, as in samestep init other.yaml")
        if schema_file.exists() and TITLE.encode() not in schema_file.read_bytes():
            raise InputError(f"{schema_file} is there already, and is not samestep's schema")
        file.parent.mkdir(parents=True, exist_ok=True)
        schema_file.write_text(schema_text + "\n", encoding="utf-8")
        file.write_text(_CONFIG, encoding="utf-8")
    print(_CONFIG, end="")
    quoted = shlex.quote(str(file))
    print(
        f"\nWrote {file}, and {_SCHEMA_FILE} for your editor. Set data.train, and then:\n"
        f"  samestep data {quoted}     # see what would be trained on\n  samestep train {quoted}",
        file=sys.stderr,
    )
