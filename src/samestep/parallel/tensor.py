"""Tensor parallelism: each rank holds some columns or rows of the blocks' linear layers, as in Megatron-LM.

The layers stay plain modules with smaller weights, and hooks run the collectives. Each attention and MLP ends with an
all-reduce of the hidden state. With sequence parallelism, the norms and the residual stream hold only a shard of the
tokens, and that all-reduce becomes an all-gather before and a reduce-scatter after: equal traffic, and less memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from samestep.parallel.collectives import Group
from samestep.parallel.sharding import WeightSharder, hidden_of, map_hidden, replaced_layers, with_hidden
from samestep.parallel.tensor_plan import COLUMNS, TensorPlan, base_of, is_attention, output_dim


class TensorParallel:
    def __init__(
        self, model: nn.Module, layers: nn.ModuleList, plan: TensorPlan, group: Group, sharder: WeightSharder
    ) -> None:
        #: Whether sequence parallelism is on. It stays set after a forward pass, for activation checkpointing.
        self.sequence = False
        self._layers, self._group = layers, group
        regions: dict[nn.Module, None] = {}  # the modules that need all tokens
        for name, style in plan.styles.items():
            layer, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
            _shard_linear(layer, style in COLUMNS, group, sharder)
            if style == "colwise_gather_output":
                layer.register_forward_hook(self._gather_features)
            if style == "rowwise_split_input":
                layer.register_forward_pre_hook(self._split_features)
            if style not in COLUMNS:
                if base_of(layer).bias is not None:
                    base_of(layer).register_forward_hook(self._bias_once)
                layer.register_forward_hook(self._reduce_output)
            regions[layer if parent in layers else parent] = None

        for block in layers:
            for mixer in filter(_mixes_tokens, block.children()):
                if regions.keys().isdisjoint(mixer.modules()):
                    regions[mixer] = None
        rowwise = {model.get_submodule(name) for name, style in plan.styles.items() if style not in COLUMNS}
        block_children = {child for block in layers for child in block.children()}
        for region in regions:
            # Its input comes straight from a colwise layer, with all tokens.
            if region in block_children and region in rowwise:
                continue
            region.register_forward_pre_hook(self._gather_input, with_kwargs=True)
            if rowwise.isdisjoint(region.modules()) and not isinstance(base_of(region), nn.Linear):
                region.register_forward_hook(self._shard_output)

    @contextmanager
    def forward_context(self, sequence: bool) -> Iterator[None]:
        self.sequence = sequence
        if not sequence:
            yield
            return
        layers, last = self._layers, len(self._layers) - 1
        with (
            replaced_layers(layers, {0: partial(self._scattering, layers[0])}),
            replaced_layers(layers, {last: partial(self._gathering, layers[last])}),
        ):
            yield

    def _scattering(self, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Clone it, because the compiler would trace the first block separately for an input with a storage offset.
        args, kwargs = with_hidden(self._local_tokens(hidden_of(args, kwargs)).clone(), args, kwargs)
        return block(*args, **kwargs)

    def _gathering(self, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return map_hidden(block(*args, **kwargs), self._all_tokens)

    def _all_tokens(self, hidden: Tensor) -> Tensor:
        return _view_like(hidden, self._group.all_gather(hidden.flatten(0, -2), 0))

    def _local_tokens(self, hidden: Tensor) -> Tensor:
        return _view_like(hidden, self._group.local_chunk(hidden.flatten(0, -2), 0))

    def _gather_input(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return with_hidden(self._all_tokens(hidden_of(args, kwargs)), args, kwargs) if self.sequence else None

    def _shard_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        return map_hidden(output, self._local_tokens) if self.sequence else None

    def _reduce_output(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if not self.sequence:
            return self._group.all_reduce(output)
        return _view_like(output, self._group.reduce_scatter(output.flatten(0, -2), 0))

    def _bias_once(self, module: Any, args: Any, output: Tensor) -> Tensor:
        """The ranks' outputs are summed, so only one of them may include the bias."""
        return output - module.bias if self._group.rank else output

    def _gather_features(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self._group.all_gather(output, -1).contiguous()

    def _split_features(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._group.local_chunk(args[0], -1).contiguous(), *args[1:]


def _mixes_tokens(module: nn.Module) -> bool:
    """Whether it is attention, or a recurrent or convolution layer. Each of those starts with a convolution."""
    return is_attention(module) or any(isinstance(child, nn.Conv1d) for child in module.children())


def _view_like(hidden: Tensor, tokens: Tensor) -> Tensor:
    """Restores the leading dimensions of `hidden`. A packed micro-batch has one row, which some modules drop."""
    return tokens.view(*hidden.shape[:-2], -1, hidden.shape[-1])


def _shard_linear(layer: Any, columns: bool, group: Group, sharder: WeightSharder) -> None:
    """Shards a linear layer, and the LoRA matrix that has the sharded dimension."""
    for linear in (base_of(layer), *getattr(layer, "lora_B" if columns else "lora_A", {}).values()):
        out = output_dim(linear)
        sharder.shard(linear.weight, out if columns else 1 - out, group)
        if columns and linear.bias is not None:
            sharder.shard(linear.bias, 0, group)
        if out:
            linear.nx, linear.nf = linear.weight.shape
        else:
            linear.out_features, linear.in_features = linear.weight.shape
