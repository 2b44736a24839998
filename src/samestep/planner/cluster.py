"""The devices that a plan is for, and the links between them."""

from dataclasses import dataclass, replace

from samestep.devices import planned_as
from samestep.engine.cuda_memory import usable_share
from samestep.engine.hardware import PEAK_TFLOPS
from samestep.errors import InputError, did_you_mean

GIB = 1 << 30
_LINK_EFFICIENCY = 0.7  # the share of a link's nominal bandwidth that a collective reaches
_CALL_S, _HOP_S = 1e-5, 2e-6  # a collective's fixed latency, and its latency per rank


@dataclass(frozen=True)
class Device:
    """The vendor's specifications. Bandwidths are in GB/s, for one device and one direction."""

    name: str  # a substring of the name that CUDA reports
    memory_gib: float
    half_tflops: float
    fp32_tflops: float
    memory_gb_per_s: float
    link_gb_per_s: float  # within a node
    network_gb_per_s: float  # between nodes, in a typical cluster
    precisions: tuple[str, ...] = ("bf16", "fp16", "fp32", "tf32", "fp8")  # `auto` takes the first

    @property
    def kind(self) -> str:
        return planned_as(self.name)


_AMPERE = ("bf16", "fp16", "fp32", "tf32")
#: A detected device gets the first entry whose name matches.
DEVICES = {
    "h100-pcie": Device("H100 PCIe", 79, *PEAK_TFLOPS["H100 PCIe"], 2000, 64, 25),
    "h100-nvl": Device("H100 NVL", 93, *PEAK_TFLOPS["H100 NVL"], 3900, 64, 25),
    "h200-nvl": Device("H200 NVL", 139, *PEAK_TFLOPS["H200 NVL"], 4800, 64, 25),
    "h100": Device("H100", 79, *PEAK_TFLOPS["H100"], 3350, 450, 50),
    "h200": Device("H200", 139, *PEAK_TFLOPS["H200"], 4800, 450, 50),
    "b200": Device("B200", 178, *PEAK_TFLOPS["B200"], 7700, 900, 50),
    "a100-40gb": Device("A100-SXM4-40GB", 39, *PEAK_TFLOPS["A100"], 1555, 300, 25, _AMPERE),
    "a100": Device("A100", 79, *PEAK_TFLOPS["A100"], 2039, 300, 25, _AMPERE),
    "l40s": Device("L40S", 44, *PEAK_TFLOPS["L40S"], 864, 32, 12.5),
    "rtx-4090": Device("RTX 4090", 23.5, 165, 82.6, 1008, 32, 12.5),
    "v100": Device("V100", 31, *PEAK_TFLOPS["V100"], 900, 150, 12.5, ("fp16", "fp32")),
    "t4": Device("Tesla T4", 14.5, *PEAK_TFLOPS["Tesla T4"], 320, 16, 6, ("fp16", "fp32")),
    "cpu": Device("cpu", 16, 0.1, 0.1, 20, 2, 1, ("fp32", "bf16", "fp16", "fp8")),  # a guess, per process
}


@dataclass(frozen=True)
class Cluster:
    device: Device
    size: int
    node_size: int = 8

    @classmethod
    def named(cls, name: str, size: int, node_size: int = 8, **overrides: float | None) -> "Cluster":
        """`overrides` replace the device's specifications, except where they are None."""
        if name.lower() not in DEVICES:
            hint = did_you_mean(name.lower(), DEVICES) or f"; the choices are {', '.join(DEVICES)}"
            raise InputError(f"--gpu {name} is not known{hint}")
        values = {key: value for key, value in overrides.items() if value is not None}
        if invalid := [key for key, value in values.items() if not 0 < value < float("inf")]:
            raise InputError(f"--{invalid[0].replace('_', '-')} should be a number above 0")
        return cls(replace(DEVICES[name.lower()], **values), size, node_size)  # type: ignore[arg-type]

    @classmethod
    def detected(cls, name: str, usable_bytes: float, size: int, node_size: int) -> "Cluster":
        """For the devices of a running job. A GPU that is not in the table is treated as an L40S, without NVLink."""
        device = next((known for known in DEVICES.values() if known.name in name), DEVICES["l40s"])
        if "pcie" in name.lower() and "PCIe" not in device.name:  # the table has the variant with NVLink
            device = replace(device, link_gb_per_s=DEVICES["l40s"].link_gb_per_s)
        device = replace(device, name=name)
        return cls(replace(device, memory_gib=usable_bytes / usable_share(device.kind, size) / GIB), size, node_size)

    @property
    def usable_bytes(self) -> float:
        return usable_share(self.device.kind, self.size) * self.device.memory_gib * GIB

    def ring_s(self, total_bytes: float, ranks: int, stride: int) -> float:
        """Seconds for an all-gather or a reduce-scatter among `ranks` processes whose ranks are `stride` apart."""
        if ranks == 1 or not total_bytes:
            return 0.0
        speed, per_node = self.device.link_gb_per_s, self._ranks_per_node(ranks, stride)
        if per_node < ranks:  # the ring uses the network ports of all its members in a node
            speed = min(speed, per_node * self.device.network_gb_per_s)
        return _CALL_S + (ranks - 1) * _HOP_S + _seconds(total_bytes * (ranks - 1) / ranks, speed)

    def all_to_all_s(self, local_bytes: float, ranks: int, stride: int) -> float:
        if ranks == 1:
            return 0.0
        per_node, per_peer = self._ranks_per_node(ranks, stride), local_bytes / ranks
        local, remote = per_peer * (per_node - 1), per_peer * (ranks - per_node)
        slowest = max(_seconds(local, self.device.link_gb_per_s), _seconds(remote, self.device.network_gb_per_s))
        return _CALL_S + (ranks - 1) * _HOP_S + slowest

    def _ranks_per_node(self, ranks: int, stride: int) -> int:
        """How many of a group's ranks share a node."""
        if self.size <= self.node_size or self.node_size % (ranks * stride) == 0:
            return ranks
        return max(1, min(ranks - 1, self.node_size // stride))


def _seconds(size: float, gb_per_s: float) -> float:
    return size / (gb_per_s * 1e9 * _LINK_EFFICIENCY)
