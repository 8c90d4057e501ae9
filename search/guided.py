"""The guided strategy: propose thousands, let the cost model prune them, and measure the few that remain."""

from __future__ import annotations

import itertools

import numpy as np
from optuna.study import Study
from optuna.trial import FrozenTrial

from search.candidates import Candidates
from search.prior import Prior
from search.process import Process
from search.samplers import SpaceSampler, TpeSampler
from space.configs import ListedSpace, Space
from space.knobs import Config

P = dict(kappa=3.0, nb=6, floor=0.03, power=2.0, slope=0.75, init=3, nbstart=8, fail=1.0, clip=0.4)
_DRAWS, _LISTED_DRAWS = 3000, 30_000
_CAPACITY = 400
_TPE_EVERY = 20


class GuidedSampler(TpeSampler):
    """Candidates come from random draws, from the neighbours of good configs and from TPE.

    History's prediction is the prior, and a Gaussian process learns its error on this workload.
    """

    def __init__(self, space: Space, seed: int, prior: Prior, pool=None) -> None:
        super().__init__(space, seed)
        self._prior = prior
        self._speeds: dict[int, float] = {}  # by candidate: 1 / time, or 0 for a failure
        self._started: list[int] = []
        draws = _LISTED_DRAWS if isinstance(space, ListedSpace) else _DRAWS
        self._pool = pool or Candidates(space, prior, itertools.islice(self._order, draws))
        if prior.sources and len(self._pool) < space.bound:
            for _ in range(4):  # climb the prior, whose peaks a draw from a large space misses
                self._pool.neighbours(np.argsort(-self._pool.speed @ self._weights())[:24])
        self._process = Process(self._pool.coordinates(), _CAPACITY)

    @property
    def proposed(self) -> int:
        return len(self._pool)

    def learned_from(self) -> dict[str, float]:
        """Each source GPU's weight in the prior. They sum to less than 1 as far as history has misled."""
        weights = zip(self._prior.sources, self._weights(), strict=True)
        return {source.device.name: round(float(weight), 3) for source, weight in weights}

    def propose(self, study: Study, trial: FrozenTrial) -> Config:
        turn, pool = len(self._started), self._pool
        if not self._prior.sources and (len(self._speeds) < 2 or turn < P["init"]):
            return self._random()
        if turn % _TPE_EVERY == _TPE_EVERY - 1 and len(pool) < self.space.bound:
            pool.add([config] if (config := self.ask_tpe(study, trial)) in self.space else [])
        around_best = pool.neighbours(sorted(self._speeds, key=self._speeds.__getitem__, reverse=True)[:3])
        if turn == len(pool):
            pool.add([SpaceSampler.propose(self, study, trial), *itertools.islice(self._order, _DRAWS)])
        mean, deviation = self._posterior()
        score = mean + P["kappa"] * deviation
        score[self._started] = -np.inf
        if turn >= P["nbstart"] and turn % P["nb"] == 0:  # whatever the model thinks of them
            for near in around_best:
                if near and score[near].max() > -np.inf:
                    return pool.configs[near[score[near].argmax()]]
        return pool.configs[score.argmax()]

    def _random(self):
        while (at := self.rng.randrange(len(self._pool))) in self._started:
            pass
        return self._pool.configs[at]

    def begin(self, config: Config) -> None:
        super().begin(config)
        self._started += self._pool.add([config])
        if len(self._process.points) == _CAPACITY:  # start again from the best points and a sample of the others
            ranked, part = sorted(self._started[:-1], key=lambda at: -self._speeds.get(at, np.inf)), _CAPACITY // 4
            self._process = Process(self._pool.coordinates(), _CAPACITY)
            for at in ranked[:part] + self.rng.sample(ranked[part:], part):
                self._process.add_point(at)
        self._catch_up()
        self._process.add_point(self._started[-1])

    def observe(self, config: Config, time_us: float | None) -> None:
        self._speeds[self._pool.add([config])[0]] = 1 / time_us if time_us else 0.0

    def _weights(self) -> np.ndarray:
        return self._prior.weigh(self._pool.speed[list(self._speeds)], np.array(list(self._speeds.values())))

    def _catch_up(self) -> None:
        if (known := len(self._process.variance)) < len(self._pool):
            self._process.add_candidates(self._pool.coordinates(known))

    def _posterior(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and deviation of each candidate's speed, where the best measured one has 1."""
        self._catch_up()
        weights, points = self._weights(), self._process.points
        expected, hazard = self._pool.speed @ weights * P["slope"], self._pool.hazard @ weights
        deviation = np.sqrt(np.maximum(self._process.variance, 0))
        speeds = np.array([self._speeds.get(at, np.nan) for at in points])
        if not (speeds > 0).any():
            return expected - hazard, deviation * P["floor"]
        speeds = (speeds / np.nanmax(speeds)) ** P["power"]
        speeds[speeds == 0] = speeds[speeds > 0].min() * P["fail"]
        speeds = np.maximum(speeds, np.nanquantile(speeds, P["clip"]))
        errors = speeds - expected[points]
        offset, scale = np.nanmean(errors), max(float(np.nanstd(errors)), P["floor"])
        return expected + offset + self._process.mean(errors - offset) - hazard * scale, deviation * scale
