"""Tune anything that a Python function can time."""

from __future__ import annotations

import logging
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from costmodel.importing.history_files import read_history
from costmodel.runlog import Run, Setup, Trial
from search.measure.builder import Candidate
from search.measure.measurer import Measurer
from search.measure.runner import Runner
from search.session import Options, Session
from search.strategy.by_name import LATER_KEY, MOST_LATER_TRIALS
from space.configs import ListedSpace, Space, infer_knob, value_lists
from space.device import Device, device_named
from space.errors import InputError, summary
from space.knobs import Config, ConfigKey, Value, config_key
from space.task import Task, Unnamed
from space.workload import Workload, untyped_distance

_LARGE_TABLE = 1000  # trials at one shape. The cost model's trees learn from them all
_log = logging.getLogger("tiletune")


@dataclass(frozen=True)
class Result:
    config: dict[str, Any]
    time: float  # in the unit that `measure` returns
    trials: int
    failed: int
    learned_from: Mapping[str, float]  # each GPU's final weight in the prior


def minimize(
    measure: Callable[[dict[str, Any]], float],
    configs: Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Any]],
    trials: int = 50,
    learn_from: Iterable[str | os.PathLike[str]] = (),
    gpu: str | None = None,
    shape: Mapping[str, Any] | None = None,
    seed: int = 0,
    *,
    stop_early: bool = False,
) -> Result:
    """Find the config for which `measure` returns the least time.

    `configs` is a list of dicts, or a dict of lists for their product. `measure` may raise, which fails that
    config. It is called at most `trials` times, and never twice for one config. `learn_from` names the only
    history that is used: run logs, Kernel Tuner caches, T4 files, tables, or folders of them. `gpu` and `shape`
    say what is being tuned now.
    """
    if not isinstance(trials, numbers.Integral) or trials < 1:
        raise InputError(f"trials must be a whole number, 1 or more, not {trials!r}.")
    if not callable(measure):
        raise InputError("measure must be a function that takes a config and returns its time.")
    function = _Function(measure, configs, Setup(device_named(gpu or "")))
    paths = [learn_from] if isinstance(learn_from, str | os.PathLike) else list(learn_from or ())
    workload = Workload("", {name: _plain(value) for name, value in (shape or {}).items()})
    knobs = [knob.name for knob in function.space.knobs]
    history = [_respelt(run, [*knobs, *workload.shape]) for run in read_history(map(Path, paths))]
    if history and not any(knob in trial.config for run in history for trial in run.trials for knob in knobs):
        _log.warning("the history has none of these configs' knobs, so it cannot help")
    options = Options(int(trials), seed=int(seed), stop_early=stop_early, history=history, logged=False)
    if trials <= MOST_LATER_TRIALS and not stop_early and _is_of_other_shapes(history, workload, knobs):
        options = replace(options, strategy=LATER_KEY)
    session = Session([Task(Unnamed(), workload, first=(), keep=lambda _: None)], options, lambda: [function])
    for outcome in session.run():
        config = outcome.schedule.config or {}
        time = function.times[config_key(config)]
        return Result(function.as_given(config), time, outcome.trials, outcome.failed, outcome.learned_from)
    raise session.errors[0] from function.last_error


class _Function(Measurer):
    """The search sees numbers, text and flags. Any other value goes by its repr, and is given back as it came."""

    def __init__(self, measure: Callable[[dict[str, Any]], float], configs: Any, setup: Setup) -> None:
        self._measure, self.setup = measure, setup
        self._given: dict[tuple[str, Value], Any] = {}
        self.times: dict[ConfigKey, float] = {}
        self.last_error: Exception | None = None
        self.space = self._product(configs) if isinstance(configs, Mapping) else self._listed(configs)
        if not self.space.knobs:
            raise InputError("there are no configs to try. Give a list of dicts, or a dict of lists.")

    def device(self) -> Device:
        return self.setup.device

    def runner(self, task: Task) -> Runner:
        return Runner(task, self)

    def as_given(self, config: Config) -> dict[str, Any]:
        return {name: self._given[name, value] for name, value in config.items()}

    def measure(self, candidate: Candidate) -> Trial:
        config = candidate.trial.config
        try:
            returned = self._measure(self.as_given(config))
        except Exception as error:
            self.last_error = error
            return Trial(config, "error", error=f"{type(error).__name__}: {summary(error)}")
        if not hasattr(returned, "__float__") or float(returned) < 0:
            raise InputError(
                f"measure must return a time, or raise. For {self.as_given(config)} it returned {returned!r}."
            )
        if not math.isfinite(time := float(returned)):
            return Trial(config, "error", error=f"measure returned {time}")
        self.times[config_key(config)] = time
        return Trial(config, time_us=max(time, 1e-30))

    def _product(self, lists: Mapping[str, Any]) -> Space:
        encoded = {name: [self._encode(name, each) for each in values] for name, values in value_lists(lists).items()}
        return Space(infer_knob(name, values) for name, values in encoded.items())

    def _listed(self, configs: Any) -> Space:
        listed = list(configs) if isinstance(configs, Iterable) else [configs]
        if odd := [config for config in listed if not isinstance(config, Mapping)]:
            raise InputError(f"configs must be a list of dicts, or a dict of lists. It holds {odd[0]!r}.")
        return ListedSpace({name: self._encode(name, value) for name, value in each.items()} for each in listed)

    def _encode(self, name: str, value: Any) -> Value:
        if not isinstance(name, str):
            raise InputError(f"a knob's name must be text, not {name!r}.")
        self._given.setdefault((name, plain := _plain(value)), value)
        return plain


def _is_of_other_shapes(history: Sequence[Run], workload: Workload, knobs: Sequence[str]) -> bool:
    """Whether it is like a kernel's earlier keys: small tables of these knobs, all from one GPU."""
    timed = (trial for run in history for trial in run.trials if trial.time_us)
    return any(trial.config.keys() & knobs for trial in timed) and all(
        untyped_distance(run.workload.shape, workload.shape) > 0
        and len(run.trials) <= _LARGE_TABLE
        and run.setup.device.same_model(history[0].setup.device)
        for run in history
    )


def _respelt(run: Run, names: Sequence[str]) -> Run:
    """History that writes a knob or a shape field in another letter case means the same one."""
    spellings = {name.lower(): name for name in names}

    def respell(values: Config) -> Config:
        return {name if name in names else spellings.get(name.lower(), name): value for name, value in values.items()}

    trials = tuple(replace(trial, config=respell(trial.config)) for trial in run.trials)
    return replace(run, workload=Workload(run.workload.op, respell(run.workload.shape)), trials=trials)


def _plain(value: Any) -> Value:
    if type(value) in (int, bool, str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    return str(value) if isinstance(value, str) else repr(value)
