"""How well a kernel with no features of its own is tuned at its later keys, replayed on data/. Needs no GPU.

    python -m benchmarks.later_keys

An operator's named workloads stand in for a kernel's keys, in random order, and the configs that their uniform samples
share for its list. The searches are those of `tiletune.autotune`: a long one at the first key, and 15 trials at each
later one. They see each config's grid, and none of the operator's own features.
"""

import math
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from benchmarks import raw
from costmodel.dataset import by_device
from costmodel.runlog import SHIPPED, Run, Trial, read_runs
from search.measure.replay import Replay
from search.measure.runner import Runner
from search.session import Session
from space.device import Device
from space.kernel_hash import KernelHash
from space.knobs import Config, config_key
from space.operator import Operator
from space.plan import example_of
from space.registry import find_operator
from space.task import Task
from space.workload import Workload
from tiletune.decorator.measure.measurer import KernelMeasurer
from tiletune.decorator.measure.search import long_search
from tiletune.decorator.tunable import TunableKernel
from tiletune.generated.features import launch_features

OPERATORS = "embedding_bag", "embedding_bags"  # whose samples share the most configs
SEEDS = range(1000, 1008)  # the search's settings were chosen with lower ones
LISTED = 200
SLOTS = 20  # the trials that a machine of 16 cores can have in flight


def keys_of(op: Operator, runs: Sequence[Run]) -> list[Run]:
    """The runs that share a list with the default workload's, with the trials of that list."""
    default = next(run for run in runs if run.workload == op.workload({}))
    tried = {id(run): {config_key(trial.config) for trial in run.trials} for run in runs}
    listed = {config_key(trial.config) for trial in default.trials[: 2 * LISTED]}
    alike = [run for run in runs if len(tried[id(run)] & listed) >= LISTED * 0.75]
    shared = listed.intersection(*(tried[id(run)] for run in alike))
    shared = set(random.Random(0).sample(sorted(shared), min(LISTED, len(shared))))
    return [
        replace(
            run,
            workload=Workload("", op.visible(run.workload.shape)),
            trials=tuple(trial for trial in run.trials if config_key(trial.config) in shared),
            verdict=None,
        )
        for run in alike
    ]


def with_launches(op: Operator, key: Run) -> Run:
    """Its trials with the features that a decorated kernel's have. A plan's largest grid stands for its launch."""
    call, device = op.describe(op.workload(key.workload.shape)), key.setup.device
    unknown = {"bytes_read": 0, "bytes_written": 0}

    def described(trial: Trial) -> Trial:
        grids = (tuple(map(example_of, launch.grid)) for launch in op.plan(call, trial.config, device).launches)
        return replace(trial, features=launch_features(unknown, trial.config, max(grids, key=math.prod), device))

    return replace(key, trials=tuple(map(described, key.trials)))


class RecordedKey(Replay):
    """A device that answers from one key's recording, and needs the random voters that a decorated kernel does."""

    def device(self) -> Device:
        return self.setup.device

    def runner(self, task: Task) -> Runner:
        return Runner(task, self, slots=SLOTS)

    def voters(self, first: Sequence[Config], trials: int) -> list[Sequence[Config]]:
        return [next(KernelMeasurer.voters(self, first, trials))]

    def launch_of(self, config: Config) -> Mapping[str, float]:
        return self.recorded[config_key(config)].features or {}


def later_losses(keys: Sequence[Run], seed: int) -> Iterator[float]:
    history: list[Run] = []
    for key in random.Random(seed).sample(keys, len(keys)):
        recording, shape = RecordedKey(None, [key]), key.workload.shape
        kernel = TunableKernel("", recording.space, KernelHash(""), describe=recording.launch_of if history else None)
        nearest = sorted(history, key=lambda run: kernel.distance(run.workload.shape, shape))[:1]
        task = Task(kernel, key.workload, first=tuple(run.verdict.config for run in nearest), models=())
        options = replace(long_search(recording.space.bound, history, recording.device()), seed=seed, logged=False)
        session = Session([task], options, partial(list, [recording]))
        (outcome,) = session.run()
        if history:
            yield outcome.schedule.time_us / recording.best_us - 1
        history.append(replace(key, trials=tuple(session.tunings[0].search.trials), verdict=outcome.schedule))


def main() -> None:
    options, results = raw.parser(__doc__).parse_args(), []
    for op in map(find_operator, OPERATORS):
        recorded = by_device(read_runs((SHIPPED / "runs" / op.name).rglob("*.uniform.jsonl.gz"))).values()
        kernels = [[with_launches(op, key) for key in keys_of(op, runs)] for runs in recorded]
        losses = [loss for keys in kernels for seed in SEEDS for loss in later_losses(keys, seed)]
        close, mean = statistics.mean(loss <= 0.02 for loss in losses), statistics.mean(losses)
        results.append({"op": op.name, "keys": len(losses), "within_2_percent": close, "mean_loss": mean})
        print(results[-1], flush=True)
    raw.write(options.out, "later-keys", "python -m benchmarks.later_keys", None, results, ("numpy", "scipy"))


if __name__ == "__main__":
    main()
