"""Times sampling with samestep's generator and with transformers' `generate`, each in its own process.

Both draw from the same distribution, at temperature 1 without top-k, in the precision that samestep would train in.
transformers gets the prompts sorted by length, which pads them least. The time is that of generation alone, and the
memory is the peak of the entire process.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from workloads import SMOLLM

TARGET = 2.5
#: Returns the number of new tokens. Its arguments are the prompts' ids and the most new tokens for each.
Generate = Callable[[list[list[int]], int], int]


def measure(arguments: argparse.Namespace) -> dict:
    import torch
    from transformers import AutoTokenizer

    from samestep.distributed import World

    tokenizer, world = AutoTokenizer.from_pretrained(arguments.model), World.join("auto")
    with arguments.questions.open(encoding="utf-8") as file:
        chats = [
            [{"role": "user", "content": json.loads(line)["question"]}] for line in islice(file, arguments.prompts)
        ]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]

    def timed(generate: Generate) -> dict:
        generate([prompts[0][:4]], 2)  # warms up
        began, cpu_began = time.perf_counter(), time.process_time()
        tokens = generate(prompts, arguments.max_new_tokens)
        result = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - cpu_began}
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.cuda.max_memory_allocated() if world.device.type == "cuda" else peak
        return result | {"tokens": tokens, "peak_bytes": peak}

    if arguments.only == "samestep":
        return with_samestep(arguments, world, timed)
    return timed(with_transformers(arguments, world.device, tokenizer, int(arguments.only)))


def with_samestep(arguments: argparse.Namespace, world, timed: Callable[[Generate], dict]) -> dict:
    from samestep.trainer.loading import load
    from samestep.types import GenerationRequest

    with load(arguments.model, world) as setup:

        def generate(prompts: list[list[int]], limit: int) -> int:
            sampling = setup.modality.sampling(setup.modality.prompt_format(None), max_new_tokens=limit, temperature=1)
            requests = [GenerationRequest(ids, row, arguments.samples) for row, ids in enumerate(prompts)]
            return sum(len(sample.tokens) for group in setup.engine.generate(requests, sampling) for sample in group)

        return timed(generate)


def with_transformers(arguments: argparse.Namespace, device, tokenizer, batch_size: int) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    from samestep.engine import hardware

    dtype = hardware.DTYPES[hardware.precision_for("auto", device)]
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    torch.manual_seed(0)

    def generate(prompts: list[list[int]], limit: int) -> int:
        rows, tokens = sorted(prompts * arguments.samples, key=len), 0
        for first in range(0, len(rows), batch_size):
            batch = {"input_ids": rows[first : first + batch_size]}
            inputs = tokenizer.pad(batch, padding_side="left", return_tensors="pt").to(device)
            output = model.generate(**inputs, max_new_tokens=limit, do_sample=True, temperature=1.0, top_k=0, top_p=1.0)
            is_end = output[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
            tokens += int((is_end.cumsum(dim=1) - is_end.long() == 0).sum())
        return tokens

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help='JSON lines with a "question", such as GSM8K\'s test set.')
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--batch-sizes", nargs="*", default=["16", "32", "64", "128"], help="Of transformers.")
    parser.add_argument("--only", help="Run one contestant in this process: samestep, or a batch size.")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(measure(arguments)))
        return
    results = {}
    print("| Contestant | Seconds | CPU seconds | New tokens | Tokens/s | Peak GiB |\n| --- |" + " ---: |" * 5)
    for name in ("samestep", *arguments.batch_sizes):
        command = [sys.executable, *sys.argv, "--only", name]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        results[name] = result = json.loads(output.splitlines()[-1])
        result["speed"] = result["tokens"] / result["seconds"]
        print(
            f"| {name if name == 'samestep' else f'transformers, batches of {name}'} | {result['seconds']:.1f} "
            f"| {result['cpu_seconds']:.1f} | {result['tokens']} | {result['speed']:.0f} "
            f"| {result['peak_bytes'] / 2**30:.2f} |",
            flush=True,
        )
    ours = results.pop("samestep")
    if best := max(results.values(), key=lambda result: result["speed"], default=None):
        speed, memory = ours["speed"] / best["speed"], ours["peak_bytes"] / best["peak_bytes"]
        verdict = "met" if speed >= TARGET and memory <= 1 else "missed"
        print(
            f"\n{speed:.2f}x the best speed, in {memory:.2f}x its memory. The target of {TARGET}x and 1x is {verdict}."
        )


if __name__ == "__main__":
    main()
