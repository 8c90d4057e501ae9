"""Inputs for scan, and its result in f64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from space.workload import Workload
from tiletune.kernels.scan.frontend import in_torch
from tiletune.kernels.scan.layout import ScanCall

# A line's other factors are 1 or -1. Millions of factors close to 1 would round one way more often than the other, so a
# correct kernel's product would drift from the reference.
_MOST_FACTORS = 1024


def inputs(workload: Workload, like: ScanCall, device: Any) -> Iterator[ScanCall]:
    """Values for which a lost carry shows: the running result keeps changing, and stays finite."""
    rng, dtype = torch.Generator(device).manual_seed(0), getattr(torch, like.input.dtype)
    while True:
        x = torch.randn(like.input.shape, generator=rng, device=device)
        if like.mode in ("max", "min"):
            x = x.cumsum(like.dim)
        if not dtype.is_floating_point:
            x = (x * 2 ** (2 * dtype.itemsize + 8)).long() | 1  # odd, so that products wrap and never reach 0
        elif like.mode == "prod":
            factors = min(workload.size("length"), _MOST_FACTORS)
            counts = torch.rand(x.shape, generator=rng, device=device) < factors / workload.size("length")
            x = (x * counts / factors**0.5).exp().copysign(x.roll(1, like.dim))
        yield like._replace(input=x.to(dtype))


def reference(call: ScanCall) -> tuple[Tensor, Tensor]:
    x, dim = call.input, call.dim
    if not x.is_floating_point() or call.mode in ("max", "min"):
        return in_torch(x, dim, call.mode), x.new_zeros(())
    result = in_torch(x.double(), dim, call.mode)
    # One rounding in f32 for each element so far, at the size of the largest partial result. They add up at random.
    size = result.abs() + (4 * x.double().square().cumsum(dim).sqrt() if call.mode == "sum" else 0)
    count = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - 1 - dim))
    limits = torch.finfo(x.dtype)
    return result, size * (count + 16).sqrt() * 2**-22 + (result.abs() + limits.tiny) * limits.eps
