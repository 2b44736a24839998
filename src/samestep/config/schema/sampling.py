"""The `sampling` section, of the objectives that train on the model's own answers."""

from typing import Annotated

from pydantic import Field

from samestep.config.schema.fields import Count, NotBool, Positive, Section


class Sampling(Section):
    max_new_tokens: Count = 256
    temperature: Positive = 1.0
    top_p: Annotated[float, Field(gt=0, le=1), NotBool] = 1.0
