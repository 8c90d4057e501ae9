"""The workload list: what a model runs, and how often."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from space.errors import InputError, unknown
from space.files import located, read_versioned, take, take_values, write_entries
from space.protocol import possible_workload
from space.registry import built_in, operator_names
from space.workload import Workload

FORMAT = 1


@dataclass(frozen=True)
class Job:
    op: str  # as find_operator takes it
    workload: Workload
    calls: int = 1


def read_jobs(path: Path) -> list[Job]:
    """Entries for the same workload add up."""
    calls: Counter[Workload] = Counter()
    for number, entry in enumerate(read_versioned(path, FORMAT, "workloads")["workloads"], 1):
        with located(f"{path}, entry {number}"):
            name = take(entry, "op", str)
            if (op := built_in(name.strip().lower())) is None:
                raise unknown("operator", name, operator_names())
            if extra := entry.keys() - {"op", "shape", "count"}:
                raise unknown("key", min(extra), ("op", "shape", "count"))
            if (count := take(entry, "count", int, 1)) < 1:
                raise InputError(f"'count' must be 1 or more, not {count}.")
            calls[possible_workload(op, take_values(entry, "shape"))] += count
    if not calls:
        raise InputError(f"{path} lists no workloads. Run the model inside tiletune.record to list them.")
    return [Job(workload.op, workload, count) for workload, count in calls.items()]


def write_jobs(path: Path, jobs: Iterable[Job]) -> None:
    entries = [{"op": job.op, "shape": dict(job.workload.shape), "count": job.calls} for job in jobs]
    write_entries(path, FORMAT, workloads=entries)
