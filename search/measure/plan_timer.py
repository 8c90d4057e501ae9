"""Checks and times an operator's configs, in the process that uses the GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from costmodel.runlog import Setup
from search.measure import timing
from search.measure.measurer import FinalRounds, median_us
from space.device import INTERPRETER
from space.knobs import Config
from space.launcher import make_launcher
from space.operator import Launcher, Operator
from space.plan import Call, as_tuple, describe, run_on_copies, with_copies, with_free_lengths
from space.schedule import Rival
from space.workload import Workload


class Effort(NamedTuple):
    graph_us: float
    most_inputs: int
    rounds: int  # for the finalists
    sustained_s: float


_FULL, _BRIEF = Effort(timing.GRAPH_US, 256, 9, timing.SUSTAINED_S), Effort(300, 48, 3, 0.05)
_HIDES_HOST_US = 100  # behind a longer kernel, the host's time does not matter
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)


class WrongResult(Exception):
    pass


class PlanTimer:
    """One workload's inputs on one device, and their reference results."""

    def __init__(self, op: Operator, workload: Workload, setup: Setup, brief: bool = False) -> None:
        self._effort = _BRIEF if brief else _FULL
        self._op, self._device, self._gpu = op, setup.device, setup.device != INTERPRETER
        self._where = torch.device("cuda", torch.cuda.current_device()) if self._gpu else torch.device("cpu")
        self._inputs, self._work = distinct_inputs(op, workload, setup, self._effort), op.work(workload)
        self._ceiling_tflops = timing.ceiling_tflops(self._work, workload.shape)
        # Timing changes what an operator writes in place, so the two calls that are checked have their own copies.
        self._checked = {which: with_copies(self._inputs[which], op.writes) for which in (0, -1)}
        self._expected: dict[int, tuple[Any, Any]] = {0: op.reference(self._checked[0])}

    def check(self, config: Config, which: int = 0) -> None:
        """Raise unless `config` turns poisoned buffers into the reference result, for the first input or the last."""
        if which not in self._expected:
            self._expected[which] = self._op.reference(self._checked[which])
        result = run_on_copies(self._launcher(config, poisoned), self._op.writes, self._checked[which])
        compare(result, *self._expected[which])

    def measure(self, config: Config) -> float:
        self.check(config)
        return self._timer(self._launcher(config)).read(3)

    def difference(self, config: Config) -> float:
        """The largest between its result and PyTorch's, as a share of PyTorch's largest value."""
        functions = self._launcher(config), self._op.frontend.fallback
        ours, theirs = (as_tuple(run_on_copies(each, self._op.writes, self._checked[0])) for each in functions)
        return max(map(_relative_difference, ours, theirs))

    def retime(self, configs: Sequence[Config]) -> FinalRounds:
        rivals = self._op.rivals()
        functions = [*map(self._launcher, configs), *rivals.values()]
        for rival in rivals.values() if self._effort is _FULL else ():  # a brief timer makes that call itself
            rival(self._inputs[0])  # what it sets up on a first call cannot be captured
        timers = list(map(self._timer, functions))
        *_, rounds, sustained_s = self._effort
        readings = timing.alternate(timers, rounds if self._gpu else 2, self._work, sustained_s)
        final = FinalRounds.of(zip(configs, readings, strict=False))

        def host_us(at: int) -> float | None:
            if self._effort is _BRIEF and median_us(readings[at]) > _HIDES_HOST_US:
                return None
            return round(timing.host_us(partial(functions[at], self._inputs[0]), self._gpu), 1)

        timed = [Rival(name, median_us(readings[at]), host_us(at)) for at, name in enumerate(rivals, len(configs))]
        fastest, winner = (
            min(timed, key=lambda each: each.time_us, default=None),
            configs.index(final.timings[0].config),
        )
        return replace(final, rival=fastest, host_us=host_us(winner), ceiling_tflops=self._ceiling_tflops)

    def _launcher(self, config: Config, empty: Any = None) -> Launcher:
        described = with_free_lengths(describe(self._inputs[0]), self._op.free)
        plan = self._op.plan(described, config, self._device)
        return make_launcher(plan, described, self._where, empty, self._op.writes)

    def _timer(self, function: Any) -> timing.Timer:
        return timing.Timer(function, self._inputs, self._gpu, self._effort.graph_us)


def distinct_inputs(op: Operator, workload: Workload, setup: Setup, effort: Effort = _FULL) -> list[Call]:
    """Enough calls to fill a timer's graph, or as many as fit."""
    work, gpu = op.work(workload), setup.device != INTERPRETER
    least_us = work.bytes / (setup.ceiling_gbs or 1) / 1e3
    wanted = min(math.ceil(effort.graph_us / least_us) + 1, effort.most_inputs) if gpu else 2
    calls = []
    for call in op.inputs(workload, torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")):
        calls.append(call)
        if len(calls) == wanted or (gpu and torch.cuda.mem_get_info()[0] < work.memory + work.bytes):
            break
    return calls


def poisoned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """In place of torch.empty_strided, so that what a kernel fails to write cannot look right."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if dtype in _SIGNED:
        return tensor.fill_(torch.iinfo(dtype).max)
    # NaN where the type has one, and else an extreme or invalid value.
    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(255)
    return tensor


def _relative_difference(result: torch.Tensor, expected: torch.Tensor) -> float:
    """Over the elements that are finite in both. `compare` has judged the others."""
    gaps, sizes = result.double().sub(expected), expected.double()
    gap, size = (float(each.abs().nan_to_num_(0, 0).max()) for each in (gaps, sizes))
    return gap / size if size else gap


def compare(result: Any, expected: Any, slack: Any) -> None:
    """Three tensors, or three tuples of them."""
    if isinstance(expected, tuple):
        for each in zip(result, expected, slack, strict=True):
            compare(*each)
        return
    if result.shape != expected.shape:
        raise WrongResult(f"the result's shape is {tuple(result.shape)}, not {tuple(expected.shape)}")
    if result.dtype is expected.dtype and result.dtype in (torch.bool, torch.float4_e2m1fn_x2):
        result, expected = result.view(torch.uint8), expected.view(torch.uint8)
    elif result.is_floating_point() and result.itemsize == 1:  # PyTorch has no arithmetic in float8
        result, expected = result.double(), expected.double()
    elif result.dtype in (torch.uint16, torch.uint32, torch.uint64):  # nor does it promote these
        result, expected = result.long(), expected.long()
    inexact = expected.is_floating_point() or expected.is_complex()
    right = (result - expected).abs() <= slack if inexact else result == expected
    if not right.all():
        right |= (result == expected) | (result.isnan() & expected.isnan())
        if wrong := int((~right).sum()):
            raise WrongResult(f"{wrong} of {right.numel()} elements differ from the reference")
