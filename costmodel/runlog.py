"""The run log: one JSON object to a line, appended as trials arrive.

The first line describes the run, each further one is a trial, and the last is the verdict if the run ended.
"""

from __future__ import annotations

import gzip
import hashlib
import itertools
import json
import logging
import secrets
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from space.device import Device
from space.errors import InputError, TiletuneError, unknown
from space.files import check_format, home, located, take, take_values, write_atomically
from space.knobs import Config, ConfigKey, config_key
from space.schedule import Schedule, device_from_json, take_time
from space.workload import Workload

FORMAT = 1
STATUSES = ("ok", "compile_error", "compile_timeout", "resources", "wrong", "crash", "timeout", "error")
SHIPPED = Path(__file__).parent / "data"

_log = logging.getLogger("tiletune")


@dataclass(frozen=True)
class Trial:
    config: Config
    status: str = "ok"
    time_us: float | None = None  # given if and only if the status is "ok"
    kernel_hash: str | None = None
    compile_s: float | None = None
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_json(cls, entry: Any) -> Trial:
        status = take(entry, "status", str)
        if status not in STATUSES:
            raise unknown("status", status, STATUSES)
        return cls(
            take_values(entry, "config"),
            status,
            take_time(entry) if status == "ok" else None,
            take(entry, "kernel_hash", str, None),
            take(entry, "compile_s", float, None),
            take(entry, "error", str, None),
        )


@dataclass(frozen=True)
class Setup:
    """Where and how a run's times were taken."""

    device: Device
    mode: str = "gpu"  # or "replay", or "imported"
    method: str = ""
    driver: str | None = None
    triton: str | None = None
    torch: str | None = None
    ceiling_gbs: float | None = None  # an elementwise kernel's reads plus writes


@dataclass(frozen=True)
class Run:
    workload: Workload
    setup: Setup
    strategy: str = ""
    seed: int = 0
    started: str = ""
    trials: tuple[Trial, ...] = ()
    verdict: Schedule | None = None

    def header(self) -> dict[str, Any]:
        setup = {name: value for name, value in asdict(self.setup).items() if value is not None}
        run = {"strategy": self.strategy, "seed": self.seed, "started": self.started}
        return {"format": FORMAT, "op": self.workload.op, "shape": dict(self.workload.shape), **run, **setup}

    def lines(self) -> Iterator[str]:
        yield _line(self.header())
        yield from (_line(trial.to_json()) for trial in self.trials)
        if self.verdict:
            yield _line({"verdict": self.verdict.to_json()})


class RunWriter:
    """Appends to a new file, so that runs need no lock and stores merge by copying."""

    def __init__(self, folder: Path, run: Run) -> None:
        stamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%S")
        self.path = folder / f"{stamp}-{secrets.token_hex(4)}.jsonl"
        self._append(run.header())

    def add(self, trial: Trial) -> None:
        self._append(trial.to_json())

    def conclude(self, verdict: Schedule) -> None:
        self._append({"verdict": verdict.to_json()})

    def _append(self, entry: dict[str, Any]) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(_line(entry))
        except OSError as error:
            raise TiletuneError(
                f"cannot write {self.path}: {error.strerror}. Free some space, or set TILETUNE_HOME to another folder."
            ) from None


def write_packed(folder: Path, run: Run) -> Path:
    """A whole run, gzipped and named after its contents, so that writing it twice leaves one file."""
    text = "".join(run.lines()).encode()
    path = folder / f"{hashlib.sha256(text).hexdigest()[:16]}.jsonl.gz"
    write_atomically(path, gzip.compress(text, mtime=0))
    return path


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def user_runs() -> Path:
    return home() / "runs"


def find_logs(folders: Iterable[Path]) -> list[Path]:
    found = (path for folder in folders for path in sorted(folder.rglob("*.jsonl*")))
    return list({p.resolve(): p for p in found if p.name.endswith((".jsonl", ".jsonl.gz"))}.values())


def read_header(path: Path) -> Run:
    """The run without its trials and verdict."""
    line = next(_read_lines(path), "")
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise InputError(f"{path}, line 1: not the header of a run.")
    check_format(header, FORMAT, path)
    with located(f"{path}, line 1"):
        return _run_from_header(header)


def read_run(path: Path, trials: bool = True) -> Run:
    """Read a log, gzipped or not. A damaged line after the first is skipped with a warning."""
    run, lines = read_header(path), itertools.islice(_read_lines(path), 1, None)
    found, verdict = [], None
    for number, line in enumerate(lines, 2):
        try:
            if '"verdict"' in line[:16]:
                verdict = Schedule.from_json(json.loads(line)["verdict"])
            elif trials and line.strip():
                found.append(Trial.from_json(json.loads(line)))
        except (ValueError, RecursionError, LookupError, TypeError) as error:
            _log.warning("%s, line %d: skipped a damaged line (%s)", path, number, error)
    return replace(run, trials=tuple(found), verdict=verdict)


def read_runs(paths: Iterable[Path], trials: bool = True) -> list[Run]:
    """The runs that can be read, oldest first. The others are skipped with a warning."""
    runs = []
    for path in paths:
        try:
            runs.append(read_run(path, trials))
        except InputError as error:
            _log.warning("skipped a run log: %s", error)
    return sorted(runs, key=lambda run: run.started)


def pooled(runs: Iterable[Run]) -> dict[ConfigKey, Trial]:
    """One trial per config, from runs of one workload on one GPU. A later or a retimed one replaces the others."""
    trials: dict[ConfigKey, Trial] = {}
    retimed: dict[ConfigKey, Trial] = {}
    for run in runs:
        own = {config_key(trial.config): trial for trial in run.trials}
        trials |= own
        if (verdict := run.verdict) and verdict.source == "measured" and verdict.config is not None:
            finalists = [(verdict.config, verdict.time_us), *((o.config, o.time_us) for o in verdict.others)]
            for config, time_us in finalists:
                if (key := config_key(config)) in own:
                    retimed[key] = replace(own[key], time_us=time_us, status="ok")
    return trials | {
        key: trial
        for key, trial in retimed.items()
        if trials[key].status == "ok" and trials[key].kernel_hash == trial.kernel_hash
    }


def _run_from_header(header: dict[str, Any]) -> Run:
    setup = Setup(
        device_from_json(take(header, "device", dict)),
        take(header, "mode", str),
        take(header, "method", str, ""),
        take(header, "driver", str, None),
        take(header, "triton", str, None),
        take(header, "torch", str, None),
        take(header, "ceiling_gbs", float, None),
    )
    workload = Workload(take(header, "op", str), take_values(header, "shape"))
    return Run(workload, setup, take(header, "strategy", str, ""), take(header, "seed", int, 0),
               take(header, "started", str, ""))  # fmt: skip


def _read_lines(path: Path) -> Iterator[str]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            yield from file
    except (EOFError, zlib.error):
        _log.warning("%s is cut short; read as far as it goes", path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None


def _line(entry: dict[str, Any]) -> str:
    return json.dumps(entry, separators=(",", ":")) + "\n"
