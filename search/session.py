"""What `tune` does: choose a runner and a strategy for each workload, spend the budget, keep the results."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from costmodel.history import current_sources, default_folders, find_shelves, fit_sources
from costmodel.model import Source
from costmodel.runlog import Run, Trial, now, read_runs, user_runs
from search.budget import Budget, spend
from search.gpu import Gpu, GpuRunner
from search.prior import Prior
from search.replay import find_recording
from search.runner import Runner
from search.strategies import make_sampler
from search.tuning import Outcome, Tuning
from space.errors import InputError, TiletuneError
from space.jobs import Job
from space.knobs import Config
from space.protocol import Operator
from space.registry import find_operator
from space.schedule import update_schedules
from space.store import known_schedules, user_schedules
from space.workload import Workload, distance, visible

_GUESTS = 3


@dataclass(frozen=True)
class Options:
    trials: int | None = None  # over all workloads
    seconds: float | None = None
    seed: int = 0
    strategy: str = "guided"
    transfer: bool = True
    stop_early: bool = False
    replay_gpu: str | None = None

    @property
    def learns(self) -> bool:
        return self.transfer and self.strategy == "guided"


class Session:
    """Tunes on `gpu`, or replays recorded runs if it is None."""

    def __init__(
        self,
        jobs: Sequence[Job],
        options: Options,
        gpu: Gpu | None,
        on_trial: Callable[[Workload, Trial], None] | None = None,
    ) -> None:
        if options.trials is not None and options.trials < len(jobs):
            raise InputError(f"{len(jobs)} workloads need at least {len(jobs)} trials. Raise --trials.")
        self._jobs, self._options, self._gpu, self._on_trial = jobs, options, gpu, on_trial
        self._began = time.monotonic()
        self._runs, self._sources = cache(_all_runs), cache(current_sources)
        if gpu and options.learns:  # while the GPU's processes start
            for job in jobs:
                self._sources(find_operator(job.op))
        self.runners = [self._runner(job) for job in jobs]
        self.errors: list[TiletuneError] = []

    def outcomes(self) -> Iterator[Outcome]:
        """Each is stored before it is yielded. A workload whose candidates all fail goes to `errors` instead."""
        options = self._options
        tunings = [self._tuning(job, runner) for job, runner in zip(self._jobs, self.runners, strict=True)]
        budget = Budget(options.trials or math.inf, self._began + (options.seconds or math.inf), options.stop_early)
        spend(budget, tunings, [job.calls for job in self._jobs])
        for tuning in tunings:
            try:
                outcome = tuning.conclude()
            except TiletuneError as error:
                self.errors.append(error)
                continue
            if self._gpu:
                update_schedules(user_schedules(), [outcome.schedule])
            yield outcome

    def _runner(self, job: Job) -> Runner:
        if self._gpu:
            return GpuRunner(self._gpu, job.op, job.workload)
        op = find_operator(job.op)
        return find_recording(op, job.workload, self._runs(op), self._options.replay_gpu)

    def _tuning(self, job: Job, runner: Runner) -> Tuning:
        op, options, workload = find_operator(job.op), self._options, job.workload
        sources: list[Source] = []
        guests: list[Config] = []
        if options.learns and self._gpu:
            sources, guests = self._sources(op), _guests(op, workload, runner)
        elif options.learns:
            shape = visible(op.fields, workload.shape)
            others = [run for run in self._runs(op) if visible(op.fields, run.workload.shape) != shape]
            sources = fit_sources(op, others)
        if self._gpu and options.strategy == "guided" and not sources:
            guests.append(op.default(workload, runner.setup.device))
        prior = Prior(op, workload, runner.setup.device, sources)
        sampler = make_sampler(options.strategy, runner.space, options.seed, prior)
        run = Run(workload, runner.setup, options.strategy, options.seed, now())
        return Tuning(op, run, sampler, runner, user_runs(), guests, self._on_trial)


def _all_runs(op: Operator) -> list[Run]:
    runs = read_runs(path for shelf in find_shelves(default_folders(), op.name) for path in shelf.paths)
    return [run for run in runs if run.setup.mode == "gpu"]


def _guests(op: Operator, workload: Workload, runner: Runner) -> list[Config]:
    """The nearest workloads' winners on this GPU. Their times here choose among workloads that share a shape."""
    here = [s for s in known_schedules(op.name) if s.config and s.device.same_model(runner.setup.device)]
    nearest = sorted(here, key=lambda schedule: distance(op.fields, schedule.shape, workload.shape))[:_GUESTS]
    return [config for schedule in nearest if (config := runner.space.closest(schedule.config or {}))]
