"""One Gaussian process over the trials of all a kernel's keys, which predicts its configs at a new key.

It models a trial's merit: a power of its speed, where its key's best has 1. Two trials are alike as far as their knobs
are. A share of that holds at any two keys. The rest holds only if the keys are close and the trials launch about as
many warps, since a config that fills the GPU at one size can leave it idle at another.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from costmodel.runlog import Run, Trial, pooled
from search.strategy.gaussian_process import GaussianProcess, relevances
from space.configs import ListedSpace, Space
from space.knobs import Config, Knob, Ordered
from space.workload import Shape, untyped_distance

_MOST_RUNS, _MOST_TRIALS, _MOST_OF_THE_LONGEST, _MOST_OF_ANOTHER = 32, 400, 120, 56
_WHOLE_RANGE, _ANY_STEP, _CHOICE = 0.4, 0.12, 0.15  # length scales between a knob's values, at a relevance of 1
_KEY_DOUBLINGS, _WARP_DOUBLINGS = 4.0, 3.0  # length scales
_ALL_KEYS, _CLOSE_KEYS, _ONE_KEY = 0.25, 0.5, 0.25  # the shares of the variance that these have in common
_ASSUMED_TRIALS = 10  # the scale of the earlier keys' errors counts as that many trials of this key
_LEAST_SCALE = 0.75  # earlier keys that were easy to predict do not show that this key is like them
_POWER = 1.5  # above 1, so that differences among fast configs count more


class KeysModel:
    def __init__(self, shape: Shape, space: Space, runs: Sequence[Run], capacity: int) -> None:
        """`capacity` is the most trials that may be started."""
        shapes, ranked = zip(*_informative(shape, runs), strict=True)
        trials = [trial for own in ranked for trial in own]
        merits = [_merits([trial.time_us or math.inf for trial in own]) for own in ranked]
        self.good_configs = [trial.config for own in ranked for trial in own[:3]]
        self._usual = merits[0].mean()
        self._earlier = np.concatenate(merits) - self._usual

        values = ({knob.name: value} for knob in space.knobs for value in knob.values)
        self._knobs = ListedSpace([*values, *(trial.config for trial in trials)]).knobs
        longest = [trial.config for trial in ranked[0]]
        self._relevances = relevances([_coordinates(knob, longest) for knob in self._knobs], merits[0])

        self._key, shapes = len(shapes), (*shapes, shape)
        apart = np.array([[untyped_distance(a, b) for a in shapes] for b in shapes])
        keys = [key for key, own in enumerate(ranked) for _ in own]
        inputs = self._inputs([trial.config for trial in trials])
        self._process = _KeysProcess(inputs.shape[1], len(trials) + capacity, apart)
        self._process.add_launches(inputs, keys, [trial.features or {} for trial in trials])
        for point in range(len(trials)):
            self._process.add_point(point)

    def add_candidates(self, configs: Sequence[Config], launches: Sequence[Mapping[str, float]]) -> None:
        """They are numbered in the order of their arrival."""
        self._process.add_launches(self._inputs(configs), [self._key] * len(configs), launches)

    def start(self, candidate: int) -> None:
        self._process.add_point(len(self._earlier) + candidate)

    def predict(self, times: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and deviation of each candidate's merit, less the best's so far.

        `times` are those of the started candidates: infinite for a failure, and NaN for a trial in flight.
        """
        old, values = len(self._earlier), np.concatenate([self._earlier, _merits(times) - self._usual])
        squares, known = self._process.whitened(values) ** 2, np.isfinite(values[old:]).sum()
        scale = math.sqrt((squares[:old].mean() * _ASSUMED_TRIALS + squares[old:].sum()) / (_ASSUMED_TRIALS + known))
        deviation = np.sqrt(np.maximum(self._process.variance[old:], 1e-6)) * max(scale, _LEAST_SCALE)
        return self._process.mean(values)[old:].astype(float) + self._usual - 1, deviation.astype(float)

    def _inputs(self, configs: Sequence[Config]) -> np.ndarray:
        knobs = zip(self._knobs, self._relevances, strict=True)
        return np.hstack([_coordinates(knob, configs) * relevance for knob, relevance in knobs])


class _KeysProcess(GaussianProcess):
    """Its inputs are configs' coordinates. Each also has a key, by number, and the warps that it launches there."""

    noise = 0.002

    def __init__(self, width: int, capacity: int, keys_apart: np.ndarray) -> None:
        super().__init__(np.zeros((0, width)), capacity)
        self._shares = _CLOSE_KEYS * np.exp(-keys_apart / _KEY_DOUBLINGS) + _ONE_KEY * np.eye(len(keys_apart))
        self._keys, self._warps = np.zeros(0, int), np.zeros(0)

    def add_launches(self, inputs: np.ndarray, keys: Sequence[int], launches: Sequence[Mapping[str, float]]) -> None:
        warps = [max(1, launch.get("programs", 1) * launch.get("warps", 1)) for launch in launches]
        self._keys, self._warps = np.append(self._keys, keys), np.append(self._warps, np.log2(warps) / _WARP_DOUBLINGS)
        self.add_candidates(inputs)

    def _covariance(self, points: list[int], candidates: slice) -> np.ndarray:
        by_key = self._shares[self._keys[points, None], self._keys[candidates]]
        by_launch = np.exp(-((self._warps[points, None] - self._warps[candidates]) ** 2) / 2)
        return super()._covariance(points, candidates) * (_ALL_KEYS + by_key * by_launch).astype(np.float32)


def _informative(shape: Shape, runs: Sequence[Run]) -> Iterator[tuple[Shape, list[Trial]]]:
    """The longest run and then the nearest ones, each with its trials from fast to slow."""
    timed = [run for run in reversed(runs) if any(trial.time_us for trial in run.trials)]
    longest, count = max(timed, key=lambda run: min(len(run.trials), _MOST_OF_THE_LONGEST)), 0
    timed.sort(key=lambda run: (run is not longest, untyped_distance(run.workload.shape, shape)))
    for run in timed[:_MOST_RUNS]:
        ranked = sorted(pooled([run]).values(), key=lambda trial: trial.time_us or math.inf)
        kept = min(len(ranked), _MOST_OF_THE_LONGEST if run is longest else _MOST_OF_ANOTHER)
        skipped = np.linspace(0, 1, kept) ** 3 * (len(ranked) - kept)  # few of the fast ones
        if (count := count + kept) <= _MOST_TRIALS:
            yield run.workload.shape, [ranked[at + int(gap)] for at, gap in enumerate(skipped)]


def _merits(times: Sequence[float]) -> np.ndarray:
    best = min((time for time in times if time < math.inf), default=1.0)
    return (best / np.array(times)) ** _POWER


def _coordinates(knob: Knob, configs: Sequence[Config]) -> np.ndarray:
    places: dict[object, int] = {value: at for at, value in enumerate(knob.values)}
    place, count = np.array([[places.get(config.get(knob.name), -1)] for config in configs]), len(places)
    is_value = place == np.arange(min(count, 64))
    if isinstance(knob, Ordered) and count > 2:
        return np.hstack([np.where(place < 0, 0.5, place / (count - 1)) * _WHOLE_RANGE, is_value * _ANY_STEP])
    return is_value * _CHOICE
