"""The faults of the soak test: signals that interrupt a job, and damage to its files between two starts."""

import hashlib
import json
import os
import random
import shutil
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

_SIGNALS = [signal.SIGKILL] * 7 + [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"}
NOT_SENT, BEFORE_JOINING, AFTER_JOINING = range(3)


@dataclass(frozen=True)
class Interruption:
    """A signal that is sent when one rank reaches its n-th write, or a moment later.

    Counting writes puts many signals inside saves, exports and the building of the cache. With a delay, they land
    anywhere: in a step, a collective or an evaluation.
    """

    number: signal.Signals
    victims: tuple[int, ...]
    trigger_rank: int
    writes: int
    delay_s: float

    @classmethod
    def draw(cls, rng: random.Random, processes: int) -> "Interruption":
        victims = rng.choice([tuple(range(processes)), (rng.randrange(processes),)])
        trigger_rank = rng.choice([0, 0, 0, processes - 1])
        writes = rng.randint(1, 8 if trigger_rank else 130)  # The other ranks write only their shards.
        return cls(rng.choice(_SIGNALS), victims, trigger_rank, writes, rng.choice([0, rng.uniform(0, 0.1)]))

    def __str__(self) -> str:
        moment = f"{self.delay_s:.3f} s after write {self.writes} of rank {self.trigger_rank}"
        return f"{self.number.name} to ranks {self.victims}, {moment}"

    def arm(self, folder: Path, pids: Any, sent: Any) -> None:
        """Called in the trigger rank's process. `pids` and `sent` are shared with the soak test's process."""
        remaining, prefix = self.writes, str(folder)

        def send() -> None:
            sent.value = AFTER_JOINING if dist.is_initialized() else BEFORE_JOINING
            for victim in sorted(self.victims, key=lambda rank: rank == self.trigger_rank):
                with suppress(ProcessLookupError):
                    if pids[victim]:
                        os.kill(pids[victim], self.number)

        def count_writes(event: str, arguments: tuple[Any, ...]) -> None:
            nonlocal remaining
            if event not in _FILE_EVENTS or not str(arguments[0]).startswith(prefix):
                return
            if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
                remaining -= 1
                if remaining == 0:
                    timer = threading.Timer(self.delay_s, send)
                    timer.daemon = True
                    timer.start() if self.delay_s else send()

        sys.addaudithook(count_writes)


def damage_checkpoint(folder: Path, rng: random.Random) -> str | None:
    """Damage the newest intact checkpoint, unless it is the only one: then no trainer could resume."""
    intact = [path for path in sorted(folder.glob("run/checkpoints/step-*")) if _is_intact(path)]
    if len(intact) < 2:
        return None
    names = ["manifest.json", *json.loads((intact[-1] / "manifest.json").read_text())["files"]]
    return _damage_file(intact[-1] / rng.choice(names), rng)


def damage_cache(folder: Path, rng: random.Random) -> str | None:
    files = sorted(path for path in folder.glob("cache/**/*") if path.is_file() and path.stat().st_size)
    if not files:
        return None
    file = rng.choice(files)
    if rng.random() < 0.1:
        shutil.rmtree(file.parent)
        return f"removed {file.parent}"
    return _damage_file(file, rng)


def damage_logs(folder: Path, rng: random.Random) -> str | None:
    # Until there is a checkpoint, only run.json shows that samestep may write the folder.
    names = ["metrics.jsonl"] * 4 + ["train.log", "timers.json", "config.yaml"]
    file = folder / "run" / rng.choice(names + ["run.json"] * any(folder.glob("run/checkpoints/step-*/state.json")))
    if not file.exists() or not (content := file.read_bytes()):
        return None
    kept = content[: rng.randrange(len(content))]
    how, damaged = rng.choice([
        ("converted the line endings of", content.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")),
        ("truncated", kept),
        ("zeroed the end of", kept.ljust(len(content), b"\0")),  # as a file system may after a power cut
        ("appended half a record to", content + b'{"kind": "tra'),
        ("emptied", b""),
    ])  # fmt: skip
    file.write_bytes(damaged)
    return f"{how} {file}"


DAMAGE = {"checkpoint": damage_checkpoint, "cache": damage_cache, "logs": damage_logs}


def _damage_file(file: Path, rng: random.Random) -> str:
    content, how = bytearray(file.read_bytes()), rng.choice(["flipped a bit of", "truncated", "emptied", "removed"])
    position = rng.randrange(len(content))
    if how == "flipped a bit of":
        content[position] ^= 1 << rng.randrange(8)
    else:
        del content[position if how == "truncated" else 0 :]
    file.unlink() if how == "removed" else file.write_bytes(content)
    return f"{how} {file}"


def _is_intact(checkpoint: Path) -> bool:
    try:
        files = json.loads((checkpoint / "manifest.json").read_text())["files"]
        contents = {name: (checkpoint / name).read_bytes() for name in files}
        return files == {
            name: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            for name, content in contents.items()
        }
    except (OSError, ValueError, KeyError, TypeError):
        return False
