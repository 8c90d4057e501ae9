"""Takes a 1 x 1 convolution with channels last as a product, with its batch norm, residual and activation folded in."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from space.compat.inductor import aten, is_known
from tiletune.backend.activations import activation_after
from tiletune.backend.nodes import (
    ADD,
    CONVERT,
    MUL,
    ancestors,
    consumers,
    example,
    in_type,
    is_call,
    is_static,
    is_tensor,
    only_consumer,
    same,
    source,
)
from tiletune.backend.rewriter import Rewriter
from tiletune.kernels.fused_linear.layout import FusedCall

_UNTUNED = "at this size, PyTorch's convolutions run until ours is tuned and measures faster"


@dataclass(frozen=True)
class _Steps:
    """Those after a convolution that have been found. Its sums are multiplied by `scale`, and `bias` is then added."""

    result: Node
    scale: Node | None = None
    bias: Node | None = None
    activation: str = "none"
    residual: Node | None = None


def rewrite_convolutions(rewriter: Rewriter) -> None:
    for node in filter(_is_product, rewriter.find(aten.convolution.default)):
        _rewrite(rewriter, node)


def _is_product(node: Node) -> bool:
    x, weight, _, stride, padding, _, transposed, _, groups = map(example, node.args)
    plain = x.ndim == 4 and set(stride) == {1} and set(padding) == {0} and not transposed and groups == 1
    fixed = is_static(*weight.shape) and same(weight.shape[2:], [1, 1]) and min(weight.shape[:2]) > 1
    return plain and fixed and is_known(x.numel()) and x.dtype.itemsize == 2 and same(x.stride()[1:2], [1])


def _rewrite(rewriter: Rewriter, node: Any) -> None:
    rewriter.work_at(node)
    x, weight, bias = node.args[:3]
    dtype, (n, k) = example(x).dtype, map(int, example(weight).shape[:2])
    steps = _Steps(node, bias=bias)
    while further := _per_channel_step(rewriter, steps, node):
        steps = further
    steps = _with_residual(steps, node) or steps
    if not steps.residual and (found := activation_after(steps.result, dtype)):
        steps = replace(steps, activation=found[0], result=found[1])
    result = in_type(steps.result, dtype)
    if result is None or steps.result is node or not same(example(result).shape, example(node).shape):
        return
    if all(torch.Tag.pointwise in getattr(after.target, "tags", ()) for after in consumers(result, dtype)):
        return  # Inductor needs a pass for those steps anyway, and does these in it for free

    scale, bias = steps.scale, steps.bias
    if scale or (bias and example(bias).dtype != dtype):  # these two come together, and may then be in f32
        filled = partial(rewriter.add, aten.full.default, [n], dtype=torch.float32, device=example(x).device)
        scale, bias = scale or filled(1.0), bias or filled(0.0)
    call = FusedCall(
        _as_rows(rewriter, x),
        [rewriter.add(aten.reshape.default, weight, [n, k])],
        [bias] if bias else [],
        activation=steps.activation,
        residual=steps.residual and _as_rows(rewriter, steps.residual),
        scale=scale,
        residual_first=bool(steps.residual),
    )
    for ours in rewriter.offer("fused_linear", call, [node, result], _UNTUNED):
        rewriter.replace(result, rewriter.add(aten.permute.default, ours, [0, 3, 1, 2]), keep_strides=True)
        rewriter.leaves_small_kernels = True  # those that compute each scale and bias


def _as_rows(rewriter: Rewriter, images: Node) -> Node:
    last = rewriter.add(aten.permute.default, images, [0, 2, 3, 1])
    dense = example(last).is_contiguous()
    return last if dense else rewriter.add(aten.clone.default, last, memory_format=torch.contiguous_format)


def _other_operand(steps: _Steps, convolution: Node, *targets: Any) -> tuple[Node, Node] | None:
    """If all that becomes of the result is such an operation with an independent tensor: that tensor, and its node."""
    dtype = example(convolution).dtype
    step: Any = only_consumer(steps.result, dtype)
    if not (is_call(step, *targets) and same(example(step).shape, example(convolution).shape)):
        return None
    orders = [step.args[:2]] if step.target is aten.sub.Tensor else [step.args[:2], step.args[1::-1]]
    for ours, other in orders:
        is_ours = source(ours, dtype) is source(steps.result, dtype) and same(example(ours).shape, example(step).shape)
        if is_ours and is_tensor(other) and convolution not in ancestors([other]):
            return (other, step) if example(step).dtype in (dtype, torch.float32) else None
    return None


def _per_channel_step(rewriter: Rewriter, steps: _Steps, convolution: Node) -> _Steps | None:
    if not (found := _other_operand(steps, convolution, *ADD, *MUL, aten.sub.Tensor)):
        return None
    (other, step), n = found, int(example(convolution).shape[1])
    if not same([1, 1, 1, *example(other).shape][-4:], [1, n, 1, 1]):
        return None
    values = rewriter.add(CONVERT, rewriter.add(aten.reshape.default, other, [n]), torch.float32)
    if step.target in MUL:
        scale = rewriter.add(aten.mul.Tensor, steps.scale, values) if steps.scale else values
        return _Steps(step, scale, steps.bias and rewriter.add(aten.mul.Tensor, steps.bias, values))
    if step.target is aten.sub.Tensor:
        values = rewriter.add(aten.neg.default, values)
    return _Steps(step, steps.scale, rewriter.add(aten.add.Tensor, steps.bias, values) if steps.bias else values)


def _with_residual(steps: _Steps, convolution: Node) -> _Steps | None:
    """With the ReLU after it, as a ResNet has it."""
    if not (found := _other_operand(steps, convolution, *ADD)):
        return None
    (other, total), like = found, example(convolution)
    activated = activation_after(total, like.dtype)
    fits = same(example(other).shape, like.shape) and example(other).dtype == like.dtype
    if fits and activated and activated[0] == "relu":
        return replace(steps, result=activated[1], activation="relu", residual=other)
    return None
