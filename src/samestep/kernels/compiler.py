"""torch.compile for inputs whose lengths change at every pass."""

from collections.abc import Callable
from typing import Any

import torch


def for_any_length(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled once, with symbolic sizes, so that passes need no padding to a fixed length."""
    from torch._dynamo import config as dynamo
    from torch.fx.experimental import _config as shapes

    compiled = torch.compile(function, dynamic=True)
    # Settings such as a norm's epsilon never change, and as symbols they would make it trace twice.
    # A model whose layers differ needs a graph for each kind, and past the limit the rest would run eagerly.
    compiled = dynamo.patch(specialize_float=True, recompile_limit=max(64, dynamo.recompile_limit))(compiled)
    # Left on, sizes that happen to be equal at the first call are taken to be equal always.
    return shapes.patch(use_duck_shape=False)(compiled)  # type: ignore[attr-defined]
