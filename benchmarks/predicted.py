"""What shapes that were never tuned lose with no trial, timed live on drawn shapes that no predictor has seen.

    python -m benchmarks.predicted [--op NAME]... [--shapes 50] [--searched 5]

On each shape, the dispatcher's choice is timed with the portfolio and PyTorch. The first few are also searched.
After `tiletune calibrate`, it measures the calibrated predictor.
"""

import itertools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks import raw
from costmodel.history import current_models
from costmodel.predictor.training import measured_workloads, rival_us
from search.measure.gpu import Gpu
from search.survey.shapes import drawn_workloads
from search.survey.survey import Survey
from space.device import Device
from space.knobs import config_key
from space.operator import Operator
from space.registry import find_operator, operator_names
from space.select.database import Database, open_database
from space.select.decision import Decision
from space.select.resolver import Resolver
from space.workload import Workload

TRIALS = 50


def resolve(database: Database, workload: Workload, device: Device) -> tuple[Decision, float]:
    """With the milliseconds that it took."""
    began, shape = time.perf_counter(), database.op.seen(workload.shape)
    decision = Resolver(database, shape, device, eager=False).resolve(lambda config: None)
    return decision, (time.perf_counter() - began) * 1e3


def measure(op: Operator, gpu: Gpu, shapes: int, searched: int, folder: Path) -> Iterator[dict[str, Any]]:
    database, device = open_database(op), gpu.device()
    survey = Survey(op, gpu, folder, database.predictor(device), cache(partial(current_models, op)))
    workloads = list(itertools.islice(drawn_workloads(op, "held out"), shapes))
    resolved = {each: resolve(database, each, device) for each in workloads}  # before the compilers take the cores
    for at, run in enumerate(survey.run(workloads, searches=False)):
        decision, resolve_ms = resolved[run.workload]
        (timed,) = measured_workloads(op, [run])
        ran_us = timed.times.get(config_key(decision.config)) if decision.config else rival_us(timed)
        if ran_us is None:  # it was borrowed, and is not in the portfolio
            ran_us = survey.timed(run.workload, [decision.config or {}], stage="chosen").trials[0].time_us
        facts = {"shape": op.label(run.workload.shape), "source": decision.source, "ran_us": ran_us or math.inf}
        facts |= {"predicted_us": decision.time_us if decision.config else decision.rival and decision.rival.time_us}
        facts |= {"best_us": timed.best_us, "torch_us": rival_us(timed), "resolve_ms": resolve_ms}
        if at < searched:
            found = survey.timed(run.workload, [dict(next(iter(timed.times)))], TRIALS - 1, "searched")
            facts["searched_us"] = found.verdict and found.verdict.time_us
        yield facts


def summary(cases: list[dict[str, Any]]) -> dict[str, Any]:
    losses = sorted(case["ran_us"] / min(case["best_us"], case["torch_us"]) - 1 for case in cases)
    searched = [case["ran_us"] / case["searched_us"] - 1 for case in cases if case.get("searched_us")]
    errors = [abs(case["predicted_us"] / case["ran_us"] - 1) for case in cases if case["predicted_us"]]
    return {
        "shapes": len(cases),
        "mean_loss": statistics.mean(losses),
        "loss_95": losses[math.ceil(0.95 * len(losses)) - 1],
        "loss_to_search": statistics.mean(searched) if searched else None,
        "near_torch": statistics.mean(case["ran_us"] <= 1.05 * case["torch_us"] for case in cases),
        "speedup": statistics.geometric_mean(case["torch_us"] / case["ran_us"] for case in cases),
        "ours": statistics.mean(case["source"] != "torch" for case in cases),
        "times_within_10_percent": sum(error <= 0.1 for error in errors) / len(cases),
        "resolve_ms": statistics.median(case["resolve_ms"] for case in cases),
    }


def main() -> None:
    parser = raw.parser(__doc__)
    parser.add_argument("--op", action="append", choices=operator_names())
    parser.add_argument("--shapes", type=int, default=50)
    parser.add_argument("--searched", type=int, default=5)
    options = parser.parse_args()
    with Gpu() as gpu, tempfile.TemporaryDirectory() as scratch:
        for op in map(find_operator, options.op or operator_names()):
            cases = list(measure(op, gpu, options.shapes, options.searched, Path(scratch, op.name)))
            print(op.name, json.dumps(summary(cases)), flush=True)
            command, results = "python -m benchmarks.predicted", {"op": op.name, "cases": cases}
            raw.write(options.out, f"predicted-{op.name}", command, gpu.device().name, results)


if __name__ == "__main__":
    main()
