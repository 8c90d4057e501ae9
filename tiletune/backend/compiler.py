"""The backend's entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from space.compat import inductor
from space.registry import operator_names
from tiletune.backend import attention
from tiletune.backend.call_site import CallSite
from tiletune.backend.convolutions import rewrite_convolutions
from tiletune.backend.embeddings import rewrite_embeddings
from tiletune.backend.norms import specialize_eps
from tiletune.backend.products import rewrite_products
from tiletune.backend.rewriter import Rewriter, Use, custom_op
from tiletune.backend.single_ops import rewrite_single_ops
from tiletune.dispatch.recording import Uses, is_recording, note_compiled

_COMPILERS = 4  # threads
_REWRITES = attention.rewrite_attention, rewrite_embeddings, rewrite_convolutions, rewrite_products, rewrite_single_ops


def compile_graph(
    graph: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are torch.compile's, and go to Inductor."""
    uses: list[Use] = []
    symbols = {at: inductor.symbol_of(each) for at, each in enumerate(inputs) if isinstance(each, torch.SymInt)}

    def rewrite(traced: fx.GraphModule, inference: bool) -> dict[str, Any]:
        rewriter = Rewriter(traced, inference)
        for each in _REWRITES:
            each(rewriter)
        uses.extend(rewriter.finish())
        for make in rewriter.launchers:  # beside Inductor. One that fails does so again in its call, which reports it.
            compilers.submit(make)
        # What is left of a decoding step is many tiny kernels, and Inductor can launch independent ones together.
        has_small_kernels = rewriter.leaves_small_kernels or attention.has_our_attention(rewriter)
        return {"combo_kernels": True} if has_small_kernels else {}

    attention.mark_calls(graph)
    specialize_eps(graph)
    direct = {custom_op(name): (CallSite, name) for name in operator_names()}
    with ThreadPoolExecutor(_COMPILERS) as compilers:
        compiled = inductor.compile_with(rewrite, graph, inputs, mode, options, direct)

    @lru_cache(maxsize=1024)
    def shapes(*sizes: int) -> Uses:
        known = dict(zip(symbols.values(), sizes, strict=True))
        return tuple((use.op.name, shape) for use in uses if (shape := use.shape_at(known)))

    def run(*args: Any) -> Any:
        if is_recording():
            note_compiled(shapes(*(args[at] for at in symbols)))
        return compiled(*args)

    return run


compile_graph.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]  # torch.compiler.reset calls it
