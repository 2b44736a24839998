"""Whole jobs on each card. None may crash or fall back, and a steady step may neither wait nor compile."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import soundfile
import spoken

import media_models
import whole_job
from nullgpu import launch, workloads


@dataclass(frozen=True)
class Case:
    card: str
    model: str  # one of workloads.SHAPES, or of media_models
    kernels: str  # a part of the log's line on them
    mib: int  # the peak that is allocated during the steps, to within a tenth
    settings: dict = field(default_factory=dict)
    ranks: int = 1
    data: str = "text"
    waits: int = 0  # at most, in a steady step. A comment above the case says why.


COMPILED, LORA = {"layout.compile": True}, {"model.lora": {"rank": 8}}
PIPELINE = {"layout.pipeline": 2, "layout.micro_batch_tokens": 1024}
FLASH = {"layout.kernels.attention": "flash"}  # so that FlexAttention is not compiled just to be timed

# fmt: off
CASES = {
    "llama": Case("H100", "llama", "flash attention, chunked loss, lean layers", 310),
    "llama compiled": Case("H100", "llama", "flash attention, chunked loss, compiled blocks", 241, COMPILED),
    "fp16 on a T4": Case("T4", "llama", "memory-efficient attention", 267),
    "fp16 on a T4 compiled": Case("T4", "llama", "memory-efficient attention, chunked loss, compiled blocks", 198, COMPILED),
    "fp32": Case("A100", "llama", "memory-efficient attention", 271, {"train.precision": "fp32"}),
    "fp8": Case("4090", "llama", "fp8 products", 177, {"train.precision": "fp8"} | COMPILED | FLASH),
    "muon": Case("A100", "llama", "flash attention", 258, {"optimizer.kind": "muon"}),
    "liger": Case("A100", "llama", "liger layers", 254, {"layout.kernels.layers": "liger"}),
    "lora": Case("4090", "llama", "flash attention", 221, LORA),
    "lora compiled": Case("H100", "llama", "compiled blocks", 197, LORA | COMPILED | FLASH),
    "lora with checkpointing by operation": Case("T4", "llama", "memory-efficient attention", 234, LORA | {"layout.recompute": "operations"}),
    "checkpointing and swapping": Case("4090", "llama", "flash attention", 201, {"layout.recompute": "selective", "layout.swap_activations": True}),
    # The optimizer runs on the host, and waits for each gradient.
    "offload": Case("4090", "llama", "flash attention", 223, {"layout.offload": True}, waits=22),
    "dpo": Case("A100", "llama", "flash attention", 101, {"objective.kind": "dpo"}, data="pairs"),
    "dpo with lora on a T4": Case("T4", "llama", "memory-efficient attention", 62, {"objective.kind": "dpo"} | LORA, data="pairs"),
    "ipo": Case("A100", "llama", "flash attention", 101, {"objective.kind": "dpo", "objective.loss": "ipo"}, data="pairs"),
    "simpo": Case("A100", "llama", "flash attention", 101, {"objective.kind": "dpo", "objective.loss": "simpo"}, data="pairs"),
    "orpo on a T4": Case("T4", "llama", "memory-efficient attention", 62, {"objective.kind": "dpo", "objective.loss": "orpo"} | LORA, data="pairs"),
    "kto": Case("A100", "llama", "flash attention", 81, {"objective.kind": "kto"}, data="pairs"),
    "speech": Case("H100", "llama", "flash attention", 125, data="speech"),
    "whisper": Case("T4", "whisper", "padded rows, chunked loss", 18, data="clips"),
    "images": Case("A100", "llava", "flash attention, chunked loss", 18, data="images"),
    "dpo on images": Case("A100", "llava", "flash attention", 19, {"objective.kind": "dpo"}, data="images"),
    "images with lora": Case("4090", "gemma3", "FlexAttention, chunked loss", 18, LORA, data="images"),
    "qwen3-vl on two cards": Case("H100", "qwen3_vl", "flash attention, chunked loss", 66, {"layout.reshard": True}, 2, data="images"),
    "qwen2.5-vl on a T4": Case("T4", "qwen2_5_vl", "memory-efficient attention, chunked loss", 18, data="images"),
    "own module": Case("T4", "", "", 16, data="own"),
    "own module on two cards": Case("A100", "", "", 16, data="own", ranks=2),
    "own module sharded": Case("H100", "", "", 64, {"layout.blocks": "Conv2d", "layout.recompute": "full"}, 2, data="own"),
    "gemma2 on a 4090": Case("4090", "gemma2", "FlexAttention", 485),
    "gemma2 on a T4": Case("T4", "gemma2", "attention per document", 639),
    "gemma3": Case("A100", "gemma3", "flash attention", 469),
    "gpt-oss compiled": Case("H100", "gpt_oss", "FlexAttention, chunked loss, grouped experts, compiled blocks", 320, COMPILED),
    "moe": Case("H100", "moe", "grouped experts, lean layers", 336),
    "moe on an A100 compiled": Case("A100", "moe", "grouped experts in Triton, compiled blocks", 215, COMPILED | FLASH),
    "moe on a 4090": Case("4090", "moe", "grouped experts in Triton", 289),
    "replicate and shard": Case("H100", "llama", "flash attention", 147, {"layout.replicate": 2, "layout.shard": 2}, 4),
    "replicate and shard compiled": Case("H100", "llama", "compiled blocks", 124, {"layout.replicate": 2, "layout.shard": 2, "layout.reshard": True} | COMPILED | FLASH, 4),
    "tensor": Case("A100", "llama", "flash attention", 220, {"layout.tensor": 2} | LORA, 2),
    "tensor compiled": Case("H100", "llama", "compiled blocks", 163, {"layout.tensor": 2} | COMPILED | FLASH, 2),
    "tensor overlap": Case("H100", "llama", "compiled blocks", 228, {"layout.tensor": 2, "layout.tensor_overlap": True} | COMPILED | FLASH, 2),
    "context by heads compiled": Case("H100", "llama", "flash attention, chunked loss, compiled blocks", 161, {"layout.context": 2} | COMPILED | FLASH, 2),
    "context gather": Case("H100", "llama", "flash attention", 196, {"layout.context": 2, "layout.context_exchange": "gather"}, 2),
    "context ring": Case("H100", "llama", "flash attention", 196, {"layout.context": 2, "layout.context_exchange": "ring"}, 2),
    "pipeline with zero bubble": Case("A100", "deep", "flash attention", 116, PIPELINE | {"layout.pipeline_schedule": "zero_bubble"}, 2),
    "pipeline compiled": Case("H100", "deep", "compiled blocks", 157, PIPELINE | COMPILED | FLASH, 2),
    # The host needs the number of tokens that go to each rank, once in each layer.
    "expert and tensor": Case("A100", "moe", "grouped experts in Triton", 136, {"layout.expert": 2, "layout.tensor": 2}, 4, waits=2),
    "expert compiled": Case("H100", "moe", "grouped experts, compiled blocks", 174, {"layout.expert": 2} | COMPILED | FLASH, 2, waits=2),
}
# fmt: on


def _write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def job_for(case, folder):
    """The arguments of `whole_job.run`."""
    settings = whole_job.SETTINGS | {"layout.compile": False, "data.eval": 0.1} | case.settings
    if case.data == "own":
        del settings["data.eval"]
        return workloads.nested(settings | {"output": str(folder / "run"), "log.to": []}), None, whole_job.classifier
    prompt = {"prompt": "Hello"}
    if case.data == "pairs":
        pairs = [{"prompt": "Why? " * at, "chosen": " So." * 9, "rejected": " No." * at} for at in range(1, 41)]
        settings["data.train"] = _write(folder / "pairs.jsonl", pairs)
    if case.data == "speech":
        spoken.write(folder, spoken.CLIPS * 4)
        settings |= {"data.train": str(folder / "clips.jsonl"), "model.tokenizer": str(folder / "words")}
        prompt = {"prompt": str(folder / "audio" / "0.wav")}
    if case.data == "clips":
        soundfile.write(folder / "clip.wav", media_models.sound(0, 0.5), 16_000)
        records, prompt = (
            [{"audio": "clip.wav", "text": "la" * at} for at in range(1, 21)],
            {"prompt": str(folder / "clip.wav")},
        )
    if case.data == "images":
        media_models.picture(0).save(folder / "noise.png")
        turns = [
            [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "A" * at}] for at in range(1, 21)
        ]
        records = [{"messages": messages, "images": ["noise.png"] * (at % 3)} for at, messages in enumerate(turns)]
        if case.settings.get("objective.kind") == "dpo":
            records = [
                {"prompt": "?", "chosen": "A" * at, "rejected": "B", "image": "noise.png"} for at in range(1, 21)
            ]
        # To generate, transformers reads Qwen's grids back from the device, where they are 0.
        prompt = None if "qwen" in case.model else prompt | {"images": [str(folder / "noise.png")]}
    if case.data in ("clips", "images"):
        settings |= {
            "model.name": media_models.folder_of(case.model, folder),
            "data.train": _write(folder / "records.jsonl", records),
        }
        return workloads.nested(settings | {"output": str(folder / "run"), "log.to": []}), prompt
    return workloads.config_for(folder, case.model, {"model.tokenizer": "bytes"} | settings, documents=120), prompt


@pytest.mark.parametrize("name", CASES)
def test_a_whole_job(name, tmp_path):
    case = CASES[name]
    config, *more = job_for(case, tmp_path)
    options = {"sizes_match": "layout.expert" not in case.settings}
    options["one_machine"] = "layout.compile" not in case.settings or "layout.tensor_overlap" in case.settings
    outcomes = launch.run(whole_job.run, config, *more, card=case.card, ranks=case.ranks, **options)

    log = Path(config["output"], "train.log").read_text()
    kernels = [line for line in log.splitlines() if "Kernels:" in line]
    assert not case.kernels or (len(kernels) == 2 and all(case.kernels in line for line in kernels)), log
    assert [*(tmp_path / "export").glob("*.safetensors")]
    assert (outcomes[0].generated is None) == (more[0] is None)
    for outcome in outcomes:
        assert outcome.warnings == []
        assert outcome.first_resumed_step == whole_job.LENGTH
        for step in (outcome.steps[number - 1] for number in whole_job.STEADY):
            counts = step.counts
            assert counts.flops > 0
            assert counts.compiled_graphs == 0
            assert max(counts.waits, counts.pageable_copies) <= case.waits
            if "layout.tensor" in case.settings and case.model == "llama":
                # Left to NCCL, the two blocks' 16 all-gathers and reduce-scatters send 1 MiB each.
                assert (counts.nccl_bytes < 16 << 20) == ("layout.tensor_overlap" in case.settings)
    peak = max(outcome.steps[max(whole_job.STEADY) - 1].peak_allocated for outcome in outcomes)
    assert peak / 2**20 == pytest.approx(case.mib, rel=0.1, abs=1)
