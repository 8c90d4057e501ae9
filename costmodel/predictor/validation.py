"""How well a predictor chooses on shapes that it has not seen."""

from __future__ import annotations

import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from threadpoolctl import threadpool_limits

from costmodel.predictor.training import Measured, fit_predictor
from space.knobs import config_key
from space.select.predictor import HeldOut, Predictor

FEWEST_SHAPES = 5  # for a predictor
_FOLDS = 6
_FEWEST_CONFIGS = 6  # that were timed on a shape, for their best to be a yardstick
_WORTH_CHOOSING = 0.01  # the mean loss that the models must save, against the operator's default
_WORST = 10.0  # the loss of a config that failed


def validated_predictor(
    measured: Sequence[Measured], base: Predictor | None = None, seed: int = 0, of_base: Sequence[Measured] = ()
) -> Predictor | None:
    """Trained on all the workloads, with the results of holding each out. None if they are too few.

    `of_base` is what `base` has learned from. The shapes that it shares with these are then held out of it too.
    """
    shapes = list(dict.fromkeys(map(_visible, measured)))  # those that differ only in traits are held out together
    if len(shapes) < FEWEST_SHAPES:
        return None
    fold_of = {shape: at % _FOLDS for at, shape in enumerate(shapes)}
    unshared = [each for each in of_base if _visible(each) not in fold_of]
    start = fit_predictor(unshared, seed=seed, with_lead=False) if unshared else base

    def without(fold: int) -> list[tuple[HeldOut | None, HeldOut | None]]:
        others = [each for each in measured if fold_of[_visible(each)] != fold]
        predictor = fit_predictor(others, start, seed, with_lead=False)
        by_default = replace(predictor, follows_default=True)
        held = [each for each in measured if fold_of[_visible(each)] == fold]
        return [(assess(predictor, each), assess(by_default, each)) for each in held]

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(os.cpu_count()) as pool:  # the products are small
        whole = pool.submit(fit_predictor, measured, base, seed)
        pairs = [pair for part in pool.map(without, sorted(set(fold_of.values()))) for pair in part]
    saved = [default.loss - own.loss for own, default in pairs if own and default]
    # What a like GPU has shown on many shapes, a few here do not overturn.
    is_proven = base is not None and base.device.arch == measured[0].device.arch and not base.follows_default
    follows_default = not is_proven and 2 * len(saved) >= len(pairs) and statistics.mean(saved) < _WORTH_CHOOSING
    cases = (default if follows_default else own for own, default in pairs)
    return replace(whole.result(), held_out=tuple(filter(None, cases)), follows_default=follows_default)


def assess(predictor: Predictor, measured: Measured) -> HeldOut | None:
    """Of the first of its choices that was timed there. None if there is none."""
    prediction = predictor.predict(measured.op.seen(measured.workload.shape), measured.device)
    if prediction is None or len(measured.times) < _FEWEST_CONFIGS:
        return None
    for place, estimate in enumerate(prediction.estimates):
        if time_us := measured.times.get(config_key(estimate.config)):
            loss, error = min(time_us / measured.best_us - 1, _WORST), estimate.time_us / time_us - 1
            return HeldOut(prediction.distance, round(loss, 4), round(error, 4), place == 0)
    return None


def _visible(measured: Measured) -> tuple:
    return config_key(measured.op.visible(measured.workload.shape))
