"""What shapes that were never tuned lose with no trial, timed live on drawn shapes that no predictor has seen.

    python -m benchmarks.predicted [--op NAME]... [--shapes 50] [--searched 5] [--seed TEXT]

On each shape, the dispatcher's choice races the portfolio's fastest config and PyTorch. On the first few, a search's
winner joins them. After `tiletune calibrate`, so does the choice that was made before it.
"""

import itertools
import json
import math
import shlex
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks import raw
from costmodel.history import current_models
from costmodel.runlog import Run
from search.measure.gpu import Gpu
from search.survey.shapes import drawn_workloads
from search.survey.survey import Survey
from space.device import Device
from space.knobs import Config, config_key, show
from space.operator import Operator
from space.registry import find_operator, operator_names
from space.select.database import Database, File, open_database
from space.select.decision import Decision
from space.select.predictor_file import load_predictors
from space.select.resolver import Resolver
from space.select.store import SHIPPED_MODELS, default_files, predictor_files
from space.workload import Workload

SHAPES, TRIALS, UNCALIBRATED = 50, 50, "uncalibrated_us"
_SEED = "held out"


def resolve(database: Database, workload: Workload, device: Device, too_large: Sequence[Config] = ()) -> Decision:
    resolver = Resolver(database, database.op.seen(workload.shape), device, eager=False)
    return resolver.resolve(lambda config: "it does not fit the GPU" if config in too_large else None)


def held_out(op: Operator, count: int, seed: str = _SEED) -> list[Workload]:
    """Real models' sizes come up under every seed, so those that a predictor has learned from are passed over."""
    predictors = load_predictors(op, predictor_files(op.name))
    learned = {config_key(op.visible(shape)) for each in predictors for shape in each.shapes}
    unseen = (each for each in drawn_workloads(op, seed) if config_key(op.visible(each.shape)) not in learned)
    return list(itertools.islice(unseen, count))


def measure(op: Operator, gpu: Gpu, shapes: list[Workload], searched: int, folder: Path) -> Iterator[dict[str, Any]]:
    database, device = open_database(op), gpu.device()
    in_force = predictor_files(op.name)
    shipped = [path for path in in_force if path.is_relative_to(SHIPPED_MODELS)]
    uncalibrated = Database(op, list(map(File.read, default_files(op.name))), shipped)
    survey = Survey(op, gpu, folder, database.predictor(device), cache(partial(current_models, op)))
    for at, run in enumerate(survey.run(shapes, searches=False)):
        workload, too_large = run.workload, [trial.config for trial in run.trials if trial.status == "resources"]
        decision = resolve(database, workload, device, too_large)
        contenders = {"ran_us": decision.config, "best_us": _winner(run)}
        if shipped != in_force:
            contenders[UNCALIBRATED] = resolve(uncalibrated, workload, device, too_large).config
        if at < searched:
            first = [decision.config] if decision.config else []
            contenders["searched_us"] = _winner(survey.timed(workload, first, TRIALS - len(first), "searched"))
        facts = {"shape": op.label(workload.shape), "source": decision.source, "config": show(decision.config or {})}
        predicted_us = decision.time_us if decision.config else decision.rival and decision.rival.time_us
        yield facts | {"predicted_us": predicted_us} | race(survey, workload, contenders | {"torch_us": None})


def race(survey: Survey, workload: Workload, contenders: dict[str, Config | None]) -> dict[str, float]:
    """Their times in the same rounds. None stands for PyTorch, and a config that fails takes for ever.

    The least of a portfolio's times is partly luck, so its winner is timed again here too.
    """
    configs = {config_key(config): config for config in contenders.values() if config}
    verdict = survey.timed(workload, list(configs.values()), stage="raced", finalists=len(configs)).verdict
    assert verdict and verdict.rival and verdict.time_us
    times = {config_key(verdict.config or {}): verdict.time_us, config_key({}): verdict.rival.time_us}
    times |= {config_key(other.config): other.time_us for other in verdict.others}
    return {name: times.get(config_key(config or {}), math.inf) for name, config in contenders.items()}


def _winner(run: Run) -> Config | None:
    return run.verdict.config if run.verdict else None


def losses_of(cases: list[dict[str, Any]], name: str = "ran_us") -> list[float]:
    """To the fastest of the portfolio, PyTorch and the choice itself. The least is first."""
    return sorted(case[name] / min(case["best_us"], case["torch_us"], case["ran_us"], case[name]) - 1 for case in cases)


def percentile_95(losses: Sequence[float]) -> float:
    return losses[math.ceil(0.95 * len(losses)) - 1]


def summary(cases: list[dict[str, Any]]) -> dict[str, Any]:
    losses = losses_of(cases)
    searched = [case["ran_us"] / case["searched_us"] - 1 for case in cases if case.get("searched_us")]
    errors = [abs(case["predicted_us"] / case["ran_us"] - 1) for case in cases if case["predicted_us"]]
    return {
        "shapes": len(cases),
        "mean_loss": statistics.mean(losses),
        "loss_95": percentile_95(losses),
        "loss_to_search": statistics.mean(searched) if searched else None,
        "near_torch": statistics.mean(case["ran_us"] <= 1.05 * case["torch_us"] for case in cases),
        "speedup": statistics.geometric_mean(case["torch_us"] / case["ran_us"] for case in cases),
        "ours": statistics.mean(case["source"] != "torch" for case in cases),
        "times_within_10_percent": sum(error <= 0.1 for error in errors) / len(cases),
    }


def main() -> None:
    parser = raw.parser(__doc__)
    parser.add_argument("--op", action="append", choices=operator_names())
    parser.add_argument("--shapes", type=int, default=SHAPES)
    parser.add_argument("--searched", type=int, default=5)
    parser.add_argument("--seed", default=_SEED, metavar="TEXT", help="another one draws other shapes")
    options = parser.parse_args()
    command = shlex.join(["python", "-m", "benchmarks.predicted", *["--seed", options.seed] * (options.seed != _SEED)])
    with Gpu() as gpu, tempfile.TemporaryDirectory() as scratch:
        for op in map(find_operator, options.op or operator_names()):
            shapes = held_out(op, options.shapes, options.seed)
            cases = list(measure(op, gpu, shapes, options.searched, Path(scratch, op.name)))
            print(op.name, json.dumps(summary(cases)), flush=True)
            raw.write(options.out, f"predicted-{op.name}", command, gpu.device().name, {"op": op.name, "cases": cases})


if __name__ == "__main__":
    main()
