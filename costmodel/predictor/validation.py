"""How well a predictor chooses on shapes that it has not seen."""

from __future__ import annotations

import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from threadpoolctl import threadpool_limits

from costmodel.predictor.training import Measured, fit_predictor, weakened
from space.knobs import config_key
from space.select.predictor import HeldOut, Predictor

FEWEST_SHAPES = 5  # for a predictor
_FOLDS = 6
_STRENGTHS = 0.0, 0.25, 0.5, 1.0  # of a correction. The one that loses least on the held-out shapes is taken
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

    def without(fold: int) -> dict[float | None, list[HeldOut | None]]:
        """For each strength of a correction. None stands for the operator's default."""
        others = [each for each in measured if fold_of[_visible(each)] != fold]
        predictor = fit_predictor(others, start, seed, with_lead=False)
        tried: dict[float | None, Predictor] = {None: replace(predictor, follows_default=True)}
        tried |= {each: weakened(predictor, start, each, others) for each in _STRENGTHS} if start else {1: predictor}
        held = [each for each in measured if fold_of[_visible(each)] == fold]
        return {name: [assess(model, each) for each in held] for name, model in tried.items()}

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(os.cpu_count()) as pool:  # the products are small
        fitting = pool.submit(fit_predictor, measured, base, seed)
        folds = list(pool.map(without, sorted(set(fold_of.values()))))
    cases = {name: [case for fold in folds for case in fold[name]] for name in folds[0]}
    # A few shapes teach mostly their own quirks, so on a GPU much like the base's, all of a correction would do harm.
    strength = min(_STRENGTHS if base else [1], key=lambda each: sum(case.loss for case in cases[each] if case))
    whole = weakened(fitting.result(), base, strength, measured) if base else fitting.result()
    pairs = list(zip(cases[strength], cases[None], strict=True))
    saved = [default.loss - own.loss for own, default in pairs if own and default]
    # What a like GPU has shown on many shapes, a few here do not overturn.
    is_proven = base is not None and base.device.arch == measured[0].device.arch and not base.follows_default
    follows_default = not is_proven and 2 * len(saved) >= len(pairs) and statistics.mean(saved) < _WORTH_CHOOSING
    held_out = tuple(filter(None, cases[None if follows_default else strength]))
    return replace(whole, held_out=held_out, follows_default=follows_default)


def assess(predictor: Predictor, measured: Measured) -> HeldOut | None:
    """Of the first of its choices that was timed there. None if there is none."""
    prediction = predictor.predict(measured.op.seen(measured.workload.shape), measured.device)
    if prediction is None or len(measured.times) < _FEWEST_CONFIGS:
        return None
    fitting = (each for each in prediction.estimates if config_key(each.config) not in measured.too_large)
    for place, estimate in enumerate(fitting):
        if time_us := measured.times.get(config_key(estimate.config)):
            loss, error = min(time_us / measured.best_us - 1, _WORST), estimate.time_us / time_us - 1
            return HeldOut(prediction.distance, round(loss, 4), round(error, 4), place == 0)
    return None


def _visible(measured: Measured) -> tuple:
    return config_key(measured.op.visible(measured.workload.shape))
