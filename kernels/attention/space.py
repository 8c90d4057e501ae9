"""attention without torch or Triton: its workloads, their configs, and the features of those."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from space.configs import Constraint, Space, per_config
from space.device import Device
from space.errors import InputError
from space.knobs import Config, Ordered, next_power_of_two, powers_of_two
from space.operator import Collected, Operator
from space.plan import Plan, Spec, cdiv, with_least_shared
from space.select.nearest import CLOSE
from space.task import Work
from space.workload import TORCH_DTYPES, Field, Shape, Workload, dtype_bytes
from tiletune.kernels.occupancy import streaming_features
from tiletune.kernels.real_models import draw_count, draw_transformer

MOST_QUERIES, MOST_WIDTH = 16, 256
_MOST_SPLITS = 64

FIELDS: tuple[Field, ...] = (
    Field("batch", 1, "sequences"),
    Field("heads", 32, "of the queries", weight=0.2),
    Field("key_heads", 8, "of the keys and values"),
    Field("queries", 1, f"in each sequence, up to {MOST_QUERIES}", weight=0.4),
    Field("keys", 1024, "in each sequence, hidden ones too"),
    Field("width", 64, f"of a head, up to {MOST_WIDTH}"),
    Field("dtype", "bf16", "the type of queries, keys and values", ("bf16", "f16", "f32"), weight=0.1, unlike="f32"),
    Field("mask", "bool", "its kind", ("bool", "additive", "none"), weight=0.3),
    Field("causal", False, "with is_causal", weight=2.0),
    Field("shown", 26, "the percentage of the keys that a mask shows", trait=True, minor=True),
)

WORKLOADS: Mapping[str, Shape] = {
    "default": {},
    "full": {"shown": 100},
    "batch": {"batch": 16, "shown": 50},
    "wide": {"width": 128, "shown": 50},
    "long": {"keys": 8192, "width": 128, "shown": 100},
    "serving": {"batch": 32, "keys": 4096, "width": 128, "shown": 100},
}


class AttentionCall(NamedTuple):
    """Each tensor's last stride is 1. The result is contiguous, with the query's sizes."""

    query: Any  # [batch, heads, queries, width]
    key: Any  # [batch, key heads, keys, width]
    value: Any  # as the key
    mask: Any  # None, or [batch or 1, heads or 1, queries or 1, keys]
    scale: float
    causal: bool


class NewToken(NamedTuple):
    """What cached_attention adds to a call."""

    key: Any = None
    value: Any = None
    position: Any = None
    cos: Any = None
    sin: Any = None


class Tile(NamedTuple):
    """How the queries of the heads that share a key head are laid out, in powers of two."""

    queries: int  # rows for each head
    rows: int
    columns: int
    per_key_head: int


def tile_of(group: int, queries: int, width: int, itemsize: int) -> Tile:
    queries, columns = next_power_of_two(queries), max(16, next_power_of_two(width))
    rows = max(16, min(next_power_of_two(group * queries), 64, 16384 // (columns * itemsize)))
    return Tile(queries, rows, columns, cdiv(group * queries, rows))


def shown_keys(workload: Workload) -> int:
    """How many of the first keys the last query sees."""
    keys = workload.size("keys")
    if workload.shape["causal"]:
        return min(keys, workload.size("queries"))
    return keys if workload.shape["mask"] == "none" else cdiv(keys * workload.size("shown"), 100)


@lru_cache(maxsize=8)
def work(workload: Workload) -> Work:
    batch, heads, key_heads, queries, keys, width = (workload.size(field.name) for field in FIELDS[:6])
    if heads % key_heads:
        raise InputError(f"heads must be a multiple of key_heads, and {heads} is not one of {key_heads}.")
    for name, most in (("queries", MOST_QUERIES), ("width", MOST_WIDTH), ("shown", 100)):
        if workload.size(name) > most:
            raise InputError(f"{name} must be at most {most}, not {workload.size(name)}.")
    if workload.shape["causal"] and workload.shape["mask"] != "none":
        raise InputError("causal=true needs mask=none.")
    rows, shown, item = batch * heads * queries, shown_keys(workload), dtype_bytes(str(workload.shape["dtype"]))
    moved = 2 * (rows + batch * key_heads * shown) * width * item
    held = 2 * (rows + batch * key_heads * keys) * width
    return Work(moved, 4 * rows * shown * width, held * (item + 16) + rows * keys * 32)  # and the reference


class Geometry(NamedTuple):
    """How a config divides a workload, and what a program needs."""

    tiles: int  # of queries, in the whole call
    threads: int
    block_bytes: int  # of keys and values
    shared: int  # bytes, at most
    sums: int  # that a thread holds: of values, of weights, and a block's scores


@lru_cache(maxsize=8)
def _tile(workload: Workload) -> Tile:
    group, item = cdiv(workload.size("heads"), workload.size("key_heads")), dtype_bytes(str(workload.shape["dtype"]))
    return tile_of(group, workload.size("queries"), workload.size("width"), item)


def geometry(workload: Workload, device: Device, config: Config) -> Geometry:
    tile, item, block = _tile(workload), dtype_bytes(str(workload.shape["dtype"])), int(config["BLOCK"])
    threads, block_bytes = int(config["num_warps"]) * device.warp_size, 2 * block * tile.columns * item
    # Hopper multiplies 64 rows straight from shared memory, which holds one more stage. f32 is split in two there.
    buffers = max(1, int(config["num_stages"]) + (-1 if tile.rows < 64 else item // 4))
    shared = buffers * block_bytes + tile.rows * (tile.columns * item + block * 4) * (item // 2)
    tiles = workload.size("batch") * workload.size("key_heads") * tile.per_key_head
    return Geometry(tiles, threads, block_bytes, shared, tile.rows * (tile.columns + 2 * block) * item // (2 * threads))


def _look(workload: Workload, block: int, splits: int) -> int:
    """It follows from the number of keys, which a plan may not know. So it is a knob."""
    return 16 if workload.shape["mask"] != "none" and workload.size("keys") > 4 * block * splits else 4


def space(workload: Workload, device: Device) -> Space:
    keys, row_bytes = workload.size("keys"), _tile(workload).columns * dtype_bytes(str(workload.shape["dtype"]))
    longest = max(16, min(next_power_of_two(keys), 256, 32768 // row_bytes))
    stages = (1, 2) if device.vendor == "amd" else (2, 3, 4)
    knobs = [
        Ordered("BLOCK", powers_of_two(max(16, min(longest // 4, device.shared_kb * 128 // row_bytes)), longest)),
        Ordered("SPLITS", powers_of_two(1, _MOST_SPLITS)),
        Ordered("LOOK", (4, 16)),  # a block has a bit in each half of a word
        Ordered("num_stages", stages),
        Ordered("num_warps", (2, 4, 8)),
    ]

    of = per_config(partial(geometry, workload, device))

    def splits_pay(config: Config) -> bool:
        splits, blocks = int(config["SPLITS"]), cdiv(keys, int(config["BLOCK"]))
        return splits == 1 or (splits <= blocks and splits * of(config).tiles <= 8 * (device.units or 64))

    def looks_far_enough(config: Config) -> bool:
        return config["LOOK"] == _look(workload, int(config["BLOCK"]), int(config["SPLITS"]))

    def shares_evenly(config: Config) -> bool:
        g = of(config)
        return g.block_bytes <= 256 * g.threads and (config["num_warps"] != 8 or g.block_bytes >= 128 * g.threads)

    def is_least(config: Config) -> bool:
        """It is always offered, since the estimates are on the safe side."""
        return (config["BLOCK"], config["num_stages"], config["num_warps"]) == (knobs[0].values[0], stages[0], 4)

    return Space(
        knobs,
        [
            Constraint("every split must get a block, and a multiprocessor at most 8 programs", splits_pay),
            Constraint("LOOK is 16 just where a program has over 4 blocks and a mask", looks_far_enough),
            Constraint("a thread loads at most 256 bytes of a block, and with 8 warps at least 128", shares_evenly),
            Constraint("a thread's sums must fit its registers", lambda c: is_least(c) or of(c).sums <= 128),
            Constraint(
                "the stages must fit shared memory", lambda c: is_least(c) or of(c).shared <= device.shared_kb * 1024
            ),
        ],
    )


def _near(workload: Workload, device: Device, block: int, splits: int, stages: int, warps: int) -> Config:
    wish = {"BLOCK": block, "SPLITS": splits, "LOOK": _look(workload, block, splits)}
    return space(workload, device).nearest_valid(wish | {"num_stages": stages, "num_warps": warps})


def default(workload: Workload, device: Device) -> Config:
    """Enough splits for two programs on each multiprocessor, unless a second launch would take longer than it saves."""
    keys, units = workload.size("keys"), device.units or 64
    g = geometry(workload, device, {"BLOCK": 1, "num_warps": 4, "num_stages": 2})
    block = min(max(32768 // g.block_bytes, 16), 128)
    splits = min(next_power_of_two(2 * units // g.tiles + 1) // 2, cdiv(keys, 64))
    if keys * g.block_bytes <= 96 << 10 or workload.shape["causal"] or g.tiles > 0.7 * units:
        splits = 1
    elif cdiv(keys, block) < splits:
        block //= 2
    steps = cdiv(keys, block * splits)
    stages = 2 if steps == 1 else 3 if g.tiles * splits > units else 4
    return _near(workload, device, block, splits, stages, 8 if stages == 4 else 4)


def promising(workload: Workload, device: Device) -> Iterator[Config]:
    """The default, and single launches whose programs have as much on its way as they can hold."""
    yield default(workload, device)
    for block in (128, 256):
        yield _near(workload, device, block, 1, 4, 8)


def features(workload: Workload, device: Device, config: Config) -> dict[str, float]:
    g, block, splits = geometry(workload, device, config), int(config["BLOCK"]), int(config["SPLITS"])
    moved, blocks = work(workload).bytes, cdiv(shown_keys(workload), block)
    steps, busy = cdiv(blocks, splits), g.tiles * min(splits, blocks)
    in_flight = g.block_bytes * min(steps, max(1, int(config["num_stages"]) - 1))
    rows = math.prod(map(workload.size, ("batch", "heads", "queries")))
    return streaming_features(device, moved, busy, g.threads, 48 + g.sums, in_flight, steps) | {
        "launches": 1 + (splits > 1),
        "idle_programs": g.tiles * splits - busy,
        "loads_over_need": g.tiles * blocks * g.block_bytes / moved,
        "busiest_bytes": cdiv(busy, device.units or 64) * steps * g.block_bytes,
        "bytes_per_thread": g.block_bytes / g.threads,
        "shared_share": g.shared / ((device.shared_kb or 64) * 1024),
        "sums_over_need": (splits > 1) * 8 * splits * rows * workload.size("width") / moved,
    }


def draw(rng: random.Random) -> Shape:
    model = draw_transformer(rng)
    shape = {"heads": model.heads, "key_heads": model.key_heads, "width": model.head_width}
    shape |= {"batch": rng.choice((1, draw_count(rng, 1, 64))), "keys": draw_count(rng, 64, 32768)}
    return shape | {"queries": rng.choice((1, 1, 1, 4, 8)), "shown": rng.choice((26, 50, 100))}


class Attention(Operator):
    name = "attention"
    fields = FIELDS
    workloads = WORKLOADS
    borrows_within = CLOSE
    collected = Collected(first=40, shared=10, alone=10, guided=12)

    space = staticmethod(space)
    default = staticmethod(default)
    promising = staticmethod(promising)
    features = staticmethod(features)
    work = staticmethod(work)
    draw = staticmethod(draw)

    def plan(self, call: AttentionCall, config: Config, device: Device) -> Plan:
        return with_least_shared(super().plan(call, config, device), device)

    def describe(self, workload: Workload) -> AttentionCall:
        batch, heads, key_heads, queries, keys, width = (workload.size(field.name) for field in FIELDS[:6])
        dtype, kind = TORCH_DTYPES[str(workload.shape["dtype"])], workload.shape["mask"]
        query = Spec("query", (batch, heads, queries, width), dtype)
        key, value = (Spec(name, (batch, key_heads, keys, width), dtype) for name in ("key", "value"))
        mask = None if kind == "none" else Spec("mask", (batch, 1, queries, keys), "bool" if kind == "bool" else dtype)
        return AttentionCall(query, key, value, mask, 1 / math.sqrt(width), bool(workload.shape["causal"]))


OPERATOR = Attention()
