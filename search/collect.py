"""Measures again what data/ and the shipped schedules hold for this machine's GPU.

    python -m search.collect --op embedding_bag && python -m costmodel.train --data data --out data/models

Logs that are current are kept, so it can be stopped and started again.
"""

from __future__ import annotations

import gzip
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click

from costmodel.dataset import is_outdated
from costmodel.history import fit_sources
from costmodel.model import Source
from costmodel.runlog import SHIPPED, Run, find_logs, now, read_run, read_runs
from search.gpu import Gpu, GpuRunner
from search.prior import Prior
from search.strategies import make_sampler
from search.tuning import Tuning
from space.files import write_atomically
from space.knobs import Config, config_key, show
from space.lending import fitted
from space.protocol import Operator, parse_workload
from space.registry import find_operator
from space.schedule import Schedule, read_schedules, write_schedules
from space.store import shipped_schedules
from space.terminal import run
from space.workload import distance

_DENSE, _SAMPLE, _SPARSE, _GUIDED = 2200, 600, 150, 130  # trials
_RETIMED, _LENDERS = 20, 7


@dataclass
class Collector:
    op: Operator
    gpu: Gpu
    folder: Path
    scale: float = 1.0
    verdicts: dict[str, list[Schedule]] = field(default_factory=dict)  # by workload name, oldest first

    def collect(self, elsewhere: Sequence[Schedule]) -> list[Schedule]:
        """Each named workload's last verdict. `elsewhere` are other GPUs' schedules, which are timed here too."""
        # A uniform sample is what a search can fairly be judged on. The same seed lets shapes share binaries.
        for name, trials in self._sample_sizes().items():
            self._run(name, "uniform", "random", trials * self.scale, finalists=_RETIMED)
        sources = fit_sources(self.op, read_runs(find_logs([self.folder])))
        for name in self.op.workloads:
            self._run(name, "guided", "guided", _GUIDED * self.scale, sources=sources)
        # Similar workloads time each other's winners. That can change a winner, so it is done twice.
        for stage in ("exchange", "final"):
            for name in self.op.workloads:
                guests = self._guests(name, elsewhere)
                self._run(name, stage, "exhaustive", len(guests), guests=guests)
        return [verdicts[-1] for verdicts in self.verdicts.values()]

    def _sample_sizes(self) -> dict[str, int]:
        """Large where many workloads share binaries, because compiling is most of the cost."""
        kinds = {name: self._binary_kind(name) for name in self.op.workloads}
        sizes = {name: _SAMPLE if list(kinds.values()).count(kind) > 2 else _SPARSE for name, kind in kinds.items()}
        return sizes | {next(iter(sizes)): _DENSE}

    def _binary_kind(self, name: str) -> object:
        call = self.op.describe(parse_workload(self.op, name))
        return [(each.dtype, each.shape[1:]) if hasattr(each, "dtype") else each for each in call]

    def _guests(self, name: str, elsewhere: Sequence[Schedule]) -> list[Config]:
        own, device = self.verdicts[name][-1], self.gpu.setup.device
        near = sorted(self.verdicts.values(), key=lambda v: distance(self.op.fields, v[-1].shape, own.shape))
        lenders = [*(each for verdicts in near[: _LENDERS + 1] for each in verdicts[1:]), self.verdicts[name][0]]
        configs = [each.config for each in (*lenders, *(s for s in elsewhere if s.shape == own.shape))]
        configs += [other.config for other in own.others[:2]]
        fitting = (fitted(self.op, config or {}, own.shape, device) for config in configs)
        return list({config_key(config): config for config in fitting if config}.values())

    def _run(
        self,
        name: str,
        stage: str,
        strategy: str,
        trials: float,
        finalists: int = 10,
        sources: Sequence[Source] = (),
        guests: Sequence[Config] = (),
    ) -> None:
        workload, setup = parse_workload(self.op, name), self.gpu.setup
        path = self.folder / setup.device.slug / f"{name}.{stage}.jsonl.gz"
        kept = read_run(path) if path.exists() else None
        if not kept or kept.workload != workload or any(is_outdated(self.op, trial) for trial in kept.trials):
            runner = GpuRunner(self.gpu, self.op.name, workload)
            sampler = make_sampler(strategy, runner.space, 0, Prior(self.op, workload, setup.device, sources))
            with tempfile.TemporaryDirectory() as scratch:
                header = Run(workload, setup, "listed" if guests else strategy, 0, now())
                tuning = Tuning(self.op, header, sampler, runner, Path(scratch), guests)
                tuning.advance(math.ceil(trials), math.inf)
                outcome = tuning.conclude(finalists)
                write_atomically(path, gzip.compress(outcome.log.read_bytes(), mtime=0))
            best = outcome.schedule
            counts = f"{outcome.trials} trials, {outcome.failed} failed, {outcome.seconds:.0f} s"
            click.echo(f"{name} {stage}: {best.time_us} µs, {show(best.config or {})} ({counts})")
        verdict = read_run(path, trials=False).verdict
        assert verdict is not None
        self.verdicts.setdefault(name, []).append(verdict)


@click.command()
@click.option("--op", "op_name", required=True, metavar="NAME", help="A built-in operator.")
def collect(op_name: str) -> None:
    """Measure an operator's named workloads for data/, and write its shipped schedules for this GPU."""
    op = find_operator(op_name)
    with Gpu() as gpu:
        path = shipped_schedules(op.name)
        shipped = read_schedules(path) if path.exists() else []
        elsewhere = [each for each in shipped if not each.device.same_model(gpu.setup.device)]
        here = Collector(op, gpu, SHIPPED / "runs" / op.name).collect(elsewhere)
    write_schedules(path, sorted([*elsewhere, *here], key=lambda schedule: schedule.device.name))


if __name__ == "__main__":
    run(collect, "python -m search.collect")
