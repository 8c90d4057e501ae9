"""Figures that come from looking up recorded times."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks import raw
from benchmarks.figures.markdown import short, table, with_origin
from costmodel.predictor.build import shipped_predictors
from space.registry import find_operator, operator_names

Targets = Sequence[dict[str, Any]]


def held_out() -> str:
    rows = []
    for predictor in (each for name in operator_names() for each in shipped_predictors(find_operator(name))):
        cases, chooser = predictor.held_out, "rule" if predictor.follows_default else "model"
        losses = sorted(case.loss for case in cases)
        summaries = median(losses), mean(losses), losses[math.ceil(0.95 * len(cases)) - 1], losses[-1]
        shares = (f"{share:.1%}" for share in summaries)
        timed = f"{sum(case.first_choice for case in cases)} of {len(cases)}"
        names = predictor.op.name, short(predictor.device.name), len(predictor.shapes)
        rows.append((*names, chooser, timed, *shares, f"{predictor.time_error:.0%}"))
    header = "operator (replay)", "GPU", "workloads learned from", "chosen by", "choices with a recorded time"
    return table((*header, "median loss", "mean", "95th percentile", "worst", "four in five times are within"), rows)


def calibration(folder: Path) -> str:
    documents, rows = raw.read(folder, "calibration-*"), []
    for each in _targets(documents):
        losses = (f"{each['losses'][count]:.1%}" for count in ("0", "25", "100"))
        rows.append((each["space"], each["from"], each["gpu"], *losses))
    header = "space (replay)", "model of", "target", "loss before", "after 25 measurements", "after 100"
    return with_origin(table(header, rows), documents)


def later_keys(folder: Path) -> str:
    documents = raw.read(folder, "later-keys")
    rows = [
        (each["op"], each["keys"], f"{each['within_2_percent']:.0%}", f"{each['mean_loss']:.1%}")
        for document in documents
        for each in document["results"]
    ]
    return with_origin(table(("space (replay)", "later keys", "within 2% of the best", "mean loss"), rows), documents)


def own_spaces(folder: Path) -> str:
    documents = raw.read(folder, "strategies")
    return with_origin(_by_strategy(_targets(documents), (1, 10, 25)), documents)


def public_spaces(folder: Path) -> str:
    documents = raw.read(folder, "strategies-*")
    targets, columns = _targets(documents), (("guided", 25), ("guided", 100), ("no-history", 100))
    rows = [
        (space, gpu, *(_score(targets, trials, space=space, gpu=gpu, strategy=name) for name, trials in columns))
        for space, gpu in dict.fromkeys((each["space"], each["gpu"]) for each in targets)
    ]
    by_gpu = table(("space (replay)", "target", *(f"`{name}`: {trials}" for name, trials in columns)), rows)
    return with_origin(f"{_by_strategy(targets, (10, 25, 100))}\n\n{by_gpu}", documents)


def _targets(documents: Sequence[dict[str, Any]]) -> Targets:
    return [target for document in documents for target in document["results"]["targets"]]


def _score(targets: Targets, trials: int, **match: str) -> str:
    return f"{mean(each['scores'][str(trials)] for each in targets if each.items() >= match.items()):.3f}"


def _by_strategy(targets: Targets, marks: Sequence[int]) -> str:
    spaces, strategies = (dict.fromkeys(each[name] for each in targets) for name in ("space", "strategy"))
    columns = [(space, trials) for space in spaces for trials in marks]
    rows = [
        (f"`{name}`", *(_score(targets, trials, space=space, strategy=name) for space, trials in columns))
        for name in strategies
    ]
    titles = (f"{space}: {trials}" if trials == marks[0] else str(trials) for space, trials in columns)
    return table(("score by trials (replay)", *titles), rows)
