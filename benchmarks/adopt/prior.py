"""The model that all kernels share, on kernels left out of its training: 10 trials with it against 25 without.

It replays the runs that `python -m benchmarks.adopt.corpus` has collected, and needs no GPU.
"""

import math
import statistics
from collections.abc import Sequence

from benchmarks import raw
from costmodel import shared_model
from costmodel.model import CostModel
from costmodel.runlog import Run, find_logs, pooled, read_runs
from search.strategy.by_name import make_sampler
from space.configs import ListedSpace
from space.kernel_hash import KernelHash
from space.knobs import config_key
from space.task import Task
from tiletune.decorator.tunable import TunableKernel
from tiletune.generated.tunable import authors_config

WITH_MODEL, WITHOUT, FOLDS = 10, 25, 5
FEWEST_CONFIGS = 40  # or 25 trials would see most of them


def reached(run: Run, models: Sequence[CostModel], budget: int, seed: int) -> float:
    """The best time that a search finds, over the best that was recorded. It starts from the author's config."""
    trials = {key: trial for key, trial in pooled([run]).items() if trial.features}
    timed, own = [trial for trial in trials.values() if trial.time_us], run.verdict and authors_config(run.verdict)
    first = next((trial for trial in timed if trial.config == own), timed[0])
    rows = {key: shared_model.row(trial.features or {}, first.features or {}) for key, trial in trials.items()}
    space = ListedSpace(trial.config for trial in trials.values())
    op = TunableKernel(run.workload.op, space, KernelHash(""), describe=lambda config: rows[config_key(config)])
    task, device = Task(op, run.workload), run.setup.device
    sampler, times = make_sampler("guided", task, space, device, seed, models), []
    starts = shared_model.favourites(task, list(space), device, models) if models else []
    for config in {config_key(each): each for each in (first.config, *starts)}.values():
        sampler.enqueue(config)
    for _ in range(min(budget, len(trials))):
        sampler.tell(trial := trials[config_key(sampler.ask())])
        times.append(trial.time_us or math.inf)
    return min(times) / min(trial.time_us or math.inf for trial in trials.values())


def left_out(runs: Sequence[Run], seeds: int) -> list[tuple[str, float, float]]:
    """For each long run, its kernel and what is reached with the model and without."""
    kernels, found = sorted({run.workload.op for run in runs}), []
    for held in (set(kernels[fold::FOLDS]) for fold in range(FOLDS)):
        models = [model for model, _ in shared_model.fit_models(run for run in runs if run.workload.op not in held)]
        for run in (run for run in runs if models and run.workload.op in held):
            if sum(bool(trial.features and trial.time_us) for trial in run.trials) >= FEWEST_CONFIGS:
                searches = (models, WITH_MODEL), ([], WITHOUT)
                ours, plain = (statistics.mean(reached(run, *each, n) for n in range(seeds)) for each in searches)
                found.append((run.workload.op, ours, plain))
    return found


def main() -> None:
    parser = raw.parser(__doc__)
    options = parser.parse_args()
    if not (found := left_out(read_runs(find_logs([shared_model.CORPUS])), seeds=5)):
        parser.error(f"it takes runs of many kernels, some with {FEWEST_CONFIGS} timed configs or more.")
    ours, plain = (statistics.geometric_mean(each[column] for each in found) for column in (1, 2))
    print(f"{len(found)} runs. Time over the best: {ours:.3f} with the model, {plain:.3f} without.")
    raw.write(options.out, "shared_model", "python -m benchmarks.adopt.prior", None, found, ("xgboost",))


if __name__ == "__main__":
    main()
