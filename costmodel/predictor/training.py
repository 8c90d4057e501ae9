"""Trains the dispatcher's predictor from runs, either from nothing or as a correction of another GPU's."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from costmodel.dataset import is_outdated
from costmodel.predictor.boosting import fit_trees
from costmodel.predictor.networks import Examples, fit_network
from costmodel.runlog import Run, pooled
from space.device import Device
from space.knobs import Config, ConfigKey, config_key
from space.schedule import Schedule
from space.select.network import Network, predict_sum
from space.select.predictor import Predictor, Row, as_rows, floor_us, time_features
from space.task import Tunable
from space.workload import Workload

_ROWS, _FEWEST_ROWS = 12_000, 60  # of all workloads together, and what each may have however many there are
_WINNERS, _NEAR_WINNER = 2, 1.1
_HOPELESS = 4.0  # times the best. Slower configs, and failures, are all alike
_TREES = 160


@dataclass(frozen=True, eq=False)
class Measured:
    """All that one GPU's runs say of one workload."""

    op: Tunable
    workload: Workload
    device: Device
    times: dict[ConfigKey, float]  # the fastest first. A failure's is infinite
    too_large: frozenset[ConfigKey]  # the failures that a dispatch notices, and passes over
    verdict: Schedule | None  # the latest that raced PyTorch
    most_rows: int

    @property
    def best_us(self) -> float:
        return next(iter(self.times.values()))

    @property
    def winners(self) -> list[ConfigKey]:
        return [key for key, time_us in list(self.times.items())[:_WINNERS] if time_us <= _NEAR_WINNER * self.best_us]

    @cached_property
    def examples(self) -> tuple[list[Row], np.ndarray]:
        """The features and times of the fastest configs, and of an even sample of the others."""
        keys, fastest = list(self.times), self.most_rows * 2 // 5
        keys = keys[:fastest] + keys[fastest :: max(1, math.ceil((len(keys) - fastest) / (self.most_rows - fastest)))]
        times = np.minimum([self.times[key] for key in keys], _HOPELESS * self.best_us)
        return time_features(self.op, [self.workload], self.device, [*map(dict, keys)]), times

    @property
    def weights(self) -> np.ndarray:
        """Only the order near the top decides a choice, so fast examples weigh more."""
        return 0.05 + (self.best_us / self.examples[1]) ** 2

    @property
    def is_hopeless(self) -> np.ndarray:
        return self.examples[1] >= _HOPELESS * self.best_us


def measured_workloads(op: Tunable, runs: Iterable[Run]) -> list[Measured]:
    """From runs on one GPU, oldest first. Only today's kernels count, and only the shapes that are ours to run."""
    alike: dict[Workload, list[Run]] = defaultdict(list)
    for run in runs:
        if run.setup.mode != "replay" and all(field.name in run.workload.shape for field in op.fields):
            alike[run.workload].append(_as_retimed(run))
    found = []
    for workload, same in ((each, same) for each, same in alike.items() if not op.left_to_torch(each)):
        space = op.space(workload, device := same[0].setup.device)
        trials = {key: t for key, t in pooled(same).items() if not is_outdated(op, t) and t.config in space}
        times = dict(sorted(((key, t.time_us or math.inf) for key, t in trials.items()), key=lambda pair: pair[1]))
        raced = [v for run in same if (v := run.verdict) and v.rival and v.rival.name == "torch"]
        if any(map(math.isfinite, times.values())):
            most_rows = max(_ROWS // len(alike), _FEWEST_ROWS)
            too_large = frozenset(key for key, trial in trials.items() if trial.status == "resources")
            found.append(Measured(op, workload, device, times, too_large, raced[-1] if raced else None, most_rows))
    return found


def fit_predictor(
    measured: Sequence[Measured], base: Predictor | None = None, seed: int = 0, with_lead: bool = True
) -> Predictor:
    """With a `base`, further models learn how its predictions differ from these times."""
    op, device = measured[0].op, measured[0].device
    names = sorted({name for each in measured for row in each.examples[0] for name in row})
    columns = tuple(dict.fromkeys([*(base.columns if base else ()), *names]))
    rows = {each: as_rows(each.examples[0], columns) for each in measured}

    def corrected(known: tuple[Network, ...], labels: dict[Measured, np.ndarray], sign: int) -> tuple[Network, ...]:
        """`sign` is 1 if the labels rise with the time, and else -1."""
        shapes = [
            Examples(rows[each], np.log(own) - predict_sum(known, rows[each]), each.weights, sign * each.is_hopeless)
            for each, own in labels.items()
        ]
        return (*known, fit_network(shapes, seed)) if shapes else known

    time, slowdown, lead = (base.time, base.slowdown, base.lead) if base else ((), None, ())
    time = corrected(time, {each: each.examples[1] / floor_us(op, each.workload, device) for each in measured}, 1)
    raced = [each for each in measured if each.verdict and with_lead]
    lead = corrected(lead, {each: rival_us(each) / each.examples[1] for each in raced}, -1)
    parts = [(rows[each], np.log(each.examples[1] / each.best_us), each.weights) for each in measured]
    matrix, labels, weights = map(np.concatenate, zip(*parts, strict=True))
    slowdown = fit_trees(matrix, labels, weights, slowdown, _TREES, seed)
    won = [(each.workload.shape, each.winners) for each in measured]
    if base:
        inherited = ([config_key(base.configs[at]) for at in places] for places in base.winners)
        won += zip(base.shapes, inherited, strict=True)
    place = {key: at for at, key in enumerate(dict.fromkeys(key for _, keys in won for key in keys))}
    hashes = {op.kernel_hash(dict(key)) for each in measured for key in list(each.times)[: each.most_rows]}
    return Predictor(
        op,
        device,
        columns,
        time,
        slowdown,
        lead,
        configs=tuple(map(dict, place)),
        shapes=tuple(shape for shape, _ in won),
        winners=tuple(tuple(place[key] for key in keys) for _, keys in won),
        kernel_hashes=frozenset(hashes).union(base.kernel_hashes if base else ()),
        host_us=_host_us([each.verdict for each in measured if each.verdict]),
    )


def weakened(corrected: Predictor, base: Predictor, strength: float, measured: Sequence[Measured]) -> Predictor:
    """With only that share of what it has learned from `measured`. The factor that all times share stays whole."""
    rows = as_rows([each.examples[0][0] for each in measured], corrected.columns)

    def networks(own: tuple[Network, ...], known: tuple[Network, ...]) -> tuple[Network, ...]:
        if not known or len(own) == len(known):  # there was nothing to correct, or nothing to correct it with
            return own
        (*weights, weight), (*biases, bias), level = own[-1].weights, own[-1].biases, own[-1].predict(rows).mean()
        bias = strength * bias + (1 - strength) * level
        return (*known, Network(own[-1].scaling, (*weights, strength * weight), (*biases, bias)))

    leaves = corrected.slowdown.leaves.copy()
    leaves[len(base.slowdown.leaves) :] *= strength
    time, lead = networks(corrected.time, base.time), networks(corrected.lead, base.lead)
    return replace(corrected, time=time, lead=lead, slowdown=replace(corrected.slowdown, leaves=leaves))


def rival_us(measured: Measured) -> float:
    """PyTorch's time, on the scale of the workload's other times. Infinite if it was not timed."""
    verdict = measured.verdict
    if not (verdict and verdict.rival and verdict.time_us):
        return math.inf
    same = measured.times.get(config_key(verdict.config or {}), math.inf)
    return verdict.rival.time_us * (same / verdict.time_us if math.isfinite(same) else 1)


def _as_retimed(run: Run) -> Run:
    """A trial is timed in a burst, and a finalist under load. So scale the trials as the finalists' times moved."""
    if not (verdict := run.verdict) or not verdict.config or not verdict.time_us:
        return run
    first = {config_key(trial.config): trial.time_us for trial in run.trials}
    again: list[tuple[Config, float]] = [(verdict.config, verdict.time_us)]
    again += [(other.config, other.time_us) for other in verdict.others]
    scale = statistics.median([now / then for config, now in again if (then := first.get(config_key(config)))] or [1])
    return replace(run, trials=tuple(replace(t, time_us=t.time_us and t.time_us * scale) for t in run.trials))


def _host_us(verdicts: Sequence[Schedule]) -> tuple[float, float] | None:
    pairs = [
        (each.host_us, each.rival.host_us) for each in verdicts if each.host_us and each.rival and each.rival.host_us
    ]
    ours, theirs = np.median(pairs or [(0, 0)], axis=0).tolist()
    return (round(ours, 1), round(theirs, 1)) if pairs else None
