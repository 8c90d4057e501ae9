"""Gives decoding's attention to our operator, and spares PyTorch's the copies and masks that it does not need.

Tracing turns a call into the operations of one of several back ends. So each call is marked before that, with a node
that keeps its arguments beside its result.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.nn import functional

from space.compat import inductor
from space.compat.inductor import aten
from tiletune.backend.cache_writes import fold_cache_write
from tiletune.backend.nodes import CONVERT, RESHAPES, ancestors, example, is_call, is_static, same
from tiletune.backend.rewriter import Rewriter, custom_op, note
from tiletune.kernels.attention.space import MOST_QUERIES, AttentionCall

_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_LARGEST_MASK = 1 << 28  # elements that are worked out at compile time


@torch.library.custom_op("tiletune::marked_attention", mutates_args=())
def _mark(
    result: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Tensor:
    return result.clone()


_mark.register_fake(lambda result, *_: result.new_empty_strided(result.shape, result.stride()))
_MARK = torch.ops.tiletune.marked_attention.default


def mark_calls(module: fx.GraphModule) -> None:
    """In Dynamo's graph."""
    for node in module.graph.find_nodes(op="call_function", target=functional.scaled_dot_product_attention):
        given = dict(zip(_ARGUMENTS, node.args, strict=False)) | node.kwargs
        tensors = [node, *map(given.get, _ARGUMENTS[:4])]
        examples = [each.meta.get("example_value") for each in tensors if each is not None]
        if not all(map(inductor.is_plain_example, examples)) or any(each.ndim != 4 for each in examples[:4]):
            continue
        width, scale, causal = examples[1].shape[3], given.get("scale"), given.get("is_causal", False)
        fixed = is_static(width) and not isinstance(scale, Node) and not isinstance(causal, Node)
        if fixed and width > 0 and given.get("dropout_p", 0) == 0 and not examples[0].requires_grad:
            with module.graph.inserting_after(node):
                scale = int(width) ** -0.5 if scale is None else float(scale)
                mark = module.graph.call_function(_MARK, (*tensors, scale, causal))
            mark.meta.update(node.meta)
            node.replace_all_uses_with(mark, partial(_is_not, mark))
    module.recompile()


def _is_not(mark: Node, user: Node) -> bool:
    return user is not mark


def rewrite_attention(rewriter: Rewriter) -> None:
    fixed_pattern = cache(_fixed_pattern)  # the layers share one mask
    for name in ("attention", "cached_attention"):  # so that the mask and the angles are stored once for all layers
        inductor.accept_any_strides(custom_op(name))
    for mark in rewriter.find(_MARK):
        rewriter.work_at(mark)
        original, *values = mark.args
        if _has_wider_mask(AttentionCall(*map(example, values)), example(mark).dtype):
            rewriter.replace(mark, original)
            continue
        given = AttentionCall(*(_as_pytorch_takes(rewriter, each, example(mark).dtype) for each in values))
        call = given
        if (key := _unrepeated(rewriter, call.key)) and (value := _unrepeated(rewriter, call.value)):
            call = (
                call._replace(key=key, value=value) if same(example(key).shape[:2], example(value).shape[:2]) else call
            )
        queries = int(size) if is_static(size := example(call.query).shape[2]) else None
        if queries and call.mask and not call.causal and (pattern := fixed_pattern(values[3], queries)):
            call = call._replace(mask=None, causal=pattern == "causal")
        if queries == 1 and fold_cache_write(rewriter, call, mark):
            continue
        ours = rewriter.offer("attention", call, [mark]) if queries and queries <= MOST_QUERIES else []
        rewriter.replace(mark, ours[0] if ours else _simpler(rewriter, given, call) or original)


def has_our_attention(rewriter: Rewriter) -> bool:
    folded = (node.args[0] is custom_op("cached_attention") for node in rewriter.find(inductor.ON_COPIES))
    return any(folded) or bool(rewriter.find(custom_op("attention")))


def _has_wider_mask(call: AttentionCall, dtype: torch.dtype) -> bool:
    """PyTorch rounds such a mask only under autocast, and the graph shows that only if it converted the query too."""
    return call.mask is not None and call.mask.dtype not in (torch.bool, dtype) and call.query.dtype == dtype


def _as_pytorch_takes(rewriter: Rewriter, node: Any, dtype: torch.dtype) -> Any:
    """With four dimensions, and converted as autocast does."""
    if not isinstance(node, Node):
        return node
    node = rewriter.with_dims(node, 4)
    converted = example(node).is_floating_point() and example(node).dtype != dtype
    return rewriter.add(CONVERT, node, dtype) if converted else node


def _unrepeated(rewriter: Rewriter, node: Any) -> Node | None:
    """The keys or values before each head was repeated for its group of queries."""
    result = example(node)
    while is_call(node, *RESHAPES, aten.clone.default):
        node = node.args[0]
    if not (is_call(node, aten.expand.default) and example(node).ndim == 5):
        return None
    batch, heads, group, keys, width = example(node).shape
    repeated = same(example(node.args[0]).shape, (batch, heads, 1, keys, width))
    if repeated and same(result.shape, (batch, heads * group, keys, width)):
        return rewriter.add(aten.select.int, node.args[0], 2, 0)
    return None


def _fixed_pattern(mask: Node, queries: int) -> str | None:
    """For a mask that depends on no input: "causal" or "full", if it is one of those."""
    steps, like = ancestors([mask]), example(mask)
    if not (all(map(_is_fixed, steps)) and like.ndim > 1 and like.numel() <= _LARGEST_MASK):
        return None
    values: dict[Node, Any] = {}
    with inductor.real_tensors():
        for node in filter(steps.__contains__, mask.graph.nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.get)
            values[node] = node.target(*args, **kwargs)
        shown = values[mask] if like.dtype is torch.bool else values[mask] == 0
        if like.dtype is not torch.bool and not (shown | (values[mask] <= torch.finfo(like.dtype).min)).all():
            return None
        triangle = shown.new_ones(queries, shown.shape[-1]).tril()
        return "full" if shown.all() else "causal" if (shown == triangle).all() else None


def _is_fixed(node: Node) -> bool:
    is_ours = getattr(node.target, "namespace", None) in ("aten", "prims")
    if not is_ours or torch.Tag.nondeterministic_seeded in node.target.tags:
        return False
    return not any(word in str(node.target) for word in ("empty", "inductor"))


def _simpler(rewriter: Rewriter, given: AttentionCall, call: AttentionCall) -> Node | None:
    """PyTorch's attention for `call`, or for it with the heads repeated, if a fused back end takes that."""
    for each in (call, call._replace(key=given.key, value=given.value)):
        if each == given or not (decision := rewriter.may_simplify("attention", each)):
            return None
        tensors = [node for node in each[:4] if node is not None]
        options = {"is_causal": each.causal, "scale": each.scale, "enable_gqa": True}
        try:
            other = inductor.traced(partial(_attend, options), [*map(example, tensors)])
        except RuntimeError:  # the user has turned off the back ends that take it
            continue
        steps = other.graph.nodes
        if any("scaled_dot_product" in str(step.target) for step in steps) and not any(
            map(inductor.writes_in_place, steps)
        ):
            spared = ["the repeated heads"] * (each.key is not given.key) + ["a fixed mask"] * (
                each.mask is not given.mask
            )
            why = f"PyTorch's own kernel runs it, without {' and '.join(spared)}."
            note(replace(decision, reason=why, why=why))
            return rewriter.inline(other, *tensors)
    return None


def _attend(options: dict[str, Any], *tensors: Any) -> Tensor:
    return functional.scaled_dot_product_attention(*tensors, **options)
