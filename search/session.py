"""The driver: it gives each task a runner and a strategy, spends one budget on them all, and keeps the results."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from costmodel.runlog import Run, Trial, now, user_runs
from search.loop import one_thread
from search.measure.runner import DeviceWorker, Runner
from search.resume import EarlierRuns
from search.scheduler import Assignment, Budget, assign, side_by_side, spend
from search.strategy.by_name import make_sampler
from search.tuning import Outcome, Tuning
from space.errors import InputError, TiletuneError
from space.formats.schedule_file import update_schedules
from space.knobs import Config
from space.schedule import Schedule
from space.select.database import Database, open_database
from space.select.resolver import Resolver
from space.select.store import known_schedules, predictor_files, user_schedules
from space.task import Task, Tunable
from space.workload import Workload

if TYPE_CHECKING:  # these import XGBoost, which a search that learns nothing does without
    from costmodel.model import CostModel
    from search.measure.recordings import Recordings
    from space.select.predictor import Predictor

_FIRST = 3  # of each kind of first trial


@dataclass(frozen=True)
class Options:
    trials: int | None = None  # over all tasks, on each GPU model
    seconds: float | None = None
    seed: int = 0
    strategy: str = "guided"
    transfer: bool = True
    stop_early: bool = False
    replay_gpu: str | None = None
    resume: bool = False
    baselines: bool = False  # also time what each workload would have run without this search
    differences: bool = False  # also compare each winner's result with PyTorch's
    history: Sequence[Run] | None = None  # the only runs to learn from, in place of the stored models
    logged: bool = True
    in_call: bool = False  # a program's call waits for the result, so neither the budget nor the log may fail it

    @property
    def learns(self) -> bool:
        return self.transfer and self.strategy == "guided"


class Session:
    """Tunes on the devices that `devices` returns. With none, it replays recorded runs."""

    def __init__(
        self,
        tasks: Sequence[Task],
        options: Options,
        devices: Callable[[], Sequence[DeviceWorker]] | None = None,
        on_trial: Callable[[Workload, Trial], None] | None = None,
    ) -> None:
        if options.trials is not None and options.trials < len(tasks):
            raise InputError(f"{len(tasks)} workloads need at least {len(tasks)} trials. Raise --trials.")
        self._options, self._on_trial = options, on_trial
        self._deadline = time.monotonic() + (options.seconds or math.inf)
        self._models, self._known, self._earlier = cache(self._load_models), cache(known_schedules), cache(EarlierRuns)
        self._predictors = cache(lambda op: Database(op, (), predictor_files(op.name)))
        if devices and options.learns and options.replay_gpu is None and options.history is None:
            import search.strategy.guided  # noqa: F401  This and the models take seconds, as the devices do to start.

            for task in (task for task in tasks if task.models is None):
                self._models(task.op)
        self.assignments = assign(tasks, devices() if devices else [self._recordings], options.trials or math.inf)
        self.runners = [runner for each in self.assignments for runner in each.runners]
        self._order = [task.workload for task in tasks]
        self.tunings: list[Tuning] = []
        self.baselines: dict[tuple[Workload, str], Config] = {}  # by the GPU's slug too
        self.differences: dict[tuple[Workload, str], float | None] = {}
        self.errors: list[TiletuneError] = []
        self.cut_short = False  # by an error after which there is something to resume

    def run(self) -> list[Outcome]:
        """Each is stored as it ends. A task whose candidates all fail goes to `errors` instead."""
        work, ended = [], list[Outcome]()
        with contextlib.ExitStack() as stack:
            for runner in self.runners:
                stack.callback(runner.measurer.close)
            stack.callback(self._abandon)
            for assignment in self.assignments:
                self.tunings += (tunings := list(map(self._tuning, assignment.runners)))
                for tuning in tunings:
                    tuning.begin(
                        assignment.trials / len(tunings), self._deadline, self._options.strategy != "exhaustive"
                    )
                work.append(partial(self._work, assignment, tunings, ended))
            with one_thread(*(tuning.search.sampler for tuning in self.tunings)):
                side_by_side(work)
        return sorted(ended, key=lambda each: (self._place(each.schedule), each.schedule.device.name))

    def _work(self, assignment: Assignment, tunings: Sequence[Tuning], ended: list[Outcome]) -> None:
        options = self._options
        try:
            spend(Budget(assignment.trials, self._deadline, options.stop_early, options.in_call), tunings)
        except TiletuneError as error:  # the other devices go on
            self.errors.append(error)
            self.cut_short = True
            return
        for tuning in tunings:
            try:
                ended.append(outcome := tuning.conclude())
                if outcome.schedule.source == "measured":
                    (tuning.task.keep or _keep)(outcome.schedule)
                if options.differences and (config := outcome.schedule.config):
                    difference = tuning.runner.measurer.difference(config)
                    self.differences[tuning.workload, outcome.schedule.device.slug] = difference
            except TiletuneError as error:
                self.errors.append(error)
                self.cut_short |= bool(tuning.search.ranked())

    def _tuning(self, runner: Runner) -> Tuning:
        task, options, device = runner.task, self._options, runner.setup.device
        live = runner.setup.mode != "replay"
        models: Sequence[CostModel] = []
        if options.learns and task.models is not None:
            models = task.models
        elif options.learns:
            models = self._models(task.op) if live else self._recordings.models(task.op, task.workload)
        history, trials = options.history or (), options.trials or 0
        sampler = make_sampler(options.strategy, task, runner.space, device, options.seed, models, history, trials)
        first = self._first_trials(runner, bool(models)) if task.first is None else task.first
        tuning = Tuning(sampler, runner, first, self._on_trial)
        if options.logged:
            folder = user_runs() / task.folder
            run, log = Run(task.workload, runner.setup, options.strategy, options.seed, now()), None
            if (options.resume or task.resumes) and live:
                run, log = self._earlier(folder).find(task.op, run, options.in_call or not options.resume)
            tuning.log_to(folder, run, log, required=not options.in_call)
        return tuning

    def _first_trials(self, runner: Runner, has_models: bool) -> list[Config]:
        task, options, device = runner.task, self._options, runner.setup.device
        guided = options.strategy == "guided" and runner.setup.mode != "replay"
        first: list[Config] = []
        if guided and options.transfer:
            first = first_trials(runner, self._known(task.op.name), self._predictors(task.op).predictor(device))
        if guided and not has_models:
            first.append(task.op.default(task.workload, device))
        if options.baselines:
            resolver = Resolver(open_database(task.op), task.op.visible(task.workload.shape), device)
            if before := runner.space.closest(resolver.best_kernel().config or {}):
                self.baselines[task.workload, device.slug] = before
                first.insert(0, before)
        return first

    def _load_models(self, op: Tunable) -> list[CostModel]:
        from costmodel.history import current_models, fit_models

        history = self._options.history
        return current_models(op) if history is None else fit_models(None, history, self._options.seed)

    @cached_property
    def _recordings(self) -> Recordings:
        from search.measure.recordings import Recordings

        return Recordings(self._options.replay_gpu)

    def _place(self, schedule: Schedule) -> int:
        return next(
            at
            for at, each in enumerate(self._order)
            if each.op == schedule.op and each.shape.items() <= schedule.shape.items()
        )

    def _abandon(self) -> None:
        for tuning in self.tunings:
            tuning.abandoned = True


def first_trials(runner: Runner, known: Sequence[Schedule], predictor: Predictor | None) -> list[Config]:
    """Predictions and other shapes' winners alone can lead to a lesser peak, so the operator's own guesses follow."""
    op, workload, device = runner.task.op, runner.task.workload, runner.setup.device
    prediction = predictor.predict(op.visible(workload.shape), device) if predictor else None
    predicted = (estimate.config for estimate in prediction.estimates) if prediction else ()
    return [
        *itertools.islice(filter(runner.space.__contains__, predicted), _FIRST),
        *_nearest_winners(runner, known),
        *itertools.islice(filter(runner.space.__contains__, op.promising(workload, device)), _FIRST),
    ]


def _nearest_winners(runner: Runner, known: Sequence[Schedule]) -> list[Config]:
    """The nearest workloads' winners on this GPU. Their times here choose among workloads that share a shape."""
    task, here = runner.task, [each for each in known if each.config and each.device.same_model(runner.setup.device)]
    nearest = sorted(here, key=lambda schedule: task.op.distance(schedule.shape, task.workload.shape))[:_FIRST]
    return [config for schedule in nearest if (config := runner.space.closest(schedule.config or {}))]


def _keep(schedule: Schedule) -> None:
    update_schedules(user_schedules(), [schedule])
