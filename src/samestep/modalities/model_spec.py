"""The config's model before it is placed: its tokenizer, its architecture, its initial weights and what is saved."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config
from samestep.config.schema import Model
from samestep.config.schema.model import LoadedSource, ModelSource
from samestep.data.locations import File
from samestep.data.snapshot import sha256_of
from samestep.data.template import single_tokens
from samestep.distributed import World, fill
from samestep.errors import InputError
from samestep.kernels.four_bit import Packing
from samestep.modalities.base_loading import load_base
from samestep.modalities.prompt_format import PromptFormat
from samestep.models import lora
from samestep.models.architecture import Architecture
from samestep.models.hub import find_file
from samestep.models.network import Network
from samestep.models.quantize import SETTINGS_FILE, choose_packings
from samestep.models.stored_adapter import StoredAdapter
from samestep.models.structure import adopt_tables, plain_name
from samestep.models.tokenizer import Vocabulary, load_vocabulary
from samestep.models.trainable import choose_trainable
from samestep.types import Batch, Needs

log = logging.getLogger(__name__)

#: A checkpoint that has this tensor leaves out the frozen weights. It is the checksum of the base model's.
BASE_CHECKSUM = "base/checksum"
#: The key of a checkpoint's metadata that holds the `ModelSource`.
SOURCE = "model_source"
#: The key that holds `ModelSpec.weights_id`.
WEIGHTS_ID = "initial_weights"
#: The key that is true if the run trained both halves of an encoder-decoder on text.
ENCODER_DECODER = "encoder_decoder"
#: The key that holds the problem type and the names of the outputs, if the model has a score head.
SCORE_HEAD = "score_head"


class ModelSpec:
    """A causal language model. The other modalities subclass it. No weight is read before `load`."""

    #: With "fsdp" come packing, the kernels and the planner. Without it, each rank has the full model.
    #: "model_parallel" adds the tensor, context, pipeline and expert axes. "prompts" adds `eval.prompts`.
    supports = frozenset({"fsdp", "recompute", "model_parallel", "prompts"})
    #: A module that the user gave, which is trained in place.
    module: nn.Module | None = None
    #: The model that has an adapter's base weights, if `model.name` is only a checkpoint's config and tokenizer.
    base: tuple[Architecture, Model] | None = None
    _quantizing_keys = "model.quantize=nf4 'model.lora={}'"

    def __init__(self, config: Config, needs: Needs, has_chats: Callable[[], bool]) -> None:
        """`has_chats` looks at the data, to decide whether a model without a chat template needs one."""
        self.config, self.needs, self._has_chats = config, needs, has_chats
        self._base_checksum = torch.zeros((), dtype=torch.int64, device="cpu")  # set when a LoRA's base is read
        #: Identifies the initial weights of a model that the Trainer was given.
        self.weights_id = loaded.weights if (loaded := config.model.source.loaded) else None
        #: Whether those may have been drawn at random, so that a checkpoint may replace them all.
        self.has_random_weights = bool(loaded and not loaded.pretrained and config.model.lora is None)
        self._tuned: set[str] = set()  # the weights that a LoRA checkpoint had, which later ones must have too
        #: The weights that are held in 4 bits. `build` chooses them.
        self.packings: dict[str, Packing] = {}
        self._dora_weights: dict[str, int] = {}

    @property
    def tokenizer(self) -> Any | None:
        return self.vocabulary.tokenizer

    @cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary = load_vocabulary(self.config.model, self._has_chats)
        if not vocabulary.has_new_template:
            return vocabulary
        stops = PromptFormat(chat_template_kwargs=self.config.data.chat_template_kwargs).stops(vocabulary.tokenizer)
        return replace(vocabulary, stop_tokens=tuple(single_tokens(vocabulary.tokenizer, stops)))

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture.load(self.config.model, self.vocabulary)

    @property
    def has_new_tokens(self) -> bool:
        """Whether the tokenizer has tokens that are new to the model, or the template a stop token that is."""
        eos = self.vocabulary.own_eos if self.config.model.eos_token else getattr(self.tokenizer, "eos_token_id", None)
        added = self.vocabulary.added or self.architecture.added_tokens
        return bool(added) or any(token != eos for token in self.vocabulary.stop_tokens[:1])

    def fingerprints(self) -> dict[str, str]:
        code = self.architecture.code
        of_code = {"model.name (its Python files)": code.fingerprint()[:16]} if code.files() else {}
        return {"model.name (its config.json)": self.architecture.fingerprint[:16]} | of_code

    def added_weights_id(self) -> str:
        """Identifies the initial values of any weights that an adapter or the modality adds to the base model."""
        return f"-{sha256_of(File(str(self._adapter.weights_file)))[:16]}" if self._adapter else ""

    def metadata(self) -> dict[str, Any]:
        """What a checkpoint has to say about the model, so that it can be exported."""
        return {}

    def build(self, dtype: torch.dtype, *, training: bool) -> Any:
        """The model on the meta device, with `requires_grad` on the weights that train."""
        model = self.architecture.meta_model(self.config.seed)
        if dtype != torch.float32:
            adopt_tables(model, self.architecture.meta_model(self.config.seed, dtype))
        self._choose_trainable(model, training)
        self._dora_weights = lora.dora_weights(model)
        architecture, spec = self.base or (self.architecture, self.config.model)
        self.packings = choose_packings(model, spec, architecture, not self.config.obstacle_to_4bit)
        if self._adapter and not spec.quantize and find_file(self._adapter.name, SETTINGS_FILE):
            advice = f"set {self._quantizing_keys} to use the same one"
            log.warning(f"{self._adapter.name} was trained on a 4-bit base; {advice}")
        return model if training else model.requires_grad_(False)

    def unplaced(self) -> Any:
        """A model with every weight under its global name. The placed one may be a single stage of a pipeline."""
        return self.build(torch.float32, training=True)

    def network(self, model: Any, longest_document: int, device: torch.device, dtype: torch.dtype) -> Any:
        return Network(model, longest_document)

    def plain_forward(self, model: Any, batch: Batch, **options: Any) -> Any:
        """The model's output for a batch of one document, without samestep's kernels. `verify` compares with it."""
        return model(input_ids=batch.input_ids, use_cache=False, **options)

    def load(self, tensors: Mapping[str, Tensor], checkpoint: Checkpoint | None, world: World) -> None:
        """Fill this rank's `tensors` with the weights of `checkpoint`, or the initial ones. Every rank calls it."""
        (architecture, spec), seed = self.base or (self.architecture, self.config.model), self.config.seed
        if checkpoint is not None:
            _check_same_adapters(checkpoint, spec)
        by_plain_name = {plain_name(name): tensor for name, tensor in tensors.items()}
        if checkpoint is None or _leaves_out_base(spec):
            checksum = load_base(
                by_plain_name,
                architecture,
                spec,
                seed,
                world,
                checksum=_leaves_out_base(spec),
                packings=self.packings,
                dora_weights=self._dora_weights,
            )
            self._base_checksum.fill_(checksum)
        if checkpoint is None:
            for name, value in self._initial_adapter(by_plain_name):
                fill(by_plain_name[name], value.to(by_plain_name[name].dtype))
            return
        wanted = {f"model/{name}": tensor for name, tensor in tensors.items()}
        if _leaves_out_base(spec):
            check_base(checkpoint, self._base_checksum, spec)
            wanted = {key: t for key, t in wanted.items() if key in checkpoint.tensors.entries or lora.is_adapter(key)}
            self._tuned.update(key.removeprefix("model/") for key in wanted)
        checkpoint.tensors.load_into(wanted)

    def state_dict(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those of this rank's `tensors` that a checkpoint holds, under their names there."""
        if not _leaves_out_base(self.config.model):
            return {f"model/{name}": tensor for name, tensor in tensors.items()}
        return {BASE_CHECKSUM: self._base_checksum} | {
            f"model/{name}": tensor
            for name, tensor in tensors.items()
            if tensor.requires_grad or name in self._tuned or not isinstance(tensor, nn.Parameter)
        }

    @cached_property
    def _adapter(self) -> StoredAdapter | None:
        return StoredAdapter(name) if (name := self.config.model.source.adapter) else None

    def _initial_adapter(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The stored adapter's tensors, or else new ones. New DoRA magnitudes have come with the base weights."""
        if self._adapter:
            keys = self._adapter.keys_in(self.architecture.meta_model())
            return self._adapter.read({name: keys[name] for name in keys if name in tensors})
        names = (name for name in tensors if lora.is_adapter(name) and not name.endswith(lora.MAGNITUDE))
        return ((name, lora.initial_value(name, tensors[name].shape, self.config.seed)) for name in names)

    def _choose_trainable(self, model: Any, training: bool) -> None:
        if training or self.config.model.lora:
            choose_trainable(model, self.config.model, self.has_new_tokens)


def model_of(checkpoint: Checkpoint) -> Model:
    spec, source = Model.model_validate(checkpoint.metadata["config"]["model"]), checkpoint.metadata.get(SOURCE)
    if source and source.get("loaded"):
        source = source | {"loaded": LoadedSource(**source["loaded"])}
    return spec.with_source(ModelSource(**source) if source else replace(spec.source, legacy=True))


def saved_architecture(checkpoint: Checkpoint, name: str | None = None) -> Architecture:
    """The architecture of the checkpoint's base model, or of the config in `name`, loaded as the run loaded it."""
    spec = model_of(checkpoint)
    spec = spec.with_source(ModelSource(spec.source.base))  # an adapter that the run started from may be gone
    if name is not None:
        spec = Model(name=name, init="random", trust_remote_code=spec.trust_remote_code)
    media, encoder_decoder = (bool(checkpoint.metadata.get(key)) for key in ("media", ENCODER_DECODER))
    if head := checkpoint.metadata.get(SCORE_HEAD):
        return Architecture.load(spec, classifier=True).with_labels(**head)
    return Architecture.load(spec, media=media, encoder_decoder=encoder_decoder)


def check_trusted(checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    """A run folder may be another person's, so its own setting is not enough for a command to run the model's code."""
    if model_of(checkpoint).trust_remote_code and not trust_remote_code:
        raise InputError(
            f"the model of {checkpoint.path} was trained with its own Python code. "
            "If you have read that code and trust it, pass --trust-remote-code"
        )


def check_base(checkpoint: Checkpoint, checksum: Tensor, spec: Model) -> None:
    if not torch.equal(checkpoint.tensors.read([BASE_CHECKSUM])[BASE_CHECKSUM], checksum):
        raise InputError(
            f"the weights of {spec.source.base} are not those that the adapter in {checkpoint.path} was trained on; "
            "put the original ones back, or start a new run with another output"
        )


def _leaves_out_base(spec: Model) -> bool:
    """A random base is stored even under LoRA, because another version of PyTorch may draw other numbers."""
    return spec.lora is not None and spec.init == "pretrained"


def _check_same_adapters(checkpoint: Checkpoint, spec: Model) -> None:
    """With other adapter settings, part of what was learned would be dropped or rescaled."""

    def settings(model: Model) -> dict[str, Any]:
        adapters = model.lora and model.lora.model_dump(exclude={"dropout"})
        base = model.model_dump(include={"init", "freeze", "keep_trainable", "quantize"}) if adapters else {}
        return {"lora": adapters} | base

    before, now = settings(model_of(checkpoint)), settings(spec)
    if key := next((key for key in before if before[key] != now[key]), None):
        raise InputError(
            f"{checkpoint.path} was trained with model.{key} = {before[key]}, and cannot be used with {now[key]}; "
            "set it back, or start a new run from an export (samestep export --merge)"
        )
