"""How a call is timed. docs/benchmarks.md gives the reasons."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

METHOD = "median of CUDA graph replays over rotating inputs"
_GRAPH_US = 800  # long enough that the gap between two replays is lost in it


class Timer:
    """Times `function`, called on each of `inputs` in turn so that none is still in the cache."""

    def __init__(self, function: Callable[[Any], Any], inputs: Sequence[Any], gpu: bool = True) -> None:
        self._function, self._inputs = function, inputs
        self._calls = len(inputs)
        self._graph = _capture(self._cycle) if gpu else None
        if gpu and (cycles := math.ceil(_GRAPH_US / (self.read(1) * len(inputs)))) > 1:
            self._calls *= cycles
            self._graph = _capture(self._cycle)

    def read(self, readings: int) -> float:
        """Microseconds per call."""
        if self._graph is None:  # under the interpreter, for tests of everything but the time
            start = time.perf_counter()
            self._cycle()
            return (time.perf_counter() - start) * 1e6 / self._calls
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(readings + 1)]
        for mark in marks:  # the first replay warms up, and lets the host get ahead of the GPU
            self._graph.replay()
            mark.record()
        marks[-1].synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1e3 / self._calls

    def _cycle(self) -> None:
        for call in itertools.islice(itertools.cycle(self._inputs), self._calls):
            self._function(call)


def alternate(timers: Sequence[Timer], rounds: int) -> list[list[float]]:
    """Each timer's readings, taken in turns so that a drifting clock favours none."""
    readings: list[list[float]] = [[] for _ in timers]
    for turn in range(rounds):
        order = list(enumerate(timers))
        for at, timer in reversed(order) if turn % 2 else order:
            readings[at].append(timer.read(2))
    return readings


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
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
