"""Prints the planner's predictions beside H100 throughputs that other systems published. `--fit` refits the model.

Where a source leaves a setting open (the rows of a step, mostly), the value here is an assumption.
"""

import itertools
import math
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from samestep.config import load_config
from samestep.engine.layout import Layout
from samestep.planner.cluster import Cluster
from samestep.planner.job import Job, Sizes
from samestep.planner.timing import Fit, step_time

_EXAMPLES = Path(__file__).parents[1] / "examples" / "large"
_MODELS = {
    "1B": ("llama-8b", "model.overrides={hidden_size: 2048, intermediate_size: 8192, num_hidden_layers: 16, "
           "num_attention_heads: 16, num_key_value_heads: 16, vocab_size: 100352}"),
    "8B": ("llama-8b",),
    "8B LoRA": ("llama-8b", "model.lora.rank=16"),
    "70B": ("llama-70b",),
    "MoE 30B": ("moe-235b", "model.overrides={hidden_size: 2048, moe_intermediate_size: 768, num_hidden_layers: 48, "
                "num_attention_heads: 32}"),
}  # fmt: skip


@dataclass(frozen=True)
class Figure:
    system: str
    model: str
    gpus: int
    seq_len: int
    rows: int  # of a step
    rows_per_pass: int
    published: int  # tokens/s/GPU
    precision: str = "bf16"
    layout: dict = field(default_factory=dict)
    overlap: bool = False
    fitted: bool = False

    def predicted(self, fit: Fit) -> float:
        job, sizes = _model(self.model)
        train = job.config.train.model_copy(update={"batch_size": self.rows})
        asked = job.config.layout.model_copy(update={"tensor_overlap": self.overlap})
        cluster = Cluster.named("h100", self.gpus, memory_gb_per_s=2400 if "†" in self.system else None)
        config = job.config.model_copy(update={"train": train, "layout": asked})
        job = replace(job, config=config, cluster=cluster, seq_len=self.seq_len, precision=self.precision)
        shard = self.gpus // math.prod(self.layout.get(axis, 1) for axis in ("tensor", "context", "pipeline"))
        layout = replace(Layout(1, shard, self.rows_per_pass * self.seq_len, "none", True, True), **self.layout)
        return job.step_tokens / step_time(job, sizes, layout, fit).total / self.gpus

    def __str__(self) -> str:
        words = [f"{key} {value}" for key, value in self.layout.items() if key not in ("compile", "reshard")]
        words += ["eager"] * (self.layout.get("compile") is False) + ["overlap"] * self.overlap
        return f"{self.system} | {self.model} | {self.gpus} | {', '.join([self.precision, *words])}"


_BY_OPERATION, _TENSOR = {"recompute": "operations"}, {"tensor": 8, "recompute": "full"}
_PIPELINE = {"tensor": 4, "context": 2, "pipeline": 4, "pipeline_chunks": 5, "reshard": False}
FIGURES = [
    Figure("OLMo-core", "1B", 8, 4096, 256, 4, 55_000),
    Figure("OLMo-core", "1B", 8, 4096, 256, 4, 65_000, "fp8"),
    Figure("OLMo-core", "8B", 8, 4096, 256, 2, 9_500, fitted=True),
    Figure("OLMo-core", "8B", 8, 4096, 256, 2, 12_500, "fp8", fitted=True),
    Figure("NeMo Automodel", "8B LoRA", 1, 4096, 32, 2, 12_473),
    Figure("NeMo Automodel", "70B", 64, 8192, 128, 1, 867, layout={"context": 2, "recompute": "full"}),
    Figure("NeMo Automodel", "MoE 30B", 8, 4096, 512, 4, 12_040, layout={"expert": 8}),
    Figure("NeMo 24.12", "8B", 8, 8192, 128, 1, 12_273, "fp8", {"context": 2, "reshard": False}),
    Figure("NeMo 24.12", "70B", 64, 8192, 128, 1, 1_524, "fp8", _PIPELINE),
    Figure("torchtitan †", "8B", 8, 8192, 16, 2, 5_762, layout=_BY_OPERATION | {"compile": False}, fitted=True),
    Figure("torchtitan †", "8B", 8, 8192, 16, 2, 6_667, layout=_BY_OPERATION, fitted=True),
    Figure("torchtitan †", "8B", 8, 8192, 16, 2, 8_532, "fp8", _BY_OPERATION, fitted=True),
    Figure("torchtitan †", "8B", 128, 8192, 256, 2, 5_605, layout=_BY_OPERATION | {"compile": False}),
    Figure("torchtitan †", "8B", 128, 8192, 256, 2, 6_514, layout=_BY_OPERATION),
    Figure("torchtitan †", "8B", 128, 8192, 256, 2, 8_380, "fp8", _BY_OPERATION),
    Figure("torchtitan †", "70B", 256, 8192, 512, 16, 829, "fp8", _TENSOR),
    Figure("torchtitan †", "70B", 256, 8192, 512, 16, 876, "fp8", _TENSOR, overlap=True),
    Figure("torchtitan", "70B", 256, 8192, 512, 16, 597, layout=_TENSOR, fitted=True),
    Figure("torchtitan", "70B", 256, 8192, 512, 16, 652, layout=_TENSOR, overlap=True),
]


@cache
def _model(name: str) -> tuple[Job, Sizes]:
    example, *settings = _MODELS[name]
    job = Job.of(load_config(_EXAMPLES / f"{example}.yaml", settings), Cluster.named("h100", 1))
    return job, Sizes.of(job.meta_model(), job.config)


def table() -> str:
    lines = ["| System | Model | GPUs | Setup | Published | Predicted | Off by | Fitted |", "| --- " * 8 + "|"]
    for figure in FIGURES:
        predicted = figure.predicted(Fit())
        numbers = f"{figure.published:,} | {predicted:,.0f} | {predicted / figure.published - 1:+.0%}"
        lines.append(f"| {figure} | {numbers} | {'yes' if figure.fitted else 'no'} |")
    return "\n".join(lines)


def fitted() -> Fit:
    """Least squares of the logarithms, on a grid."""
    grid = itertools.product(range(50, 92, 2), range(10, 21), range(4, 32, 2))
    return min(
        (Fit(share / 100, speedup / 10, trips) for share, speedup, trips in grid),
        key=lambda fit: sum(math.log(f.predicted(fit) / f.published) ** 2 for f in FIGURES if f.fitted),
    )


if __name__ == "__main__":
    print(fitted() if "--fit" in sys.argv else table())
