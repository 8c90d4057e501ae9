"""Hints to the compiler that we add to a kernel's source. Each is a knob, and at 0 it leaves the source alone."""

from __future__ import annotations

import ast
import copy
import difflib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import triton.language as tl
from triton.runtime import Heuristics

from space.compat.triton_internals import with_source
from space.knobs import Config
from tiletune.decorator.source import FunctionSource, source_of
from tiletune.generated.tunable import REWRITES

_KEYWORDS = {"loop_stages": "num_stages", "loop_unroll": "loop_unroll_factor", "evict": "eviction_policy"}


def applies(kernel: Any, knob: str) -> bool:
    return bool(diff(kernel, {knob: 1}))


def rewritten(kernel: Any, config: Config) -> Any:
    """A copy that has the config's hints, under copies of its heuristics. The kernel itself if there are none."""
    if not (hints := _hints(config)):
        return kernel
    if isinstance(kernel, Heuristics):
        (wrapper := copy.copy(kernel)).fn = rewritten(kernel.fn, config)
        return wrapper
    return _rewritten(kernel, hints)


def diff(kernel: Any, config: Config) -> str:
    """The lines that the config's hints change, each before and after."""
    if not (hints := _hints(config)):
        return ""
    before, after = (_text(kernel, each).splitlines() for each in ((), hints))
    lines = difflib.unified_diff(before, after, n=0)
    return "\n".join(f"{line[0]} {line[1:].strip()}" for line in lines if line[1] == " ")


def _hints(config: Config) -> tuple[tuple[str, Any], ...]:
    return tuple((knob, config[knob]) for knob in REWRITES if config.get(knob))


@lru_cache(maxsize=256)
def _rewritten(jit: Any, hints: tuple[tuple[str, Any], ...]) -> Any:
    return with_source(jit, _text(jit, hints))


def _text(kernel: Any, hints: tuple[tuple[str, Any], ...]) -> str:
    if (source := source_of(kernel)) is None:
        return ""
    tree, language = copy.deepcopy(source.tree), _name_of_language(source)
    for knob, value in hints if language else ():
        keyword = ast.keyword(_KEYWORDS[knob], ast.Constant("evict_first" if knob == "evict" else value))
        for call in _loads(tree, source) if knob == "evict" else _loop_ranges(tree, source):
            if language and all(each.arg != keyword.arg for each in call.keywords):
                call.keywords.append(keyword)
                call.func = call.func if knob == "evict" else ast.Attribute(language, "range")
    return ast.unparse(tree)


def _name_of_language(source: FunctionSource) -> ast.expr | None:
    names = (node for node in ast.walk(source.tree) if isinstance(node, ast.Name | ast.Attribute))
    return next((node for node in names if source.resolve(node) is tl), None)


def _loop_ranges(tree: ast.AST, source: FunctionSource) -> Iterator[ast.Call]:
    """Of the innermost loops that load."""
    for loop in ast.walk(tree):
        if isinstance(loop, ast.For) and isinstance(call := loop.iter, ast.Call) and len(call.args) <= 3:
            is_builtin = ast.unparse(call.func) == "range" and "range" not in source.scope
            is_innermost = sum(isinstance(node, ast.For | ast.While) for node in ast.walk(loop)) == 1
            if (is_builtin or source.resolve(call.func) is tl.range) and is_innermost and any(_loads(loop, source)):
                yield call


def _loads(tree: ast.AST, source: FunctionSource) -> Iterator[ast.Call]:
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        has_hint = len(call.args) > 3 or any(each.arg in ("cache_modifier", "volatile") for each in call.keywords)
        if source.resolve(call.func) is tl.load and not has_hint:
            yield call
