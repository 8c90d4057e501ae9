"""Which stored config serves a shape, and what it loses there."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from space.device import Device
from space.knobs import Config, config_key
from space.protocol import Operator
from space.schedule import SOURCES, Schedule
from space.workload import Shape, Workload, complete_shape, distance, visible

_NEIGHBOURS = 4
_UNTIMED_LOSS = 0.25  # assumed of a config on a workload where it was not timed
_SIMILAR_CASES = 5


def times(schedule: Schedule) -> dict[object, float]:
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


def serving_each(op: Operator, schedules: Sequence[Schedule]) -> list[Schedule]:
    """One schedule for each GPU and shape that dispatch can see."""
    alike: dict[object, list[Schedule]] = defaultdict(list)
    for schedule in schedules:
        alike[schedule.device.slug, config_key(visible(op.fields, schedule.shape))].append(schedule)
    return [serving(group) for group in alike.values()]


def fitted(op: Operator, config: Config, shape: Shape, device: Device) -> Config | None:
    """`config`, moved as little as it takes to be valid for this shape and device."""
    return op.space(Workload(op.name, complete_shape(op.fields, shape)), device).closest(config)


class Lenders:
    """One GPU's schedules of one operator, as they are lent to shapes that have none."""

    def __init__(self, op: Operator, schedules: Sequence[Schedule]) -> None:
        self._op, self.schedules = op, schedules
        self._losses: dict[tuple[int, int], float | None] = {}

    def ranked(self, shape: Shape, without: Sequence[Schedule] = ()) -> list[Schedule]:
        """The nearest few. The first is the one whose config does best on all of them, the nearer weighing more.

        The very nearest may owe its win to a tie, or to a trait that this shape's data lacks.
        """
        apart = {id(s): distance(self._op.fields, s.shape, shape) for s in self.schedules if s not in without}
        near = sorted((s for s in self.schedules if id(s) in apart), key=lambda s: apart[id(s)])[:_NEIGHBOURS]

        def regret(lender: Schedule) -> float:
            losses = [(self.loss(lender, other), apart[id(other)]) for other in near]
            return sum(math.log1p(_UNTIMED_LOSS if loss is None else loss) / (0.1 + far) ** 2 for loss, far in losses)

        return sorted(near, key=regret)

    def loss(self, lender: Schedule, borrower: Schedule) -> float | None:
        """How much slower the lender's config was than the borrower's own, on the borrower's workload and GPU."""
        key = id(lender), id(borrower)
        if key not in self._losses:
            config = fitted(self._op, lender.config or {}, borrower.shape, borrower.device)
            time_us = times(borrower).get(config_key(config or {}))
            self._losses[key] = time_us and borrower.time_us and max(0.0, time_us / borrower.time_us - 1)
        return self._losses[key]

    def expected_loss(self, apart: float) -> float | None:
        """The mean loss of the left-out workloads that had to borrow from about as far. None beyond all of them."""
        known = [(0.0, 0.0), *((far, loss) for _, far, loss in self.left_out if loss is not None)]
        if len(known) == 1 or apart > 1.5 * max(far for far, _ in known):
            return 0.0 if apart == 0 else None
        cases = sorted(known[1:], key=lambda case: abs(case[0] - apart))[:_SIMILAR_CASES]
        typical = statistics.mean(far for far, _ in cases)
        return statistics.mean(loss for _, loss in cases) * min(1.0, apart / (typical or 1))

    @cached_property
    def left_out(self) -> list[tuple[Schedule, float, float | None]]:
        """For each workload: how far it would borrow from if its shape were not here, and what it would lose."""
        cases = []
        for borrower in self.schedules:
            twins = [s for s in self.schedules if distance(self._op.fields, s.shape, borrower.shape) == 0]
            for lender in self.ranked(borrower.shape, without=twins)[:1]:
                far = distance(self._op.fields, lender.shape, borrower.shape)
                cases.append((borrower, far, self.loss(lender, borrower)))
        return cases

    def losses_to(self, other: Lenders) -> list[float]:
        """What these schedules lose on another GPU, for each workload where that was timed."""
        pairs = ((a, b) for a in self.schedules for b in other.schedules if a.shape == b.shape)
        return [loss for a, b in pairs if (loss := self.loss(a, b)) is not None]
