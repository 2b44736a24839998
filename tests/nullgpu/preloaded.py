"""Imported by the fork server: what the CPU tests preload, and the compiler."""

import gc
from unittest import mock

import torch
import torch._inductor.compile_fx
import torch._inductor.runtime.triton_heuristics
from torch._inductor.codecache import torch_key
from triton.runtime.cache import triton_key

# transformers imports these parts of torchao. They initialise CUDA if there is a card, and then no fork could use it.
with mock.patch("torch.cuda.is_available", lambda: False), mock.patch("torch.utils._triton.has_triton", lambda: False):
    import torchao.prototype.safetensors.safetensors_support  # noqa: F401
import preloaded  # noqa: F401

assert not torch.cuda.is_initialized()

# Each of these hashes its whole package, once in a process.
torch_key()
triton_key()
gc.freeze()
