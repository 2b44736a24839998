"""Asynchronous tensor parallelism: Inductor fuses each all-gather and reduce-scatter with its matrix products.

Inductor only matches a collective that feeds a product directly, or is fed by one. A block's hidden
state has a batch dimension of 1 in between, so a graph pass first removes those reshapes.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.distributed._symmetric_memory import enable_symm_mem_for_group
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from samestep.parallel.collectives import Group

_ATEN, _COLLECTIVES = torch.ops.aten, torch.ops._c10d_functional


def overlapping(group: Group) -> AbstractContextManager[Any]:
    """The compiler's settings, for as long as micro-batches run."""
    enable_symm_mem_for_group(group.processes.group_name)
    return inductor_config.patch(_micro_pipeline_tp=True, post_grad_custom_pre_pass=_SkipReshapes())


class _SkipReshapes(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for product in graph.find_nodes(op="call_function", target=_ATEN.mm.default):
            _connect(product, _COLLECTIVES.wait_tensor.default)
        for collective in graph.find_nodes(op="call_function", target=_COLLECTIVES.reduce_scatter_tensor.default):
            _connect(collective, _ATEN.mm.default)
        graph.eliminate_dead_code()

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _connect(reader: fx.Node, producer: Any) -> None:
    """If the first argument of `reader` is a result of `producer`, reshaped there and back, it reads that result."""
    argument: Any = reader.args[0]
    for source in _reshaped_from(argument):
        same_shape = statically_known_true(sym_eq(source.meta["val"].shape, argument.meta["val"].shape))
        if source.target is producer and same_shape:
            reader.update_arg(0, source)


def _reshaped_from(node: Any) -> Iterator[fx.Node]:
    while node.target in (_ATEN.view.default, _ATEN.reshape.default, _ATEN.alias.default) or (
        node.target is _ATEN.permute.default and list(node.args[1]) == sorted(node.args[1])
    ):
        node = node.args[0]
        yield node
