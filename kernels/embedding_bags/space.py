"""embedding_bags without torch or Triton: its workloads, their configs, and the features of those."""

from __future__ import annotations

import bisect
import itertools
import math
import random
from collections.abc import Mapping
from functools import lru_cache

from space.configs import Constraint, Space
from space.device import Device
from space.errors import InputError
from space.knobs import Config, Knob, Ordered, next_power_of_two, powers_of_two
from space.operator import Operator
from space.plan import Spec
from space.task import Work
from space.workload import TORCH_DTYPES, Field, Shape, Workload, dtype_bytes
from tiletune.kernels.embedding_bag.layout import vector_width
from tiletune.kernels.embedding_bags.layout import TablesCall, both_lanes
from tiletune.kernels.occupancy import streaming_features
from tiletune.kernels.real_models import draw_count

FIELDS: tuple[Field, ...] = (
    Field("tables", 26, "tables in a call", weight=0.5),
    Field("bags", 2048, "bags of each table: the batch"),
    Field("lookups", 214, "the sum of the tables' mean bag lengths"),
    Field("longest", 100, "the largest of those lengths", weight=0.5),
    Field("dim", 128, "the widest table's width"),
    Field("rows", 4_000_000, "the largest table's rows", weight=0.1),
    Field("dtype", "f32", "the tables' type", ("f32", "f16", "bf16"), weight=0.7),
    Field("index", "i64", "the type of indices and offsets", ("i64", "i32"), weight=0.1),
    Field("mode", "sum", "how a bag is reduced", ("sum", "mean", "max"), weight=0.2),
    Field("input", "offsets", "1-D indices with offsets, or 2-D", ("offsets", "2d"), weight=0.2),
    Field("weighted", False, "with per_sample_weights", weight=0.3),
    Field("lengths", "fixed", "equal bags, or exponential lengths", ("fixed", "ragged"), trait=True, evident="ragged"),
)

WORKLOADS: Mapping[str, Shape] = {
    "default": {},
    "small": {"bags": 128},
    "ragged": {"bags": 512, "lengths": "ragged"},
    "one-hot": {"bags": 4096, "lookups": 26, "longest": 1},
    "large": {"bags": 8192},
    "half": {"bags": 1024, "dtype": "f16", "index": "i32"},
}

# Bag length and rows of each table of MLPerf's DLRM-DCNv2, from the longest on. None stands for 40 million rows.
_DLRM = (
    (100, None), (27, None), (10, 590152), (3, 12973), (1, 108), (1, 36), (3, None), (2, 39060), (1, 17295), (2, 7424),
    (6, 20265), (1, 3), (1, 7122), (1, 1543), (1, 63), (7, None), (3, 3067956), (8, 405282), (1, 10), (6, 2209),
    (9, 11938), (5, 155), (1, 4), (1, 976), (1, 14), (12, None),
)  # fmt: skip
_MOST_TABLES = 4096


@lru_cache(maxsize=64)
def tables_of(workload: Workload) -> tuple[tuple[int, int], ...]:
    """Each table's mean bag length and rows: DLRM's, stretched to the workload's totals."""
    tables, lookups, longest, rows = map(workload.size, ("tables", "lookups", "longest", "rows"))
    like = list(itertools.islice(itertools.cycle(_DLRM), min(tables, _MOST_TABLES)))

    def stretched(percent: int) -> list[int]:
        return [longest, *(min(longest, 1 + percent * (100 * length - 99) // 10_000) for length, _ in like[1:])]

    limits = range(min(10_000 * longest, 1 << 62))
    lengths = stretched(max(0, bisect.bisect_right(limits, lookups, key=lambda percent: sum(stretched(percent))) - 1))
    for at in range(len(lengths)):
        lengths[at] += max(0, min(longest - lengths[at], lookups - sum(lengths), 1))
    return tuple((length, min(size or rows, rows)) for length, (_, size) in zip(lengths, like, strict=True))


def work(workload: Workload) -> Work:
    """Every lookup counts as a read, also one that the cache serves."""
    shape = workload.shape
    tables, bags, lookups, longest, dim = map(workload.size, ("tables", "bags", "lookups", "longest", "dim"))
    if shape["weighted"] and shape["mode"] != "sum":
        raise InputError("weighted=true needs mode=sum, as in PyTorch.")
    if shape["input"] == "2d" and shape["lengths"] == "ragged":
        raise InputError("2-D input cannot be ragged. Use input=offsets.")
    if not longest + tables - 1 <= lookups <= tables * longest:
        span = f"{longest + tables - 1} to {tables * longest}"
        raise InputError(f"with tables={tables} and longest={longest}, lookups must be from {span}, not {lookups}.")
    item, index = dtype_bytes(str(shape["dtype"])), dtype_bytes(str(shape["index"]))
    count, results = bags * lookups, bags * tables * dim
    besides_tables = count * (index + item * bool(shape["weighted"])) + results * item
    held = sum(rows for _, rows in tables_of(workload)) * dim * item
    return Work(count * dim * item + besides_tables, count * dim, held + besides_tables + count * 32 + results * 48)


_MOST_LOADS = 16  # per thread and step; more only spills, and compiles slowly


def tiles(workload: Workload, device: Device, config: Config) -> tuple[int, int, int]:
    """The rows of one bag that a step reads if bags are long and if they are short, and a thread's most loads."""
    vector = vector_width(dtype_bytes(str(workload.shape["dtype"])), workload.size("dim"))
    long_lanes, short_lanes = both_lanes(config, vector, device.warp_size)
    long, short = long_lanes * int(config["LONG_UNROLL"]), short_lanes * int(config["SHORT_UNROLL"])
    elements = max(long, short * int(config["BAGS"])) * int(config["BLOCK_D"])
    return long, short, max(1, elements // (vector * int(config["num_warps"]) * device.warp_size))


def space(workload: Workload, device: Device) -> Space:
    widest = min(next_power_of_two(workload.size("dim")), 512)
    knobs = [
        Ordered("LONG", (2, 4, 8, 16, 64)),
        Ordered("BAGS", powers_of_two(1, 32)),
        Ordered("BLOCK_D", powers_of_two(max(min(widest // 2, 64), 1), widest)),
        Ordered("LONG_UNROLL", powers_of_two(2, 16)),
        Ordered("SHORT_UNROLL", powers_of_two(1, 4)),
        Knob("PREFETCH", (False, True)),
        Knob("STREAM", (False, True)),
        Ordered("num_warps", powers_of_two(1, 4)),
    ]
    if device.vendor == "nvidia":
        knobs.append(Ordered("maxnreg", (0, 64, 96, 128)))  # as for embedding_bag

    def loads(config: Config) -> int:
        return tiles(workload, device, config)[2]

    def fits_grid(config: Config) -> bool:
        return (
            min(workload.size("tables"), 48)
            * workload.size("bags")
            * -(-workload.size("dim") // int(config["BLOCK_D"]))
            < 2**31
        )

    return Space(
        knobs,
        [
            Constraint(f"a thread may have at most {_MOST_LOADS} loads in flight", lambda c: loads(c) <= _MOST_LOADS),
            Constraint(
                "maxnreg must hold a thread's loads", lambda c: 24 + 5 * loads(c) <= (int(c.get("maxnreg", 0)) or 255)
            ),
            Constraint("the grid must have fewer than 2^31 programs", fits_grid),
        ],
    )


def default(workload: Workload, device: Device) -> Config:
    """A warp for each long bag, or for four short ones."""
    wish = {"LONG": 8, "BAGS": 4, "BLOCK_D": 512, "LONG_UNROLL": 8, "SHORT_UNROLL": 2, "num_warps": 1}
    return space(workload, device).nearest_valid(wish)


def features(workload: Workload, device: Device, config: Config) -> dict[str, float]:
    (long, short, loads), bags, dim = tiles(workload, device, config), workload.size("bags"), workload.size("dim")
    item, per_program, limit = dtype_bytes(str(workload.shape["dtype"])), int(config["BAGS"]), config.get("maxnreg", 0)
    blocks, ragged = -(-dim // int(config["BLOCK_D"])), workload.shape["lengths"] == "ragged"
    programs = steps = most_steps = slots = in_long = 0.0
    for length, _ in tables_of(workload):
        tile, together = (long, 1) if length >= int(config["LONG"]) else (short, per_program)
        # The largest of n exponential lengths is about ln(n) + 0.58 times their mean.
        own = math.ceil(length * (math.log(together) + 1 if ragged else 1) / tile)
        most_steps = max(most_steps, math.ceil(length * (math.log(bags) + 0.58 if ragged else 1) / tile))
        groups = -(-bags // together) * blocks
        programs, steps, slots = programs + groups, steps + groups * own, slots + groups * own * tile * together
        in_long += length * (length >= int(config["LONG"]))
    read, wanted = bags * workload.size("lookups") * dim * item, 30 + loads * (6 + 2 * bool(config["PREFETCH"]))
    registers = min(int(limit), 1.2 * wanted) if limit else 0.8 * wanted
    threads, moved = int(config["num_warps"]) * device.warp_size, read + bags * workload.size("tables") * dim * item
    common = streaming_features(device, moved, programs, threads, registers, read / steps, steps / programs)
    return common | {
        "loads_per_thread": loads,
        "long_tile": long,
        "short_tile": short,
        "tile_fill": bags * workload.size("lookups") * blocks / slots,
        "long_share": in_long / workload.size("lookups"),
        "longest_chain_over_floor": most_steps * (1 if config["PREFETCH"] else 2) / (common["floor_us"] + 2),
    }


def draw(rng: random.Random) -> Shape:
    tables, longest = rng.choice((4, 8, 26, 26, 60)), rng.choice((1, 8, 30, 100))
    lookups = longest + tables - 1 + round(rng.uniform(0, 0.3) * (tables - 1) * (longest - 1))
    sizes = {"tables": tables, "bags": draw_count(rng, 32, 16384), "lookups": lookups, "longest": longest}
    sizes |= {"dim": rng.choice((32, 64, 128, 128)), "rows": draw_count(rng, 10_000, 1_000_000)}
    return {**sizes, "dtype": rng.choice(("f32", "f16")), "lengths": rng.choice(("fixed", "ragged"))}


class EmbeddingBags(Operator):
    name = "embedding_bags"
    fields = FIELDS
    workloads = WORKLOADS
    hashed = "../embedding_bag/kernel.py", "../embedding_bag/layout.py", "kernel.py", "layout.py"  # it runs that loop
    vendors_in = ".vendor"
    free = ("indices",)
    free_in_c = ("weights",)  # from Python, reading their sizes at each call would cost more than a new plan

    space = staticmethod(space)
    default = staticmethod(default)
    features = staticmethod(features)
    work = staticmethod(work)
    draw = staticmethod(draw)

    def describe(self, workload: Workload) -> TablesCall:
        shape, bags, tables = workload.shape, workload.size("bags"), tables_of(workload)
        dtype, index = TORCH_DTYPES[str(shape["dtype"])], TORCH_DTYPES[str(shape["index"])]
        flat = shape["input"] == "offsets"
        looked_up = [(bags * length,) if flat else (bags, length) for length, _ in tables]

        def specs(name: str, sizes: list, kind: str) -> list[Spec]:
            return [Spec(f"{name}[{at}]", size, kind) for at, size in enumerate(sizes)]

        return TablesCall(
            weights=specs("weights", [(rows, shape["dim"]) for _, rows in tables], dtype),
            indices=specs("indices", looked_up, index),
            offsets=specs("offsets", [(bags,)] * len(tables) if flat else [], index),
            per_sample_weights=specs("per_sample_weights", looked_up if shape["weighted"] else [], dtype),
            mode=str(shape["mode"]),
            include_last_offset=False,
        )


OPERATOR = EmbeddingBags()
