"""embedding_bag as a stand-in for torch.nn.functional's. space.operator.Frontend says what each function is for."""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from space.compat.torch_internals import embedding_bag_gradients, has_storage
from space.compat.tracing import is_followed
from space.knobs import Value
from space.operator import Frontend, TorchFunction
from tiletune.kernels.embedding_backward.gradients import is_tuned, tuned_gradients
from tiletune.kernels.embedding_bag.layout import BagCall
from tiletune.kernels.embedding_collection.layout import NONE, CollectionCall
from tiletune.kernels.tensors import FLOAT_TYPES, INDEX_TYPES, NOT_PLAIN, as_int, is_plain, recomputed_gradients

_SCHEMA = (
    "(Tensor weight, Tensor indices, Tensor? offsets, Tensor? per_sample_weights, str mode,"
    " bool include_last_offset, int? padding_idx, bool scale_grad_by_freq, bool sparse)"
)

_TORCH = torch.nn.functional.embedding_bag
_MODES = ("sum", "mean", "max")


def corrected(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """PyTorch's, but indices after the last offset are in no bag. Its own kernels disagree about them."""
    options = max_norm, norm_type, scale_grad_by_freq, mode, sparse, per_sample_weights
    has_tail = include_last_offset and input.ndim == 1 and weight.ndim == 2 and input.dtype in INDEX_TYPES
    if not has_tail or offsets is None or offsets.ndim != 1 or not offsets.shape[0]:
        return _TORCH(input, weight, offsets, *options, include_last_offset, padding_idx)
    # They make one more bag, which is dropped. Cutting them off would wait for the GPU.
    result = _TORCH(_tail_clamped(input, offsets, weight.shape[0]), weight, offsets, *options, False, padding_idx)
    return result[:-1]


def _tail_clamped(indices: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """The indices after the last offset may be anything, and PyTorch's kernels need them inside the table."""
    in_a_bag = torch.arange(indices.shape[0], device=indices.device) < offsets[-1]
    return torch.where(in_a_bag, indices, indices.clamp(0, min(rows - 1, torch.iinfo(indices.dtype).max)))


def bind(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> BagCall | str:
    for tensor in (input, weight, offsets, per_sample_weights):
        if tensor is not None and not is_plain(tensor):
            return NOT_PLAIN
    if max_norm is not None:
        return "max_norm changes the table in place"
    if weight.ndim != 2 or input.ndim != (2 if offsets is None else 1) or mode not in _MODES:
        return "the arguments are not a 2-D table, a mode, and 1-D indices with offsets or 2-D ones without"
    if mode == "max" and (scale_grad_by_freq or sparse or (weight.requires_grad and torch.is_grad_enabled())):
        return "the gradient of mode='max' needs PyTorch's forward"
    if sparse and weight.requires_grad and is_followed():
        return "our sparse gradient cannot be traced"
    if padding_idx is not None:
        padding_idx = padding_idx if type(padding_idx) is int else as_int(padding_idx)
        if padding_idx is None or not -weight.shape[0] <= padding_idx < weight.shape[0]:
            return "padding_idx is not a row of the table"
        padding_idx %= weight.shape[0]
    return BagCall(
        weight,
        input.contiguous(),
        None if offsets is None else offsets.contiguous(),
        None if per_sample_weights is None else per_sample_weights.contiguous(),
        mode,
        offsets is not None and bool(include_last_offset),
        padding_idx,
        bool(scale_grad_by_freq),
        bool(sparse),
    )


ENTRIES = {"embedding_bag": TorchFunction(bind, _TORCH, (_TORCH,), corrected=corrected)}


def laid_out(call: BagCall) -> BagCall:
    return BagCall._make([call.weight, *(each if each is None else each.contiguous() for each in call[1:4]), *call[4:]])


def signature(call: BagCall) -> tuple:
    weight, indices, offsets, scales = call[:4]
    if offsets is None:
        bags: Any = indices.shape
    else:  # the number of indices counts only through the mean length and `is_uneven`, so ragged batches share a plan
        bags = (
            offsets.shape,
            _mean_length(call),
            is_uneven(indices.numel(), _bags(call)),
            offsets.dtype,
            offsets.device,
            offsets.data_ptr() & 15,
            offsets.is_neg(),
        )
    if scales is not None:
        scales = scales.shape == indices.shape, scales.dtype, scales.device, scales.data_ptr() & 15, scales.is_neg()
    return (
        weight.shape, weight.stride(), weight.dtype, weight.device, weight.data_ptr() & 15, weight.is_neg(),
        indices.dtype, indices.device, indices.data_ptr() & 15, indices.is_neg(), bags, scales, call[4:7],
    )  # fmt: skip


def refusal(call: BagCall) -> str | None:
    weight, indices, offsets, scales = call[:4]
    if weight.dtype not in FLOAT_TYPES:
        return f"the table's type is {weight.dtype}"
    if any(tensor is not None and tensor.dtype not in INDEX_TYPES for tensor in (indices, offsets)):
        return "indices and offsets are not int32 or int64"
    if any(tensor is not None and tensor.device != weight.device for tensor in call[:4]):
        return "the tensors are on different devices"
    if scales is not None and (call.mode, scales.dtype, scales.shape) != ("sum", weight.dtype, indices.shape):
        return "per_sample_weights need mode='sum', the table's type and the indices' shape"
    if offsets is not None and offsets.ndim != 1:
        return "offsets are not 1-D"
    if not weight.numel() or not _mean_length(call):
        return "there is nothing to look up"
    return None


def shape(call: BagCall) -> dict[str, Value]:
    return {
        "bags": _bags(call),
        "length": _mean_length(call),
        "dim": call.weight.shape[1],
        "rows": call.weight.shape[0],
        "dtype": FLOAT_TYPES[call.weight.dtype],
        "index": INDEX_TYPES[call.indices.dtype],
        "mode": call.mode,
        "input": "2d" if call.offsets is None else "offsets",
        "weighted": call.per_sample_weights is not None,
        "padding": call.padding_idx is not None,
    }


def traits(call: BagCall) -> dict[str, Value]:
    """Each trait takes the value that the data is closer to."""
    indices, offsets = _flattened(call)
    lengths = _lengths(indices, offsets).float()
    if call.padding_idx is not None:
        indices = indices[indices != call.padding_idx]
    rows = call.weight.shape[0]
    distinct_if_uniform = -rows * math.expm1(-len(indices) / rows)
    return {
        "lengths": "ragged" if lengths.std(correction=0) > 0.4 * lengths.mean() else "fixed",
        "skew": "zipf" if len(indices.unique()) < 0.75 * distinct_if_uniform else "uniform",
    }


def evident(call: BagCall) -> dict[str, Value]:
    return evident_lengths(call.indices.numel(), _bags(call))


def evident_lengths(count: int, bags: int) -> dict[str, Value]:
    return {"lengths": "ragged"} if is_uneven(count, bags) else {}


def is_uneven(count: int, bags: int) -> bool:
    """Whether equal bags cannot have that many indices. Uneven ones can have any number."""
    return bags > 0 and count % bags > 0


def check(call: BagCall) -> None:
    indices = call.indices
    if call.offsets is not None and (call.offsets[0] != 0 or (_lengths(call.indices, call.offsets) < 0).any()):
        raise RuntimeError("embedding_bag: offsets must start at 0, rise, and end within the indices")
    if call.include_last_offset:
        indices = indices[: call.offsets[-1]]
    if ((indices < 0) | (indices >= len(call.weight))).any():
        raise RuntimeError(f"embedding_bag: an index is outside the table of {len(call.weight)} rows")


def fallback(call: BagCall) -> Tensor:
    return corrected(
        call.indices, call.weight, call.offsets, None, 2.0, call.scale_grad_by_freq, call.mode, call.sparse,
        call.per_sample_weights, call.include_last_offset, call.padding_idx,
    )  # fmt: skip


def arguments(call: BagCall) -> tuple[str, tuple, dict[str, Any]]:
    return (
        "embedding_bag",
        (call.indices, call.weight, call.offsets),
        {name: getattr(call, name) for name in call._fields[3:]},
    )


def empty_result(call: BagCall) -> Tensor:
    return call.weight.new_empty((_bags(call), call.weight.shape[1]))


def read_by_backward(needed: BagCall) -> tuple[str, ...]:
    if not (needed.weight or needed.per_sample_weights):
        return ()
    table = ["weight"] if needed.per_sample_weights or needed.mode == "max" else []
    return ("indices", "offsets", *table, *(["per_sample_weights"] if needed.weight else []))


def backward(call: BagCall, grads: Sequence[Tensor], needed: BagCall, saved: Sequence[Tensor]) -> dict[str, Tensor]:
    if call.mode == "max":
        return recomputed_gradients(fallback, call, grads)
    (grad,) = grads
    plain = call.padding_idx is None and not (call.scale_grad_by_freq or needed.per_sample_weights)
    spreads = call.sparse and plain and _can_spread(call, grad)  # in one launch, which costs the host less
    if not (spreads or call.scale_grad_by_freq) and is_tuned(grad):
        found = tuned_gradients(_as_collection(call), _as_collection(needed), grad)
        return {"weight" if name == "weights" else name: own[0] for name, own in found.items()}
    if call.include_last_offset:
        call = call._replace(indices=_tail_clamped(call.indices, call.offsets, call.weight.shape[0]))
    if spreads:
        return {"weight": _spread().sparse_gradient(call, grad.resolve_neg())}
    return _backward_in_torch(call, grad, needed)


def _as_collection(call: BagCall) -> CollectionCall:
    lists = ([] if each is None else [each] for each in call[:4])
    padding = NONE if call.padding_idx is None else call.padding_idx
    return CollectionCall._make([*lists, (0,), (call.mode,), (padding,), call.include_last_offset, call.sparse])


def _can_spread(call: BagCall, grad: Tensor) -> bool:
    """Whether our kernel can write the sparse gradient. Gradients are enabled for a gradient of the gradient."""
    if torch.is_grad_enabled() or is_followed() or not (is_plain(grad) and has_storage(grad)):
        return False
    readable = all(each is None or (each.is_contiguous() and not each.is_neg()) for each in call[2:4])
    runs_on = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    return readable and grad.dtype in FLOAT_TYPES and grad.device.type == runs_on and grad.numel() > 0


@cache
def _spread() -> Any:
    """It needs Triton, and this module must not."""
    return importlib.import_module("tiletune.kernels.embedding_bag.spread")


def _backward_in_torch(call: BagCall, grad: Tensor, needed: BagCall) -> dict[str, Tensor]:
    """PyTorch's backward kernels, given what its forward would have saved for them."""
    weight, scales, mode = call.weight, call.per_sample_weights, _MODES.index(call.mode)
    indices, offsets = _flattened(call)
    if call.include_last_offset:  # indices after the last offset are in one more bag, whose gradient is zero
        offsets, grad = call.offsets, torch.nn.functional.pad(grad, (0, 0, 0, 1))
    index_type = torch.promote_types(indices.dtype, offsets.dtype)
    indices, offsets = indices.to(index_type).contiguous(), offsets.to(index_type).contiguous()
    positions = torch.arange(indices.shape[0], dtype=index_type, device=indices.device)
    # Searching offsets[1:] would save the subtraction, but gave wrong gradients under Inductor 2.11.
    bag_of = torch.searchsorted(offsets, positions, right=True, out_int32=index_type == torch.int32) - 1
    padding = -1 if call.padding_idx is None else call.padding_idx
    grads, (of_table, of_weights) = {}, embedding_bag_gradients()
    if needed.weight:
        sizes = offsets  # read only by the mean
        if call.mode == "mean" and call.padding_idx is None:
            sizes = _lengths(indices, offsets)
        elif call.mode == "mean":
            sizes = torch.zeros_like(offsets).index_add(0, bag_of, (indices != padding).to(index_type))
        grads["weight"] = of_table(
            grad, indices, offsets, bag_of, sizes, sizes, weight.shape[0], call.scale_grad_by_freq, mode,
            call.sparse, None if scales is None else scales.reshape(-1), padding,
        )  # fmt: skip
    if needed.per_sample_weights:
        grads["per_sample_weights"] = of_weights(
            grad.contiguous(), weight, indices, offsets, bag_of, mode, padding
        ).view(call.indices.shape)
    return grads


def _bags(call: BagCall) -> int:
    return call.indices.shape[0] if call.offsets is None else call.offsets.numel() - int(call.include_last_offset)


def _mean_length(call: BagCall) -> int:
    """Rounded, but 0 only if there is nothing to look up."""
    bags, count = _bags(call), call.indices.numel()
    return max(1, (count + bags // 2) // bags) if bags > 0 and count else 0


def _starts(call: BagCall) -> Tensor:
    if call.offsets is not None:
        return call.offsets[: _bags(call)]
    bags, length = call.indices.shape
    return torch.arange(bags, dtype=call.indices.dtype, device=call.indices.device) * length


def _flattened(call: BagCall) -> tuple[Tensor, Tensor]:
    return call.indices.reshape(-1), _starts(call)


def _lengths(indices: Tensor, offsets: Tensor) -> Tensor:
    return offsets.diff(append=offsets.new_full((1,), indices.shape[0]))


FRONTEND = Frontend(
    BagCall,
    ENTRIES,
    refusal,
    shape,
    fallback,
    empty_result,
    signature=signature,
    laid_out=laid_out,
    traits=traits,
    evident=evident,
    check=check,
    arguments=arguments,
    schema=_SCHEMA,
    backward=backward,
    read_by_backward=read_by_backward,
)
