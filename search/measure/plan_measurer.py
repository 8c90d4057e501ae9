"""The builder and the measurer for an operator's plans. Both work in other processes, and this one needs no torch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVarTuple

from costmodel.runlog import Setup, Trial
from search.measure import gpu_tasks
from search.measure.builder import Builder, Candidate
from search.measure.drift import DriftCheck
from search.measure.measurer import FinalRounds, Measurer, concluded
from search.workers.worker import Reply, Worker
from space.device import Device
from space.errors import TiletuneError
from space.knobs import Config
from space.task import Task
from space.workload import Workload

SETUP_S = 180.0
_Arguments = TypeVarTuple("_Arguments")


@dataclass
class TimingProcess:
    """The one worker that uses a GPU. It holds the inputs of one workload at a time."""

    worker: Worker
    place: gpu_tasks.Place
    limit_s: float  # for one trial
    holds: tuple[int | None, Workload, bool] | None = None  # the process, its workload, and whether it times briefly


class PlanBuilder(Builder):
    def __init__(self, task: Task, device: Device, workers: Sequence[Worker], limit_s: float) -> None:
        super().__init__(workers)
        self._target, self._limit_s = (task.op.address, task.workload, device), limit_s

    def start(self, worker: Worker, candidate: Candidate) -> None:
        worker.start(gpu_tasks.compile_config, *self._target, candidate.trial.config, limit_s=self._limit_s)


class PlanMeasurer(Measurer):
    def __init__(self, task: Task, setup: Setup, timer: TimingProcess, drift: DriftCheck) -> None:
        self.setup, self.space = setup, task.op.space(task.workload, setup.device)
        self._task, self._timer, self._worker, self._drift = task, timer, timer.worker, drift
        self._running: Trial | None = None
        self._preparing = False

    @property
    def busy(self) -> Sequence[Worker]:
        return [self._worker] if self._running or self._preparing else []

    def advance(self, built: deque[Candidate], builder: Builder, may_block: bool) -> list[Trial]:
        ended = []
        if self.busy and (reply := self._worker.poll()) is not None:
            if self._running:
                ended.append(self._concluded(self._running, reply))
            else:
                self._note_prepared(reply)
            self._running, self._preparing = None, False
        if self.busy or not (built or builder.running):
            return ended
        if not self._is_prepared():  # while the first configs compile
            self._start_preparing()
            self._preparing = True
        elif built:
            self._running, drift = built.popleft().trial, self._drift if self._drift.is_due() else None
            self._worker.start(
                gpu_tasks.measure, self._timer.place, drift, self._running.config, limit_s=self._timer.limit_s
            )
        return ended

    def retime(self, finalists: Sequence[Trial]) -> FinalRounds:
        """Each finalist must first be right on a second set of inputs."""
        passed, failures, place = [], [], self._timer.place
        for trial in finalists:
            if (reply := self._call(gpu_tasks.check_again, place, trial.config, limit_s=SETUP_S)).failure:
                failures.append(self._concluded(trial, reply))
            else:
                passed.append(trial.config)
        if not passed:
            return FinalRounds((), failures=tuple(failures))
        limit_s = (0 if self._task.brief else SETUP_S) + self._timer.limit_s * len(passed)
        drift = None if self._task.brief else self._drift
        reply = self._call(gpu_tasks.retime, place, drift, passed, limit_s=limit_s)
        if reply.failure:
            raise TiletuneError(f"retiming the finalists failed: {reply.message}. The trials are in the run log.")
        return replace(self._without_drift(reply).value, failures=tuple(failures))

    def difference(self, config: Config) -> float | None:
        reply = self._call(gpu_tasks.difference, self._timer.place, config, limit_s=SETUP_S)
        return None if reply.failure else reply.value

    def _concluded(self, trial: Trial, reply: Reply) -> Trial:
        if reply.failure not in (None, "OutOfResources"):  # it ran, and may have broken the context or the inputs
            self._worker.stop()
        return concluded(trial, reply if reply.failure else self._without_drift(reply))

    def _without_drift(self, reply: Reply) -> Reply:
        """Readings of the fixed work that came with a result go to the check for drift."""
        value, readings = reply.value
        self._drift.note(*readings)
        return Reply(value)

    def _call(self, task: Callable[[*_Arguments], Any], *args: *_Arguments, limit_s: float) -> Reply:
        if not self._is_prepared():
            self._start_preparing()
            self._note_prepared(self._worker.finish())
        return self._worker.call(task, *args, limit_s=limit_s)

    @property
    def _prepared(self) -> tuple[int | None, Workload, bool]:
        return self._worker.pid, self._task.workload, self._task.brief

    def _is_prepared(self) -> bool:
        return self._worker.is_waiting() and self._timer.holds == self._prepared

    def _start_preparing(self) -> None:
        target = self._task.op.address, self._task.workload, self.setup, self._task.brief
        self._worker.start(gpu_tasks.prepare, self._timer.place, *target, limit_s=SETUP_S)

    def _note_prepared(self, reply: Reply) -> None:
        if reply.failure:
            raise TiletuneError(f"could not make inputs for {self._task.workload}: {reply.message}")
        self._timer.holds = self._prepared
