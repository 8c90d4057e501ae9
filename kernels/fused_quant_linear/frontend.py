"""fused_quant_linear as a PyTorch function. space.operator.Frontend says what each function is for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from space.errors import InputError
from space.knobs import Value
from space.operator import Frontend, TorchFunction, contiguous
from space.plan import as_result, tensors_of
from tiletune.kernels.fused_linear.frontend import ACTIVATE, normalised
from tiletune.kernels.fused_linear.frontend import _call as checked_steps
from tiletune.kernels.fused_linear.layout import MOST_WEIGHTS
from tiletune.kernels.fused_quant_linear.layout import FusedQuantCall, result_columns, weight_rows
from tiletune.kernels.quant_linear.frontend import fallback as plain_product
from tiletune.kernels.quant_linear.frontend import mismatch
from tiletune.kernels.quant_linear.layout import QuantCall
from tiletune.kernels.quant_linear.weight import QuantWeight, already_packed
from tiletune.kernels.tensors import FLOAT_TYPES, NOT_PLAIN, is_plain

_SCHEMA = (
    "(Tensor input, Tensor[] weights, str formats, Tensor[] biases, str norm, Tensor? norm_weight, Tensor? norm_bias,"
    " float norm_offset, float eps, str activation, bool gated, Tensor? residual)"
)


def _call(input: Tensor, weights: Any, biases: Any, options: dict[str, Any]) -> FusedQuantCall:
    weights = weights if isinstance(weights, (list, tuple)) else [weights]
    for weight in weights:
        if problem := mismatch(input, weight):
            raise InputError(problem)
    steps = checked_steps(input, [weight.packed for weight in weights], biases, **options)
    if steps.scale is not None or steps.residual_first:
        raise InputError("a quantized product takes neither a scale nor residual_first.")
    if steps.gated and weights[0].shape != weights[1].shape:
        raise InputError(f"gated=True needs two weights of one shape, not {weights[0].shape} and {weights[1].shape}.")
    return FusedQuantCall(input, steps.weights, " ".join([weight.format for weight in weights]), *steps[2:-2])


def in_torch(input: Tensor, weights: QuantWeight | Sequence[QuantWeight], biases: Any = None, **options: Any) -> Any:
    """`fused_linear` for QuantWeights, which may have different formats. It takes the same options."""
    return fallback(_call(input, weights, biases, options))


def bind(input: Tensor, weights: Any, biases: Any = None, **options: Any) -> FusedQuantCall | str:
    call = _call(input, weights, biases, options)
    if not all(map(is_plain, tensors_of(call))):
        return NOT_PLAIN
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_of(call)):
        return "the gradients need PyTorch's forward"
    return _misfit(call) or contiguous(call)


def _misfit(call: FusedQuantCall) -> str | None:
    """PyTorch broadcasts or promotes such arguments, or says what is wrong with them."""
    rows, k = weight_rows(call), call.input.shape[-1]
    expected: list[tuple[Any, tuple]] = [(bias, (n,)) for bias, n in zip(call.biases, rows, strict=False)]
    expected += [(call.residual, (*call.input.shape[:-1], rows[0]))]
    if any(tensor is not None and tensor.dtype != call.input.dtype for tensor, _ in expected):
        return "a bias or the residual has another type than the input"
    expected += [(call.norm_weight, (k,)), (call.norm_bias, (k,))]
    fits = all(tensor is None or tensor.shape == size for tensor, size in expected)
    return None if fits else "a bias, the norm's weight or the residual would have to be broadcast"


def refusal(call: FusedQuantCall) -> str | None:
    if not all(each.dtype in FLOAT_TYPES for each in tensors_of(call._replace(weights=[]))):
        return "the operands are not f32, f16 or bf16"
    if len({each.device for each in tensors_of(call)}) > 1:
        return "the tensors are on different devices"
    if len(call.weights) > MOST_WEIGHTS:
        return f"there are more than {MOST_WEIGHTS} weights"
    if any(packed.data_ptr() & 15 for packed in call.weights):
        return "a packed weight is not aligned"
    return _misfit(call) or (None if call.input.numel() else "the input is empty")


def shape(call: FusedQuantCall) -> dict[str, Value]:
    (first, *others), rows = call.formats.lower().split(), [*weight_rows(call), 0, 0]
    formats = [*("same" if each == first else each for each in others), "same", "same"]
    return {
        "batch": math.prod(call.input.shape[:-1]), "n": rows[0], "n2": rows[1], "n3": rows[2],
        "k": call.input.shape[-1], "format": first, "format2": formats[0], "format3": formats[1], "norm": call.norm,
        "activation": call.activation, "gated": call.gated, "bias": bool(call.biases),
        "residual": call.residual is not None, "dtype": FLOAT_TYPES[call.input.dtype],
    }  # fmt: skip


def products_of(call: FusedQuantCall) -> list[QuantCall]:
    """One for each weight, of the input as it is."""
    weights = zip(call.weights, call.formats.split(), weight_rows(call), strict=True)
    return [QuantCall(call.input, *weight) for weight in weights]


def fallback(call: FusedQuantCall) -> Any:
    """In f32 at least from the sums on, as in the kernels."""
    x, activate = normalised(call), ACTIVATE[call.activation]  # type: ignore[arg-type]
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    products = [plain_product(each) for each in products_of(call._replace(input=x))]
    if call.biases:
        products = [product + bias for product, bias in zip(products, call.biases, strict=True)]
    results = [activate(products[0]) * products[1]] if call.gated else [activate(each) for each in products]
    if call.residual is not None:
        results = [results[0] + call.residual]
    return as_result([each.to(call.input.dtype) for each in results])


def arguments(call: FusedQuantCall) -> tuple[str, tuple, dict[str, Any]]:
    weights = [already_packed(each.packed, each.format, (each.n, call.input.shape[-1])) for each in products_of(call)]
    options = {name: getattr(call, name) for name in call._fields[4:]}
    return "fused_quant_linear", (call.input, weights, call.biases), options


def empty_result(call: FusedQuantCall) -> Any:
    return as_result([call.input.new_empty((*call.input.shape[:-1], n)) for n in result_columns(call)])


def flops(input: Sequence[int], *others: Any, out_shape: Sequence[Sequence[int]], **_: Any) -> int:
    return 2 * input[-1] * sum(map(math.prod, out_shape)) * len(others[0]) // len(out_shape)


ENTRIES = {"fused_quant_linear": TorchFunction(bind, in_torch)}
FRONTEND = Frontend(
    FusedQuantCall, ENTRIES, refusal, shape, fallback, empty_result, arguments=arguments, schema=_SCHEMA, flops=flops
)
