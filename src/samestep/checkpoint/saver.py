"""Writes checkpoints in torch's distributed format: each rank writes its shards, then rank 0 publishes the manifest.

`torch.distributed.checkpoint.async_save` is not used, because it computes no checksums, cannot be canceled, and makes
its host copy without checking that it fits. This writer also refuses weights that are not finite, retries a failed
upload, and gives every rank the same error. torch's reader opens its files.
"""

import json
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint import manifest, weights_hash
from samestep.checkpoint.host_memory import shortage
from samestep.checkpoint.shards import Positions, Shards, ShardWriter, write_shards
from samestep.checkpoint.staging import Staging
from samestep.checkpoint.store import FORMAT, METADATA, CheckpointStore
from samestep.distributed import World
from samestep.errors import RunError, SamestepError, reraise_as, some, why_unwritten
from samestep.null_gpu import read_or_assume

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    store: CheckpointStore
    names: Collection[str]  # The names of this rank's tensors to save.
    newest: int | None = None  # How many of the newest checkpoints to keep afterwards.
    spared: Collection[int] = ()
    replaced: int | None = None  # The step of a recovery checkpoint that this one supersedes.
    trusted_until: int | None = None  # The newest checkpoint up to this step is spared too.


def encode_metadata(metadata: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **metadata}, indent=1).encode()


class Saver:
    """Runs one save at a time. Every rank makes the same calls, and a failure is raised on all of them.

    Rank 0 calls `before_publishing` once all files are written. If that raises, the checkpoint is not published.
    """

    def __init__(self, world: World, timeout_s: float, before_publishing: Callable[[], None] = lambda: None) -> None:
        self.seconds = 0.0  # The duration of the last save.
        #: A separate process group for the writer thread. Others may use it between `wait` and the next `start`.
        self.world = world.new_group(timeout_s)
        self._main_world, self._writer, self._staging = world, ShardWriter(self.world), Staging(world.device)
        self._warned_of_memory = False
        self._before_publishing = before_publishing
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._canceled = False

    def start(
        self,
        step: int,
        tensors: Mapping[str, Tensor],
        metadata: Mapping[str, Any],
        files: Mapping[str, bytes],
        targets: Sequence[Target],
        *,
        background: bool,
    ) -> None:
        """The caller may modify `tensors` once this returns. Only rank 0's `metadata` and `files` are written."""
        self.wait()
        began, shards = time.monotonic(), self._writer.assign(tensors)
        encoded = encode_metadata(metadata)  # now, since the caller may change it
        weights = {name for name, tensor in tensors.items() if tensor.requires_grad}

        def write(shards: Shards) -> None:
            sums = self.world.gather(self.world.on_all_ranks(lambda: _check_weights(shards, weights, step)))
            hashed = json.loads(encoded) | {weights_hash.KEY: weights_hash.combined(sums)}
            for target in targets:
                selected = {index: shard for index, shard in shards.items() if index.fqn in target.names}
                self._write(step, selected, {**files, METADATA: encode_metadata(hashed)}, target)
            self.seconds = time.monotonic() - began

        def write_in_background(copies: Shards) -> None:
            try:
                write(copies)
            except Exception as error:
                self._failure = error

        if not background or not self._has_room_for(list(shards.values())):
            return write({index: shard.cpu for index, shard in shards.items()})
        copies = self._staging.copy(shards)
        self._thread = threading.Thread(target=write_in_background, args=(copies,), name="samestep-saver", daemon=True)
        self._thread.start()

    def done(self) -> bool:
        """Whether the last save has finished on every rank. It does not wait."""
        if self._thread is not None and self._main_world.all_reduce_max([self._thread.is_alive()])[0]:
            return False
        self.wait()
        return True

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self._thread, failure, self._failure = None, self._failure, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        self.wait()
        self.world.destroy_group()

    def cancel(self, after_seconds: float) -> None:
        """After a failure, give a running save some time and then cancel it: it may be waiting for a blocked rank."""
        try:
            if self._thread is not None:
                self._thread.join(after_seconds)
        finally:
            self._canceled = True

    def _has_room_for(self, shards: Sequence[Tensor]) -> bool:
        needed = self._staging.bytes_to_allocate(shards)
        cause = shortage(self.world, needed) if self.world.all_reduce_max([needed])[0] else None
        if cause and not self._warned_of_memory:
            log.warning(f"Saving in the foreground while training waits: a background save needs {cause}")
        self._warned_of_memory = cause is not None
        return cause is None

    def _write(self, step: int, shards: Shards, files: Mapping[str, bytes], target: Target) -> None:
        world, store, folder = self.world, target.store, target.store.staging(step)
        name = f"__{world.rank}_0.distcp"

        @contextmanager
        def writing() -> Iterator[None]:
            try:
                yield
            except SamestepError:
                raise
            except Exception as error:
                where = f" on rank {world.rank}" if world.size > 1 else ""
                raise RunError(
                    f"the save of step {step} in {store.folder} failed{where}: {why_unwritten(error)}. "
                    "Older checkpoints are untouched"
                ) from None

        @writing()
        def write_own_shards() -> tuple[manifest.Files, Positions]:
            fill = partial(write_shards, shards, name, lambda: self._canceled)
            return manifest.write_file(folder, f"tensors/{name}", fill)

        @writing()
        def publish(parts: list[tuple[manifest.Files, Positions]]) -> None:
            entries = {name: entry for written, _ in parts for name, entry in written.items()}
            index = self._writer.index(positions for _, positions in parts)
            for file, content in {**files, "tensors/.metadata": index}.items():
                entries |= manifest.write_bytes(folder, file, content)
            self._before_publishing()
            if self._canceled:
                raise InterruptedError("the save was canceled")
            store.publish(step, entries)

        try:
            world.on_rank0(writing()(lambda: store.begin(step)))
            parts = world.gather(world.on_all_ranks(write_own_shards))
            world.on_rank0(lambda: publish(parts))
        except SamestepError:
            if world.rank == 0 and not self._canceled:
                with suppress(OSError, RunError):  # Free the space, in case the disk is full.
                    store.clear_leftovers()
            raise
        world.on_rank0(lambda: prune(target, step))


def prune(target: Target, step: int) -> None:
    """On rank 0, once `step` is saved."""
    with reraise_as(RunError, f"step {step} is saved, but an older checkpoint cannot be removed", OSError):
        trusted = [] if target.trusted_until is None else [n for n in target.store.steps() if n <= target.trusted_until]
        target.store.prune(target.newest, {*target.spared, *trusted[-1:]}, target.replaced)


def _check_weights(shards: Shards, trainable: Collection[str], step: int) -> Counter[str]:
    """Returns this rank's sums for the weights' hash. A weight can overflow even when its gradient is finite."""
    sums, non_finite = Counter[str](), []
    for index, fetch in shards.items():
        is_hashed = index.fqn.startswith("model/")
        if (is_hashed or index.fqn in trainable) and (shard := fetch()).numel():
            if is_hashed:
                sums[index.fqn] += weights_hash.shard_sum(shard, index.offset or [0] * shard.ndim)
            if index.fqn in trainable and not all(map(torch.isfinite, shard.aminmax())):
                non_finite.append(index.fqn.removeprefix("model/"))
    if read_or_assume(non_finite, []):
        raise RunError(
            f"the run has diverged: after step {step} these weights are not finite, and are not saved: "
            f"{some(non_finite)}; try a lower optimizer.lr"
        )
    return sums
