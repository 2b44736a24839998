"""A dispatch mode that runs code on fake tensors, and counts the memory that real tensors would take."""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.fsdp  # registers the operators in `torch.ops.fsdp`
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.planner.fake_dispatch import FakeDispatcher, tensors_in
from samestep.planner.memory import Memory

# FSDP's copies into its communication buffers show what their arguments hold.
_CATEGORY_OF_INPUTS = {
    torch.ops.fsdp.all_gather_copy_in.default: "weights",
    torch.ops.fsdp.chunk_cat.default: "gradients",
}


@dataclass(eq=False)
class _Allocation:
    category: str  # a field of `Memory`. It may be corrected later, once the tensor's use shows what it is
    size: int = 0


class MemoryTracker(TorchDispatchMode):
    """Within this mode, a tensor that is created on the device is fake, and so is everything computed from one.

    Meta tensors stay on meta, and small host tensors (`torch.tensor([...])`) stay real.
    """

    def __init__(self) -> None:
        super().__init__()
        self.category = "weights"  # of new allocations
        self.collectives = 0
        self._dispatcher = FakeDispatcher()
        self._allocations: dict[int, _Allocation] = {}  # by the id of the storage
        self._resizable: weakref.WeakSet[Any] = weakref.WeakSet()
        self._changes: list[tuple[Hashable, _Allocation, int]] = []
        self._phase: Hashable = None  # None until the step begins

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # a trace compiles nothing, and torch's guard against compiling this mode is slow

    def begin_phase(self, phase: Hashable) -> None:
        self._record_resizes()
        self._phase = phase
        self._changes.append((phase, _Allocation("activations"), 0))

    def peaks(self) -> dict[Hashable, Memory]:
        """The peak of each phase."""
        live, peaks = dict.fromkeys(Memory._fields, 0), dict[Hashable, Memory]()
        for phase, allocation, change in self._changes:
            live[allocation.category] += change
            if change >= 0 and (phase not in peaks or sum(live.values()) > peaks[phase].total):
                peaks[phase] = Memory(**live)
        return peaks

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # DTensor dispatches again, with its local tensors
        if op is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return torch.device("meta") if args[0].fake_mode.in_kernel_invocation else args[0].fake_device
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is inferring a shape
            return op(*args, **kwargs)
        if op is torch.ops._c10d_functional.wait_tensor.default:
            return args[0]
        if self._phase is None and op.overloadpacket is torch.ops.aten.arange:
            return op(*args, **kwargs)  # the device mesh is built from real rank numbers
        self.collectives += "c10d" in op.namespace
        inputs, device = tensors_in([*args, *kwargs.values()]), kwargs.get("device")
        creates = device is not None and device.type != "meta" and all(tensor.is_meta for tensor in inputs)
        if not creates and not any(isinstance(tensor, FakeTensor) for tensor in inputs):
            return op(*args, **kwargs)
        views_freed_memory = op.is_view and not inputs[0].untyped_storage().nbytes()
        result = self._dispatcher.run(op, args, kwargs, inputs)
        if views_freed_memory:  # making a fake view grows its storage again
            inputs[0].untyped_storage().resize_(0)
        self._record_resizes()
        self._record_outputs(inputs, tensors_in([result]))
        is_temporary_master = op is torch.ops.aten.empty_like.default and self.category == "optimizer"
        if op is torch.ops.aten.empty.memory_format or is_temporary_master:
            self._resizable.add(result.untyped_storage())
        if op in _CATEGORY_OF_INPUTS:
            self.reclassify(inputs, _CATEGORY_OF_INPUTS[op])
        return result

    def reclassify(self, tensors: Iterable[Tensor], category: str) -> None:
        """Count these tensors under `category` for their whole life, if they were taken for activations."""
        for tensor in tensors:
            allocation = self._allocations.get(id(tensor.untyped_storage()))
            if allocation and allocation.category == "activations":
                allocation.category = category

    def _record_outputs(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        input_storages = [tensor.untyped_storage() for tensor in inputs]
        sources = filter(None, (self._allocations.get(id(storage)) for storage in input_storages))
        from_gradient = self.category == "activations" and any(source.category == "gradients" for source in sources)
        category = "gradients" if from_gradient else self.category
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in self._allocations and storage not in input_storages:
                self._allocations[id(storage)] = allocation = _Allocation(category)
                self._resize(allocation, storage.nbytes())
                weakref.finalize(storage, self._free, id(storage)).atexit = False

    def _record_resizes(self) -> None:
        """FSDP frees and restores a gathered weight by resizing its storage, which a dispatch mode does not see."""
        sizes = [(self._allocations[id(storage)], storage.nbytes()) for storage in self._resizable]
        resized = [(allocation, size) for allocation, size in sizes if size != allocation.size]
        for allocation, size in sorted(resized, key=lambda pair: pair[1]):  # FSDP frees before it gathers
            allocation.category = "weights"
            self._resize(allocation, size)

    def _resize(self, allocation: _Allocation, size: int) -> None:
        self._changes.append((self._phase, allocation, size - allocation.size))
        allocation.size = size

    def _free(self, key: int) -> None:
        self._resize(self._allocations.pop(key), 0)
