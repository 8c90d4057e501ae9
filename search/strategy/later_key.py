"""The strategy for a kernel's later keys: a handful of trials, chosen from what all its keys have measured."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import ndtr

from costmodel.runlog import Run, Trial
from search.strategy.keys_model import KeysModel
from search.strategy.sampler import Sampler
from space.configs import Space
from space.device import Device
from space.knobs import Config, ConfigKey, config_key
from space.task import Task

_DRAWS = 5000  # of a longer list, beside the neighbours of good configs
_FIRST_OPTIMISM, _LAST_OPTIMISM = 2.0, 0.2  # factors on the deviation


class LaterKeySampler(Sampler):
    """Tries the config with the greatest expected improvement. It explores at first, and exploits at the end."""

    learns = True

    def __init__(self, space: Space, seed: int, task: Task, device: Device, runs: Sequence[Run], trials: int) -> None:
        """`runs` are of one GPU, and at least one of their trials has a time."""
        super().__init__(space, seed)
        self._task, self._device, self._source, self._budget = task, device, runs[0].setup.device, trials
        self._model = KeysModel(task.workload.shape, space, runs, trials)
        self._configs: list[Config] = []  # the candidates
        self._numbers: dict[ConfigKey, int] = {}
        self._times: dict[int, float] = {}  # by candidate, in the order asked. NaN for a trial in flight
        good = [config for config in self._model.good_configs if config in space]
        self._add([*good, *self._neighbours(good), *itertools.islice(space.shuffled(self.rng), _DRAWS)])

    @property
    def proposed(self) -> int:
        return len(self._configs)

    def learned_from(self) -> dict[str, float]:
        return {self._source.name or "unnamed": 1.0}

    def most_in_flight(self, trials: float) -> float:
        return max(2, trials / 8)

    def propose(self) -> Config:
        fastest = sorted((at for at, time in self._times.items() if time < math.inf), key=self._times.__getitem__)
        self._add(self._neighbours(self._configs[at] for at in fastest[:3]))
        if len(self._times) >= min(self._budget, len(self._configs)):  # it may go on until a config works
            return self.draw()
        gain, deviation = self._model.predict(list(self._times.values()))
        deviation *= np.interp(len(self._times), (0, self._budget), (_FIRST_OPTIMISM, _LAST_OPTIMISM))
        z = gain / deviation
        improvement = gain * ndtr(z) + deviation * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
        improvement[list(self._times)] = -np.inf
        return self._configs[improvement.argmax()]

    def ask(self) -> Config:
        self._add([config := super().ask()])
        self._times[number := self._numbers[config_key(config)]] = math.nan
        if len(self._times) < self._budget:
            self._model.start(number)
        return config

    def tell(self, trial: Trial) -> None:
        self._times[self._numbers[config_key(trial.config)]] = trial.time_us or math.inf

    def _neighbours(self, configs: Iterable[Config]) -> list[Config]:
        if self.space.bound <= _DRAWS:
            return []
        return [other for config in configs for other in self.space.neighbours(config)]

    def _add(self, configs: Iterable[Config]) -> None:
        old, task = len(self._configs), self._task
        for config in configs:
            if self._numbers.setdefault(config_key(config), len(self._configs)) == len(self._configs):
                self._configs.append(config)
        if new := self._configs[old:]:
            self._model.add_candidates(new, [task.op.features(task.workload, self._device, each) for each in new])
