"""All that is known of an operator: the shipped runs, the user's own, and the models made from them."""

from __future__ import annotations

import hashlib
import inspect
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from costmodel.dataset import by_device, make_groups
from costmodel.model import Source, fit
from costmodel.runlog import SHIPPED, Run, find_logs, read_header, read_runs, user_runs
from space.device import Device
from space.errors import InputError
from space.features import featurize
from space.files import home
from space.protocol import Operator
from space.source import files_hash

_log = logging.getLogger("tiletune")


@dataclass(frozen=True)
class Shelf:
    """The logs of one operator on one GPU."""

    op: str
    device: Device
    paths: tuple[Path, ...]

    def model_path(self, folder: Path) -> Path:
        name = "".join(letter if letter.isalnum() else "_" for letter in self.op)
        return folder / f"{name}.{self.device.slug}.json.gz"

    def fingerprint(self, op: Operator | None) -> str:
        """Changes when a log does, or the operator's kernels or features, or the way that models are trained."""
        code = [Path(inspect.getfile(step)) for step in (featurize, make_groups, fit)]
        if op is not None:
            file = Path(inspect.getfile(type(op)))
            code += sorted(file.parent.glob("*.py")) if file.name == "__init__.py" else [file]
        logs = sorted((path.name, path.stat().st_size) for path in self.paths)
        return hashlib.sha256(repr((logs, files_hash(code))).encode()).hexdigest()[:16]


def default_folders() -> list[Path]:
    return [SHIPPED / "runs", user_runs()]


def user_models() -> Path:
    return home() / "models"


def find_shelves(folders: Iterable[Path], op_name: str | None = None) -> list[Shelf]:
    """Reads only each log's first line. Replays measured nothing, and are left out."""
    paths: dict[tuple[str, Device], list[Path]] = defaultdict(list)
    for path in find_logs(folders):
        try:
            run = read_header(path)
        except InputError as error:
            _log.warning("skipped a run log: %s", error)
            continue
        if run.setup.mode != "replay" and op_name in (None, run.workload.op):
            device = next((known for _, known in paths if known.same_model(run.setup.device)), run.setup.device)
            paths[run.workload.op, device].append(path)
    return [Shelf(op, device, tuple(found)) for (op, device), found in paths.items()]


def current_sources(op: Operator) -> list[Source]:
    """A model for each GPU that has runs of `op`. One that is missing, stale or unreadable is rebuilt."""
    sources = []
    for shelf in find_shelves(default_folders(), op.name):
        fingerprint = shelf.fingerprint(op)
        if source := _stored(shelf, fingerprint) or _rebuilt(shelf, op, fingerprint):
            sources.append(source)
    return sources


def fit_sources(op: Operator | None, runs: Sequence[Run], seed: int = 0) -> list[Source]:
    """A model for each GPU in `runs`, from those alone."""
    groups = {device: make_groups(op, own) for device, own in by_device(runs).items()}
    return [fit(device, own, seed) for device, own in groups.items() if own]


def _stored(shelf: Shelf, fingerprint: str) -> Source | None:
    for folder in (user_models(), SHIPPED / "models"):
        if (path := shelf.model_path(folder)).exists():
            try:
                if (source := Source.load(path)).fingerprint == fingerprint:
                    return source
            except InputError as error:
                _log.warning("%s", error)
    return None


def _rebuilt(shelf: Shelf, op: Operator, fingerprint: str) -> Source | None:
    if not (groups := make_groups(op, read_runs(shelf.paths))):
        return None
    _log.info("Training the %s model for the %s: none covers its runs as they now are.", op.name, shelf.device.name)
    source = replace(fit(shelf.device, groups), fingerprint=fingerprint)
    try:
        source.save(shelf.model_path(user_models()))
    except InputError as error:
        _log.warning("the model is used but not kept: %s", error)
    return source
