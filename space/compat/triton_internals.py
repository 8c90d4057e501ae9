"""Triton's private interfaces, and what differs between its versions. Each function imports Triton itself."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import inspect
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial, wraps
from types import SimpleNamespace
from typing import Any

from space.device import Device

_TF32_TENSOR_MAP = 11  # the driver's CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
_CARVEOUT = 9  # CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
_RESERVED_BYTES = 1024  # of shared memory, which the driver adds to each program's


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, as much as a process without its source needs to launch it."""

    files: dict[str, str]
    hash: str
    signature: dict[str, Any]
    constants: tuple[tuple[int, ...], ...]
    resources: dict[str, float]

    @classmethod
    def of(cls, compiled: Any) -> Binary:
        signature = {name: without_names(kind) for name, kind in compiled.src.signature.items()}
        files, constants = dict(compiled.metadata_group), tuple(compiled.src.constants)
        return cls(files, compiled.hash, signature, constants, resources_of(compiled))

    def load(self) -> Any:
        from triton.compiler import CompiledKernel

        function = SimpleNamespace(arg_names=list(self.signature), launch_metadata=None)
        source = SimpleNamespace(fn=function, signature=self.signature, constants=dict.fromkeys(self.constants))
        return CompiledKernel(source, self.files, self.hash)


def resources_of(compiled: Any) -> dict[str, float]:
    """Its `shared_bytes`, and each thread's `registers` and bytes of `spills` if they can be read. Needs no GPU."""
    import triton

    found = {"shared_bytes": float(compiled.metadata.shared)}
    with contextlib.suppress(OSError, RuntimeError, StopIteration, subprocess.SubprocessError):
        if "amdgcn" in compiled.asm:
            text, fields = compiled.asm["amdgcn"], (r"\.vgpr_count:\s*", r"\.private_segment_fixed_size:\s*")
        else:
            cubin = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
            text, fields = (
                subprocess.run(command, capture_output=True, text=True, timeout=10).stdout,
                ("REG:", "STACK:"),
            )
        for name, field in zip(("registers", "spills"), fields, strict=True):
            if number := re.search(rf"{field}(\d+)", text):
                found[name] = float(number[1])
    return found


def compile_variables() -> dict[str, str]:
    """Those of the environment that change what Triton compiles."""
    from triton._C.libtriton import get_cache_invalidating_env_vars

    names = (*get_cache_invalidating_env_vars(), "TRITON_F32_DEFAULT", "TRITON_DEFAULT_FP_FUSION", "TRITON_DEBUG")
    return {name: os.environ[name] for name in (*names, "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS") if name in os.environ}


def jit_options(jit: Any) -> dict[str, Any] | None:
    """What `triton.jit` was given that changes the binary. None for a `constexpr_function`."""
    if not isinstance(jit, kernel_types()):
        return None
    given = getattr(jit, "kwargs", vars(jit))  # the interpreter keeps them apart
    lists = {name: list(given.get(name) or ()) for name in ("do_not_specialize", "do_not_specialize_on_alignment")}
    return lists | {name: given.get(name) for name in ("debug", "noinline")}


def with_source(jit: Any, text: str) -> Any:
    """A kernel like this one, with another text of the same function. The interpreter reads its own, and gets `jit`."""
    import triton

    if not isinstance(jit, triton.JITFunction):
        return jit
    twin = triton.JITFunction(jit.fn, launch_metadata=jit.launch_metadata, **jit_options(jit) or {})
    twin.pre_run_hooks = jit.pre_run_hooks
    twin._unsafe_update_src(text)
    return twin


def is_gluon(jit: Any) -> bool:
    return hasattr(jit, "is_gluon") and jit.is_gluon()


def without_names(value: Any) -> Any:
    """Named tuples as plain ones, whose class every process has."""
    return tuple(map(without_names, value)) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class _AbsentGpu:
    """As much of a Triton driver as compiling asks for."""

    device: Device

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if self.device.vendor == "amd":
            return GPUTarget("hip", self.device.arch, self.device.warp_size)
        return GPUTarget("cuda", self.device.capability, self.device.warp_size)

    def get_current_device(self) -> str:
        return self.device.arch  # Triton keeps each device's binaries under this key

    def get_current_stream(self, device: str) -> None:
        return None


@contextlib.contextmanager
def targeting(device: Device) -> Iterator[None]:
    """Within the block Triton compiles for `device`, and needs no GPU."""
    from triton.runtime import driver

    before = driver._active
    driver.set_active(_AbsentGpu(device))
    try:
        yield
    finally:
        driver.set_active(before)


def hash_triton() -> str:
    """The first compile of a process does this, which takes a second. A fork inherits the result."""
    from triton.runtime.cache import triton_key

    return triton_key()


@contextlib.contextmanager
def helpers_hashed_first() -> Iterator[None]:
    """Within the block, a kernel gets the same key for Triton's cache in every process.

    In Triton 3.6, a helper's global constants count towards the key only if something has hashed that helper before.
    A process that met the kernels in another order would then compile them all again.
    """
    from triton.runtime.jit import DependenciesFinder

    update = inspect.unwrap(DependenciesFinder._update_hash)  # another thread may be within the block

    @wraps(update)
    def with_key(finder: Any, helper: Any) -> None:
        hash(helper.cache_key)
        update(finder, helper)

    DependenciesFinder._update_hash = with_key
    try:
        yield
    finally:
        DependenciesFinder._update_hash = update


def loaded_launcher(binary: Any) -> tuple[Callable[..., None], tuple]:
    """A compiled kernel's launcher, and what it takes between the stream and the kernel's own arguments.

    This loads the kernel, so one that does not fit the current GPU raises here.
    """
    if isinstance(run := binary.run, partial):  # what Triton leaves of a binary that did not load, which raises again
        run()
    return run, (binary.function, binary.packed_metadata, None, None, None)


@cache
def with_carveout(binary: Any, resident: int) -> Any:
    """A loaded copy that asks NVIDIA's driver for just the shared memory of `resident` programs on a multiprocessor.

    The driver keeps that wish with the function, and larger grids go on using the original.
    """
    from triton.compiler.compiler import max_shared_mem
    from triton.runtime import driver

    twin = copy.copy(binary)
    twin.module = twin.function = twin._run = None
    function = ctypes.c_void_p(loaded_launcher(twin)[1][0])
    most = max_shared_mem(driver.active.get_current_device())
    share = resident * (twin.metadata.shared + _RESERVED_BYTES) / (most + _RESERVED_BYTES)
    cuda = ctypes.CDLL("libcuda.so.1")  # both calls are hints, so a refusal changes no result
    cuda.cuFuncSetCacheConfig(function, 0)  # over 48 KB, Triton has asked for all of the shared memory
    cuda.cuFuncSetAttribute(function, _CARVEOUT, min(100, math.ceil(100 * share)))
    return twin


def build_launcher(binary: Any) -> None:
    """Into Triton's cache, and with no GPU context. Up to 3.6, it compiles a C module for each signature."""
    with contextlib.suppress(Exception):  # loading the binary builds it too, and reports what fails
        from triton.backends.nvidia import driver

        if binary.metadata.target.backend == "cuda" and hasattr(driver, "make_launcher"):
            driver.CudaLauncher(binary.src, binary.metadata)


def stream_reader() -> Callable[[int], int]:
    """From a GPU's index to the handle of its current stream."""
    from triton.runtime import driver

    return driver.active.get_current_stream


def rebased(fields: Mapping[str, Any], kind: type, tensor: Any) -> Any:
    """A tensor descriptor with these fields for another tensor, without the checks that its example has passed."""
    descriptor: Any = object.__new__(kind)
    descriptor.__dict__.update(fields, base=tensor)
    return descriptor


def round_to_tf32(binary: Any, descriptors: Sequence[bool]) -> None:
    """Makes its launches map those of its descriptors as TF32. Triton has a flag for that only from 3.7 on."""
    if any(descriptors):
        for layout, rounds in zip(binary.metadata.tensordesc_meta or (), descriptors, strict=False):
            if rounds:
                layout["elem_type"] = _TF32_TENSOR_MAP


def is_jit(value: Any) -> bool:
    """Whether it is a kernel, a helper or a constexpr function, compiled or interpreted, with or without wrappers."""
    return isinstance(value, _jit_types())


def kernel_types() -> tuple[type, ...]:
    """Of what `triton.autotune` and `triton.jit` make, without or with the interpreter."""
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    return triton.runtime.Autotuner, triton.JITFunction, InterpretedFunction


def function_of(kernel: Any) -> Any:
    """The Python function under all of its decorators."""
    return function_of(kernel.fn) if hasattr(kernel, "fn") else kernel


def after_each_definition(listener: Callable[[Any], None]) -> None:
    """It gets each object of the `kernel_types` once Triton has set that up, which a subclass may go on with."""

    def follow(kind: Any) -> None:
        original = kind.__init__

        @wraps(original)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            listener(self)

        kind.__init__ = __init__

    for kind in kernel_types():
        follow(kind)


def may_be_traced() -> bool:
    """Whether PyTorch has loaded what it traces Triton's kernels with."""
    return "torch._higher_order_ops.triton_kernel_wrap" in sys.modules


def store_of(group: Any) -> Any:
    """The key-value store of a process group, whose keys no other group sees."""
    from torch.distributed.distributed_c10d import _get_process_group_store

    return _get_process_group_store(group)


def own_timer_of(tuner: Any) -> Callable[..., Any] | None:
    """An Autotuner's `do_bench`, unless that is Triton's. A library may set it later, or define it in a subclass."""
    import triton

    of_a_subclass = getattr(type(tuner), "do_bench", None) is not getattr(triton.runtime.Autotuner, "do_bench", None)
    timer = tuner.do_bench if of_a_subclass else vars(tuner).get("do_bench")
    return tuner._do_bench if timer in (None, triton.testing.do_bench) else timer


@contextlib.contextmanager
def short_benchmarker(milliseconds: float) -> Iterator[None]:
    """Within the block, the active driver's timer repeats a launch for this long, and not for 100 ms.

    A library's own timer often only wraps that one.
    """
    import triton

    driver = triton.runtime.driver.active
    short = partial(driver.get_benchmarker(), warmup=milliseconds / 5, rep=milliseconds)
    driver.get_benchmarker = lambda: short
    try:
        yield
    finally:
        vars(driver).pop("get_benchmarker", None)


@cache
def times_a_lone_config() -> bool:
    """Whether Triton's autotuner times, and so resets the arguments for, the one config that pruning leaves."""
    import triton

    timed: list[object] = []

    def do_bench(launch: object, quantiles: Sequence[float]) -> list[float]:
        timed.append(launch)
        return [1.0] * len(quantiles)

    kernel = SimpleNamespace(fn=do_bench, run=lambda **_: None)
    tuner = triton.runtime.Autotuner(kernel, [], [triton.Config({})] * 2, [], None, None, do_bench=do_bench)
    tuner.prune_configs, tuner.cache_results = lambda _: tuner.configs[:1], False
    with contextlib.redirect_stdout(None), contextlib.suppress(AttributeError):  # a listener wants a real kernel
        tuner.run()
    return bool(timed)


@contextlib.contextmanager
def intercepting_launches(intercept: Callable[..., Any]) -> Iterator[None]:
    """Each launch goes to `intercept(launch, kernel, args, kwargs)`, except those that it makes itself."""
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    kind = InterpretedFunction if triton.knobs.runtime.interpret else triton.JITFunction
    original = kind.run

    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup"):
            return original(kernel, *args, **kwargs)
        kind.run = original
        try:
            return intercept(partial(original, kernel, *args, **kwargs), kernel, args, kwargs)
        finally:
            kind.run = run

    kind.run = run
    try:
        yield
    finally:
        kind.run = original


def registers_and_spills(binary: Any) -> tuple[int, int]:
    """Of each thread of a kernel that has been launched. Spills are in 32-bit words."""
    return binary.n_regs, binary.n_spills


def hold_gluon_modules() -> None:
    """Prevents the "nanobind: leaked" lines that Triton 3.9 prints at exit after compiling a Gluon kernel.

    Its C++ never releases some of Gluon's classes, which keep their modules' globals alive. At exit Python clears the
    globals of the modules that something still holds, and `sys` is the last to go.
    """
    if "triton.experimental.gluon" in sys.modules:
        vars(sys)["_tiletune_gluon_modules"] = _gluon_modules(len(sys.modules))


@lru_cache(maxsize=1)
def _gluon_modules(imported: int) -> list[Any]:
    return [module for name, module in list(sys.modules.items()) if name.startswith("triton.experimental.gluon")]


@cache
def _jit_types() -> tuple[type, ...]:
    from triton.runtime.jit import JITCallable, KernelInterface

    return JITCallable, KernelInterface
