"""Turns a plan into a function of a call's tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import torch
import triton

from space.compat.torch_internals import quick_cuda_empty
from space.compat.triton_internals import loaded_launcher, rebased, stream_reader, with_carveout
from space.operator import Launcher
from space.plan import Call, Descriptor, Plan, Size, Spec, written_by


def make_launcher(
    plan: Plan,
    described: Call,
    device: torch.device,
    empty: Callable[..., torch.Tensor] | None = None,
    writes: Collection[str] = (),
) -> Launcher:
    """Compile `plan`, which was made for the call `described`, and return what runs it on the current stream.

    The function is generated so that a call does no more than allocate and launch. Triton's own
    entry point would work out again, from every argument, which binary to use.
    """
    scope: dict[str, Any] = {"_empty": empty or torch.empty_strided, "_device": device}
    allocation = "_empty({}, {}, dtype={}, device=_device)"
    if empty is None and device.type == "cuda" and (quick := quick_cuda_empty()):
        scope["_empty"], allocation = quick, "_empty({}, {}, {})"

    sizes: dict[str, str] = {}  # the variable that holds each

    def text(value: Any) -> str:
        if isinstance(value, Spec) and device.type == "cuda":
            return f"{value.name}.data_ptr()"
        if isinstance(value, Spec) and value.for_triton is not value:
            return f"{value.name}[None].view({text(getattr(torch, value.for_triton.dtype))})"
        if isinstance(value, Spec):
            return value.name
        if isinstance(value, Descriptor):
            return f"{text(partial(rebased, vars(example := value.example()), type(example)))}({value.base.name})"
        if isinstance(value, Size):
            if value.text not in sizes:  # a sum over many tensors may go to many launches
                lines.append(f"_size{len(sizes)} = {value.text}")
            return sizes.setdefault(value.text, f"_size{len(sizes)}")
        if isinstance(value, tuple) and any(isinstance(each, Spec | Size) for each in value):
            return f"({listed(value)})"
        scope[name := f"_{len(scope)}"] = value
        return name

    def listed(values: Any) -> str:
        return "".join(f"{text(value)}, " for value in values)

    lines = [f"{', '.join(described._fields)}, = _call"]
    for name, value in described._asdict().items():
        spec = value[0] if isinstance(value, list) and value else value
        if isinstance(spec, Spec) and spec.shape and isinstance(spec.shape[0], Size):
            each_len = "each.numel()" if len(spec.shape) == 1 else "each.shape[0]"
            lengths = f"{name}.shape[0]" if spec is value else f"[{each_len} for each in {name}]"
            lines.append(f"{name}_len = {lengths}")
    for spec in (*plan.results, *plan.scratch):
        layout = text(tuple(spec.shape)), text(tuple(map(spec.stride, range(len(spec.shape)))))
        lines.append(f"{spec.name} = {allocation.format(*layout, text(getattr(torch, spec.dtype)))}")
    if device.type == "cuda":
        lines.append(f"_stream = {text(stream_reader())}({device.index})")
        lines.append(f"_hooks = {text(triton.knobs.runtime)}.launch_enter_hook")
    for launch in plan.launches:
        grid, values = listed((*launch.grid, 1, 1)[:3]), listed(launch.values)
        if device.type != "cuda":
            lines.append(f"{text(launch.kernel)}[{grid}]({values})")
            continue
        with torch.cuda.device(device):
            binary = with_carveout(launch.compile(), launch.resident) if launch.resident else launch.compile()
            run, handles = loaded_launcher(binary)
        lines.append(f"if getattr(_hooks, 'calls', _hooks): {text(binary)}[{grid}]({values}stream=_stream)")  # profiled
        lines.append(f"else: {text(run)}({grid}_stream, {listed(handles)}{values})")
    if written := written_by(described, writes):  # so that autograd notices if it had saved the old contents
        lines.append(f"{text(torch.autograd.graph.increment_version)}([{', '.join(each.name for each in written)}])")
    lines.append("return " + ", ".join(spec.name for spec in plan.results))
    exec(_compiled("def launch(_call):\n    " + "\n    ".join(lines)), scope)
    return scope["launch"]


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<tiletune launcher>", "exec")
