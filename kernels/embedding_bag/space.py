"""embedding_bag without torch or Triton: its workloads, their configs, and the features of those."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from space.configs import Constraint, Space, per_config
from space.device import Device
from space.errors import InputError
from space.knobs import Config, Knob, Ordered, next_power_of_two, powers_of_two
from space.operator import Collected, Operator
from space.plan import Spec
from space.task import Work
from space.workload import TORCH_DTYPES, Field, Shape, Workload, dtype_bytes
from tiletune.kernels.embedding_bag.layout import BagCall, lanes_per_bag, vector_width
from tiletune.kernels.real_models import draw_count

FIELDS: tuple[Field, ...] = (
    Field("bags", 16384, "bags in a call"),
    Field("length", 32, "indices in a bag, on average", weight=1.5),
    Field("dim", 128, "the table's width"),
    Field("rows", 4_000_000, "the table's rows", weight=0.1),
    Field("dtype", "f32", "the table's type", ("f32", "f16", "bf16"), weight=0.7),
    Field("index", "i64", "the type of indices and offsets", ("i64", "i32"), weight=0.1),
    Field("mode", "sum", "how a bag is reduced", ("sum", "mean", "max"), weight=0.2),
    Field("input", "offsets", "1-D indices with offsets, or 2-D", ("offsets", "2d"), weight=0.2),
    Field("weighted", False, "with per_sample_weights", weight=0.3),
    Field("padding", False, "with padding_idx", weight=0.2),
    Field("lengths", "fixed", "equal bags, or exponential lengths", ("fixed", "ragged"), trait=True, evident="ragged"),
    Field("skew", "uniform", "how often each row is looked up", ("uniform", "zipf"), trait=True),
)

WORKLOADS: Mapping[str, Shape] = {
    "default": {},
    "half": {"dtype": "f16"},
    "short": {"bags": 65536, "length": 4},
    "small": {"bags": 2048},
    "ragged": {"bags": 4096, "length": 64, "lengths": "ragged"},
    "long": {"bags": 512, "length": 200, "dtype": "f16"},
    "long-ragged": {"bags": 1024, "length": 300, "dtype": "f16", "lengths": "ragged"},
    "dim32": {"dim": 32},
    "dim64": {"bags": 8192, "length": 20, "dim": 64, "dtype": "f16"},
    "dim100": {"bags": 8192, "dim": 100},
    "dim256": {"bags": 4096, "dim": 256, "dtype": "bf16"},
    "dim512": {"bags": 2048, "length": 16, "dim": 512, "rows": 1_000_000},
    "zipf": {"bags": 32768, "length": 16, "skew": "zipf"},
    "zipf-ragged": {"bags": 8192, "length": 50, "dtype": "f16", "lengths": "ragged", "skew": "zipf"},
    "one-hot": {"bags": 16384, "length": 1},
    "few": {"bags": 256, "length": 16},
    "few-long": {"bags": 128, "length": 100},
    "documents": {"bags": 64, "length": 2000, "dtype": "f16", "lengths": "ragged"},
    "mean-padded": {"bags": 4096, "length": 40, "mode": "mean", "input": "2d", "padding": True, "index": "i32"},
    "max": {"bags": 8192, "length": 8, "mode": "max"},
    "weighted": {"bags": 2048, "length": 100, "weighted": True, "lengths": "ragged"},
}


def work(workload: Workload) -> Work:
    """Every lookup counts as a read, also one that the cache serves."""
    shape = workload.shape
    if shape["weighted"] and shape["mode"] != "sum":
        raise InputError("weighted=true needs mode=sum, as in PyTorch.")
    if shape["input"] == "2d" and shape["lengths"] == "ragged":
        raise InputError("2-D input cannot be ragged. Use input=offsets.")
    bags, dim = workload.size("bags"), workload.size("dim")
    count = bags * workload.size("length")
    item, index = dtype_bytes(str(shape["dtype"])), dtype_bytes(str(shape["index"]))
    besides_table = count * (index + item * bool(shape["weighted"])) + bags * dim * item
    return Work(
        bytes=count * dim * item + besides_table,
        flops=count * dim,
        memory=workload.size("rows") * dim * item + besides_table + count * 32 + bags * dim * 32,  # and the reference
    )


_MOST_LOADS = 32  # per thread and step; more only spills, and compiles slowly
_MOST_SCRATCH = 256 << 20
_REGISTERS_PER_UNIT = 1 << 16


@dataclass(frozen=True)
class Geometry:
    """How a config divides a workload."""

    threads: int
    vector: int  # elements in one load
    tile: int  # rows of one bag that a program reads in one step
    loads: int  # that each thread has in flight
    tile_bytes: int
    programs: int
    scratch_bytes: int


def geometry(workload: Workload, device: Device, config: Config) -> Geometry:
    bags, dim, item = workload.size("bags"), workload.size("dim"), dtype_bytes(str(workload.shape["dtype"]))
    vector, block_d, per_program = vector_width(item, dim), int(config["BLOCK_D"]), int(config.get("BAGS", 1))
    threads = int(config["num_warps"]) * device.warp_size
    tile = int(config["UNROLL"]) * lanes_per_bag(config, vector, device.warp_size)
    if config["variant"] == "bags":
        groups, slots = -(-bags // per_program), 0
    elif config["variant"] == "split":
        groups = slots = bags * int(config["SPLITS"])
    else:
        groups = -(-bags * workload.size("length") // (tile * int(config["STEPS"])))
        slots = groups + bags
    elements = per_program * tile * block_d
    loads, programs = max(1, elements // (threads * vector)), groups * -(-dim // block_d)
    return Geometry(threads, vector, tile, loads, elements * item, programs, slots * dim * 4)


def space(workload: Workload, device: Device) -> Space:
    widest = min(next_power_of_two(workload.size("dim")), 512)
    knobs = [
        Knob("variant", ("bags", "split", "chunks")),
        Ordered("BAGS", powers_of_two(1, 32), when=("variant", ("bags",))),
        Ordered("SPLITS", (2, 3, 4, 6, 8, 16, 32), when=("variant", ("split",))),
        Ordered("STEPS", (1, 2, 3, 4, 6, 8, 12, 16), when=("variant", ("chunks",))),
        Ordered("BLOCK_D", powers_of_two(min(32, max(widest // 2, 1)), widest)),
        Ordered("UNROLL", powers_of_two(1, 32)),
        Knob("PREFETCH", (False, True)),
        Knob("STREAM", (False, True)),
        Ordered("num_warps", powers_of_two(1, 8)),
    ]
    if device.vendor == "nvidia":
        # At 0 the compiler chooses. It then saves registers by holding loads back until earlier ones are added.
        knobs.append(Ordered("maxnreg", (0, 64, 96, 128, 192)))
    if device.vendor == "amd":
        knobs.append(Ordered("waves_per_eu", (0, 1, 2, 4)))

    of = per_config(partial(geometry, workload, device))

    def feeds_splits(config: Config) -> bool:
        return "SPLITS" not in config or of(config).tile * int(config["SPLITS"]) <= 8 * workload.size("length")

    def fits_registers(config: Config) -> bool:
        limit = int(config.get("maxnreg", 0))
        return not limit or 24 + 5 * of(config).loads <= limit <= _REGISTERS_PER_UNIT // of(config).threads

    constraints = [
        Constraint(f"a thread may have at most {_MOST_LOADS} loads in flight", lambda c: of(c).loads <= _MOST_LOADS),
        Constraint("maxnreg must hold a thread's loads, and all threads must fit one unit's registers", fits_registers),
        Constraint("a bag of eight times the mean length must have a tile for each of the SPLITS", feeds_splits),
        Constraint(f"partial rows must fit {_MOST_SCRATCH >> 20} MB", lambda c: of(c).scratch_bytes <= _MOST_SCRATCH),
        Constraint("the grid must have fewer than 2^31 programs", lambda c: of(c).programs < 2**31),
    ]
    return Space(knobs, constraints)


def default(workload: Workload, device: Device) -> Config:
    """Whole bags if there are enough of them to fill the GPU, and else chunks."""
    bags, length = workload.size("bags"), workload.size("length")
    wish: Config = {"variant": "bags", "BAGS": 1, "BLOCK_D": 512, "UNROLL": min(length, 8), "num_warps": 1}
    if length >= 64 and bags < 16 * device.units:
        wish = {**wish, "variant": "chunks", "STEPS": 4}
    return space(workload, device).nearest_valid(wish)


_ROUND_TRIP_US = 0.7  # to memory and back; only the order of magnitude matters to a tree


def features(workload: Workload, device: Device, config: Config) -> dict[str, float]:
    shape, g = workload.shape, geometry(workload, device, config)
    bags, length, dim = workload.size("bags"), workload.size("length"), workload.size("dim")
    item, block_d, prefetch = dtype_bytes(str(shape["dtype"])), int(config["BLOCK_D"]), bool(config["PREFETCH"])
    per_program, splits, ragged = int(config.get("BAGS", 1)), int(config.get("SPLITS", 1)), shape["lengths"] == "ragged"
    units = device.units or 64

    # The largest of n exponential lengths is about ln(n) + 0.58 times their mean.
    typical = length * (math.log(per_program) + 0.58 if ragged and per_program > 1 else 1)
    longest = length * (math.log(bags) + 0.58 if ragged else 1)
    if config["variant"] == "chunks":
        crossings = g.tile * int(config["STEPS"]) / length
        steps = most_steps = max(int(config["STEPS"]), crossings) + 0.5 * min(crossings, 1)
        busy, fill = float(g.programs), int(config["STEPS"]) / steps
    else:
        tiles = typical / g.tile + 0.5 if ragged else math.ceil(typical / g.tile)
        steps, most_steps = max(1, tiles / splits), math.ceil(longest / (g.tile * splits))
        busy, fill = g.programs * min(1, tiles / splits), min(1, length / (max(1, tiles) * g.tile))
    fill *= dim / (math.ceil(dim / block_d) * block_d)

    wanted = 30 + g.loads * (2 + max(1, g.vector * item // 4) + 2 * prefetch) + 2 * g.vector
    limit = int(config.get("maxnreg", 0))
    registers = min(limit, 1.2 * wanted) if limit else 0.8 * wanted
    by_registers = 65536 // (registers * g.threads)
    resident = max(1, min(32, (device.threads_per_unit or 2048) // g.threads, by_registers))
    waves = busy / (resident * units)
    in_flight = min(resident, busy / units) * g.tile_bytes * fill
    moved = bags * length * dim * item
    floor_us = moved / ((device.bandwidth_gbs or 1000) * 1e3)
    trips = 1 if prefetch else 2
    return {
        "waves": waves,
        "last_wave_fill": waves / math.ceil(waves),
        "programs_per_unit": g.programs / units,
        "warps_per_unit": min(resident, busy / units) * g.threads / device.warp_size,
        "loads_per_thread": g.loads,
        "register_pressure": wanted / (limit or 255),
        "load_bytes": g.vector * item,
        "issued_loads_over_floor": busy * steps * g.loads * g.threads / units / (floor_us + 2),
        "programs_over_floor": g.programs / units / (floor_us + 2),
        "tile_bytes": g.tile_bytes,
        "tile_over_length": g.tile / length,
        "tile_fill": fill,
        "useful_bytes_per_program": moved / g.programs,
        "bytes_in_flight_over_need": in_flight * units / (moved / floor_us * _ROUND_TRIP_US),
        "segment_bytes": min(block_d, dim) * item,
        "warps_per_bag": g.threads / device.warp_size / per_program,
        "lanes": g.tile / int(config["UNROLL"]),
        "steps": steps,
        "longest_chain_over_floor": (1 + trips * most_steps) * _ROUND_TRIP_US / (floor_us + 2),
        "all_chains_over_floor": max(1, waves) * (1 + trips * steps) * _ROUND_TRIP_US / (floor_us + 2),
        "largest_program_share": most_steps * g.tile_bytes * units / moved,
        "scratch_share": g.scratch_bytes / moved,
        "floor_us": floor_us,
        "output_over_cache": bags * dim * item / ((device.cache_kb or 4096) * 1024),
        "table_over_cache": workload.size("rows") * dim * item / ((device.cache_kb or 4096) * 1024),
    }


def draw(rng: random.Random) -> Shape:
    sizes = {"bags": draw_count(rng, 32, 131072), "length": draw_count(rng, 1, 512)}
    sizes |= {"dim": rng.choice((16, 32, 64, 96, 128, 128, 256, 512)), "rows": draw_count(rng, 1000, 4_000_000)}
    data = {"lengths": rng.choice(("fixed", "ragged")), "skew": rng.choice(("uniform", "uniform", "zipf"))}
    return {**sizes, **data, "dtype": rng.choice(("f32", "f32", "f16", "bf16"))}


class EmbeddingBag(Operator):
    name = "embedding_bag"
    fields = FIELDS
    workloads = WORKLOADS
    vendors_in = ".vendor"
    hashed = "kernel.py", "layout.py"
    collected = Collected(first=2200, shared=600, alone=150, guided=130)
    free = ("weight", "indices", "offsets", "padding_idx")

    space = staticmethod(space)
    default = staticmethod(default)
    features = staticmethod(features)
    work = staticmethod(work)
    draw = staticmethod(draw)

    def planner(self, config: Config) -> str:
        return "plan_bags" if config.get("variant") == "bags" else "plan_pieces"

    def describe(self, workload: Workload) -> BagCall:
        shape, bags, length = workload.shape, workload.size("bags"), workload.size("length")
        dtype, index = TORCH_DTYPES[str(shape["dtype"])], TORCH_DTYPES[str(shape["index"])]
        flat = shape["input"] == "offsets"
        indices = Spec("indices", (bags * length,) if flat else (bags, length), index)
        return BagCall(
            weight=Spec("weight", (shape["rows"], shape["dim"]), dtype),
            indices=indices,
            offsets=Spec("offsets", (bags,), index) if flat else None,
            per_sample_weights=Spec("per_sample_weights", indices.shape, dtype) if shape["weighted"] else None,
            mode=str(shape["mode"]),
            include_last_offset=False,
            padding_idx=0 if shape["padding"] else None,
        )


OPERATOR = EmbeddingBag()
