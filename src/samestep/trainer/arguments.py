"""Checks the objects that a Trainer is given beside its config, and decides which of them files can stand for.

Records and a model of transformers become files, and then take the path that names and files take. The rest is a
user's own: it goes to `modalities.custom`, which calls it as it is.
"""

import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from samestep.callbacks.base import Callback
from samestep.config import Config, schema
from samestep.config.registry import REGISTERED
from samestep.data.custom_batch import IGNORED_LABEL
from samestep.errors import InputError, reraise_as
from samestep.modalities.custom import HALF_DTYPES, ITEMS_FINGERPRINT, UserComponents
from samestep.modalities.model_source import checkpoint_so_far
from samestep.models import custom_model
from samestep.models.loaded import LoadedModel
from samestep.objectives.registry import needs_of
from samestep.parallel.mesh import MODEL_AXES
from samestep.trainer import given_data

log = logging.getLogger(__name__)

#: A record still has to be tokenized. Ids are what a causal model takes. Anything else is only for the model itself.
_Form = Literal["record", "ids", "other"]


@dataclass(frozen=True)
class Resolved:
    config: Config  # with the datasets that have become files
    own: UserComponents
    model: nn.Module | None = None  # a loaded model that files are to stand for
    stream: Any = None  # see `given_data.with_files`


def components_of(model: Any, train_data: Any, eval_data: Any, **functions: Any) -> UserComponents:
    if not isinstance(model, nn.Module | None):
        raise InputError(f"model should be a torch.nn.Module or a name, and is a {type(model).__name__}")
    weights = () if model is None else model.parameters()
    if any(weight.is_meta or isinstance(weight, nn.UninitializedParameter) for weight in weights):
        raise InputError("the model has parameters without values, on the meta device or in a lazy module")
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise InputError(f"{name} should be a function, and is a {type(function).__name__}")
    named = {} if eval_data is None else eval_data if isinstance(eval_data, Mapping) else {"eval": eval_data}
    sets = {
        str(name): given_data.items_of(f"eval_data[{name!r}]", list(data) if isinstance(data, Iterator) else data)
        for name, data in named.items()
    }
    train = None if train_data is None else given_data.items_of("train_data", train_data)
    return UserComponents(model, train, sets, **functions)


def resolve(config: Config, given: UserComponents, has_tokenizer: bool, has_callbacks: bool) -> Resolved:
    """A stored run stays on the path that it began on."""
    if given == UserComponents():
        return Resolved(config, given)
    model = None if given.model is None else LoadedModel(given.model)
    stored = checkpoint.metadata if (checkpoint := checkpoint_so_far(config)) else {}
    began_as_own = "own_model" in stored and not stored.get("media")
    datasets = [items for items in (given.train, *given.sets.values()) if items]
    may_be_records = not given.collate and (has_tokenizer or (not given.loss and (not model or model.is_transformers)))
    if may_be_records and ITEMS_FINGERPRINT not in stored.get("fingerprints", {}):
        forms = {_form_of(given_data.first_item(items, config.seed), model, config) for items in datasets}
    else:
        forms = {"other"} if datasets else set()

    has_functions = any((given.collate, given.loss, given.count, given.metrics))
    layout, spec = config.layout, config.model
    rows = {layout.micro_batch_rows, config.train.micro_batch_rows, config.eval.micro_batch_rows or "auto"}
    has_own_keys = rows != {"auto"} or layout.loader_workers or (model and layout.blocks)
    may_be_standard = not (has_functions or has_own_keys or began_as_own or "other" in forms)
    # Without these, a user's own path would do as well. It is kept for what may rely on it: a callback that looks at
    # the module, and a dataset that gives other items in each epoch.
    edits_model = bool(spec.lora or spec.quantize or spec.add_tokens or spec.overrides)
    needs_standard = "record" in forms or has_tokenizer or edits_model or _has_standard_keys(config)
    are_fixed = all(given_data.is_fixed(items) or (model is None and items.is_map_style) for items in datasets)
    may_rely = not are_fixed or (model is not None and (has_callbacks or spec.init == "random"))
    is_standard = may_be_standard and (needs_standard or not may_rely)

    has_files = False
    if model is not None and (is_standard or edits_model) and not stored.get("own_model"):
        obstacle = model.obstacle(spec.trust_remote_code) or _mismatch(model, config, forms)
        has_files = obstacle is None
        is_standard = is_standard and has_files
        if obstacle and model.is_transformers:
            log.info(f"The model trains as a module of your own, since {obstacle}")
    own, stream = replace(given, model=None) if has_files else given, None
    if datasets and (is_standard or ("record" in forms and "other" not in forms)):
        config, stream = given_data.with_files(config, given.train, given.sets)
        own = replace(own, train=None, sets={})
        if own.model is not None and model is not None and not has_tokenizer:
            config = _with_tokenizer_of(model, config)
    if own.model is not None and config.train.precision in ("fp32", "tf32"):
        own = replace(own, is_widened=any(weight.dtype in HALF_DTYPES for weight in own.model.parameters()))
    return Resolved(config, own, given.model if has_files else None, stream)


def callbacks_of(config: Config, callbacks: Sequence[Any]) -> tuple[list[Callback], list[Any]]:
    """The samestep callbacks and the transformers callbacks. In each list, those of the config come first."""
    from_config = []
    for name, options in config.callbacks.items():
        with reraise_as(InputError, f"callbacks.{name}", TypeError):
            from_config.append(REGISTERED["callback"][name](**options or {}))
    members = [member() if isinstance(member, type) else member for member in (*from_config, *callbacks)]
    from_transformers = [member for member in members if not isinstance(member, Callback)]
    for member in from_transformers:
        if "TrainerCallback" not in (kind.__name__ for kind in type(member).__mro__):
            raise InputError(f"a callback is a samestep.Callback or a TrainerCallback, not a {type(member).__name__}")
    return [member for member in members if isinstance(member, Callback)], from_transformers


def _form_of(item: Any, model: LoadedModel | None, config: Config) -> _Form:
    if not isinstance(item, Mapping):
        return "record" if isinstance(item, str) else "other"
    if config.objective != schema.Objective():  # which only a modality's own records can be for
        return "record"
    arguments = inspect.signature(model.inner.forward).parameters.keys() if model and model.is_transformers else set()
    if (item.keys() & arguments) - {"input_ids", "attention_mask", "labels"}:
        return "other"
    if "input_ids" not in item:
        return "record"
    if model is None or item.get("labels") is None:
        return "ids"
    ids, labels = (torch.as_tensor(item[key]) for key in ("input_ids", "labels"))
    return "ids" if ids.shape == labels.shape and ((labels == ids) | (labels == IGNORED_LABEL)).all() else "other"


def _has_standard_keys(config: Config) -> bool:
    """Whether the config has a key that a user's own path refuses."""
    layout, evaluation, data = config.layout, config.eval, config.data
    return bool(
        config.objective != schema.Objective()
        or any(getattr(layout, axis) not in (1, "auto") for axis in MODEL_AXES)
        or any((evaluation.scores, evaluation.prompts, evaluation.tasks, data.max_records))
        or any(isinstance(share, float) for share in (data.eval, data.test))
    )


def _mismatch(model: LoadedModel, config: Config, forms: set[Any]) -> str | None:
    """Why the objective would not train this class of model, if it would not."""
    kind = type(model.inner).__name__
    if needs_of(config.objective).head != "lm":
        return None
    if not model.inner.can_generate() and "record" in forms:
        raise InputError(
            f"objective.kind = {config.objective.kind} trains a model that generates, and a {kind} does not; "
            "set objective.kind=classify, or give Trainer a collate="
        )
    if not model.inner.can_generate() or ("ids" in forms and model.inner.config.is_encoder_decoder):
        return f"a {kind} is not a causal language model"
    return None


def _with_tokenizer_of(model: LoadedModel, config: Config) -> Config:
    origin = custom_model.loaded_from(model.inner)
    if config.model.name or config.model.tokenizer or origin is None:
        return config
    return config.model_copy(update={"model": config.model.model_copy(update={"tokenizer": origin["name"]})})
