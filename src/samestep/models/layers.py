"""Faster replacements for the `forward` methods of an unmodified model's layers.

A layer is recognized by its output on test values, because model families use one name for different formulas.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.kernels import fp8, norm_rope
from samestep.models.structure import blocks

_Replacements = Iterator[tuple[nn.Module, Callable[..., Any]]]


@dataclass(frozen=True)
class Library:
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    rope: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    swiglu: Callable[[Tensor, Tensor], Tensor] | None = None


def fused(model: nn.Module, source: str) -> _Replacements:
    """Yields modules with their fused `forward` from `source`, lean or liger. Liger's loss is never used."""
    library = LIBRARIES[source]()
    for module in model.modules():
        if (eps := _rms_epsilon(module)) is not None:
            yield module, partial(_normalize, library.rms_norm, module, eps)
        elif library.swiglu and _is_swiglu(module):
            yield module, partial(_gated_mlp, library.swiglu, module)
        elif forward := _with_rope(type(module).forward, library.rope):
            yield module, MethodType(forward, module)


def to_fp8(layers: list[nn.Linear]) -> None:
    """Changes the layers' class. With a separate `forward` per layer, each block would be compiled separately."""
    multiply = fp8.product(emulate=any(layer.weight.is_cpu for layer in layers))

    class Fp8Linear(nn.Linear):
        def forward(self, input: Tensor) -> Tensor:
            return _project(multiply, self, input)

    for layer in layers:
        layer.__class__ = Fp8Linear


def fp8_layers(model: nn.Module) -> list[nn.Linear]:
    """Returns the blocks' linear layers, except routers and adapters, which are small and sensitive to rounding."""
    return [
        module
        for block in blocks(model).values()
        for name, module in block.named_modules()
        if type(module) is nn.Linear
        and not any(side % fp8.MULTIPLE for side in module.weight.shape)
        and not any(part in ("gate", "router") or part.startswith("lora_") for part in name.split("."))
    ]


def _liger() -> Library:
    from liger_kernel.transformers.functional import liger_rms_norm, liger_rope, liger_swiglu

    # In place, its backward pass would overwrite a gradient that a residual connection may share.
    return Library(partial(liger_rms_norm, in_place=False), liger_rope, liger_swiglu)


#: By the value of `Kernels.layers`. The planner adds versions for fake tensors.
LIBRARIES: dict[str, Callable[[], Library]] = {
    "lean": lambda: Library(norm_rope.rms_norm, norm_rope.rope),
    "liger": _liger,
}


def _normalize(kernel: Callable[..., Tensor], norm: Any, eps: float, hidden_states: Tensor) -> Tensor:
    if hidden_states.dtype != norm.weight.dtype:
        return type(norm).forward(norm, hidden_states)
    return kernel(hidden_states, norm.weight, eps)


def _gated_mlp(kernel: Callable[..., Tensor], mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(kernel(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _project(multiply: Callable[..., Tensor], layer: nn.Linear, hidden: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or not hidden.numel():  # evaluation measures the model as it will be exported
        return F.linear(hidden, layer.weight, layer.bias)
    result = multiply(hidden, layer.weight)
    return result if layer.bias is None else result + layer.bias


def _rms_epsilon(module: Any) -> float | None:
    if not type(module).__name__.endswith("RMSNorm") or not _takes_one_tensor(module):
        return None
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or [(name, p.ndim) for name, p in module.named_parameters()] != [("weight", 1)]:
        return None
    width = len(module.weight)
    weight, hidden = _test_values(width), _test_values(1, 2, width) * torch.tensor([[eps**0.5], [30.0]], device="cpu")
    clone = _forward_with(module, _parameters={"weight": weight})
    return eps if _matches(lambda: clone(hidden), F.rms_norm(hidden, (width,), weight, eps)) else None


def _is_swiglu(module: Any) -> bool:
    names = {"gate_proj", "up_proj", "down_proj"}
    if set(module._modules) - {"act_fn"} != names or module._parameters or not _takes_one_tensor(module):
        return False
    projections = {"gate_proj": lambda x: x * 2, "up_proj": lambda x: x.flip(-1), "down_proj": lambda x: x + 1}
    clone, hidden = _forward_with(module, _modules=module._modules | projections), _test_values(1, 2, 64) ** 5 * 30
    return _matches(lambda: clone(hidden), F.silu(hidden * 2) * hidden.flip(-1) + 1)


def _with_rope(forward: Any, kernel: Callable[..., Any]) -> Callable[..., Any] | None:
    """Returns a copy of `forward` whose global RoPE function is `kernel`. transformers' module is not patched."""
    if not isinstance(forward, FunctionType):
        return None
    if inner := getattr(forward, "__wrapped__", None):  # a decorated method: copy the wrapper around the new copy
        if not (changed := _with_rope(inner, kernel)):
            return None
        cells = [CellType(changed) if cell.cell_contents is inner else cell for cell in forward.__closure__ or ()]
        return _copy_function(forward, forward.__globals__, tuple(cells))
    name = next((name for name in forward.__code__.co_names if _is_rope(forward.__globals__.get(name))), None)
    if name is None:
        return None
    original = forward.__globals__[name]

    def rope(*arguments: Any, **options: Any) -> Any:
        return (
            kernel(*arguments) if not options and _rotates_full_heads(*arguments) else original(*arguments, **options)
        )

    return _copy_function(forward, forward.__globals__ | {name: rope}, forward.__closure__)


def _is_rope(function: Any) -> bool:
    """Only the model library's own functions are tried, so that no user's function is called with test values."""
    if inspect.isclass(function) or not str(getattr(function, "__module__", "")).startswith("transformers.models."):
        return False
    angles = _test_values(1, 3, 4).repeat(1, 1, 2)
    example = _test_values(1, 2, 3, 8), _test_values(1, 1, 3, 8), angles.cos(), angles.sin()
    return _matches(lambda: torch.cat(function(*example), dim=1), torch.cat(norm_rope.rope(*example), dim=1))


def _copy_function(function: FunctionType, names: dict[str, Any], cells: tuple[CellType, ...] | None) -> FunctionType:
    clone = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def _rotates_full_heads(*arguments: Any) -> bool:
    if len(arguments) != 4:
        return False
    query, key, cos, _ = arguments
    same_layout = query.dtype == key.dtype == cos.dtype and query.shape[-1] == key.shape[-1] == cos.shape[-1]
    return same_layout and (query.ndim, key.ndim, cos.ndim) == (4, 4, 3) and not cos.requires_grad


def _takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def _forward_with(module: nn.Module, **parts: Any) -> Callable[[Tensor], Tensor]:
    """Returns the module's own forward, in training mode, with `parts` replaced and without hooks."""
    clone = copy.copy(module)
    vars(clone).update(parts, training=True)
    return partial(type(module).forward, clone)


def _test_values(*shape: int) -> Tensor:
    return torch.arange(1.0, 1 + torch.Size(shape).numel(), dtype=torch.float32, device="cpu").sin().view(shape)


def _matches(run: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            actual = run()
            return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-5, atol=1e-6)
    except Exception:  # it expects other arguments, so it is a different kind of layer
        return False
