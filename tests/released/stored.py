"""What the script that makes the stored runs shares with the tests that resume them.

Nothing in this folder imports more of samestep than a release made public.
"""

import hashlib
import json
import random
import shutil
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file

import samestep

HERE = Path(__file__).parent
#: A checkpoint holds its config with absolute paths, so the runs are made in a folder that is nobody's own.
MADE_IN = "/tmp/samestep-released"
#: The fields of a record that depend on the machine.
MEASURED = {
    "step_s", "eval_s", "time_left_s", "tokens_per_s", "tokens_per_s_per_device", "rows_per_s", "tflops_per_device",
    "mfu", "data_share", "model_share", "peak_memory_gib", "allocator_retries", "gpu_temperature_c", "gpu_power_w",
}  # fmt: skip


class Points(torch.utils.data.Dataset):
    """Items with noise from each of the three generators that samestep seeds."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = torch.rand(4) + np.random.rand() - random.random()
        return torch.sin(torch.arange(1, 5) * index) + 0.2 * noise, index % 3


def classification_loss(model, batch):
    points, labels = batch
    return F.cross_entropy(model(points), labels, reduction="sum"), len(labels)


class SmoothedLoss(samestep.Callback):
    """Each figure that it adds depends on all the earlier steps, so a lost state shows in the records."""

    def __init__(self):
        self.average, self.steps = 0.0, []

    def add_metrics(self, state, record):
        if record["kind"] == "train":
            self.average = 0.75 * self.average + 0.25 * record["loss"]
            self.steps.append(record["step"])
        return {"smoothed": self.average, "sum_of_steps": sum(self.steps)}

    def state_dict(self):
        return {"average": self.average, "steps": self.steps}

    def load_state_dict(self, saved):
        self.average, self.steps = saved["average"], saved["steps"]


def trainer(name, folder):
    """The trainer of a stored run, with the parts that its config cannot name."""
    parts = {}
    if name == "own_module":
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3))
        parts = {"model": model, "train_data": Points(14), "eval_data": {"dev": Points(5)}, "loss": classification_loss}
    elif name == "callback":
        from transformers import EarlyStoppingCallback

        # No improvement is large enough, so the run ends at an evaluation that the saved counter decides.
        parts = {"callbacks": [SmoothedLoss(), EarlyStoppingCallback(4, early_stopping_threshold=100)]}
    return samestep.Trainer(folder / "config.yaml", **parts)


def copy(source, to, made_in):
    """Copies stored runs, and rewrites their checkpoints' paths as if they had been made in `to`."""
    shutil.copytree(source, to, dirs_exist_ok=True)
    for file in to.glob("*/checkpoints/*/state.json"):
        file.write_bytes(content := file.read_bytes().replace(made_in.encode(), str(to).encode()))
        manifest = json.loads(file.with_name("manifest.json").read_text())
        manifest["files"]["state.json"] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        file.with_name("manifest.json").write_text(json.dumps(manifest))
    return to


def records(run, kinds=("train", "eval", "test")):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{key: line[key] for key in line if key not in MEASURED} for line in lines if line["kind"] in kinds]


def state_of(state):
    """The documented fields that depend neither on the layout nor on where the run paused."""
    names = "step total_steps skipped_steps epoch epoch_step rows tokens files stage evaluations epoch_loss best"
    names += " end_of_epoch last_step stopped_early finished kept evaluation_due steered"
    return {name: getattr(state, name) for name in names.split()}


def exported(folder):
    """Each file of an export. One of weights has a checksum of their names, types, shapes and bytes."""
    files = {file.name: {} for file in sorted(folder.iterdir())}
    for file in folder.glob("*.safetensors"):
        digest = hashlib.sha256()
        for name, array in sorted(load_file(file).items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
        files[file.name] = {"sha256": digest.hexdigest()}
    return files


def differences(found, expected, where=""):
    """Where `found` departs from what a release gave. A mapping may have gained keys since.

    The release gives these figures exactly on the CPU that made them. Another CPU adds up fp32 numbers in another
    order, which moves a figure by about 1e-6 of its size. So floats must agree to 2e-5, as they must between layouts.
    A DPO reward is a small difference of two log-probabilities of up to 100, whose rounding it keeps, so it gets an
    absolute tolerance as well. Everything else must be equal.
    """
    if isinstance(expected, dict) and isinstance(found, dict):
        pairs = [(key, found.get(key, "<missing>"), value) for key, value in expected.items()]
    elif isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        pairs = list(zip(range(len(found)), found, expected, strict=True))
    else:
        same = found == expected
        if isinstance(expected, float) and isinstance(found, int | float):
            same = abs(found - expected) <= 2e-5 * abs(expected) + (5e-6 if "reward_" in where else 0)
        return [] if same else [f"{where}: {found!r}, but the release gave {expected!r}"]
    return [line for key, ours, theirs in pairs for line in differences(ours, theirs, f"{where}/{key}")]
