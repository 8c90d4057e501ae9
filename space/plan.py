"""Plans: the buffers and kernel launches of one call, as data.

An operator plans a call from descriptions of its tensors, never from their contents. So one plan
serves the compile pool, which has no GPU, the timer, the dispatcher and the exports.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from space.compat.triton_internals import helpers_hashed_first, hold_gluon_modules, round_to_tf32
from space.device import Device
from space.workload import dtype_bytes

Call = Any  # an operator's NamedTuple of arguments: tensors or their Specs, lists of those, and plain values
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64", "float4_e2m1fn_x2": "uint8"}
_FEW_RESIDENT = 2


@dataclass(frozen=True)
class Size:
    """A size that may change between calls with no new plan, as an expression that C and Python both read.

    A kernel must take it as a `tl.int64` that it does not specialize on.
    """

    text: str
    example: int

    def _with(self, symbol: str, apply: Callable[[int, int], int], other: Size | int) -> Size:
        return Size(f"({self} {symbol} {other})", apply(self.example, example_of(other)))

    def __add__(self, other: Size | int) -> Size:
        return self._with("+", operator.add, other)

    def __sub__(self, other: Size | int) -> Size:
        return self._with("-", operator.sub, other)

    def __mul__(self, other: Size | int) -> Size:
        return self._with("*", operator.mul, other)

    def __floordiv__(self, other: Size | int) -> Size:
        return self._with("//", operator.floordiv, other)

    __radd__, __rmul__ = __add__, __mul__

    def __str__(self) -> str:
        return self.text


def example_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(example_of, value))  # a kernel reads a NamedTuple by its names
    if isinstance(value, Spec):
        return value.for_triton
    return value.example if isinstance(value, Size) else value


def cdiv(size: Any, step: int) -> Any:
    return (size + (step - 1)) // step


@dataclass(frozen=True)
class Spec:
    """A tensor without its contents. Triton compiles for it as for the tensor."""

    name: str
    shape: tuple[Any, ...]
    dtype: str  # as torch spells it: "float16"
    strides: tuple[int, ...] | None = None  # None if contiguous
    aligned: bool = True  # to 16 bytes

    def stride(self, dim: int) -> Any:
        return math.prod(self.shape[dim + 1 :]) if self.strides is None else self.strides[dim]

    @property
    def itemsize(self) -> int:
        return dtype_bytes(self.dtype)

    @property
    def for_triton(self) -> Spec:
        """Triton lacks some of torch's types. A kernel gets a pointer to their parts."""
        return replace(self, dtype=_PARTS[self.dtype]) if self.dtype in _PARTS else self

    def data_ptr(self) -> int:
        return 0 if self.aligned else self.itemsize


@dataclass(frozen=True)
class Descriptor:
    """A tensor as the tensor memory accelerator sees it, cut into blocks."""

    base: Spec
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    tf32: bool = False  # rounds f32 to TF32 as it loads. A binary must get the same value in all of its launches

    def over(self, tensor: Any) -> Any:
        from triton.tools.tensor_descriptor import TensorDescriptor

        return TensorDescriptor(tensor, list(self.shape), list(self.strides), list(self.block))

    def example(self) -> Any:
        import torch

        return self.over(torch.empty(0, dtype=getattr(torch, self.base.dtype)))


@dataclass(frozen=True)
class Launch:
    kernel: Any  # a @triton.jit function
    grid: tuple[Any, ...]
    args: Mapping[str, Any]  # by name; those that the kernel does not take are ignored
    options: Mapping[str, Any] = field(default_factory=dict)  # num_warps and the like
    resident: int = 0  # the programs that a multiprocessor keeps shared memory for. At 0, the driver chooses

    @property
    def values(self) -> list[Any]:
        """The arguments, in the kernel's order."""
        return [self.args[name] for name in self.kernel.arg_names]

    def compile(self) -> Any:
        """Compile for Triton's active driver, or find the result in its cache."""
        options = {"enable_fp_fusion": True, **self.options}  # schedules were tuned so, and Triton's default changes
        values = (value.example() if isinstance(value, Descriptor) else example_of(value) for value in self.values)
        try:
            with helpers_hashed_first():
                binary = self.kernel.run(*values, grid=None, warmup=True, **options)
        finally:
            hold_gluon_modules()
        round_to_tf32(binary, [value.tf32 for value in self.values if isinstance(value, Descriptor)])
        return binary


def launch_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The knobs that are the compiler's and not the kernel's. At 0, the compiler chooses."""
    return {name: config[name] for name in ("num_warps", "num_stages", "maxnreg", "waves_per_eu") if config.get(name)}


@dataclass(frozen=True)
class Plan:
    """Allocate the results and the scratch buffers, uninitialised, then launch in order.

    A launch may also write to the call's own tensors, if the operator lists them in `writes`.
    """

    output: Spec | None  # None if it only writes in place
    launches: tuple[Launch, ...]
    scratch: tuple[Spec, ...] = ()
    limits: tuple[tuple[Any, int], ...] = ()  # the plan holds while each of these sizes is from 1 to its limit
    others: tuple[Spec, ...] = ()  # further results. With any, the result is a tuple that starts with the output

    @property
    def results(self) -> tuple[Spec, ...]:
        return (self.output, *self.others) if self.output else ()


def with_least_shared(plan: Plan, device: Device) -> Plan:
    """Its dependent launches of few programs reserve only the shared memory that those use. The grids must be fixed.

    Shared memory is taken from the L1 cache, and the split changes only when a multiprocessor is idle. In a chain of
    dependent launches it never is, so the kernels that follow are left with whatever cache this one has spared.
    """

    def limited(launch: Launch) -> Launch:
        resident = cdiv(math.prod(launch.grid), device.units or 1)
        is_few = launch.options.get("launch_pdl") and resident <= _FEW_RESIDENT
        return replace(launch, resident=resident) if is_few else launch

    return replace(plan, launches=tuple(map(limited, plan.launches)))


def as_tuple(result: Any) -> tuple[Any, ...]:
    """A result is None, a tensor, or several."""
    if result is None:
        return ()
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def as_result(tensors: Sequence[Any]) -> Any:
    if len(tensors) > 1:
        return tuple(tensors)
    return tensors[0] if tensors else None


def tensors_of(call: Call) -> list[Any]:
    """A call's tensors or Specs, those in lists too."""
    return [each for value in call for each in _listed(value) if _is_tensor(each)]


def _is_tensor(value: Any) -> bool:
    """Or a Spec. torch.compile cannot ask for the attributes of a number that may change."""
    return not isinstance(value, (int, float)) and hasattr(value, "data_ptr")


def map_tensors(call: Call, change: Callable[[str, Any], Any]) -> Call:
    """The call with `change(name, tensor)` in place of each tensor or Spec. One in a list is named as `weights[2]`."""

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [changed(f"{name}[{at}]", each) for at, each in enumerate(value)]
        return change(name, value) if _is_tensor(value) else value

    return call._make(map(changed, call._fields, call))


def layout_signature(values: Any) -> tuple:
    """All that the host can see of a call without reading a tensor."""
    seen = []
    for each in values:
        if hasattr(each, "data_ptr"):
            flags = each.data_ptr() & 15, each.is_neg(), each.is_conj()
            seen.append((each.shape, each.stride(), each.dtype, each.device, flags))
        else:
            seen.append(layout_signature(each) if isinstance(each, list) else each)
    return tuple(seen)


def written_by(call: Call, writes: Collection[str]) -> list[Any]:
    """The tensors of those fields, in the call's order."""
    return tensors_of([value for name, value in zip(call._fields, call, strict=True) if name in writes])


def with_copies(call: Call, writes: Collection[str]) -> Call:
    """The call with a copy of each written tensor, which has the same strides."""

    def copied(name: str, tensor: Any) -> Any:
        if name.partition("[")[0] not in writes:
            return tensor
        return tensor.clone() if tensor.is_contiguous() else tensor.new_empty_strided(*_layout(tensor)).copy_(tensor)

    return map_tensors(call, copied)


def run_on_copies(function: Callable[[Call], Any], writes: Collection[str], call: Call) -> Any:
    """Leaves `call` as it is. What `function` writes in place comes back as further results."""
    copies = with_copies(call, writes)
    return as_result([*as_tuple(function(copies)), *written_by(copies, writes)])


def writes_overlap(call: Call, writes: Collection[str]) -> bool:
    """Whether a written tensor may share memory with another. Programs would then race."""
    spans = []  # this runs at every call, and one may have a hundred tensors
    for name, value in zip(call._fields, call, strict=True):
        if isinstance(value, list):
            flag, tensors = name in writes, [each for each in value if hasattr(each, "data_ptr")]
            spans += [(t.data_ptr(), t.nbytes if t.is_contiguous() else extent(t), flag) for t in tensors]
        elif hasattr(value, "data_ptr"):
            spans.append((value.data_ptr(), extent(value), name in writes))
    written_to = used_to = 0
    for start, size, is_written in sorted(spans):
        if start < (used_to if is_written else written_to):
            return True
        if (end := start + size) > used_to:
            used_to = end
        if is_written:
            written_to = end
    return False


def extent(tensor: Any) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum((size - 1) * stride for size, stride in zip(*_layout(tensor), strict=True))) * tensor.itemsize


def unsafe_to_launch(call: Call, writes: Collection[str]) -> str | None:
    """Why no operator's kernels could take this call, if so."""
    if any(each.is_neg() or each.is_conj() for each in tensors_of(call)):
        return "an argument is a view whose sign or conjugate PyTorch applies when it is read"
    return "a tensor that it writes shares memory with another" if writes and writes_overlap(call, writes) else None


def describe(call: Call) -> Call:
    """The call with a Spec in place of each tensor."""

    def spec(name: str, tensor: Any) -> Spec:
        dtype, strides = str(tensor.dtype).removeprefix("torch."), None if tensor.is_contiguous() else tensor.stride()
        return Spec(name, tuple(tensor.shape), dtype, strides, tensor.data_ptr() % 16 == 0)

    return map_tensors(call, spec)


def with_free_lengths(call: Call, fields: Collection[str]) -> Call:
    """The described call, with the first size of those fields' tensors left open as `FIELD_len` or `FIELD_len[2]`."""

    def freed(name: str, spec: Spec) -> Spec:
        field, bracket, place = name.partition("[")
        if field not in fields:
            return spec
        return replace(spec, shape=(Size(f"{field}_len{bracket}{place}", spec.shape[0]), *spec.shape[1:]))

    return map_tensors(call, freed)


def _layout(tensor: Any) -> tuple[Any, Any]:
    return tensor.shape, tensor.stride()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
