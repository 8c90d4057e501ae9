"""Which part of a program's device time belongs to which workload, and which to none."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

from space.registry import find_operator, operator_folder
from space.workload import Workload
from tiletune.optimize.observation import Observation, Use, add_time

_PRODUCTS = ("matmul", "fused_linear")
# The operators that could stand in for the kernels of PyTorch, its libraries and Inductor. The first match counts.
# Inductor names a kernel after its neighbours too, so only its templates and reductions count as products.
_LIBRARY_KERNELS: tuple[tuple[str, tuple[str, ...]], ...] = (
    (r"^triton_(tem|red)_\w*_b?mm|^triton_tem_\w*addmm", _PRODUCTS),
    (r"max_pool(?!.*backward)|maxpool", ("max_pool2d",)),
    (r"cumsum|cumprod|scan_(inner|outer)|DeviceScan", ("scan",)),
    (r"^triton_|fprop|dgrad|wgrad|convolve|implicit_gemm|backward|bwd", ()),
    (r"flash|fmha|sdpa", ("attention", "cached_attention")),
    (r"nvjet|gemm|gemv|splitKreduce|Cijk_", _PRODUCTS),
    (r"EmbeddingBag", ("embedding_bag", "embedding_bags")),
)
_KERNELS_OF = {"cached_attention": "attention"}  # it has none of its own
_OWN_KERNEL = re.compile(r"^@\w+\.jit\b.*\ndef (\w+)", re.MULTILINE)
_APPLIED = re.compile(r"\b(?!gpu_kernel|\w+aryFunctor)(\w*Functor\w*|\w+_kernel\w*|\w+Ops|cutlass_\w+)")
_BYTES_PER_US, _FLOPS_PER_US, _LAUNCH_US = 3e6, 5e8, 2.0  # about an H100's


@dataclass(frozen=True)
class Coverage:
    measured_us: dict[Use, float]
    uncovered_us: dict[str, float]  # by kernel
    by_name: bool  # whether any kernel was recognised by its name, and not by its launch


@cache
def rough_us(workload: Workload) -> float:
    """Only to weigh workloads against each other."""
    work = find_operator(workload.op).work(workload)
    return max(bytes_us(work.bytes), _LAUNCH_US + work.flops / _FLOPS_PER_US)


def bytes_us(moved: int) -> float:
    return _LAUNCH_US + moved / _BYTES_PER_US


def find_coverage(seen: Observation) -> Coverage:
    """No launch can be traced to a call in compiled code or a CUDA graph. Those calls share kernels by name."""
    if seen.total_us is None:
        return Coverage({}, {}, by_name=False)
    measured, uncovered = dict(seen.device_us), dict[str, float]()
    untraced = {use: calls * rough_us(use.workload) for use, calls in seen.calls.items() if use not in measured}
    ops, pools = tuple(sorted({use.workload.op for use in untraced})), dict[tuple[str, ...], float]()
    for name, time_us in seen.other_kernels.items():
        if owners := _owners(name, ops):
            add_time(pools, owners, time_us)
        else:
            add_time(uncovered, short_name(name), time_us)
    for owners, time_us in pools.items():
        weights = {use: weight for use, weight in untraced.items() if use.workload.op in owners}
        scale = time_us / sum(weights.values())
        for use, weight in weights.items():
            add_time(measured, use, scale * weight)
    return Coverage(measured, uncovered, by_name=bool(pools))


def short_name(kernel: str) -> str:
    """A C++ kernel's name runs to hundreds of letters. This keeps its function, and the first one that it applies."""
    if not (parts := re.match(r"(?:void )?((?:\(anonymous namespace\)|[\w:])+)([<(].*)", kernel)):
        return kernel
    return " ".join([parts[1].rpartition("::")[2], *_APPLIED.findall(parts[2])[:1]])


def _owners(kernel: str, ops: tuple[str, ...]) -> tuple[str, ...]:
    own = tuple(op for op in ops if {kernel, re.sub(r"_\d+$", "", kernel)} & _own_kernels(op))
    kind = next((names for pattern, names in _LIBRARY_KERNELS if re.search(pattern, kernel)), ())
    return own or tuple(op for op in ops if op in kind)


@cache
def _own_kernels(op: str) -> set[str]:
    sources = (path.read_text(encoding="utf-8") for path in operator_folder(_KERNELS_OF.get(op, op)).glob("*.py"))
    return {name for source in sources for name in _OWN_KERNEL.findall(source)}
