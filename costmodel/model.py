"""The cost model: for each operator and GPU, gradient-boosted trees that rank the configs of any workload."""

from __future__ import annotations

import gzip
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from costmodel.dataset import Group, stack
from space.compat.xgboost_loader import xgboost
from space.device import Device
from space.errors import InputError
from space.features import Table, to_matrix
from space.formats.files import check_format, parse_json, read_bytes, write_atomically
from space.schedule import device_from_json

FORMAT = 1
_FAILURE_KEY = "hazard"  # as stored models spell it
_TREES = {"tree_method": "hist", "max_bin": 64, "verbosity": 0, "colsample_bynode": 0.25}
_SPEED = _TREES | {"objective": "reg:squarederror", "eta": 0.09, "subsample": 0.8}
_FAILURE = _TREES | {"objective": "binary:logistic", "eta": 0.3, "max_depth": 5, "colsample_bynode": 0.6}


@dataclass(frozen=True)
class CostModel:
    """What one GPU's runs of an operator teach."""

    device: Device
    columns: tuple[str, ...]
    speed: xgboost.Booster  # predicts the workload's best time over a config's
    failure_probability: xgboost.Booster | None  # or that of a slow compile. None if no trial had either
    rows: int
    workloads: int
    fingerprint: str = ""  # of what it was trained from

    def predict(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Each config's relative speed, and the probability that it fails or compiles slowly."""
        matrix = to_matrix(table, self.columns)
        speed = self.speed.inplace_predict(matrix)
        return speed, self.failure_probability.inplace_predict(matrix) if self.failure_probability else np.zeros_like(
            speed
        )

    def importances(self) -> dict[str, float]:
        """Each column's share of the trees' gain, largest first."""
        gains: dict[str, Any] = self.speed.get_score(importance_type="total_gain")
        total = sum(gains.values())
        return {self.columns[int(key[1:])]: gains[key] / total for key in sorted(gains, key=lambda k: -gains[k])}

    def save(self, path: Path) -> None:
        document = {
            "format": FORMAT,
            "fingerprint": self.fingerprint,
            "device": asdict(self.device),
            "rows": self.rows,
            "workloads": self.workloads,
            "columns": self.columns,
            "speed": _as_text(self.speed),
            _FAILURE_KEY: self.failure_probability and _as_text(self.failure_probability),
        }
        write_atomically(path, gzip.compress(json.dumps(document).encode(), mtime=0))

    @classmethod
    def load(cls, path: Path) -> CostModel:
        try:
            document = parse_json(read_bytes(path, unpack=True), path)
            check_format(document, FORMAT, path)
            return cls(
                device_from_json(document["device"]),
                tuple(document["columns"]),
                _booster(document["speed"]),
                document[_FAILURE_KEY] and _booster(document[_FAILURE_KEY]),
                document["rows"],
                document["workloads"],
                document["fingerprint"],
            )
        except InputError as error:
            raise InputError(f"not a readable model: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not a readable model ({type(error).__name__}).") from None


def fit(device: Device, groups: Sequence[Group], seed: int = 0, depth: int = 7) -> CostModel:
    """On one thread: XGBoost's threads spin as they wait, and lose tenfold where other work shares the cores."""
    columns = tuple(sorted({name for group in groups for name in group.table}))
    speed, failed, weight = (
        np.concatenate([getattr(g, n) for g in groups]) for n in ("speed", "failed_or_slow", "weight")
    )
    # A search only cares about the order near the top, so fast configs weigh more.
    emphasis = weight * (0.05 + speed**4)
    data = xgboost.QuantileDMatrix(stack(groups, columns), speed, weight=emphasis, max_bin=64, nthread=1)
    chosen = {"seed": seed, "nthread": 1}
    least = min(1.0, float(emphasis.sum()) / 50)  # or a handful of trials could make no split
    speed_trees = xgboost.train(_SPEED | chosen | {"max_depth": depth, "min_child_weight": least}, data, 180)
    failure_trees = None
    if failed.any():
        data.set_info(label=failed, weight=weight)
        base = float(np.clip(failed.mean(), 0.01, 0.5))
        failure_trees = xgboost.train(_FAILURE | chosen | {"base_score": base}, data, 25)
    return CostModel(device, columns, speed_trees, failure_trees, len(speed), len({group.workload for group in groups}))


def _as_text(booster: xgboost.Booster) -> str:
    """XGBoost's JSON, with blanks for the statistics that neither predictions nor gains use. They are half its size."""
    document = json.loads(booster.save_raw("json"))
    for tree in document["learner"]["gradient_booster"]["model"]["trees"]:
        tree["base_weights"] = tree["sum_hessian"] = [0.0] * len(tree["sum_hessian"])
    return json.dumps(document, separators=(",", ":"))


def _booster(text: str) -> xgboost.Booster:
    return xgboost.Booster({"nthread": 1, "verbosity": 0}, model_file=bytearray(text.encode()))
