"""Saves the tensor names of a user's PEFT model in its checkpoints, because exporting has no module to ask."""

import copy
import json
import logging
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from samestep.errors import InputError, first_line

log = logging.getLogger(__name__)

NAMES_FILE = "adapter_names.json"
_FORMAT = 1


def is_adapted(module: Any) -> bool:
    return bool(getattr(module, "peft_config", None))


def save_files(module: Any, folder: Path) -> None:
    """Writes no config.json, because transformers would then treat the folder as a full model."""
    try:
        names = _names(module)
        (config,) = copy.deepcopy(list(module.peft_config.values()))
        config.inference_mode = True
        config.save_pretrained(str(folder))
    except Exception as error:  # a failure here must not cost the checkpoint
        log.warning(f"The export will be the module's own weights, and no PEFT adapter: {first_line(error)}")
        names = None
    (folder / NAMES_FILE).write_text(json.dumps({"format": _FORMAT, "names": names}))


def take_names(folder: Path) -> dict[str, str] | None:
    """Reads and deletes the file that maps each name in the adapter to its name in the checkpoint."""
    if not (file := folder / NAMES_FILE).exists():
        return None
    content = json.loads(file.read_text())
    file.unlink()
    if content["format"] != _FORMAT:
        raise InputError(f"the checkpoint's {NAMES_FILE} needs a newer samestep")
    names: dict[str, str] | None = content["names"]
    return names


def _names(module: Any) -> dict[str, str]:
    from peft import PeftModel, get_peft_model_state_dict

    inner: Any = getattr(module, "_orig_mod", module)  # under torch.compile
    if len(inner.peft_config) > 1:
        raise ValueError("it has several adapters")
    if not isinstance(inner, PeftModel | PreTrainedModel):
        raise ValueError("it is not a PeftModel")
    checkpoint_names = {id(tensor): name for name, tensor in (*module.named_buffers(), *module.named_parameters())}
    state = inner.state_dict(keep_vars=True)
    adapter = get_peft_model_state_dict(inner, dict(state), adapter_name=next(iter(inner.peft_config)))
    if any(id(tensor) not in checkpoint_names for tensor in adapter.values()):
        raise ValueError("peft computes this kind of adapter when it saves")
    # peft does not save other tensors that training changes, but it does load them if the file has them.
    saved_by_peft = {id(tensor) for tensor in adapter.values()}
    for name, tensor in state.items():
        changes = getattr(tensor, "requires_grad", False) or name.endswith((".running_mean", ".running_var"))
        if changes and id(tensor) not in saved_by_peft:
            adapter[name] = tensor
    prefix = "" if isinstance(inner, PeftModel) else "base_model.model."
    return {prefix + key: checkpoint_names[id(tensor)] for key, tensor in adapter.items()}
