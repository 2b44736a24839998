"""The `layout.kernels` section."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from samestep.config.schema.fields import Section, as_list

Attention = Literal["auto", "flash4", "flash3", "flash", "flex", "cudnn", "efficient", "per_document"]


class Kernels(Section):
    """Which kernels compute the forward and backward passes."""

    attention: Annotated[list[Attention], BeforeValidator(as_list), Field(min_length=1)] = ["auto"]
    layers: Literal["auto", "plain", "lean", "liger"] = "auto"
    merge_products: bool = False
    cuda_graphs: bool = False
    deterministic: bool = False

    @model_validator(mode="after")
    def _check_deterministic(self) -> Self:
        if self.deterministic and "cudnn" in self.attention:
            raise ValueError("cuDNN's attention is not deterministic; take it out of layout.kernels.attention")
        return self
