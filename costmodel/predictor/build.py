"""Trains and stores the dispatcher's predictors: the shipped ones from data/, and corrections of those for a user."""

from __future__ import annotations

import inspect
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from costmodel.history import GpuLogs
from costmodel.predictor.boosting import fit_trees
from costmodel.predictor.networks import fit_network
from costmodel.predictor.training import Measured, fit_predictor, measured_workloads
from costmodel.predictor.validation import FEWEST_SHAPES, assess, validated_predictor
from costmodel.runlog import SHIPPED, read_runs
from space.kernel_hash import files_hash
from space.registry import built_in
from space.select.predictor import HeldOut, Predictor
from space.select.predictor_file import best_predictor, load_predictors, save_predictor
from space.select.store import SHIPPED_MODELS, predictor_folder
from space.task import Tunable

_FAR_MORE = 2  # times a GPU's own workloads, which another GPU must have for its predictor to be the starting point


@dataclass(frozen=True)
class Correction:
    """What a user's runs did for one operator on one GPU. The losses are means over the shapes, each held out."""

    op: str
    gpu: str
    shapes: int
    started_from: str | None  # the GPU of the shipped predictor
    loss_before: float | None
    loss_after: float | None
    time_error: float | None
    file: str | None  # None if the shipped predictor stays in use


def build_predictors(all_logs: Sequence[GpuLogs], folder: Path, seed: int = 0) -> Iterator[Correction]:
    """Into the shipped folder go whole predictors. Any other gets corrections, by the logs that are not shipped."""
    for name in dict.fromkeys(gpu_logs.op for gpu_logs in all_logs):
        own = [gpu_logs for gpu_logs in all_logs if gpu_logs.op == name]
        if (op := built_in(name)) and folder.resolve() == SHIPPED_MODELS.resolve():
            _build_shipped(op, own, seed)
        elif op:
            yield from filter(None, (correct(op, gpu_logs, folder, seed) for gpu_logs in own))


def correct(op: Tunable, gpu_logs: GpuLogs, folder: Path, seed: int = 0) -> Correction | None:
    """None if the user has measured too few shapes."""
    logs = [log for log in gpu_logs.summaries if not log.path.resolve().is_relative_to(SHIPPED.resolve())]
    if len({log.workload for log in logs}) < FEWEST_SHAPES:
        return None
    device, measured = gpu_logs.device, measured_workloads(op, read_runs(log.path for log in logs))
    base = best_predictor(shipped_predictors(op), device)
    if (predictor := validated_predictor(measured, base, seed)) is None:
        return None
    before = _mean_loss([case for each in measured if base and (case := assess(base, each))])
    after, error = _mean_loss(predictor.held_out), predictor.time_error
    facts = op.name, device.name, len(measured), base.device.name if base else None, before, after, error
    path = _path(folder, predictor)
    if base and base.device.same_model(device):  # it has learned from this GPU too, and probably from more shapes
        if before is None or after is None or after >= before:
            path.unlink(missing_ok=True)
            return Correction(*facts, file=None)
        predictor = replace(predictor, held_out=base.held_out + predictor.held_out)
    save_predictor(predictor, path)
    return Correction(*facts, file=str(path))


def shipped_predictors(op: Tunable) -> list[Predictor]:
    return load_predictors(op, sorted(predictor_folder(SHIPPED_MODELS, op.name).glob("*.json.gz")))


def fingerprint(op: Tunable, gpu_logs: GpuLogs) -> str:
    steps = Predictor, fit_predictor, fit_network, fit_trees, validated_predictor
    return gpu_logs.fingerprint(op) + files_hash(Path(inspect.getfile(step)) for step in steps)


def _build_shipped(op: Tunable, all_logs: Sequence[GpuLogs], seed: int) -> None:
    built: dict[Predictor, list[Measured]] = {}
    for gpu_logs in sorted(all_logs, key=lambda each: -len({log.workload for log in each.summaries})):
        measured = measured_workloads(op, read_runs(gpu_logs.paths))
        base = best_predictor((each for each in built if len(each.shapes) > _FAR_MORE * len(measured)), gpu_logs.device)
        if predictor := validated_predictor(measured, base, seed, built[base] if base else ()):
            save_predictor(replace(predictor, fingerprint=fingerprint(op, gpu_logs)), _path(SHIPPED_MODELS, predictor))
            built |= {} if base else {predictor: measured}


def _path(folder: Path, predictor: Predictor) -> Path:
    return predictor_folder(folder, predictor.op.name) / f"{predictor.device.slug}.json.gz"


def _mean_loss(cases: Sequence[HeldOut]) -> float | None:
    return round(statistics.mean(case.loss for case in cases), 4) if cases else None
