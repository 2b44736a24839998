"""Turns a workload's timings into a table and a comparison with the targets. On the null GPU, it tabulates counts."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from contestants import CONTESTANTS
from workloads import WORKLOADS

# The allowed relative differences of the loss and the gradient norm. All contestants must compute the same thing.
AGREEMENT = {"fp32": (1e-3, 1e-2), "bf16": (1e-2, 5e-2), "fp8": (2e-2, 2e-1)}

_FASTEST_PEER = ("torchtitan", "trainer-liger", "trainer-compiled")
_FINE_TUNING = [("samestep", 1.3, ("trl",)), ("samestep", 2.5, ("trainer",))]
#: Each target is a contestant, and its required speedup over the fastest of the listed peers.
TARGETS = {
    "pretrain-1b": [
        ("samestep", 1.15, _FASTEST_PEER),
        ("samestep", 1.6, ("trainer",)),
        ("samestep-fp8", 1.25, ("samestep",)),
        ("samestep-fp8", 1.0, ("torchtitan-fp8",)),
    ],
    "pretrain-135m": [("samestep", 1.3, _FASTEST_PEER)],
    "sft-1b": _FINE_TUNING,
    "lora-8b": _FINE_TUNING,
    "sft-cpu": [("samestep", 2.0, ("trainer",)), ("samestep", 1.0, ("trl",))],
    "sft-cpu-bf16": [("samestep-compiled", 3.0, ("trainer", "trainer-unpadded")), ("samestep-compiled", 1.0, ("trl",))],
}
GPU_START_S, CARD_BYTES = 20, 80e9
NOT_RUN = "not run"  # the failure of a contestant whose turn has not come


@dataclass
class Result:
    rows: int  # per micro-batch
    seconds: list[float] = field(default_factory=list)  # of each step. The first counts from the process's start
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    cold_start_s: float | None = None  # if given, `seconds` are from a second run with warm caches
    kernels: str = ""
    failure: str | None = None
    error: str = ""  # the line of its output that says why it failed
    last_step: dict[str, int] = field(default_factory=dict)  # its peak_bytes, and on the null GPU its counts


def _all_ran(results: dict[str, Result]) -> bool:
    """Whether every installed contestant ran."""
    return all(result.failure is None or result.failure.startswith("needs") for result in results.values())


def _rows(contestant: str, result: Result) -> str:
    return "auto" if contestant.startswith("samestep") and contestant != "samestep-equal-pass" else str(result.rows)


def _notes(results: dict[str, Result]) -> Iterator[str]:
    yield from (f"- {name} ran with: {result.kernels}" for name, result in results.items() if result.kernels)
    yield from (f"- {name} failed: {result.error}" for name, result in results.items() if result.error)


def _system(contestant: str) -> str:
    """A contestant's name is that of its system, then that of its setting."""
    return contestant.partition("-")[0]


def _is_fp8(contestant: str) -> bool:
    return contestant.endswith("-fp8")


class Standings:
    def __init__(self, workload_name: str, results: dict[str, Result], tokens: list[int]) -> None:
        self._name, self._results = workload_name, results
        self._done = {name: result for name, result in results.items() if not result.failure}
        self.speeds = {
            name: statistics.median(count / s for count, s in zip(tokens[1:], result.seconds[1:], strict=True))
            for name, result in self._done.items()
        }
        # The others' speeds and losses are compared with those of the first contestant that finished.
        self._reference = next(iter(self._done), "samestep")

    @property
    def sound(self) -> bool:
        """Whether every installed contestant ran, and computed the same as the first one."""
        return _all_ran(self._results) and all(map(self._agrees, self._done))

    def markdown(self) -> str:
        lines = [
            f"## {self._name}\n",
            f"| Contestant | tokens/s | {self._reference}'s ratio | First step, s | Peak GiB | Rows per micro-batch "
            "| Loss differs by | Gradient norm by |",
            "| --- |" + " ---: |" * 7,
            *(f"| {name} | {' | '.join(self._cells(name))} |" for name in self._results),
            "",
            *self._against_best_settings(),
            *(f"- {'met' if met else 'MISSED'}: {target}" for met, target in self._verdicts()),
            *_notes(self._results),
        ]
        return "\n".join(lines)

    def _cells(self, name: str) -> list[str]:
        result = self._results[name]
        if result.failure:
            return [result.failure, *[""] * 6]
        loss, norm = self._differences(name)
        return [
            f"{self.speeds[name]:,.0f}",
            f"{self.speeds[self._reference] / self.speeds[name]:.2f}x",
            f"{result.seconds[0]:.1f}" + (f" ({result.cold_start_s:.1f} cold)" if result.cold_start_s else ""),
            f"{result.peak_bytes / 2**30:.1f}",
            _rows(name, result),
            f"{loss:.0e}",
            "" if norm is None else f"{norm:.0e}",
        ]

    def _against_best_settings(self) -> Iterator[str]:
        """Each samestep contestant's speed over that of each peer's fastest setting in the same precision."""
        for ours in (name for name in self._done if _system(name) == "samestep"):
            best: dict[str, str] = {}
            for name in sorted(self._done, key=self.speeds.__getitem__, reverse=True):
                if _system(name) != "samestep" and _is_fp8(name) == _is_fp8(ours):
                    best.setdefault(_system(name), name)
            if ratios := [f"{self.speeds[ours] / self.speeds[name]:.2f}x {name}" for name in best.values()]:
                yield f"- {ours} against each peer's best setting: {', '.join(ratios)}"

    def _differences(self, name: str) -> tuple[float, float | None]:
        """Compares all losses and the first gradient norm, which is the more sensitive check on random tokens."""
        ours, theirs = self._done[self._reference], self._done[name]
        differences = [abs(a - b) / b for a, b in zip(theirs.losses, ours.losses, strict=True)]
        loss = max(differences, key=lambda difference: (difference != difference, difference))  # a NaN is the worst
        if WORKLOADS[self._name].lora:  # each contestant initializes its adapters differently
            return loss, None
        return loss, abs(theirs.grad_norms[0] - ours.grad_norms[0]) / ours.grad_norms[0]

    def _agrees(self, name: str) -> bool:
        fp8 = _is_fp8(name) or _is_fp8(self._reference)
        limits = AGREEMENT["fp8" if fp8 else WORKLOADS[self._name].precision]
        return all(
            difference is None or difference <= limit
            for difference, limit in zip(self._differences(name), limits, strict=True)
        )

    def _verdicts(self) -> Iterator[tuple[bool, str]]:
        """Yields whether each target was met, for those whose contestants ran."""
        done, speeds = self._done, self.speeds
        for contestant, target_ratio, rivals in TARGETS.get(self._name, []):
            if contestant in done and (present := [rival for rival in rivals if rival in done]):
                best = max(present, key=speeds.__getitem__)
                ratio, absent = speeds[contestant] / speeds[best], ", ".join(sorted(set(rivals) - set(present)))
                note = f" (without {absent})" if absent else ""
                yield ratio >= target_ratio, f"{contestant} at {target_ratio}x {best}{note}: {ratio:.2f}x"
        if {"samestep-equal-pass", "trainer-liger"} <= done.keys():
            ratio = done["samestep-equal-pass"].peak_bytes / done["trainer-liger"].peak_bytes
            yield ratio <= 1, f"no more memory than trainer-liger at the same micro-batch size: {ratio:.2f}x"
        ours = done.get("samestep")
        if self._name == "lora-8b-32k" and "samestep" in self._results and self._results["samestep"].failure != NOT_RUN:
            yield ours is not None and ours.peak_bytes <= CARD_BYTES, "fits 80 GB"
        if ours and ours.cold_start_s is not None:
            yield ours.seconds[0] <= GPU_START_S, f"a warm first step within {GPU_START_S} s: {ours.seconds[0]:.1f} s"
        elif ours and self._name == "sft-cpu" and "trainer" in done:
            yield ours.seconds[0] <= done["trainer"].seconds[0], "a first step no later than trainer's"


class CountTable:
    """The work that each contestant's last step gave the null GPU. There is no speed or loss to compare."""

    def __init__(self, workload_name: str, results: dict[str, Result], tokens: list[int]) -> None:
        self._name, self._results, self._tokens = workload_name, results, tokens
        self.sound = _all_ran(results)

    def markdown(self) -> str:
        uncounted = {name: CONTESTANTS[name].uncounted for name, result in self._results.items() if not result.failure}
        lines = [
            f"## {self._name}\n",
            f"Counted on the null GPU in step {len(self._tokens)}, which has {self._tokens[-1]:,} tokens.\n",
            "| Contestant | Rows per micro-batch | Launches | Waits | Matrix TFLOP | Graphs compiled | Peak GiB |",
            "| --- |" + " ---: |" * 6,
            *(f"| {name} | {' | '.join(self._cells(name))} |" for name in self._results),
            "",
            *(f"- {name} is counted without {work}" for name, work in uncounted.items() if work),
            *_notes(self._results),
        ]
        return "\n".join(lines)

    def _cells(self, name: str) -> list[str]:
        result = self._results[name]
        if result.failure:
            return [result.failure, *[""] * 5]
        step = result.last_step
        return [
            _rows(name, result),
            f"{step['launches']:,}",
            f"{step['waits']:,}",
            f"{step['flops'] / 1e12:,.1f}",
            str(step["compiled_graphs"]),
            f"{step['peak_bytes'] / 2**30:.1f}",
        ]
