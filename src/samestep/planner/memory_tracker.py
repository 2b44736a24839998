"""Running code on fake tensors, and keeping account of the memory that real ones would take."""

import sys
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.planner.fakes import Fakes, tensors_in
from samestep.planner.memory import Memory

# What a tensor is for, by the function of FSDP's or of ours in which it is made.
_MADE_IN = {
    "FSDPParamGroup.unshard": "weights",
    "FSDPParamGroup.wait_for_unshard": "weights",
    "FSDPParamGroup.post_backward": "gradients",
    "_hand_over": "gradients",
    "Optimizer.step": "optimizer",
}


@dataclass(eq=False)
class _Entry:
    part: str  # of Memory
    size: int = 0


class MemoryTracker(TorchDispatchMode):
    """Within it, a tensor that is made on the device is fake, and so is all that is computed from one.

    Meta tensors stay meta, and the host's small lists (`torch.tensor([...])`) stay real.
    """

    def __init__(self) -> None:
        super().__init__()
        self.making = "weights"
        self.collectives = 0
        self._fakes = Fakes()
        self._entries: dict[int, _Entry] = {}  # by the storage's id
        self._changes: list[tuple[Hashable, _Entry, int]] = []
        self._phase: Hashable = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in a trace, and the guard against that is slow

    def begin(self, phase: Hashable) -> None:
        self._phase = phase
        self._changes.append((phase, _Entry("activations"), 0))

    def peaks(self) -> dict[Hashable, Memory]:
        """Of each phase."""
        live, peaks = dict.fromkeys(Memory._fields, 0), dict[Hashable, Memory]()
        for phase, entry, change in self._changes:
            live[entry.part] += change
            if change >= 0 and (phase not in peaks or sum(live.values()) > peaks[phase].total):
                peaks[phase] = Memory(**live)
        return peaks

    @contextmanager
    def watching(self) -> Iterator[None]:
        """FSDP frees a gathered weight by resizing its storage, which is no operation."""
        resize = torch.UntypedStorage.resize_

        def resized(storage: Any, size: int) -> Any:
            if entry := self._entries.get(id(storage)):
                self._resize(entry, size)
            return resize(storage, size)

        with patch.object(torch.UntypedStorage, "resize_", resized), self:
            yield

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # its local operations come back here
        if operation is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return torch.device("meta") if args[0].fake_mode.in_kernel_invocation else args[0].fake_device
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor, working out a shape
            return operation(*args, **kwargs)
        if operation is torch.ops._c10d_functional.wait_tensor.default:
            return args[0]
        self.collectives += "c10d" in operation.namespace
        inputs, device = tensors_in([*args, *kwargs.values()]), kwargs.get("device")
        arrives = device is not None and device.type != "meta" and all(tensor.is_meta for tensor in inputs)
        if not arrives and not any(isinstance(tensor, FakeTensor) for tensor in inputs):
            return operation(*args, **kwargs)
        result = self._fakes.run(operation, args, kwargs, inputs)
        self._note(inputs, tensors_in([result]))
        return result

    def _note(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        known = [tensor.untyped_storage() for tensor in inputs]
        fresh = [s for tensor in outputs if id(s := tensor.untyped_storage()) not in self._entries and s not in known]
        part = _purpose(sys._getframe(2))
        if part in ("gradients", "optimizer"):  # only now does it show what autograd made these for
            for storage in known:
                if (entry := self._entries.get(id(storage))) and entry.part == "activations":
                    entry.part = "gradients"
        for storage in fresh:
            if id(storage) not in self._entries:
                self._entries[id(storage)] = entry = _Entry(part or self.making)
                self._resize(entry, storage.nbytes())
                weakref.finalize(storage, self._free, id(storage)).atexit = False

    def _resize(self, entry: _Entry, size: int) -> None:
        self._changes.append((self._phase, entry, size - entry.size))
        entry.size = size

    def _free(self, key: int) -> None:
        self._resize(self._entries.pop(key), 0)


def _purpose(frame: FrameType | None) -> str | None:
    while frame is not None and frame.f_code.co_qualname not in _MADE_IN:
        frame = frame.f_back
    return None if frame is None else _MADE_IN[frame.f_code.co_qualname]
