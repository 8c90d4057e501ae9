"""Checks and times candidates in whichever process holds their buffers."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from search.measure.measurer import in_turns
from space.compat.torch_internals import hold_gpu
from space.compat.triton_internals import short_benchmarker
from space.device import INTERPRETER, Device
from tiletune.decorator.check.buffers import Buffers, free_bytes
from tiletune.decorator.check.output_check import Finding, Launching, OutputCheck, Rule

METHOD = "mean of the middle half of single launches, the cache flushed before each"
_MOST_LAUNCHES, _READING_S = 16, 0.01
_HEAD_START = 200_000  # GPU cycles for each launch, in which the host queues it
_ROUNDS, _SLOW_ROUNDS = 7, 3


class LaunchTimer:
    """`do_bench` is the user's own timer, as Triton's autotuner takes it."""

    def __init__(
        self,
        buffers: Buffers,
        rules: Mapping[str, Rule],
        expected: Mapping[str, Tensor],
        device: Device,
        do_bench: Callable[..., Any] | None = None,
    ) -> None:
        self.buffers, self._check, self._do_bench = buffers, OutputCheck(buffers, rules, expected), do_bench
        self._launches: dict[int, int] = {}  # in one reading, by candidate
        self._filler, self._on_device = None, device != INTERPRETER
        if self._on_device and not do_bench:
            size = min(4 * 1024 * device.cache_kb, free_bytes(torch.device("cuda", torch.cuda.current_device())) // 4)
            self._filler = torch.empty(size // 4, dtype=torch.int32, device="cuda")

    def measure(self, number: int, candidate: Launching, timed: bool) -> tuple[Finding, float]:
        """The memory ends as it was, since another task may read it."""
        measured = self._check.check(number, candidate), self._read(number, candidate) if timed else 0.0
        self.buffers.restore()
        return measured

    def retime(self, candidates: Sequence[tuple[int, Launching]]) -> list[list[float]]:
        """Each one's readings, taken in turns so that a drifting clock favours none."""
        readings: dict[int, list[float]] = {number: [] for number, _ in candidates}
        brief = self._filler is not None and all(self._launches.get(number, 9) > 2 for number in readings)
        for turn in range(_ROUNDS if brief else _SLOW_ROUNDS):
            for number, candidate in in_turns(candidates, turn):
                readings[number].append(self._read(number, candidate))
        self.buffers.restore()
        return list(readings.values())

    def close(self) -> None:
        self._check.close()

    def _read(self, number: int, candidate: Launching) -> float:
        """Microseconds per launch."""
        if self._do_bench:
            with short_benchmarker(1e3 * _READING_S) if self._on_device else contextlib.nullcontext():
                given = self._do_bench(partial(self._rewound, candidate), quantiles=(0.5, 0.2, 0.8))
            return 1e3 * float(given[0] if isinstance(given, Sequence) else given)
        began = time.perf_counter()
        if self._filler is None:  # under the interpreter, for tests of everything but the time
            self._rewound(candidate)
            return (time.perf_counter() - began) * 1e6
        if number not in self._launches:
            self._on_gpu(candidate, 1)
            self._launches[number] = max(1, min(_MOST_LAUNCHES, int(_READING_S / (time.perf_counter() - began))))
        return self._on_gpu(candidate, self._launches[number])

    def _rewound(self, candidate: Launching) -> None:
        self.buffers.rewind()
        candidate(lambda: None)

    def _on_gpu(self, candidate: Launching, launches: int) -> float:
        """As triton.testing.do_bench times a launch, in a twentieth of its time."""
        assert self._filler is not None
        marks = [[torch.cuda.Event(enable_timing=True) for _ in "se"] for _ in range(launches)]
        hold_gpu(_HEAD_START * launches)
        for start, end in marks:
            self.buffers.rewind()
            self._filler.zero_()
            start.record()
            candidate(end.record)
        end.synchronize()
        times = sorted(start.elapsed_time(end) for start, end in marks)
        return 1e3 * statistics.mean(times[launches // 4 : launches - launches // 4])
