"""The model that chooses for a shape that was never tuned. It predicts each candidate's time, and PyTorch's.

The candidates are the operator's own guesses and the configs that won on the nearest measured shapes. So it only
compares configs that are known to be good, and a program that meets many shapes compiles few binaries.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from space.device import Device
from space.errors import InputError
from space.knobs import Config, ConfigKey, config_key
from space.select.network import MISSING, Network, predict_sum
from space.select.trees import Trees
from space.task import Tunable
from space.workload import Shape, Workload, coordinates

_GUESSES = 4  # of the operator's own, among the candidates
_CANDIDATES, _FEW_SHAPES = 16, 100  # with fewer shapes, the nearest ones say little, and it takes more candidates
_TREES_WEIGHT = 0.35  # in the ranking
_TRAIT_CASES = 3  # the commonest ones
_LAUNCH_US, _FLOPS_PER_UNIT_US = 2.0, 6e6  # orders of magnitude: the networks learn the rest

Row = dict[str, float]


class HeldOut(NamedTuple):
    """How a model that had not seen a measured shape did there. A loss of 0.03 is 3% slower than the fastest config."""

    distance: float  # to the nearest shape that it had seen
    loss: float
    error: float  # of the predicted time, as a share of the measured one
    first_choice: bool  # if not, that was never timed there, and these are of the next choice that was


class Estimate(NamedTuple):
    config: Config
    time_us: float
    lead: float | None  # PyTorch's time over this one


class Prediction(NamedTuple):
    estimates: tuple[Estimate, ...]  # the best choice first
    distance: float  # to the nearest measured shape
    keeps_default: bool  # the first is the default, and the second would gain less than the operator's margin


@dataclass(frozen=True, eq=False)
class Predictor:
    """Of one operator on one GPU. All its models give logarithms."""

    op: Tunable
    device: Device
    columns: tuple[str, ...]
    time: tuple[Network, ...]  # their sum is a config's time over `floor_us`. Each corrects those before it
    slowdown: Trees  # a config's time over that of the shape's best
    lead: tuple[Network, ...]  # their sum is PyTorch's time over a config's. There are none if it was never timed
    configs: tuple[Config, ...]
    shapes: tuple[Shape, ...]
    winners: tuple[tuple[int, ...], ...]  # for each shape, the places of its fastest configs
    kernel_hashes: frozenset[str | None]
    host_us: tuple[float, float] | None = None  # of an eager call: ours and PyTorch's
    held_out: tuple[HeldOut, ...] = ()
    follows_default: bool = False  # on the held-out shapes, the models chose no better than the operator's default
    fingerprint: str = ""  # of what it was trained from
    file: str | None = None

    def predict(self, shape: Shape, device: Device, also: Sequence[Config] = ()) -> Prediction | None:
        """`also` are further candidates. None if no config of a kernel that this model has seen fits the shape."""
        op, workloads = self.op, list(self._with_traits(shape))
        configs = [default := op.default(workloads[0], device)]
        apart = np.abs(self._coordinates - coordinates(op.fields, shape)).sum(1)
        if not (self.follows_default and self.has_seen(default)):
            configs = self._candidates(workloads[0], device, [*configs, *also], np.argsort(apart, kind="stable"))
        if not configs:
            return None
        rows = as_rows(time_features(op, workloads, device, configs), self.columns)
        logs = self.log_times(rows, len(workloads))
        # The host cannot see the data, so the best choice is the one whose worst loss over the traits is least.
        losses = (logs - logs.min(1, keepdims=True)).max(0)
        fastest = losses.argmin()
        if configs[0] == default:
            losses[0] -= math.log1p(op.default_margin(workloads[0], device))
        order = np.argsort(losses, kind="stable")
        times = np.exp(logs[0]) * floor_us(op, workloads[0], device)
        leads = np.exp(predict_sum(self.lead, rows[: len(configs)])) if self.lead else None
        estimates = (
            Estimate(configs[at], round(float(times[at]), 2), None if leads is None else float(leads[at]))
            for at in order
        )
        return Prediction(tuple(estimates), round(float(apart.min()), 3), bool(order[0] != fastest))

    def log_times(self, rows: np.ndarray, workloads: int = 1) -> np.ndarray:
        """Over `floor_us`, as [workloads, configs].

        The networks know best how long a shape takes. They and the trees make different mistakes in ranking its
        configs, so both do that.
        """
        times = predict_sum(self.time, rows).reshape(workloads, -1)
        order = (1 - _TREES_WEIGHT) * times + _TREES_WEIGHT * self.slowdown.predict(rows).reshape(workloads, -1)
        return order + np.take_along_axis(times - order, order.argmin(1, keepdims=True), 1)

    def rows(self, workload: Workload, device: Device, configs: Sequence[Config]) -> np.ndarray:
        return as_rows(time_features(self.op, [workload], device, configs), self.columns)

    def has_seen(self, config: Config) -> bool:
        """Whether it was trained on the kernel that `config` runs, as that is now."""
        return self.op.kernel_hash(config) in self.kernel_hashes

    @cached_property
    def losses(self) -> list[tuple[float, float]]:
        """The held-out shapes' distances and losses, the nearest first."""
        return sorted((case.distance, case.loss) for case in self.held_out)

    @cached_property
    def mean_loss(self) -> float | None:
        return float(np.mean([case.loss for case in self.held_out])) if self.held_out else None

    @cached_property
    def time_error(self) -> float | None:
        """Four in five of the held-out times were predicted within this."""
        errors = [abs(case.error) for case in self.held_out]
        return round(float(np.quantile(errors, 0.8)), 3) if errors else None

    def _candidates(self, workload: Workload, device: Device, first: list[Config], nearest: np.ndarray) -> list[Config]:
        space, found = self.op.space(workload, device), dict[ConfigKey, Config]()
        wanted = _CANDIDATES + 8 * (len(self.shapes) < _FEW_SHAPES)
        places = dict.fromkeys(at for near in nearest[: 3 * wanted].tolist() for at in self.winners[near])
        guesses = itertools.islice(self.op.promising(workload, device), _GUESSES)
        offered = itertools.chain(first, guesses, map(self.configs.__getitem__, places))
        for config in filter(None, map(space.adapted, itertools.islice(offered, 3 * wanted))):
            if (key := config_key(config)) not in found and self.has_seen(config):
                found[key] = config
            if len(found) == wanted:
                break
        return list(found.values())

    def _with_traits(self, shape: Shape) -> Iterator[Workload]:
        """The traits that `shape` leaves open have their defaults, and then the other values that were measured."""
        yield (plain := self.op.workload(shape))
        fitting = (each for each in self._traits if all(shape.get(name, own) == own for name, own in each.items()))
        for traits in (each for each in itertools.islice(fitting, _TRAIT_CASES) if each.items() - plain.shape.items()):
            with contextlib.suppress(InputError):  # this shape cannot have them
                self.op.work(workload := Workload(plain.op, {**plain.shape, **traits}))
                yield workload

    @cached_property
    def _traits(self) -> list[Shape]:
        fields = [field for field in self.op.fields if field.trait]
        cases = Counter(tuple((f.name, shape.get(f.name, f.default)) for f in fields) for shape in self.shapes)
        return [dict(case) for case, _ in cases.most_common()]

    @cached_property
    def _coordinates(self) -> np.ndarray:
        return np.array([coordinates(self.op.fields, shape) for shape in self.shapes])


def floor_us(op: Tunable, workload: Workload, device: Device) -> float:
    """A rough time from the data sheet. Times are predicted as multiples of it, so that they carry to other sizes."""
    work = op.work(workload)
    memory_us = work.bytes / ((device.bandwidth_gbs or 1000) * 1e3)
    return _LAUNCH_US + memory_us + work.flops / ((device.units or 64) * _FLOPS_PER_UNIT_US)


def time_features(op: Tunable, workloads: Sequence[Workload], device: Device, configs: Sequence[Config]) -> list[Row]:
    """For each workload and then each config: the knobs, the shape with its sizes' alignment, and the work.

    The search's `featurize` builds whole columns, which is too slow for a dispatch with its few rows.
    """
    knobs, rows = [_as_numbers(config) for config in configs], []
    for workload in workloads:
        work, shared = op.work(workload), _as_numbers(workload.shape, "shape.")
        shared |= {f"aligned.{f.name}": math.gcd(workload.size(f.name), 128) for f in op.fields if f.is_size}
        shared |= {"shape.floor_us": floor_us(op, workload, device), "shape.intensity": work.flops / max(work.bytes, 1)}
        rows += [{**shared, **op.features(workload, device, c), **own} for c, own in zip(configs, knobs, strict=True)]
    return rows


def as_rows(rows: Sequence[Row], columns: Sequence[str]) -> np.ndarray:
    blank = {name: 0.0 if "=" in name else math.nan for name in columns}
    values = itertools.chain.from_iterable(map(itemgetter(*columns), (blank | row for row in rows)))
    return np.fmax(np.fromiter(values, np.float32).reshape(len(rows), len(columns)), MISSING)


def _as_numbers(values: Config, prefix: str = "") -> Row:
    """A text becomes a column of its own."""
    return dict((f"{prefix}{k}={v}", 1) if isinstance(v, str) else (prefix + k, v) for k, v in values.items())
