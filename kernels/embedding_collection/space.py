"""embedding_collection without torch or Triton: its workloads, their configs, and the features of those."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from types import MappingProxyType

from space.configs import Constraint, Space
from space.device import Device
from space.knobs import Config, Knob, Ordered, Value, config_key, next_power_of_two, powers_of_two
from space.operator import Collected, Operator
from space.task import Work
from space.workload import Shape, Workload, dtype_bytes
from tiletune.kernels.embedding_bag.layout import lanes_per_bag, vector_width
from tiletune.kernels.embedding_collection.layout import CollectionCall
from tiletune.kernels.embedding_collection.workloads import (
    DLRM,
    LOOKUP_FIELDS,
    described_bags,
    draw_lookups,
    lookup_bytes,
    specs,
    tables_of,
)
from tiletune.kernels.occupancy import streaming_features

FIELDS = LOOKUP_FIELDS
WORKLOADS: Mapping[str, Shape] = {
    "default": {},
    "zipf": {"bags": 32768, "lookups": 16, "skew": "zipf"},
    "dlrm": DLRM,
    "dlrm-half": {**DLRM, "bags": 512, "dtype": "f16", "index": "i32", "lengths": "ragged"},
    "one-hot": {**DLRM, "bags": 4096, "lookups": 26},
    "mean-padded": {"tables": 4, "bags": 4096, "lookups": 80, "dim": 64, "mode": "mean", "padding": True},
}

_SHARED = "../embedding_bag/kernel.py", "../embedding_bag/layout.py", "../embedding_bags/kernel.py"
_MOST_LOADS = 16  # per thread and step; more only spills, and compiles slowly
_PROGRAMS_PER_UNIT = 48  # that keep a multiprocessor busy for a few rounds


def work(workload: Workload) -> Work:
    """Every lookup counts as a read, also one that the cache serves."""
    tables, bags, lookups, dim = map(workload.size, ("tables", "bags", "lookups", "dim"))
    item, count, results = dtype_bytes(str(workload.shape["dtype"])), bags * lookups, bags * tables * dim
    besides_tables = lookup_bytes(workload) + results * item
    held = sum(rows for _, rows in tables_of(workload)) * dim * item
    return Work(count * dim * item + besides_tables, count * dim, held + besides_tables + count * 32 + results * 48)


def tile_of(workload: Workload, device: Device, config: Config) -> tuple[int, int]:
    """The rows of one bag that a step reads, and the loads of a thread in it."""
    vector = vector_width(dtype_bytes(str(workload.shape["dtype"])), workload.size("dim"))
    tile = lanes_per_bag(config, vector, device.warp_size) * int(config["UNROLL"])
    elements = tile * int(config["BAGS"]) * int(config["BLOCK_D"])
    return tile, max(1, elements // (vector * int(config["num_warps"]) * device.warp_size))


def _programs(workload: Workload, config: Config) -> int:
    """For each feature."""
    return -(-workload.size("bags") // int(config["BAGS"])) * -(-workload.size("dim") // int(config["BLOCK_D"]))


def space(workload: Workload, device: Device) -> Space:
    widest = min(next_power_of_two(workload.size("dim")), 512)
    knobs = [
        Ordered("BAGS", powers_of_two(1, 32)),
        Ordered("BLOCK_D", powers_of_two(max(min(widest // 2, 64), 1), widest)),
        Ordered("UNROLL", powers_of_two(1, 16)),
        Knob("PREFETCH", (False, True)),
        Knob("STREAM", (False, True)),
        Ordered("num_warps", powers_of_two(1, 4)),
    ]
    if device.vendor == "nvidia":
        knobs.append(Ordered("maxnreg", (0, 64, 96, 128, 192)))  # as for embedding_bag

    def loads(config: Config) -> int:
        return tile_of(workload, device, config)[1]

    def fits_registers(config: Config) -> bool:
        return 24 + 5 * loads(config) <= (int(config.get("maxnreg", 0)) or 255)

    return Space(
        knobs,
        [
            Constraint(f"a thread may have at most {_MOST_LOADS} loads in flight", lambda c: loads(c) <= _MOST_LOADS),
            Constraint("maxnreg must hold a thread's loads", fits_registers),
            Constraint("the grid must have fewer than 2^31 programs", lambda c: 32 * _programs(workload, c) < 2**31),
        ],
    )


def default(workload: Workload, device: Device) -> Config:
    """A warp has eight loads in flight for each thread: from one bag, or from several if all are short.

    Where a few features have long bags and the rest short ones, most programs would do little but find their feature.
    So each takes several bags, if that leaves enough programs, and has sixteen loads in flight for the long ones.
    """
    tables, longest = workload.size("tables"), tables_of(workload)[0][0]
    row_bytes = next_power_of_two(workload.size("dim")) * dtype_bytes(str(workload.shape["dtype"]))
    side_by_side, wish = max(1, 512 // row_bytes), dict[str, Value](BLOCK_D=512, num_warps=1)
    if longest * tables > 4 * workload.size("lookups"):
        spare = workload.size("bags") * tables / (side_by_side * (device.units or 64) * _PROGRAMS_PER_UNIT)
        bags = 4 if spare >= 4 else 2 if spare >= 2 else 1
        wish |= {"BAGS": bags * side_by_side, "UNROLL": _MOST_LOADS // bags, "PREFETCH": True, "maxnreg": 0}
    else:
        length = next_power_of_two(longest)
        wish |= {"BAGS": max(1, 8 * side_by_side // length), "UNROLL": min(length, 8), "maxnreg": 96}
    return space(workload, device).nearest_valid(wish)


def promising(workload: Workload, device: Device) -> Iterator[Config]:
    """The default, and single warps with eight or sixteen loads in flight, as the winners of embedding_bag are."""
    own, rule = space(workload, device), dict(default(workload, device))
    whole = int(rule["BLOCK_D"])
    tiles = (1, 16, whole // 2), (1, 16, whole), (2, 8, whole), (4, 4, whole), (2, 4, whole), (4, 8, whole // 2)
    wishes = [rule, rule | {"STREAM": True}]
    for ahead, (bags, unroll, block) in itertools.product((bool(rule["PREFETCH"]), not rule["PREFETCH"]), tiles):
        tile = {"BAGS": bags, "UNROLL": unroll, "BLOCK_D": max(1, block), "PREFETCH": ahead}
        wishes.append(rule | tile | {"STREAM": bags == 1, "maxnreg": 192})
    yield from {config_key(each): each for each in filter(None, map(own.closest, wishes))}.values()


def features(workload: Workload, device: Device, config: Config) -> dict[str, float]:
    (tile, loads), (tables, bags, lookups, dim) = (
        tile_of(workload, device, config),
        map(workload.size, ("tables", "bags", "lookups", "dim")),
    )
    item, together, limit = dtype_bytes(str(workload.shape["dtype"])), int(config["BAGS"]), config.get("maxnreg", 0)
    # The largest of n exponential lengths is about ln(n) + 1 times their mean.
    stretch = math.log(together) + 1 if workload.shape["lengths"] == "ragged" else 1
    steps = [math.ceil(length * stretch / tile) for length, _ in tables_of(workload)]
    read, wanted = bags * lookups * dim * item, 30 + loads * (6 + 2 * bool(config["PREFETCH"]))
    registers, programs = min(int(limit), 1.2 * wanted) if limit else 0.8 * wanted, _programs(workload, config)
    common = streaming_features(
        device, read + bags * tables * dim * item, programs * len(steps), int(config["num_warps"]) * device.warp_size,
        registers, read / (programs * sum(steps)), sum(steps) / len(steps),
    )  # fmt: skip
    return common | {
        "loads_per_thread": loads,
        "tile_fill": lookups / (sum(steps) * tile),
        "longest_chain_over_floor": max(steps) * (1 if config["PREFETCH"] else 2) / (common["floor_us"] + 2),
    }


class EmbeddingCollection(Operator):
    name = "embedding_collection"
    fields = FIELDS
    workloads = WORKLOADS
    hashed = (*_SHARED, "kernel.py", "layout.py")
    vendors_in = ".vendor"
    free = ("indices",)
    collected = Collected(first=8, shared=8, alone=8, guided=16)  # `promising` has the configs that are worth timing
    followers = MappingProxyType({"zipf": "default", "mean-padded": "default", "dlrm-half": "dlrm", "one-hot": "dlrm"})

    space = staticmethod(space)
    default = staticmethod(default)
    promising = staticmethod(promising)
    features = staticmethod(features)
    work = staticmethod(work)
    draw = staticmethod(draw_lookups)

    def describe(self, workload: Workload) -> CollectionCall:
        sizes = [(rows, workload.size("dim")) for _, rows in tables_of(workload)]
        return CollectionCall(specs("weights", sizes, workload.shape["dtype"]), **described_bags(workload))


OPERATOR = EmbeddingCollection()
