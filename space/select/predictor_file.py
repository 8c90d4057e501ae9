"""Where predictors are stored, and which of them serves a GPU."""

from __future__ import annotations

import gzip
import json
import logging
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import numpy as np

from space.device import Device
from space.errors import InputError
from space.formats.files import check_format, parse_json, read_bytes, take_values, write_atomically
from space.schedule import device_from_json
from space.select.network import Network
from space.select.predictor import HeldOut, Predictor
from space.select.trees import Trees
from space.task import Tunable
from space.workload import coordinates

FORMAT = 1
_log = logging.getLogger("tiletune")


def save_predictor(predictor: Predictor, path: Path) -> None:
    plain = ("columns", "configs", "shapes", "winners", "host_us", "held_out", "follows_default", "fingerprint")
    document = {"format": FORMAT, "op": predictor.op.name, "device": asdict(predictor.device)}
    document |= {name: getattr(predictor, name) for name in plain}
    document["kernel_hashes"] = sorted(predictor.kernel_hashes, key=str)
    document |= {name: [each.to_json() for each in getattr(predictor, name)] for name in ("time", "lead")}
    document["slowdown"] = predictor.slowdown.to_json()
    write_atomically(path, gzip.compress(json.dumps(document).encode(), mtime=0))


def load_predictor(op: Tunable, path: Path) -> Predictor:
    """Checks all of it, since a fault would otherwise show in some later call of the user's program."""
    try:
        document = parse_json(read_bytes(path, unpack=True), path)
        check_format(document, FORMAT, path)
        predictor = Predictor(
            op,
            device_from_json(document["device"]),
            tuple(document["columns"]),
            tuple(map(Network.from_json, document["time"])),
            Trees.from_json(document["slowdown"]),
            tuple(map(Network.from_json, document["lead"])),
            tuple(take_values({"config": each}, "config") for each in document["configs"]),
            tuple(take_values({"shape": each}, "shape") for each in document["shapes"]),
            tuple(map(tuple, document["winners"])),
            frozenset(document["kernel_hashes"]),
            (float(host_us[0]), float(host_us[1])) if (host_us := document["host_us"]) else None,
            tuple(HeldOut(*case) for case in document["held_out"]),
            document["follows_default"],
            document["fingerprint"],
            str(path),
        )
        if document["op"] == op.name and _is_consistent(predictor):
            return predictor
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        pass
    raise InputError(f"{path} is damaged, or is no predictor of {op.name} that this tiletune can read.")


def _is_consistent(predictor: Predictor) -> bool:
    points = [coordinates(predictor.op.fields, shape) for shape in predictor.shapes]
    places = (place for own in predictor.winners for place in own)
    models: list[Network | Trees] = [*predictor.time, predictor.slowdown, *predictor.lead]
    return (
        0 < len(points) == len(predictor.winners)
        and all(type(place) is int and 0 <= place < len(predictor.configs) for place in places)
        and all(type(name) is str for name in predictor.columns)
        and bool(predictor.time)
        and all(model.is_valid(len(predictor.columns)) for model in models)
        and bool(np.isfinite(predictor.held_out).all())
    )


def load_predictors(op: Tunable, paths: Iterable[Path]) -> list[Predictor]:
    """One that cannot be read costs a warning, since its runs are still there."""
    predictors = []
    for path in paths:
        try:
            predictors.append(load_predictor(op, path))
        except InputError as error:
            _log.warning("%s Delete it. `tiletune train` or `tiletune calibrate` makes a new one.", error)
    return predictors


def best_predictor(predictors: Iterable[Predictor], device: Device) -> Predictor | None:
    """That of the GPU most like `device`, and of those the one that has seen most shapes. The first wins a tie."""
    usable = (each for each in predictors if each.device.informs(device) and any(map(each.has_seen, each.configs)))
    return min(usable, key=lambda each: (device.unlikeness(each.device), -len(each.shapes)), default=None)
