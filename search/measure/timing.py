"""How a call is timed. docs/benchmarks.md gives the reasons."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from search.measure.measurer import in_turns, is_heavy
from space.compat.torch_internals import hold_gpu
from space.device import query_device
from space.task import Work
from space.workload import Shape

METHOD = "median of CUDA graph replays over distinct inputs, the cache flushed before each"
GRAPH_US = 1000  # long enough that the time to start a replay is lost in it
_ALIKE = 1.5  # the ratio of times within which heavy work shares a load
SUSTAINED_S = 0.5
_LONG_US = 5000  # spans several of the driver's time slices
_RUN_ONCE_US = 10_000  # a survey's shapes need far less, so there one call shows that such a kernel has lost
_BURST_SLACK = 1.3  # a burst leaves some of its writes in the cache


class Timer:
    """Times `function` on one of `inputs` after another, none of which is in the cache.

    Taking turns on a few inputs would not do. A kernel that streams its largest input past the cache
    leaves the smaller ones there, which made it look up to 6% faster.
    """

    def __init__(
        self, function: Callable[[Any], Any], inputs: Sequence[Any], gpu: bool = True, graph_us: float = GRAPH_US
    ) -> None:
        self._function, self._inputs = function, inputs
        self._calls = 2
        self._long_us = _if_long(partial(function, inputs[0])) if gpu and graph_us < GRAPH_US else None
        if self._long_us:
            return
        self._graph = _capture(self._cycle) if gpu else None
        # Starting a short graph is much of its time, so the right length may take two steps to find.
        while gpu and (calls := min(math.ceil(graph_us / (time_us := self.read(1))), len(inputs))) > 1.3 * self._calls:
            self._calls = calls
            self._graph = _capture(self._cycle)
        if gpu and graph_us < GRAPH_US and time_us > _RUN_ONCE_US:  # some calls do more work when they are captured
            self._long_us = time_us

    def read(self, readings: int) -> float:
        """Microseconds per call."""
        if self._long_us:
            return self._long_us
        if self._graph is None:  # under the interpreter, for tests of everything but the time
            began = time.perf_counter()
            self._cycle()
            return (time.perf_counter() - began) * 1e6 / self._calls
        marks = [[torch.cuda.Event(enable_timing=True) for _ in "se"] for _ in range(1 + readings)]
        for start, end in marks:  # the first replay is not read: it lets the host get ahead of the GPU
            flush_cache()
            start.record()
            self._graph.replay()
            end.record()
        end.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in marks[1:]) * 1e3 / self._calls

    def _cycle(self) -> None:
        for call in itertools.islice(itertools.cycle(self._inputs), self._calls):
            self._function(call)


class FixedWork:
    """What shows a GPU's drift. A part of it follows the memory's speed, and a part the processors' clock."""

    def __init__(self) -> None:
        self._large, self._small = torch.rand(2, 16 << 20, device="cuda"), torch.rand(2, 1 << 20, device="cuda")
        self._work(1)
        # A burst fits in one time slice, so it shows the speed of a GPU that was busy from the start.
        burst_us = Timer(self._work, [1, 1]).read(9)
        self.at_most_us = _BURST_SLACK * burst_us
        self._repeats = math.ceil(_LONG_US / 2 / burst_us)
        self._timer = Timer(self._work, [self._repeats] * 2)

    def read(self) -> float:
        return self._timer.read(1) / self._repeats

    def _work(self, repeats: int) -> None:
        for _ in range(repeats):
            torch.neg(self._large[0], out=self._large[1])
            for _ in range(6):
                torch.sin(self._small[0], out=self._small[1])


fixed_work = cache(FixedWork)


def alternate(
    timers: Sequence[Timer], rounds: int, work: Work | None = None, sustained_s: float = SUSTAINED_S
) -> list[list[float]]:
    """Each timer's readings, taken in turns so that a drifting clock favours none.

    `work` that is heavy in arithmetic takes turns only with timers of about its speed. A much slower kernel draws less
    power: in shared turns it would run at the others' lower clock, and raise theirs.
    """
    if not (work and is_heavy(work)):
        return _rounds(timers, rounds, 0)
    first = {timer: timer.read(3) for timer in timers}
    readings: dict[Timer, list[float]] = {}
    while left := [timer for timer in timers if timer not in readings]:
        alike = [timer for timer in left if first[timer] <= _ALIKE * min(first[each] for each in left)]
        readings.update(zip(alike, _at_power_limit(alike, rounds, sustained_s), strict=True))
    return [readings[timer] for timer in timers]


def _at_power_limit(timers: Sequence[Timer], rounds: int, sustained_s: float) -> list[list[float]]:
    """The timers run unread for `sustained_s`, and are then read for at least as long under a swinging clock."""
    _rounds(timers, 0, sustained_s)
    readings = _rounds(timers, rounds, sustained_s)
    return levelled(readings) if len(timers) > 1 else readings  # levelling would erase a lone timer's spread


def levelled(readings: Sequence[Sequence[float]]) -> list[list[float]]:
    """Each round scaled to the speed of the median round, which keeps every ratio within it."""
    levels = [statistics.geometric_mean(taken) for taken in zip(*readings, strict=True)]
    usual = statistics.median(levels)
    return [[time_us * usual / level for time_us, level in zip(own, levels, strict=True)] for own in readings]


def _rounds(timers: Sequence[Timer], least: int, least_s: float) -> list[list[float]]:
    readings: list[list[float]] = [[] for _ in timers]
    order, until, taken = list(enumerate(timers)), time.monotonic() + least_s, 0
    while taken < least or time.monotonic() < until:
        for at, timer in in_turns(order, taken):
            readings[at].append(timer.read(2))
        taken += 1
    return readings


def queued_us(function: Callable[[], Any], readings: int = 11) -> float:
    """For what cannot be captured. The GPU is held up until the host has queued every call, each after a flush."""
    function()
    marks = [[torch.cuda.Event(enable_timing=True) for _ in "se"] for _ in range(readings)]
    hold_gpu(1_000_000 * readings)
    for start, end in marks:
        flush_cache()
        start.record()
        function()
        end.record()
    end.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in marks) * 1e3


def flush_cache() -> None:
    """By a read, which leaves nothing to write back."""
    _filler().max()


def host_us(function: Callable[[], Any], gpu: bool = True) -> float:
    """The host's time for one eager call. Batches are short, so the GPU's queue never fills."""
    batches, calls = [], 20 if gpu else 1
    for _ in range(9 if gpu else 1):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        batches.append((time.perf_counter() - start) * 1e6 / calls)
        if gpu:
            torch.cuda.synchronize()
    return statistics.median(batches)


def ceiling_gbs() -> float:
    """What an elementwise kernel moves, reads plus writes. A plain copy would become a slower memcpy node."""
    source = torch.rand(min(1 << 30, torch.cuda.mem_get_info()[0] // 8) // 4, device="cuda")
    target = torch.empty_like(source)
    torch.neg(source, out=target)
    timer = Timer(lambda _: torch.neg(source, out=target), [None] * 4)
    return 2 * source.nbytes / timer.read(9) / 1e3


def ceiling_tflops(work: Work, shape: Shape) -> float | None:
    """None unless the work is heavy in arithmetic. Only a shape that can ask for TF32 computes in f32."""
    if not is_heavy(work) or not torch.cuda.is_available():
        return None
    return _product_tflops(shape.get("dtype") == "f32" and "tf32" in shape, bool(shape.get("tf32")))


@cache
def _product_tflops(single: bool, tf32: bool) -> float:
    """What the vendor's library reaches on a large square product, in a short burst."""
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.float32 if single else torch.float16)
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        a @ b.T  # what a first call sets up cannot be captured
        return round(2 * 8192**3 / Timer(lambda _: a @ b.T, [None] * 2).read(3) / 1e6, 1)
    finally:
        settings.fp32_precision = before


def _if_long(call: Callable[[], Any]) -> float | None:
    """The microseconds of one call, if the GPU is far slower at it than the host. A first call may set things up."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    queued = time.perf_counter()
    torch.cuda.synchronize()
    host_us, whole_us = (queued - began) * 1e6, (time.perf_counter() - began) * 1e6
    return whole_us if whole_us > max(_RUN_ONCE_US, 10 * host_us) else None


def _capture(body: Callable[[], Any], pool: Any = None) -> torch.cuda.CUDAGraph:
    """As torch.cuda.graph does, without the garbage collection that would cost more than a trial."""
    graph = torch.cuda.CUDAGraph()
    pool = pool or _first_graph().pool()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin(pool)
        try:
            body()
        finally:
            graph.capture_end()
    return graph


@cache
def _first_graph() -> torch.cuda.CUDAGraph:
    """Keeps alive the memory pool that all later graphs share."""
    return _capture(lambda: torch.ones(1, device="cuda"), torch.cuda.graph_pool_handle())


@cache
def _filler() -> torch.Tensor:
    return torch.rand(3 * 1024 * query_device(torch.cuda.current_device()).cache_kb // 4, device="cuda")


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
