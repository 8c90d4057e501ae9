"""A launch's generated space, as the search and the resolver see it. Needs neither torch nor Triton."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from space.knobs import Config, show
from space.schedule import Schedule
from space.workload import Shape
from tiletune.decorator.tunable import Bucketing, TunableKernel

OPTIONS = ("num_warps", "num_stages", "maxnreg")  # the compiler's. A maxnreg of 0 sets no cap.
LOOP_STAGES = "loop_stages"  # the knob that rewrites the source. At 0, that stays as it is.
AUTHOR = "the author's config"


@dataclass(frozen=True, eq=False)
class GeneratedKernel(TunableKernel):
    """Its shape has every size of a launch, and the author's config. The first of its configs is that one."""

    bucket: Bucketing = False
    triton: str | None = None

    borrows_within, rule = -1, "the author"

    def label(self, shape: Shape) -> str:
        """Only as much as tells a reader which launch it is."""
        return show({name: value for name, value in shape.items() if name.rstrip("_") == "sizes"})

    def outdated(self, schedule: Schedule, file: str | None) -> str | None:
        """A config that the author did not choose is known to be right only with the code that it was checked with."""
        if not self.is_current(schedule):
            return "the kernel has been edited"
        if self.triton and schedule.triton not in (None, self.triton):
            return "Triton's version has changed"
        return "`check` has changed" if self.hash_of(schedule).checks != self.hash.checks else None

    def how_to_tune(self, shape: Shape) -> str:
        return "To tune it, run the program under `tiletune optimize`."


def authors_config(schedule: Schedule) -> Config:
    given = {LOOP_STAGES: 0, **schedule.shape}
    return {name: given.get(name, value) for name, value in (schedule.config or {}).items()}


def tiles_of(config: Config) -> Config:
    return {name: size for name, size in config.items() if name not in (*OPTIONS, LOOP_STAGES)}


def changes(config: Config, own: Config) -> Mapping[str, Any]:
    """What a launch must be given, to run `config` in place of the author's."""
    return {name: value or None for name, value in config.items() if value != own.get(name)}


def account(config: Config, own: Config) -> str:
    """For a decision."""
    if not (changed := changes(config, own)):
        return "No generated config gained enough on the author's."
    before = show({name: own[name] for name in changed})
    return f"It was generated in place of the author's {before}, and checked against that at exactly these sizes."
