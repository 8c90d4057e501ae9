"""embedding_backward without torch or Triton: its workloads, their configs, and the features of those."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from space.configs import Constraint, Space
from space.device import Device
from space.errors import InputError
from space.knobs import Config, Knob, Ordered, config_key, next_power_of_two, powers_of_two
from space.operator import Collected, Operator
from space.plan import Spec
from space.task import Work
from space.workload import TORCH_DTYPES, Field, Shape, Workload, dtype_bytes
from tiletune.kernels.embedding_backward.layout import (
    OPTIMIZERS,
    PER_LOOKUP,
    UPDATES,
    BackwardCall,
    can_add_atomically,
)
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

FIELDS: tuple[Field, ...] = (
    *LOOKUP_FIELDS,
    Field("update", "sgd", "an optimizer's step, or a gradient", UPDATES, weight=2.0),
    Field("deterministic", False, "under torch.use_deterministic_algorithms", weight=2.0),
)

_DLRM = {**DLRM, "rows": 500_000}  # checking a step holds a dozen copies of the tables
WORKLOADS: Mapping[str, Shape] = {
    "default": {},
    "adagrad": {"update": "adagrad"},
    "zipf": {"skew": "zipf"},
    "zipf-adagrad": {"skew": "zipf", "update": "adagrad"},
    "rowwise": {"update": "rowwise_adagrad"},
    "half": {"dtype": "f16", "update": "rowwise_adagrad"},
    "deterministic": {"deterministic": True},
    "small": {"bags": 2048, "update": "adagrad"},
    "dlrm": _DLRM,
    "dlrm-adagrad": {**_DLRM, "update": "adagrad"},
    "mean-padded": {"tables": 4, "bags": 4096, "lookups": 80, "dim": 64, "mode": "mean", "padding": True},
    "dense": {"bags": 4096, "rows": 200_000, "lengths": "ragged", "update": "dense"},
    "sparse": {"update": "sparse"},
    "weighted": {"bags": 4096, "update": "per_sample_weights"},
}
# One workload of each variant is searched.
_FOLLOWERS = {
    name: "default" if name in ("zipf", "dlrm", "mean-padded", "dense", "sparse", "weighted") else "adagrad"
    for name in WORKLOADS
    if name not in ("default", "adagrad")
}

_MOST_ELEMENTS = 32  # of a tile, for each thread; more only spills
# One row's atomics wait for each other. They outlast a sort once the row has this many lookups, and this share of all.
_CROWDED, _CROWDED_SHARE = 4096, 1 / 16


@lru_cache(maxsize=16)
def _distinct_rows(workload: Workload) -> float:
    """The expected number. Under Zipf's law, row k is drawn `common / k` times."""
    total = 0.0
    for length, rows in tables_of(workload):
        count = workload.size("bags") * length
        if workload.shape["skew"] == "zipf":
            common = min(count / math.log(rows + 1), rows)
            total += min(common * (1 + math.log(rows / common)), count)
        else:
            total += -rows * math.expm1(-count / rows)
    return total


@lru_cache(maxsize=16)
def _most_lookups_of_a_row(workload: Workload) -> float:
    zipf, bags = workload.shape["skew"] == "zipf", workload.size("bags")
    return max(bags * length / (math.log2(rows + 1) if zipf else rows) for length, rows in tables_of(workload))


def work(workload: Workload) -> Work:
    """A row that is looked up several times is read and written once."""
    shape, update = workload.shape, workload.shape["update"]
    tables, bags, lookups, dim = map(workload.size, ("tables", "bags", "lookups", "dim"))
    if update == "sparse" and shape["input"] == "joined" and tables > 1:
        raise InputError("update=sparse needs each feature's own indices. Use input=offsets.")
    if update == "per_sample_weights" and shape["weighted"]:
        raise InputError("the gradient of per_sample_weights does not read them. Leave out weighted=true.")
    if update in PER_LOOKUP and shape["deterministic"]:
        raise InputError(f"update={update} always gives the same bits. Leave out deterministic=true.")
    item, count = dtype_bytes(str(shape["dtype"])), bags * lookups
    given = lookup_bytes(workload) + bags * tables * dim * item
    row = dim * item + {"adagrad": 4 * dim, "rowwise_adagrad": 4}.get(str(update), 0)
    moved = count * row if update in PER_LOOKUP else 2 * int(_distinct_rows(workload)) * row
    elements = dim * (count if update == "sparse" else sum(rows for _, rows in tables_of(workload)))
    # Checking holds four copies of what is written, and its reference and tolerance twice.
    held = elements * item if update == "per_sample_weights" else elements * (1 + (update == "adagrad")) * 48
    return Work(given + moved, count * dim, held + given + count * dim * 32)


def _elements(workload: Workload, device: Device, config: Config) -> float:
    """Of a tile, for each thread."""
    return int(config["ROWS"]) * next_power_of_two(workload.size("dim")) / (int(config["num_warps"]) * device.warp_size)


def space(workload: Workload, device: Device) -> Space:
    shape, when_sorted = workload.shape, ("variant", ("sorted",))
    atomic = can_add_atomically(str(shape["update"]), str(shape["dtype"]), bool(shape["deterministic"]))
    variants = ("direct",) if shape["update"] in PER_LOOKUP else ("direct", "sorted") if atomic else ("sorted",)
    most_bits = min(max(workload.size("rows").bit_length(), 3), 9)
    knobs = [
        Knob("variant", variants),
        Ordered("ROWS", powers_of_two(1, 128)),
        Ordered("CHUNK", powers_of_two(32, 512), when=when_sorted),
        Ordered("BITS", tuple(range(min(most_bits, 6), most_bits + 1)), when=when_sorted),
        Ordered("TILE", (64, 128, 256), when=when_sorted),
        Knob("STREAM", (False, True), when=when_sorted),
        Ordered("num_warps", powers_of_two(1, 8)),
    ]

    def of(config: Config) -> float:
        return _elements(workload, device, config)

    return Space(
        knobs,
        [
            Constraint(f"a thread may hold at most {_MOST_ELEMENTS} elements", lambda c: of(c) <= _MOST_ELEMENTS),
            Constraint("a tile must have an element for each thread", lambda c: of(c) >= 1),
            Constraint("CHUNK must be at least ROWS", lambda c: int(c.get("CHUNK", 512)) >= int(c["ROWS"])),
            Constraint(
                "there may be at most two counters for each entry of a TILE",
                lambda c: 1 << int(c.get("BITS", 0)) <= 2 * int(c.get("TILE", 1)),
            ),
        ],
    )


def default(workload: Workload, device: Device) -> Config:
    """Atomics, where they are right and no row is crowded."""
    crowd, count = _most_lookups_of_a_row(workload), workload.size("bags") * workload.size("lookups")
    crowded = workload.shape["update"] not in PER_LOOKUP and crowd > _CROWDED + _CROWDED_SHARE * count
    return _by_rule(workload, device, "sorted" if crowded else "direct")


def _by_rule(workload: Workload, device: Device, variant: str) -> Config:
    """Four vectors for each thread, and the fewest passes of up to nine bits."""
    # A run's first program sums up to a chunk of lookups, and then a partial sum for each further chunk.
    chunk = 32 if 32 < _most_lookups_of_a_row(workload) <= 32 * 128 else 128
    dim, bits = next_power_of_two(workload.size("dim")), workload.size("rows").bit_length()
    warps = min(max(2, dim // 512), 8)
    wish: Config = {
        "variant": variant, "num_warps": warps, "CHUNK": chunk, "TILE": 256, "STREAM": True,
        "ROWS": max(1, warps * device.warp_size * 4 * math.gcd(4, workload.size("dim")) // dim),
        "BITS": math.ceil(bits / math.ceil(bits / 9)),
    }  # fmt: skip
    return space(workload, device).nearest_valid(wish)


def promising(workload: Workload, device: Device) -> Iterator[Config]:
    """The default, and each variant with one change to it. A small tile suits frequent rows."""
    own, rule = space(workload, device), default(workload, device)
    rows, warps = int(rule["ROWS"]), int(rule["num_warps"])
    half = max(1, rows // 2)
    changes: list[Config] = [
        {}, {"ROWS": half}, {"ROWS": half, "num_warps": max(1, warps // 2)}, {"num_warps": 2 * warps}, {"TILE": 128},
        {"STREAM": False},
    ]  # fmt: skip
    rules = rule, _by_rule(workload, device, "sorted")
    yield from {config_key(each): each for c in changes for r in rules if (each := own.closest({**r, **c}))}.values()


def features(workload: Workload, device: Device, config: Config) -> dict[str, float]:
    count, rows, moved = workload.size("bags") * workload.size("lookups"), int(config["ROWS"]), work(workload).bytes
    elements, is_sorted = _elements(workload, device, config), config["variant"] == "sorted"
    tiles = 1 + is_sorted * (2 + (workload.shape["update"] == "adagrad"))  # that a thread holds at once
    programs, threads = -(-count // rows), int(config["num_warps"]) * device.warp_size
    common = streaming_features(device, moved, programs, threads, 24 + 1.5 * elements * tiles, moved / programs, 3)
    crowd, chunk, tile = _most_lookups_of_a_row(workload), int(config.get("CHUNK", 1)), int(config.get("TILE", 1))
    passes = is_sorted * -(-workload.size("rows").bit_length() // int(config.get("BITS", 1)))
    return common | {
        "elements_per_thread": elements,
        "distinct_share": _distinct_rows(workload) / count,
        "passes": passes,
        "counters_per_lookup": passes * (1 << int(config.get("BITS", 0))) / tile,
        "sort_over_row": passes * (tile + 256) * count / moved,
        "launches_over_floor": (3 + is_sorted * 2 + 2 * passes) / (common["floor_us"] + 2),
        "longest_chain_over_floor": is_sorted * (min(crowd, chunk) + crowd / chunk) / rows / (common["floor_us"] + 2),
        "atomics_of_a_row_over_floor": (not is_sorted) * crowd / (common["floor_us"] + 2),
    }


class EmbeddingBackward(Operator):
    name = "embedding_backward"
    fields = FIELDS
    workloads = WORKLOADS
    writes = ("targets", "states")
    free = ("indices",)
    hashed = "../embedding_bags/kernel.py", "../embedding_collection/layout.py", "layout.py", "sort.py", "kernel.py"
    vendors_in = ".vendor"
    collected = Collected(first=12, shared=12, alone=12, guided=16)  # times differ little near the default
    followers = MappingProxyType(_FOLLOWERS)

    space = staticmethod(space)
    default = staticmethod(default)
    promising = staticmethod(promising)
    features = staticmethod(features)
    work = staticmethod(work)

    def draw(self, rng: random.Random) -> Shape:
        return {**draw_lookups(rng), "update": rng.choice((*OPTIMIZERS, *UPDATES))}

    def planner(self, config: Config) -> str:
        return "plan_direct" if config.get("variant") == "direct" else "plan_sorted"

    def describe(self, workload: Workload) -> BackwardCall:
        shape, bags, dim, dtype = workload.shape, workload.size("bags"), workload.size("dim"), workload.shape["dtype"]
        update, own, given = str(shape["update"]), tables_of(workload), described_bags(workload)
        tables = [(rows, dim) for _, rows in own]
        targets: dict[str, list[Any]] = {"sparse": [(bags * length, dim) for length, _ in own]}
        targets["per_sample_weights"] = [each.shape for each in given["indices"]]
        states: dict[str, list[Any]] = {"adagrad": tables, "rowwise_adagrad": [size[:1] for size in tables]}
        return BackwardCall(
            grad=Spec("grad", (bags, dim * len(own)), TORCH_DTYPES[str(dtype)]),
            targets=specs("targets", targets.get(update, tables), dtype),
            states=specs("states", states.get(update, []), "f32"),
            weights=specs("weights", tables if update == "per_sample_weights" else [], dtype),
            update=update,
            lr=Spec("lr", (1,), "float32") if update in OPTIMIZERS else None,
            seed=Spec("seed", (1,), "int64") if update in OPTIMIZERS and dtype != "f32" else None,
            deterministic=bool(shape["deterministic"]),
            **given,
        )


OPERATOR = EmbeddingBackward()
