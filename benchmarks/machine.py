"""What the benchmark runs on. As a script, it prints that as JSON."""

import json
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version

from samestep import null_gpu

_PACKAGES = ("torch", "transformers", "trl", "liger-kernel", "flash-attn", "torchtitan", "torchao")


@dataclass(frozen=True)
class Machine:
    description: str
    gpu: bool
    rehearsal: bool  # the GPU is the tests' null GPU, which computes nothing


def describe() -> Machine:
    import torch

    gpu, versions = torch.cuda.is_available(), []
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    hardware = torch.cuda.get_device_name() if gpu else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    if null_gpu.ACTIVE:
        hardware = f"The null GPU, standing in for {hardware}"
    return Machine(f"{hardware}; {', '.join(versions)}", gpu, null_gpu.ACTIVE)


if __name__ == "__main__":
    print(json.dumps(asdict(describe())))
