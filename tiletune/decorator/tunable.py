"""A user's kernel as the search and the resolver see it. Needs neither torch nor Triton, so `explain` can use it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from space.configs import ListedSpace
from space.device import Device
from space.kernel_hash import GENERATED, KernelHash
from space.knobs import Config, Value, next_power_of_two, show
from space.schedule import Schedule
from space.select.kernel_names import answers_to, short_name
from space.select.store import kernel_schedules
from space.task import Tunable
from space.workload import Shape, Workload, is_size, untyped_distance

Bucketing = bool | Mapping[str, bool | Callable[[Any], Any]]
TRITONS_DEFAULTS = {"num_warps": 4, "num_ctas": 1, "num_stages": 3}


def is_generated(schedule: Schedule) -> bool:
    return KernelHash.parse(schedule.kernel_hash or "").configs == GENERATED


def unused_name(name: str, taken: Collection[str]) -> str:
    """One of our own, which gives way to a parameter of the user's."""
    return unused_name(f"{name}_", taken) if name in taken else name


def own_fields(parameters: Collection[str]) -> tuple[str, str]:
    """The fields that we add: the tensors' types, and their elements when it was tuned, which are no key."""
    return unused_name("dtypes", parameters), unused_name("elements", parameters)


@dataclass(frozen=True, eq=False)
class TunableKernel(Tunable):
    """For one call, since pruning and the helpers that it is given depend on that. Its shape is its key."""

    name: str
    configs: ListedSpace
    hash: KernelHash
    parameters: Collection[str] = ()
    constants: Collection[str] = ()  # the parameters that are constexpr
    bucket: Bucketing = True
    may_search: bool = False
    accepts_checks: Callable[[str], bool] = lambda _: False  # other ones than its own, where it cannot search
    describe: Callable[[Config], Mapping[str, float]] | None = None  # its launch, for the models that learn from it

    featureless, has_fallback, rule = True, False, "the order of the list"

    def space(self, workload: Workload, device: Device) -> ListedSpace:
        return self.configs

    def default(self, workload: Workload, device: Device) -> Config:
        return next(iter(self.configs))

    def defaults(self, workload: Workload, device: Device) -> Iterable[Config]:
        return self.configs

    def features(self, workload: Workload, device: Device, config: Config) -> Mapping[str, float]:
        return self.describe(config) if self.describe else {}

    def kernel_hash(self, config: Config) -> str:
        return str(self.hash)

    def workload(self, shape: Shape) -> Workload:
        return Workload(self.name, self.visible(shape))

    def visible(self, shape: Shape) -> dict[str, Value]:
        return {name: value for name, value in shape.items() if name != own_fields(self.parameters)[1]}

    def label(self, shape: Shape) -> str:
        return show(self.visible(shape))

    def distance(self, stored: Shape, shape: Shape) -> float:
        return untyped_distance(stored, shape)

    def serves(self, stored: Shape, shape: Shape) -> bool:
        """Sizes round up to a power of two. A constexpr does not, since each value of it is another binary anyway."""
        for name, value in shape.items():
            if (other := stored.get(name, value if name == own_fields(self.parameters)[0] else None)) == value:
                continue
            usual = self.bucket is not False and name not in self.constants
            rule = self.bucket.get(name, usual) if isinstance(self.bucket, Mapping) else usual
            rule = _rounded if rule is True else rule
            if not callable(rule) or type(other) is not type(value) or rule(other) != rule(value):
                return False
        return stored.keys() <= shape.keys()

    def answers_to(self, name: str) -> bool:
        return answers_to(self.name, name)

    def adopted(self, schedule: Schedule) -> Schedule | None:
        """A kernel that has moved to another module is known by its code."""
        if is_generated(schedule) != (self.hash.configs == GENERATED):
            return None
        moved = short_name(schedule.op) == short_name(self.name) and schedule.kernel_hash
        if not (self.answers_to(schedule.op) or (moved and self.hash_of(schedule).code == self.hash.code)):
            return None
        whole = TRITONS_DEFAULTS | dict(schedule.config or {})  # an entry that was written by hand may leave them out
        return replace(schedule, config=whole) if whole != schedule.config and whole in self.configs else schedule

    def is_current(self, schedule: Schedule) -> bool:
        return self.hash.has_code_of(self.hash_of(schedule))

    def outdated(self, schedule: Schedule, file: str | None) -> str | None:
        stored = self.hash_of(schedule)
        if schedule.source == "pinned":
            return None
        if not self.is_current(schedule):
            return "the kernel has been edited"
        if stored.checks != self.hash.checks and (self.may_search or not self.accepts_checks(stored.checks)):
            return "`reference` or `check` has changed"
        is_ours = file in (None, str(kernel_schedules(short_name(self.name))))  # and no file that someone chose
        return (
            "the list of configs has changed"
            if self.may_search and is_ours and stored.configs != self.hash.configs
            else None
        )

    def how_to_tune(self, shape: Shape) -> str:
        return "To tune it, make this call once with TILETUNE_MODE=tune."

    def hash_of(self, schedule: Schedule) -> KernelHash:
        """An entry that was written by hand has none, and is taken to be current."""
        return KernelHash.parse(schedule.kernel_hash) if schedule.kernel_hash else self.hash


def _rounded(value: Value) -> Value:
    return next_power_of_two(int(value)) if is_size(value) else value
