"""What `optimize` ends with, as figures. tiletune.optimize.wording says it, on a terminal and in the report."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from space.device import Device
from space.knobs import Config, config_key
from space.registry import find_operator
from space.schedule import Schedule
from space.select.database import File, open_database
from space.select.lead import waste
from space.select.nearest import times
from space.select.resolver import Resolver
from space.workload import Workload
from tiletune.dispatch.host_time import HostTimeRule
from tiletune.optimize.coverage import Coverage, rough_us
from tiletune.optimize.groups import Group
from tiletune.optimize.observation import COMPILED, EAGER, Observation, Use, add_time
from tiletune.optimize.result import Kernel, OperatorRow, Summary

if TYPE_CHECKING:
    from search.session import Session

_KERNELS_NAMED, _WORTH_COMPILING = 3, 0.03
_COMPILE = 'model = torch.compile(model, backend="tiletune")'

Choices = Mapping[tuple[Use, str], Config | None]  # by the GPU's slug too. None is PyTorch


@dataclass(frozen=True)
class _Gain:
    """Of one use, from its task's final rounds."""

    before_us: float
    after_us: float
    compiled_us: float  # if the host's time did not count


def choices(groups: Sequence[Group], devices: Sequence[Device], new: Sequence[Schedule] = ()) -> Choices:
    """What the resolver runs for each use. Its group's task speaks for it, unless it needs a lead at its own shape."""
    found: dict[tuple[Use, str], Config | None] = {}
    databases = {op: open_database(op, [File(None, tuple(new), ())]) for op in {group.task.op for group in groups}}
    for group, device in ((group, device) for group in groups for device in devices):
        op, decided = group.task.op, dict[tuple, Config | None]()
        for use in group.uses:
            eager, converted, why = use.how == EAGER, use.in_module and use.how != COMPILED, _unless_tuned(use)
            workload = use.workload if why else group.task.workload
            if (way := (workload, eager, converted, why)) not in decided:
                static = use.how == COMPILED and len(group.uses) == 1
                resolver = Resolver(databases[op], op.visible(workload.shape), device, (), eager, why, static)
                objection = converted and HostTimeRule(borrows=True, gradients=False).objection(resolver)
                decided[way] = None if objection else resolver.resolve(lambda _: None).config
            found[use, device.slug] = decided[way]
    return found


def _unless_tuned(use: Use) -> str | None:
    op = find_operator(use.workload.op)
    return "it is compiled" if use.how == COMPILED and op.opt_in else op.left_to_torch(use.workload)


def summarize(
    program: str,
    seen: Observation,
    coverage: Coverage,
    groups: Sequence[Group],
    session: Session,
    schedules: Sequence[Schedule],
    before: Choices,
) -> Summary:
    """For the GPU that the program ran on, if several models were tuned."""
    devices = Counter(schedule.device for schedule in schedules)
    device = max(devices, key=lambda each: (each.answers_to(seen.gpu or ""), devices[each]))
    here = {schedule.workload: schedule for schedule in schedules if schedule.device.same_model(device)}
    tuned = [group for group in groups if group.task.workload in here]
    after, gains = choices(tuned, [device], list(here.values())), dict[Use, _Gain]()
    for group in tuned:
        schedule, baseline = here[group.task.workload], session.baselines.get((group.task.workload, device.slug))
        best_us = schedule.time_us or math.inf
        for use in group.uses:
            was_ours = use.ours and before[use, device.slug] is not None
            before_us = _time_us(schedule, baseline if was_ours else None)
            after_us = _time_us(schedule, after[use, device.slug]) or best_us
            if _unless_tuned(use) and after[use, device.slug] == schedule.config:
                after_us *= waste(group.task.op, schedule, use.workload)
            if before_us and after_us:
                calls = seen.calls[use] * rough_us(use.workload) / rough_us(schedule.workload)
                compiled_us = after_us if use.how == COMPILED else min(after_us, best_us)
                gains[use] = _Gain(calls * before_us, calls * after_us, calls * compiled_us)
    total = seen.total_us
    differences = {workload: session.differences.get((workload, device.slug)) for workload in here}
    rows = [_row(op, seen, coverage, gains, differences) for op in dict.fromkeys(use.workload.op for use in seen.calls)]
    costliest = sorted(coverage.uncovered_us.items(), key=lambda each: -each[1])
    saved = sum(coverage.measured_us.get(use, 0) * (1 - gain.after_us / gain.before_us) for use, gain in gains.items())
    left_out = [use for use in seen.calls if use not in gains]
    host_bound = _waits_for_the_host(list(gains.values()))
    return Summary(
        program=program,
        gpu=device.name,
        replayed=any(schedule.source == "replayed" for schedule in here.values()),
        operators=tuple(sorted(rows, key=lambda row: (-(row.share or 0), -(row.before_us or 0)))),
        device_us=total,
        untimed=None if total else seen.untimed or _why_untimed(seen),
        by_name=coverage.by_name,
        uncovered_share=total and sum(coverage.uncovered_us.values()) / total,
        uncovered_kernels=tuple(Kernel(name, us / total) for name, us in costliest[:_KERNELS_NAMED] if total),
        expected_us=total and total - saved,
        against_eager=any(use.how == COMPILED for use in gains),
        untuned_workloads=len({use.workload for use in left_out}),
        untuned_share=total and sum(coverage.measured_us.get(use, 0) for use in left_out) / total,
        host_bound=host_bound,
        line=_COMPILE if host_bound else _line(seen, tuned),
    )


def _time_us(schedule: Schedule, config: Config | None) -> float | None:
    """In the final rounds. None stands for PyTorch."""
    if config is None:
        return schedule.rival.time_us if schedule.rival else None
    return times(schedule).get(config_key(config))


def _row(
    op: str,
    seen: Observation,
    coverage: Coverage,
    gains: Mapping[Use, _Gain],
    differences: Mapping[Workload, float | None],
) -> OperatorRow:
    uses, total = [use for use in seen.calls if use.workload.op == op], seen.total_us
    own = [gains[use] for use in uses if use in gains]
    tasks = [difference for workload, difference in differences.items() if workload.op == op]
    return OperatorRow(
        op=op,
        calls=sum(seen.calls[use] for use in uses),
        workloads=len({use.workload for use in uses}),
        tasks=len(tasks),
        share=total and sum(coverage.measured_us.get(use, 0) for use in uses) / total,
        before_us=sum(gain.before_us for gain in own) or None,
        after_us=sum(gain.after_us for gain in own) or None,
        difference=max((each for each in tasks if each is not None), default=None),
    )


def _waits_for_the_host(gains: Sequence[_Gain]) -> bool:
    """Whether most of what the kernels win is lost, since eager calls of PyTorch's take less of the host."""
    lost, won = (
        sum(gain.after_us - gain.compiled_us for gain in gains),
        sum(gain.before_us - gain.after_us for gain in gains),
    )
    return lost > max(won, _WORTH_COMPILING * sum(gain.before_us for gain in gains))


def _why_untimed(seen: Observation) -> str:
    return "PyTorch's profiler saw no kernel" if seen.gpu else "it ran on no GPU"


def _line(seen: Observation, groups: Sequence[Group]) -> str | None:
    """For the way in which the program does most of the work, unless tiletune already has that."""
    products = [group for group in groups if find_operator(group.task.op.name).opt_in]
    borrowed = ", matmul=True" * any(len({use.workload for use in group.uses}) > 1 for group in products)
    converting, block = (
        f"model = tiletune.accelerate(model{borrowed})",
        f"with tiletune.accelerate({'matmul=True' * bool(products)}):",
    )
    work: dict[str | None, float] = {}
    for use, calls in seen.calls.items():
        eager = None if seen.accelerated else converting if use.in_module else block
        add_time(work, None if use.ours else _COMPILE if use.how == COMPILED else eager, calls * rough_us(use.workload))
    return max(work, key=work.__getitem__, default=None)
