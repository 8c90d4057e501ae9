"""Turns a program's workloads into few tasks: nearby sizes share one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from space.registry import find_operator
from space.select.nearest import CLOSE, kind_of
from space.task import Task
from space.workload import Workload
from tiletune.optimize.coverage import Coverage, rough_us
from tiletune.optimize.observation import Observation, Use, add_time

# A few nearby shapes are a model's layers, and not a length that varies. Each with this share is tuned exactly.
_LAYERS, _ALONE = 3, 0.02
NEGLIGIBLE = 0.002
_CANDIDATES = 16


@dataclass(frozen=True)
class Group:
    """Workloads for which the resolver borrows the schedule of one of them."""

    task: Task  # its calls are as many as would do the work of all
    uses: tuple[Use, ...]


def make_groups(seen: Observation, coverage: Coverage, most: int) -> list[Group]:
    """Up to `most`, the costliest first. What would seldom beat PyTorch is taken only if there is nothing else."""
    weights: dict[Workload, float] = {}
    uses: dict[Workload, list[Use]] = {}
    for use, calls in seen.calls.items():
        add_time(weights, use.workload, coverage.measured_us.get(use) or calls * rough_us(use.workload))
        uses.setdefault(use.workload, []).append(use)
    weights = {w: weight for w, weight in weights.items() if find_operator(w.op).worth_tuning(w)} or weights
    total, found = sum(weights.values()), list[tuple[float, Group]]()
    for middle, members in _clusters(weights, total):
        own = tuple(use for member in members for use in uses[member])
        work = sum(seen.calls[use] * rough_us(use.workload) for use in own) / rough_us(middle)
        task = Task(find_operator(middle.op), middle, max(1, round(work)), optional=True)
        found.append((sum(map(weights.__getitem__, members)), Group(task, own)))
    found.sort(key=lambda each: -each[0])
    return [group for at, (weight, group) in enumerate(found[:most]) if not at or weight >= NEGLIGIBLE * total]


def _clusters(weights: dict[Workload, float], total: float) -> list[tuple[Workload, list[Workload]]]:
    """The workloads to tune, each with those that it serves. They differ from it only in sizes and traits."""
    kinds: dict[tuple, list[Workload]] = {}
    for workload in sorted(weights, key=lambda each: -weights[each]):
        kinds.setdefault(kind_of(find_operator(workload.op), workload.shape), []).append(workload)
    clusters = []
    for left in kinds.values():
        while left and sum(map(weights.__getitem__, left)) >= NEGLIGIBLE * total / len(kinds):
            clusters.append(best := _cluster(left, weights, total))
            taken = set(map(id, best[1]))
            left = [each for each in left if id(each) not in taken]
    return clusters


def _cluster(left: Sequence[Workload], weights: dict[Workload, float], total: float) -> tuple[Workload, list[Workload]]:
    """It has the first of `left`, which is the costliest. Its middle is the one that takes in the most."""

    def weight(workloads: Sequence[Workload]) -> float:
        return sum(map(weights.__getitem__, workloads))

    seed, around = left[0], _within(left[0], left, 2 * CLOSE)
    close = _within(seed, around, CLOSE)
    if len(close) <= _LAYERS:
        return seed, [each for each in close if each is seed or weights[each] < _ALONE * total]
    if 2 * weights[seed] >= weight(close):
        return seed, close
    middles = close[:: -(-len(close) // _CANDIDATES)]
    return max(((middle, _within(middle, around, CLOSE)) for middle in middles), key=lambda each: weight(each[1]))


def _within(middle: Workload, workloads: Sequence[Workload], distance: float) -> list[Workload]:
    op = find_operator(middle.op)
    return [each for each in workloads if op.distance(middle.shape, each.shape) <= distance]
