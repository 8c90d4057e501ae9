"""The tasks that workers run for an operator. Those that use a GPU hold its lock.

Each imports torch itself, so that the search can name these functions without waiting seconds for that.
"""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from costmodel.runlog import Setup
from search.measure.compiler import compile_plan
from search.measure.drift import DriftCheck
from search.measure.measurer import FinalRounds
from search.workers.fork_server import still_waiting
from search.workers.gpu_lock import gpu_key, gpu_lock
from space.compat.triton_internals import build_launcher
from space.device import INTERPRETER, Device, query_device
from space.knobs import Config
from space.registry import find_operator
from space.workload import Workload

if TYPE_CHECKING:
    from search.measure.plan_timer import PlanTimer

Place = tuple[int, bool]  # the GPU's index, and whether the interpreter stands in for it

_timers: list[PlanTimer] = []  # a worker holds one at a time


def list_gpus(interpret: bool) -> list[tuple[str, Device]]:
    """Each visible GPU's lock and model. The interpreter poses as two."""
    import torch

    if interpret:
        return [(_key((index, True)), INTERPRETER) for index in range(2)]
    torch.cuda.init()  # raises with the reason if it cannot
    return [(gpu_key(index), query_device(index)) for index in range(torch.cuda.device_count())]


def probe(place: Place) -> Setup:
    import torch
    import triton

    from search.measure import timing

    versions: dict[str, Any] = {"triton": triton.__version__, "torch": str(torch.__version__)}
    if place[1]:
        return Setup(INTERPRETER, "gpu", "wall clock under the interpreter", **versions)
    with turn(place):
        driver = _nvidia_driver() or (f"ROCm {torch.version.hip}" if torch.version.hip else None)
        ceiling = round(timing.ceiling_gbs(), 1)
        return Setup(query_device(place[0]), "gpu", timing.METHOD, driver, **versions, ceiling_gbs=ceiling)


def compile_config(
    address: str, workload: Workload, device: Device, config: Config, with_launchers: bool = False
) -> tuple[None, float]:
    """The binary lands in Triton's cache. Without its launcher, the process that times must wait for that."""
    start, op = time.perf_counter(), find_operator(address)
    plan = op.plan_for(workload, config, device)
    if device != INTERPRETER:
        for binary in compile_plan(plan, device):
            if with_launchers:
                build_launcher(binary)
    return None, round(time.perf_counter() - start, 2)


def prepare(place: Place, address: str, workload: Workload, setup: Setup, brief: bool) -> None:
    import torch

    from search.measure.plan_timer import PlanTimer
    from search.measure.timing import fixed_work

    with turn(place):
        if not place[1]:
            fixed_work()  # before the inputs fill the memory
        _timers.clear()
        torch.cuda.empty_cache()
        _timers.append(PlanTimer(find_operator(address), workload, setup, brief))


def measure(place: Place, drift: DriftCheck | None, config: Config) -> tuple[float, list[float]]:
    with turn(place):
        return round(_timers[0].measure(config), 3), _drift_readings(place, drift)


def check_again(place: Place, config: Config) -> None:
    with turn(place):
        _timers[0].check(config, -1)


def difference(place: Place, config: Config) -> float:
    with turn(place):
        return _timers[0].difference(config)


def retime(place: Place, drift: DriftCheck | None, configs: Sequence[Config]) -> tuple[FinalRounds, list[float]]:
    with turn(place):
        return _timers[0].retime(configs), _drift_readings(place, drift)


def _drift_readings(place: Place, drift: DriftCheck | None) -> list[float]:
    from search.measure.timing import fixed_work

    if drift is None:
        return []
    if place[1]:
        return [drift.read(partial(_host_work, 500_000))]
    reading = drift.read(fixed_work().read)
    return [reading, min(reading, fixed_work().at_most_us)]


@contextlib.contextmanager
def turn(place: Place) -> Iterator[None]:
    import torch

    index, interpret = place
    with gpu_lock(_key(place), still_waiting):
        if not interpret:
            torch.cuda.set_device(index)
        yield
        if not interpret:
            torch.cuda.synchronize()


@cache
def _key(place: Place) -> str:
    return f"interpreter-{place[0]}" if place[1] else gpu_key(place[0])


def _host_work(count: int) -> float:
    began = time.perf_counter()
    sum(range(count))
    return time.perf_counter() - began


def _nvidia_driver() -> str | None:
    with contextlib.suppress(OSError):
        nvml, version = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(96)
        if nvml.nvmlInit_v2() == 0 and nvml.nvmlSystemGetDriverVersion(version, len(version)) == 0:
            return version.value.decode()
    return None
