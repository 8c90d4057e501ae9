"""Where the compile backend reaches into Inductor. Importing this imports Inductor, which takes seconds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import config as autograd_config
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config, ir, lowering
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.fx_passes import pad_mm
from torch._inductor.pattern_matcher import fwd_only, stable_topological_sort
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_float, statically_known_true

# Changes a graph of ATen operations in place, told whether it is for inference. Gives Inductor's settings that suit it.
Rewrite = Callable[[fx.GraphModule, bool], Mapping[str, Any]]

CALL_OPTIONS = "tiletune_call_options"  # a key of a node's `meta`

real_tensors = unset_fake_temporarily  # within this block, tensors have contents
sort_graph = stable_topological_sort

aten, prims = torch.ops.aten, torch.ops.prims
UNSAFE_VIEW = aten._unsafe_view.default
EMBEDDING_BAGS = aten._embedding_bag.default, aten._embedding_bag_forward_only.default
MAX_POOLS = aten.max_pool2d_with_indices.default, prims._low_memory_max_pool_with_offsets.default
# Calls an operator that writes in place on copies, and gives those after its result. Where the graph then copies one
# back into an input whose old contents nothing needs, Inductor drops both copies.
ON_COPIES = torch.ops.higher_order.auto_functionalized_v2


def compile_with(
    rewrite: Rewrite,
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: Mapping[str, Any] | None,
    direct: Mapping[Any, tuple[type, str]],
) -> Callable[..., Any]:
    """As torch.compile's own backend, with `rewrite` between tracing and compiling.

    Each call of a custom operator in `direct` skips PyTorch's dispatcher. It calls its own instance of the class there,
    which is made from the name there, from whether the call's sizes are static, and from its node's `CALL_OPTIONS`.
    """
    settings = torch._TorchCompileInductorWrapper(mode, options and dict(options), None).config
    # While tracing, this setting turns a one-row product into a sum, which no rewrite would recognise.
    descent = settings.pop("coordinate_descent_tuning", config.coordinate_descent_tuning)
    writers = {f"torch.ops.{op}": CustomCodegen(partial(_write_call, *made)) for op, made in direct.items()}

    def compile_traced(traced: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        suited = rewrite(traced, kwargs.get("is_inference", False))
        with (
            config.patch({**suited, **settings, "coordinate_descent_tuning": descent}),
            mock.patch.dict(CUSTOM_EXTERN_KERNEL_CODEGEN, writers),
        ):
            return compile_fx.compile_fx_inner(traced, inputs, **kwargs)

    # That cache's key is the graph before the rewrite. Inductor's own has the graph after it, and stays on.
    with (
        autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        mock.patch.object(pad_mm, "should_pad", partial(_should_pad, pad_mm.should_pad)),
    ):
        settings |= {"coordinate_descent_tuning": False}
        return compile_fx.compile_fx(graph, inputs, compile_traced, settings)  # type: ignore[return-value]


def _should_pad(ask: Callable[..., bool], match: Any, left: Any, right: Any, *more: Any, **named: Any) -> bool:
    """Inductor pads a product's odd sizes if one timing favours that, and a padded result hides the steps after it.

    More rows align nothing in an input that lies row by row, so there only noise can favour them.
    """
    is_aligned = not any(pad_mm.get_padded_length(size, pad_mm.get_alignment_size(right)) for size in right.shape[-2:])
    lies_by_rows = statically_known_true(left.stride(-1) == 1)
    return not (is_aligned and lies_by_rows) and ask(match, left, right, *more, **named)


def _write_call(kind: type, name: str, node: ir.FallbackKernel, write: Callable[[str], None]) -> None:
    module = V.graph.wrapper_code
    while hasattr(module, "parent_wrapper"):
        module = module.parent_wrapper
    static = not free_symbols([(*each.get_size(), *each.get_stride()) for each in node.inputs])  # type: ignore[union-attr]
    made = f"{name}_{node.get_name()}"
    module.header.writeline(f"from {kind.__module__} import {kind.__name__}")
    options = {"static": static, **node.fx_node.meta.get(CALL_OPTIONS, {})}
    module.header.writeline(f"{made} = {kind.__name__}({name!r}, **{options!r})")
    write(f"{node.get_name()} = {made}({', '.join(node.codegen_args())})")


def accept_any_strides(op: Any) -> None:
    """Otherwise Inductor gives each call the strides that it was traced with, often by a copy for that call alone."""
    if op not in lowering.lowerings:
        lowering.make_fallback(op, layout_constraint=None, warn=False)


def reset_cuda_graphs() -> None:
    torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


def is_plain_example(value: Any) -> bool:
    """Whether one of Dynamo's example values stands for a dense tensor of no subclass, outside torch.func."""
    return type(value) is FakeTensor and value.layout is torch.strided


@contextlib.contextmanager
def fake_tensors(examples: Any) -> Iterator[None]:
    """Within the block, operations give example values of the same graph as these."""
    with detect_fake_mode(examples) or contextlib.nullcontext(), enable_python_dispatcher():
        yield


def traced(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    """`function` in the operations that Inductor takes."""
    with fake_tensors(examples):
        return fwd_only(function, examples, run_functional_passes=False)


def writes_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def copying_arguments(call: Any, writes: Sequence[str]) -> dict[str, Any]:
    """The keywords of ON_COPIES, for a call whose `writes` are single tensors."""
    read = {name: value for name, value in call._asdict().items() if name not in writes}
    places = {f"_{name}_base_index": at for at, name in enumerate(writes)}
    return read | places | {"_all_bases": [getattr(call, name) for name in writes]}


def size_at(size: Any, known: Mapping[Any, int]) -> int:
    """A size where the graph's symbols have the `known` values, or else those of the first call. It adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    value = size.node.expr.xreplace(known)
    return int(value if isinstance(value, int) or value.is_number else size.node.hint)


def specialize_float(node: fx.Node) -> None:
    """If a node of Dynamo's graph is a float that is an input, the graph becomes one for its present value alone."""
    value = node.meta.get("example_value")
    if isinstance(value, torch.SymFloat) and value.node.hint is not None and value.node.expr.is_symbol:
        guard_float(value)


def symbol_of(size: torch.SymInt) -> Any:
    return size.node.expr


def is_known(size: Any) -> bool:
    """False if it depends on a tensor's contents."""
    return not isinstance(size, torch.SymInt) or size.node.hint is not None
