"""Asynchronous tensor parallelism: Inductor fuses each all-gather and reduce-scatter with its matrix products.

Communication is then hidden behind computation, using symmetric memory. Inductor only matches a collective next to a
product, and a block's hidden state has a batch dimension of 1 in between, so a graph pass first removes those reshapes.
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
    """Returns the compiler settings to apply while micro-batches run."""
    enable_symm_mem_for_group(group.processes.group_name)
    return inductor_config.patch(_micro_pipeline_tp=True, post_grad_custom_pre_pass=_SkipReshapes())


class _SkipReshapes(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for product in graph.find_nodes(op="call_function", target=_ATEN.mm.default):
            _bypass_reshapes(product, _COLLECTIVES.wait_tensor.default)
        for collective in graph.find_nodes(op="call_function", target=_COLLECTIVES.reduce_scatter_tensor.default):
            _bypass_reshapes(collective, _ATEN.mm.default)
        graph.eliminate_dead_code()

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _bypass_reshapes(consumer: fx.Node, producer: Any) -> None:
    """If `consumer` reads a result of `producer` through reshapes that cancel out, connects the two directly."""
    argument: Any = consumer.args[0]
    for source in _reshaped_from(argument):
        same_shape = statically_known_true(sym_eq(source.meta["val"].shape, argument.meta["val"].shape))
        if source.target is producer and same_shape:
            consumer.update_arg(0, source)


def _reshaped_from(node: Any) -> Iterator[fx.Node]:
    while node.target in (_ATEN.view.default, _ATEN.reshape.default, _ATEN.alias.default) or (
        node.target is _ATEN.permute.default and list(node.args[1]) == sorted(node.args[1])
    ):
        node = node.args[0]
        yield node
