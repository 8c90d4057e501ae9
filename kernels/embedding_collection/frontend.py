"""embedding_collection, the forward pass of EmbeddingBags. space.operator.Frontend says what each function is for."""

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
from tiletune.kernels.embedding_backward.gradients import tuned_gradients
from tiletune.kernels.embedding_bag.frontend import check as table_check
from tiletune.kernels.embedding_bag.frontend import fallback as table_in_torch
from tiletune.kernels.embedding_bag.layout import BagCall
from tiletune.kernels.embedding_bags.recognise import Layouts
from tiletune.kernels.embedding_collection.layout import (
    NONE,
    CollectionCall,
    bags_of,
    features_of,
    is_joined,
    sources_of,
)
from tiletune.kernels.embedding_collection.lookups import (
    bag_sizes,
    can_split,
    each_feature,
    evident,
    listed,
    lookup_fields,
    lookup_key,
    lookup_shape,
    lookup_traits,
    mistake,
    pooled_among_others,
    uncovered,
    with_contiguous_bags,
)
from tiletune.kernels.tensors import NOT_PLAIN, PLAIN_TYPES

_SCHEMA = (
    "(Tensor[] weights, Tensor[] indices, Tensor[] offsets, Tensor[] per_sample_weights, int[] tables, str[] modes,"
    " int[] paddings, bool include_last_offset, bool sparse)"
)

_layouts = Layouts()


def as_call(
    inputs: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    offsets: Tensor | Sequence[Tensor] | None = None,
    *,
    per_sample_weights: Tensor | Sequence[Tensor] | None = None,
    tables: Sequence[int] | None = None,
    modes: str | Sequence[str] = "sum",
    paddings: Sequence[int] | None = None,
    include_last_offset: bool = False,
    sparse: bool = False,
) -> CollectionCall:
    own = listed(weights)
    bags = lookup_fields(inputs, offsets, per_sample_weights, tables, modes, paddings, include_last_offset, len(own))
    return CollectionCall._make([own, *bags, bool(sparse)])


def in_torch(*args: Any, **kwargs: Any) -> Tensor:
    """embedding_bag for each feature, with the results side by side. See docs/embedding_collection.md."""
    return fallback(as_call(*args, **kwargs))


def bind(*args: Any, **kwargs: Any) -> CollectionCall | str:
    call = as_call(*args, **kwargs)
    if not set(map(type, call.weights + call.indices + call.offsets + call.per_sample_weights)).issubset(PLAIN_TYPES):
        return NOT_PLAIN
    if call.sparse and is_followed() and any(table.requires_grad for table in call.weights):
        return "our sparse gradient cannot be traced"
    return with_contiguous_bags(call)


ENTRIES = {"embedding_collection": TorchFunction(bind, in_torch)}


def signature(call: CollectionCall) -> tuple:
    weights, indices, offsets, scales = call[:4]
    layout = _layouts.of((offsets or indices) + weights, indices + scales if offsets else scales)
    bags = bags_of(call) if indices and call.tables and (offsets or indices)[0].ndim else 0
    return layout, len(weights), len(offsets), math.gcd(16, *map(Tensor.data_ptr, weights)), lookup_key(call, bags)


def _mistake(call: CollectionCall) -> str | None:
    if problem := mistake(call, call.weights):
        return problem
    if not all(NONE <= each.padding < call.weights[each.table].shape[0] for each in features_of(call)):
        return "a padding index is neither -1 nor a row of its table"
    return None


def refusal(call: CollectionCall) -> str | None:
    if len({each.device for tensors in call[:4] for each in tensors}) > 1:
        return "the tensors are on different devices"
    return _mistake(call) or uncovered(call, call.weights)


def shape(call: CollectionCall) -> dict[str, Value]:
    return lookup_shape(call, call.weights)


def traits(call: CollectionCall) -> dict[str, Value]:
    return lookup_traits(call, call.weights)


def check(call: CollectionCall) -> None:
    if is_joined(call) and (call.offsets[0][0] != 0 or (call.offsets[0].diff() < 0).any()):
        raise RuntimeError("embedding_collection: offsets must start at 0 and rise")
    for feature in each_feature(call, call.weights) if bags_of(call) else ():
        table_check(feature)


def fallback(call: CollectionCall) -> Tensor:
    if problem := _mistake(call):
        raise InputError(f"embedding_collection: {problem}.")
    if call.indices[0].is_cpu and not is_followed():  # PyTorch would see only each feature's part of the offsets
        check(call)
    split = can_split(call)
    features = [each._replace(sparse=call.sparse) for each in each_feature(call, call.weights, split)]
    if split:
        return torch.cat(list(map(_pooled, features)), 1)
    pairs = zip(features, features_of(call), strict=True)
    return torch.cat([pooled_among_others(_pooled, each, own.place, call) for each, own in pairs], 1)


def _pooled(feature: BagCall) -> Tensor:
    if feature.per_sample_weights is None:
        return table_in_torch(feature)
    scales = feature.per_sample_weights.to(feature.weight.dtype)
    total = table_in_torch(feature._replace(per_sample_weights=scales, mode="sum"))
    return total if feature.mode == "sum" else total / bag_sizes(feature)[:, None]  # PyTorch has no weighted mean


def arguments(call: CollectionCall) -> tuple[str, tuple, dict[str, Any]]:
    keywords = {name: getattr(call, name) for name in call._fields[3:]}
    return "embedding_collection", (call.indices, call.weights, call.offsets), keywords


def empty_result(call: CollectionCall) -> Tensor:
    width = sum(call.weights[feature.table].shape[1] for feature in features_of(call))
    return call.weights[0].new_empty((bags_of(call), width))


def read_by_backward(needed: CollectionCall) -> tuple[str, ...]:
    for_scales = any(needed.per_sample_weights[at] for at in sources_of(needed) if needed.per_sample_weights)
    return ("indices", "offsets", *["per_sample_weights"] * any(needed.weights), *["weights"] * for_scales)


def backward(
    call: CollectionCall, grads: Sequence[Tensor], needed: CollectionCall, saved: Sequence[Tensor]
) -> dict[str, Any]:
    if call.sparse and is_joined(call) and any(needed.weights):
        return _sparse_of_joined(call, grads[0], needed)
    return tuned_gradients(call, needed, grads[0])


def _sparse_of_joined(call: CollectionCall, grad: Tensor, needed: CollectionCall) -> dict[str, Any]:
    """A sparse gradient's size is its feature's number of indices, so this waits for the GPU."""
    features = each_feature(call, call.weights)
    lists = [[each[at] for each in features if each[at] is not None] for at in (1, 2, 3)]
    own = zip(*(each[:3] for each in features_of(call)), strict=True)
    apart = CollectionCall._make([call.weights, *lists, *own, True, True])
    of_tables = tuned_gradients(apart, needed._replace(per_sample_weights=[]), grad)
    return tuned_gradients(call, needed._replace(weights=[False] * len(call.weights)), grad) | of_tables


FRONTEND = Frontend(
    CollectionCall,
    ENTRIES,
    refusal,
    shape,
    fallback,
    empty_result,
    signature=signature,
    laid_out=with_contiguous_bags,
    traits=traits,
    evident=evident,
    check=check,
    arguments=arguments,
    schema=_SCHEMA,
    backward=backward,
    read_by_backward=read_by_backward,
)
