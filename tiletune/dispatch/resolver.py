"""The order in which choices are tried. Needs neither torch nor a GPU, so `explain` gives the dispatcher's answer."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import metadata
from typing import Any

from space.configs import Space
from space.device import Device
from space.errors import InputError, TiletuneError, unknown
from space.files import located
from space.knobs import Config, show
from space.lending import Lenders, serving
from space.protocol import Operator, label, make_workload
from space.schedule import Schedule
from space.workload import Shape, Workload, distance
from tiletune.dispatch.decision import Decision
from tiletune.dispatch.library import Library
from tiletune.dispatch.overrides import Override

MODES = ("tune", "lookup", "strict", "off")
_HOST_TIE = 1.15  # host times move this much from run to run


def current_mode() -> str:
    mode = os.environ.get("TILETUNE_MODE", "").strip().lower() or "tune"
    if mode not in MODES:
        raise unknown("TILETUNE_MODE", mode, MODES)
    return mode


@cache
def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def to_torch(op: str, shape: Shape, why: str, device: Device | None = None) -> Decision:
    """The decision for a call that the kernels cannot take."""
    if current_mode() == "strict":
        raise TiletuneError(f"TILETUNE_MODE=strict, and this {op} call would go to PyTorch: {why}.")
    return Decision(op, shape, None, "torch", f"{why}.", device=device)


@dataclass(frozen=True)
class Resolver:
    library: Library
    shape: Shape  # the fields that the host can see
    device: Device
    overrides: Sequence[Override] = ()  # from code, the innermost first
    eager: bool = True  # or captured in a CUDA graph, where the host's time does not count

    @property
    def op(self) -> Operator:
        return self.library.op

    @cached_property
    def override(self) -> Override | None:
        in_force = (*self.overrides, *self.library.overrides)
        return next((each for each in in_force if each.matches(self.op.name, self.shape, self.device)), None)

    def resolve(self, obstacle: Callable[[Config], str | None]) -> Decision:
        """The first choice that can run. `obstacle` compiles a config, and says why it cannot if so."""
        mode = current_mode()
        skipped: list[str] = []
        if mode == "off":
            return self._decision(None, "torch", "TILETUNE_MODE is off.")
        if self.override:
            return self._overridden(self.override, obstacle)
        for decision in self._choices(skipped):
            if mode == "strict" and decision.source not in ("override", "tuned"):
                reason = f"{self._workload} has no schedule for the {self.device.name}"
                raise TiletuneError(" ".join([f"TILETUNE_MODE=strict, and {reason}.", *skipped, self._tune_command]))
            decision = self._unless_torch_is_faster(decision)
            if decision.config is None or not (problem := obstacle(decision.config)):
                return replace(decision, reason=" ".join([decision.reason, *skipped]))
            name = f"{decision.file}, entry {decision.entry}" if decision.file else "the default"
            skipped.append(f"Skipped {name}: {problem.rstrip('.')}.")
        return self._decision(None, "torch", " ".join(["no config runs on this GPU.", *skipped]))

    def _overridden(self, override: Override, obstacle: Callable[[Config], str | None]) -> Decision:
        config, reason = None, f"{override}."
        if override.knobs is not None:
            base = next(choice for choice in self._choices([]) if choice.config)
            with located(str(self._workload)):
                config = override.apply(self._space, base.config or {})
                if problem := obstacle(config):
                    raise InputError(f"{override} cannot run on the {self.device.name}: {problem}")
            if len(config) > len(override.knobs):
                reason += f" The other knobs follow the {base.source} choice."
        return self._decision(config, "override", reason, file=override.file, entry=override.entry)

    def _choices(self, skipped: list[str]) -> Iterator[Decision]:
        for group in self.library.exact(self.shape, self.device):
            yield from self._exact(group, skipped)
        by_likeness = sorted(self.library.lenders, key=lambda other: -self.device.similarity(other))
        for device in by_likeness[:2]:
            lenders = self.library.lenders[device]
            for schedule in lenders.ranked(self.shape):
                own = device.same_model(self.device) and distance(self.op.fields, schedule.shape, self.shape) == 0
                if not own and (config := self._space.closest(schedule.config or {})):
                    yield self._borrowed(schedule, config, lenders)
        reason = f"no stored schedule applies, so the operator's rule chose. {self._tune_command}"
        yield self._decision(self.op.default(self._workload, self.device), "default", reason)

    def _exact(self, group: list[Schedule], skipped: list[str]) -> Iterator[Decision]:
        left = []
        for schedule in group:
            if schedule.config is not None and (broken := self._space.violation(schedule.config)):
                file, entry = self.library.place(schedule)
                skipped.append(f"Skipped {file}, entry {entry}, whose config is not in the space: {broken}.")
            else:
                left.append(schedule)
        while left:
            schedule, shared = serving(left), len(left) > 1
            left.remove(schedule)
            if schedule.source == "pinned":
                yield self._from(schedule, schedule.config, "override", f"pinned (it was {schedule.origin or 'set'})")
            else:
                note = f" Of the {len(left) + 1} workloads of this shape, it has the smallest worst loss." * shared
                yield self._from(schedule, schedule.config, "tuned", "tuned for this shape on this GPU", note)

    def _borrowed(self, schedule: Schedule, config: Config, lenders: Lenders) -> Decision:
        here = schedule.device.same_model(self.device)
        apart = distance(self.op.fields, schedule.shape, self.shape)
        loss = lenders.expected_loss(apart)
        if not here and loss is not None:
            between = self._loss_between_gpus(schedule.device)
            loss = None if between is None else loss + between
        if loss is not None:
            outlook = f" Expect it to be about {loss:.1%} slower than a tuned one."
        else:
            cause = "Across architectures" if schedule.device.arch != self.device.arch else "With no case like it timed,"
            outlook = f" {cause} the loss is unknown. {self._tune_command}"
        if changed := {name: value for name, value in config.items() if (schedule.config or {}).get(name) != value}:
            outlook = f" Changed to fit: {show(changed)}.{outlook}"
        origin = label(self.op, schedule.shape) if apart else "this shape"
        what = f"borrowed from {origin} on {'this GPU' if here else f'the {schedule.device.name}'}"
        what += f", at distance {apart:.2f}"
        decision = self._from(schedule, config, "nearest" if here else "transferred", what, outlook)
        return replace(decision, distance=round(apart, 3), expected_loss=None if loss is None else round(loss, 4))

    def _loss_between_gpus(self, lender: Device) -> float | None:
        """Known only within one architecture, from its GPUs that have timed each other's schedules."""
        alike = [each for device, each in self.library.lenders.items() if device.arch == lender.arch == self.device.arch]
        losses = [loss for a in alike for b in alike if a is not b for loss in a.losses_to(b)]
        return statistics.mean(losses) if losses else None

    def _unless_torch_is_faster(self, decision: Decision) -> Decision:
        schedule = decision.schedule
        if decision.source not in ("tuned", "nearest") or not (schedule and schedule.time_us and schedule.rival):
            return decision
        if schedule.rival.name != "torch":
            return decision
        scale = self.op.work(self._workload).bytes / self.op.work(schedule.workload).bytes
        ours, theirs, tie = schedule.time_us * scale, schedule.rival.time_us * scale, 1 + (schedule.spread or 0)
        how = "on the GPU"
        if self.eager and schedule.host_us and schedule.rival.host_us and max(schedule.host_us, ours) > ours:
            ours, theirs = schedule.host_us, max(theirs, schedule.rival.host_us)
            how, tie = "in eager calls, host time included", _HOST_TIE
        if theirs * tie >= ours:
            return decision
        reason = f"PyTorch measured faster {how}: {theirs:.1f} µs against {ours:.1f} µs. Ours was {decision.reason}"
        return replace(decision, config=None, source="torch", reason=reason)

    def _from(self, schedule: Schedule, config: Config | None, source: str, what: str, note: str = "") -> Decision:
        file, entry = self.library.place(schedule)
        facts = [f"{schedule.time_us:.2f} µs" + " (replayed)" * (schedule.source == "replayed")] if schedule.time_us else []
        facts += [f"runner-up {schedule.runner_up.time_us:.2f} µs"] if schedule.runner_up else []
        facts += [f"{schedule.rival.name} {schedule.rival.time_us:.2f} µs"] if schedule.rival else []
        reason = f"{what}, by {file}, entry {entry}{': ' * bool(facts)}{', '.join(facts)}.{note}"
        if schedule.config and schedule.kernel_hash not in (None, self.op.kernel_hash(schedule.config)):
            reason += " The kernel has been edited since, so that time may not hold."
        if schedule.triton and installed("triton") and schedule.triton != str(installed("triton")).split("+")[0]:
            reason += f" It was chosen under Triton {schedule.triton}, and this is {installed('triton')}."
        return self._decision(config, source, reason, file=file, entry=entry, schedule=schedule)

    def _decision(self, config: Config | None, source: str, reason: str, **evidence: Any) -> Decision:
        return Decision(self.op.name, self.shape, config and dict(config), source, reason, device=self.device, **evidence)

    @cached_property
    def _workload(self) -> Workload:
        return make_workload(self.op, self.shape)

    @cached_property
    def _space(self) -> Space:
        return self.op.space(self._workload, self.device)

    @property
    def _tune_command(self) -> str:
        return f"To tune it, run on that GPU: tiletune tune --op {self.op.name} --shape {label(self.op, self.shape)}"
