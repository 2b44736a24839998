"""The tokenizer of a run: the model's own, another's, or one token per byte."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from samestep.config.registry import REGISTERED
from samestep.config.schema import Model
from samestep.console import quiet_libraries
from samestep.errors import InputError, reraise_as
from samestep.models.hub import find_file, from_pretrained, missing_file_error
from samestep.models.special_tokens import set_special_tokens

log = logging.getLogger(__name__)

# Without any of these files, transformers creates a tokenizer with an empty vocabulary.
_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")

_TURN_START, _TURN_END = "<|im_start|>", "<|im_end|>"
_CHATML = """\
{%- if tools %}{{- '<|im_start|>system\\n<tools>\\n' }}
{%- for tool in tools %}{{- tool | tojson }}{{- '\\n' }}{%- endfor %}{{- '</tools><|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}{{- '<|im_start|>' + message.role + '\\n' }}
{%- if message.reasoning_content %}{{- '<think>' + message.reasoning_content + '</think>' }}{%- endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>' }}{{- (call.function or call) | tojson }}{{- '</tool_call>' }}
{%- endfor %}{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"""


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any | None = None  # None if the data is already token ids and the model has no tokenizer
    added: int = 0  # the number of tokens that are new to the model
    has_new_template: bool = False  # whether its chat template is not the model's own
    stop_tokens: tuple[int, ...] = ()  # the tokens that end a turn in the new template
    own_eos: int | None = None  # the tokenizer's EOS before `model.eos_token`


def load_vocabulary(spec: Model, has_chats: Callable[[], bool]) -> Vocabulary:
    name = tokenizer_source(spec)
    make = {"bytes": byte_tokenizer, **REGISTERED["tokenizer"]}.get(spec.tokenizer or "")
    tokenizer = make() if make else read_tokenizer(name, spec.trust_remote_code) if name else None
    if tokenizer is None:
        if spec.tokenizer or spec.chat_template or spec.add_tokens or spec.special_tokens:
            source = name or "the config"
            raise missing_file_error(
                source, f"{source} has no tokenizer; set model.tokenizer to a model that has, or to bytes"
            )
        return Vocabulary()
    added = _unknown_to_model(tokenizer, spec) + add_tokens(tokenizer, spec)
    own_eos, has_new_template = tokenizer.eos_token_id, True
    if spec.chat_template == "chatml" or (not spec.chat_template and not tokenizer.chat_template and has_chats()):
        size = len(tokenizer)
        tokenizer.add_tokens([_TURN_START, _TURN_END], special_tokens=True)
        adds_bos = tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        tokenizer.chat_template, count = "{{- bos_token }}" * adds_bos + _CHATML, len(tokenizer) - size
        log.info(f"Chats are written in ChatML, and the export gets that template; {count} tokens are added for it")
        added += count
    elif spec.chat_template:
        tokenizer.chat_template = read_template(Path(spec.chat_template))
    else:
        has_new_template = False
    set_special_tokens(tokenizer, spec.special_tokens)
    return Vocabulary(tokenizer, added, has_new_template, own_eos=own_eos)


def tokenizer_source(spec: Model) -> str | None:
    """`model.tokenizer`, or else the adapter if it has a tokenizer, or else the base model."""
    if spec.name is None or spec.tokenizer not in (None, spec.name):
        return spec.tokenizer
    adapter = spec.source.adapter
    return adapter if adapter and _has_tokenizer(adapter) else spec.source.base


def add_tokens(tokenizer: Any, spec: Model) -> int:
    """Applies `model.add_tokens`, and returns their number. One that the tokenizer has already keeps its id."""
    if spec.add_tokens:
        known = tokenizer.get_vocab()
        count = tokenizer.add_tokens([token for token in spec.add_tokens if token not in known])
        log.info(f"model.add_tokens: {count} tokens are added to the tokenizer, which now has {len(tokenizer):,}")
    return len(spec.add_tokens)


def _unknown_to_model(tokenizer: Any, spec: Model) -> int:
    """Counts the added tokens that the base model's own tokenizer does not have."""
    source, original = spec.source, None
    if spec.name and spec.init == "pretrained" and not source.legacy and tokenizer_source(spec) != source.base:
        with suppress(InputError):  # a tokenizer that does not load is one reason to set model.tokenizer
            original = read_tokenizer(source.base, spec.trust_remote_code)
    return 0 if original is None else len(tokenizer.get_added_vocab().items() - original.get_vocab().items())


def _has_tokenizer(name: str) -> bool:
    return any(find_file(name, file) for file in _FILES)


def read_tokenizer(name: str, trust_remote_code: bool = False) -> Any | None:
    if not _has_tokenizer(name):
        return None
    find_file(name, "chat_template.jinja")  # transformers would skip it silently during an outage
    # tokenizers raises a bare Exception.
    with reraise_as(InputError, f"cannot load the tokenizer of {name}", Exception), quiet_libraries():
        return from_pretrained(AutoTokenizer, name, trust_remote_code)


def byte_tokenizer() -> Any:
    """Ids 0 to 255 are UTF-8 bytes, 256 is BOS and 257 is EOS. Plain transformers can load it."""
    # ByteLevel writes a printable byte as itself, and the others as the characters from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(character for character in alphabet if ord(character) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(substitutes): byte for byte in range(256)}
    core = Tokenizer(models.BPE(vocabulary, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|bos|>", "<|eos|>"])
    core.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 256)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<|bos|>", eos_token="<|eos|>", pad_token="<|eos|>")


def read_template(file: Path) -> str:
    with reraise_as(InputError, f"cannot use the chat template {file}", OSError, ValueError, jinja2.TemplateError):
        template = file.read_text(encoding="utf-8-sig")
        list(jinja2.Environment().lex(template))
    return template
