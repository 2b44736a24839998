"""Switching TF32 off for a run, whichever of torch's two APIs the caller used to switch it on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """torch's older getters raise while they contradict `fp32_precision`, so both APIs are set, and both restored."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    # Parents come first. A setting of "none" follows its parent.
    settings = backends, cudnn, backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn
    before = [setting.fp32_precision for setting in settings]
    for setting in settings:
        setting.fp32_precision = "ieee"
    matmul = torch.get_float32_matmul_precision()
    try:
        convolution = cudnn.allow_tf32
    except RuntimeError:  # it contradicts "ieee"
        convolution = True
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32 = convolution
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = "none"
            if setting.fp32_precision != precision:
                setting.fp32_precision = precision
