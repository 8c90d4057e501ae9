"""Small neural networks as plain arrays. They follow a time's smooth changes with the sizes better than trees do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

MISSING = np.float32(-1e30)  # in a row, for a feature that its config does not have
_MOST = 1e3  # of a weight
_LAYERS = "weights", "biases"


class Scaling(NamedTuple):
    """Brings each column to a spread of about 1. A value beyond those of training counts as the last one seen."""

    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray  # a column is on a logarithmic scale above this
    centre: np.ndarray
    spread: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        values = np.arcsinh(rows.clip(self.low, self.high) / self.unit)
        return np.where(rows == MISSING, np.float32(0), (values - self.centre) / self.spread)


@dataclass(frozen=True, eq=False)
class Network:
    """The mean of several networks of one size, with ReLU between their layers."""

    scaling: Scaling
    weights: tuple[np.ndarray, ...]  # for each layer: [networks, inputs, outputs]
    biases: tuple[np.ndarray, ...]  # [networks, 1, outputs]

    def predict(self, rows: np.ndarray) -> np.ndarray:
        """Columns that were added after its training are ignored."""
        return self.layers(self.scaling(rows[:, : len(self.scaling.unit)]))[-1].mean(0)[:, 0]

    def layers(self, scaled: np.ndarray) -> list[np.ndarray]:
        """The input of each layer, and then the output."""
        values = [scaled]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            out = values[-1] @ weight + bias
            values.append(out if weight is self.weights[-1] else np.maximum(out, 0, out=out))
        return values

    def is_valid(self, columns: int) -> bool:
        """For rows with that many columns. Raises ValueError if its arrays do not fit together."""
        is_finite = np.isfinite(self.scaling).all() and min(self.scaling.unit.min(), self.scaling.spread.min()) > 0
        is_small = all(abs(each).max() < _MOST for each in (*self.weights, *self.biases))
        return bool(is_finite and is_small and self.predict(np.zeros((2, columns), np.float32)).shape == (2,))

    def to_json(self) -> dict[str, Any]:
        layers = {name: [each.astype(float).round(4).tolist() for each in getattr(self, name)] for name in _LAYERS}
        return {"scaling": np.array(self.scaling).tolist(), **layers}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Network:
        layers = (tuple(np.array(each, np.float32) for each in document[name]) for name in _LAYERS)
        return cls(Scaling(*np.array(document["scaling"], np.float32)), *layers)


def predict_sum(networks: Sequence[Network], rows: np.ndarray) -> np.ndarray:
    return sum((network.predict(rows) for network in networks), np.zeros(len(rows), np.float32))
