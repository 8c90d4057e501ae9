"""Inputs for fused_linear, and its results in f64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from space.plan import Spec, as_result, as_tuple, map_tensors
from space.workload import Workload
from tiletune.kernels.fused_linear.frontend import ACTIVATE, fallback, normalised, products_of
from tiletune.kernels.fused_linear.layout import FusedCall


def inputs(workload: Workload, like: FusedCall, device: Any) -> Iterator[FusedCall]:
    """Weights are scaled as a model's are. An input that is normalised starts far from that, so a lost norm shows."""
    rng = torch.Generator(device).manual_seed(0)

    def drawn(name: str, spec: Spec) -> Tensor:
        strides = [spec.stride(dim) for dim in range(len(spec.shape))]
        tensor = torch.empty_strided(spec.shape, strides, dtype=getattr(torch, spec.dtype), device=device)
        if name == "input" and like.norm != "none":
            return tensor.normal_(mean=1, std=3, generator=rng)
        return tensor.normal_(std=workload.size("k") ** -0.5 if name.startswith("weights") else 1, generator=rng)

    while True:
        yield map_tensors(like, drawn)


def reference(call: FusedCall) -> tuple[Any, Any]:
    """Each step may round to the input's type, as PyTorch's do. The errors are carried through the later steps."""
    limits, call = torch.finfo(call.input.dtype), map_tensors(call, lambda _, each: each.double())
    x, activate = normalised(call), ACTIVATE[call.activation]
    per_size = (x.shape[-1] + 64) * 2**-25 + 3 * limits.eps * (call.norm != "none")

    def rounded(value: Tensor, slack: Tensor) -> tuple[Tensor, Tensor]:
        return value, slack + (value.abs() + limits.tiny) * limits.eps

    def activated(value: Tensor, slack: Tensor) -> tuple[Tensor, Tensor]:
        if call.activation == "none":
            return value, slack
        slope = 2 * (value.abs() + slack) if call.activation == "relu2" else 1.2
        return rounded(activate(value), slope * slack + 1e-6 * (1 + value.abs()))

    products, scale = [], 1 if call.scale is None else call.scale.abs()
    for weight, value in zip(call.weights, products_of(call, x), strict=True):
        size = (x.square() @ weight.square().T).sqrt() * scale + value.abs()
        unscaled = 0 if call.scale is None else (value - call.biases[0]).abs() * limits.eps
        products.append(rounded(value, size * per_size + unscaled))
    if call.gated:
        (gate, gate_slack), (up, up_slack) = activated(*products[0]), products[1]
        slacks = [rounded(gate * up, gate.abs() * up_slack + (up.abs() + up_slack) * gate_slack)[1]]
    else:
        slacks = [activated(*product)[1] for product in products]
    results = as_tuple(fallback(call))
    return as_result(results), as_result([rounded(*each)[1] for each in zip(results, slacks, strict=True)])
