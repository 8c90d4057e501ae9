"""Recognises a rotary embedding: `x * cos + rotate_half(x) * sin`, over all of a head's columns or its first ones."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from space.compat.inductor import aten
from tiletune.backend.nodes import (
    ADD,
    MUL,
    argument,
    both_orders,
    example,
    is_call,
    is_static,
    is_tensor,
    same,
    sources,
)
from tiletune.backend.rewriter import Rewriter

_SWAP = [0, 2, 1, 3]  # the heads and the tokens
_SPLITS = aten.split.Tensor, aten.split_with_sizes.default


class Rotation(NamedTuple):
    x: Node
    cos: Node
    sin: Node


class _Columns(NamedTuple):
    """A part of a tensor's last dimension."""

    of: Node | None
    start: int
    end: int


def find_rotation(rewriter: Rewriter, node: Node, dtype: torch.dtype) -> Rotation | None:
    """The one that gives `node`. Its x has the node's sizes and that type, and its angles have four dimensions."""
    node = _copies(node, dtype)[-1]
    if example(node).ndim != 4 or not is_static(example(node).shape[3]):
        return None
    if is_call(node, aten.permute.default) and node.args[1] == _SWAP:
        inner = find_rotation(rewriter, node.args[0], dtype)
        return inner and Rotation._make(rewriter.add(aten.permute.default, each, _SWAP) for each in inner)
    turned, rest = _joined(node, dtype) or (node, None)
    if not (found := _turned(turned, dtype)):
        return None
    part, cos, sin = found
    end = part.start + int(example(node).shape[3])
    if rest is not None and _columns(rest, dtype) != (part.of, part.end, end):
        return None
    x = rewriter.add(aten.slice.Tensor, part.of, 3, part.start, end)
    fits = same(example(x).shape, example(node).shape)
    return Rotation(x, rewriter.with_dims(cos, 4), rewriter.with_dims(sin, 4)) if fits else None


def _turned(node: Node, dtype: torch.dtype) -> tuple[_Columns, Node, Node] | None:
    """x, cos and sin, if all of the node's columns are rotated."""
    if not is_call(node, *ADD):
        return None
    for straight, crossed in both_orders(node):
        for x, cos in _factors(straight, dtype):
            of, start, end = whole = _columns(x, dtype)
            middle = (start + end) // 2
            for swapped, sin in _factors(crossed, dtype):
                halves = _joined(_copies(swapped, dtype)[-1], dtype)
                if of is None or (end - start) % 2 or not (halves and is_call(halves[0], aten.neg.default)):
                    continue
                second, first = _columns(halves[0].args[0], dtype), _columns(halves[1], dtype)
                if (first, second) == ((of, start, middle), (of, middle, end)) and example(of).ndim == 4:
                    return whole, cos, sin
    return None


def _factors(node: Any, dtype: torch.dtype) -> list[tuple[Node, Node]]:
    """Of a product of two tensors with the same, fixed number of columns, in both orders."""
    if not (is_tensor(node) and is_call(node := _copies(node, dtype)[-1], *MUL) and all(map(is_tensor, node.args))):
        return []
    first, second = (example(each).shape[-1:] for each in node.args)
    return both_orders(node) if first and same(first, second) and is_static(*first) else []


def _joined(node: Node, dtype: torch.dtype) -> tuple[Node, Node] | None:
    """The two tensors whose columns it puts side by side."""
    if not (is_call(node, aten.cat.default) and len(node.args[0]) == 2 and _is_last(argument(node, 1, "dim", 0), node)):
        return None
    first, second = (_copies(each, dtype)[-1] for each in node.args[0])
    return (first, second) if is_static(example(first).shape[-1], example(second).shape[-1]) else None


def _columns(node: Node, dtype: torch.dtype) -> _Columns:
    """What the node is a part of, through any slices and splits. `of` is None unless that has the given type."""
    copies, width = _copies(node, dtype), int(example(node).shape[-1])
    whole, start = _cut(copies[-1]) or (None, 0)
    if whole is None:
        return _Columns(next((each for each in reversed(copies) if example(each).dtype == dtype), None), 0, width)
    outer = _columns(whole, dtype)
    return _Columns(outer.of, outer.start + start, outer.start + start + width)


def _cut(node: Node) -> tuple[Node, int] | None:
    """The tensor of which it has some adjacent columns, and the first of those."""
    if is_call(node, aten.slice.Tensor) and _is_last(argument(node, 1, "dim", 0), node):
        start, width = argument(node, 2, "start") or 0, example(node.args[0]).shape[-1]
        if argument(node, 4, "step", 1) == 1 and isinstance(start, int) and is_static(width):
            return node.args[0], slice(start, None).indices(int(width))[0]
    if is_call(node, operator.getitem) and is_call(split := node.args[0], *_SPLITS):
        widths = [each.shape[-1] for each in example(split)]
        if _is_last(argument(split, 2, "dim", 0), node) and is_static(*widths):
            return split.args[0], int(sum(widths[: node.args[1]]))
    return None


def _copies(node: Node, dtype: torch.dtype) -> list[Node]:
    """The node, and each earlier one with its sizes and values."""
    return [each for each in sources(node, dtype) if same(example(each).shape, example(node).shape)]


def _is_last(dim: int, node: Node) -> bool:
    return dim in (-1, example(node).ndim - 1)
