"""A model's config, and the weightless module that is built from it."""

import copy
import hashlib
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSpeechSeq2Seq,
    GenerationConfig,
)
from transformers.models.auto import modeling_auto

from samestep.config.schema import Model
from samestep.console import quiet_libraries
from samestep.errors import InputError, brief, did_you_mean, first_line
from samestep.models.hub import find_file
from samestep.models.replacements import with_replacements
from samestep.models.tokenizer import Vocabulary
from samestep.schedule import derive_seed

log = logging.getLogger(__name__)

# Older spellings that configs still take and rewrite, so that no attribute shows them.
_REWRITTEN = ("rope_theta", "rope_scaling", "head_dim", "partial_rotary_factor")
_SMALL_PARAMETER = 16
_NOT_ARCHITECTURE = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "_commit_hash")


@dataclass(frozen=True)
class ModelModalities:
    """What a model takes through its processor."""

    kinds: frozenset[str] = frozenset()  # of "image" and "audio"
    text_alone: bool = True  # whether transformers also has it as a causal language model


def media_of(name: str) -> ModelModalities:
    return _takes((_read_json(name, "config.json") or {}).get("model_type"))


def is_multilingual(name: str) -> bool:
    """Of a Whisper."""
    return bool((_read_json(name, "generation_config.json") or {}).get("is_multilingual"))


def _takes(kind: Any) -> ModelModalities:
    if not isinstance(kind, str) or kind not in (*modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, "whisper"):
        return ModelModalities()
    config = CONFIG_MAPPING[kind]
    sees = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES or "vision_config" in config.sub_configs
    kinds = {"image": sees, "audio": not sees or "audio_config" in config.sub_configs}
    return ModelModalities(frozenset(filter(kinds.get, kinds)), config in MODEL_FOR_CAUSAL_LM_MAPPING)


@dataclass(frozen=True)
class Architecture:
    config: Any  # transformers' PreTrainedConfig
    generation: Any | None
    fingerprint: str  # of config.json as it was written, which no library version changes
    added_tokens: int = 0  # rows at the end of the embeddings that the stored weights lack
    media: bool = False  # whether it is the whole model, with what sees or hears, and not a causal language model

    @classmethod
    def load(cls, spec: Model, vocabulary: Vocabulary | None = None, media: bool = False) -> "Architecture":
        name, vocabulary = str(spec.name), vocabulary or Vocabulary()
        tokenizer = vocabulary.tokenizer
        written = _read_json(name, "config.json")
        if written is None and find_file(name, "adapter_config.json"):
            raise InputError(f"{name} is an adapter; merge it into its base model first (samestep export --merge)")
        if written is None:
            raise InputError(f"{name} has no config.json, so it is not a Hugging Face model")
        fields = {key: value for key, value in written.items() if key not in _NOT_ARCHITECTURE}
        fingerprint = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
        if fields.get("quantization_config") and spec.init == "pretrained":
            raise InputError(f"{name} is quantised; train from a copy with full-precision weights")
        fields.pop("quantization_config", None)  # random weights are drawn in full precision
        generation = _read_json(name, "generation_config.json")
        config = _to_config(name, fields, media)
        if media and config.is_encoder_decoder and config.model_type != "whisper":
            raise InputError(
                f"{name} is a {config.model_type}; of models with an encoder, samestep trains Whisper only"
            )
        if spec.tokenizer and tokenizer is not None:  # the model's own special tokens mean nothing to another
            ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
            if spec.init == "random":
                fields |= ids | {"pad_token_id": None}
            generation = (generation or {}) | ids | {"pad_token_id": tokenizer.pad_token_id}
        config = _to_config(name, with_overrides(fields, spec.overrides, config), media)
        text, added = config.get_text_config(), 0
        if tokenizer is not None and 0 < len(tokenizer) - text.vocab_size <= vocabulary.added:
            added, text.vocab_size = len(tokenizer) - text.vocab_size, len(tokenizer)
        if vocabulary.stop_tokens:  # or the model would talk on past the end of its turn
            own = (generation or {}).get("eos_token_id", getattr(text, "eos_token_id", None))
            stops = [*vocabulary.stop_tokens, *(own if isinstance(own, list) else [own])]
            generation = (generation or {}) | {"eos_token_id": [n for n in dict.fromkeys(stops) if n is not None]}
            generation.pop("_from_model_config", None)
        with quiet_libraries():
            settings = GenerationConfig.from_dict(generation) if generation else None
        return cls(config, settings, fingerprint, added, media)

    def stopping_at(self, tokens: list[int]) -> "Architecture":
        """With `tokens` among those that end generation."""
        with quiet_libraries():
            settings = self.generation or GenerationConfig.from_model_config(self.config)
            own = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
            if set(tokens) <= set(own):
                return self
            fields = settings.to_diff_dict() | {
                "eos_token_id": [n for n in dict.fromkeys(own + tokens) if n is not None]
            }
            fields.pop("_from_model_config", None)
            return replace(self, generation=GenerationConfig.from_dict(fields))

    def as_stored(self) -> "Architecture":
        config = copy.deepcopy(self.config)
        config.get_text_config().vocab_size -= self.added_tokens
        return replace(self, config=config, added_tokens=0)

    @property
    def text(self) -> Any:
        return self.config.get_text_config()

    @property
    def positions(self) -> int | None:
        names = ("max_position_embeddings", "max_seq_len", *["max_target_positions"] * self.media)
        limit = next(filter(None, (getattr(self.text, name, None) for name in names)), None)
        return limit if isinstance(limit, int) and limit > 0 else None

    @property
    def auto_class(self) -> Any:
        if not self.media:
            return AutoModelForCausalLM
        return AutoModelForSpeechSeq2Seq if self.config.model_type == "whisper" else AutoModelForMultimodalLM

    def meta_model(self, seed: int = 0, dtype: torch.dtype = torch.float32) -> Any:
        """The model with its parameters on the meta device.

        Buffers are real: RoPE's frequencies and Gemma's embedding scale are in no weights file.
        """

        def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            if parameter.is_meta:
                return None
            empty: Any = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            if parameter.numel() <= _SMALL_PARAMETER:  # some get their values nowhere but in the constructor
                empty.as_constructed = parameter.detach()
            return empty

        hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
        try:
            with hook, quiet_libraries(), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive_seed(seed, "buffers"))
                config = copy.deepcopy(self.config)
                return with_replacements(self.auto_class.from_config(config, dtype=dtype, trust_remote_code=False))
        except (ValueError, TypeError, AssertionError, ImportError, RuntimeError, ArithmeticError) as error:
            raise InputError(f"cannot build a {self.config.model_type} from its config: {first_line(error)}") from None

    def save(self, folder: Path) -> None:
        with quiet_libraries():
            self.config.save_pretrained(folder)
        if self.generation is not None:  # save_pretrained refuses settings that published models do have
            self.generation.to_json_file(folder / "generation_config.json")


def _read_json(name: str, file: str) -> dict[str, Any] | None:
    path = find_file(name, file)
    if path is None:
        return None
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"), object_hook=_tagged_float)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object")
    return content


def _tagged_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _to_config(name: str, fields: dict[str, Any], media: bool) -> Any:
    kind = fields.get("model_type")
    if kind == "mistral" and "layer_types" in fields:  # as AutoConfig has it
        kind, fields = "ministral", fields | {"model_type": "ministral"}
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise InputError(f"{name}: transformers knows no model_type {kind!r}, and samestep runs no remote code")
    if not media and CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        own_way = "; it trains through its processor, which plan, verify, dpo and bestrq do not cover"
        raise InputError(
            f"{name} is a {kind}, which is not a causal language model{own_way * bool(_takes(kind).kinds)}"
        )
    try:
        with quiet_libraries():
            return CONFIG_MAPPING[kind].from_dict(copy.deepcopy(fields))
    except Exception as error:  # the validators' errors share no narrower class
        raise InputError(f"{name}: its config, with model.overrides, is not valid: {first_line(error)}") from None


def with_overrides(fields: dict[str, Any], overrides: dict[str, Any], config: Any) -> dict[str, Any]:
    """Applied before the config is built, so that what it derives from them follows."""
    fields = dict(fields)
    for key, value in overrides.items():
        if not hasattr(config, key) and key not in fields and key not in _REWRITTEN:
            raise InputError(
                f"model.overrides.{key} = {brief(value)}: a {config.model_type} config has no such field"
                + did_you_mean(key, [*config.to_dict(), *config.attribute_map])
            )
        if key in config.sub_configs and isinstance(value, dict):
            value = with_overrides(fields.get(key) or {}, value, getattr(config, key))
        if key == "num_hidden_layers" and isinstance(value, int):
            for other, per_layer in fields.items():
                if other.endswith(("_types", "no_rope_layers")) and isinstance(per_layer, list):
                    fields[other] = per_layer if other in overrides else per_layer[:value]
        if key == "rope_theta" and "rope_theta" in (fields.get("rope_parameters") or {}):
            key, value = "rope_parameters", fields["rope_parameters"] | {key: value}
        fields[config.attribute_map.get(key, key)] = value
    return fields
