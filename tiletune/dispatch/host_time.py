"""Which eager calls are worth our host time, by the times that schedules hold.

A model may be waiting for the host, and then loses all the host time that we add. But it takes at least as long as
PyTorch's kernels. So if each of our calls adds at most 3% of the kernel that it replaces, no model loses more.

A schedule's host time is that of a loop. Amid a model's other work the processor's caches are cold, and a call takes
several times as long. So a module also watches how often our calls come.
"""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass
from functools import lru_cache

from space.device import Device
from space.schedule import Schedule
from space.select.database import Database
from space.select.nearest import time_scale
from space.select.resolver import Resolver
from space.workload import Shape

_MOST_LOSS = 0.03
# A schedule's host time is its launcher's. These estimate a whole call from that, with the lookup and with autograd.
_WHOLE_CALL, _WITH_GRADIENTS = 1.25, 2.0
_LEAST_ADDED_US = 4.0  # for the dispatcher's lookup and a module's own, which no launcher's time includes
_COLD_ADDED_US, _PATIENCE = 60.0, 3  # intervals in a row


class Pace:
    """The intervals between one module's calls, beside our calls in all modules during each."""

    _added_us = _replaced_us = 0.0  # since the program began

    def __init__(self, torch_us: float, gradients: bool) -> None:
        self._torch_us, self._cost_us = torch_us, _COLD_ADDED_US * (_WITH_GRADIENTS if gradients else 1)
        self._last, self._doubts = (0.0, 0.0, 0.0), 0

    def objection(self) -> str | None:
        """Counts a call. An interval is safe if PyTorch's kernels would have filled it, or if we added little to it."""
        now = time.perf_counter() * 1e6, Pace._added_us, Pace._replaced_us
        interval, added, replaced = now[0] - self._last[0], now[1] - self._last[1], now[2] - self._last[2]
        self._last, self._doubts = now, self._doubts + 1 if replaced < interval < added / _MOST_LOSS else 0
        Pace._added_us += self._cost_us
        Pace._replaced_us += self._torch_us
        if self._doubts < _PATIENCE:
            return None
        return f"the model calls it every {interval:.0f} µs, too often to add about {added:.0f} µs of host time"


@dataclass(frozen=True)
class HostTimeRule:
    borrows: bool  # whether a schedule speaks for other shapes and GPUs than its own
    gradients: bool

    def objection(self, resolver: Resolver) -> str | None:
        """Why PyTorch should run the resolver's call, if it should. Overrides and pins are always obeyed."""
        database, shape, device = resolver.database, resolver.shape, resolver.device
        own = _serving(database, shape, device)
        if resolver.override or (own and own[0].source == "pinned"):
            return None
        if not (race := self.race(database, shape, device)):
            return "a converted module needs a schedule that was timed against PyTorch, and this shape has none"
        (ours, theirs, spread), added = race, self._added_us(database)
        if added > _MOST_LOSS * theirs:
            return f"PyTorch's kernel takes about {theirs:.0f} µs, too short to add {added:.0f} µs of host time"
        if ours * (1 + spread) + added > theirs:
            return f"with the host time that we add, ours takes about {ours + added:.0f} µs and PyTorch's {theirs:.0f}"
        return None

    def race(self, database: Database, shape: Shape, device: Device) -> tuple[float, float, float] | None:
        """Our time on the device, PyTorch's, and the spread of ours."""
        own = _serving(database, shape, device)
        others = [entry.schedule for entry in database.nearest(shape, device)] if self.borrows and not own else []
        if not ((schedule := next(filter(_has_raced, (*own, *others)), None)) and schedule.time_us and schedule.rival):
            return None
        scale = time_scale(database.op, schedule.workload, database.op.workload(shape))
        return schedule.time_us * scale, schedule.rival.time_us * scale, schedule.spread or 0

    def _added_us(self, database: Database) -> float:
        """One reading of a host time is noisy, and all of an operator's are of the same code."""
        whole, schedules = _WITH_GRADIENTS if self.gradients else _WHOLE_CALL, (e.schedule for e in database.entries)
        added = [whole * s.host_us - s.rival.host_us for s in schedules if s.host_us and s.rival and s.rival.host_us]
        return max(statistics.median(added or [0]), _LEAST_ADDED_US)


@lru_cache(maxsize=64)  # each of a model's layers asks the same
def stored_shapes_taken(rule: HostTimeRule, database: Database) -> list[Shape]:
    """Those that the rule lets our kernels run, on the GPU of their schedule."""
    entries = (each for each in database.entries if each.schedule.config)
    return [e.shape for e in entries if rule.objection(Resolver(database, e.shape, e.schedule.device)) is None]


def _serving(database: Database, shape: Shape, device: Device) -> list[Schedule]:
    return [entry.schedule for group in database.serving(shape, device) for entry in group]


def _has_raced(schedule: Schedule) -> bool:
    return bool(schedule.time_us and schedule.rival and schedule.rival.name == "torch")
