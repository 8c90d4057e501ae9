"""The gradients of embedding_bag, embedding_bags and embedding_collection, by embedding_backward."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from functools import cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from space.compat.torch_internals import has_storage
from space.compat.tracing import is_followed
from space.select.environment import current_mode
from tiletune.kernels.embedding_collection.layout import NONE, CollectionCall, features_of, is_joined
from tiletune.kernels.tensors import FLOAT_TYPES, is_plain

_as_sparse = torch.ops.aten.embedding_sparse_backward.default  # it copies nothing


@cache
def _backward() -> Callable[..., None]:
    """As users call it, since overrides and decisions are the dispatcher's."""
    return pkgutil.resolve_name("tiletune:embedding_backward")


def is_tuned(grad: Tensor) -> bool:
    """Whether a function that has PyTorch's backward kernels to fall back on should use ours.

    Gradients are enabled for a gradient of the gradient. Strict mode asks for a schedule of the forward pass only.
    """
    if torch.is_grad_enabled() or is_followed() or current_mode() in ("strict", "off"):
        return False
    return is_plain(grad) and has_storage(grad) and grad.dtype in FLOAT_TYPES


def tuned_gradients(call: CollectionCall, needed: CollectionCall, grad: Tensor) -> dict[str, Any]:
    """Only the tensors that a gradient depends on are read, and the others may be Specs. A sparse one needs lists."""
    found, features, grad = dict[str, Any](), features_of(call), grad.resolve_neg()
    if any(kept := [needed.weights[each.table] for each in features]):
        own, numbers, part = _only(call, kept, grad)
        by_table = dict(zip(numbers, (_sparse if call.sparse else _dense)(own, part), strict=True))
        found["weights"] = list(map(by_table.get, range(len(call.weights))))
    if needed.per_sample_weights and any(kept := [needed.per_sample_weights[each.source] for each in features]):
        own, _, part = _only(call, kept, grad)
        sources = dict.fromkeys(each.source for each in compress(features, kept))
        by_source = dict(zip(sources, _of_scales(own, part), strict=True))
        found["per_sample_weights"] = list(map(by_source.get, range(len(call.indices))))
    return found


def _only(call: CollectionCall, kept: list[bool], grad: Tensor) -> tuple[CollectionCall, list[int], Tensor]:
    """The call with only these features and their tables, the numbers that those had, and their part of `grad`."""
    if not all(kept):
        parts = grad.split([call.weights[each.table].shape[1] for each in features_of(call)], 1)
        grad = torch.cat(list(compress(parts, kept)), 1)
    flags = iter(kept)
    used = [table != NONE and next(flags) for table in call.tables]
    numbers = {table: at for at, table in enumerate(dict.fromkeys(compress(call.tables, used)))}
    tables = [numbers[table] if use else NONE for table, use in zip(call.tables, used, strict=True)]
    call = call._replace(weights=[call.weights[table] for table in numbers], tables=tables)
    if not is_joined(call) and not all(used):
        call = CollectionCall._make([call.weights, *(list(compress(each, used)) for each in call[1:7]), *call[7:]])
    return call, list(numbers), grad


def _dense(call: CollectionCall, grad: Tensor) -> list[Tensor]:
    targets = [grad.new_zeros(table.shape, dtype=_dtype(table)) for table in call.weights]
    _run(call, grad, targets, "dense")
    return targets


def _sparse(call: CollectionCall, grad: Tensor) -> list[Tensor]:
    """Each feature has a target of its own, all of whose rows are written unless some lookups are skipped."""
    new = grad.new_zeros if call.include_last_offset or set(call.paddings) != {NONE} else grad.new_empty
    tables, found = [call.weights[table] for table in call.tables], dict[int, Tensor]()
    values = [new((i.numel(), t.shape[1]), dtype=_dtype(t)) for i, t in zip(call.indices, tables, strict=True)]
    _run(call._replace(tables=range(len(tables))), grad, values, "sparse")
    for number, table, indices, rows in zip(call.tables, tables, call.indices, values, strict=True):
        if call.include_last_offset:  # the indices after the last offset may be anything
            indices = indices.long().clamp(0, table.shape[0] - 1)
        own = _as_sparse(rows, indices, table.shape[0], -1, False)
        found[number] = found[number] + own if number in found else own
    return list(found.values())


def _of_scales(call: CollectionCall, grad: Tensor) -> list[Tensor]:
    targets = [grad.new_zeros(each.shape, dtype=_dtype(each)) for each in call.per_sample_weights]
    _run(call._replace(per_sample_weights=[]), grad, targets, "per_sample_weights", weights=call.weights)
    return targets


def _dtype(tensor: Any) -> torch.dtype:
    """Of a tensor or its Spec."""
    return getattr(torch, tensor.dtype) if isinstance(tensor.dtype, str) else tensor.dtype


def _run(call: CollectionCall, grad: Tensor, targets: list[Tensor], update: str, **more: Any) -> None:
    _backward()(
        grad, targets, call.indices, call.offsets, update=update, per_sample_weights=call.per_sample_weights,
        tables=call.tables, modes=call.modes, paddings=call.paddings, include_last_offset=call.include_last_offset,
        **more,
    )  # fmt: skip
