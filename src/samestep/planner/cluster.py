"""The devices that a plan is for, and the links between them."""

from dataclasses import dataclass, replace

from samestep.engine.cuda_memory import usable_share
from samestep.errors import InputError, did_you_mean

GIB = 1 << 30
_LINK_SHARE = 0.7  # of a link's nominal speed that a collective reaches
_CALL_S, _HOP_S = 1e-5, 2e-6


@dataclass(frozen=True)
class Device:
    """The makers' figures. Speeds are in GB/s, for one device and one direction."""

    name: str  # a part of what CUDA calls it
    memory_gib: float
    half_tflops: float
    fp32_tflops: float
    memory_gb_per_s: float
    link_gb_per_s: float  # within a node
    network_gb_per_s: float  # between nodes, in the usual cluster
    precisions: tuple[str, ...] = ("bf16", "fp16", "fp32", "fp8")  # the first is what `auto` means

    @property
    def kind(self) -> str:
        return self.name if self.name in ("cpu", "mps") else "cuda"


#: Of those whose name matches a device, the first counts.
DEVICES = {
    "h100-pcie": Device("H100 PCIe", 79, 756, 51, 2000, 64, 25),
    "h100-nvl": Device("H100 NVL", 93, 835, 60, 3900, 64, 25),
    "h200-nvl": Device("H200 NVL", 139, 835, 60, 4800, 64, 25),
    "h100": Device("H100", 79, 989, 67, 3350, 450, 50),
    "h200": Device("H200", 139, 989, 67, 4800, 450, 50),
    "b200": Device("B200", 178, 2250, 75, 7700, 900, 50),
    "a100-40gb": Device("A100-SXM4-40GB", 39, 312, 19.5, 1555, 300, 25, ("bf16", "fp16", "fp32")),
    "a100": Device("A100", 79, 312, 19.5, 2039, 300, 25, ("bf16", "fp16", "fp32")),
    "l40s": Device("L40S", 44, 362, 91.6, 864, 32, 12.5),
    "rtx-4090": Device("RTX 4090", 23.5, 165, 82.6, 1008, 32, 12.5),
    "v100": Device("V100", 31, 125, 15.7, 900, 150, 12.5, ("fp16", "fp32")),
    "t4": Device("Tesla T4", 14.5, 65, 8.1, 320, 16, 6, ("fp16", "fp32")),
    "cpu": Device("cpu", 16, 0.1, 0.1, 20, 2, 1, ("fp32", "bf16", "fp16", "fp8")),  # a guess at one process
}


@dataclass(frozen=True)
class Cluster:
    device: Device
    size: int
    node_size: int = 8

    @classmethod
    def named(cls, name: str, size: int, node_size: int = 8, **figures: float | None) -> "Cluster":
        """`figures` replace those of the device, unless they are None."""
        if name.lower() not in DEVICES:
            hint = did_you_mean(name.lower(), DEVICES) or f"; there are {', '.join(DEVICES)}"
            raise InputError(f"--gpu {name} is not known{hint}")
        given = {key: value for key, value in figures.items() if value is not None}
        if wrong := [key for key, value in given.items() if not 0 < value < float("inf")]:
            raise InputError(f"--{wrong[0].replace('_', '-')} should be a number above 0")
        return cls(replace(DEVICES[name.lower()], **given), size, node_size)  # type: ignore[arg-type]

    @classmethod
    def found(cls, name: str, usable_bytes: float, size: int, node_size: int) -> "Cluster":
        """A GPU that is not in the table gets the speeds of one without fast links."""
        device = next((each for each in DEVICES.values() if each.name in name), DEVICES["l40s"])
        if "pcie" in name.lower() and "PCIe" not in device.name:  # the table's is the one with NVLink
            device = replace(device, link_gb_per_s=DEVICES["l40s"].link_gb_per_s)
        device = replace(device, name=name)
        return cls(replace(device, memory_gib=usable_bytes / usable_share(device.kind, size) / GIB), size, node_size)

    @property
    def usable_bytes(self) -> float:
        return usable_share(self.device.kind, self.size) * self.device.memory_gib * GIB

    def ring_s(self, whole_bytes: float, ranks: int, stride: int) -> float:
        """A gather or a scatter, among `ranks` that are `stride` apart."""
        if ranks == 1 or not whole_bytes:
            return 0.0
        speed, together = self.device.link_gb_per_s, self._together(ranks, stride)
        if together < ranks:  # the ring leaves a node over the ports of all its members there
            speed = min(speed, together * self.device.network_gb_per_s)
        return _CALL_S + (ranks - 1) * _HOP_S + _seconds(whole_bytes * (ranks - 1) / ranks, speed)

    def trade_s(self, own_bytes: float, ranks: int, stride: int) -> float:
        """All to all."""
        if ranks == 1:
            return 0.0
        together, each = self._together(ranks, stride), own_bytes / ranks
        near, far = each * (together - 1), each * (ranks - together)
        slowest = max(_seconds(near, self.device.link_gb_per_s), _seconds(far, self.device.network_gb_per_s))
        return _CALL_S + (ranks - 1) * _HOP_S + slowest

    def _together(self, ranks: int, stride: int) -> int:
        """Those of a group that share a node."""
        if self.size <= self.node_size or self.node_size % (ranks * stride) == 0:
            return ranks
        return max(1, min(ranks - 1, self.node_size // stride))


def _seconds(size: float, gb_per_s: float) -> float:
    return size / (gb_per_s * 1e9 * _LINK_SHARE)
