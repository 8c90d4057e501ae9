"""quant_linear's decoding for a Gluon kernel, on tensors with one element for each thread of a team of four warps.

Gluon can call a Triton function only if that makes no tensor of its own, since each needs a layout. So these are the
same functions, in which the few names that make tensors mean something else.
"""

from __future__ import annotations

from types import FunctionType, ModuleType
from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tiletune.kernels.quant_linear.decoding import fetch_step, unpack_weights
from tiletune.kernels.quant_linear.kernel import _read


@gluon.constexpr_function
def by_thread():
    return gl.BlockedLayout([1], [32], [4], [0])


@gluon.jit
def _full(SHAPE: gl.constexpr, VALUE: gl.constexpr, DTYPE: gl.constexpr):
    return gl.full(SHAPE, VALUE, DTYPE, by_thread())


@gluon.jit
def _read_item(ptr, at, more, COUNT: gl.constexpr, HOW: gl.constexpr):
    """As kernel.py's `_read`."""
    ptr = ptr + at * COUNT + more * COUNT
    if HOW == "touch":
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [ptr], gl.int32, False, 1)
        return (at,)
    elif COUNT == 1:
        return (gl.load(ptr),)
    else:
        ITEMS: gl.constexpr = gl.BlockedLayout([1, COUNT], [32, 1], [4, 1], [1, 0])
        ptr = gl.convert_layout(ptr, gl.SliceLayout(1, ITEMS), assert_trivial=True)
        items = gl.load(ptr[:, None] + gl.arange(0, COUNT, gl.SliceLayout(0, ITEMS))[None, :])
        if COUNT == 2:
            words = gl.split(items)
        else:
            even, odd = gl.split(gl.reshape(items, [128, 2, 2]))
            words = gl.split(even)[0], gl.split(odd)[0], gl.split(even)[1], gl.split(odd)[1]
        return [gl.convert_layout(word, by_thread(), assert_trivial=True) for word in words]


def _in_gluon(meaning: Any) -> Any:
    """What a name in one of those functions is to mean."""
    if meaning is _read:
        return _read_item
    if meaning is tl:
        language = ModuleType(tl.__name__)
        vars(language).update(vars(tl), full=_full, zeros_like=gl.zeros_like)
        return language
    if not isinstance(meaning, type(_read)):
        return meaning
    code, scope = meaning.fn.__code__, meaning.fn.__globals__
    copy = FunctionType(code, scope | {name: _in_gluon(scope[name]) for name in code.co_names if name in scope})
    copy.__annotations__ = meaning.fn.__annotations__
    return gluon.jit(copy)


fetch_words, unpack_words = _in_gluon(fetch_step), _in_gluon(unpack_weights)
