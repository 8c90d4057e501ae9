"""The guided strategy: propose thousands, let the cost model prune them, and measure the few that remain."""

from __future__ import annotations

import itertools

import numpy as np

from costmodel.dataset import SLOW_COMPILE_S
from costmodel.runlog import Trial
from search.strategy.gaussian_process import GaussianProcess
from search.strategy.prior import Prior
from search.strategy.proposals import Proposals
from search.strategy.tpe import TpeSampler
from space.configs import ListedSpace, Space
from space.knobs import Config

_DRAWS, _LISTED_DRAWS = 3000, 30_000
_BLIND_TRIALS = 3  # random ones, when there is no history
_NEIGHBOUR_EVERY, _TPE_EVERY = 6, 20  # trials
_REVIEWS = (12, 20, 30, 45, 70, 100, 150, 250)  # trials
_OPTIMISM = 3.0  # standard deviations
# The share of a predicted difference that is expected here, and the least error.
_TRUSTING, _CAUTIOUS = (0.75, 0.03), (0.1, 0.15)
_TRUSTED_TRIALS, _ALIKE = 3, 0.8  # if so many first trials are all this near their best, they have tested nothing
_HOPELESS = 0.4  # the slowest share of the trials, among which differences do not matter
_CAPACITY = 400  # trials in the Gaussian process
_PATIENCE = 20, 60  # trials without a gain of 1%, after which a search may stop, and does


class GuidedSampler(TpeSampler):
    """Proposals come from random draws, from the neighbours of good configs and from TPE.

    History's prediction is the prior, and a Gaussian process learns its error on this workload.
    """

    def __init__(self, space: Space, seed: int, prior: Prior) -> None:
        super().__init__(space, seed)
        self._prior = prior
        self._slope, self._doubt = _TRUSTING
        self._started: list[int] = []  # candidates' numbers
        self._speeds: dict[int, float] = {}  # 1 / time, or 0 for a failure
        self._costly: set[int] = set()  # those that failed or compiled slowly
        self._since_gain, self._level = 0, 0.0
        self._promise = np.inf  # the best merit that an unmeasured candidate is likely to have
        draws = _LISTED_DRAWS if isinstance(space, ListedSpace) else _DRAWS
        self._pool = Proposals(space, prior, itertools.islice(self._order, draws))
        if prior.models and len(self._pool) < space.bound:
            for _ in range(4):  # climb the prior, whose peaks a draw from a large space misses
                self._pool.neighbours(np.argsort(-self._pool.speed @ self._weights())[:24])
        self._reliance = 1.0
        self._restart([])

    @property
    def proposed(self) -> int:
        return len(self._pool)

    def learned_from(self) -> dict[str, float]:
        weights = zip(self._prior.models, self._weights(), strict=True)
        return {model.device.name or "unnamed": round(float(weight), 3) for model, weight in weights}

    def propose(self) -> Config:
        turn, pool = len(self._started), self._pool
        if turn % _TPE_EVERY == _TPE_EVERY - 1 and len(pool) < self.space.bound:
            pool.add([config] if (config := self.ask_tpe()) in self.space else [])
        around_best = pool.neighbours(sorted(self._speeds, key=self._speeds.__getitem__, reverse=True)[:3])
        if turn == len(pool):
            pool.add([self.draw(), *itertools.islice(self._order, _DRAWS)])
        if not self._prior.models and (turn < _BLIND_TRIALS or sum(map(bool, self._speeds.values())) < 2):
            return pool.configs[min(set(range(turn + 1)) - set(self._started))]  # they arrived in random order
        self._slope, self._doubt = _CAUTIOUS if self._trusts_blindly() else _TRUSTING
        if self._prior.models and turn in _REVIEWS:
            self._review()
        mean, deviation = self._posterior()
        mean[self._started] = -np.inf
        score, self._promise = mean + _OPTIMISM * deviation, (mean + deviation).max()
        if turn > _NEIGHBOUR_EVERY and turn % _NEIGHBOUR_EVERY == 0:  # however the model rates them against the rest
            for near in around_best:
                if near and score[near].max() > -np.inf:
                    return pool.configs[near[score[near].argmax()]]
        return pool.configs[score.argmax()]

    def ask(self) -> Config:
        (number,) = self._pool.add([config := super().ask()])
        if len(self._process.points) == _CAPACITY:  # start again from the best trials and a sample of the others
            ranked, part = sorted(self._started, key=lambda at: -self._speeds.get(at, np.inf)), _CAPACITY // 4
            self._restart(ranked[:part] + self.rng.sample(ranked[part:], part))
        self._catch_up()
        self._process.add_point(number)
        self._started.append(number)
        return config

    def tell(self, trial: Trial) -> None:
        super().tell(trial)
        (number,) = self._pool.add([trial.config])
        self._speeds[number] = speed = 1 / trial.time_us if trial.time_us else 0.0
        if not speed or (trial.compile_s or 0) > SLOW_COMPILE_S:
            self._costly.add(number)
        self._since_gain += 1
        if speed > 1.01 * self._level:
            self._since_gain, self._level = 0, speed

    def is_settled(self) -> bool:
        return self._level > 0 and self._since_gain >= _PATIENCE[0 if self._promise < 1.02 else 1]

    def _trusts_blindly(self) -> bool:
        """History's favourites are alike, whether they suit this shape or not. Only other configs can tell."""
        speeds = list(self._speeds.values())
        is_early = _TRUSTED_TRIALS <= len(speeds) < _REVIEWS[0]
        return is_early and self._prior.knows_only_knobs and min(speeds[:_TRUSTED_TRIALS]) > _ALIKE * max(speeds)

    def _weights(self) -> np.ndarray:
        return self._prior.weigh(self._pool.speed[list(self._speeds)], np.array(list(self._speeds.values())))

    def _restart(self, points: list[int]) -> None:
        self._process = GaussianProcess(self._pool.coordinates(slice(None), self._reliance), _CAPACITY, points)

    def _review(self) -> None:
        """Predictions that are noise would scatter like configs, so rely on them as far as they explain the trials."""
        measured = list(self._speeds)
        if len(measured) < _BLIND_TRIALS or not self._level:
            return
        errors = self._merits(measured) - self._pool.speed[measured] @ self._weights() * self._slope

        def support(reliance: float) -> float:
            process = GaussianProcess(self._pool.coordinates(measured, reliance), len(measured), range(len(measured)))
            return process.log_likelihood(errors - errors.mean()) + 2 * reliance

        if (reliance := max((1.0, 0.4, 0.0), key=support)) != self._reliance:
            self._reliance = reliance
            self._restart(self._process.points)

    def _merits(self, numbers: list[int]) -> np.ndarray:
        """Squared speeds, where the best has 1 and the hopeless are alike. NaN for a trial in flight."""
        speeds = np.array([self._speeds.get(at, np.nan) for at in numbers])
        merits = (speeds / np.nanmax(speeds)) ** 2
        return np.maximum(merits, np.quantile(merits[merits > 0], _HOPELESS))

    def _catch_up(self) -> None:
        if (known := len(self._process.variance)) < len(self._pool):
            self._process.add_candidates(self._pool.coordinates(slice(known, None), self._reliance))

    def _posterior(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and deviation of each candidate's merit."""
        self._catch_up()
        weights, points = self._weights(), self._process.points
        expected, failure_probability = (
            self._pool.speed @ weights * self._slope,
            self._pool.failure_probability @ weights,
        )
        deviation = np.sqrt(np.maximum(self._process.variance, 0))
        if self._costly:
            costly = np.array([at in self._costly if at in self._speeds else np.nan for at in points])
            failure_probability = np.clip(
                failure_probability + self._process.mean(costly - failure_probability[points]), 0, 1
            )
        if not self._level:
            return expected - failure_probability, deviation * self._doubt
        errors = self._merits(points) - expected[points]
        offset, scale = np.nanmean(errors), max(float(np.nanstd(errors)), self._doubt)
        mean = expected + offset + self._process.mean(errors - offset)
        return mean - failure_probability * scale * _OPTIMISM, deviation * scale
