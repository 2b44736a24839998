"""Tensor parallelism: each rank holds some columns or rows of the blocks' linear layers.

The layers stay plain modules with smaller weights, and hooks do the talking. With sequence
parallelism a block's norms and residual stream see a rank's share of the tokens: those are gathered
on the way into attention or an MLP, and the partial results are summed and scattered on the way out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from samestep.parallel.collectives import Group
from samestep.parallel.sharding import WeightSharder, changed, hidden_of, rewired, with_hidden
from samestep.parallel.tensor_plan import COLUMNS, TensorPlan, base_of, is_attention, output_dim


class TensorParallel:
    def __init__(
        self, model: nn.Module, layers: nn.ModuleList, plan: TensorPlan, group: Group, cutter: WeightSharder
    ) -> None:
        #: Whether the blocks see a share of the tokens. It outlasts a pass, as recomputation reads it too.
        self.sequence = False
        self._layers, self._group = layers, group
        regions: dict[nn.Module, None] = {}  # that need all tokens
        for name, style in plan.styles.items():
            layer, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
            _cut(layer, style in COLUMNS, group, cutter)
            if style == "colwise_gather_output":
                layer.register_forward_hook(self._gather_features)
            if style == "rowwise_split_input":
                layer.register_forward_pre_hook(self._split_features)
            if style not in COLUMNS:
                if base_of(layer).bias is not None:
                    base_of(layer).register_forward_hook(self._bias_once)
                layer.register_forward_hook(self._sum)
            regions[layer if parent in layers else parent] = None

        for block in layers:
            for attention in filter(is_attention, block.children()):
                if regions.keys().isdisjoint(attention.modules()):
                    regions[attention] = None
        summed = {model.get_submodule(name) for name, style in plan.styles.items() if style not in COLUMNS}
        direct = {child for block in layers for child in block.children()}
        for region in regions:
            if region in direct and region in summed:  # a block's own rowwise layer, after its own colwise one
                continue
            region.register_forward_pre_hook(self._enter, with_kwargs=True)
            if summed.isdisjoint(region.modules()) and not isinstance(base_of(region), nn.Linear):
                region.register_forward_hook(self._leave)

    @contextmanager
    def passing(self, sequence: bool) -> Iterator[None]:
        self.sequence = sequence
        if not sequence:
            yield
            return
        layers, last = self._layers, len(self._layers) - 1
        with (
            rewired(layers, {0: partial(self._scattering, layers[0])}),
            rewired(layers, {last: partial(self._gathering, layers[last])}),
        ):
            yield

    def _scattering(self, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A copy, or the compiler would tell the first block's input from the others' by its offset.
        args, kwargs = with_hidden(self._own_tokens(hidden_of(args, kwargs)).clone(), args, kwargs)
        return block(*args, **kwargs)

    def _gathering(self, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return changed(block(*args, **kwargs), self._all_tokens)

    def _all_tokens(self, hidden: Tensor) -> Tensor:
        return _like(hidden, self._group.gather(hidden.flatten(0, -2), 0))

    def _own_tokens(self, hidden: Tensor) -> Tensor:
        return _like(hidden, self._group.own(hidden.flatten(0, -2), 0))

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return with_hidden(self._all_tokens(hidden_of(args, kwargs)), args, kwargs) if self.sequence else None

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        return changed(output, self._own_tokens) if self.sequence else None

    def _sum(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if not self.sequence:
            return self._group.sum(output)
        return _like(output, self._group.reduce_scatter(output.flatten(0, -2), 0))

    def _bias_once(self, module: Any, args: Any, output: Tensor) -> Tensor:
        return output - module.bias if self._group.rank else output

    def _gather_features(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self._group.gather(output, -1).contiguous()

    def _split_features(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._group.own(args[0], -1).contiguous(), *args[1:]


def _like(hidden: Tensor, tokens: Tensor) -> Tensor:
    """A packed pass is one row, whether or not a module keeps that dimension."""
    return tokens.view(*hidden.shape[:-2], -1, hidden.shape[-1])


def _cut(layer: Any, columns: bool, group: Group, cutter: WeightSharder) -> None:
    """Of a LoRA pair, the half that faces the cut side is cut with it."""
    for linear in (base_of(layer), *getattr(layer, "lora_B" if columns else "lora_A", {}).values()):
        out = output_dim(linear)
        cutter.cut(linear.weight, out if columns else 1 - out, group)
        if columns and linear.bias is not None:
            cutter.cut(linear.bias, 0, group)
        if out:
            linear.nx, linear.nf = linear.weight.shape
        else:
            linear.out_features, linear.in_features = linear.weight.shape
