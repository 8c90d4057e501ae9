"""What workers do with captured calls. Each task imports torch itself, so that the search need not."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from search.measure.compiler import fitting
from search.measure.gpu_tasks import Place, turn
from space.compat.triton_internals import resources_of, targeting
from space.device import INTERPRETER, Device
from space.knobs import Config, ConfigKey, config_key
from tiletune.generated.saved_call import SavedCall

if TYPE_CHECKING:
    from tiletune.decorator.measure.launch_timer import LaunchTimer
    from tiletune.generated.loaded_call import CallCode, LoadedCall

LAUNCHES = 20  # in which a winner must match the author's config, on each captured call
_COPIES = 6  # of a call's tensors, which checking it may take


@dataclass(frozen=True)
class Target:
    """The captured calls of one task, and where they run."""

    folders: tuple[Path, ...]
    place: Place
    device: Device


@dataclass
class _Held:
    calls: Sequence[LoadedCall]  # the first is the one that is timed
    timer: LaunchTimer
    numbers: dict[ConfigKey, int]
    best_us: float = math.inf

    def number(self, config: Config) -> int:
        return self.numbers.setdefault(config_key(config), len(self.numbers))


_held: dict[Target, _Held] = {}  # tasks take turns, and their tensors stay while half of the memory is free


def compile_config(target: Target, config: Config) -> tuple[Mapping[str, float], float]:
    """The binary lands in Triton's cache. Returns its resources, and the seconds that it took."""
    began, resources = time.perf_counter(), dict[str, float]()
    if target.device != INTERPRETER:
        code = _code(target.folders[0])
        with _variables(code.saved), targeting(target.device):
            resources = resources_of(fitting(code.bound(config)(warmup=True), target.device))
    return resources, round(time.perf_counter() - began, 2)


def load(target: Target) -> str | None:
    """Says why no generated config can be checked on these calls, if none can."""
    with _holding(target) as held:
        blank = held.calls[0].blank_output
        return blank and f"its {blank} had the same value throughout, in every captured call"


def measure(target: Target, config: Config) -> float:
    with _holding(target) as held:
        held.calls[0].check(config, 1)
        time_us = held.timer.measure(held.number(config), held.calls[0].launcher(config), timed=True)[1]
        if time_us < held.best_us:  # this takes far longer, and a finalist gets it anyway
            held.calls[0].check_tiles(config)
            held.best_us = time_us
        return time_us


def verify(target: Target, config: Config) -> None:
    with _holding(target) as held:
        held.calls[0].check_tiles(config)
        for call in held.calls:
            call.check(config, LAUNCHES)


def retime(target: Target, configs: Sequence[Config]) -> list[list[float]]:
    with _holding(target) as held:
        candidates = [(held.number(config), held.calls[0].launcher(config)) for config in configs]
        for number, candidate in candidates:  # a new worker has yet to load their binaries
            held.timer.measure(number, candidate, timed=False)
        return held.timer.retime(candidates)


def difference(target: Target, config: Config) -> float:
    with _holding(target) as held:
        return max(call.difference(config) for call in held.calls)


def release() -> None:
    import torch

    _held.clear()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def _holding(target: Target) -> Iterator[_Held]:
    with turn(target.place), _variables(_code(target.folders[0]).saved):
        if target not in _held:
            if not _has_room(target):
                release()
            _held[target] = _loaded(target)
        yield _held[target]


def _has_room(target: Target) -> bool:
    import torch

    if target.device == INTERPRETER:
        return False
    free, total = torch.cuda.mem_get_info()
    size = sum(storage["bytes"] for folder in target.folders for storage in _code(folder).saved.storages)
    return free - _COPIES * size > total / 2


def _loaded(target: Target) -> _Held:
    import torch
    import triton

    from tiletune.decorator.measure.launch_timer import LaunchTimer
    from tiletune.generated.loaded_call import LoadedCall

    index, interpret = target.place
    where = torch.device("cpu") if interpret else torch.device("cuda", index)
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=where))
    calls = [LoadedCall(SavedCall.read(folder), where) for folder in target.folders]
    calls.sort(key=lambda call: call.blank_output is not None)
    return _Held(calls, LaunchTimer(calls[0].buffers, {}, {}, target.device), {})


@lru_cache(maxsize=64)
def _code(folder: Path) -> CallCode:
    from tiletune.generated.loaded_call import CallCode

    return CallCode(SavedCall.read(folder))


@contextlib.contextmanager
def _variables(saved: SavedCall) -> Iterator[None]:
    """As the program had set them."""
    before = {name: os.environ.get(name) for name in saved.environment}
    os.environ.update(saved.environment)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
