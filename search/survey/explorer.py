"""Proposes configs beyond a survey's portfolio, from the winners of the nearest shapes that it has timed."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence

import numpy as np

from costmodel.runlog import Run
from space.device import Device
from space.knobs import Config, config_key
from space.operator import Operator
from space.select.predictor import Predictor
from space.workload import Workload, coordinates

_NEAREST, _PARENTS = 5, 2  # shapes whose winners are proposed, and those whose winners' neighbours are too
_GUESSES, _NEW = 8, 8  # of the operator's own that compete with the neighbours, and of all those that are proposed
_DOUBT = 0.1  # the noise on a predicted logarithm, so that the predictor's mistakes are found


class Explorer:
    def __init__(self, op: Operator, device: Device, predictor: Predictor | None) -> None:
        self._op, self._device, self._predictor = op, device, predictor
        self._points: list[list[float]] = []
        self._winners: list[Config] = []

    def note(self, run: Run) -> None:
        if run.verdict and run.verdict.config:
            self._points.append(coordinates(self._op.fields, run.workload.shape))
            self._winners.append(run.verdict.config)

    def proposals(self, workload: Workload, known: Sequence[Config]) -> list[Config]:
        """Those that are not `known`, the most promising first. Others' winners and new configs take turns."""
        op, space = self._op, self._op.space(workload, self._device)
        apart = np.abs(np.array(self._points) - coordinates(op.fields, workload.shape)).sum(1) if self._points else []
        nearest = np.argsort(apart, kind="stable")[:_NEAREST]
        fitted = list(filter(None, (space.closest(self._winners[at]) for at in nearest)))
        winners, parents = _without(known, fitted), _without([], [*fitted[:_PARENTS], *known[:1]])
        steps = [other for parent in parents for other in space.neighbours(parent)]
        guesses = filter(space.__contains__, itertools.islice(op.promising(workload, self._device), _GUESSES))
        new = self._best(workload, _without([*known, *winners], [*guesses, *steps]))
        return list(filter(None, itertools.chain(*itertools.zip_longest(winners, new))))

    def _best(self, workload: Workload, configs: list[Config]) -> list[Config]:
        rng, predictor = random.Random(str(workload)), self._predictor
        logs = np.array([rng.gauss(0, _DOUBT) for _ in configs])
        if predictor and configs:
            logs += predictor.log_times(predictor.rows(workload, self._device, configs))[0]
        return [configs[at] for at in np.argsort(logs)[:_NEW]]


def _without(known: Sequence[Config], configs: Sequence[Config]) -> list[Config]:
    keys = set(map(config_key, known))
    return list({key: config for config in configs if (key := config_key(config)) not in keys}.values())
