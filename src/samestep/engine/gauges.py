"""A device's memory, temperature and power. Reading them never waits for the device."""

import logging
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch

from samestep.devices import is_gpu
from samestep.errors import first_line

log = logging.getLogger(__name__)

_SENSOR_SECONDS = 1.0  # a reading can take milliseconds, and the sensors are no faster


class Gauges:
    """A value that cannot be read is NaN."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._peak = device, 0
        self._sensors = _sensors(device) if device.type == "cuda" else None
        self._readings, self._read_at = (math.nan, math.nan), -math.inf

    def read(self) -> dict[str, float]:
        retries = math.nan
        if self._device.type == "cuda":  # the same statistics as below, without the time that flattening them takes
            stats = torch.cuda.memory_stats_as_nested_dict(self._device)
            used, retries = stats["allocated_bytes"]["all"]["peak"], stats["num_alloc_retries"]
        elif is_gpu(self._device):
            used = torch.accelerator.max_memory_allocated(self._device)
        else:
            used = torch.mps.driver_allocated_memory() if self._device.type == "mps" else peak_resident_bytes()
        self._peak = max(self._peak, used)
        if self._sensors is not None and (now := time.monotonic()) - self._read_at >= _SENSOR_SECONDS:
            self._readings, self._read_at = self._sensors(), now
        return {
            "peak_memory_gib": self._peak / 2**30,
            "allocator_retries": retries,
            "gpu_temperature_c": self._readings[0],
            "gpu_power_w": self._readings[1],
        }


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _sensors(device: torch.device) -> Callable[[], tuple[float, float]] | None:
    try:
        import pynvml

        pynvml.nvmlInit()
        # By its UUID, since NVML's numbers ignore CUDA_VISIBLE_DEVICES.
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
    except Exception as error:  # NVMLError cannot be named here, because the import may have failed
        cause = "it needs a package: pip install nvidia-ml-py" if isinstance(error, ImportError) else first_line(error)
        log.info(f"The GPU's temperature and power are not recorded ({cause})")
        return None

    def query(function: Callable[..., Any], *args: Any) -> float:
        try:
            return function(handle, *args)
        except pynvml.NVMLError:  # not every card has every sensor
            return math.nan

    return lambda: (
        query(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        query(pynvml.nvmlDeviceGetPowerUsage) / 1000,
    )
