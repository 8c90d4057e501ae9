"""embedding_bags, in place of a loop over embedding_bag. space.operator.Frontend says what each function is for.

A call has dozens of tensors, so what runs on every call looks at them through `map` and not in Python loops.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from space.compat.tracing import is_followed
from space.errors import InputError
from space.knobs import Value
from space.operator import Frontend, TorchFunction
from tiletune.kernels.embedding_backward.gradients import is_tuned, tuned_gradients
from tiletune.kernels.embedding_bag.frontend import backward as table_backward
from tiletune.kernels.embedding_bag.frontend import check as table_check
from tiletune.kernels.embedding_bag.frontend import corrected as table_in_torch
from tiletune.kernels.embedding_bag.frontend import evident_lengths, is_uneven
from tiletune.kernels.embedding_bag.frontend import read_by_backward as table_read_by_backward
from tiletune.kernels.embedding_bag.frontend import traits as table_traits
from tiletune.kernels.embedding_bags.layout import TablesCall, bag_count, each_table
from tiletune.kernels.embedding_bags.recognise import Layouts
from tiletune.kernels.embedding_collection.layout import NONE, CollectionCall
from tiletune.kernels.tensors import FLOAT_TYPES, INDEX_TYPES, NOT_PLAIN, PLAIN_TYPES

_SCHEMA = (
    "(Tensor[] weights, Tensor[] indices, Tensor[] offsets, Tensor[] per_sample_weights, str mode,"
    " bool include_last_offset, bool sparse)"
)

_layouts = Layouts()


def in_torch(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    offsets: Sequence[Tensor | None] | None = None,
    *,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Sequence[Tensor | None] | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """embedding_bag for each table, with the results side by side: [bags, the sum of the tables' widths]."""
    absent = [None] * len(weights)
    lists = (
        inputs,
        weights,
        *(absent if each is None or not len(each) else each for each in (offsets, per_sample_weights)),
    )
    if {len(each) for each in lists} != {len(weights)} or not len(weights):
        raise InputError("embedding_bags needs one or more tables, and in each other list a tensor for every table.")
    options: dict[str, Any] = {"mode": mode, "sparse": sparse, "include_last_offset": include_last_offset}
    results = [
        table_in_torch(input, weight, starts, per_sample_weights=scales, **options)
        for input, weight, starts, scales in zip(*lists, strict=True)
    ]
    return torch.cat(results, 1)


def bind(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    offsets: Sequence[Tensor] | None = None,
    *,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Sequence[Tensor] | None = None,
    include_last_offset: bool = False,
) -> TablesCall | str:
    tables, indices = list(weights), list(inputs)
    starts, scales = (
        [] if offsets is None else list(offsets),
        [] if per_sample_weights is None else list(per_sample_weights),
    )
    if not set(map(type, tables + indices + starts + scales)).issubset(PLAIN_TYPES):
        return NOT_PLAIN
    count = len(tables)
    if not count or len(indices) != count or len(starts) not in (0, count) or len(scales) not in (0, count):
        return "the lists do not have a tensor for each table"
    if mode not in ("sum", "mean", "max"):
        return "the mode is unknown"
    if mode == "max" and (sparse or (torch.is_grad_enabled() and any(table.requires_grad for table in tables))):
        return "the gradient of mode='max' needs PyTorch's forward"
    if sparse and is_followed() and any(table.requires_grad for table in tables):
        return "our sparse gradient cannot be traced"
    indices, starts, scales = [[tensor.contiguous() for tensor in each] for each in (indices, starts, scales)]
    return TablesCall(tables, indices, starts, scales, mode, bool(starts and include_last_offset), bool(sparse))


ENTRIES = {"embedding_bags": TorchFunction(bind, in_torch)}


def laid_out(call: TablesCall) -> TablesCall:
    return TablesCall._make([call.weights, *(list(map(Tensor.contiguous, each)) for each in call[1:4]), *call[4:]])


def signature(call: TablesCall) -> tuple:
    weights, indices, offsets, scales = call[:4]
    if offsets:  # the numbers of indices count only through the mean lengths, so ragged batches share a plan
        counts, bags = list(map(Tensor.numel, indices)), offsets[0].numel() or 1
        layout, most = _layouts.of(offsets + weights, indices), max(counts)
        lengths = round(sum(counts) / bags), round(most / bags), is_uneven(most, bags - call.include_last_offset)
    else:
        layout, lengths = _layouts.of(indices + weights, []), None
    if scales:
        scales = tuple(
            (s.shape == i.shape, s.dtype, s.device, s.is_neg()) for s, i in zip(scales, indices, strict=True)
        )
    return layout, lengths, math.gcd(16, *map(Tensor.data_ptr, weights)), scales or None, call[4:6]


def refusal(call: TablesCall) -> str | None:
    weights, indices, offsets, scales = call[:4]
    if len({tensor.device for tensor in weights + indices + offsets + scales}) > 1:
        return "the tensors are on different devices"
    if len({tensor.dtype for tensor in weights + scales}) > 1 or weights[0].dtype not in FLOAT_TYPES:
        return "the tables and per_sample_weights are not all f32, all f16 or all bf16"
    if len({tensor.dtype for tensor in indices + offsets}) > 1 or indices[0].dtype not in INDEX_TYPES:
        return "indices and offsets are not all int32 or all int64"
    ranks = [{tensor.ndim for tensor in each} for each in (weights, indices, offsets)]
    if ranks != ([{2}, {1}, {1}] if offsets else [{2}, {2}, set()]):
        return "the arguments are not 2-D tables, and 1-D indices with offsets or 2-D ones without"
    if len({len(tensor) for tensor in offsets or indices}) > 1:
        return "the tables have different numbers of bags"
    if scales and (call.mode != "sum" or [s.shape for s in scales] != [i.shape for i in indices]):
        return "per_sample_weights need mode='sum' and the indices' shapes"
    if bag_count(call) < 1 or not all(map(Tensor.numel, weights)):
        return "there is nothing to look up"
    return None


def shape(call: TablesCall) -> dict[str, Value]:
    tables, bags, counts = len(call.weights), bag_count(call), [each.numel() for each in call.indices]
    longest = max(1, round(max(counts) / bags))
    return {
        "tables": tables,
        "bags": bags,
        "lookups": min(max(round(sum(counts) / bags), longest + tables - 1), tables * longest),
        "longest": longest,
        "dim": max(weight.shape[1] for weight in call.weights),
        "rows": max(map(len, call.weights)),
        "dtype": FLOAT_TYPES[call.weights[0].dtype],
        "index": INDEX_TYPES[call.indices[0].dtype],
        "mode": call.mode,
        "input": "offsets" if call.offsets else "2d",
        "weighted": bool(call.per_sample_weights),
    }


def evident(call: TablesCall) -> dict[str, Value]:
    return evident_lengths(max(map(Tensor.numel, call.indices)), bag_count(call))


def traits(call: TablesCall) -> dict[str, Value]:
    """Those of the table with the most lookups."""
    return {"lengths": table_traits(max(each_table(call), key=lambda table: table.indices.numel()))["lengths"]}


def check(call: TablesCall) -> None:
    for table in each_table(call):
        table_check(table)


def fallback(call: TablesCall) -> Tensor:
    _, args, kwargs = arguments(call)
    return in_torch(*args, **kwargs)


def arguments(call: TablesCall) -> tuple[str, tuple, dict[str, Any]]:
    return (
        "embedding_bags",
        (call.indices, call.weights, call.offsets),
        {name: getattr(call, name) for name in call._fields[3:]},
    )


def empty_result(call: TablesCall) -> Tensor:
    # torch 2.11 cannot subtract a bool from a symbolic size, as `bag_count` would.
    bags = (call.offsets or call.indices)[0].shape[0] - int(call.include_last_offset)
    return call.weights[0].new_empty((bags, sum(weight.shape[1] for weight in call.weights)))


def read_by_backward(needed: TablesCall) -> tuple[str, ...]:
    return tuple(
        f"{'weights' if name == 'weight' else name}[{at}]"
        for at, table in enumerate(each_table(needed))
        for name in table_read_by_backward(table)
    )


def backward(call: TablesCall, grads: Sequence[Tensor], needed: TablesCall, saved: Sequence[Tensor]) -> dict[str, Any]:
    if call.mode != "max" and is_tuned(grads[0]):
        return tuned_gradients(_as_collection(call), _as_collection(needed), grads[0])
    parts = grads[0].split([weight.shape[1] for weight in call.weights], 1)
    found = [
        table_backward(table, [part], wanted, saved) if wanted.weight or wanted.per_sample_weights else {}
        for table, part, wanted in zip(each_table(call), parts, each_table(needed), strict=True)
    ]
    scales = [each.get("per_sample_weights") for each in found] if call.per_sample_weights else []
    return {"weights": [each.get("weight") for each in found], "per_sample_weights": scales}


def _as_collection(call: TablesCall) -> CollectionCall:
    count = len(call.weights)
    return CollectionCall._make([*call[:4], tuple(range(count)), (call.mode,) * count, (NONE,) * count, *call[5:]])


FRONTEND = Frontend(
    TablesCall,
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
