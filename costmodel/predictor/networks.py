"""Trains the predictor's networks. It uses NumPy, since torch and XGBoost can crash in one process on macOS."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from space.select.network import MISSING, Network, Scaling

_NETWORKS, _WIDTHS = 4, (48, 48)
_SHAPES, _ROWS = 16, 24  # in a step, and of each shape
_STEPS_A_SHAPE, _FEWEST_STEPS, _MOST_STEPS = 12, 200, 3000
_RATE, _DECAY, _WARM_UP = 0.015, 0.15, 0.1
_NOISE = 0.04  # errors beyond this count linearly, so that a few odd shapes do not bend the rest
_LEVEL = 0.4  # the weight of an error that all of a shape's configs share. It changes no choice
_WIDE = 6  # the ratio of values from which a column is taken on a logarithmic scale
_LEAST_SPREAD = 1e-3  # below it, a column has only rounding errors


class Examples(NamedTuple):
    """Of one shape."""

    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    open_ends: np.ndarray  # 1 where the true value may be above the label, -1 where it may be below, and else 0


def fit_network(shapes: Sequence[Examples], seed: int) -> Network:
    """By AdamW, with a rate that rises and then falls to nothing."""
    rng = np.random.default_rng(seed)
    rows, labels, weights, open_ends = map(np.concatenate, zip(*shapes, strict=True))
    network = _untrained(_scaling(rows), float(np.average(labels, weights=weights)), rng)
    scaled, parameters = network.scaling(rows), [*network.weights, *network.biases]
    moments = [np.zeros((2, *each.shape), np.float32) for each in parameters]
    steps = min(max(_STEPS_A_SHAPE * len(shapes), _FEWEST_STEPS), _MOST_STEPS)
    for step, batch in enumerate(_batches(shapes, steps, rng), 1):
        values = network.layers(scaled[batch.ravel()])
        errors = values[-1].reshape(_NETWORKS, *batch.shape) - labels[batch].astype(np.float32)
        is_wrong = errors * open_ends[batch] <= 0
        slopes = (_slopes(errors * is_wrong) * is_wrong).reshape(_NETWORKS, -1, 1)
        rate = _RATE * min(step / steps / _WARM_UP, (1 - step / steps) / (1 - _WARM_UP))
        gradients = _gradients(network, values, slopes)
        for parameter, gradient, (mean, square) in zip(parameters, gradients, moments, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient * gradient - square)
            parameter -= rate / (1 - 0.9**step) * mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-6)
        for weight in network.weights:
            weight *= 1 - rate * _DECAY
    return network


def _scaling(rows: np.ndarray) -> Scaling:
    columns = []
    for column in rows.T:
        known = column[column != MISSING] if (column != MISSING).any() else np.zeros(1)
        small, large = np.quantile(abs(known[known != 0]), (0.02, 1)) if known.any() else (1, 1)
        unit = small if large > _WIDE * small else _WIDE * large
        values = np.arcsinh(known / unit)
        spread = max(values.std(), np.ptp(values) / 4, _LEAST_SPREAD)  # a rare value must not become a huge one
        columns.append((known.min(), known.max(), unit, values.mean(), spread))
    return Scaling(*np.array(columns, np.float32).T)


def _untrained(scaling: Scaling, mean: float, rng: np.random.Generator) -> Network:
    sizes = list(itertools.pairwise((len(scaling.unit), *_WIDTHS, 1)))
    weights = [rng.standard_normal((_NETWORKS, *size), np.float32) / size[0] ** 0.5 for size in sizes]
    biases = [np.zeros((_NETWORKS, 1, outputs), np.float32) for _, outputs in sizes]
    weights[-1] *= 0
    biases[-1] += mean
    return Network(scaling, tuple(weights), tuple(biases))


def _batches(shapes: Sequence[Examples], steps: int, rng: np.random.Generator) -> np.ndarray:
    """Row numbers: [steps, shapes, rows]. Shapes are drawn evenly, and a shape's rows by their weights."""
    bounds = np.concatenate([each.weights / each.weights.sum() for each in shapes]).cumsum()
    evenly = (np.arange(_ROWS) + rng.random((steps, _SHAPES, _ROWS))) / _ROWS
    places = np.searchsorted(bounds, rng.integers(len(shapes), size=(steps, _SHAPES, 1)) + evenly)
    return places.clip(max=len(bounds) - 1)


def _slopes(errors: np.ndarray) -> np.ndarray:
    """Of the loss by each prediction. The last axis has one shape's rows."""
    level = errors.mean(-1, keepdims=True)
    own, shared = (each / np.hypot(each, _NOISE) for each in (errors - level, level))
    return own - own.mean(-1, keepdims=True) + _LEVEL * shared


def _gradients(network: Network, values: Sequence[np.ndarray], slopes: np.ndarray) -> list[np.ndarray]:
    """Of the weights, and then of the biases."""
    of_weights, of_biases = [], []
    for at in reversed(range(len(network.weights))):
        of_weights.append(values[at].swapaxes(-1, -2) @ slopes)
        of_biases.append(slopes.sum(1, keepdims=True))
        if at:
            slopes = slopes @ network.weights[at].swapaxes(1, 2) * (values[at] > 0)
    return [*of_weights[::-1], *of_biases[::-1]]
