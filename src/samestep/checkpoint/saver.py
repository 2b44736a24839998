"""Saving, in the background or not. Every rank writes its pieces, and then rank 0 publishes the manifest."""

import json
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from samestep.checkpoint import manifest
from samestep.checkpoint.host_memory import shortage
from samestep.checkpoint.shards import Pieces, Positions, ShardWriter, write_pieces
from samestep.checkpoint.staging import Staging
from samestep.checkpoint.store import FACTS, FORMAT, CheckpointStore
from samestep.distributed import World
from samestep.errors import RunError, SamestepError, some, why_unwritten
from samestep.null_gpu import read_or_assume

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    store: CheckpointStore
    names: Collection[str]  # of this rank's tensors
    newest: int | None = None  # how many checkpoints stay once this one is whole
    spared: Collection[int] = ()
    replaced: int | None = None  # the step of a recovery checkpoint that this one makes needless


def facts_file(metadata: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **metadata}, indent=1).encode()


class Saver:
    """One save at a time. Every rank makes the same calls, and all of them learn of a failure together.

    Rank 0 calls `before_publishing` when all the files are written, and it may refuse by raising.
    """

    def __init__(self, world: World, timeout_s: float, before_publishing: Callable[[], None] = lambda: None) -> None:
        self.seconds = 0.0  # that the last save took
        #: With a process group of its own. Whoever has called `wait` may use it until the next `start`.
        self.world = world.new_group(timeout_s)
        self._main_world, self._share, self._staging = world, ShardWriter(self.world), Staging(world.device)
        self._was_short = False
        self._before_publishing = before_publishing
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._wanted = True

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
        """`tensors` may change once this returns. Only rank 0's `facts` and further `files` count."""
        self.wait()
        began, pieces = time.monotonic(), self._share.of(tensors)
        files = {**files, FACTS: facts_file(metadata)}
        weights = {name for name, tensor in tensors.items() if tensor.requires_grad}

        def write(pieces: Pieces) -> None:
            self.world.on_all_ranks(lambda: _refuse_non_finite(pieces, weights, step))
            for target in targets:
                self._write(step, {at: piece for at, piece in pieces.items() if at.fqn in target.names}, files, target)
            self.seconds = time.monotonic() - began

        def write_behind(copies: Pieces) -> None:
            try:
                write(copies)
            except Exception as error:
                self._failure = error

        if not background or not self._has_room_for(list(pieces.values())):
            return write({at: piece.cpu for at, piece in pieces.items()})
        copies = self._staging.copy(pieces)
        self._thread = threading.Thread(target=write_behind, args=(copies,), name="samestep-saver", daemon=True)
        self._thread.start()

    def done(self) -> bool:
        """Whether the last save is whole, without waiting for it."""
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
        self.world.leave()

    def give_up(self, after_seconds: float) -> None:
        """The run has failed. A save under way is worth a while, but may wait for a rank that waits for this one."""
        try:
            if self._thread is not None:
                self._thread.join(after_seconds)
        finally:
            self._wanted = False

    def _has_room_for(self, pieces: Sequence[Tensor]) -> bool:
        lacking = self._staging.bytes_lacking(pieces)
        cause = shortage(self.world, lacking) if self.world.all_reduce_max([lacking])[0] else None
        if cause and not self._was_short:
            log.warning(f"Saving in the foreground while training waits: a background save needs {cause}")
        self._was_short = cause is not None
        return cause is None

    def _write(self, step: int, pieces: Pieces, files: Mapping[str, bytes], target: Target) -> None:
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
        def write_mine() -> tuple[manifest.Files, Positions]:
            return manifest.write_file(
                folder, f"tensors/{name}", lambda stream: write_pieces(pieces, name, stream, lambda: self._wanted)
            )

        @writing()
        def publish(parts: list[tuple[manifest.Files, Positions]]) -> None:
            listed = {name: entry for each, _ in parts for name, entry in each.items()}
            index = self._share.index(positions for _, positions in parts)
            for each, content in {**files, "tensors/.metadata": index}.items():
                listed |= manifest.write_bytes(folder, each, content)
            self._before_publishing()
            if not self._wanted:
                raise InterruptedError("it was broken off")
            store.publish(step, listed)

        try:
            world.on_rank0(writing()(lambda: store.begin(step)))
            parts = world.gather(world.on_all_ranks(write_mine))
            world.on_rank0(lambda: publish(parts))
        except SamestepError:
            if world.rank == 0 and self._wanted:
                with suppress(OSError, RunError):  # on a full disk, the room is needed
                    store.clear_leftovers()
            raise
        world.on_rank0(lambda: prune(target, step))


def prune(target: Target, step: int) -> None:
    """On rank 0, once `step` is saved."""
    try:
        target.store.prune(target.newest, target.spared, target.replaced)
    except OSError as error:
        raise RunError(f"step {step} is saved, but an older checkpoint cannot be removed: {error}") from None


def _refuse_non_finite(pieces: Pieces, weights: Collection[str], step: int) -> None:
    """A finite gradient can still carry a weight past the largest number."""
    broken = [
        at.fqn.removeprefix("model/")
        for at, fetch in pieces.items()
        if at.fqn in weights and (piece := fetch()).numel() and not all(end.isfinite() for end in piece.aminmax())
    ]
    if read_or_assume(broken, []):
        raise RunError(
            f"the run has diverged: after step {step} these weights are not finite, and are not saved: {some(broken)}; "
            "try a lower optimizer.lr"
        )
