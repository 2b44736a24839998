"""The default path on real accelerators. Each test skips without the device that it needs."""

import pytest
import torch

from samestep import Callback

import jobs
import plain

DOCUMENTS = plain.documents([41, 3, 17, 48, 2, 26, 9, 32, 8, 37, 4, 16])
FLASH = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8


def gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA device(s)")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step_on(setup, device, family, ranks=1, **settings):
    config = setup(
        DOCUMENTS, family, layout__device=device, layout__micro_batch_tokens=96, **settings, **jobs.KEEP_GRADIENTS
    )
    jobs.fit(config, ranks)
    return config, plain.step(config["model"]["name"], DOCUMENTS)[2]


@gpus(1)
@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "bloom"])
def test_fp32_keeps_the_promise(setup, family):
    config, gradients = step_on(setup, "cuda", family)
    plain.assert_close(jobs.gradients(config), gradients)


@pytest.mark.skipif(not FLASH, reason="needs a GPU with flash attention")
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
@pytest.mark.parametrize(("precision", "rounding"), [("bf16", 2**-8), ("fp16", 2**-11)])
def test_the_default_kernels_are_used_and_agree(setup, family, precision, rounding):
    config, gradients = step_on(setup, "cuda", family, train__precision=precision)
    assert "Kernels: no padding, flash attention, chunked loss, compiled blocks" in jobs.said(config)
    plain.assert_close(jobs.gradients(config), gradients, within=16 * rounding)


@gpus(2)
@pytest.mark.parametrize("replicate", [1, 2])
def test_two_gpus(setup, replicate):
    config, gradients = step_on(setup, "cuda", "llama", ranks=2, layout__replicate=replicate)
    plain.assert_close(jobs.gradients(config), gradients)


class Undisturbed(Callback):
    """Steps 3 to 8 raise if they wait for the device or compile."""

    def on_step_end(self, state, requests):
        self.watch(2 <= state.step < 8)

    def on_end(self, state):
        self.watch(False)

    def watch(self, on):
        torch.cuda.set_sync_debug_mode("error" if on else "default")
        torch.compiler.set_stance("fail_on_recompile" if on else "default")


@pytest.mark.skipif(not FLASH, reason="needs a GPU with flash attention")
def test_steps_between_logs_neither_wait_nor_compile(setup):
    settings = {"train__precision": "bf16", "train__batch_size": 3, "train__length": 9, "log__every": 100}
    config = setup(DOCUMENTS, layout__device="cuda", **settings)
    jobs.fit(config, callbacks=[Undisturbed()])
    assert jobs.column(config, "step") == list(range(1, 10))


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
def test_mps(setup):
    config, gradients = step_on(setup, "mps", "llama")
    plain.assert_close(jobs.gradients(config), gradients)
