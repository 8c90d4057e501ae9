"""Measures again what data/ and the shipped schedules hold for this machine's GPU.

    python -m search.collect --op embedding_bag && python -m costmodel.train --data data --out data/models

Logs that are current are kept, so it can be stopped and started again.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import click

from costmodel.history import fit_models
from costmodel.model import CostModel
from costmodel.predictor.training import fit_predictor, measured_workloads
from costmodel.runlog import SHIPPED, SURVEY, Run, find_logs, read_run, read_runs
from search.measure.gpu import Gpu
from search.strategy.by_name import make_sampler
from search.survey.packed_run import is_current, run_into
from search.survey.shapes import drawn_workloads
from search.survey.survey import Survey
from search.tune import parse_duration
from search.tuning import Tuning
from space.formats.schedule_file import read_schedules, write_schedules
from space.knobs import Config, config_key, show
from space.operator import Operator
from space.plan import map_tensors
from space.registry import find_operator
from space.schedule import Schedule
from space.select.nearest import fitted
from space.select.store import shipped_schedules
from space.task import Task, parse_workload
from space.terminal import run
from space.workload import Workload, distance

_RETIMED, _NEIGHBOURS = 20, 7
_DEEP_TRIALS, _DEEP_RETIMED = 250, 30


@dataclass
class Collector:
    op: Operator
    gpu: Gpu
    folder: Path
    scale: float = 1.0
    only: Sequence[str] = ()  # if given, the other workloads keep the logs that they have, and get no more
    verdicts: dict[str, list[Schedule]] = field(default_factory=dict)  # by workload name, oldest first

    def collect(self, elsewhere: Sequence[Schedule]) -> list[Schedule]:
        """Each named workload's schedule. Other GPUs' schedules are timed here too."""
        # A uniform sample is what a search can fairly be judged on. The same seed lets shapes share binaries.
        for name, trials in self._sample_sizes().items():
            self._run(name, "uniform", "random", trials * self.scale, finalists=_RETIMED)
        models = cache(lambda: fit_models(self.op, self._searched()))
        for name in self._leaders:
            self._search(name, models)
        for name in self._leaders:  # a neighbour's winner may be better than what the search found
            by_rule = self.op.default(parse_workload(self.op, name), self.gpu.setup.device)
            self._run(name, "exchange", listed=[*self._winners_near(name, _NEIGHBOURS), by_rule])
        models = cache(lambda: fit_models(self.op, self._searched()))  # with the guided runs by now
        for name in self.op.headline:  # short searches are judged against these schedules
            winners = self._winners_near(name, 0)
            self._run(name, "deep", "guided", _DEEP_TRIALS * self.scale, _DEEP_RETIMED, models, first=winners)
        for name in self._leaders:
            own = self.verdicts[name][-1]
            foreign = [each.config or {} for each in elsewhere if each.shape == own.shape]
            close = [other.config for other in own.others[:4]]
            self._run(name, "final", listed=[*self._winners_near(name, 2), *close, *foreign])
        for name, leader in self.op.followers.items():  # these only choose among a leader's finalists
            led, workload = self.verdicts[leader][-1], parse_workload(self.op, name)
            winners = [each.config or {} for each in (led, *elsewhere) if each is led or each.shape == workload.shape]
            by_rule = self.op.default(workload, self.gpu.setup.device)
            self._run(name, "final", listed=[*winners, *(other.config for other in led.others[:4]), by_rule])
        return list(map(_with_whole_cost, self.verdicts.values()))

    def survey(self, count: int, deadline: float = math.inf) -> int:
        """Time a portfolio on that many drawn shapes, in two halves. Returns how many are done.

        Each half follows a predictor of all runs before it. So the second times what the first has taught to choose.
        """
        workloads = list(itertools.islice(drawn_workloads(self.op, "shipped"), count))
        done = self._survey(workloads[: count // 2], deadline)
        return done if time.monotonic() > deadline else self._survey(workloads, deadline)

    def _survey(self, workloads: Sequence[Workload], deadline: float) -> int:
        runs = self._runs()
        predictor = fit_predictor(measured) if (measured := measured_workloads(self.op, runs)) else None
        models = cache(partial(fit_models, self.op, [run for run in runs if run.strategy != SURVEY]))
        return sum(1 for _ in Survey(self.op, self.gpu, self.folder, predictor, models).run(workloads, deadline))

    def _search(self, name: str, models: Callable[[], Sequence[CostModel]]) -> None:
        guesses = self.op.promising(parse_workload(self.op, name), self.gpu.setup.device)
        self._run(name, "guided", "guided", self.op.collected.guided * self.scale, models=models, first=guesses)

    def _runs(self) -> list[Run]:
        return read_runs(find_logs([self.folder / self.gpu.setup.device.slug]))

    def _searched(self) -> list[Run]:
        return [run for run in self._runs() if run.strategy not in ("listed", SURVEY)]

    def _winners_near(self, name: str, count: int) -> list[Config]:
        """The workload's own, and those of the `count` nearest."""
        own = self.verdicts[name][-1]
        latest = [verdicts[-1] for verdicts in self.verdicts.values() if verdicts[-1] is not own]
        near = sorted(latest, key=lambda each: distance(self.op.fields, each.shape, own.shape))[:count]
        return [each.config or {} for each in (own, *near)]

    def _sample_sizes(self) -> dict[str, int]:
        """Large where many workloads share binaries, because compiling is most of the cost."""
        kinds = {name: self._binary_kind(name) for name in self._leaders}
        first, shared, alone, _ = self.op.collected
        sizes = {name: shared if list(kinds.values()).count(kind) > 2 else alone for name, kind in kinds.items()}
        return sizes | {next(iter(sizes)): first}

    @property
    def _leaders(self) -> list[str]:
        return [name for name in self.op.workloads if name not in self.op.followers]

    def _binary_kind(self, name: str) -> object:
        call = self.op.describe(parse_workload(self.op, name))
        return map_tensors(call, lambda _, spec: (spec.dtype, spec.shape[1:]))

    def _run(
        self,
        name: str,
        stage: str,
        strategy: str = "exhaustive",
        trials: float = 0,
        finalists: int = 10,
        models: Callable[[], Sequence[CostModel]] = tuple,
        listed: Sequence[Config] = (),
        first: Iterable[Config] = (),
    ) -> None:
        """Measure `trials` configs of a strategy's, or else the listed."""
        workload, setup = parse_workload(self.op, name), self.gpu.setup
        path = self.folder / setup.device.slug / f"{name}.{stage}.jsonl.gz"
        fitting = filter(None, (fitted(self.op, config, workload.shape, setup.device) for config in listed))
        wanted = {config_key(config): config for config in fitting}
        is_kept = self.only and name not in self.only
        if is_kept and name in self.verdicts and not path.exists():
            return
        if not is_current(path, self.op, workload, wanted if stage == "final" and not is_kept else {}):
            runner = self.gpu.runner(task := Task(self.op, workload))
            sampler = make_sampler(strategy, task, runner.space, setup.device, models=models())
            for config in first:
                sampler.enqueue(config)
            tuning, count = Tuning(sampler, runner, list(wanted.values())), math.ceil(trials) or len(wanted)
            outcome = run_into(path, tuning, "listed" if listed else strategy, count, finalists)
            best = outcome.schedule
            counts = f"{outcome.trials} trials, {outcome.failed} failed, {outcome.seconds:.0f} s"
            click.echo(f"{name} {stage}: {best.time_us} µs, {show(best.config or {})} ({counts})")
        verdict = read_run(path, trials=False).verdict
        assert verdict is not None
        self.verdicts.setdefault(name, []).append(verdict)


def _with_whole_cost(verdicts: Sequence[Schedule]) -> Schedule:
    trials, seconds = sum(each.trials or 0 for each in verdicts), sum(each.seconds or 0 for each in verdicts)
    return replace(verdicts[-1], trials=trials or None, seconds=round(seconds, 1) or None)


@click.command()
@click.option("--op", "op_name", required=True, metavar="NAME", help="A built-in operator.")
@click.option("--shapes", type=click.IntRange(0), help="To survey. The default is 200, or 500 for a product.")
@click.option("--time", "duration", metavar="90s", help="Survey no further shape after this long.")
@click.option("--only", multiple=True, metavar="WORKLOAD", help="Or `survey`. The others keep their current logs.")
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Times the usual number of trials.")
def collect(op_name: str, only: tuple[str, ...], scale: float, shapes: int | None, duration: str | None) -> None:
    """Search an operator's named workloads for its shipped schedules, and survey drawn shapes for its predictor."""
    op, deadline = find_operator(op_name), time.monotonic() + (parse_duration(duration) if duration else math.inf)
    with Gpu() as gpu:
        path, collector = shipped_schedules(op.name), Collector(op, gpu, SHIPPED / "runs" / op.name, scale, only)
        shipped = read_schedules(path) if path.exists() else []
        elsewhere = [each for each in shipped if not each.device.same_model(gpu.setup.device)]
        here = collector.collect(elsewhere)
        write_schedules(path, sorted([*elsewhere, *here], key=lambda schedule: schedule.device.name))
        wanted = op.surveyed if shapes is None else shapes
        click.echo(f"{wanted and collector.survey(wanted, deadline)} of {wanted} shapes are surveyed.")


if __name__ == "__main__":
    run(collect, "python -m search.collect")
