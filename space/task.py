"""Tasks: what gets tuned. An operator, a user's kernel, a command file and a Python function all become these."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

from space.configs import Space
from space.device import Device
from space.errors import InputError, unknown
from space.knobs import Config, Value
from space.schedule import Schedule
from space.workload import Field, Shape, Workload, brief, complete_shape, distance, visible


@dataclass(frozen=True)
class Work:
    """What one call must do, whatever the schedule."""

    bytes: int  # read and written
    flops: int
    memory: int  # held by one set of arguments and its result


class Tunable:
    """What a search, the cost model and the resolver ask of whatever has configs.

    None of these members may import Triton or torch: training, replay and `explain` run without them.
    """

    name: str
    fields: tuple[Field, ...] = ()
    workloads: Mapping[str, Shape] = MappingProxyType({})  # by name, as differences from the fields' defaults
    featureless = False  # if so, `train` makes models that serve it without having its code
    has_fallback = True  # PyTorch can run a call in its place
    rule = "the operator's rule"  # what chooses its default config
    borrows_within = math.inf  # the distance beyond which the rule chooses better than another shape's schedule

    @cached_property
    def address(self) -> str:
        """As `--op` takes it."""
        return self.name

    def space(self, workload: Workload, device: Device) -> Space:
        raise NotImplementedError

    def default(self, workload: Workload, device: Device) -> Config:
        """A sound config, by rule."""
        return self.space(workload, device).nearest_valid({})

    def promising(self, workload: Workload, device: Device) -> Iterable[Config]:
        """The configs to try first, which a sample of a large space would miss."""
        return ()

    def features(self, workload: Workload, device: Device, config: Config) -> Mapping[str, float]:
        """The work as the GPU sees it, for the cost model."""
        return {}

    def work(self, workload: Workload) -> Work:
        return Work(0, 0, 0)

    def kernel_hash(self, config: Config) -> str | None:
        """Changes when the code that `config` runs does."""
        return None

    def workload(self, shape: Shape) -> Workload:
        return make_workload(self, shape)

    def label(self, shape: Shape) -> str:
        """A short form of the shape that `--shape` reads back."""
        return brief(self.fields, shape)

    def distance(self, stored: Shape, shape: Shape) -> float:
        """In weighted doublings."""
        return distance(self.fields, stored, shape)

    # The rest says how the resolver treats its stored schedules. An operator seldom changes any of it.

    def visible(self, shape: Shape) -> dict[str, Value]:
        """The part of a shape that a call shows."""
        return visible(self.fields, shape)

    def seen(self, shape: Shape) -> dict[str, Value]:
        """The visible part, with the traits that are evident."""
        evident = {f.name: f.evident for f in self.fields if f.evident and shape.get(f.name) == f.evident}
        return self.visible(shape) | evident

    def answers_to(self, name: str) -> bool:
        return name == self.name

    def adopted(self, schedule: Schedule) -> Schedule | None:
        """A schedule from a file, if it is one of its own."""
        return schedule if self.answers_to(schedule.op) else None

    def serves(self, stored: Shape, shape: Shape) -> bool:
        """Whether a schedule for the first of these visible shapes counts as tuned for the second."""
        return stored == shape

    def is_current(self, schedule: Schedule) -> bool:
        """False if its kernel is known to have been edited since."""
        return not (schedule.config and schedule.kernel_hash) or schedule.kernel_hash == self.kernel_hash(
            schedule.config
        )

    def outdated(self, schedule: Schedule, file: str | None) -> str | None:
        """What has changed, if that keeps a schedule from being used. Every config of an operator stays right."""
        return None

    def defaults(self, workload: Workload, device: Device) -> Iterable[Config]:
        """What to try when no schedule applies."""
        return [self.default(workload, device)]

    def default_margin(self, workload: Workload, device: Device) -> float:
        """What another config must be predicted to gain on `default`, to replace it. 0.05 is 5%."""
        return 0.0

    def left_to_torch(self, workload: Workload) -> str | None:
        """Why PyTorch should run this workload unless it or a close one has been tuned, if it should."""
        return None

    def ahead_by_rule(self, workload: Workload, device: Device) -> Config | None:
        """For a workload that is left to PyTorch: a config, cut to this very shape, that gains even untuned."""
        return None

    def lead_needed(self, workload: Workload) -> float | None:
        """PyTorch's predicted time over ours, from which a compiled graph of fixed sizes runs this workload untuned."""
        return None

    def worth_tuning(self, workload: Workload) -> bool:
        """False if a search would seldom beat PyTorch."""
        return not self.left_to_torch(workload)

    def unfused_bytes(self, workload: Workload) -> int:
        """What PyTorch's eager steps read and write, and Inductor's fused ones do not."""
        return 0

    def how_to_tune(self, shape: Shape) -> str:
        return f"To tune it, run `tiletune tune --op {self.address} --shape {self.label(shape)}` on that GPU."


class Unnamed(Tunable):
    """Of which only a measurer knows the configs, as with a Python function or a recording."""

    name = ""


@dataclass(frozen=True)
class Task:
    """One workload to tune. Its `calls` weigh it against the others that share a budget."""

    op: Tunable
    workload: Workload
    calls: int = 1
    folder: str = field(default="", compare=False)  # for its logs, inside the store's
    first: tuple[Config, ...] | None = field(default=None, compare=False)  # trials, if not the nearest winners
    keep: Callable[[Schedule], object] | None = field(default=None, compare=False)  # if not in the user's schedules
    optional: bool = field(default=False, compare=False)  # left out if no device takes it, while another task is left
    models: Sequence[Any] | None = field(default=None, compare=False)  # cost models, if not those of its own runs
    resumes: bool = field(default=False, compare=False)  # it goes on with a run that did not end, even unasked
    brief: bool = field(default=False, compare=False)  # one of hundreds, so it is timed in short graphs and few rounds


def make_workload(op: Tunable, given: Mapping[str, object] | None = None) -> Workload:
    return Workload(op.name, complete_shape(op.fields, given or {}))


def possible_workload(op: Tunable, given: Mapping[str, object]) -> Workload:
    """As `make_workload`, but it also refuses fields that contradict each other."""
    workload = make_workload(op, given)
    op.work(workload)
    return workload


def parse_workload(op: Tunable, text: str = "") -> Workload:
    """Read `bags=4096,dim=64`, a workload's name, or a name followed by changes to it."""
    given: dict[str, object] = {}
    typed: set[str] = set()
    for at, part in enumerate(filter(None, map(str.strip, text.split(",")))):
        name, equals, value = (piece.strip() for piece in part.partition("="))
        if equals and name.lower() in typed:
            raise InputError(f"the shape gives {name} twice. Keep one.")
        if equals:
            typed.add(name.lower())
            given.pop(name, None)
            given[name] = value
        elif at > 0:
            raise InputError(f"{part!r} is not FIELD=VALUE. Write a shape as in {op.label(make_workload(op).shape)}.")
        elif name in op.workloads:
            given |= op.workloads[name]
        else:
            raise InputError(f"{unknown('workload', name, op.workloads)} Or give FIELD=VALUE pairs.")
    return possible_workload(op, given)
