"""A kernel's call as a task, and the search that the call waits for."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import triton

from costmodel import shared_model
from costmodel.runlog import Run, Trial, find_logs, read_runs, user_runs
from search.measure.runner import DeviceWorker, Runner
from search.session import Options, Session
from search.strategy.by_name import LATER_KEY, MOST_LATER_TRIALS
from space.compat.triton_internals import resources_of
from space.device import INTERPRETER, Device
from space.knobs import Config, config_key, show
from space.schedule import Schedule, Timing
from space.task import Task
from tiletune.decorator.kernel_call import KernelCall
from tiletune.decorator.launches import rehearse
from tiletune.decorator.measure import shared_workers
from tiletune.decorator.measure.measurer import SHORT, KernelMeasurer, kernel_runner
from tiletune.decorator.source import innermost
from tiletune.generated.features import launch_features, work_of

_FIRST_TRIALS, _LATER_TRIALS = 120, 15  # of a long list, at the first key on a GPU and at the others
_WINNERS = 4  # of other keys, which are tried first
_MOST_HISTORY = 64  # runs, the latest
_log = logging.getLogger("tiletune")


@dataclass
class Caller:
    """This process as a device worker. It measures kernels' calls itself, and gives other tasks to `others`."""

    others: DeviceWorker | None = None
    calls: dict[Task, KernelCall] = field(default_factory=dict)
    kept: list[Schedule] = field(default_factory=list)

    def task(self, call: KernelCall, weight: int = 1, winners: int = _WINNERS) -> Task:
        """It starts from the nearest keys' winners, and then their other finalists, even if those are outdated."""
        op, database = call.tunable, call.database()
        nearest = [entry.schedule for entry in database.nearest(call.shape, call.device)[:3]]
        stored = [*(each.config for each in nearest), *(other.config for each in nearest for other in each.others)]
        first = {config_key(config): config for config in stored if config and config in op.configs}
        known = [entry.schedule for entry in database.entries]

        def keep(schedule: Schedule) -> None:
            self.kept.append(call.kernel.store.add(schedule, known))

        task = Task(op, op.workload(call.shape), weight, op.name, tuple(first.values())[:winners], keep)
        self.calls[task] = call
        return task

    def device(self) -> Device:
        return next(iter(self.calls.values())).device

    def runner(self, task: Task) -> Runner:
        return (
            self.others.runner(task)
            if self.others and task not in self.calls
            else kernel_runner(task, self.calls[task])
        )


def search(call: KernelCall) -> tuple[Schedule, list[str]]:
    """The winner, and sentences about the search for its decision."""
    began, options, caller = time.monotonic(), _options(call), Caller()
    task = caller.task(call, winners={"exhaustive": 0, LATER_KEY: 1}.get(options.strategy, _WINNERS))
    if options.strategy == LATER_KEY:
        task = replace(task, op=replace(call.tunable, describe=_features(call)))
    elif options.strategy == "guided" and not options.history:
        task = _with_shared_model(task, call)
    caller.calls[task] = call
    with shared_workers.with_workers():
        session = Session([task], options, lambda: [caller])
        if not session.run():
            raise session.errors[0]
    (schedule,), (tuning,) = caller.kept, session.tunings
    trials, call.kernel.bench_time = tuning.search.trials, time.monotonic() - began
    _tell_triton(call, trials, schedule)
    resumed = f" ({tuning.resumed} before an interruption)" * bool(tuning.resumed)
    account = f"{len(trials)} trials{resumed} of {len(call.allowed)} configs took {call.kernel.bench_time:.1f} s"
    reused = sum(config_key(trial.config) in cast(KernelMeasurer, tuning.runner.measurer).earlier for trial in trials)
    notes = [f"{reused} kept their times from before the list changed."] * bool(reused)
    return schedule, [f"{account}, timed {tuning.runner.measurer}.", *notes, *_failures(trials, task)]


def long_search(count: int, history: Sequence[Run], device: Device, trials: int | None = None) -> Options:
    """How to search a list of `count` configs that is too long to try whole."""
    here = [run for run in history if run.verdict and run.setup.device.same_model(device)]
    is_later = sum(len(run.trials) for run in here) >= SHORT
    trials = trials or (_LATER_TRIALS if is_later else min(max(SHORT, count // 2), _FIRST_TRIALS))
    if is_later and trials <= MOST_LATER_TRIALS:
        return Options(trials, strategy=LATER_KEY, history=here)
    return Options(trials, history=history)


def _options(call: KernelCall) -> Options:
    settings, count = call.kernel.settings, len(call.allowed)
    options = Options(strategy="exhaustive")
    if (settings.trials or SHORT) < count:
        options = long_search(count, _history(call) if settings.persist else [], call.device, settings.trials)
    return replace(options, seconds=settings.seconds, resume=True, logged=settings.persist, in_call=True)


def _with_shared_model(task: Task, call: KernelCall) -> Task:
    """For a kernel that has no runs of its own. The first of its configs is the model's reference."""
    if not (models := shared_model.load_models(call.device)):
        return task
    features = _features(call)
    reference = features(call.allowed.configs[0], call.kernel.is_compiled)
    op = replace(call.tunable, describe=lambda config: shared_model.row(features(config), reference))
    return replace(task, op=op, models=models)


def _features(call: KernelCall) -> Callable[..., dict[str, float]]:
    work = work_of(call.kernel.access, call.arguments)

    def features(config: Config, compiled: bool = False) -> dict[str, float]:
        try:
            launch = rehearse(call.kernel, call.arguments, call.allowed[config])
            grid, binary = launch.grid, resources_of(launch.compile()) if compiled else None
        except Exception:  # its trial reports it
            grid, binary = None, None
        return launch_features(work, config, grid, call.device, binary)

    return features


def _history(call: KernelCall) -> list[Run]:
    """An interpreter's times say nothing of a GPU."""
    runs = read_runs(find_logs([user_runs() / call.kernel.name])[-_MOST_HISTORY:])
    return [run for run in runs if (run.setup.device == INTERPRETER) == (call.device == INTERPRETER)]


def _failures(trials: Sequence[Trial], task: Task) -> Iterator[str]:
    failed = [trial for trial in trials if trial.status not in ("ok", "wrong")]
    for status, count in Counter(trial.status for trial in failed).items():
        yield f"{count} failed with {status} ({next(trial.error for trial in failed if trial.status == status)})."
    if wrong := [trial for trial in trials if trial.status == "wrong"]:
        text = f"{len(wrong)} rejected as wrong, such as {show(wrong[0].config)}: {wrong[0].error}."
        _log.warning("%s: %s", task.workload, text)
        yield text


def _tell_triton(call: KernelCall, trials: Sequence[Trial], schedule: Schedule) -> None:
    """Leave what Triton's autotuner would, for the libraries and tools that read it."""
    kernel, allowed, winner = call.kernel, call.allowed, Timing(schedule.config or {}, schedule.time_us or 0)
    times = {allowed[trial.config]: trial.time_us or math.inf for trial in trials}
    times |= {allowed[timing.config]: timing.time_us for timing in (winner, *schedule.others)}
    kernel.configs_timings, best = (
        {config: [time_us / 1e3] * 3 for config, time_us in times.items()},
        allowed[winner.config],
    )
    if triton.knobs.autotuning.print:
        print(f"tiletune tuned {schedule.workload} in {kernel.bench_time:.2f}s, best config selected: {best};")
    if listener := getattr(triton.knobs.autotuning, "listener", None):
        facts = {"configs_timings": kernel.configs_timings, "duration": kernel.bench_time, "cache_hit": False}
        listener(fn=innermost(kernel.fn), key=call.tritons_key, best_config=best, **facts)
