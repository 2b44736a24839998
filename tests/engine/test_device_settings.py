"""TF32 settings, accelerators other than CUDA, and float64 on MPS."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from transformers.utils.import_utils import enable_tf32

from samestep.data.custom_batch import CustomBatch, collate_items
from samestep.devices import backend_for
from samestep.distributed import World, device_kind
from samestep.engine.hardware import precision_for, tf32
from samestep.errors import InputError
from samestep.kernels import attention
from samestep.parallel.replicated import Replicated

import jobs

MPS = torch.device("mps")
TF32_SETTINGS = {
    "untouched": lambda: None,
    "transformers on": lambda: enable_tf32(True),
    "transformers off": lambda: enable_tf32(False),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "matmul only": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "no cudnn": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
}


def tf32_state():
    backends, older = torch.backends, [None] * 3
    getters = (
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    )
    for at, getter in enumerate(getters):
        with suppress(RuntimeError):
            older[at] = getter()
    return older + [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)]


def check_tf32(how):
    TF32_SETTINGS[how]()
    before = tf32_state()
    with tf32(False):
        assert tf32_state() == ["highest", False, False, "ieee", "ieee", "ieee"]
    assert tf32_state() == before
    with tf32(True):
        assert tf32_state() == ["high", True, True, "tf32", "tf32", "tf32"]
    assert tf32_state() == before
    if how == "transformers on":
        enable_tf32(False)
        assert tf32_state()[3:] == ["ieee"] * 3


@pytest.mark.parametrize("how", TF32_SETTINGS)
def test_tf32_is_as_asked_during_a_run_and_as_the_caller_had_it_afterwards(how):
    with jobs.Job(1, check_tf32, how) as job:
        assert job.statuses() == [0], job.said()


@pytest.mark.parametrize(
    ("accelerator", "in_two_processes", "backend"), [("xpu", "xpu", "cpu:gloo,xpu:xccl"), ("mps", "cpu", "gloo")]
)
def test_the_device_and_its_backend_are_those_of_pytorchs_accelerator(
    monkeypatch, accelerator, in_two_processes, backend
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device(accelerator))
    assert (device_kind("auto"), device_kind("auto", 2), device_kind("cpu")) == (accelerator, in_two_processes, "cpu")
    assert backend_for(torch.device(accelerator)) == backend
    with pytest.raises(InputError, match="is cuda, but PyTorch finds no such device"):
        device_kind("cuda")


def test_another_gpu_gets_its_index_and_bf16_and_none_of_cudas_kernels(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
    monkeypatch.setattr(torch.xpu, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.xpu, "get_device_name", lambda device: "Max 1550")
    monkeypatch.setenv("LOCAL_RANK", "2")
    device = World.join("xpu").device
    assert chosen == [device] == [torch.device("xpu", 2)] and precision_for("auto", device) == "bf16"
    assert not any(attention.is_available(kernel, device, torch.bfloat16) for kernel in ("flash", "cudnn", "efficient"))
    for precision in ("tf32", "fp8"):
        with pytest.raises(InputError, match="which the Max 1550 lacks"):
            precision_for(precision, device)


class WithoutDoubles(torch.overrides.TorchFunctionMode):
    """Refuses what MPS refuses, and leaves the tensors where they are."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.to or args[1] != MPS:
            return function(*args, **kwargs or {})
        result = args[0].to("cpu", *args[2:])
        if result.dtype in (torch.float64, torch.complex128):
            raise TypeError("the MPS framework doesn't support float64")
        return result


def test_doubles_in_a_batch_are_narrowed_for_mps_only_and_with_one_warning(caplog):
    batch = collate_items([{"x": np.ones(2), "target": 0.5, "more": [np.array([1j])], "label": 3}] * 2)
    with WithoutDoubles():
        CustomBatch.of(batch, 2).to(MPS)
        found = CustomBatch.of(batch, 2).to(MPS).value
    types = [found["x"].dtype, found["target"].dtype, found["more"][0].dtype, found["label"].dtype]
    assert types == [torch.float32, torch.float32, torch.complex64, torch.int64]
    assert found["target"].tolist() == [0.5, 0.5]
    assert caplog.text.count("MPS has no torch.float64") == 1
    assert CustomBatch.of(batch, 2).to(torch.device("cpu")).value["x"].dtype == torch.float64


def test_a_module_with_doubles_is_refused_on_mps_and_left_as_it_was():
    module = torch.nn.Linear(2, 2)
    module.register_buffer("prior", torch.from_numpy(np.ones(2)))
    with pytest.raises(InputError, match="uses for prior; convert it"):
        Replicated(module, World(MPS), 1, 1)
    assert module.prior.dtype == torch.float64
