"""The `layout` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from samestep.config.schema.fields import Auto, Count, Name, NotBool, Section
from samestep.config.schema.kernels import Kernels
from samestep.config.schema.model import Patterns

Style = Literal["colwise", "rowwise", "colwise_gather_output", "rowwise_split_input", "replicated"]


class Layout(Section):
    device: Literal["auto", "cpu", "cuda", "mps", "xpu", "npu"] = "auto"
    replicate: Count | Auto = 1
    shard: Count | Auto = "auto"
    tensor: Count | Auto = 1
    context: Count | Auto = 1
    pipeline: Count | Auto = 1
    expert: Count | Auto = 1
    tensor_plan: dict[Name, Style] | None = None
    sequence_parallel: bool | Auto = "auto"
    tensor_overlap: bool = False
    context_exchange: Literal["auto", "heads", "gather", "ring"] = "auto"
    pipeline_schedule: Literal["auto", "1f1b", "interleaved", "zero_bubble"] = "auto"
    pipeline_chunks: Count | Auto = "auto"
    blocks: Patterns = []
    micro_batch_tokens: Count | Auto = "auto"
    micro_batch_rows: Count | Auto = "auto"
    loader_workers: Annotated[int, Field(ge=0), NotBool] = 0
    prefetch_steps: Count = 2
    gc_every_steps: Count | None = 10
    recompute: Literal["auto", "none", "operations", "selective", "full"] = "auto"
    recompute_every: Count = 2
    recompute_blocks: Count | Auto = "auto"
    reshard: bool | Auto = "auto"
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    offload: bool = False
    swap_activations: bool = False
    compile: bool | Auto = "auto"
    compiled_autograd: bool = False
    kernels: Kernels = Kernels()

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        schedule, chunks = self.pipeline_schedule, self.pipeline_chunks
        if chunks != "auto" and schedule == ("interleaved" if chunks == 1 else "1f1b"):
            raise ValueError("pipeline_chunks is 1 for the 1f1b schedule, and 2 or more for interleaved")
        if schedule == "zero_bubble" and self.reshard is True:
            raise ValueError("zero_bubble needs the weights after their backward pass; set reshard=false")
        if self.tensor_overlap and (self.compile is False or self.sequence_parallel is False):
            raise ValueError("tensor_overlap needs both compile and sequence_parallel")
        if self.recompute_every != 2 and self.recompute not in ("auto", "selective"):
            raise ValueError("recompute_every is for recompute: selective")
        if self.recompute_blocks != "auto" and (self.recompute != "selective" or self.recompute_every != 2):
            raise ValueError("recompute_blocks is for recompute: selective, in place of recompute_every")
        return self
