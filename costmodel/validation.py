"""How well a model ranks workloads that it has not seen."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import spearmanr
from sklearn.model_selection import GroupKFold

from costmodel.dataset import Group
from costmodel.model import Source, fit
from space.device import Device
from space.knobs import show
from space.protocol import Operator, label
from space.workload import visible

_FOLDS = 5
_MOST_ROWS = 20_000  # in a fold's training set, which keeps validation from costing more than training


@dataclass(frozen=True)
class Quality:
    """A score is the workload's best time over the best among the model's first picks."""

    workload: str
    rows: int
    rank_correlation: float  # Spearman's
    first: float
    first_ten: float


def held_out(op: Operator | None, device: Device, groups: Sequence[Group], seed: int, threads: int) -> list[Quality]:
    """Workloads that differ only in traits are held out together. With one workload there is nothing to report."""
    keys = [show(visible(op.fields, group.workload.shape) if op else group.workload.shape) for group in groups]
    if len(set(keys)) < 2:
        return []
    qualities: dict[int, Quality] = {}
    for train, test in GroupKFold(min(_FOLDS, len(set(keys)))).split(keys, groups=keys):
        step = -(-sum(len(groups[at].speed) for at in train) // _MOST_ROWS)
        source = fit(device, [_every(step, groups[at]) for at in train], seed, threads)
        qualities |= {at: judge(op, [source], groups[at]) for at in test}
    return [qualities[at] for at in sorted(qualities)]


def judge(op: Operator | None, sources: Sequence[Source], group: Group) -> Quality:
    predicted = np.mean([source.predict(group.table)[0] for source in sources], axis=0)
    picks = group.speed[np.argsort(-predicted, kind="stable")]
    with warnings.catch_warnings(action="ignore"):  # of constant input
        correlation = np.nan_to_num(spearmanr(predicted, group.speed).statistic)
    name = label(op, group.workload.shape) if op else show(group.workload.shape)
    return Quality(name, len(picks), *(round(float(x), 3) for x in (correlation, picks[0], picks[:10].max())))


def _every(step: int, group: Group) -> Group:
    columns = {name: column[::step] for name, column in group.table.items()}
    return replace(group, table=columns, **{n: getattr(group, n)[::step] for n in ("speed", "hazard", "weight")})
