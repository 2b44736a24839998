"""What to run on a GPU in half an hour: a smoke run, the GPU tests, the benchmark and a profile, with one report.

It installs and downloads nothing. Each part is a process with a time limit, and a failure does not stop the next.
On the tests' null GPU it is a rehearsal, with one layer and three steps of each workload.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PART_LIMIT_S = 500  # with the start and an interrupted part's last seconds, this stays under 9 minutes
_LEAST_S = 60  # no part is started with less time than this
_GRACE_S = 15  # for an interrupted part to say how far it got
_FORMAT = 1  # of results.json
_TAIL_LINES = 40
_REHEARSAL = (
    "**This is a rehearsal on the null GPU, which computes nothing.** No value was compared and no speed was measured. "
    "A part that passed ran to its end, with one layer and three steps of each workload."
)


@dataclass(frozen=True)
class Context:
    """What a part's command depends on."""

    out: Path
    scratch: Path  # a benchmark or profile leaves table.md here
    rehearsal: bool
    contestants: list[str] | None  # in place of those of each benchmark


@dataclass(frozen=True)
class Tests:
    selection: tuple[str, ...]
    parallel: bool = False

    def words(self, context: Context) -> list[Any]:
        workers = min(8, (os.cpu_count() or 1) // 2)  # most of the tests' time is the compiler's, on the host
        parallel = self.parallel and workers > 1 and not context.rehearsal and find_spec("xdist")
        options = ["--numprocesses", workers, "--dist", "worksteal"] if parallel else []
        return ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *options, *self.selection]


@dataclass(frozen=True)
class Benchmark:
    workload: str
    contestants: tuple[str, ...] = ()  # by default the workload's own

    def words(self, context: Context) -> list[Any]:
        words = ["benchmarks/run.py", "--workloads", self.workload, "--out", context.scratch]
        if contestants := context.contestants or self.contestants:
            words += ["--contestants", *contestants]
        return [*words, "--layers", 1, "--steps", 3] if context.rehearsal else words


@dataclass(frozen=True)
class Profile:
    workload: str

    def words(self, context: Context) -> list[Any]:
        files = ["--table", context.scratch / "table.md", "--trace", context.out / "trace.json.gz"]
        words = ["benchmarks/breakdown.py", "--workload", self.workload, *files]
        return [*words, "--layers", 1, "--limit-seconds", 0.01] if context.rehearsal else words


_SMOKE = "test_a_run_learns_resumes_evaluates_exports_and_generates"
_PRETRAINING = ("samestep", "trainer", "torchtitan", "trainer-liger", "trainer-compiled")
_OPTIONS = ("samestep", "samestep-merged", "samestep-graphs", "samestep-liger", "samestep-cudnn")

#: The most important come first, since the time may run out.
PARTS: dict[str, Tests | Benchmark | Profile] = {
    "smoke": Tests((f"tests/gpu/test_gpu.py::{_SMOKE}",)),
    "tests": Tests(("tests/gpu/test_gpu.py", "-k", f"not {_SMOKE} and not cudnn"), parallel=True),
    "pretrain-1b": Benchmark("pretrain-1b", _PRETRAINING),
    "profile": Profile("pretrain-1b"),
    "sft-1b": Benchmark("sft-1b"),
    "lora-8b": Benchmark("lora-8b"),
    "pretrain-135m": Benchmark("pretrain-135m", _PRETRAINING),
    "lora-8b-32k": Benchmark("lora-8b-32k"),
    "memory": Benchmark("pretrain-1b", ("trainer-liger", "samestep-equal-pass")),
    "fp8": Benchmark("pretrain-1b", ("samestep", "samestep-fp8", "torchtitan-fp8")),
    "options-1b": Benchmark("pretrain-1b", _OPTIONS),
    "options-135m": Benchmark("pretrain-135m", _OPTIONS),
    # A fault in cuDNN's attention would fail every later test of its process.
    "cudnn": Tests(("tests/gpu/test_gpu.py", "-k", "cudnn")),
    "axes": Tests(("tests/gpu/test_gpu_axes.py",)),
}


@dataclass(frozen=True)
class Outcome:
    status: str  # "passed", "FAILED" or "OUT OF TIME"
    seconds: float | None  # a rehearsal has none
    machine: str
    details: str  # Markdown
    timings: dict[str, Any] | None  # a benchmark's measurements for each step


def environment() -> dict[str, str]:
    """samestep comes from this checkout, so it need not be installed."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def missing_packages() -> list[str]:
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    installed = {str(each.name).lower().replace("_", "-") for each in distributions()}
    return [each for each in [*requirements, "pytest"] if re.split(r"[^\w-]", each)[0] not in installed]


def describe_machine() -> dict[str, Any]:
    """Asks in another process, so that this one holds none of the GPU's memory."""
    words = [sys.executable, ROOT / "benchmarks" / "machine.py"]
    done = subprocess.run(words, env=environment(), stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{sys.executable} cannot import torch or reach the GPU; its error is above.")
    return json.loads(done.stdout.splitlines()[-1])


def run_limited(words: list[Any], scratch: Path, log: Path, limit_s: float | None) -> str:
    """Appends the command's output to `log`, and returns its status. None of its processes outlives it."""
    with log.open("a") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, words)], cwd=ROOT, env=environment() | {"TMPDIR": str(scratch)},
            stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0,
        )  # fmt: skip
    try:
        return "FAILED" if process.wait(limit_s) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
        return "OUT OF TIME"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_part(name: str, arguments: argparse.Namespace, machine: dict[str, Any], limit_s: float | None) -> Outcome:
    log, began = arguments.out / "log.txt", time.monotonic()
    with log.open("a") as file:
        file.write(f"\n######## {name}\n")
        start = file.tell()
    with tempfile.TemporaryDirectory() as folder:
        context = Context(arguments.out, Path(folder), machine["rehearsal"], arguments.contestants)
        status = run_limited(PARTS[name].words(context), context.scratch, log, limit_s)
        table, timings = (context.scratch / file for file in ("table.md", "timings.json"))
        output = log.read_bytes()[start:].decode(errors="replace")
        return Outcome(
            status,
            None if context.rehearsal else time.monotonic() - began,
            machine["description"],
            details(status, table.read_text() if table.exists() else "", output),
            json.loads(timings.read_text()) if timings.exists() else None,
        )


def details(status: str, table: str, output: str) -> str:
    """Returns the part's table, with pytest's summary or the end of a failed part's output."""
    lines = output.strip().splitlines()
    summary = next((at for at, line in enumerate(lines) if "short test summary info" in line), None)
    if summary is not None:
        quoted = lines[summary + 1 :]
    elif status != "passed":
        quoted = lines[-_TAIL_LINES:]
    else:
        quoted = [] if table else lines[-1:]
    table = re.sub(r"\A.*?^## [^\n]*\n", "", table, flags=re.DOTALL | re.MULTILINE)  # the report has its own heading
    return "\n\n".join(filter(None, [table.strip(), "\n".join(f"    {line}" for line in quoted)]))


def report(outcomes: dict[str, Outcome], rehearsal: bool) -> str:
    lines = ["# GPU check: a rehearsal", "", _REHEARSAL] if rehearsal else ["# GPU check"]
    lines += ["", "| Part | Result |", "| --- | --- |"]
    for name in PARTS:
        outcome = outcomes.get(name)
        took = f", {outcome.seconds:.0f} s" if outcome and outcome.seconds is not None else ""
        lines.append(f"| {name} | {outcome.status if outcome else 'not run'}{took} |")
    for name in (name for name in PARTS if name in outcomes):
        lines += ["", f"## {name}: {outcomes[name].status}", "", outcomes[name].machine, "", outcomes[name].details]
    return "\n".join(lines) + "\n"


def earlier_outcomes(out: Path, rehearsal: bool) -> dict[str, Outcome]:
    if not (out / "results.json").exists():
        return {}
    stored = json.loads((out / "results.json").read_text())
    if stored.get("format") != _FORMAT:
        sys.exit(f"{out} has results in another format; choose another folder.")
    if stored["rehearsal"] != rehearsal:
        sys.exit(f"{out} has the results of {'a real GPU' if rehearsal else 'a rehearsal'}; choose another folder.")
    return {name: Outcome(**outcome) for name, outcome in stored["parts"].items()}


def write(out: Path, outcomes: dict[str, Outcome], rehearsal: bool) -> None:
    parts = {name: asdict(outcome) for name, outcome in outcomes.items()}
    (out / "results.json").write_text(json.dumps({"format": _FORMAT, "rehearsal": rehearsal, "parts": parts}))
    (out / "report.md").write_text(report(outcomes, rehearsal))


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all, in this order: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="keeps the parts of earlier commands")
    parser.add_argument("--minutes", type=float, default=30, help="for all parts together; a rehearsal has no limit")
    parser.add_argument("--contestants", nargs="+", help="in place of those of each benchmark")
    arguments = parser.parse_args(words)
    arguments.out, deadline = arguments.out.resolve(), time.monotonic() + 60 * arguments.minutes
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    if missing := missing_packages():
        sys.exit(f"{sys.executable} lacks packages that the check needs: {' '.join(missing)}")
    machine = describe_machine()
    if not machine["gpu"]:  # every test would skip, and seem to pass
        sys.exit(f"torch finds no CUDA device ({machine['description']}).")

    rehearsal, names = machine["rehearsal"], arguments.parts or list(PARTS)
    arguments.out.mkdir(parents=True, exist_ok=True)
    outcomes, done = earlier_outcomes(arguments.out, rehearsal), []
    write(arguments.out, outcomes, rehearsal)
    print(f"{machine['description']}\nThe parts write to {arguments.out / 'log.txt'}", flush=True)
    for name in names:
        left_s = deadline - time.monotonic() - _GRACE_S
        if left_s < _LEAST_S and not rehearsal:
            print(f"No time is left for: {' '.join(names[len(done) :])}")
            break
        outcomes[name] = run_part(name, arguments, machine, None if rehearsal else min(left_s, PART_LIMIT_S))
        done.append(outcomes[name].status)
        write(arguments.out, outcomes, rehearsal)
        print(f"\n{name}: {outcomes[name].status}\n\n{outcomes[name].details}", flush=True)
    print(f"\nThe report is {arguments.out / 'report.md'}")
    if set(done) != {"passed"}:
        sys.exit(1)


if __name__ == "__main__":
    # The running part is in a process group of its own, which these signals do not reach. `run_limited` ends it.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    main()
