"""Plans: the buffers and kernel launches of one call, as data.

An operator plans a call from descriptions of its tensors, never from their contents. So one plan
serves the compile pool, which has no GPU, the timer, the dispatcher and the exports.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Call = Any  # an operator's NamedTuple of arguments: tensors or their Specs, and plain values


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
        return int("".join(filter(str.isdigit, self.dtype)) or 8) // 8

    def data_ptr(self) -> int:
        return 0 if self.aligned else self.itemsize


@dataclass(frozen=True)
class Launch:
    kernel: Any  # a @triton.jit function
    grid: tuple[Any, ...]
    args: Mapping[str, Any]  # by name; those that the kernel does not take are ignored
    options: Mapping[str, Any] = field(default_factory=dict)  # num_warps and the like

    @property
    def values(self) -> list[Any]:
        """The arguments, in the kernel's order."""
        return [self.args[name] for name in self.kernel.arg_names]

    def compile(self) -> Any:
        """Compile for Triton's active driver, or find the result in its cache."""
        return self.kernel.run(*map(example_of, self.values), grid=None, warmup=True, **self.options)


@dataclass(frozen=True)
class Plan:
    """Allocate the output and the scratch buffers, uninitialised, then launch in order."""

    output: Spec
    launches: tuple[Launch, ...]
    scratch: tuple[Spec, ...] = ()
    limits: tuple[tuple[Any, int], ...] = ()  # the plan holds while each of these sizes is from 1 to its limit


def describe(call: Call) -> Call:
    """The call with a Spec in place of each tensor."""
    specs = {
        name: Spec(
            name,
            tuple(tensor.shape),
            str(tensor.dtype).removeprefix("torch."),
            None if tensor.is_contiguous() else tensor.stride(),
            tensor.data_ptr() % 16 == 0,
        )
        for name, tensor in call._asdict().items()
        if hasattr(tensor, "is_contiguous")
    }
    return call._replace(**specs)


def with_free_lengths(call: Call, names: Iterable[str]) -> Call:
    """The described call, with the first size of each named tensor left open as `NAME_len`."""
    specs = [spec for name in names if (spec := getattr(call, name)) is not None]
    return call._replace(**{s.name: replace(s, shape=(Size(f"{s.name}_len", s.shape[0]), *s.shape[1:])) for s in specs})
