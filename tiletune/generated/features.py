"""What any Triton kernel's launch and binary say of its work, in terms that are the same for all kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from space.device import Device
from space.knobs import Config
from tiletune.generated.tunable import LOOP_STAGES, OPTIONS

if TYPE_CHECKING:
    from tiletune.decorator.arguments import Arguments
    from tiletune.decorator.check.memory_access import Access

_MOST_RESIDENT, _REGISTERS = 32, 1 << 16  # programs and registers of one multiprocessor
_LARGEST_TILE = 1 << 20
_NO_TILES = (*OPTIONS, LOOP_STAGES, "num_ctas")


def work_of(access: Access, call: Arguments) -> dict[str, float]:
    """What all configs of a call have in common. A tensor counts whole, however much of it is touched."""
    sizes = [
        (label.partition("[")[0], tensor.numel() * tensor.element_size()) for label, tensor in call.tensors.items()
    ]
    largest = max(call.tensors.values(), key=lambda tensor: tensor.numel(), default=None)
    return {
        "bytes_read": sum(size for name, size in sizes if name in access.read),
        "bytes_written": sum(size for name, size in sizes if name in access.written),
        "element_bytes": 0 if largest is None else largest.element_size(),
        "dots": float(access.dots),
    }


def launch_features(
    work: Mapping[str, float],
    config: Config,
    grid: Sequence[int] | None,
    device: Device,
    binary: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """`binary` has the `registers`, `spills` and `shared_bytes`, which only compiling shows."""
    programs, warps = max(1, math.prod(grid or ())), max(1, _number(config, "num_warps", 4))
    threads, moved = warps * device.warp_size, work["bytes_read"] + work["bytes_written"]
    tile = math.prod(
        v for name, v in config.items() if type(v) is int and 0 < v <= _LARGEST_TILE and name not in _NO_TILES
    )
    resident = max(1, min(_MOST_RESIDENT, device.threads_per_unit // threads))
    found = {
        **work,
        "programs": programs,
        "warps": warps,
        "stages": _number(config, "num_stages", 3),
        "register_cap": _number(config, "maxnreg", 0),
        LOOP_STAGES: _number(config, LOOP_STAGES, 0),
        "tile": tile,
        "tile_per_thread": tile / threads,
        "bytes_per_program": moved / programs,
        "bytes_per_thread": moved / programs / threads,
        "waves": programs / (max(1, device.units) * resident),
    }
    if binary:
        by_registers = _REGISTERS // max(1, binary.get("registers", 0) * threads)
        fitting = max(1, int(min(resident, by_registers, device.shared_kb * 1024 // max(1, binary["shared_bytes"]))))
        found |= {**binary, "resident": fitting, "binary_waves": programs / (max(1, device.units) * fitting)}
    return {name: float(f"{value:.5g}") for name, value in found.items()}


def _number(config: Config, name: str, default: int) -> int:
    return value if type(value := config.get(name)) is int and value >= 0 else default
