"""fused_linear as a PyTorch function. space.operator.Frontend says what each function is for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from space.errors import InputError
from space.knobs import Value
from space.operator import Frontend, TorchFunction
from space.plan import as_result, map_tensors, tensors_of
from tiletune.kernels.fused_linear.layout import (
    ACTIVATIONS,
    LONGEST_PITCH,
    MOST_WEIGHTS,
    NORMS,
    FusedCall,
    is_transposed,
    result_widths,
    row_count,
)
from tiletune.kernels.tensors import FLOAT_TYPES, NOT_PLAIN, is_plain

_SCHEMA = (
    "(Tensor input, Tensor[] weights, Tensor[] biases, str norm, Tensor? norm_weight, Tensor? norm_bias,"
    " float norm_offset, float eps, str activation, bool gated, Tensor? residual, Tensor? scale,"
    " bool residual_first)"
)

ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x).square(),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}


def _call(
    input: Tensor,
    weights: Tensor | Sequence[Tensor],
    biases: Tensor | Sequence[Tensor] | None = None,
    *,
    norm: str = "none",
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    norm_offset: float = 0.0,
    eps: float = 1e-5,
    activation: str = "none",
    gated: bool = False,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    residual_first: bool = False,
) -> FusedCall:
    weights, biases = ([each] if isinstance(each, Tensor) else list(each or ()) for each in (weights, biases))
    if norm not in NORMS or activation not in ACTIVATIONS:
        raise InputError(f"norm must be one of {', '.join(NORMS)}, and activation one of {', '.join(ACTIVATIONS)}.")
    if not weights or len(biases) not in (0, len(weights)) or any(bias is None for bias in biases):
        raise InputError("fused_linear needs one or more weights, and a bias for each or for none.")
    if gated and len(weights) != 2:
        raise InputError("gated=True needs two weights: the gate's, and then the other.")
    if residual is not None and len(weights) > 1 + gated:
        raise InputError("a residual needs one result: one weight, or two with gated=True.")
    if (norm == "none" and norm_weight is not None) or (norm != "layer" and norm_bias is not None):
        raise InputError("norm_weight needs a norm, and norm_bias needs norm='layer'.")
    if scale is not None and not (isinstance(scale, Tensor) and len(weights) == len(biases) == 1):
        raise InputError("a scale must be a tensor, and needs one weight and its bias.")
    if residual_first and (residual is None or activation != "relu" or gated):
        raise InputError("residual_first=True needs a residual, activation='relu' and no gate.")
    normalised = norm, norm_weight, norm_bias, float(norm_offset), float(eps)
    return FusedCall(
        input, weights, biases, *normalised, activation, bool(gated), residual, scale, bool(residual_first)
    )


def in_torch(input: Tensor, weights: Any, biases: Any = None, **options: Any) -> Any:
    """`activation(linear(norm(input), weight, bias))` for each weight: a tensor, or a tuple of several.

    With `gated`, the one result is the first product's activation times the second product. `residual` is added last.
    """
    return fallback(_call(input, weights, biases, **options))


def bind(input: Tensor, weights: Any, biases: Any = None, **options: Any) -> FusedCall | str:
    call = _call(input, weights, biases, **options)
    if not all(map(is_plain, tensors_of(call))):
        return NOT_PLAIN
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_of(call)):
        return "the gradients need PyTorch's forward"
    if torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu"):
        return "autocast gives each step its own type"
    return _misfit(call) or laid_out(call)


def _misfit(call: FusedCall) -> str | None:
    """PyTorch broadcasts such arguments, or says what is wrong with them."""
    k = call.input.shape[-1:]
    if not all(weight.ndim == 2 and weight.shape[1:] == k for weight in call.weights):
        return "the weights are not matrices as wide as the input"
    sizes = [weight.shape[:1] for weight in call.weights]
    expected = [
        *zip(call.biases, sizes, strict=False),
        (call.norm_weight, k),
        (call.norm_bias, k),
        (call.scale, sizes[0]),
    ]
    expected += [(call.residual, call.input.shape[:-1] + sizes[0]), (call.weights[call.gated], sizes[0] + k)]
    fits = all(tensor is None or tensor.shape == size for tensor, size in expected)
    return None if fits else "a bias, a scale, the norm's weight, the gate or the residual would have to be broadcast"


def laid_out(call: FusedCall) -> FusedCall:
    along = 0 if is_transposed(call) else 1
    kept = all(weight.stride(along) == 1 for weight in call.weights)
    return map_tensors(call, lambda name, each: each if kept and name.startswith("weights") else each.contiguous())


def refusal(call: FusedCall) -> str | None:
    biases = call.biases if call.scale is None else []
    operands = tensors_of(call._replace(biases=biases, norm_weight=None, norm_bias=None, scale=None))
    if len({each.dtype for each in operands}) > 1 or not all(each.dtype in FLOAT_TYPES for each in tensors_of(call)):
        return "the operands are not all f32, all f16 or all bf16"
    if len({each.device for each in tensors_of(call)}) > 1:
        return "the tensors are on different devices"
    if len(call.weights) > MOST_WEIGHTS:
        return f"there are more than {MOST_WEIGHTS} weights"
    if why := _misfit(call):
        return why
    if not all(each.numel() for each in operands) or max(row_count(call), *result_widths(call)) >= 2**29:
        return "a size is 0, or 2^29 or more"
    if max(call.input.shape[-1], *(max(weight.stride()) for weight in call.weights)) > LONGEST_PITCH:
        return "a weight's rows are more than 2^20 elements apart"
    return None


def shape(call: FusedCall) -> dict[str, Value]:
    return {
        "m": row_count(call),
        "n": sum(weight.shape[0] for weight in call.weights),
        "k": call.input.shape[-1],
        "weights": len(call.weights),
        "norm": call.norm,
        "activation": call.activation,
        "gated": call.gated,
        "bias": bool(call.biases),
        "residual": call.residual is not None,
        "scale": call.scale is not None,
        "residual_first": call.residual_first,
        "layout": "nn" if is_transposed(call) else "nt",
        "dtype": FLOAT_TYPES[call.input.dtype],
    }


def normalised(call: FusedCall) -> Tensor:
    x, weight, bias = call.input, call.norm_weight, call.norm_bias
    if call.norm == "none":
        return x
    if weight is not None and call.norm_offset:
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + call.norm_offset
    if any(each is not None and each.dtype != x.dtype for each in (weight, bias)):
        wide = torch.promote_types(x.dtype, torch.float32)
        x, weight, bias = (None if each is None else each.to(wide) for each in (x, weight, bias))
    if call.norm == "rms":
        return functional.rms_norm(x, x.shape[-1:], weight, call.eps).to(call.input.dtype)
    return functional.layer_norm(x, x.shape[-1:], weight, bias, call.eps).to(call.input.dtype)


def products_of(call: FusedCall, x: Tensor) -> list[Tensor]:
    if call.scale is not None:
        return [torch.addcmul(call.biases[0], functional.linear(x, call.weights[0]), call.scale).to(x.dtype)]
    return [functional.linear(x, weight, *call.biases[at : at + 1]) for at, weight in enumerate(call.weights)]


def fallback(call: FusedCall) -> Any:
    products, activate = products_of(call, normalised(call)), ACTIVATE[call.activation]
    if call.residual_first:
        return activate(products[0] + call.residual)
    results = [activate(products[0]) * products[1]] if call.gated else [activate(each) for each in products]
    return as_result(results) if call.residual is None else results[0] + call.residual


def arguments(call: FusedCall) -> tuple[str, tuple, dict[str, Any]]:
    return "fused_linear", call[:3], {name: getattr(call, name) for name in call._fields[3:]}


def empty_result(call: FusedCall) -> Any:
    return as_result([call.input.new_empty((*call.input.shape[:-1], n)) for n in result_widths(call)])


def flops(input: Sequence[int], weights: Sequence[Sequence[int]], *_: Any, **__: Any) -> int:
    return 2 * torch.Size(input).numel() * sum(weight[0] for weight in weights)


ENTRIES = {"fused_linear": TorchFunction(bind, in_torch)}
FRONTEND = Frontend(
    FusedCall, ENTRIES, refusal, shape, fallback, empty_result, laid_out=laid_out, arguments=arguments, schema=_SCHEMA,
    flops=flops,
)  # fmt: skip
