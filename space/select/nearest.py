"""Which stored config serves a shape, and what it loses there."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence

from space.device import Device
from space.knobs import Config, ConfigKey, config_key
from space.schedule import SOURCES, Schedule
from space.task import Tunable
from space.workload import Shape, Workload

CLOSE = 0.5  # a distance: 40% more bags, or another size of table
_OFFERS, _SIMILAR_CASES = 3, 7
_FLOPS_PER_BYTE = 200  # where arithmetic takes as long as memory


def kind_of(op: Tunable, shape: Shape) -> tuple:
    """Equal for shapes that differ only in sizes and traits."""
    return op.name, *(shape.get(each.name, each.default) for each in op.fields if not (each.is_size or each.trait))


def time_scale(op: Tunable, measured: Workload, other: Workload) -> float:
    """Roughly, the time of the `other` workload over that of the `measured` one."""
    there, here = op.work(measured), op.work(other)
    return (here.bytes + here.flops / _FLOPS_PER_BYTE) / (there.bytes + there.flops / _FLOPS_PER_BYTE)


def times(schedule: Schedule) -> dict[ConfigKey, float]:
    """Every config that was timed in this schedule's final rounds."""
    own = {config_key(schedule.config): schedule.time_us} if schedule.config and schedule.time_us else {}
    return {config_key(other.config): other.time_us for other in schedule.others} | own


def serving(schedules: Sequence[Schedule]) -> Schedule:
    """Of schedules that dispatch cannot tell apart, the one whose worst loss on the others' workloads is least."""
    trusted = min(SOURCES.index(schedule.source) for schedule in schedules)
    rivals = [schedule for schedule in schedules if SOURCES.index(schedule.source) == trusted]

    def worst_loss(candidate: Schedule) -> float:
        key = config_key(candidate.config or {})
        return max(times(other).get(key, math.inf) / (other.time_us or 1) for other in rivals)

    return min(rivals, key=lambda candidate: (worst_loss(candidate), -(candidate.time_us or 0)))


def serving_each(op: Tunable, schedules: Sequence[Schedule]) -> list[Schedule]:
    """One schedule for each GPU and shape that dispatch can see."""
    alike: dict[object, list[Schedule]] = defaultdict(list)
    for schedule in schedules:
        alike[schedule.device.slug, config_key(op.visible(schedule.shape))].append(schedule)
    return [serving(group) for group in alike.values()]


def fitted(op: Tunable, config: Config, shape: Shape, device: Device) -> Config | None:
    """`config`, moved as little as it takes to be valid for this shape and device."""
    return op.space(op.workload(shape), device).closest(config)


class Neighbours:
    """One GPU's schedules of one operator, as they are offered to shapes that have none."""

    def __init__(self, op: Tunable, schedules: Sequence[Schedule]) -> None:
        self._op, self.schedules = op, schedules
        self._serving = serving_each(op, schedules)

    def nearest(self, shape: Shape, among: Callable[[Schedule], bool] = bool) -> list[tuple[float, Schedule]]:
        """A few, each with its distance."""
        apart = [(self._op.distance(each.shape, shape), each) for each in self._serving if among(each)]
        return sorted(apart, key=lambda pair: pair[0])[:_OFFERS]

    def losses_to(self, other: Neighbours) -> list[float]:
        """What these schedules lose on another GPU, for each workload where that was timed."""
        pairs = [(a, b) for a in self.schedules for b in other.schedules if a.shape == b.shape]
        return [loss for a, b in pairs if (loss := loss_of(a.config or {}, b)) is not None]


def loss_of(config: Config, schedule: Schedule) -> float | None:
    """How much slower than a schedule's winner `config` was, if they were timed together."""
    time_us = times(schedule).get(config_key(config))
    return time_us and schedule.time_us and time_us / schedule.time_us - 1


def expected_loss(cases: Sequence[tuple[float, float]], apart: float) -> float | None:
    """The mean loss of the left-out workloads whose nearest schedule was about as far. None far beyond them all.

    `cases` are distances and losses, the nearest first.
    """
    if apart == 0 or not cases or apart > 1.5 * cases[-1][0]:
        return None if apart else 0.0
    count = max(_SIMILAR_CASES, len(cases) // 5)
    first = bisect_left(range(len(cases) - count), 2 * apart, key=lambda at: cases[at][0] + cases[at + count][0])
    far, loss = map(statistics.fmean, zip(*cases[first : first + count], strict=True))
    return loss * min(1.0, apart / far)
