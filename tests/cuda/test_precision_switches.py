"""TF32 and cuBLAS's reductions, with the controls that a steady step must not wait for."""

import pytest
import torch

from samestep import Callback, InputError, Trainer
from samestep.engine import hardware

from nullgpu import counters, launch, workloads

SHORT = {"train.length": [6, "9 epochs"], "train.batch_size": 4, "data.seq_len": 64, "layout.compile": False}
CONTROLS = {
    "train.drop_last": True,
    "layout.prefetch_steps": 4,
    "layout.gc_every_steps": 2,
    "log.to": "tensorboard",
    "data.eval": 0.2,
    "eval.micro_batch_tokens": 128,
    "eval.best": {"fit": {"metric": "train_loss"}},
}


def _switches():
    matmul = torch.backends.cuda.matmul
    return matmul.allow_tf32, torch.backends.cudnn.allow_tf32, matmul.allow_bf16_reduced_precision_reduction


class _Watches(Callback):
    def on_step_start(self, state):
        self.switches = _switches()


def _fit(config):
    before, watches, counter = _switches(), _Watches(), counters.StepCounter()
    assert Trainer(config, callbacks=[watches, counter]).fit().finished and _switches() == before
    return watches.switches, [step.counts.waits for step in counter.steps]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"train.precision": "tf32", "layout.kernels.attention": "efficient"}, (True, True, True)),
        ({"train.full_precision_reductions": True} | CONTROLS, (False, False, False)),
    ],
    ids=["tf32", "reductions"],
)
def test_the_switches_hold_during_a_run_and_no_steady_step_waits(tmp_path, settings, expected):
    ((switches, waits),) = launch.run(_fit, workloads.config_for(tmp_path, "llama", SHORT | settings, documents=60))
    assert switches == expected and waits[2:5] == [0, 0, 0]


def _refusal_of_tf32():
    with pytest.raises(InputError) as refusal:
        hardware.precision_for("tf32", torch.device("cuda", 0))
    return str(refusal.value)


def test_a_card_without_tf32_refuses_it():
    assert launch.run(_refusal_of_tf32, card="T4") == ["train.precision is tf32, which the Tesla T4 lacks; use fp32"]
