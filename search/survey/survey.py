"""A survey: one portfolio of configs, and PyTorch, timed on one shape after another.

Compiling costs far more than timing, and one binary serves many sizes, so a shape takes well under a search's time.
Cores that the portfolio leaves idle compile further configs for the coming shapes, and nothing waits for those.
Now and then the shape that the portfolio serves worst is searched, and its winner joins the portfolio.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from costmodel.model import CostModel
from costmodel.runlog import SURVEY, Run, read_run
from search.measure.gpu import Gpu
from search.strategy.by_name import make_sampler
from search.survey.explorer import Explorer
from search.survey.look_ahead import LookAhead
from search.survey.packed_run import is_current, run_into
from search.survey.portfolio import choose_portfolio
from search.tuning import Tuning
from space.errors import TiletuneError
from space.knobs import Config, config_key
from space.operator import Operator
from space.select.predictor import Predictor, floor_us
from space.task import Task
from space.workload import Workload

_SEARCH_TRIALS, _FINALISTS = 24, 3
_SEARCHES_AFTER = 12, 25, 50, 100, 200, 400  # that many shapes
_FIRST_SEARCHES = 1, 5  # a new architecture needs its variants early
_GAIN = 1.03  # over the portfolio, for a search's winner to join it
_GUESSES = 2  # of the operator's own, and of the predictor's
_FEWEST_CONFIGS = 8  # on a shape. Where the portfolio has fewer, the first one's neighbours make up for it
_AHEAD = 12  # shapes whose configs are being compiled
_MOST_FAILURES = 5  # in a row
_log = logging.getLogger("tiletune")


@dataclass
class Survey:
    """`predictor` chooses the portfolio, and `models` guide the searches."""

    op: Operator
    gpu: Gpu
    folder: Path
    predictor: Predictor | None
    models: Callable[[], Sequence[CostModel]] = tuple

    def run(self, workloads: Sequence[Workload], deadline: float = math.inf, searches: bool = True) -> Iterator[Run]:
        """Each workload's run, until `deadline`. One that the folder has is not timed again.

        Without `searches`, nothing but the portfolio and the guesses is timed.
        """
        device, recent, failures = self.gpu.device(), list[Run](), 0
        portfolio = choose_portfolio(self.predictor, workloads, device) if self.predictor else []
        early = () if self.predictor and self.predictor.device.arch == device.arch else _FIRST_SEARCHES
        explorer = Explorer(self.op, device, self.predictor) if searches else None
        configs = cache(partial(self._configs, portfolio=portfolio))
        with contextlib.closing(self._builder):
            for count, workload in enumerate(workloads, 1):
                if time.monotonic() > deadline and not self._path(workload).exists():
                    return
                self._compile_ahead(workloads[count - 1 :][:_AHEAD], configs, explorer)
                try:
                    listed = configs(workload)
                    offers = [each for each in self._builder.compiled_offers(workload) if each not in listed]
                    recent.append(run := self.timed(workload, [*listed, *offers]))
                    if explorer:
                        explorer.note(run)
                    if explorer and count in (*early, *_SEARCHES_AFTER) and count < len(workloads):
                        portfolio += self._better(max(recent, key=self._shortfall))
                        configs.cache_clear()
                        recent.clear()
                except TiletuneError as error:
                    if (failures := failures + 1) == _MOST_FAILURES:
                        raise
                    _log.warning("left out a shape: %s", error)
                    continue
                failures = 0
                yield run

    def timed(
        self,
        workload: Workload,
        configs: Sequence[Config],
        further_trials: int = 0,
        stage: str = "timed",
        finalists: int = _FINALISTS,
    ) -> Run:
        """A run of these configs, and then of a guided search's."""
        path = self._path(workload, stage)
        if not is_current(path, self.op, workload):
            runner = self.gpu.runner(task := Task(self.op, workload, brief=True), self._builder.serving(workload))
            strategy, models = ("guided", self.models()) if further_trials else ("exhaustive", ())
            sampler = make_sampler(strategy, task, runner.space, runner.setup.device, models=models)
            for config in configs:
                sampler.enqueue(config)
            run_into(path, Tuning(sampler, runner), SURVEY, len(configs) + further_trials, finalists)
        return read_run(path)

    @cached_property
    def _builder(self) -> LookAhead:
        return LookAhead(self.op, self.gpu)

    def _compile_ahead(
        self, coming: Sequence[Workload], configs: Callable[[Workload], list[Config]], explorer: Explorer | None
    ) -> None:
        for workload in (each for each in coming if not self._path(each).exists()):
            with contextlib.suppress(TiletuneError):  # its own turn reports it
                self._builder.order(workload, configs(workload))
                if explorer and len(coming) == _AHEAD and workload is coming[-1]:
                    self._builder.offer(workload, explorer.proposals(workload, configs(workload)))

    def _configs(self, workload: Workload, portfolio: Sequence[Config]) -> list[Config]:
        op, device = self.op, self.gpu.device()
        space, prediction = op.space(workload, device), None
        if self.predictor:  # what it would choose must be timed, to tell what that loses
            prediction = self.predictor.predict(op.seen(workload.shape), device)
        predicted = [estimate.config for estimate in prediction.estimates[:_GUESSES]] if prediction else []
        guesses = [op.default(workload, device), *itertools.islice(op.promising(workload, device), _GUESSES)]
        configs = filter(None, map(space.adapted, [*predicted, *guesses, *portfolio]))
        found = {config_key(config): config for config in configs}
        if len(found) < _FEWEST_CONFIGS:
            near = [each for each in space.neighbours(next(iter(found.values()))) if config_key(each) not in found]
            random.Random(str(workload)).shuffle(near)
            found |= {config_key(each): each for each in near[: _FEWEST_CONFIGS - len(found)]}
        return list(found.values())

    def _shortfall(self, run: Run) -> float:
        """How far its best config is from the hardware's limit, and from PyTorch."""
        assert run.verdict and run.verdict.time_us
        time_us, rival = run.verdict.time_us, run.verdict.rival
        over_rival = max(1.0, time_us / rival.time_us) if rival else 1.0
        return time_us / floor_us(self.op, run.workload, run.setup.device) * over_rival

    def _better(self, run: Run) -> list[Config]:
        """A search's winner, if it beats that of the run."""
        assert run.verdict and run.verdict.config and run.verdict.time_us
        found = self.timed(run.workload, [run.verdict.config], _SEARCH_TRIALS, "searched").verdict
        assert found and found.config and found.time_us
        return [found.config] * (found.time_us * _GAIN < run.verdict.time_us)

    def _path(self, workload: Workload, stage: str = "timed") -> Path:
        name = hashlib.sha256(str(workload).encode()).hexdigest()[:12]
        return self.folder / self.gpu.device().slug / "survey" / f"{name}.{stage}.jsonl.gz"
