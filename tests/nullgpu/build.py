"""Builds the null GPU for the Python environment that runs this script, which must have a CUDA 13 build of torch.

The library goes into the environment's `nullgpu` folder. The headers come from torch's and Triton's wheels,
so g++ is the only tool that is needed.
"""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = sorted((Path(__file__).parent / "src").glob("*.cpp"))
PACKAGES = Path(sysconfig.get_path("purelib"))
INCLUDES = [
    PACKAGES / name for name in ("nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include")
]
#: The libraries that are replaced, and the pattern of the functions that torch calls in each.
REPLACED = {
    "cu13/lib/libcudart.so.13": "(__)?cuda",
    "cu13/lib/libcublas.so.13": "cublas",
    "cu13/lib/libcublasLt.so.13": "cublas",
    "cu13/lib/libcufft.so.12": "cufft",
    "cudnn/lib/libcudnn.so.9": "cudnn(?!GetVersion|GetCudartVersion|GetProperty|GetErrorString)",
    "nccl/lib/libnccl.so.2": "nccl",
}
#: torch looks these up, and fails if they are missing.
NVML = [
    "nvmlDeviceGetHandleByPciBusId_v2",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlDeviceGetComputeRunningProcesses",
    "nvmlSystemGetCudaDriverVersion_v2",
    "nvmlDeviceGetGpuFabricInfoV",
]


def function_names() -> set[str]:
    names = {*NVML, *re.findall(r"\bcu[A-Z]\w+", (INCLUDES[0] / "cuda.h").read_text())}
    for library, pattern in REPLACED.items():
        symbols = subprocess.check_output(
            ["nm", "--dynamic", "--defined-only", PACKAGES / "nvidia" / library], text=True
        )
        names |= {match["name"] for match in re.finditer(rf" [TW] (?P<name>{pattern}\w+)", symbols)}
    return names


def main() -> None:
    folder = Path(sys.prefix) / "nullgpu"
    folder.mkdir(exist_ok=True)
    # A weak symbol gives way to a definition in src/, so every other function returns success.
    stubs = "".join(
        f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in sorted(function_names())
    )
    (folder / "stubs.cpp").write_text(stubs)
    flags = [
        "-std=c++17",
        "-Wall",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        *(f"-isystem{path}" for path in INCLUDES),
    ]
    subprocess.run(["g++", *flags, *SOURCES, folder / "stubs.cpp", "-ldl", "-o", folder / "new.so"], check=True)
    (folder / "new.so").replace(folder / "libcuda.so.1")  # a process that has the old one loaded keeps it
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        if not (folder / name).exists():
            (folder / name).symlink_to("libcuda.so.1")


if __name__ == "__main__":
    main()
