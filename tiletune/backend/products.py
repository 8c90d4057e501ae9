"""Joins the products that share an input, and folds their neighbours in, as calls of fused_linear.

Calls of quant_linear are matched in the same way, and become calls of fused_quant_linear.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from space.compat.inductor import aten, is_known, size_at
from tiletune.backend.activations import activation_after
from tiletune.backend.nodes import (
    ADD,
    MUL,
    ancestors,
    argument,
    both_orders,
    consumers,
    example,
    first_result,
    in_type,
    is_call,
    is_static,
    is_tensor,
    only_consumer,
    same,
    same_rows,
    source,
)
from tiletune.backend.norms import norm_before
from tiletune.backend.rewriter import Rewriter, custom_op
from tiletune.kernels.fused_linear.layout import FEW_ROWS, MOST_WEIGHTS, FusedCall
from tiletune.kernels.fused_quant_linear.layout import FusedQuantCall
from tiletune.kernels.quant_linear.layout import QuantCall
from tiletune.kernels.tensors import FLOAT_TYPES

_SHORTEST = 8  # a shorter sum is nearly elementwise, and Inductor may fuse it
_UNTUNED = f"with over {FEW_ROWS} rows, the products stay calls of quant_linear until the joined one is tuned"


@dataclass(eq=False)
class Product:
    """One weight's product, with as many of the steps after it as have been found."""

    nodes: list[Node]  # the graph's products that it stands for
    weights: list[Node]  # each [n, k], or packed bytes. Two, with a gate
    biases: list[Node]
    result: Node
    activation: str = "none"
    residual: Node | None = None
    plain: Product | None = None  # the same without its activation

    @property
    def kind(self) -> tuple:
        """Equal for those that one launch can compute."""
        if len(self.weights) > 1:
            return (self.result,)
        return self.activation, bool(self.biases), _is_transposed(self.weights[0])


def rewrite_products(rewriter: Rewriter) -> None:
    found = [*filter(_is_linear, rewriter.find(aten.mm.default, aten.addmm.default))]
    found += [node for node in rewriter.find(custom_op("quant_linear")) if _may_fold(rewriter, node)]
    sharing: dict[tuple, list[Node]] = defaultdict(list)
    for node in found:
        dtype = example(rows := _input_of(node)).dtype
        sharing[source(rows, dtype), dtype, _is_quantized(node)].append(node)
    for nodes in sharing.values():
        while nodes:
            nodes = _rewrite_first_launch(rewriter, nodes)


def _is_linear(node: Node) -> bool:
    """With a dense weight of fixed sizes, and a bias for each column if any."""
    *bias, rows, weight = map(example, node.args)
    if not (weight.dtype in FLOAT_TYPES and is_static(*weight.shape, *weight.stride()) and is_known(rows.shape[0])):
        return False
    plain = all(value == 1 for value in node.kwargs.values()) and all(same(b.shape, weight.shape[1:]) for b in bias)
    return (
        plain
        and min(weight.shape) > 0
        and weight.shape[0] >= _SHORTEST
        and 1 in weight.stride()
        and same(rows.stride()[1:], [1])
    )


def _may_fold(rewriter: Rewriter, node: Node) -> bool:
    """A call of quant_linear, with a weight of fixed sizes. One that is overridden stays as it is."""
    call = QuantCall._make(node.args)
    rows, packed = example(call.input), example(call.packed)
    fixed = type(call.n) is int and is_static(rows.shape[-1], *packed.shape) and rows.dtype in FLOAT_TYPES
    return bool(fixed and first_result(node) and rewriter.may_simplify("quant_linear", call))


def _is_quantized(node: Node) -> bool:
    return node.target is custom_op("quant_linear")


def _input_of(node: Node) -> Any:
    return node.args[0 if _is_quantized(node) else -2]


def _rewrite_first_launch(rewriter: Rewriter, nodes: Sequence[Node]) -> list[Node]:
    """Of products that share an input. Gives those that are left, which are looked at again in the changed graph."""
    rewriter.work_at(nodes[0])
    rows, quantized = _input_of(nodes[0]), _is_quantized(nodes[0])
    dtype, few = example(rows).dtype, size_at(math.prod(example(rows).shape[:-1]), {}) <= FEW_ROWS
    products = [product for node in nodes for product in _products_of(rewriter, node, dtype)]
    launch = _first_launch([_in_type(product, dtype) for product in _with_gates(products, dtype)])
    if few and len(launch) == 1:  # with many rows, Inductor adds a residual for free in the next norm's pass
        launch = [_with_residual(launch[0], dtype)]
    first, taken = launch[0], {node for product in launch for node in product.nodes}
    left, weights = [node for node in nodes if node not in taken], [w for each in launch for w in each.weights]
    # A norm that something else needs stays in the graph, so folding it would save nothing.
    norm = norm_before(rows, dtype) if few and consumers(source(rows, dtype), dtype) <= set(nodes) else None
    is_lone = len(weights) == 1 and first.activation == "none"
    if is_lone and (not few or (quantized and not (norm or first.biases or first.residual))):
        return left  # there is nothing to fold, so it is matmul's or stays quant_linear's
    steps: dict[str, Any] = norm._asdict() if norm else {}
    steps["input"] = _as_rows(rewriter, norm.input if norm else rows)
    if quantized:
        steps["formats"] = " ".join(QuantCall._make(node.args).format for each in launch for node in each.nodes)
    call = (FusedQuantCall if quantized else FusedCall)(
        **steps,
        weights=weights,
        biases=[bias for product in launch for bias in product.biases],
        activation=first.activation,
        gated=len(first.weights) > 1,
        residual=first.residual and _as_rows(rewriter, first.residual),
    )
    rewriter.offered |= taken
    name, unless_tuned = ("fused_quant_linear", None if few else _UNTUNED) if quantized else ("fused_linear", None)
    results = rewriter.offer(name, call, [product.result for product in launch], unless_tuned)
    for product, result in zip(launch, results, strict=False):
        rewriter.replace(product.result, result, keep_strides=True)  # a transposed residual gives a sum its layout
    return left


def _products_of(rewriter: Rewriter, node: Node, dtype: torch.dtype) -> list[Product]:
    """One, or two where the model has joined a gate's weight with the other."""
    whole = _bare(rewriter, node)
    bias = None if whole.biases else _added(whole.result, dtype)
    if bias and same(example(bias[0]).shape, example(whole.result).shape[-1:]):
        whole = replace(whole, biases=[bias[0]], result=bias[1])
    halves = [] if _is_quantized(node) else [_activated(each, dtype) for each in _halves(rewriter, whole, dtype)]
    return halves if len(_with_gates(halves, dtype)) == 1 else [_activated(whole, dtype)]


def _bare(rewriter: Rewriter, node: Node) -> Product:
    if _is_quantized(node):
        return Product([node], [QuantCall._make(node.args).packed], [], first_result(node) or node)
    *biases, _, right = node.args
    is_permuted = is_call(right, aten.permute.default) and list(right.args[1]) == [1, 0]
    weight = right.args[0] if is_permuted else rewriter.add(aten.permute.default, right, [1, 0])
    return Product([node], [weight], list(biases), node)


def _halves(rewriter: Rewriter, whole: Product, dtype: torch.dtype) -> Iterator[Product]:
    split, half = only_consumer(whole.result, dtype), example(whole.weights[0]).shape[0] // 2
    if not (split and is_call(split, aten.split.Tensor, aten.split_with_sizes.default)):
        return
    items = sorted((user for user in split.users if user.target is operator.getitem), key=lambda user: user.args[1])
    along_rows = argument(split, 2, "dim", 0) in (-1, example(split.args[0]).ndim - 1)
    if along_rows and split.args[1] in (half, [half, half]) and [item.args[1] for item in items] == [0, 1]:
        for start, item in zip((0, half), items, strict=True):
            parts = [
                rewriter.add(aten.slice.Tensor, each, 0, start, start + half)
                for each in (*whole.weights, *whole.biases)
            ]
            yield Product(whole.nodes, parts[:1], parts[1:], item)


def _activated(product: Product, dtype: torch.dtype) -> Product:
    found = activation_after(product.result, dtype)
    return replace(product, activation=found[0], result=found[1], plain=product) if found else product


def _in_type(product: Product, dtype: torch.dtype) -> Product:
    """Without its activation, if the graph wants that in another type."""
    result = in_type(product.result, dtype)
    return replace(product, result=result) if result else product.plain or product


def _with_gates(products: Sequence[Product], dtype: torch.dtype) -> list[Product]:
    """Each pair whose results are only multiplied with each other becomes one."""
    left, joined = list(products), []
    while left:
        product = left.pop(0)
        other = next((each for each in left if _gated(product, each, dtype) or _gated(each, product, dtype)), None)
        if other:
            left.remove(other)
            product = _gated(product, other, dtype) or _gated(other, product, dtype) or product
        joined.append(product)
    return joined


def _gated(gate: Product, other: Product, dtype: torch.dtype) -> Product | None:
    both = only_consumer(gate.result, dtype)
    if not (both and is_call(both, *MUL) and only_consumer(other.result, dtype) is both):
        return None
    alike = other.kind == replace(gate, activation="none").kind and same_rows(gate.result, other.result)
    if not (alike and same_rows(both, gate.result) and (result := in_type(both, dtype))):
        return None
    joined = gate.nodes + other.nodes, gate.weights + other.weights, gate.biases + other.biases
    return Product(*joined, result, gate.activation)


def _with_residual(product: Product, dtype: torch.dtype) -> Product:
    added = _added(product.result, dtype)
    return replace(product, residual=added[0], result=added[1]) if added and same_rows(*added) else product


def _added(node: Node, dtype: torch.dtype) -> tuple[Node, Node] | None:
    """A tensor of that type whose addition is all that becomes of the node, and the sum."""
    total = only_consumer(node, dtype)
    if not (total and is_call(total, *ADD) and same_rows(total, node) and (result := in_type(total, dtype))):
        return None
    for ours, other in both_orders(total):
        if source(ours, dtype) is source(node, dtype) is not source(other, dtype) and is_tensor(other):
            return (other, result) if example(other).dtype == dtype else None
    return None


def _first_launch(products: Sequence[Product]) -> list[Product]:
    """The first product, and those of its kind that do not need a result of the launch."""
    launch = [products[0]]
    for product in products[1:]:
        if product.kind == launch[0].kind and len(launch) < MOST_WEIGHTS:
            needed = ancestors([*product.weights, *product.biases])
            launch += [product] * needed.isdisjoint(other.nodes[0] for other in launch)
    return launch


def _as_rows(rewriter: Rewriter, node: Any) -> Node:
    if not example(node).is_contiguous():
        node = rewriter.add(aten.clone.default, node, memory_format=torch.contiguous_format)
    return (
        node
        if example(node).ndim == 2
        else rewriter.add(aten.reshape.default, node, [-1, int(example(node).shape[-1])])
    )


def _is_transposed(weight: Node) -> bool:
    return example(weight).stride(-1) != 1
