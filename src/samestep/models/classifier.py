"""The parts of transformers' sequence classifiers, which are the models that have a score head."""

from functools import partial
from typing import Any

from torch import nn
from transformers.models.auto import modeling_auto

#: An adapter's folder has the classifier's config under this name, because config.json would hide its base model.
ADAPTER_CONFIG_FILE = "classifier_config.json"
_CLASS_SUFFIX = "ForSequenceClassification"


def is_classifier(model: Any) -> bool:
    return type(model).__name__.endswith(_CLASS_SUFFIX)


def describes_classifier(fields: dict[str, Any]) -> bool:
    """`fields` are those of a config.json."""
    return any(name.endswith(_CLASS_SUFFIX) for name in fields.get("architectures") or ())


def reads_last_token(fields: dict[str, Any]) -> bool:
    """Whether the config's classifier is a decoder. All others pool a document's tokens in a way of their own."""
    kind = fields.get("model_type")
    if kind not in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:  # it brings its own code
        return "AutoModelForMaskedLM" not in (fields.get("auto_map") or {})
    return (
        kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and kind not in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        and kind != "xlnet"
    )


def head_modules(model: Any) -> list[str]:
    """Names the modules with weights after the model's last block. A model that is no classifier has none."""
    if not is_classifier(model):
        return []
    outside = [name for name, child in model.named_children() if child is not model.base_model]
    pooler = [f"{model.base_model_prefix}.pooler"] if getattr(model.base_model, "pooler", None) is not None else []
    return [name for name in (*pooler, *outside) if list(model.get_submodule(name).parameters())]


def head_parameters(model: Any) -> list[str]:
    return [name for path in head_modules(model) for name, _ in model.get_submodule(path).named_parameters(path)]


def output_layer(model: Any) -> str:
    """Names the linear layer that has an output for each label."""
    modules = (entry for path in head_modules(model) for entry in model.get_submodule(path).named_modules(prefix=path))
    outputs = model.config.num_labels
    return [name for name, module in modules if isinstance(module, nn.Linear) and module.out_features == outputs][-1]


def use_score_layer_as_output(model: Any) -> None:
    """It then takes the place of an LM head, such as on a pipeline's last stage and outside Muon's matrices."""
    model.get_output_embeddings = partial(model.get_submodule, output_layer(model))
