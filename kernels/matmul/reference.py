"""Inputs for matmul, and its result in f64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from space.plan import Spec, map_tensors
from space.workload import Workload
from tiletune.kernels.matmul.layout import ProductCall


def inputs(workload: Workload, like: ProductCall, device: Any) -> Iterator[ProductCall]:
    """Normal values, scaled as a model's weights are. Zeros would draw less power, and run faster."""
    rng = torch.Generator(device).manual_seed(0)

    def drawn(name: str, spec: Spec) -> Tensor:
        strides = [spec.stride(dim) for dim in range(len(spec.shape))]
        tensor = torch.empty_strided(spec.shape, strides, dtype=getattr(torch, spec.dtype), device=device)
        return tensor.normal_(std=workload.size("k") ** -0.5 if name == "b" else 1, generator=rng)

    while True:
        yield map_tensors(like, drawn)


def reference(call: ProductCall) -> tuple[Tensor, Tensor]:
    a, b, limits = call.a.double(), call.b.double(), torch.finfo(call.a.dtype)
    result = a @ b if call.bias is None else a @ b + call.bias
    # Tensor cores truncate as they add, so their errors grow with k and do not cancel. TF32 rounds operands too.
    size = (a.square() @ b.square()).sqrt() + result.abs()
    per_size = (a.shape[-1] + 64) * 2**-25 + (2**-8 if call.tf32 else 0)
    return result, size * per_size + (result.abs() + limits.tiny) * limits.eps
