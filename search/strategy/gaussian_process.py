"""A Gaussian process over a growing pool of candidates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

_RELEVANCE_VARIANCE = 1.5  # of the logarithm of its square, before any value is seen


class GaussianProcess:
    """Keeps the posterior at every candidate, and updates it in O(points x candidates) a point.

    scikit-learn's regressor refits and predicts from nothing each time, which is hundreds of times slower here.
    Where a point is, and what was measured there, are given apart: a trial in flight already lowers the
    variance around it, which keeps the trials of a batch from crowding.
    """

    noise = 0.01  # a share of the prior variance

    def __init__(self, inputs: np.ndarray, capacity: int, points: Iterable[int] = ()) -> None:
        """`inputs` has a row per candidate, in units of the length scale."""
        self.points: list[int] = []
        self._inputs = inputs.astype(np.float32)
        self._norms = (self._inputs**2).sum(1)
        self._whiten = np.zeros((capacity, capacity), np.float32)  # the inverse of the points' Cholesky factor
        self._cross = np.zeros((capacity, len(inputs)), np.float32)  # whitened covariances of points and candidates
        self.variance = np.ones(len(inputs), np.float32)
        for point in points:
            self.add_point(point)

    def add_point(self, candidate: int) -> None:
        n, size = len(self.points), len(self.variance)
        known = self._cross[:n, candidate]
        scale = np.sqrt(max(self.variance[candidate], 0) + self.noise)
        row = (self._covariance([candidate], slice(None))[0] - known @ self._cross[:n, :size]) / scale
        self._whiten[n, :n], self._whiten[n, n] = -(known @ self._whiten[:n, :n]) / scale, 1 / scale
        self._cross[n, :size] = row
        self.variance -= row**2
        self.points.append(candidate)

    def add_candidates(self, inputs: np.ndarray) -> None:
        n, old = len(self.points), len(self.variance)
        self._inputs = np.concatenate([self._inputs, inputs.astype(np.float32)])
        self._norms = (self._inputs**2).sum(1)
        new = slice(old, len(self._inputs))
        if new.stop > self._cross.shape[1]:
            self._cross = np.pad(self._cross, ((0, 0), (0, len(inputs) + old // 2)))
        self._cross[:n, new] = self._whiten[:n, :n] @ self._covariance(self.points, new)
        self.variance = np.concatenate([self.variance, 1 - (self._cross[:n, new] ** 2).sum(0)])

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The posterior mean at every candidate, given a value for each point. NaN stands for "as expected"."""
        return self.whitened(values) @ self._cross[: len(self.points), : len(self.variance)]

    def whitened(self, values: np.ndarray) -> np.ndarray:
        """How far each value is from what the points before it predict, in deviations."""
        n, pending = len(self.points), np.isnan(values)
        whitened = self._whiten[:n, :n] @ np.where(pending, 0, values).astype(np.float32)
        for at in np.flatnonzero(pending):
            whitened -= self._whiten[:n, at] * (whitened[at] / self._whiten[at, at])
        return whitened

    def log_likelihood(self, values: np.ndarray) -> float:
        """Of a value for each point, at the scale that suits them best, and up to a constant."""
        n = len(self.points)
        whitened = self._whiten[:n, :n] @ values
        return float(np.log(self._whiten.diagonal()[:n]).sum() - n / 2 * np.log(whitened @ whitened + 1e-12))

    def _covariance(self, points: list[int], candidates: slice) -> np.ndarray:
        products = self._inputs[points] @ self._inputs[candidates].T
        return _matern(self._norms[points, None] + self._norms[None, candidates] - 2 * products)


def _matern(squares: np.ndarray) -> np.ndarray:
    """Matérn 3/2, of squared distances."""
    r = np.sqrt(3 * np.maximum(squares, 0))
    return (1 + r) * np.exp(-r)


def relevances(groups: Sequence[np.ndarray], values: np.ndarray) -> np.ndarray:
    """A factor for each group of input columns, under which the values are most likely. Their mean square is 1."""
    squares, n = np.array([cdist(group, group, "sqeuclidean") for group in groups]), len(values)
    if (values := values - values.mean()).std() < 1e-6:
        return np.ones(len(groups))

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        apart = np.tensordot(np.exp(logs), squares, 1)
        covariance = _matern(apart) + 0.3 + 0.02 * np.eye(n)  # with an unknown mean, and noise
        inverse = np.linalg.inv(covariance)
        solved = inverse @ values
        misfit = values @ solved
        slopes = (inverse - np.outer(solved, solved) * n / misfit) * -1.5 * np.exp(-np.sqrt(3 * apart))
        total = np.linalg.slogdet(covariance)[1] + n * np.log(misfit) + logs @ logs / _RELEVANCE_VARIANCE
        return total, np.tensordot(squares, slopes, 2) * np.exp(logs) + 2 * logs / _RELEVANCE_VARIANCE

    options = {"jac": True, "method": "L-BFGS-B", "bounds": [(-8, 8)] * len(groups), "options": {"maxiter": 15}}
    weights = np.exp(minimize(loss, np.zeros(len(groups)), **options).x)
    return np.sqrt(weights / weights.mean())
