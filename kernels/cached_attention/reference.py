"""Inputs for cached_attention, and its result and caches in f64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from space.workload import Workload
from tiletune.kernels.attention.reference import inputs as attention_inputs
from tiletune.kernels.attention.reference import reference as attention_reference
from tiletune.kernels.attention.space import shown_keys
from tiletune.kernels.cached_attention.frontend import rotated
from tiletune.kernels.cached_attention.space import CachedCall, over_cache, unfolded


def inputs(workload: Workload, like: CachedCall, device: Any) -> Iterator[CachedCall]:
    """The new token is the last one that is shown."""
    rng, plain = torch.Generator(device).manual_seed(1), unfolded(workload)
    for query, keys, values, mask, scale, _ in attention_inputs(plain, over_cache(like), device):
        key, value = (torch.randn(each.shape, generator=rng, dtype=query.dtype, device=device) for each in like[1:3])
        position, cos, sin = torch.full((1,), shown_keys(plain) - 1, device=device), None, None
        if like.cos:
            angles = 7 * torch.rand(like.cos.shape, generator=rng, device=device)
            cos, sin = angles.cos().to(query.dtype), angles.sin().to(query.dtype)
        yield CachedCall(query, key, value, keys, values, position, mask, cos, sin, scale)


def reference(call: CachedCall) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    query, key, limits = call.query, call.key, torch.finfo(call.query.dtype)
    key_slack = torch.zeros_like(call.key_cache, dtype=torch.float32)
    if call.cos is not None:
        query, key = (rotated(each.double(), call.cos, call.sin).to(each.dtype) for each in (query, key))
        terms = call.key.float().abs().amax(-1, keepdim=True) * (call.cos.abs() + call.sin.abs()).amax(-1, keepdim=True)
        key_slack[:, :, call.position] = (key.float().abs() + limits.tiny) * limits.eps + terms * 2**-22
    keys, values = call.key_cache.to(torch.float64, copy=True), call.value_cache.to(torch.float64, copy=True)
    keys[:, :, call.position], values[:, :, call.position] = key.double(), call.value.double()
    result, slack = attention_reference(over_cache(call)._replace(query=query, key=keys, value=values))
    if call.cos is not None:  # the query and the key may be rounded the other way, which moves the scores
        slack *= 3
    return (result, keys, values), (slack, key_slack, slack.new_zeros(()))
