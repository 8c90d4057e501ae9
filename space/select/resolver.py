"""The order in which choices are tried: override, stored, borrowed, predicted, default, PyTorch.

It serves operators and users' kernels alike. It needs neither torch nor a GPU, so `explain` gives the same answer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from space.configs import Space
from space.device import Device
from space.errors import InputError, TiletuneError
from space.formats.files import located
from space.knobs import Config, show
from space.select.database import Database, Entry
from space.select.decision import Decision
from space.select.environment import current_mode
from space.select.lead import leads
from space.select.nearest import CLOSE, serving
from space.select.overrides import Override
from space.select.reasons import Reasons
from space.workload import Shape

Obstacle = Callable[[Config], str | None]  # compiles a config, and says why it cannot run if so

_HOST_TIE = 1.15  # host times move this much from run to run
_COMPARABLE = 3.0  # the distance up to which a schedule's race with PyTorch says who wins here
_FINALISTS, _MOST_SKIPS_TOLD = 7, 4


class _Race(NamedTuple):
    """The times that say whether PyTorch should run a call."""

    ours_us: float
    theirs_us: float
    tie: float  # PyTorch must win by this factor
    host_us: tuple[float, float] | None  # ours and PyTorch's


def to_torch(op: str, shape: Shape, why: str, device: Device | None = None) -> Decision:
    """The decision for a call that the kernels cannot take."""
    if current_mode() == "strict":
        raise TiletuneError(f"TILETUNE_MODE=strict, and this {op} call would go to PyTorch: {why}.")
    return Decision(op, shape, None, "torch", f"{why}.", device=device)


class Resolver(Reasons):
    """`overrides` are those from code, the innermost first.

    A call that is not `eager` is captured in a CUDA graph, where the host's time does not count. `unless_tuned` says
    why PyTorch should run the call, unless it is tuned or the schedule of a close shape has a clear lead. A `static`
    call is in a compiled graph whose sizes never change, so a binary for this shape alone is worth compiling.
    """

    def __init__(
        self,
        database: Database,
        shape: Shape,
        device: Device,
        overrides: Sequence[Override] = (),
        eager: bool = True,
        unless_tuned: str | None = None,
        static: bool = False,
    ) -> None:
        super().__init__(database, shape, device)
        self._eager, in_force = eager, (*overrides, *database.overrides)
        self.override = next((each for each in in_force if each.matches(self.op, self.shape, device)), None)
        self._workload = self.op.workload(self.shape)
        self.unless_tuned = self.op.left_to_torch(self._workload) or unless_tuned
        self._static = static
        self._skipped: list[str] = []

    def resolve(self, obstacle: Obstacle) -> Decision:
        """The first choice that can run."""
        return self.settled(obstacle) or self.guessed(obstacle)

    def settled(self, obstacle: Obstacle) -> Decision | None:
        """The choice that the user has made, or that was tuned for this call. A search could do no better."""
        mode, has_fallback = current_mode(), self.op.has_fallback
        if mode == "off" and has_fallback:
            return self.decision(None, "torch", "TILETUNE_MODE is off.")
        if mode == "off":
            return self.decision(self.op.default(self._workload, self.device), "default", "TILETUNE_MODE is off.")
        if self.override:
            return self._overridden(self.override, obstacle)
        if not has_fallback and self._space.bound == 1:
            return self.decision(next(iter(self._space)), "default", "it is the only config for this call.")
        decision = self._first_that_runs(self._stored(), obstacle)
        if decision is None and mode == "strict":
            lacking = f"TILETUNE_MODE=strict, and {self._workload} has no schedule for the {self.device.name}."
            raise TiletuneError(" ".join([lacking, *self.skipped, self.op.how_to_tune(self.shape)]))
        return decision

    def guessed(self, obstacle: Obstacle) -> Decision:
        """The choice for a call that is not settled."""
        if self.unless_tuned:
            return self.leading(obstacle)
        try:
            if decision := self._first_that_runs(self._guesses(), obstacle):
                return decision
        except InputError:  # the operator has no default, since no config is valid for this shape
            if not self.op.has_fallback:
                raise
            return self.decision(None, "torch", "no config fits this shape.").noting("skipped", *self.skipped)
        if not self.op.has_fallback:
            raise TiletuneError(" ".join([f"no config of {self.op.name} runs on this GPU.", *self.skipped]))
        return self.decision(None, "torch", "no config runs on this GPU.").noting("skipped", *self.skipped)

    def leading(self, obstacle: Obstacle, over_inductor: bool = False) -> Decision:
        """A close shape's schedule, or with fixed sizes a guess, if it should clearly beat PyTorch. Else PyTorch."""
        found = leads(self.database, self.shape, self.device, over_inductor)
        borrowed = (self.lead_decision(each) for each in found if each.is_clear)
        if decision := self._first_that_runs(itertools.chain(borrowed, self._leading_guesses()), obstacle):
            return decision
        decision = self.decision(None, "torch", f"{self.unless_tuned}.").noting("skipped", *self.skipped)
        if found and not found[0].is_clear:
            label = self.op.label(found[0].schedule.shape)
            decision = decision.noting("lead", f"The schedule of {label} is {found[0]}.")
        return decision.noting("to tune", self.op.how_to_tune(self.shape))

    def best_kernel(self) -> Decision:
        """The first choice that is one of our kernels, whatever is overridden or PyTorch's time."""
        return next(choice for choices in (self._stored(), self._guesses()) for choice in choices if choice.config)

    @property
    def skipped(self) -> list[str]:
        """A sentence for each of the first choices that were passed over."""
        return self._skipped[:_MOST_SKIPS_TOLD]

    def _first_that_runs(self, choices: Iterator[Decision], obstacle: Obstacle) -> Decision | None:
        for decision in map(self._unless_torch_is_faster, choices):
            if decision.config is None or not (problem := obstacle(decision.config)):
                return decision.noting("skipped", *self.skipped)
            is_winner = decision.file and decision.schedule and decision.config == decision.schedule.config
            name = f"{decision.file}, entry {decision.entry}" if is_winner else show(decision.config)
            self._skipped.append(f"Skipped {name}: {problem.rstrip('.')}.")
        return None

    def _overridden(self, override: Override, obstacle: Obstacle) -> Decision:
        where = {"file": override.file, "entry": override.entry}
        if override.knobs is None:
            return self.decision(None, "override", f"{override}.", **where)
        base = self.best_kernel()
        with located(str(self._workload)):
            config = override.apply(self._space, base.config or {})
            if problem := obstacle(config):
                raise InputError(f"{override} cannot run on the {self.device.name}: {problem}")
        notes = [f"The other knobs follow the {base.source} choice."] * (len(config) > len(override.knobs))
        return self.decision(config, "override", f"{override}.", **where).noting("note", *notes)

    def _stored(self) -> Iterator[Decision]:
        for group in self.database.serving(self.shape, self.device):
            left = [entry.schedule for entry in group if self._is_usable(entry)]
            while left:
                entry, shared = self.database.entry_of(serving(left)), len(left)
                left.remove(schedule := entry.schedule)
                if schedule.source == "pinned":
                    yield self.stored_decision(entry, "override", f"pinned (it was {schedule.origin or 'set'})")
                    continue
                apart = self.op.distance(entry.shape, self.shape)
                why = f"tuned for {self.op.label(entry.shape)}, in the same bucket" if apart else None
                notes = [f"Of the {shared} workloads of this shape, it has the smallest worst loss."] * (shared > 1)
                for timing in (None, *(other for other in schedule.others[:_FINALISTS] if other.config in self._space)):
                    source = "nearest" if apart else "tuned"
                    decision = self.stored_decision(entry, source, why or "tuned for this shape on this GPU", timing)
                    yield replace(decision, distance=round(apart, 3) if apart else None).noting("note", *notes)

    def _is_usable(self, entry: Entry) -> bool:
        if entry.schedule.config is not None and (broken := self._space.violation(entry.schedule.config)):
            self._skipped.append(f"Skipped {entry}, whose config is not in the space: {broken}.")
        elif change := self.op.outdated(entry.schedule, entry.file):
            self._skipped.append(f"Skipped {entry}: {change} since.")
        else:
            return True
        return False

    def _guesses(self) -> Iterator[Decision]:
        predictor, devices = self.predictor, self.database.most_alike(self.device)[:2]
        own = [self.database.neighbours[device] for device in devices if device.same_model(self.device)]
        has_own_model = predictor is not None and predictor.device.same_model(self.device)
        # A model of this GPU has learned from its shipped schedules, and weighs their winners against the others.
        lent = self.database.is_users if predictor and has_own_model and not predictor.follows_default else bool
        reach = min(CLOSE if predictor else math.inf, self.op.borrows_within)
        for neighbours in own if has_own_model else [self.database.neighbours[device] for device in devices]:
            for apart, schedule in neighbours.nearest(self.shape, lent):
                tried_as_tuned = neighbours in own and not apart
                if apart <= reach and not tried_as_tuned and (config := self._space.closest(schedule.config or {})):
                    yield self.borrowed_decision(schedule, config, apart)
        winners = [s.config or {} for each in own for _, s in each.nearest(self.shape, self.database.is_users)]
        if predictor and (prediction := predictor.predict(self.shape | self.evident, self.device, winners)):
            yield from self.predicted_decisions(predictor, prediction)
        for config in self.op.defaults(self._workload, self.device):
            decision = self.decision(config, "default", f"no stored schedule applies, so {self.op.rule} chose.")
            yield decision.noting("to tune", self.op.how_to_tune(self.shape))

    def _leading_guesses(self) -> Iterator[Decision]:
        if not self._static:
            return
        if config := self.op.ahead_by_rule(self._workload, self.device):
            why = "its sizes are fixed, and by the operator's rule it gains here."
            yield self.decision(config, "default", why).noting("to tune", self.op.how_to_tune(self.shape))
        needed = self.op.lead_needed(self._workload)
        if not (needed and (predictor := self.predictor) and predictor.device.arch == self.device.arch):
            return
        prediction = predictor.predict(self.shape | self.evident, self.device)
        for each in self.predicted_decisions(predictor, prediction) if prediction else ():
            if each.time_us and each.rival and (lead := each.rival.time_us / each.time_us) >= needed:
                yield each.noting("lead", f"It is predicted to be {lead:.2f} times as fast, and needs {needed:.2f}.")

    def _unless_torch_is_faster(self, decision: Decision) -> Decision:
        if not (race := self._race(decision)):
            return decision
        ours, theirs, how, tie = race.ours_us, race.theirs_us, "on the GPU", race.tie
        if self._eager and race.host_us and race.host_us[0] > ours:
            ours, theirs = race.host_us[0], max(theirs, race.host_us[1])
            how, tie = "in eager calls, host time included", _HOST_TIE
        if theirs * tie >= ours:
            return decision
        verdict = "measured faster" if decision.schedule else "is expected to be faster"
        why = f"PyTorch {verdict} {how}: {theirs:.1f} µs against {ours:.1f} µs. Ours was "
        facts: dict[str, Any] = {"reason": why + decision.reason, "why": why + decision.why, "kernel_hash": None}
        return replace(decision, config=None, source="torch", **facts)

    def _race(self, decision: Decision) -> _Race | None:
        schedule, rival, is_near = decision.schedule, decision.rival, (decision.distance or 0) <= _COMPARABLE
        if not (self.op.has_fallback and decision.time_us and rival and rival.name == "torch"):
            return None
        if decision.source == "predicted" and (predictor := self.predictor):
            # The choice is the least of many guesses, so it is slower than predicted by about the model's usual loss.
            # An operator with a margin gains that back from overlapping its neighbours.
            caution = max(0, (predictor.mean_loss or 0) - self.op.default_margin(self._workload, self.device))
            host_us = predictor.host_us if is_near and predictor.device.same_model(self.device) else None
            return _Race(decision.time_us * (1 + caution), rival.time_us, 1.0, host_us)
        if not (schedule and decision.source in ("tuned", "nearest") and is_near):
            return None
        scale = self.op.work(self._workload).bytes / self.op.work(schedule.workload).bytes
        host_us = (schedule.host_us, rival.host_us) if schedule.host_us and rival.host_us else None
        return _Race(decision.time_us * scale, rival.time_us * scale, 1 + (schedule.spread or 0), host_us)

    @cached_property
    def _space(self) -> Space:
        return self.op.space(self._workload, self.device)
