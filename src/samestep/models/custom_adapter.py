"""The export of a user's module that peft has adapted. An export has no module, so checkpoints carry the names."""

import copy
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from samestep.errors import InputError, first_line
from samestep.models.lora import CONFIG_FILE, WEIGHTS_FILE

log = logging.getLogger(__name__)

NAMES_FILE = "adapter_names.json"
_FORMAT = 1


def is_adapted(module: Any) -> bool:
    return bool(getattr(module, "peft_config", None))


def save_files(module: Any, folder: Path) -> None:
    """No config.json: with it, transformers would take the folder for a whole model."""
    try:
        names = _names(module)
        (config,) = copy.deepcopy(list(module.peft_config.values()))
        config.inference_mode = True
        config.save_pretrained(str(folder))
    except Exception as error:  # the checkpoint is needed more than the adapter
        log.warning(f"The export will be the module's own weights, and no PEFT adapter: {first_line(error)}")
        names = None
    (folder / NAMES_FILE).write_text(json.dumps({"format": _FORMAT, "names": names}))


def take_names(folder: Path) -> dict[str, str] | None:
    """Each name in the adapter, and its name in the checkpoint."""
    if not (file := folder / NAMES_FILE).exists():
        return None
    content = json.loads(file.read_text())
    file.unlink()
    if content["format"] != _FORMAT:
        raise InputError(f"the checkpoint's {NAMES_FILE} needs a newer samestep")
    names: dict[str, str] | None = content["names"]
    return names


def write(names: Mapping[str, str], stored: Mapping[str, Tensor], folder: Path) -> None:
    tensors = {key: stored[name].clone() for key, name in names.items()}  # tied ones may not share memory
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / WEIGHTS_FILE).chmod((folder / CONFIG_FILE).stat().st_mode)


def _names(module: Any) -> dict[str, str]:
    from peft import PeftModel, get_peft_model_state_dict

    inner: Any = getattr(module, "_orig_mod", module)  # under torch.compile
    if len(inner.peft_config) > 1:
        raise ValueError("it has several adapters")
    if not isinstance(inner, PeftModel | PreTrainedModel):
        raise ValueError("it is not a PeftModel")
    stored = {id(tensor): name for name, tensor in (*module.named_buffers(), *module.named_parameters())}
    state = inner.state_dict(keep_vars=True)
    chosen = get_peft_model_state_dict(inner, dict(state), adapter_name=next(iter(inner.peft_config)))
    if any(id(tensor) not in stored for tensor in chosen.values()):
        raise ValueError("peft computes this kind of adapter when it saves")
    # peft leaves out what else training changes, and loads it over the base model if it is there.
    taken = {id(tensor) for tensor in chosen.values()}
    for name, tensor in state.items():
        changes = getattr(tensor, "requires_grad", False) or name.endswith((".running_mean", ".running_var"))
        if changes and id(tensor) not in taken:
            chosen[name] = tensor
    prefix = "" if isinstance(inner, PeftModel) else "base_model.model."
    return {prefix + key: stored[id(tensor)] for key, tensor in chosen.items()}
