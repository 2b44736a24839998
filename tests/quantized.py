"""References for quantized bases, made with bitsandbytes and transformers. They share no code with samestep."""

from pathlib import Path

import peft
import pytest
import torch
from transformers.pytorch_utils import Conv1D

from samestep import Trainer

import jobs
import plain


def nf4(weight):
    """`weight` after bitsandbytes has quantized and dequantized it."""
    from bitsandbytes import functional

    values, state = functional.quantize_4bit(weight.detach().contiguous(), blocksize=64, quant_type="nf4")
    state.dtype, state.shape = torch.float32, (weight.numel(),)
    return functional.dequantize_4bit(values, state).view(weight.shape)


@torch.no_grad()
def round_to_nf4(model, leave_out=()):
    """Rounds the linear layers and the routed experts of `model`'s blocks."""
    for path, layer in model.named_modules():
        in_block = any(part.isdigit() for part in path.split("."))
        if not in_block or path.endswith((".gate", ".router", *leave_out)) or "lora_" in path:
            continue
        transposed = isinstance(layer, Conv1D) or getattr(layer, "is_transposed", False)
        for weight in layer.parameters(recurse=False):
            if weight.ndim == (2 if isinstance(layer, torch.nn.Linear | Conv1D) else 3 * path.endswith("experts")):
                weight.copy_(nf4(weight.mT).mT if transposed else nf4(weight))
    return model


def second_step(config, ranks):
    """The adapter after one step, and the gradients of the second. In the first, B is zero and so is A's gradient."""
    jobs.fit(config, ranks, stop_at=1)
    first, adapter = jobs.gradients(config), Trainer(config).export(Path(f"{config['output']}-first"))
    jobs.fit(config, ranks)
    return adapter, {name: both - 0.5 * first[name] for name, both in jobs.gradients(config).items()}


def assert_trains_on(base, config, documents, ranks=1):
    """The run's second step is that of peft on the plain model `base`."""
    adapter, gradients = second_step(config, ranks)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
    loss, _ = plain.loss_of(model, documents)
    (loss + getattr(model.config, "router_aux_loss_coef", 0) * plain.imbalance(model, documents)[0]).backward()
    expected = {name: p.grad for name, p in model.base_model.model.named_parameters() if p.requires_grad}
    assert all(gradient.any() for gradient in expected.values())
    plain.assert_close(gradients, expected)
    assert jobs.column(config, "loss")[1] == pytest.approx(loss.item(), rel=2e-5)
