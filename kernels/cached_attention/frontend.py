"""cached_attention as a PyTorch function. space.operator.Frontend says what each function is for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from space.knobs import Value
from space.operator import Frontend, TorchFunction
from tiletune.kernels.attention.frontend import FRONTEND as ATTENTION
from tiletune.kernels.attention.frontend import has_unit_stride, uncovered
from tiletune.kernels.cached_attention.space import FIXED, CachedCall, over_cache
from tiletune.kernels.tensors import NOT_PLAIN, is_plain

_SCHEMA = (
    "(Tensor query, Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, Tensor position, Tensor? mask,"
    " Tensor? cos, Tensor? sin, float scale)"
)


def in_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    position: Tensor,
    attn_mask: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Rotates a new token's query and key, writes its key and value to the caches, and attends to those."""
    if cos is not None and sin is not None:
        query, key = rotated(query, cos, sin), rotated(key, cos, sin)
    elif cos is not None or sin is not None:
        raise ValueError("cached_attention needs both cos and sin, or neither.")
    key_cache[:, :, position] = key
    value_cache[:, :, position] = value
    grouped = bool(query.shape[1] != key_cache.shape[1])
    return functional.scaled_dot_product_attention(
        query, key_cache, value_cache, attn_mask, scale=scale, enable_gqa=grouped
    )


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Its first columns, as many as `cos` has. They are rounded once."""
    part = x[..., : cos.shape[-1]].to(torch.promote_types(x.dtype, torch.float32))
    first, second = part.chunk(2, -1)
    part = part * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([part.to(x.dtype), x[..., cos.shape[-1] :]], -1)


def bind(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    position: Tensor,
    attn_mask: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    scale: float | None = None,
) -> CachedCall | str:
    tensors = [query, key, value, key_cache, value_cache, position]
    tensors += [each for each in (attn_mask, cos, sin) if each is not None]
    if not all(is_plain(each) for each in tensors):
        return NOT_PLAIN
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return "the gradients need PyTorch's forward"
    if torch.is_autocast_enabled("cuda" if query.is_cuda else "cpu"):
        return "autocast is on"
    if query.ndim != 4 or query.numel() == 0 or not (scale is None or isinstance(scale, (int, float))):
        return "the query is empty or does not have 4 dimensions, or scale is not a number"
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else float(scale)
    return laid_out(CachedCall(query, key, value, key_cache, value_cache, position, attn_mask, cos, sin, scale))


def laid_out(call: CachedCall) -> CachedCall:
    """The caches stay as they are."""
    read = [each if has_unit_stride(each) else each.contiguous() for each in (*call[:3], *call[6:9])]
    query, key, value, mask, cos, sin = read
    return CachedCall(query, key, value, call.key_cache, call.value_cache, call.position, mask, cos, sin, call.scale)


ENTRIES = {"cached_attention": TorchFunction(bind, in_torch)}


def refusal(call: CachedCall) -> str | None:
    query, key, value, key_cache, value_cache, position = call[:6]
    if why := uncovered(over_cache(call)):
        return why
    batch, key_heads, _, width = key_cache.shape
    if query.shape[2] != 1 or not key.shape == value.shape == (batch, key_heads, 1, width):
        return "the query, key and value are not those of one token for each of the cache's sequences"
    if not query.dtype == key.dtype == value.dtype:
        return "the new key or value has another type than the cache"
    if position.shape != (1,) or position.dtype not in (torch.int64, torch.int32):
        return "the position is not a vector of one i64 or i32"
    if any(each is not None and each.device != query.device for each in call[:9]):
        return "the tensors are on several devices"
    if not all(map(has_unit_stride, (*call[:3], *call[6:9]))):
        return "a tensor's last stride is not 1"
    if _overlaps_itself(key_cache) or _overlaps_itself(value_cache):
        return "a cache's elements may share memory"
    return None if call.cos is None and call.sin is None else _misfit_angles(call)


def _overlaps_itself(cache: Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(cache.stride(), cache.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


def _misfit_angles(call: CachedCall) -> str | None:
    cos, sin, (batch, _, _, width) = call.cos, call.sin, call.query.shape
    if cos is None or sin is None or cos.shape != sin.shape or cos.shape[:-1] not in ((1, 1, 1), (batch, 1, 1)):
        return "cos and sin do not both have the sizes [batch or 1, 1, 1, rotated]"
    if cos.shape[3] % 2 or not 0 < cos.shape[3] <= width:
        return "the rotated columns are not an even number, from 2 to the width"
    return None if {cos.dtype, sin.dtype} <= {torch.float32, call.query.dtype} else "cos or sin has another type"


def shape(call: CachedCall) -> dict[str, Value]:
    whole = ATTENTION.shape(over_cache(call))
    return {name: value for name, value in whole.items() if name not in FIXED} | {"rotary": call.cos is not None}


def traits(call: CachedCall) -> dict[str, Value]:
    return ATTENTION.traits(over_cache(call))


def check(call: CachedCall) -> None:
    if not -(keys := call.key_cache.shape[2]) <= (position := int(call.position)) < keys:
        raise IndexError(f"cached_attention: the position {position} is outside a cache of {keys} keys.")


def fallback(call: CachedCall) -> Tensor:
    return in_torch(*call).contiguous()


def empty_result(call: CachedCall) -> Tensor:
    return call.query.new_empty(call.query.shape)


def flops(query: Sequence[int], key: Any, value: Any, key_cache: Sequence[int], *_: Any, **__: Any) -> int:
    return 4 * math.prod(query) * key_cache[2]


FRONTEND = Frontend(
    CachedCall,
    ENTRIES,
    refusal,
    shape,
    fallback,
    empty_result,
    laid_out=laid_out,
    traits=traits,
    check=check,
    schema=_SCHEMA,
    flops=flops,
)
