"""A job from start to end, as one rank runs it: train, evaluate, save, resume, export and generate."""

import logging
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import samestep
from samestep import null_gpu
from samestep.distributed import rank_and_world_size
from samestep.inference import sample

from nullgpu.counters import StepCounter

#: Step 1 is always logged, step 5 is evaluated and saved, and the rest are steady.
LENGTH, STOP_AT, STEADY = 7, 6, (2, 3, 4)
SETTINGS = {"train.length": LENGTH, "train.batch_size": 4, "eval.every": 5, "checkpoint.every": 5, "log.every": 100}


@dataclass(frozen=True)
class Outcome:
    steps: list
    warnings: list
    first_resumed_step: int
    generated: str | None


class _Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        if record.getMessage() != null_gpu.WARNING:
            self.messages.append(record.getMessage())


class _FirstStep(samestep.Callback):
    step = None

    def on_step_end(self, state, requests):
        self.step = self.step or state.step


def run(config, prompt=None, parts=dict):
    """`prompt` has the arguments of `sample`, and `parts` makes the further arguments of `Trainer`."""
    counter, first, said = StepCounter(), _FirstStep(), _Warnings()
    for name in ("samestep", "torch._dynamo"):  # the compiler warns when it gives up on a function
        logging.getLogger(name).addHandler(said)
    warnings.filterwarnings("error", "flex_attention called without torch.compile")
    samestep.Trainer(config, callbacks=[counter], **parts()).fit(stop_at=STOP_AT)
    resumed = samestep.Trainer(config, callbacks=[first], **parts())
    assert resumed.fit().finished
    assert resumed.evaluate()
    resumed.export(Path(config["output"]).with_name("export"), merge="lora" in config.get("model", {}))
    generated = None
    if prompt and rank_and_world_size()[0] == 0:
        trusted = config["model"].get("trust_remote_code", False)
        generated = sample(
            config["output"], max_new_tokens=3, temperature=0, seed=0, trust_remote_code=trusted, **prompt
        )
    unexpected = [message for message in said.messages if "answer is cut off" not in message]  # every token reads as 0
    return Outcome(counter.steps, unexpected, first.step, generated)


def classifier():
    """A user's own module, data and loss."""
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(8 * 6 * 6, 10)
    data = torch.utils.data.TensorDataset(torch.randn(64, 3, 8, 8), torch.randint(10, (64,)))

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])

    return {"model": torch.nn.Sequential(*layers), "train_data": data, "eval_data": data, "loss": loss}
