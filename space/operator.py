"""What tiletune needs to know of an operator. docs/operators.md shows how to write one."""

from __future__ import annotations

import importlib
import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from space.device import Device
from space.kernel_hash import source_hash
from space.knobs import Config, Value
from space.plan import Call, Plan, layout_signature, map_tensors, tensors_of, with_free_lengths
from space.task import Tunable, Work
from space.workload import Shape, Workload

if TYPE_CHECKING:
    from space.formats.bench_results import Contender

Launcher = Callable[[Call], Any]  # gives a tensor, a tuple of several, or None if there is no result
# Sets someone else's kernel up for some calls, which is not timed, and gives a function for each. Or raises why not.
Vendor = Callable[[Sequence[Call]], Sequence[Callable[[], Any]]]
OTHER_OVERLOAD = "the arguments are not those of the usual overload"


class Collected(NamedTuple):
    """How many trials `search.collect` gives each workload."""

    first: int = 600  # uniform samples: of the first workload, which is the one to replay,
    shared: int = 200  # of those that share their binaries,
    alone: int = 50  # and of the others
    guided: int = 90


class Operator(Tunable):
    """A computation with its kernels, space and reference. It needs `name`, `fields`, `space` and `describe`.

    A subclass stands in a folder's space.py, which imports neither torch nor Triton. What needs those is in
    kernel.py, reference.py and frontend.py beside it, and the defaults below import them on first use.
    """

    free: tuple[str, ...] = ()  # the tensors whose first size, and the numbers, that may change between calls of a plan
    writes: tuple[str, ...] = ()  # the fields whose tensors a call changes in place
    hashed: tuple[str, ...] = ("space.py", "kernel.py")  # the files that define what a plan uses
    planned_in = ".kernel"  # the module that has `plan`

    aliases: tuple[str, ...] = ()  # the entries that `tiletune` offers besides the one of the operator's name
    opt_in = False  # if so, `with accelerate()` and `record` take it only on request, and a module only where tuned

    free_in_c: tuple[str, ...] = ()  # further free fields in the C export
    exported: tuple[tuple[str, str], ...] = ()  # each module and name that a Python export has beside the functions

    vendors_in: str | None = None  # the module that has `VENDORS`
    collected = Collected()
    surveyed = 200  # the shapes on which `search.collect` times the portfolio
    headline: tuple[str, ...] = ()  # the workloads that `search.collect` searches deeply
    followers: Mapping[str, str] = MappingProxyType({})  # workloads that only choose among another one's finalists

    def describe(self, workload: Workload) -> Call:
        """A call of this workload, with Specs for tensors."""
        raise NotImplementedError

    def work(self, workload: Workload) -> Work:
        """By default, reading each input once."""
        size = sum(math.prod(spec.shape) * spec.itemsize for spec in tensors_of(self.describe(workload)))
        return Work(size, 0, size)

    def draw(self, rng: random.Random) -> Shape:
        """A shape that a real program might have. A survey times these, and others around them."""
        return rng.choice([*self.workloads.values()] or [{}])

    def kernel_hash(self, config: Config) -> str:
        return source_hash(beside(inspect.getfile(type(self)), self.hashed), self.planner(config))

    def planner(self, config: Config) -> str:
        """The function that plans this config. Its hash covers only what that uses."""
        return "plan"

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        return self.module(self.planned_in).plan(call, config, device)

    def plan_for(self, workload: Workload, config: Config, device: Device) -> Plan:
        """As a call of this workload is planned, so the two share their binaries."""
        return self.plan(with_free_lengths(self.describe(workload), self.free), config, device)

    def inputs(self, workload: Workload, device: Any) -> Iterator[Call]:
        """Random calls of this workload on a torch device: endless, and the same ones each time."""
        return self.module(".reference").inputs(workload, self.describe(workload), device)

    def reference(self, call: Call) -> tuple[Any, Any]:
        """The result in f64, and how far from it each element of a right result may be. Tuples, for several.

        The new contents of what the operator writes count as further results. `call` is left as it is.
        """
        return self.module(".reference").reference(call)

    @cached_property
    def frontend(self) -> Frontend:
        return self.module(".frontend").FRONTEND

    def arguments(self, call: Call) -> tuple[str, tuple, dict[str, Any]]:
        """An entry's name, and the arguments that it binds to this call."""
        return self.frontend.arguments(call) if self.frontend.arguments else (self.name, tuple(call), {})

    def rivals(self) -> Mapping[str, Launcher]:
        """Others' kernels for the same work. "torch" is the one that the dispatcher can fall back to."""
        return {"torch": self.frontend.fallback}

    def vendors(self) -> Mapping[str, Vendor]:
        """The rivals that only `tiletune bench` times."""
        return self.module(self.vendors_in).VENDORS if self.vendors_in else {}

    def recorded(self, workload: Workload, device: Device) -> tuple[Contender, ...]:
        """The rivals that `tiletune bench` does not run, but has times of for this workload and GPU."""
        return ()

    def c_additions(self, name: str, call: Call) -> tuple[str, str, str]:
        """C that goes with the function `name`: declarations, definitions, and one that functions may share."""
        return "", "", ""

    def declaration(self) -> tuple[str, str] | None:
        """The module and name of the `tiletune.Operator` that this stands for, if it is not a folder's."""
        return None

    def module(self, name: str) -> ModuleType:
        """A name with a dot in front is of the operator's folder."""
        return importlib.import_module(name, type(self).__module__.rpartition(".")[0])


@cache
def beside(file: str, names: tuple[str, ...]) -> tuple[Path, ...]:
    return tuple(Path(file).parent / name for name in names)


@dataclass(frozen=True)
class TorchFunction:
    """A function that runs an operator."""

    bind: Callable[..., Call | str]  # its arguments as a call, or why not. Runs on every call, and under Dynamo
    in_torch: Callable[..., Any]  # the same function, by PyTorch
    replaces: tuple[Callable[..., Any], ...] = ()  # what `accelerate` and `record` take for it
    finish: Callable[[Call, Any], Any] | None = None  # its result, if that is not the operator's
    corrected: Callable[..., Any] | None = None  # runs in place of `in_torch`, if that can differ from the kernels

    def try_bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call | str:
        try:
            return self.bind(*args, **kwargs)
        except TypeError:  # PyTorch has further overloads and names of parameters
            return OTHER_OVERLOAD


def contiguous(call: Call) -> Call:
    return map_tensors(call, lambda _, tensor: tensor.contiguous())


@dataclass(frozen=True)
class Frontend:
    """An operator as PyTorch functions: `FRONTEND` in its frontend.py. Each function here takes a call."""

    call: Any  # the class of its calls
    entries: Mapping[str, TorchFunction]
    refusal: Callable[[Call], str | None]  # why the kernels do not cover the call, if they do not
    shape: Callable[[Call], dict[str, Value]]  # the fields that the host can see
    fallback: Launcher
    empty_result: Launcher  # with the sizes, strides and types of the plan's

    # Equal for calls that share a refusal, a shape and a plan. Runs on every call.
    signature: Callable[[Call], tuple] = layout_signature
    # With a copy of each tensor whose strides the kernels do not take. A traced graph may be given any.
    laid_out: Callable[[Call], Call] = contiguous
    traits: Callable[[Call], dict[str, Value]] = lambda call: {}  # the other fields. Reads the tensors
    evident: Callable[[Call], dict[str, Value]] = lambda call: {}  # those that sizes show. `signature` covers them
    check: Callable[[Call], None] = lambda call: None  # raises what a device assertion would, for CPU tensors
    arguments: Callable[[Call], tuple[str, tuple, dict[str, Any]]] | None = None  # if not the call's fields in order
    schema: str | None = None  # as torch.library spells the fields. Needed if a tensor is optional or in a list
    results: int = 1  # how many there are. Needed only of an operator that writes in place
    flops: Callable[..., int] | None = None  # a formula for PyTorch's FlopCounterMode

    # Gradients by field, from the call, a gradient for each result and then each written tensor, `needed`, and the
    # `saved_results`. `needed` is the call with a flag in place of each tensor. By default, the fallback's gradients.
    backward: Callable[[Call, Sequence[Any], Call, Sequence[Any]], Mapping[str, Any]] | None = None
    # From `needed`: the fields, or list entries such as `weights[2]`, whose contents `backward` reads. It gets a Spec
    # in place of each other tensor.
    read_by_backward: Callable[[Call], tuple[str, ...]] = lambda needed: needed._fields
    saved_results: tuple[int, ...] = ()  # by position
