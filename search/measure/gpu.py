"""A GPU of this machine: a pool compiles on every core while one process checks and times."""

from __future__ import annotations

import logging
import os
from functools import cached_property
from pathlib import Path

from costmodel.runlog import Setup
from search.measure import gpu_tasks
from search.measure.builder import Builder
from search.measure.drift import DriftCheck
from search.measure.plan_measurer import SETUP_S, PlanBuilder, PlanMeasurer, TimingProcess
from search.measure.runner import Runner
from search.workers.worker import ForkServer, Worker
from space.device import Device
from space.errors import InputError
from space.task import Task

_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvgpu")
_log = logging.getLogger("tiletune")


def gpu_present() -> bool:
    """Whether this machine shows us a GPU, usable or not. Needs no torch."""
    hidden = any(os.environ.get(f"{api}_VISIBLE_DEVICES") in ("", "-1") for api in ("CUDA", "HIP"))
    return not hidden and any(Path(file).exists() for file in _DEVICE_FILES)


class Gpu:
    """The processes that serve one GPU. They start in the background, and workloads take turns on them."""

    def __init__(
        self,
        compile_limit_s: float = 20.0,
        run_limit_s: float = 30.0,
        interpret: bool = False,
        index: int = 0,
        beside: Gpu | None = None,
    ) -> None:
        """`index` counts the visible GPUs. One that is `beside` another shares its fork server, and ends with it."""
        self.compile_limit_s, self.run_limit_s, self.place = compile_limit_s, run_limit_s, (index, interpret)
        self._server: ForkServer = beside._server if beside else ForkServer()
        self._beside = beside
        self._others: list[Gpu] = []
        # Compilers yield to the process that feeds the GPU.
        self.compilers = [Worker(self._server, niceness=10) for _ in os.sched_getaffinity(0)]
        self.timer = Worker(self._server)
        self._timing = TimingProcess(self.timer, self.place, run_limit_s)
        self.timer.start(gpu_tasks.probe, self.place, limit_s=SETUP_S)

    @cached_property
    def setup(self) -> Setup:
        if (reply := self.timer.finish()).failure:
            raise InputError(
                f"this machine has a GPU, but torch and Triton cannot use it: {reply.message.rstrip('.')}. "
                "Install builds of them for this GPU, or pass --replay to search recorded times."
            )
        return reply.value

    @cached_property
    def drift(self) -> DriftCheck:
        index, interpret = self.place
        return DriftCheck(f"GPU {index} ({self.setup.device.name})", tolerance=3.0 if interpret else 0.1, every_s=2.0)

    def device(self) -> Device:
        return self.setup.device

    def runner(self, task: Task, builder: Builder | None = None) -> Runner:
        device = self.setup.device
        if (needed := task.op.work(task.workload).memory) > 0.9 * device.memory_mb * 2**20:
            raise InputError(
                f"{task.workload} needs {needed / 2**30:,.1f} GB, and the {device.name} has "
                f"{device.memory_mb / 1024:.1f} GB. Choose a smaller shape."
            )
        builder = builder or PlanBuilder(task, device, self.compilers, self.compile_limit_s)
        slots = len(self.compilers) + 4  # a few more, so that the GPU has a queue
        return Runner(task, PlanMeasurer(task, self.setup, self._timing, self.drift), builder, slots)

    def with_others(self, most: int) -> list[Gpu]:
        """This GPU and the other visible ones, up to `most` of each model. They divide the cores among them."""
        taken, interpret = [self.setup.device], self.place[1]
        listed = self.timer.call(gpu_tasks.list_gpus, interpret, limit_s=SETUP_S).value or []
        for index, (_, device) in enumerate(listed):
            if index != self.place[0] and sum(map(device.same_model, taken)) < most:
                taken.append(device)
                self._others.append(Gpu(self.compile_limit_s, self.run_limit_s, interpret, index, self))
        usable = [self]
        for other in self._others:
            try:
                usable += [other] if other.setup else []
            except InputError as error:
                _log.warning("GPU %d is left out: %s", other.place[0], error)
        for gpu in usable:
            while len(gpu.compilers) > max(1, len(os.sched_getaffinity(0)) // len(usable)):
                gpu.compilers.pop().close()
        return usable

    def close(self) -> None:
        for other in self._others:
            other.close()
        for worker in (*self.compilers, self.timer):
            worker.close()
        if not self._beside:
            self._server.close()

    def __enter__(self) -> Gpu:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
