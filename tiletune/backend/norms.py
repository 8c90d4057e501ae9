"""Recognises RMSNorm and LayerNorm along the last dimension, from the operations that they are made of."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from space.compat.inductor import aten, specialize_float
from tiletune.backend.nodes import (
    ADD,
    MUL,
    argument,
    both_orders,
    example,
    is_call,
    is_tensor,
    same,
    same_rows,
    source,
    sources,
)

# As Dynamo's graph has them. A string is a method.
_POWERS, _SUMS, _MEANS = (torch.pow, operator.pow, "pow"), (torch.add, operator.add, "add"), (torch.mean, "mean")


class Norm(NamedTuple):
    """As fused_linear's call names them."""

    input: Node
    norm: str
    eps: float
    norm_weight: Node | None = None
    norm_bias: Node | None = None
    norm_offset: float = 0.0


def specialize_eps(module: GraphModule) -> None:
    """In Dynamo's graph. With `dynamic=True` it would become a tensor, and a folded norm needs a number."""
    for root in module.graph.nodes:
        if root.target in (torch.rsqrt, "rsqrt") or (root.target in _POWERS and root.args[1:] == (-0.5,)):
            for total in (each for each in root.all_input_nodes if each.target in _SUMS):
                if any(term.target in _MEANS for term in total.all_input_nodes):
                    for term in total.all_input_nodes:
                        specialize_float(term)


def norm_before(node: Node, dtype: torch.dtype) -> Norm | None:
    """The norm whose result is `node`, if its input has that type."""
    node = source(node, dtype)
    for scaled, bias in both_orders(node) if is_call(node, *ADD) else ():
        if _is_vector(bias, node) and (norm := _scaled(scaled, dtype)) and norm.norm == "layer":
            return norm._replace(norm_bias=_as_stored(bias, dtype))
    return _scaled(node, dtype)


def _scaled(node: Any, dtype: torch.dtype) -> Norm | None:
    node = source(node, dtype)
    for normalised, weight in both_orders(node) if is_call(node, *MUL) else ():
        if _is_vector(weight, node) and (norm := _normalised(normalised, dtype)) and same_rows(norm.input, node):
            inner, offset = _plus_number(source(weight, dtype)) or (weight, 0.0)
            if not _is_vector(inner, node):
                inner, offset = weight, 0.0
            return norm._replace(norm_weight=_as_stored(inner, dtype), norm_offset=offset)
    return _normalised(node, dtype)


def _normalised(node: Any, dtype: torch.dtype) -> Norm | None:
    node = source(node, dtype)
    for rows, factor in both_orders(node) if is_call(node, *MUL) else ():
        rows, factor = source(rows, dtype), source(factor, dtype)
        is_root = is_call(factor, aten.rsqrt.default) or (
            is_call(factor, aten.pow.Tensor_Scalar) and factor.args[1] == -0.5
        )
        if not (is_root and is_tensor(rows) and same_rows(rows, node)):
            continue
        spread, eps = _plus_number(source(factor.args[0], dtype)) or (factor.args[0], 0.0)
        kind, x = _rms(rows, source(spread, dtype), dtype) or _layer(rows, source(spread, dtype), dtype) or ("", None)
        if kind and (typed := [each for each in sources(x, dtype) if example(each).dtype == dtype]):
            return Norm(typed[-1], kind, eps)
    return None


def _rms(rows: Node, spread: Node, dtype: torch.dtype) -> tuple[str, Node] | None:
    if not (is_call(spread, aten.mean.dim) and _along_rows(spread, argument(spread, 2, "keepdim"))):
        return None
    square = source(spread.args[0], dtype)
    if is_call(square, aten.pow.Tensor_Scalar) and square.args[1] == 2:
        factors = square.args[:1]
    else:
        factors = square.args if is_call(square, *MUL) else ()
    return ("rms", factors[0]) if {source(each, dtype) for each in factors} == {rows} else None


def _layer(centred: Node, variance: Node, dtype: torch.dtype) -> tuple[str, Node] | None:
    if not (is_call(centred, aten.sub.Tensor) and is_call(variance, operator.getitem) and variance.args[1] == 0):
        return None
    moments, mean = variance.args[0], source(centred.args[1], dtype)
    if not (is_call(moments, aten.var_mean.correction) and is_call(mean, operator.getitem)):
        return None
    assert isinstance(moments, Node)
    whole = moments.kwargs.get("correction") == 0 and _along_rows(moments, moments.kwargs.get("keepdim"))
    of_rows = mean.args == (moments, 1) and source(moments.args[0], dtype) is source(centred.args[0], dtype)
    return ("layer", moments.args[0]) if whole and of_rows else None


def _along_rows(reduction: Node, keepdim: Any) -> bool:
    last = example(reduction.args[0]).ndim - 1
    return bool(keepdim) and list(argument(reduction, 1, "dim") or ()) in ([-1], [last])


def _plus_number(node: Any) -> tuple[Node, float] | None:
    pairs = both_orders(node) if is_call(node, *ADD) else ()
    return next(((other, float(number)) for other, number in pairs if type(number) in (int, float)), None)


def _is_vector(node: Any, like: Node) -> bool:
    """With one value for each of the other's columns."""
    return is_tensor(node) and example(node).is_floating_point() and same(example(node).shape, example(like).shape[-1:])


def _as_stored(vector: Node, dtype: torch.dtype) -> Node:
    """Before any conversion, which would take a launch of its own."""
    return [each for each in sources(vector, dtype) if example(each).ndim == 1][-1]
