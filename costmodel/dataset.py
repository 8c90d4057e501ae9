"""Runs as training data."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from costmodel.features import Table, describable, featurize, to_matrix
from costmodel.runlog import Run, Trial, pooled
from space.device import Device
from space.protocol import Operator
from space.workload import Workload

SLOW_COMPILE_S = 5.0
_EDITED_KERNEL_WEIGHT = 0.2
_TRIALS_TO_KNOW_THE_BEST = 30


@dataclass(frozen=True)
class Group:
    """Trials whose times can be compared: one workload, one GPU, one state of the kernels."""

    workload: Workload
    table: Table
    speed: np.ndarray  # the group's best time over each trial's, or 0 for a failure
    hazard: np.ndarray  # 1 where a trial failed or compiled slowly
    weight: np.ndarray


def make_groups(op: Operator | None, runs: Iterable[Run]) -> list[Group]:
    """From runs on one GPU."""
    alike: dict[tuple[Workload, frozenset[str | None]], list[Run]] = defaultdict(list)
    for run in runs:
        edited = frozenset(trial.kernel_hash for trial in run.trials if is_outdated(op, trial))
        alike[run.workload, edited].append(run)
    groups = []
    for (workload, _), same in alike.items():
        trials = list(pooled(same).values())
        if any(trial.time_us for trial in trials):
            groups += _groups(op, workload, same[0].setup.device, trials)
    return groups


def is_outdated(op: Operator | None, trial: Trial) -> bool:
    return op is not None and trial.kernel_hash is not None and trial.kernel_hash != op.kernel_hash(trial.config)


def by_device(runs: Iterable[Run]) -> dict[Device, list[Run]]:
    found: dict[Device, list[Run]] = {}
    for run in runs:
        device = next((known for known in found if known.same_model(run.setup.device)), run.setup.device)
        found.setdefault(device, []).append(run)
    return found


def stack(groups: Sequence[Group], columns: Sequence[str]) -> np.ndarray:
    return np.concatenate([to_matrix(group.table, columns) for group in groups])


def _groups(op: Operator | None, workload: Workload, device: Device, trials: list[Trial]) -> Iterable[Group]:
    best = min(trial.time_us or math.inf for trial in trials)
    confidence = min(1.0, len(trials) / _TRIALS_TO_KNOW_THE_BEST)
    known = [False] * len(trials)
    if op and all(field.name in workload.shape for field in op.fields):
        known = describable(op.space(workload, device), (trial.config for trial in trials))
    for describer in (op, None) if op else (None,):
        part = [trial for trial, fits in zip(trials, known, strict=True) if fits == (describer is not None)]
        if part:
            yield Group(
                workload,
                featurize(describer, workload, device, [trial.config for trial in part]),
                np.array([best / (trial.time_us or math.inf) for trial in part], np.float32),
                np.array([t.status != "ok" or (t.compile_s or 0) > SLOW_COMPILE_S for t in part], np.float32),
                confidence * np.array([_EDITED_KERNEL_WEIGHT if is_outdated(op, t) else 1 for t in part], np.float32),
            )
