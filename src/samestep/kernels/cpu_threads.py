"""Threads on a CPU whose number does not change a result, for `train.bitwise`.

torch divides an operator among its threads, so their number decides the order of sums, and which elements miss the
vectorized loop. MKL_CBWR would cover only MKL's matrix products, and only if it is set before the first one. So here
every operator runs on one thread. A large product is cut into parts by its shape alone, and a pool of threads
computes those parts.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_SMALLEST_CUT = 1 << 23  # multiplications. A smaller product is done before another thread has woken up
# Each part packs the other operand again, which costs about 2% at this side.
_PART_SIDE, _MAX_PARTS, _ALIGNMENT = 512, 16, 16


@dataclass(frozen=True)
class _Threads:
    count: int
    others: ThreadPoolExecutor  # beside the calling thread


_active: list[_Threads] = []


@contextmanager
def same_on_any_number(cut_products: bool) -> Iterator[None]:
    """Within the block, no result on the CPU depends on the number of threads that the process had before."""
    count = _active[-1].count if _active else torch.get_num_threads()
    with ExitStack() as stack:
        stack.enter_context(_torch_threads(1))
        pool = ThreadPoolExecutor(max(1, count - 1), "samestep-cpu", torch.set_num_threads, (1,))
        _active.append(_Threads(count, stack.enter_context(pool)))
        stack.callback(_active.pop)
        if cut_products:
            _override_products(stack.enter_context(torch.library._scoped_library("aten", "IMPL")))
        yield


@contextmanager
def all_threads() -> Iterator[None]:
    """Give torch its threads back, for work whose result is the same however its elements are divided."""
    with _torch_threads(_active[-1].count if _active else torch.get_num_threads()):
        yield


def run_all(tasks: Sequence[Callable[[], object]]) -> None:
    """Run tasks that write to different memory. Outside `same_on_any_number`, they run one after the other."""
    remaining = iter(tasks)

    def work() -> None:
        for task in remaining:
            task()

    helpers = min(_active[-1].count, len(tasks)) - 1 if _active else 0
    futures = [_active[-1].others.submit(torch.inference_mode()(work)) for _ in range(helpers)]
    try:
        work()
    finally:
        wait(futures)
    for future in futures:
        future.result()


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    if (before := torch.get_num_threads()) == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _override_products(library: Any) -> None:
    """The parts are computed by `addmm.out`, which therefore keeps torch's kernel."""
    kernels: dict[Any, Callable[..., Tensor]] = {
        aten.mm.default: _mm,
        aten.mm.out: _mm,
        aten.addmm.default: _addmm,
        aten.addmm_.default: _addmm_,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload, in_parts in kernels.items():
            kernel = partial(_cut_if_large, in_parts, torch.library.get_kernel(overload, "CPU"))
            library.impl(overload, kernel, "CPU", with_keyset=True, allow_override=True)


def _cut_if_large(in_parts: Callable[..., Tensor], original: Any, keys: Any, *args: Tensor, **kwargs: Any) -> Tensor:
    left, right = args[-2:]
    is_valid = left.ndim == right.ndim == 2 and left.shape[1] == len(right) and left.dtype == right.dtype
    if is_valid and left.numel() * right.shape[1] >= _SMALLEST_CUT:
        return in_parts(*args, **kwargs)
    return original.call_boxed(keys, *args, **kwargs)


def _mm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    shape = len(left), right.shape[1]
    out = left.new_empty(shape) if out is None else out if out.shape == shape else out.resize_(shape)
    return _addmm_(out, left, right, beta=0)


def _addmm(added: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    return _addmm_(left.new_empty(len(left), right.shape[1]).copy_(added), left, right, **factors)


def _addmm_(total: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    rows, columns = total.shape
    if columns > 2 * rows:
        parts = [(total[:, part], left, right[:, part]) for part in _parts(columns)]
    else:
        parts = [(total[part], left[part], right) for part in _parts(rows)]
    run_all([partial(torch.addmm, *operands, **factors, out=operands[0]) for operands in parts])
    return total


def _parts(length: int) -> list[slice]:
    """Their number is a power of two, which is a multiple of the usual numbers of threads."""
    count = min(_MAX_PARTS, 1 << max(1, (length // _PART_SIDE).bit_length() - 1))
    size = -(-length // (count * _ALIGNMENT)) * _ALIGNMENT
    return [slice(start, start + size) for start in range(0, length, size)]
