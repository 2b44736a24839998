"""Times preparing and loading text, against the bare tokenizer and `datasets.map`. --chats times long chats instead.

Each measurement has a process of its own, and its clock starts after the imports.

Preparing covers everything from the file to the rows. The tokenizer is timed on `encode_batch_fast` alone, and
`datasets.map`, with a process per core, without its conversion to Arrow. Memory is that of all processes, sampled
every 5 s. The loader runs on one core, and seeking is timed to the step's first batch, from a warm cache.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from workloads import SMOLLM

DOCUMENT_CHARACTERS, SEQ_LEN, BATCH_SIZE, LATE_STEP = 2400, 4096, 16, 10_000_000
TEMPLATES = ["llama3_1", "qwen3", "glm4moe", "mistral_medium_3_5", "gemma4"]


def write_corpus(file: Path, megabytes: int) -> None:
    """The standard library's source, over and over, cut into numbered documents."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(module.read_text(encoding="utf-8") for module in modules)
    pieces = [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]
    with file.open("w") as stream:
        size = 0
        for number, piece in enumerate(cycle(pieces)):
            size += stream.write(json.dumps({"text": f"{number} {piece}"}) + "\n")
            if size >= megabytes * 10**6:
                return


def tokenizer_alone(file: Path) -> dict[str, float]:
    """Times the tokenizer's fastest batch call, on every core, without reading the file or storing the result."""
    from transformers import AutoTokenizer

    core, seconds = AutoTokenizer.from_pretrained(SMOLLM).backend_tokenizer, 0.0
    with file.open() as stream:
        while texts := [json.loads(line)["text"] for line in islice(stream, 1000)]:
            began = time.perf_counter()
            core.encode_batch_fast(texts)
            seconds += time.perf_counter() - began
    return {"seconds": seconds}


def datasets_map(file: Path) -> dict[str, float]:
    import datasets
    from transformers import AutoTokenizer

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    records = datasets.Dataset.from_json(str(file), cache_dir=str(file.with_name("datasets")))
    began = time.perf_counter()  # its conversion to Arrow is not counted
    records.map(
        lambda batch: tokenizer(batch["text"], return_attention_mask=False),
        batched=True,
        num_proc=len(psutil.Process().cpu_affinity()),
        remove_columns=["text"],
    )
    return {"seconds": time.perf_counter() - began}


def inputs_for(file: Path) -> Any:
    from samestep.config import load_config
    from samestep.modalities.datasets import Datasets

    train = {"length": 2 * LATE_STEP, "batch_size": BATCH_SIZE}
    data = {"train": file, "seq_len": SEQ_LEN}
    inputs = Datasets(load_config({"model": {"tokenizer": SMOLLM}, "data": data, "train": train}))
    assert inputs.tokenizer is not None  # loaded before the clock starts, as for the others
    return inputs


def prepare(file: Path) -> dict[str, float]:
    inputs = inputs_for(file)
    began = time.perf_counter()
    tokens = inputs.train.sources[0].rows.counts.tokens
    return {"seconds": time.perf_counter() - began, "tokens": tokens}


def load(file: Path) -> dict[str, float]:
    """Times loading from the warm cache, on one core."""
    import torch

    from samestep.data.loader import Feed, Loader
    from samestep.data.microbatch import BatchingConfig
    from samestep.data.steps import training_steps
    from samestep.distributed import World
    from samestep.types import Progress

    inputs = inputs_for(file)
    psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])
    began = time.perf_counter()
    plan, start = inputs.train, Progress(step=LATE_STEP - 1, rows=(LATE_STEP - 1) * BATCH_SIZE)
    loader = Loader(World(torch.device("cpu")), BatchingConfig("packed", 4 * SEQ_LEN))
    with closing(loader.steps(Feed(lambda: training_steps(plan, start)))) as steps:
        next(steps)
        first = time.perf_counter()
        tokens = sum(step.counts["tokens"] for step in islice(steps, 300))
        return {"first_batch_s": first - began, "tokens_per_s": tokens / (time.perf_counter() - first)}


MEASUREMENTS: dict[str, Callable[[Path], dict[str, float]]] = {
    each.__name__: each for each in (prepare, load, tokenizer_alone, datasets_map)
}


def measure(name: str, file: Path) -> dict[str, float]:
    """Runs a measurement, and adds the peak memory of its process and workers, counting shared pages once."""
    environment = os.environ | {"SAMESTEP_CACHE": str(file.with_name("cache"))}
    words, peak = [sys.executable, __file__, "--measure", name, str(file)], 0
    with (
        file.with_name("log").open("w+") as log,
        subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=log) as job,
    ):
        while job.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(job.pid)
                peak = max(peak, sum(each.memory_full_info().pss for each in (parent, *parent.children(True))))
            with suppress(subprocess.TimeoutExpired):
                job.wait(5)  # seldom, because a reading takes tens of milliseconds from what is being timed
        if job.returncode:
            sys.exit(f"{name} failed:\n{file.with_name('log').read_text()[-2000:]}")
        result = json.loads(job.stdout.read()) | {"peak_bytes": peak}
    print(f"{name}: {result}", file=sys.stderr)
    return result


def agent_chat(turns: int) -> dict[str, Any]:
    """Builds a question followed by many tool calls, each with its reasoning and its result."""
    parameters = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
    tool = {"name": "tide", "description": "Tide height.", "parameters": parameters}
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Go."}]
    for turn in range(turns):
        function = {"name": "tide", "arguments": {"port": f"p{turn}"}}
        calls = [{"id": f"{turn:09}", "type": "function", "function": function}]
        messages += [
            {"role": "assistant", "content": "", "reasoning_content": f"Next is port {turn}.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": f"{turn:09}", "name": "tide", "content": f"{turn} metres"},
        ]
    return {"tools": [{"type": "function", "function": tool}], "messages": messages}


def cpu_seconds(work: Callable[..., Any], *arguments: Any) -> float:
    """The least of three runs, or one run if that takes more than a second."""
    times: list[float] = []
    while len(times) < 3 and sum(times[:1]) < 1:
        began = time.process_time()
        work(*arguments)
        times.append(time.process_time() - began)
    return min(times)


def long_chats(templates: list[str], lengths: list[int]) -> None:
    """Times encoding a record into tokens and weights, with a new encoder each time so that nothing is cached."""
    from transformers import AutoTokenizer

    from samestep.data.encoder import Encoder
    from samestep.data.formats import to_example

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    folder = Path(find_spec("trl").origin).with_name("chat_templates")

    def render(record: dict[str, Any]) -> str:
        return tokenizer.apply_chat_template(record["messages"], tools=record["tools"], tokenize=False)

    def prepare_chat(record: dict[str, Any]) -> None:
        encoder = Encoder(tokenizer)
        encoder.encode([encoder.render(to_example(record, {})[0], "answers", Counter())])

    print(
        "| Template | Turns | Rendering once, s | Tokenising, s | Preparing, s | Renderings |\n| --- "
        + "| ---: " * 5
        + "|"
    )
    for name in templates:
        tokenizer.chat_template = (folder / f"{name}.jinja").read_text(encoding="utf-8")
        prepare_chat(agent_chat(1))  # compiles the template
        for record, turns in ((agent_chat(turns), turns) for turns in lengths):
            texts: list[str] = []
            rendering = cpu_seconds(lambda to, chat: to.append(render(chat)), texts, record)
            tokenising = cpu_seconds(tokenizer.backend_tokenizer.encode, texts[0])
            preparing = cpu_seconds(prepare_chat, record)
            print(
                f"| `{name}` | {turns:,} | {rendering:.3f} | {tokenising:.3f} | {preparing:.3f} "
                f"| {(preparing - tokenising) / rendering:.1f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--chats", nargs="*", metavar="TEMPLATE", help="names of templates that TRL ships")
    parser.add_argument("--turns", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        name, file = arguments.measure
        print(json.dumps(MEASUREMENTS[name](Path(file))))
        return
    if arguments.chats is not None:
        long_chats(arguments.chats or TEMPLATES, arguments.turns)
        return

    print(
        "| MB | tokens | preparing, s | speed / tokenizer's | speed / datasets.map's | peak MiB "
        "| loader, tokens/s | step 10 million, s |\n" + "| ---: " * 8 + "|"
    )
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "corpus.jsonl")
            write_corpus(file, megabytes)
            ours, loading, alone, mapped = (measure(name, file) for name in MEASUREMENTS)
        print(
            f"| {megabytes:,} | {ours['tokens']:,} | {ours['seconds']:.1f} | {alone['seconds'] / ours['seconds']:.2f} "
            f"| {mapped['seconds'] / ours['seconds']:.2f} | {ours['peak_bytes'] / 2**20:,.0f} "
            f"| {loading['tokens_per_s']:,.0f} | {loading['first_batch_s']:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
