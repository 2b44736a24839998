"""A model's modules as a table, with their parameter counts."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from torch import nn

from samestep.models.quantize import PACKED


class _Row(NamedTuple):
    depth: int
    name: str
    kind: str
    parameters: int
    trainable: int


def module_table(model: nn.Module) -> str:
    """A module's counts include its children's, and a tied weight counts where it first appears.

    Equal modules that follow each other in a list, such as blocks, are shown once, with the counts of one.
    Modules without parameters are left out.
    """
    rows = _rows(model, "", 0, set())
    labels = ["  " * row.depth + (f"{row.name}: {row.kind}" if row.name else row.kind) for row in rows]
    width = max(map(len, [*labels, "Module"]))
    lines = (
        f"{label:<{width}}{row.parameters:>18,}{row.trainable:>18,}" for label, row in zip(labels, rows, strict=True)
    )
    return "\n".join([f"{'Module':<{width}}{'Parameters':>18}{'Trainable':>18}", *lines])


def _rows(module: nn.Module, name: str, depth: int, seen: set[int]) -> list[_Row]:
    own = [(key, weight) for key, weight in module.named_parameters(recurse=False) if id(weight) not in seen]
    seen.update(id(weight) for _, weight in own)
    sizes = [(_size(module, key, weight), weight.requires_grad) for key, weight in own]
    named = ((key, child) for key, child in module.named_children() if next(child.parameters(), None) is not None)
    children = [_rows(child, key, depth + 1, seen) for key, child in named]
    parameters = sum(size for size, _ in sizes) + sum(rows[0].parameters for rows in children)
    trainable = sum(size for size, trains in sizes if trains) + sum(rows[0].trainable for rows in children)
    is_tied = len(own) < len(list(module.parameters(recurse=False)))
    kind = type(module).__name__.removeprefix("FSDP") + " (tied)" * is_tied
    below = _without_repeats(children) if isinstance(module, nn.ModuleList | nn.Sequential) else children
    inner = [] if hasattr(module, "base_layer") else [row for rows in below for row in rows]  # an adapter is one line
    return [_Row(depth, name, kind, parameters, trainable), *inner]


def _size(module: nn.Module, name: str, weight: nn.Parameter) -> int:
    packing = vars(module).get("packings", {}).get(name.removesuffix(PACKED))
    return math.prod(packing.shape) if packing else weight.numel()


def _without_repeats(children: list[list[_Row]]) -> Iterator[list[_Row]]:
    for _, group in groupby(children, key=lambda rows: (rows[0]._replace(name=""), rows[1:])):
        (first, *inner), *others = group
        if others:
            first = first._replace(name=f"{first.name}-{others[-1][0].name}", kind=f"{len(others) + 1} x {first.kind}")
        yield [first, *inner]
