"""One cost model for all Triton kernels, which gives a prior to a kernel that has no runs of its own.

Compiling a config costs far more than timing it, so a prediction must do without the config's binary. It goes by the
config's launch, and by the launch and the binary of one reference: the author's config, or the first of a list.
"""

from __future__ import annotations

import atexit
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from costmodel.runlog import SHIPPED, Run, find_logs, read_runs
from space.device import INTERPRETER, Device
from space.errors import InputError
from space.knobs import Config
from space.select.store import SHIPPED_MODELS, user_models
from space.task import Task

if TYPE_CHECKING:  # these import XGBoost, which a search with no model does without
    from costmodel.dataset import Group
    from costmodel.history import GpuLogs
    from costmodel.model import CostModel

CORPUS = SHIPPED / "libraries"
FEWEST_KERNELS = 5  # a model of fewer would learn those kernels, and not what they have in common
_NAME = "any-kernel"  # no operator's model has a hyphen before its first dot
_OF_THE_LAUNCH = (
    "warps",
    "stages",
    "loop_stages",
    "register_cap",
    "dots",
    "tile_per_thread",
    "bytes_per_thread",
    "waves",
)
_OF_THE_REFERENCE = "registers", "spills", "binary_waves"
_COMPARED = ("programs", "warps", "stages", "tile", "tile_per_thread")
_FEWEST_TRIALS, _REFERENCES = 4, 3
_log = logging.getLogger("tiletune")


def row(launch: Mapping[str, float], reference: Mapping[str, float]) -> dict[str, float]:
    """Absolute sizes are left out, since by those the trees would recognise kernels."""
    found = {name: launch.get(name, math.nan) for name in _OF_THE_LAUNCH}
    found["all_warps"] = launch.get("programs", math.nan) * found["warps"]
    found |= {f"reference.{name}": reference.get(name, math.nan) for name in _OF_THE_REFERENCE}
    found |= {f"ratio.{name}": launch.get(name, math.nan) / (reference.get(name) or math.nan) for name in _COMPARED}
    registers = reference.get("registers", math.nan) * found["ratio.tile_per_thread"]
    return found | {
        "likely.registers": registers,
        "likely.over_cap": registers / (launch.get("register_cap") or 255),
        "likely.shared_bytes": reference.get("shared_bytes", math.nan) * found["ratio.tile"] * found["ratio.stages"],
    }


def favourites(task: Task, configs: Sequence[Config], device: Device, models: Sequence[CostModel]) -> list[Config]:
    """The most promising config for each number of warps.

    What warps do to a kernel's reductions shows in no feature, so the model's own first choices can all be alike.
    """
    from space.features import featurize

    table = featurize(task.op, task.workload, device, configs)
    merits: Any = sum(speed * (1 - failure) for speed, failure in (model.predict(table) for model in models))
    best: dict[object, Config] = {}
    for _, config in sorted(zip(merits, configs, strict=True), key=lambda pair: -pair[0]):
        best.setdefault(config.get("num_warps"), config)
    return list(best.values())


def fit_models(runs: Iterable[Run], seed: int = 0) -> Iterator[tuple[CostModel, int]]:
    """One for each GPU that has runs of enough kernels, with their number."""
    from costmodel.dataset import by_device
    from costmodel.model import fit

    for device, own in by_device(run for run in runs if run.setup.mode == "gpu").items():
        groups = [group for run in own for group in _groups(run)]
        if (kernels := len({group.workload.op for group in groups})) >= FEWEST_KERNELS:
            yield fit(device, groups, seed, depth=5), kernels


def train(all_logs: Sequence[GpuLogs], folder: Path, seed: int = 0) -> Iterator[tuple[CostModel, int]]:
    """Stores a model for each GPU that these logs have a kernel's runs of. Only a kernel has a dot in its name."""
    given = [logs for logs in all_logs if "." in logs.op]
    paths = [*find_logs([CORPUS]), *(path for logs in given if not is_only_for_it(logs) for path in logs.paths)]
    runs = (run for run in read_runs(paths) if any(logs.device.same_model(run.setup.device) for logs in given))
    for model, kernels in fit_models(runs, seed):
        model.save(model_path(folder, model.device))
        yield model, kernels


def is_only_for_it(logs: GpuLogs) -> bool:
    """Whether these are shipped runs of a library's kernel, which gets no model of its own."""
    return all(path.resolve().is_relative_to(CORPUS.resolve()) for path in logs.paths)


def model_path(folder: Path, device: Device) -> Path:
    return folder / f"{_NAME}.{device.slug}.json.gz"


def load_models(device: Device) -> Sequence[CostModel]:
    """The user's model of a GPU comes before the shipped one. An interpreter's says nothing of a GPU."""
    folders = SHIPPED_MODELS, user_models()
    paths = {path.name: path for folder in folders for path in sorted(folder.glob(f"{_NAME}.*.json.gz"))}
    models = (_loaded(path, path.stat().st_mtime_ns) for path in paths.values())
    return [model for model in models if model and (model.device == INTERPRETER) == (device == INTERPRETER)]


@cache
def _loaded(path: Path, written: int) -> CostModel | None:
    from costmodel.model import CostModel

    try:
        return CostModel.load(path)
    except InputError as error:
        _log.warning("%s", error)
        return None


atexit.register(_loaded.cache_clear)  # a model that outlives XGBoost's module prints an error


def _groups(run: Run) -> Iterator[Group]:
    """Any of its trials could have been the reference, so a few take that part in turn. An `error` is no config's."""
    import numpy as np

    from costmodel.dataset import Group

    trials = [*{repr(t.config): t for t in run.trials if t.features and t.status != "error"}.values()]
    if len(timed := [trial for trial in trials if trial.time_us]) < _FEWEST_TRIALS:
        return
    best = min(trial.time_us or math.inf for trial in timed)
    speed = np.array([best / (trial.time_us or math.inf) for trial in trials], np.float32)
    weight = np.full(len(trials), min(1.0, 30 / len(trials)) / _REFERENCES, np.float32)
    for reference in timed[:: len(timed) // _REFERENCES][:_REFERENCES]:
        rows = [row(trial.features or {}, reference.features or {}) for trial in trials]
        table = {f"work.{name}": np.array([each.get(name, math.nan) for each in rows], np.float32) for name in rows[0]}
        yield Group(run.workload, table, speed, (speed == 0).astype(np.float32), weight)
