"""Folds a new token's write to a cache, and its rotation, into the attention that reads that cache."""

from __future__ import annotations

import torch
from torch.fx import Node

from space.compat.inductor import aten
from tiletune.backend.nodes import argument, consumers, example, is_call, same, source
from tiletune.backend.rewriter import Rewriter
from tiletune.backend.rotations import find_rotation
from tiletune.kernels.attention.space import AttentionCall
from tiletune.kernels.cached_attention.space import CachedCall


def fold_cache_write(rewriter: Rewriter, call: AttentionCall, result: Node) -> bool:
    """Whether cached_attention has replaced `result`. An override of `attention` keeps that operator's call."""
    dtype = example(result).dtype
    writes = [each for node in (call.key, call.value) if (each := _write(node, dtype))]
    if call.causal or len(writes) != 2 or not rewriter.may_simplify("attention", call):
        return False
    (key_cache, (*_, position), key), (value_cache, (*_, other), value) = (each.args[:3] for each in writes)
    if key_cache is value_cache or position is not other:
        return False
    key, value = rewriter.with_dims(key, 4), rewriter.with_dims(value, 4)
    folded = CachedCall(call.query, key, value, key_cache, value_cache, position, call.mask, None, None, call.scale)
    replaced = [result, *writes]
    if not (results := rewriter.offer("cached_attention", _with_rotation(rewriter, folded, dtype), replaced)):
        return False
    for old, new in zip(replaced, results, strict=True):
        rewriter.replace(old, new)
    return True


def _write(node: Node, dtype: torch.dtype) -> Node | None:
    """The step that gives these keys or values, if it replaces some in one of the graph's inputs, in place."""
    write = source(node, dtype)
    if not is_call(write, aten.index_put.default) or argument(write, 3, "accumulate", False):
        return None
    cache, indices = write.args[:2]
    along_keys = [each is not None for each in indices] == [False, False, True]
    in_place = any(is_call(user, aten.copy_.default) and user.args[0] is cache for user in consumers(write, dtype))
    whole = cache.op == "placeholder" and same(example(cache).shape, example(node).shape)
    return write if along_keys and in_place and whole else None


def _with_rotation(rewriter: Rewriter, call: CachedCall, dtype: torch.dtype) -> CachedCall:
    """The call with the query and the key from before their rotation, if all their heads share its angles."""
    query, key = find_rotation(rewriter, call.query, dtype), find_rotation(rewriter, call.key, dtype)
    if query is None or key is None:
        return call
    sizes = example(query.cos).shape
    for first, second in zip(query[1:], key[1:], strict=True):
        fits = same(example(first).shape, sizes) and example(first).dtype in (dtype, torch.float32)
        if not (fits and same(sizes[1:3], (1, 1)) and _are_equal(first, second, dtype)):
            return call
    return call._replace(query=query.x, key=key.x, cos=query.cos, sin=query.sin)


def _are_equal(first: Node, second: Node, dtype: torch.dtype) -> bool:
    """Whether they are the same view of one tensor."""
    if not same(example(first).shape, example(second).shape):
        return False
    first, second = source(first, dtype), source(second, dtype)
    if is_call(first, aten.permute.default, aten.slice.Tensor) and first.target is second.target:
        return first.args[1:] == second.args[1:] and _are_equal(first.args[0], second.args[0], dtype)
    return first is second
