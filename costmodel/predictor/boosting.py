"""Trains the predictor's trees with XGBoost, and turns them into plain arrays."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np

from space.compat.xgboost_loader import xgboost
from space.select.trees import DEPTH, INNER_NODES, Trees

_SETTINGS = {"tree_method": "hist", "max_depth": DEPTH, "eta": 0.1, "subsample": 0.8, "colsample_bynode": 0.25}
_SETTINGS |= {"min_child_weight": 0.3, "base_score": 0.0, "nthread": 1, "verbosity": 0}


def fit_trees(
    rows: np.ndarray, labels: np.ndarray, weights: np.ndarray, start: Trees | None, count: int, seed: int
) -> Trees:
    """With `start`, those trees and `count` more that correct them."""
    left = labels - (start.predict(rows) if start else 0)
    offset = np.average(left, weights=weights)
    data = xgboost.QuantileDMatrix(rows, left - offset, weight=weights, max_bin=64, nthread=1)
    booster = xgboost.train(_SETTINGS | {"max_bin": 64, "seed": seed}, data, count)
    trees = _as_arrays(json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"])
    trees.leaves[0] += offset
    return start + trees if start else trees


def _as_arrays(trees: Sequence[dict]) -> Trees:
    tests, thresholds = np.zeros((len(trees), INNER_NODES), np.intp), np.zeros((len(trees), INNER_NODES), np.float32)
    leaves = np.zeros((len(trees), INNER_NODES + 1), np.float32)
    for at, tree in enumerate(trees):
        theirs = [0]  # XGBoost's number for each of our nodes. A leaf that comes early stands for all below it.
        for ours in range(INNER_NODES):
            node = theirs[ours]
            if tree["left_children"][node] < 0:
                theirs += [node, node]
                continue
            theirs += [tree["left_children"][node], tree["right_children"][node]]
            tests[at, ours], thresholds[at, ours] = tree["split_indices"][node], tree["split_conditions"][node]
        leaves[at] = [tree["split_conditions"][node] for node in theirs[INNER_NODES:]]
    return Trees(tests, thresholds, leaves)
