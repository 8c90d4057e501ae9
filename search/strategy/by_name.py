"""The strategies, by name. Those that learn import Optuna and SciPy, which a search of a short list does without."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from costmodel.runlog import Run
from search.strategy.sampler import ExhaustiveSampler, Sampler
from space.configs import Space
from space.device import Device
from space.task import Task

if TYPE_CHECKING:
    from costmodel.model import CostModel

STRATEGIES = ("guided", "tpe", "random", "exhaustive")
LATER_KEY = "later-key"  # for a kernel that has runs at other shapes. It needs `history` and `trials`
MOST_LATER_TRIALS = 120  # a longer search learns enough from its own trials, and is guided


def make_sampler(
    strategy: str,
    task: Task,
    space: Space,
    device: Device,
    seed: int = 0,
    models: Sequence[CostModel] = (),
    history: Sequence[Run] = (),
    trials: int = 0,
) -> Sampler:
    if strategy == "guided":
        from search.strategy.guided import GuidedSampler
        from search.strategy.prior import Prior

        return GuidedSampler(space, seed, Prior(task.op, task.workload, device, models))
    if strategy == LATER_KEY:
        from search.strategy.later_key import LaterKeySampler

        return LaterKeySampler(space, seed, task, device, history, trials)
    if strategy == "tpe":
        from search.strategy.tpe import TpeSampler

        return TpeSampler(space, seed)
    return {"random": Sampler, "exhaustive": ExhaustiveSampler}[strategy](space, seed)
