"""Replacing a tokenizer's BOS, EOS and padding tokens by others of its vocabulary."""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from samestep.errors import InputError, brief

# Where the tokenizer itself puts each of them around a text.
_ENDS = {"bos_token": 0, "eos_token": -1}


def set_special_tokens(tokenizer: Any, tokens: Mapping[str, str]) -> None:
    for key, token in tokens.items():
        if token not in tokenizer.get_vocab():
            raise InputError(
                f"model.{key} = {brief(token)} is not a token of the tokenizer; list it in model.add_tokens"
            )
        end, old_id = _ENDS.get(key), getattr(tokenizer, f"{key}_id")
        is_added = end is not None and old_id is not None and tokenizer("a").input_ids[end] == old_id
        tokenizer.add_special_tokens({key: token})
        new_id = getattr(tokenizer, f"{key}_id")
        if is_added and tokenizer.is_fast:
            rules = json.loads(tokenizer.backend_tokenizer.to_str())
            _replace_added(rules["post_processor"], key == "bos_token", old_id, token, new_id)
            tokenizer.backend_tokenizer.post_processor = Tokenizer.from_str(json.dumps(rules)).post_processor
        if is_added and tokenizer("a").input_ids[end] != new_id:
            raise InputError(f"model.{key} cannot be replaced: this tokenizer adds its own to every text")


def _replace_added(processor: dict[str, Any], at_start: bool, old_id: int, token: str, new_id: int) -> None:
    """Edit a post-processor of tokenizer.json. BOS and EOS may be one token, so they are told apart by their place."""
    for inner in processor.get("processors", ()):
        _replace_added(inner, at_start, old_id, token, new_id)
    if (role := "cls" if at_start else "sep") in processor:  # BERT's and RoBERTa's
        processor[role] = [token, new_id]
    if processor["type"] == "TemplateProcessing":
        known = processor["special_tokens"]
        for pieces in (processor["single"], processor["pair"]):
            for at, piece in enumerate(pieces):
                special = piece.get("SpecialToken")
                if special and known[special["id"]]["ids"] == [old_id] and (at == 0) == at_start:
                    special["id"] = token
        known[token] = {"id": token, "ids": [new_id], "tokens": [token]}
