"""Rewrites a kernel's source so that its innermost loops load the data of later iterations early."""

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
from space.knobs import Config, Value
from tiletune.decorator.source import FunctionSource, source_of
from tiletune.generated.tunable import LOOP_STAGES


def pipelined(kernel: Any, config: Config) -> Any:
    """A copy with the config's stages, under copies of its heuristics. The kernel itself if the config has none."""
    if not (stages := config.get(LOOP_STAGES)):
        return kernel
    if isinstance(kernel, Heuristics):
        (wrapper := copy.copy(kernel)).fn = pipelined(kernel.fn, config)
        return wrapper
    return _pipelined(kernel, stages)


def diff(kernel: Any, config: Config) -> str:
    """The lines that the config changes, each before and after."""
    if not (stages := config.get(LOOP_STAGES)):
        return ""
    before, after = (_text(kernel, each).splitlines() for each in (0, stages))
    lines = difflib.unified_diff(before, after, n=0)
    return "\n".join(f"{line[0]} {line[1:].strip()}" for line in lines if line[1:2] == " ")


@lru_cache(maxsize=256)
def _pipelined(jit: Any, stages: Value) -> Any:
    return with_source(jit, _text(jit, stages))


def _text(kernel: Any, stages: Value) -> str:
    if (source := source_of(kernel)) is None:
        return ""
    tree = copy.deepcopy(source.tree)
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute))
    if stages and (language := next((node for node in names if source.resolve(node) is tl), None)):
        for call in _ranges(tree, source):
            call.func = ast.Attribute(language, "range")
            call.keywords.append(ast.keyword("num_stages", ast.Constant(stages)))
    return ast.unparse(tree)


def _ranges(tree: ast.AST, source: FunctionSource) -> Iterator[ast.Call]:
    """Of the innermost loops that load, unless the author has given them options."""
    for loop in ast.walk(tree):
        if isinstance(loop, ast.For) and isinstance(call := loop.iter, ast.Call):
            is_builtin = ast.unparse(call.func) == "range" and "range" not in source.scope
            is_range = (is_builtin or source.resolve(call.func) is tl.range) and len(call.args) <= 3
            is_innermost = sum(isinstance(node, ast.For | ast.While) for node in ast.walk(loop)) == 1
            loads = any(source.resolve(node) is tl.load for node in ast.walk(loop))
            if is_range and is_innermost and loads and not call.keywords:
                yield call
