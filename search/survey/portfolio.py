"""Chooses what a survey times: the configs that together suit all shapes, and the shapes that stand for the others."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from space.device import Device
from space.knobs import Config
from space.select.predictor import Predictor
from space.workload import Field, Workload, coordinates

_PORTFOLIO, _SHAPES_TO_SUIT = 32, 80
_UNSUITED = 3.0  # times the best: what a config costs a shape whose space lacks it


def choose_portfolio(predictor: Predictor, workloads: Sequence[Workload], device: Device) -> list[Config]:
    """Among the configs that have won somewhere, by their predicted times."""
    op, pool = predictor.op, predictor.configs
    costs = np.full((len(pool), min(len(workloads), _SHAPES_TO_SUIT)), np.log(_UNSUITED))
    for column, workload in zip(costs.T, workloads, strict=False):
        space = op.space(workload, device)
        if valid := {at: config for at, config in enumerate(map(space.adapted, pool)) if config}:
            (logs,) = predictor.log_times(predictor.rows(workload, device, list(valid.values())))
            column[list(valid)] = np.minimum(logs - logs.min(), np.log(_UNSUITED))
    return [pool[at] for at in greedy_cover(costs)[:_PORTFOLIO]]


def most_informative_first(fields: Sequence[Field], workloads: Sequence[Workload]) -> list[Workload]:
    """In such an order that, wherever a survey stops, every shape is near one that was timed."""
    points = np.array([coordinates(fields, workload.shape) for workload in workloads])
    return [workloads[at] for at in greedy_cover(np.array([np.abs(points - point).sum(1) for point in points]))]


def greedy_cover(costs: np.ndarray) -> list[int]:
    """All rows, each the one that most lowers the sum of the columns' least costs so far.

    Once no row lowers it, the rest start afresh. So every column then gets its second best.
    """
    left, order, least = list(range(len(costs))), [], np.full(costs.shape[1], np.inf)
    while left:
        sums = np.minimum(costs[left], least).sum(1)
        if sums.min() >= least.sum() and np.isfinite(least).any():
            least = np.full_like(least, np.inf)
            continue
        order.append(left.pop(int(sums.argmin())))
        least = np.minimum(least, costs[order[-1]])
    return order
