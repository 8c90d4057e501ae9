"""scan without torch or Triton: its workloads, their configs, and the features of those."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from space.configs import Constraint, Space, per_config
from space.device import Device
from space.knobs import Config, Knob, Ordered, next_power_of_two, powers_of_two
from space.operator import Operator
from space.plan import Spec
from space.task import Work
from space.workload import TORCH_DTYPES, Field, Shape, Workload, dtype_bytes
from tiletune.kernels.occupancy import streaming_features
from tiletune.kernels.real_models import draw_count
from tiletune.kernels.scan.layout import ScanCall, chunk_length, result_type, scan_vector

FIELDS: tuple[Field, ...] = (
    Field("rows", 1, "the product of the sizes before the scanned one", weight=0.7),
    Field("length", 1 << 26, "the scanned size", weight=0.7),
    Field("inner", 1, "the product of the sizes after it", weight=1.5),
    Field("dtype", "f32", "the input's type", ("f32", "f16", "bf16", "i32", "i64"), weight=1.5),
    Field("mode", "sum", "what is kept running", ("sum", "prod", "max", "min"), weight=0.2),
    Field("deterministic", False, "under torch.use_deterministic_algorithms", weight=3.0),
)

WORKLOADS: Mapping[str, Shape] = {
    "default": {},
    "small": {"length": 1 << 22},
    "square": {"rows": 4096, "length": 4096},
    "few-long": {"rows": 64, "length": 131072},
    "short": {"rows": 131072, "length": 128},
    "columns": {"length": 4096, "inner": 4096},
    "vocabulary": {"rows": 256, "length": 50257, "dtype": "f16"},
    "offsets": {"length": 1 << 24, "dtype": "i32"},
    "max": {"rows": 32, "length": 2048, "inner": 512, "dtype": "bf16", "mode": "max"},
    "deterministic": {"length": 1 << 24, "deterministic": True},
}


def work(workload: Workload) -> Work:
    dtype = str(workload.shape["dtype"])
    widened = result_type(TORCH_DTYPES[dtype], str(workload.shape["mode"])) == "int64"
    count = workload.size("rows") * workload.size("length") * workload.size("inner")
    moved = count * (dtype_bytes(dtype) + (8 if widened else dtype_bytes(dtype)))
    return Work(bytes=moved, flops=count, memory=moved + count * 56)  # and the reference


_MOST_LOADS = 32  # per thread and tile; more compiles slowly
_MOST_SCRATCH = 256 << 20


@dataclass(frozen=True)
class Geometry:
    """How a config divides a workload."""

    threads: int
    vector: int  # elements in one load
    tile: int  # elements
    registers: int  # that a thread needs for its part of the tiles that it holds
    steps: int  # tiles that a program takes
    splits: int  # programs along a line
    programs: int


def geometry(workload: Workload, device: Device, config: Config) -> Geometry:
    rows, length, inner = (workload.size(name) for name in ("rows", "length", "inner"))
    dtype, block, lines = str(workload.shape["dtype"]), int(config["BLOCK"]), int(config.get("LINES", 1))
    threads, item, lookback = int(config["num_warps"]) * device.warp_size, dtype_bytes(dtype), "LOOK" in config
    chunk = block if lookback else chunk_length(length, config)
    held = (8 if dtype[0] == "i" else 4) + (item if config.get("PREFETCH") else 0)
    splits, tile = -(-length // chunk), block * lines
    vector = min(16 // item if lookback else scan_vector(item, length, inner), block if inner == 1 else lines)
    programs = -(-rows * inner // lines) * splits
    return Geometry(threads, vector, tile, tile * held // (4 * threads), chunk // block, splits, programs)


def space(workload: Workload, device: Device) -> Space:
    shape, length, inner = workload.shape, workload.size("length"), workload.size("inner")
    lines, item = workload.size("rows") * inner, dtype_bytes(str(shape["dtype"]))
    ordered = shape["deterministic"] and str(shape["dtype"])[0] != "i" and shape["mode"] in ("sum", "prod")
    walks = ("rows" if inner == 1 else "strided", "passes")
    variants = walks if inner > 1 or ordered else (*walks, "lookback")
    longest, widest = min(next_power_of_two(length), 32768), min(next_power_of_two(lines), 512)
    if inner == 1:
        blocks, across = powers_of_two(min(max(longest // 4, 1), 256), longest), powers_of_two(1, widest)
    else:
        blocks = powers_of_two(min(longest, 4), min(longest, 2048))
        across = powers_of_two(min(next_power_of_two(inner), 32 // item), widest)
    knobs = [
        Knob("variant", variants),
        Ordered("BLOCK", blocks),
        Ordered("LINES", across, when=("variant", walks)),
        Ordered("SPLITS", powers_of_two(2, 4096), when=("variant", ("passes",))),
        Ordered("LOOK", (1, 2), when=("variant", ("lookback",))),
        Knob("STREAM_OUT", (False, True), when=("variant", ("lookback",))),
        Knob("PREFETCH", (False, True), when=("variant", walks)),
        Knob("STREAM", (False, True)),
        Ordered("num_warps", powers_of_two(1, 1024 // device.warp_size)),
    ]
    if device.vendor == "nvidia":
        # Tiles wait in registers for their predecessors, so speed follows how many fit. 168 lets 12 warps in, not 10.
        knobs.append(Ordered("maxnreg", (0, 96, 168), when=("variant", ("lookback",))))

    of = per_config(partial(geometry, workload, device))

    def fits_registers(config: Config) -> bool:
        g = of(config)
        return g.registers <= min(128, 32768 // g.threads) and g.tile <= _MOST_LOADS * g.vector * g.threads

    def keeps_to_maxnreg(config: Config) -> bool:
        g, most = of(config), int(config.get("maxnreg", 0))
        return not most or g.registers + 24 <= most <= min(2 * g.registers + 48, 65536 // g.threads)

    def feeds_threads(config: Config) -> bool:
        g = of(config)
        return config["num_warps"] == 1 or g.tile >= g.threads * g.vector

    def whole_vectors(config: Config) -> bool:
        return "LOOK" not in config or int(config["BLOCK"]) >= scan_vector(item, length, 1)

    def splits_used(config: Config) -> bool:
        return int(config.get("SPLITS", 2)) <= max(2, 2 * length // int(config["BLOCK"]) - 1)

    def fills_gpu(config: Config) -> bool:
        """A walk of few programs can take a thousand times as long as the best config."""
        g = of(config)
        return g.steps <= 64 or g.programs >= min(device.units // 4, 4096)

    return Space(
        knobs,
        [
            Constraint(f"a thread's part of a tile must fit its registers, in {_MOST_LOADS} loads", fits_registers),
            Constraint("a tile must have a load for every thread", feeds_threads),
            Constraint("a look-back tile must hold a whole vector", whole_vectors),
            Constraint("most of the SPLITS must get a tile", splits_used),
            Constraint("a walk of over 64 tiles needs programs for a quarter of the GPU", fills_gpu),
            Constraint("maxnreg must hold a thread's part of a tile, and all threads must fit", keeps_to_maxnreg),
            Constraint(
                f"partial totals must fit {_MOST_SCRATCH >> 20} MB",
                lambda c: c["variant"] == walks[0] or of(c).splits * lines * 16 <= _MOST_SCRATCH,
            ),
            Constraint("the grid must have fewer than 2^30 programs", lambda c: of(c).programs < 2**30),
        ],
    )


def default(workload: Workload, device: Device) -> Config:
    """Walk whole lines if there are enough of them to fill the GPU, or if they are short."""
    length, inner, valid = workload.size("length"), workload.size("inner"), space(workload, device)
    if inner == 1:
        block = min(next_power_of_two(length), 2048)
        across, variant = max(1, 1024 // block), "rows"
    else:
        across, variant = min(next_power_of_two(inner), 64), "strided"
        block = min(next_power_of_two(length), 2048 // across)
        across = max(across, 512 // block)  # short lines still fill a tile
    programs = -(-workload.size("rows") * inner // across)
    if programs < 2 * device.units and length > 4 * block:
        variant = str(valid.knobs[0].values[-1])
    if variant == "lookback":  # one warp with as large a tile as it can hold
        whole = str(workload.shape["dtype"]).startswith("i")
        return valid.nearest_valid(
            {"variant": variant, "BLOCK": 2048 if whole else 4096, "num_warps": 1, "maxnreg": 168}
        )
    splits = min(8 * device.units // programs, length // block)
    return valid.nearest_valid({"variant": variant, "BLOCK": block, "LINES": across, "SPLITS": splits, "num_warps": 4})


def features(workload: Workload, device: Device, config: Config) -> dict[str, float]:
    g, item, inner = (
        geometry(workload, device, config),
        dtype_bytes(str(workload.shape["dtype"])),
        workload.size("inner"),
    )
    fill = work(workload).flops / (g.programs * g.steps * g.tile)
    contiguous = int(config["BLOCK"]) if inner == 1 else min(int(config["LINES"]), inner)
    window = int(config.get("LOOK", 0)) * g.threads
    in_flight = g.tile * item * fill * (2 if config.get("PREFETCH") and g.steps > 1 else 1)
    common = streaming_features(
        device, work(workload).bytes, g.programs, g.threads, 24 + g.registers, in_flight, g.steps
    )
    return common | {
        "loads_per_thread": g.tile / (g.threads * g.vector),
        "load_bytes": g.vector * item,
        "tile_bytes": g.tile * item,
        "tile_fill": fill,
        "segment_bytes": contiguous * item,
        "splits": g.splits,
        "elements_per_thread": g.tile / g.threads,
        "programs_over_floor": g.programs / (device.units or 64) / (common["floor_us"] + 2),
        "totals_over_tile": g.splits / (g.steps * int(config["BLOCK"])) if config["variant"] == "passes" else 0,
        "window_bytes": window * g.tile * item,
        "warps_along_line": g.threads / device.warp_size / int(config.get("LINES", 1)),
    }


def draw(rng: random.Random) -> Shape:
    """From one long line to many short ones, along the last size or an earlier one."""
    count = draw_count(rng, 1 << 12, 1 << 27)
    length = rng.choice((count, draw_count(rng, 8, count), draw_count(rng, 8, min(count, 1 << 18))))
    inner = draw_count(rng, 1, max(1, count // length)) if rng.random() < 0.3 else 1
    sizes = {"rows": max(1, count // (length * inner)), "length": length, "inner": inner}
    return {**sizes, "dtype": rng.choice(("f32", "f32", "f16", "bf16", "i32", "i64"))}


class Scan(Operator):
    name = "scan"
    fields = FIELDS
    workloads = WORKLOADS
    aliases = ("cumsum",)
    vendors_in = ".vendor"
    hashed = "kernel.py", "layout.py"

    space = staticmethod(space)
    default = staticmethod(default)
    features = staticmethod(features)
    work = staticmethod(work)
    draw = staticmethod(draw)

    def planner(self, config: Config) -> str:
        return "plan_lookback" if config.get("variant") == "lookback" else "plan_walk"

    def describe(self, workload: Workload) -> ScanCall:
        shape = workload.shape
        # With a last size of 1, PyTorch as a rival would take its slower kernel for outer dimensions.
        sizes = (shape["rows"], shape["length"], shape["inner"])[: 2 if shape["inner"] == 1 else 3]
        source = Spec("input", sizes, TORCH_DTYPES[str(shape["dtype"])])
        return ScanCall(source, 1, str(shape["mode"]), bool(shape["deterministic"]))


OPERATOR = Scan()
