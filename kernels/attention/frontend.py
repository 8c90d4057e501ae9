"""attention as a stand-in for PyTorch's. space.operator.Frontend says what each function is for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from space.knobs import Value
from space.operator import Frontend, TorchFunction
from tiletune.kernels.attention.space import MOST_QUERIES, MOST_WIDTH, AttentionCall
from tiletune.kernels.tensors import FLOAT_TYPES, NOT_PLAIN, is_plain

_SCHEMA = "(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, bool causal)"
_LONGEST_GRID = 65535  # along its second and third axes


def in_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """F.scaled_dot_product_attention, for the few queries of a decoding step."""
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def bind(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> AttentionCall | str:
    tensors = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    if not all(is_plain(each) for each in tensors):
        return NOT_PLAIN
    if dropout_p != 0:
        return "the call has dropout"
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return "the gradients need PyTorch's forward"
    if not (type(is_causal) is type(enable_gqa) is bool and (scale is None or isinstance(scale, (int, float)))):
        return "is_causal or enable_gqa is not a bool, or scale is not a number"
    if why := _misfit(query, key, value):
        return why
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        return "the heads differ without enable_gqa"
    if attn_mask is not None:
        if not 2 <= attn_mask.ndim <= 4 or attn_mask.shape[-1] != key.shape[2]:
            return "the mask does not have 2 to 4 dimensions, with an entry for each key in the last"
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)] if attn_mask.ndim < 4 else attn_mask
    if torch.is_autocast_enabled(where := "cuda" if query.is_cuda else "cpu"):
        dtype = torch.get_autocast_dtype(where)
        query, key, value = (_as_type(each, dtype) for each in (query, key, value))
        attn_mask = None if attn_mask is None else _as_type(attn_mask, dtype)
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else float(scale)
    return laid_out(AttentionCall(query, key, value, attn_mask, scale, is_causal))


def _as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype in FLOAT_TYPES else tensor


def _misfit(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    if not query.ndim == key.ndim == value.ndim == 4:
        return "the query, key and value do not all have 4 dimensions"
    (batch, heads, queries, width), (key_batch, key_heads, _, key_width) = query.shape, key.shape
    if queries > MOST_QUERIES:
        return f"there are over {MOST_QUERIES} queries"
    if query.numel() == 0 or key.numel() == 0:
        return "a tensor is empty"
    if key.shape != value.shape or key_batch != batch or key_width != width or heads % key_heads:
        return "the key and value do not have the same sizes, the query's batch and width, and a divisor of its heads"
    return f"a head is wider than {MOST_WIDTH}" if width > MOST_WIDTH else None


def has_unit_stride(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.stride(-1) == 1 or tensor.shape[-1] == 1


def laid_out(call: AttentionCall) -> AttentionCall:
    query, key, value, mask = (each if has_unit_stride(each) else each.contiguous() for each in call[:4])
    return AttentionCall(query, key, value, mask, call.scale, call.causal)


ENTRIES = {"attention": TorchFunction(bind, in_torch)}


def refusal(call: AttentionCall) -> str | None:
    return uncovered(call) or (None if all(map(has_unit_stride, call[:4])) else "a tensor's last stride is not 1")


def uncovered(call: AttentionCall) -> str | None:
    """Why the kernels cannot take the call, whatever its strides."""
    query, key, value, mask = call[:4]
    if why := _misfit(query, key, value):
        return why
    if not query.dtype == key.dtype == value.dtype or query.dtype not in FLOAT_TYPES:
        return "the query, key and value are not all f32, all f16 or all bf16"
    if any(each is not None and each.device != query.device for each in call[:4]):
        return "the tensors are on several devices"
    if query.shape[0] > _LONGEST_GRID or query.shape[1] > _LONGEST_GRID or key.shape[2] >= 2**30:
        return f"the batch or the heads are over {_LONGEST_GRID}, or there are 2^30 keys or more"
    if mask is None:
        return None
    if call.causal:
        return "the call has both a mask and is_causal"
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return "the mask is not boolean, f32 or of the query's type"
    fits = mask.ndim == 4 and all(mask.shape[dim] in (query.shape[dim], 1) for dim in range(3))
    return None if fits and mask.shape[3] == key.shape[2] else "the mask's sizes do not match"


def shape(call: AttentionCall) -> dict[str, Value]:
    (batch, heads, queries, width), (_, key_heads, keys, _) = call.query.shape, call.key.shape
    mask = "none" if call.mask is None else "bool" if call.mask.dtype is torch.bool else "additive"
    sizes = {"batch": batch, "heads": heads, "key_heads": key_heads, "queries": queries, "keys": keys, "width": width}
    return sizes | {"dtype": FLOAT_TYPES[call.query.dtype], "mask": mask, "causal": call.causal}


def traits(call: AttentionCall) -> dict[str, Value]:
    """In quarters, so that the steps of one generation are few workloads."""
    if (mask := call.mask) is None:
        return {}
    seen = mask if mask.dtype is torch.bool else mask > torch.finfo(mask.dtype).min
    return {"shown": 25 * max(1, math.ceil(4 * seen.any(2).double().mean().item()))}


def fallback(call: AttentionCall) -> Tensor:
    grouped = bool(call.query.shape[1] != call.key.shape[1])
    return in_torch(*call[:4], 0.0, call.causal, call.scale, grouped).contiguous()


def arguments(call: AttentionCall) -> tuple[str, tuple, dict[str, Any]]:
    return "attention", call[:4], {"is_causal": call.causal, "scale": call.scale, "enable_gqa": True}


def empty_result(call: AttentionCall) -> Tensor:
    return call.query.new_empty(call.query.shape)


def flops(query: Sequence[int], key: Sequence[int], *_: Any, **__: Any) -> int:
    """As PyTorch counts them, hidden keys too."""
    return 4 * math.prod(query) * key[2]


FRONTEND = Frontend(
    AttentionCall,
    ENTRIES,
    refusal,
    shape,
    fallback,
    empty_result,
    laid_out=laid_out,
    traits=traits,
    arguments=arguments,
    schema=_SCHEMA,
    flops=flops,
)
