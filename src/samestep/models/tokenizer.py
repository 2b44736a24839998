"""The tokenizer of a run: the model's own, another's, or one token per byte."""

from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from samestep.config.schema import Model
from samestep.console import quiet_libraries
from samestep.errors import InputError, first_line
from samestep.models.hub import find_file

# Given none of these, transformers makes up a tokenizer with an empty vocabulary.
_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def load_tokenizer(spec: Model) -> Any | None:
    """None if the model has no tokenizer and none is named: token ids need none."""
    name = spec.tokenizer or spec.name
    tokenizer = byte_tokenizer() if spec.tokenizer == "bytes" else read_tokenizer(name) if name else None
    if tokenizer is None and (spec.tokenizer or spec.chat_template):
        raise InputError(
            f"{name or 'the config'} has no tokenizer; set model.tokenizer to a model that has, or to bytes"
        )
    if tokenizer is not None and spec.chat_template:
        tokenizer.chat_template = _read_template(Path(spec.chat_template))
    return tokenizer


def read_tokenizer(name: str) -> Any | None:
    if not any(find_file(name, file) for file in _FILES):
        return None
    try:
        with quiet_libraries():
            return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # tokenizers raises the bare class
        raise InputError(f"cannot load the tokenizer of {name}: {first_line(error)}") from None


def byte_tokenizer() -> Any:
    """Ids 0 to 255 are the bytes of UTF-8, 256 begins a text and 257 ends it. Plain transformers loads it."""
    # ByteLevel writes a printable byte as itself, and the others as the characters from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(character for character in alphabet if ord(character) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    core = Tokenizer(models.BPE(vocabulary, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|bos|>", "<|eos|>"])
    core.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 256)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<|bos|>", eos_token="<|eos|>", pad_token="<|eos|>")


def _read_template(file: Path) -> str:
    try:
        template = file.read_text(encoding="utf-8-sig")
        list(jinja2.Environment().lex(template))
    except (OSError, ValueError, jinja2.TemplateError) as error:
        raise InputError(f"cannot use the chat template {file}: {first_line(error)}") from None
    return template
