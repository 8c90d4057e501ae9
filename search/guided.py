"""The guided strategy: propose thousands, let the cost model prune them, and measure the few that remain."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from optuna.study import Study
from optuna.trial import FrozenTrial

from search.prior import Prior
from search.process import Process
from search.samplers import TpeSampler
from space.configs import ListedSpace, Space
from space.knobs import Config, ConfigKey, Ordered, config_key

P = dict(kappa=2.0, lk=1.5, ls=4.0, nb=4, tpe=20, floor=0.05, power=1.0, cat=0.5, slope=1.0, init=4, hazard=1.0, nbstart=8)
_POOL, _LISTED_POOL = 3000, 30_000
_CAPACITY = 400


class GuidedSampler(TpeSampler):
    """Candidates come from random draws, from neighbours of good configs and from TPE."""

    def __init__(self, space: Space, seed: int, prior: Prior, hints: Iterable[Config] = ()) -> None:
        super().__init__(space, seed)
        self.prior = prior
        self._pool: list[Config] = []
        self._index: dict[ConfigKey, int] = {}
        self._predicted = self._hazard = np.zeros((0, len(prior.sources)))
        self._speeds: dict[int, float] = {}  # of measured candidates: 1 / time, or 0
        self._expanded: set[int] = set()
        self._started: list[int] = []
        self._admit([*hints, *itertools.islice(self._order, _LISTED_POOL if isinstance(space, ListedSpace) else _POOL)])
        self._spread = np.maximum(self._predicted.std(0), 0.02) if self._pool else 1.0
        self._process = Process(self._inputs(slice(None)), _CAPACITY)
        if prior.sources and len(self._pool) < space.bound:
            for _ in range(4):  # climb the prior, whose peaks a random draw from a large space misses
                self._expand(np.argsort(-self._predicted @ self.weights)[:24])

    @property
    def proposed(self) -> int:
        return len(self._pool)

    @property
    def weights(self) -> np.ndarray:
        shares, belief = self.prior.weigh(self._predicted[list(self._speeds)], np.array(list(self._speeds.values())))
        return shares * belief

    def propose(self, study: Study, trial: FrozenTrial) -> Config:
        turn = len(self.taken)
        if turn % P["tpe"] == P["tpe"] - 1 and len(self._speeds) >= 10:
            self._grow([config] if (config := self.ask_tpe(study, trial)) in self.space else [])
        ranked = sorted(self._speeds, key=self._speeds.__getitem__, reverse=True)
        self._expand(ranked[:3])
        if len(self.taken) == len(self._pool):
            self._grow([super(TpeSampler, self).propose(study, trial), *itertools.islice(self._order, _POOL)])
        if not self.prior.sources and (len(self._speeds) < 2 or turn < P["init"]):
            started = set(self._started)
            return next(config for at, config in enumerate(self._pool) if at not in started)
        mean, deviation = self._posterior()
        score = mean + (P["kappa"] * deviation if self._started else 0)
        score[self._started] = -np.inf
        if turn >= P["nbstart"] and turn % P["nb"] == 0:
            for best in ranked[:5]:
                near = [self._index[key] for c in self.space.neighbours(self._pool[best]) if (key := config_key(c)) not in self.taken and key in self._index]
                if near:
                    return self._pool[max(near, key=score.__getitem__)]
        return self._pool[int(score.argmax())]

    def sample_relative(self, study, trial, search_space):
        config = super().sample_relative(study, trial, search_space)
        self._grow([config])
        if len(self._process.points) == _CAPACITY:
            points = sorted(self._started, key=lambda at: -self._speeds.get(at, np.inf))
            kept = points[: _CAPACITY // 4] + self.rng.sample(points[_CAPACITY // 4 :], _CAPACITY // 4)
            self._process = Process(self._inputs(slice(None)), _CAPACITY)
            for at in kept:
                self._process.add_point(at)
        self._started.append(self._index[config_key(config)])
        self._process.add_point(self._started[-1])
        return config

    def observe(self, config: Config, time_us: float | None) -> None:
        self._speeds[self._index[config_key(config)]] = 1 / time_us if time_us else 0.0

    def _posterior(self) -> tuple[np.ndarray, np.ndarray]:
        weights, points = self.weights, self._process.points
        expected = self._predicted @ weights * P["slope"]
        hazard = P["hazard"] * (self._hazard @ weights)
        deviation = np.sqrt(np.maximum(self._process.variance, 0))
        speeds = np.array([self._speeds.get(at, np.nan) for at in points])
        known = ~np.isnan(speeds)
        if not known.any() or not speeds[known].max():
            return expected - hazard, deviation * P["floor"]
        speeds = (speeds / speeds[known].max()) ** P["power"]
        speeds = np.where(speeds == 0, speeds[speeds > 0].min(), speeds)
        residual = speeds - expected[points]
        offset = residual[known].mean()
        whitened = self._process.whiten(np.where(known, residual - offset, 0))
        if not known.all():
            for at in np.flatnonzero(~known):
                column = self._process._whiten[: len(points), at]
                whitened -= column * (whitened[at] / column[at])
        scale = max(float(residual[known].std()), P["floor"])
        return expected + offset + self._process.mean(whitened) - hazard * scale, deviation * scale

    def _expand(self, candidates: Iterable[int]) -> None:
        if len(self._pool) < self.space.bound:
            fresh = [at for at in candidates if at not in self._expanded]
            self._expanded.update(fresh)
            self._grow([near for at in fresh for near in self.space.neighbours(self._pool[at])])

    def _grow(self, configs: Sequence[Config]) -> None:
        old = len(self._pool)
        if self._admit(configs):
            self._process.add_candidates(self._inputs(slice(old, None)))

    def _admit(self, configs: Sequence[Config]) -> bool:
        old = len(self._pool)
        for config in configs:
            if self._index.setdefault(config_key(config), len(self._pool)) == len(self._pool):
                self._pool.append(config)
        if len(self._pool) > old:
            speed, hazard = self.prior.predict(self._pool[old:])
            self._predicted, self._hazard = np.vstack([self._predicted, speed]), np.vstack([self._hazard, hazard])
        return len(self._pool) > old

    def _inputs(self, rows: slice) -> np.ndarray:
        configs, columns = self._pool[rows], [np.zeros((len(self._pool[rows]), 1))]
        for knob in self.space.knobs:
            place = {value: at for at, value in enumerate(knob.values)}
            at = np.array([place.get(config.get(knob.name), -1) for config in configs])[:, None]
            if len(place) > 1 and (isinstance(knob, Ordered) or len(place) == 2):
                columns.append(np.where(at < 0, 0.5, at / (len(place) - 1)) * (P["cat"] * 1.4 if len(place) == 2 else 1) / P["lk"])
            elif len(place) > 1:
                columns.append((at == np.arange(len(place))) * P["cat"] / P["lk"])
        columns.append(self._predicted[rows] / self._spread / P["ls"] / max(len(self.prior.sources), 1) ** 0.5)
        return np.hstack(columns)

    def learned_from(self) -> dict[str, float]:
        return {s.device.name: round(float(w), 3) for s, w in zip(self.prior.sources, self.weights, strict=True)}
