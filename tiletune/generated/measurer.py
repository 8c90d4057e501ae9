"""Captured calls as a task, with its builder and its measurer. Both work in a `Gpu`'s processes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from costmodel import shared_model
from costmodel.runlog import Setup, Trial
from search.measure.builder import Builder, Candidate
from search.measure.gpu import Gpu
from search.measure.measurer import FinalRounds, Measurer, concluded, median_us
from search.measure.plan_measurer import SETUP_S
from search.measure.runner import DeviceWorker, Runner
from search.workers.worker import Reply, Worker
from space.configs import ListedSpace
from space.device import Device
from space.errors import InputError
from space.kernel_hash import KernelHash
from space.knobs import Config, config_key
from space.schedule import Rival, Schedule
from space.select.database import Database
from space.task import Task
from tiletune.decorator.store import KernelStore
from tiletune.generated import worker_tasks
from tiletune.generated.features import launch_features
from tiletune.generated.saved_call import SavedCall
from tiletune.generated.tunable import AUTHOR, GeneratedKernel, tiles_of

LEAST_GAIN = 1.03
_FINALISTS = 4
_METHOD = "single launches on captured inputs, the cache flushed before each"
_HARMLESS = (None, "OutOfResources", "WrongResult")  # any other failure may have broken the worker's context or inputs


@dataclass(frozen=True)
class CapturedTask(Task):
    saved: Sequence[SavedCall] = field(default=(), compare=False)
    stored: Sequence[Config] = field(default=(), compare=False)  # the winner of an earlier search, if any


def make_task(saved: Sequence[SavedCall], calls: int, store: KernelStore) -> CapturedTask:
    """From the captured calls of one launch. It starts from the author's config and the nearest sizes' winners."""
    first, models = saved[0], shared_model.load_models(saved[0].device)
    reference = _features(first, first.own, first.binary)
    op = GeneratedKernel(
        first.op,
        ListedSpace(_checkable(saved)),
        KernelHash.parse(first.kernel_hash),
        first.parameters,
        describe=(lambda config: shared_model.row(_features(first, config), reference)) if models else None,
        triton=first.triton,
    )
    database = Database(op, store.files())
    nearest = [entry.schedule for entry in database.nearest(first.shape, first.device)[:2]]
    others = shared_model.favourites(Task(op, first.workload), [*op.configs], first.device, models) if models else ()
    starts = first.own, *(each.config or {} for each in nearest), *others
    trials = {config_key(config): config for config in starts if config in op.configs}
    stored = [
        each.config for each in nearest if each.shape == first.shape and each.config and each.config in op.configs
    ]
    known = [entry.schedule for entry in database.entries]

    def keep(schedule: Schedule) -> None:
        store.add(schedule, known)

    where: dict[str, Any] = {
        "folder": f"{op.name}.generated",
        "keep": keep,
        "optional": True,
        "resumes": True,
        "stored": stored,
    }
    return CapturedTask(op, first.workload, calls, first=(*trials.values(),), models=models, saved=saved, **where)


@dataclass
class WithCapturedCalls:
    """A device worker that measures captured calls on `gpu`, and gives all other tasks to `others`."""

    gpu: Gpu
    others: DeviceWorker

    def device(self) -> Device | None:
        return self.others.device()

    def runner(self, task: Task) -> Runner:
        if not isinstance(task, CapturedTask):
            return self.others.runner(task)
        gpu, first = self.gpu, task.saved[0]
        if not first.device.same_model(gpu.setup.device):
            raise InputError(
                f"{task.op.name} was captured on the {first.device.name}, not the {gpu.setup.device.name}."
            )
        target = worker_tasks.Target(tuple(each.folder for each in task.saved), gpu.place, gpu.setup.device)
        measurer = GeneratedMeasurer(task, target, replace(gpu.setup, method=_METHOD, ceiling_gbs=None), gpu)
        return Runner(task, measurer, GeneratedBuilder(first, target, gpu, measurer), len(gpu.compilers) + 4)


class GeneratedMeasurer(Measurer):
    """Once there is a `refusal`, it tries nothing but the author's config."""

    def __init__(self, task: CapturedTask, target: worker_tasks.Target, setup: Setup, gpu: Gpu) -> None:
        self.setup, self.space = setup, task.op.space(task.workload, setup.device)
        self.refusal: str | None = None
        self._own, self._target, self._worker, self._limit_s = task.saved[0].own, target, gpu.timer, gpu.run_limit_s
        self._stored, self._is_broken = task.stored, False

    def measure(self, candidate: Candidate) -> Trial:
        trial = candidate.trial
        self._load()
        if self._is_broken or (self.refusal and trial.config != self._own):
            return candidate.fail("error", f"not tried, since {self.refusal}")
        reply = self._call(worker_tasks.measure, trial.config, limit_s=self._limit_s)
        return concluded(trial, reply if reply.failure else Reply(median_us([reply.value])))

    def voters(self, first: Sequence[Config], trials: int) -> list[list[Config]]:
        """However short this search is, it does not replace an earlier winner without trying it."""
        return [[self._own, *self._stored]] * bool(self._stored)

    def retime(self, finalists: Sequence[Trial]) -> FinalRounds:
        """Only configs that pass the long check, and gain enough in these rounds, are kept beside the author's."""
        own = next((trial for trial in finalists if trial.config == self._own), None)
        if own is None or not own.time_us:
            self.refusal = self.refusal or "the author's own config did not run on the captured inputs"
            return FinalRounds(())
        self._load()
        passed, failures, final = list[Config](), list[Trial](), FinalRounds.as_measured([own])
        for trial in (each for each in finalists if (each.time_us or math.inf) < own.time_us and not self.refusal):
            if len(passed) < _FINALISTS:
                reply = self._call(worker_tasks.verify, trial.config, limit_s=SETUP_S)
                failures += [concluded(trial, reply)] * bool(reply.failure)
                passed += [trial.config] * (not reply.failure)
        configs = [self._own, *passed]
        if passed and not (reply := self._call(worker_tasks.retime, configs, limit_s=SETUP_S)).failure:
            readings = list(zip(configs, reply.value, strict=True))
            own_us = median_us(readings[0][1])
            final = FinalRounds.of([readings[0], *(r for r in readings if median_us(r[1]) * LEAST_GAIN <= own_us)])
        return replace(final, rival=Rival(AUTHOR, final.timings[-1].time_us), failures=tuple(failures))

    def difference(self, config: Config) -> float | None:
        return 0.0 if config == self._own else self._call(worker_tasks.difference, config, limit_s=SETUP_S).value

    def _load(self) -> None:
        """A step of its own, so that no config is blamed for its time or its failure."""
        if not self._is_broken:
            reply = self._call(worker_tasks.load, limit_s=SETUP_S)
            self._is_broken = bool(reply.failure)
            failed = reply.message if reply.failure == "Uncheckable" else f"its captured call failed ({reply.message})"
            self.refusal = failed if reply.failure else reply.value
            self.gave_up = bool(self.refusal)

    def _call(self, task: Callable[..., Any], *args: Any, limit_s: float) -> Reply:
        reply = self._worker.call(task, self._target, *args, limit_s=limit_s)
        if reply.failure not in _HARMLESS:
            self._worker.stop()
        return replace(reply, failure="WrongResult") if reply.failure == "OutOfBounds" else reply


class GeneratedBuilder(Builder):
    def __init__(self, saved: SavedCall, target: worker_tasks.Target, gpu: Gpu, measurer: GeneratedMeasurer) -> None:
        super().__init__(gpu.compilers)
        self._features, self._own = partial(_features, saved), saved.own
        self._target, self._limit_s, self._measurer = target, gpu.compile_limit_s, measurer

    def needs_worker(self, candidate: Candidate) -> bool:
        candidate.trial = replace(candidate.trial, features=self._features(candidate.trial.config))
        return not self._measurer.refusal

    def start(self, worker: Worker, candidate: Candidate) -> None:
        limit_s = SETUP_S if (config := candidate.trial.config) == self._own else self._limit_s
        worker.start(worker_tasks.compile_config, self._target, config, limit_s=limit_s)

    def end(self, candidate: Candidate, reply: Reply) -> None:
        if not reply.failure:
            candidate.trial = replace(candidate.trial, features=self._features(candidate.trial.config, reply.value[0]))
        super().end(candidate, reply)


def _checkable(saved: Sequence[SavedCall]) -> list[Config]:
    """A flat input may be a table with an entry for each tile, such as scales of 1, with which any tile looks right."""
    is_flat = all(each.has_flat_input for each in saved)
    kept = tiles_of(saved[0].own) if is_flat else {}
    configs = (config for config, _ in saved[0].configs if kept.items() <= config.items())
    return [config for config in configs if all(config_key(config) in each.variant_numbers for each in saved)]


def _features(saved: SavedCall, config: Config, binary: Mapping[str, float] | None = None) -> dict[str, float]:
    return launch_features(saved.work, config, saved.variant(config)["grid"], saved.device, binary)
