"""Writes decisions: each choice with its evidence, and the sentences that explain it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from space.device import Device
from space.knobs import Config, show
from space.schedule import Rival, Schedule, Timing
from space.select.database import Database, Entry
from space.select.decision import Decision
from space.select.environment import installed
from space.select.lead import Lead
from space.select.nearest import expected_loss
from space.workload import Shape

if TYPE_CHECKING:
    from space.select.predictor import Estimate, Prediction, Predictor

_PREDICTED = 3  # choices, in case the first cannot run
_KEEPS_DEFAULT = "This default was fitted to whole models, and the runner-up is predicted to gain too little on it."


class Reasons:
    """For one shape on one GPU. `shape` has the fields that the host can see, and any traits that are evident."""

    def __init__(self, database: Database, shape: Shape, device: Device) -> None:
        self.database, self.op, self.device = database, database.op, device
        self.evident = {each.name: shape[each.name] for each in self.op.fields if each.trait and each.name in shape}
        self.shape = {name: value for name, value in shape.items() if name not in self.evident}

    @cached_property
    def predictor(self) -> Predictor | None:
        return self.database.predictor(self.device)

    def decision(self, config: Config | None, source: str, reason: str, **evidence: Any) -> Decision:
        facts = {"device": self.device, "kernel_hash": config and self.op.kernel_hash(config), **evidence}
        return Decision(self.op.name, self.shape, config and dict(config), source, reason, **facts)

    def stored_decision(self, entry: Entry, source: str, why: str, timing: Timing | None = None) -> Decision:
        """For an entry's winner, or for another of its timings."""
        schedule = entry.schedule
        config, time_us = (timing.config, timing.time_us) if timing else (schedule.config, schedule.time_us)
        facts = [f"{time_us:.2f} µs" + " (replayed)" * (schedule.source == "replayed")] if time_us else []
        other = schedule.runner_up
        if config != schedule.config and schedule.config and schedule.time_us:
            other = Timing(schedule.config, schedule.time_us)
        if other:
            facts.append(f"{'runner-up' if config == schedule.config else 'its winner'} {other.time_us:.2f} µs")
        if schedule.rival:
            facts.append(f"{schedule.rival.name} {schedule.rival.time_us:.2f} µs")
        evidence: dict[str, Any] = {"file": entry.file, "entry": entry.number, "time_us": time_us, "runner_up": other}
        reason = f"{why}, by {entry}{': ' * bool(facts)}{', '.join(facts)}."
        decision = self.decision(config, source, reason, schedule=schedule, rival=schedule.rival, why=why, **evidence)
        if not self.op.is_current(schedule):
            decision = decision.noting("caution", "The kernel has been edited since, so that time may not hold.")
        if schedule.triton and installed("triton") not in (None, schedule.triton):
            versions = f"It was chosen under Triton {schedule.triton}, and this is {installed('triton')}."
            decision = decision.noting("caution", versions)
        if schedule.unchecked:
            decision = decision.noting("unchecked", _unchecked(schedule.unchecked))
        return decision

    def borrowed_decision(self, schedule: Schedule, config: Config, apart: float) -> Decision:
        """`config` is the schedule's, fitted to this shape."""
        here = schedule.device.same_model(self.device)
        why = "borrowed from " + (self.op.label(schedule.shape) if apart else "this shape")
        why += f" on {self._named(schedule.device)}, at distance {apart:.2f}"
        decision = self.stored_decision(self.database.entry_of(schedule), "nearest" if here else "transferred", why)
        if changed := {name: value for name, value in config.items() if (schedule.config or {}).get(name) != value}:
            decision = decision.noting("note", f"Changed to fit: {show(changed)}.")
        decision = replace(decision, config=dict(config), kernel_hash=self.op.kernel_hash(config))
        return self._with_loss(decision, schedule.device, apart)

    def lead_decision(self, lead: Lead) -> Decision:
        decision = self.borrowed_decision(lead.schedule, lead.schedule.config or {}, lead.apart)
        return decision.noting("lead", f"The schedule is {lead}.")

    def predicted_decisions(self, predictor: Predictor, prediction: Prediction) -> Iterator[Decision]:
        model = f"a model of {len(predictor.shapes)} workloads on {self._named(predictor.device)}"
        why = f"ranked first of {len(prediction.estimates)} configs by {model}"
        why += f", given {show(self.evident)}" * bool(self.evident)
        if predictor.follows_default and len(prediction.estimates) == 1:
            why = f"chosen by {self.op.rule}, since {model} chooses no better"
        estimates = prediction.estimates[:_PREDICTED]
        for estimate in estimates:
            decision = self.decision(estimate.config, "predicted", f"{why}.", file=predictor.file, why=why)
            if self.device.vendor:  # a GPU's times say nothing of the interpreter's
                decision = _with_times(decision, estimate, next((e for e in estimates if e is not estimate), None))
            if estimate is estimates[0] and prediction.keeps_default:
                decision = decision.noting("note", _KEEPS_DEFAULT)
            elif estimate is estimates[0] and (other := decision.runner_up) and other.time_us < estimate.time_us:
                decision = decision.noting("note", "The runner-up is predicted to lose more on other kinds of data.")
            decision = self._with_loss(decision, predictor.device, prediction.distance)
            is_like_held_out = decision.expected_loss is not None and predictor.device.same_model(self.device)
            if is_like_held_out and (error := predictor.time_error) is not None:
                within = f"On held-out shapes, four in five predicted times were within {error:.0%}."
                decision = replace(decision, time_error=error).noting("error", within)
            yield decision

    def _named(self, device: Device) -> str:
        return "this GPU" if device.same_model(self.device) else f"the {device.name}"

    def _with_loss(self, decision: Decision, origin: Device, apart: float) -> Decision:
        """For a choice that rests on times from `origin`, of a shape that is `apart` from this one."""
        predictor = self.predictor
        cases = predictor.losses if predictor and predictor.device.same_model(origin) else ()
        # A schedule is the best for its own shape, but a predictor may not choose the best even where it has measured.
        least = cases[0][0] if cases and decision.source == "predicted" else 0
        loss = expected_loss(cases, max(apart, least))
        foreign = origin.arch != self.device.arch
        if loss is not None and not origin.same_model(self.device):
            between = None if foreign else self.database.loss_between_gpus.get(origin.arch)
            loss = None if between is None else loss + between
        decision = replace(decision, distance=round(apart, 3), expected_loss=loss and round(loss, 4))
        if loss is not None:
            return decision.noting("loss", f"Expect it to be about {loss:.1%} slower than a tuned one.")
        cause = "Across architectures" if foreign else "With no like case timed,"
        unknown = "the loss is" if decision.schedule or not decision.time_us else "the loss and the times' error are"
        decision = decision.noting("loss", f"{cause} {unknown} unknown.")
        if predictor and predictor.device.arch != self.device.arch and self.device.vendor:
            command = f"tiletune calibrate --op {self.op.address}"
            decision = decision.noting("to calibrate", f"To fit the predictions to this GPU, run `{command}` on it.")
        return decision.noting("to tune", self.op.how_to_tune(self.shape))


def _with_times(decision: Decision, estimate: Estimate, other: Estimate | None) -> Decision:
    rival = Rival("torch", round(estimate.lead * estimate.time_us, 2)) if estimate.lead else None
    times = {"predicted": estimate.time_us, "runner-up": other and other.time_us, "torch": rival and rival.time_us}
    reason = f"{decision.why}: {', '.join(f'{name} {time_us:.1f} µs' for name, time_us in times.items() if time_us)}."
    runner_up = other and Timing(other.config, other.time_us)
    return replace(decision, reason=reason, time_us=estimate.time_us, runner_up=runner_up, rival=rival)


def _unchecked(outputs: Sequence[str]) -> str:
    checks = {output.partition("[")[0]: False for output in outputs}
    return (
        f"{', '.join(outputs)} could not be checked, since the configs' results differ and none is shown wrong. "
        f"The fastest runs, as under Triton. Give a reference, or check={checks} if that is meant."
    )
