"""Text from a run or a model, through plain transformers."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from samestep.build.export import export_checkpoint
from samestep.checkpoint.run_folder import RunFolder, exported_step
from samestep.config.schema import Model
from samestep.console import quiet_libraries
from samestep.errors import InputError, first_line
from samestep.mesh import device_kind
from samestep.models.architecture import Architecture
from samestep.models.tokenizer import read_tokenizer


def sample(run_or_model: str, prompt: str, max_new_tokens: int, temperature: float, seed: int) -> str:
    """A chat model's answer, or a base model's text with the prompt before it."""
    path = Path(run_or_model).expanduser()
    if not path.exists():
        return _sample(run_or_model, prompt, max_new_tokens, temperature, seed)
    run = RunFolder(path.absolute())
    newest, exported = run.checkpoints.newest(), exported_step(run.model)
    with tempfile.TemporaryDirectory() as scratch:
        if newest is not None and exported != newest.facts["state"]["step"]:
            folder = export_checkpoint(newest, Path(scratch, "model"))
        else:
            folder = run.path if exported is None else run.model
        return _sample(str(folder), prompt, max_new_tokens, temperature, seed)


def _sample(name: str, prompt: str, max_new_tokens: int, temperature: float, seed: int) -> str:
    architecture, tokenizer = Architecture.load(Model(name=name)), read_tokenizer(name)
    if tokenizer is None:
        raise InputError(f"{name} has no tokenizer, so it cannot be given text")
    if tokenizer.chat_template:
        question = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        ids = tokenizer(prompt)["input_ids"] or [token for token in [tokenizer.bos_token_id] if token is not None]
    if not ids:
        raise InputError("the prompt is empty")
    if architecture.positions and not getattr(architecture.text, "rope_parameters", None):
        if len(ids) >= architecture.positions:
            raise InputError(f"the prompt has {len(ids)} tokens, and the model has {architecture.positions} positions")
        max_new_tokens = min(max_new_tokens, architecture.positions - len(ids))

    device = device_kind("auto")
    with quiet_libraries():
        try:
            dtype = torch.float32 if device == "cpu" else "auto"
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device)
        except OSError as error:
            raise InputError(f"cannot load {name}: {first_line(error)}") from None
        torch.manual_seed(seed)
        inputs = torch.tensor([ids], device=device)
        randomness = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        (output,) = model.generate(
            inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_new_tokens, **randomness
        )
    return tokenizer.decode(output[len(ids) if tokenizer.chat_template else 0 :], skip_special_tokens=True)
