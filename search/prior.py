"""What history says of a new workload, and how far to believe each GPU that it comes from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from costmodel.features import featurize
from costmodel.model import Source
from space.device import Device
from space.knobs import Config
from space.protocol import Operator
from space.workload import Workload

P = dict(belief=0.7, prior_n=6, sharp=3.0, full=0.4)


@dataclass(frozen=True)
class Prior:
    op: Operator | None
    workload: Workload
    device: Device
    sources: Sequence[Source] = ()

    def predict(self, configs: Sequence[Config]) -> tuple[np.ndarray, np.ndarray]:
        """Relative speeds and hazards, each [configs, sources]."""
        if not self.sources:
            return np.zeros((len(configs), 0), np.float32), np.zeros((len(configs), 0), np.float32)
        table = featurize(self.op, self.workload, self.device, configs)
        speeds, hazards = zip(*(source.predict(table) for source in self.sources), strict=True)
        return np.stack(speeds, 1), np.stack(hazards, 1)

    def weigh(self, predicted: np.ndarray, measured: np.ndarray) -> np.ndarray:
        """Each source's share of the prior, and how far to believe the prior, from 0 to 1.

        Shares start from how similar the GPUs are, and then follow how well each ranks what was measured.
        """
        if not self.sources:
            return np.zeros(0, np.float32)
        similarity = np.array([self.device.similarity(source.device) for source in self.sources])
        n = len(measured)
        agreement = (P["belief"] * P["prior_n"] + n * _rank_correlation(predicted, measured)) / (P["prior_n"] + n)
        shares = similarity * np.exp(P["sharp"] * agreement)
        shares /= shares.sum()
        return (shares * np.clip(shares @ agreement / P["full"], 0, 1)).astype(np.float32)


def _rank_correlation(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    from scipy.stats import rankdata

    if len(target) < 2:
        return np.zeros(columns.shape[1])
    ranks = rankdata(np.column_stack([columns, target]), axis=0)
    ranks -= ranks.mean(0)
    ranks /= np.maximum(np.linalg.norm(ranks, axis=0), 1e-9)
    return ranks[:, -1] @ ranks[:, :-1]
