"""Whether a schedule's lead over PyTorch holds at a nearby shape, for calls that are PyTorch's unless it does."""

from __future__ import annotations

from dataclasses import dataclass

from space.device import Device
from space.schedule import Schedule
from space.select.database import Database
from space.select.nearest import CLOSE, kind_of, time_scale
from space.task import Tunable
from space.workload import Shape, Workload

_CLEAR = 1.03  # on top of the spread of the schedule's own timing


@dataclass(frozen=True)
class Lead:
    """What a schedule of a close shape is expected to do at this one."""

    schedule: Schedule
    apart: float
    measured: float  # the rival's time over ours, at the schedule's own shape
    expected: float  # and at this one
    rival: str

    @property
    def is_clear(self) -> bool:
        return self.expected >= self._needed

    def __str__(self) -> str:
        return (
            f"{self.measured:.2f} times as fast as {self.rival} there, and {self.expected:.2f} times expected here "
            f"with partly filled tiles and waves counted. It needs {self._needed:.2f}"
        )

    @property
    def _needed(self) -> float:
        return _CLEAR + (self.schedule.spread or 0)


def leads(database: Database, shape: Shape, device: Device, over_inductor: bool = False) -> list[Lead]:
    """Of the user's close schedules that were timed against PyTorch and fit this shape unchanged. The best is first."""
    op, found = database.op, list[Lead]()
    workload, kind = op.workload(shape), kind_of(op, shape)
    own = next((each.schedules for gpu, each in database.neighbours.items() if gpu.same_model(device)), ())
    for schedule in (each for each in own if database.is_users(each) and kind_of(op, each.shape) == kind):
        rival, apart = schedule.rival, op.distance(schedule.shape, shape)
        if not (apart <= CLOSE and schedule.time_us and rival and rival.name == "torch"):
            continue
        if (schedule.config or {}) in op.space(workload, device):
            saved_us = over_inductor * op.unfused_bytes(schedule.workload) / ((device.bandwidth_gbs or 1000) * 1e3)
            measured = max(0.0, rival.time_us - saved_us) / schedule.time_us
            name = "PyTorch with its steps fused" if saved_us else "PyTorch"
            found.append(Lead(schedule, apart, measured, measured / waste(op, schedule, workload), name))
    return sorted(found, key=lambda lead: (-lead.expected, lead.apart))


def waste(op: Tunable, schedule: Schedule, workload: Workload) -> float:
    """How much longer the schedule takes at `workload` than the work there would suggest. It is at least 1.

    A tile takes as long however few of its rows are used, and a wave however few tiles it has. PyTorch is assumed to
    lose nothing in this way, since it chooses other tiles for each shape.
    """

    def padded_flops(each: Workload) -> float | None:
        share = op.features(each, schedule.device, schedule.config or {}).get("useful_share")
        return share and op.work(each).flops / share

    here, there = padded_flops(workload), padded_flops(schedule.workload)
    return max(1.0, here / there / time_scale(op, schedule.workload, workload)) if here and there else 1.0
