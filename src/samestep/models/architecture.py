"""A model's config, and the meta-device model that is built from it."""

import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForSpeechSeq2Seq,
    GenerationConfig,
)
from transformers.models.auto import modeling_auto

from samestep.config.registry import REGISTERED
from samestep.config.schema import Model
from samestep.console import quiet_libraries
from samestep.errors import InputError, brief, did_you_mean, first_line, reraise_as, some
from samestep.models.classifier import describes_classifier, use_score_layer_as_output
from samestep.models.hub import find_file, missing_file_error, untrusted_code_error
from samestep.models.pretrained import stores_different
from samestep.models.quantized_files import FileFormat
from samestep.models.remote_code import RemoteCode
from samestep.models.structure import aliases
from samestep.models.tokenizer import Vocabulary
from samestep.schedule import derive_seed

# Configs accept these older field names but store the values elsewhere, so `hasattr` does not find them.
_LEGACY_FIELDS = ("rope_theta", "rope_scaling", "head_dim", "partial_rotary_factor")
_SMALL_PARAMETER_NUMEL = 16
_NOT_IN_FINGERPRINT = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "_commit_hash")


@dataclass(frozen=True)
class ModelModalities:
    """The kinds of media that a model accepts through its processor."""

    kinds: frozenset[str] = frozenset()  # a subset of "image" and "audio"
    text_alone: bool = True  # whether transformers also has it as a causal language model


def media_of(name: str) -> ModelModalities:
    return _modalities_of((read_json(name, "config.json") or {}).get("model_type"))


def encoder_decoder_of(name: str) -> Literal["only", "or_decoder"] | None:
    """None unless `name` is an encoder-decoder on text. With "or_decoder", as in BART, its decoder also works alone."""
    fields = read_json(name, "config.json") or {}
    kind = str(fields.get("model_type"))
    if kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES and not _modalities_of(kind).kinds:
        if kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return "only"
        return "or_decoder" if fields.get("is_encoder_decoder", True) else None
    auto_map = fields.get("auto_map") or {}
    return "only" if "AutoModelForSeq2SeqLM" in auto_map and fields.get("is_encoder_decoder") else None


def is_multilingual(name: str) -> bool:
    """Whether the Whisper model `name` was trained on several languages."""
    return bool((read_json(name, "generation_config.json") or {}).get("is_multilingual"))


def _modalities_of(kind: Any) -> ModelModalities:
    if not isinstance(kind, str) or kind not in (*modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, "whisper"):
        return ModelModalities()
    config = CONFIG_MAPPING[kind]
    image_text_models = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    has_vision = kind in image_text_models or "vision_config" in config.sub_configs
    kinds = {"image": has_vision, "audio": not has_vision or "audio_config" in config.sub_configs}
    return ModelModalities(frozenset(filter(kinds.get, kinds)), config in MODEL_FOR_CAUSAL_LM_MAPPING)


@dataclass(frozen=True)
class Architecture:
    config: Any  # transformers' PreTrainedConfig
    generation: Any | None
    fingerprint: str  # a hash of the stored config.json, so it does not depend on library versions
    added_tokens: int = 0  # rows at the end of the embeddings that the stored weights lack
    media: bool = False  # whether this is the full multimodal model, and not a causal language model
    code: RemoteCode = field(default_factory=RemoteCode)
    encoder_decoder: bool = False  # whether this is both halves of an encoder-decoder on text
    #: transformers always builds T5 with a tied output layer, and unties it only on loading one such as Flan-T5's.
    unties_head: bool = False
    classifier: bool = False  # whether the model has a score head in place of an LM head
    keeps_head: bool = False  # whether that head's output layer is the one in the weights files
    #: `model.pad_token`. Only the saved config has it, because an embedding does not train the row of its padding.
    pad_token_id: int | None = None

    @classmethod
    def load(
        cls,
        spec: Model,
        vocabulary: Vocabulary | None = None,
        media: bool = False,
        encoder_decoder: bool = False,
        classifier: bool = False,
    ) -> "Architecture":
        name, vocabulary = spec.source.base, vocabulary or Vocabulary()
        tokenizer = vocabulary.tokenizer
        stored = read_json(name, "config.json")
        if stored is None:
            raise missing_file_error(name, f"{name} has no config.json, so it is not a Hugging Face model")
        fields = {key: value for key, value in stored.items() if key not in _NOT_IN_FINGERPRINT}
        fingerprint = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
        if spec.init == "pretrained":
            FileFormat.from_config(name, fields)  # refuses a quantized format that cannot be read
        fields.pop("quantization_config", None)  # the model is built with plain layers
        # An adapter's own file has the tokens that end a turn in its chat template.
        generation = read_json(spec.source.named, "generation_config.json") or read_json(name, "generation_config.json")
        generation = (spec.source.loaded and spec.source.loaded.generation) or generation
        code, auto_class = RemoteCode(), _auto_class(fields.get("model_type"), media, encoder_decoder, classifier)
        if spec.trust_remote_code and (auto_map := fields.get("auto_map")):
            code = RemoteCode.load(name, auto_map, auto_class.__name__)
        config = _to_config(name, fields, auto_class, code)
        if media and config.is_encoder_decoder and config.model_type != "whisper":
            raise InputError(
                f"{name} is a {config.model_type}; of models with an encoder, samestep trains Whisper only"
            )
        if spec.tokenizer and tokenizer is not None:  # the model's special token ids do not apply to another tokenizer
            ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
            if spec.init == "random":
                fields |= ids | {"pad_token_id": None}
            generation = (generation or {}) | ids | {"pad_token_id": tokenizer.pad_token_id}
        config = _to_config(name, with_overrides(fields, spec.overrides, config), auto_class, code)
        text, added = config.get_text_config(), 0
        if tokenizer is not None and _needs_more_rows(spec, vocabulary, config):
            added, text.vocab_size = len(tokenizer) - text.vocab_size, len(tokenizer)
        special = {f"{key}_id": getattr(tokenizer, f"{key}_id") for key in spec.special_tokens if tokenizer is not None}
        if special:
            generation = _with_special_tokens(config, generation, special)
        if vocabulary.stop_tokens:  # otherwise generation would continue past the end of the turn
            eos_ids = (generation or {}).get("eos_token_id", getattr(text, "eos_token_id", None))
            stops = [*vocabulary.stop_tokens, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])]
            generation = (generation or {}) | {"eos_token_id": [n for n in dict.fromkeys(stops) if n is not None]}
            generation.pop("_from_model_config", None)
        with quiet_libraries():
            settings = GenerationConfig.from_dict(generation) if generation else None
        unties_head = encoder_decoder and (
            fields.get("tie_word_embeddings") is False
            or (spec.init == "pretrained" and stores_different(name, "shared.weight", "lm_head.weight"))
        )
        architecture = cls(config, settings, fingerprint, added, media, code, encoder_decoder, unties_head, classifier)
        # A classifier's export takes the tokenizer's padding only if no document ends with it.
        return architecture if classifier else replace(architecture, pad_token_id=special.get("pad_token_id"))

    def with_labels(self, problem_type: str, names: Sequence[str]) -> "Architecture":
        """Returns a classifier with an output for each name. A stored output layer is kept if it has those outputs."""
        config = copy.deepcopy(self.config)
        stored = [name for _, name in sorted(config.id2label.items())]
        keeps_head = describes_classifier(vars(config)) and (stored == list(names) or len(stored) == len(names) == 1)
        config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
        config.problem_type = problem_type
        return replace(self, config=config, keeps_head=keeps_head)

    def stopping_at(self, tokens: list[int]) -> "Architecture":
        """Returns a copy whose generation also stops at `tokens`."""
        with quiet_libraries():
            settings = self.generation or GenerationConfig.from_model_config(self.config)
            eos_ids = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
            if set(tokens) <= set(eos_ids):
                return self
            eos_ids = [token for token in dict.fromkeys(eos_ids + tokens) if token is not None]
            fields = settings.to_diff_dict() | {"eos_token_id": eos_ids}
            fields.pop("_from_model_config", None)
            return replace(self, generation=GenerationConfig.from_dict(fields))

    def as_stored(self) -> "Architecture":
        """Returns the architecture that the weights files describe, without the added tokens."""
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
        return _auto_class(self.config.model_type, self.media, self.encoder_decoder, self.classifier)

    def meta_model(self, seed: int = 0, dtype: torch.dtype = torch.float32) -> Any:
        """Builds the model with its parameters on the meta device.

        Buffers are real: RoPE's frequencies and Gemma's embedding scale are in no weights file.
        """

        def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            if parameter.is_meta:
                return None
            on_meta: Any = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            if parameter.numel() <= _SMALL_PARAMETER_NUMEL:  # some are initialized only by the constructor
                on_meta.as_constructed = parameter.detach()
            return on_meta

        hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
        try:
            with hook, quiet_libraries(), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive_seed(seed, "buffers"))
                config = copy.deepcopy(self.config)
                if self.code.model_class:
                    model = self.code.model_class._from_config(config, dtype=dtype)
                else:
                    model = self.auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
                if self.unties_head:
                    head = model.get_output_embeddings()
                    head.weight = nn.Parameter(torch.empty_like(head.weight))
                    model.all_tied_weights_keys.pop("lm_head.weight", None)
                if self.classifier:
                    model.keeps_head = self.keeps_head
                    use_score_layer_as_output(model)
                return _replace_modules(model)
        except (ValueError, TypeError, AssertionError, ImportError, RuntimeError, ArithmeticError) as error:
            raise InputError(f"cannot build a {self.config.model_type} from its config: {first_line(error)}") from None

    def save(self, folder: Path) -> None:
        config = copy.deepcopy(self.config)
        if self.unties_head:
            config.tie_word_embeddings = False
        if self.pad_token_id is not None:
            config.get_text_config().pad_token_id = self.pad_token_id
        with quiet_libraries():
            config.save_pretrained(folder)
        if self.generation is not None:  # save_pretrained refuses settings that published models do have
            self.generation.to_json_file(folder / "generation_config.json")
        for file, content in self.code.files().items():
            (folder / file).write_bytes(content)


def _with_special_tokens(config: Any, generation: dict[str, Any] | None, ids: dict[str, int]) -> dict[str, Any]:
    """Sets BOS and EOS in `config`. Returns the generation settings, which stop at the model's own EOS too."""
    text = config.get_text_config()
    own = {key: getattr(text, key, None) for key in ("bos_token_id", "eos_token_id", "decoder_start_token_id")}
    own = {key: value for key, value in own.items() if value is not None} | (generation or {})
    own.pop("_from_model_config", None)
    for key in ids.keys() - {"pad_token_id"}:
        setattr(text, key, ids[key])
    if "eos_token_id" not in ids:
        return own | ids
    stops = own.get("eos_token_id")
    stops = [ids["eos_token_id"], *(stops if isinstance(stops, list) else [stops])]
    return own | ids | {"eos_token_id": [token for token in dict.fromkeys(stops) if token is not None]}


def _auto_class(model_type: Any, media: bool, encoder_decoder: bool, classifier: bool) -> Any:
    if classifier:
        return AutoModelForSequenceClassification
    if not media:
        return AutoModelForSeq2SeqLM if encoder_decoder else AutoModelForCausalLM
    return AutoModelForSpeechSeq2Seq if model_type == "whisper" else AutoModelForMultimodalLM


def _needs_more_rows(spec: Model, vocabulary: Vocabulary, config: Any) -> bool:
    """Whether tokens were added to the tokenizer beyond the end of the embeddings."""
    tokenizer: Any = vocabulary.tokenizer
    beyond = set(range(config.get_text_config().vocab_size, len(tokenizer)))
    if not beyond or not beyond <= tokenizer.added_tokens_decoder.keys():
        return False
    if vocabulary.added or spec.source.legacy or _modalities_of(config.model_type).kinds:
        return bool(vocabulary.added)
    # Some published tokenizers have a mask or an image token that their model has no row for, and that no text has.
    named = [token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)]
    return bool(beyond - set(tokenizer.convert_tokens_to_ids(named)))


def position_limit(config: Any) -> int | None:
    """The most tokens that a model with learned positions takes. Rotary embeddings work past their positions."""
    architecture = Architecture(config, None, "", media=config.is_encoder_decoder)
    return None if getattr(architecture.text, "rope_parameters", None) else architecture.positions


def _replace_modules(model: Any) -> Any:
    """Applies the module replacements that were registered for the model's family."""
    family = model.config.model_type
    for kind, make in REGISTERED["family"].get(family, {}).items():
        title, before = getattr(kind, "__name__", kind), _weight_signature(model)
        names = [name for name, part in model.named_modules() if name and kind in (type(part), type(part).__name__)]
        if not names:
            raise InputError(f"the family {family} replaces {title}, and the model has no such module")
        for name in reversed(names):  # inner modules first
            model.set_submodule(name, make(model.get_submodule(name)))
        if changed := sorted({name for name, *_ in before ^ _weight_signature(model)}):
            raise InputError(f"the replacement of {title} has to keep the weights as they are, unlike {some(changed)}")
    return model


def _weight_signature(model: Any) -> set[tuple[Any, ...]]:
    tied = aliases(model)
    return {(name, tensor.shape, tied.get(name)) for name, tensor in model.state_dict().items()}


def read_json(name: str, file: str) -> dict[str, Any] | None:
    path = find_file(name, file)
    if path is None:
        return None
    with reraise_as(InputError, f"{path} is not valid JSON", ValueError):
        content = json.loads(path.read_text(encoding="utf-8-sig"), object_hook=_tagged_float)
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object")
    return content


def _tagged_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _to_config(name: str, fields: dict[str, Any], auto_class: Any, code: RemoteCode) -> Any:
    kind = fields.get("model_type")
    if kind == "mistral" and "layer_types" in fields:  # AutoConfig does the same
        kind, fields = "ministral", fields | {"model_type": "ministral"}
    config_class = code.config_class or (isinstance(kind, str) and kind in CONFIG_MAPPING and CONFIG_MAPPING[kind])
    if not config_class:
        if "AutoConfig" in (fields.get("auto_map") or {}):
            raise untrusted_code_error(name)
        raise InputError(f"{name}: transformers knows no model_type {kind!r}")
    has_classifier = code.model_class or config_class in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if auto_class is AutoModelForSequenceClassification and not has_classifier:
        raise InputError(f"{name} is a {kind}, for which transformers has no sequence classification model")
    if auto_class is AutoModelForCausalLM and not code.model_class and config_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
        own_way = "; it trains through its processor, so it cannot be pretrained on audio codes"
        if not _modalities_of(kind).kinds:
            is_encoder_decoder = config_class in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
            own_way = (
                "; plan, audio pretraining and a Trainer's own parts do not cover encoder-decoders" * is_encoder_decoder
            )
        raise InputError(f"{name} is a {kind}, which is not a causal language model{own_way}")
    try:
        with quiet_libraries():
            return config_class.from_dict(copy.deepcopy(fields))
    except Exception as error:  # the validators' errors share no narrower class
        raise InputError(f"{name}: its config, with model.overrides, is not valid: {first_line(error)}") from None


def with_overrides(fields: dict[str, Any], overrides: dict[str, Any], config: Any) -> dict[str, Any]:
    """Applies overrides to the fields of config.json, so that values derived from them are computed afresh."""
    fields = dict(fields)
    for key, value in overrides.items():
        if not hasattr(config, key) and key not in fields and key not in _LEGACY_FIELDS:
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
