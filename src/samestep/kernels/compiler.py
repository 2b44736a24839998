"""torch.compile for inputs whose lengths change with every micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx


def for_any_length(
    function: Callable[..., Any], *, merge_products: bool = False, cuda_graphs: bool = False
) -> Callable[..., Any]:
    """Compile once with symbolic sizes, so that micro-batches need no padding to a fixed length."""
    from torch._dynamo import config as dynamo
    from torch.fx.experimental import _config as shapes

    settings: dict[str, Any] = {"triton.cudagraphs": True} if cuda_graphs else {}
    if torch.cuda.is_available():  # or a norm's backward pass recompiles once a micro-batch crosses a certain size
        settings["triton.mix_order_reduction_non_strict_mode"] = True
    compiled = torch.compile(function, dynamic=True, backend=_Inductor(settings, merge_products))
    # Settings such as a norm's epsilon never change, and as symbols they would make it trace twice.
    # A model whose layers differ needs a graph for each kind, and past the limit the rest would run eagerly.
    compiled = dynamo.patch(specialize_float=True, recompile_limit=max(64, dynamo.recompile_limit))(compiled)
    # Duck shaping would assume that sizes which happen to be equal in the first call are always equal.
    return shapes.patch(use_duck_shape=False)(compiled)  # type: ignore[attr-defined]


@dataclass
class _Inductor:
    """Inductor, after two changes to the graph. Equal backends share their compiled code."""

    settings: dict[str, Any]
    merge_products: bool

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        from torch._inductor.compile_fx import compile_fx

        for node in module.graph.find_nodes(op="call_function", target=torch.sort):
            source = node.args[0].meta["example_value"] if len(node.args) == 1 else None
            sorts_ids = source is not None and source.ndim == 1 and not source.is_floating_point()
            if sorts_ids and {*node.kwargs} <= {"stable"}:
                node.target, node.kwargs = torch.ops.samestep.sort_ids.default, {}
        return compile_fx(merged(module, only_adapters=not self.merge_products), inputs, config_patches=self.settings)


@torch.library.custom_op("samestep::sort_ids", mutates_args=())
def _sort_ids(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Hides a sort of tokens by expert from Inductor, which would compile the block again at 32,767 of them."""
    ascending, order = ids.sort(stable=True)
    return ascending, order


@_sort_ids.register_fake
def _(ids: Tensor) -> tuple[Tensor, Tensor]:
    return ids.new_empty(ids.shape), ids.new_empty(ids.shape, dtype=torch.int64)


def merged(module: fx.GraphModule, only_adapters: bool = False) -> fx.GraphModule:
    """Merge linear layers that read one tensor, such as Q, K and V, into one matmul. The parameters stay separate.

    Concatenating the weights copies them. For LoRA's small A matrices that always costs less than the reads it saves.
    """
    graph = module.graph
    groups: dict[Any, list[tuple[fx.Node, list[Any]]]] = {}
    for node in graph.find_nodes(op="call_function", target=F.linear):
        source, *rest = node.args
        parameters: list[Any] = [arg for arg in rest if arg is not None]  # the weight, and perhaps a bias
        if only_adapters and "lora_a" not in parameters[0].name.lower():
            continue
        if not node.kwargs and all(arg.op == "placeholder" for arg in parameters):
            # Merged with a trainable weight, a frozen one would get a gradient that nothing uses.
            trainable = tuple(arg.meta["example_value"].requires_grad for arg in parameters)
            groups.setdefault((source, trainable), []).append((node, parameters))
    for group in groups.values():
        if len(group) == 1:
            continue
        nodes, parameters = [node for node, _ in group], [parts for _, parts in group]
        with graph.inserting_before(nodes[0]):
            joined = [graph.call_function(torch.cat, (list(parts),)) for parts in zip(*parameters, strict=True)]
            product = graph.call_function(F.linear, (nodes[0].args[0], *joined))
            widths = [int(parts[0].meta["example_value"].shape[0]) for parts in parameters]
            pieces = graph.call_function(torch.split, (product, widths, -1))
            for index, node in enumerate(nodes):
                node.replace_all_uses_with(graph.call_function(getitem, (pieces, index)))
        for node in nodes:
            graph.erase_node(node)
    module.recompile()
    return module
