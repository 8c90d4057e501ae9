"""matmul without torch or Triton: its workloads, their configs, and the features of those.

Shared memory and registers are predicted, so few configs fail to compile.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from space.configs import Constraint, Space, Variants, per_config
from space.device import Device
from space.errors import InputError
from space.knobs import Config, Knob, Ordered, Value, next_power_of_two, powers_of_two
from space.operator import Collected, Operator
from space.plan import Spec
from space.task import Work
from space.workload import TORCH_DTYPES, Field, Shape, Workload, complete_shape, dtype_bytes
from tiletune.kernels.fused_linear.fitted_space import TEAM_SUMS, Product, fitted_space, has_fitted
from tiletune.kernels.fused_linear.space import FIELDS as FUSED_FIELDS
from tiletune.kernels.fused_linear.space import OPERATOR as FUSED
from tiletune.kernels.fused_linear.space import row_space
from tiletune.kernels.matmul.layout import ProductCall, column_parts, team_parts
from tiletune.kernels.real_models import draw_count, draw_transformer

FIELDS: tuple[Field, ...] = (
    Field("m", 4096, "the result's rows: the tokens"),
    Field("n", 4096, "its columns"),
    Field("k", 4096, "the summed size", weight=0.5),
    Field("batch", 1, "products in a call", weight=0.8),
    Field("layout", "nt", "t for each operand that is transposed; nt is x @ w.T", ("nt", "nn", "tn", "tt"), weight=0.4),
    Field("dtype", "f16", "the operands' type", ("f16", "bf16", "f32"), weight=0.2, unlike="f32"),
    Field("tf32", False, "f32 with TF32 allowed", weight=4.0),
    Field("bias", False, "with a bias", weight=0.1),
)

# The products of one layer of an 8B language model, as n and k.
_PROJECTIONS = {"qkv": (6144, 4096), "out": (4096, 4096), "up": (14336, 4096), "down": (4096, 14336)}
_TOKENS = {
    "qkv": (1, 16, 128, 1024, 4096),
    "out": (1, 32, 256, 1024),
    "up": (1, 64, 256, 2048),
    "down": (1, 64, 512, 4096),
}

WORKLOADS: Mapping[str, Shape] = {
    "default": {},
    "small": {"m": 1024, "n": 1024, "k": 1024},
    "narrow": {"n": 768, "k": 3072},
    **{f"{name}-{m}": {"m": m, "n": n, "k": k} for name, (n, k) in _PROJECTIONS.items() for m in _TOKENS[name]},
    "batched": {"batch": 64, "m": 512, "n": 128, "k": 512, "layout": "nn", "dtype": "bf16"},
    "gradient": {"m": 3072, "n": 768, "layout": "tn", "dtype": "bf16"},
    "tf32": {"m": 2048, "n": 2048, "k": 2048, "dtype": "f32", "tf32": True, "bias": True},
    "f32": {"m": 1024, "n": 1024, "k": 1024, "dtype": "f32", "bias": True},
}


def product_sizes(workload: Workload) -> tuple[int, int, int, int]:
    return workload.size("batch"), workload.size("m"), workload.size("n"), workload.size("k")


def work(workload: Workload) -> Work:
    (batch, m, n, k), shape = product_sizes(workload), workload.shape
    if shape["tf32"] and shape["dtype"] != "f32":
        raise InputError("tf32=true needs dtype=f32.")
    if shape["bias"] and batch > 1:
        raise InputError("bias=true needs batch=1: only linear has a bias.")
    read, written = batch * (m + n) * k + n * bool(shape["bias"]), batch * m * n
    moved = (read + written) * dtype_bytes(str(shape["dtype"]))
    return Work(bytes=moved, flops=2 * written * k, memory=moved + read * 16 + written * 48)  # and the reference


_WIDTHS = (16, 32, 48, 64, 96, 112, 128, 160, 192, 256)
_FUSED = "row", "fitted"  # the variants that run fused_linear's kernels
_MOST_SCRATCH = 256 << 20
_TEAM_TILES = (128, 256), (128, 192), (128, 128), (128, 96), (128, 48), (64, 112), (64, 128), (64, 96), (64, 32)


class Tiling(NamedTuple):
    """How a config divides a workload, and what a program needs."""

    tiles: int
    pieces: int
    steps: int  # along k, in one piece
    threads: int
    sums: int  # that a thread accumulates
    stage_bytes: int
    parts: tuple[int, int]  # the columns that are multiplied
    shared: int  # bytes
    traffic: int  # bytes that Hopper's busiest multiprocessor writes to shared memory and reads from it


def tiling(workload: Workload, device: Device, config: Config) -> Tiling:
    (batch, m, n, k), item = product_sizes(workload), dtype_bytes(str(workload.shape["dtype"]))
    block_m, block_n, block_k, splits = (int(config[name]) for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "SPLITS"))
    tiles, steps = batch * -(-m // block_m) * -(-n // block_n), -(-k // (block_k * splits))
    threads = int(config["num_warps"]) * device.warp_size
    teams = config["variant"] == "teams"
    first_n, extra_n = parts = team_parts(block_n, n) if teams else column_parts(block_n)
    stage_bytes = (block_m + first_n + extra_n) * block_k * item
    # Only Hopper's asynchronous products read one stage while all the others fill.
    buffers = max(1, int(config["num_stages"]) - (0 if device.capability >= 90 and block_m >= 64 else 1))
    staged = block_m * (first_n // (2 if config["HALVES"] else 1) + extra_n) * (4 if splits > 1 else item)
    beside = teams or bool(config["PERSIST"])  # the next tile's stages fill while this one is stored
    if not (teams or config.get("TMA_STORE")):  # it only changes its layout there. Halves do so whole, and in f32
        beside = beside and not extra_n
        staged = block_m * first_n * 2 if config["HALVES"] and beside else min(staged, 65536)
    shared = buffers * stage_bytes + staged if beside else max(buffers * stage_bytes, staged)
    pieces = tiles * -(-k // (block_k * steps))
    reads = -(-block_m // 64) * sum(64 + part for part in parts if part) * block_k * item
    traffic = -(-pieces // (device.units or 64)) * steps * (stage_bytes + reads)
    sums = block_m * sum(parts) // threads
    return Tiling(tiles, pieces, steps, threads, sums, stage_bytes, parts, shared + 256, traffic)


def _has_teams(workload: Workload, device: Device) -> bool:
    (batch, m, n, k), shape = product_sizes(workload), workload.shape
    a, b = list(str(shape["layout"]))
    aligned = math.gcd(m if a == "t" else k, k if b == "t" else n, n) % 8 == 0
    return device.capability // 10 == 9 and shape["dtype"] != "f32" and batch == 1 and min(m, n, k) > 32 and aligned


def _as_fused(workload: Workload, device: Device) -> Workload | None:
    """The same work as fused_linear's, if its `row` or `fitted` variant can do it."""
    (batch, m, n, k), shape = product_sizes(workload), workload.shape
    fitted = shape["dtype"] != "f32" and has_fitted(Product(m, n, k), device)
    if batch > 1 or shape["layout"] not in ("nt", "nn") or not (m == 1 or fitted):
        return None
    shared = {name: shape[name] for name in ("m", "n", "k", "layout", "dtype", "bias")}
    return Workload("fused_linear", complete_shape(FUSED_FIELDS, shared))  # a Python export cannot copy FUSED


def space(workload: Workload, device: Device) -> Space:
    (_, m, n, k), own = product_sizes(workload), _tile_space(workload, device)
    if not (fused := _as_fused(workload, device)):
        return own
    return Variants(own, row_space(fused, device) if m == 1 else fitted_space(Product(m, n, k), device))


def _tile_space(workload: Workload, device: Device) -> Space:
    (batch, m, n, k), shape = product_sizes(workload), workload.shape
    item, has_tma = dtype_bytes(str(shape["dtype"])), device.capability >= 90 or device.arch == "cpu"
    cores = item == 2 or bool(shape["tf32"])  # tensor cores
    tallest, widest, deepest = (max(16, min(next_power_of_two(size), 256 if cores else 128)) for size in (m, n, k))
    offered = {"tma": has_tma, "teams": _has_teams(workload, device), "plain": True}
    heights = powers_of_two(max(tallest // 4, 16), tallest)
    widths = [width for width in _WIDTHS if width <= widest and (width != 112 or (offered["teams"] and n % 112 == 0))]
    most_stages = 10 if offered["teams"] else 8 if device.capability >= 90 and cores else 5
    depths = (1, 2) if device.vendor == "amd" else range(2, most_stages + 1)
    most_splits = min(4 * device.units // (batch * -(-m // 256) * -(-n // 256)), _MOST_SCRATCH // (4 * batch * m * n))
    threefold = offered["teams"] and m > 128
    knobs = [
        Knob("variant", tuple(name for name in offered if offered[name])),
        Ordered("BLOCK_M", tuple(sorted((*heights, *[192] * threefold)))),
        Ordered("BLOCK_N", tuple(widths)),
        Ordered("BLOCK_K", powers_of_two(min(deepest, 64 // item), min(deepest, 512 // item if cores else 32))),
        Ordered("SPLITS", tuple(splits for splits in (1, 2, 3, 4, 8, 16) if splits <= max(1, most_splits))),
        Ordered("GROUP", (1, 4, 8, 16) if m > 256 else (4,)),
        Ordered("PERSIST", (0, 1, 2)),
        Knob("HALVES", (False, True)),
        Ordered("num_stages", tuple(depths)),
        Ordered("num_warps", (4, 8, 12) if threefold else (4, 8)),
    ]
    if has_tma:
        knobs.append(Knob("TMA_STORE", (True, False), when=("variant", ("tma",))))
    if offered["teams"]:
        knobs.append(Ordered("STAGGER", (0, 2, 4), when=("variant", ("teams",))))
    if device.capability >= 90:
        knobs.append(Knob("EARLY", (False, True)))

    of = per_config(partial(tiling, workload, device))

    def fits_registers(config: Config) -> bool:
        operands = 0 if cores else int(config["BLOCK_K"]) * of(config).sums ** 0.5
        return of(config).sums + operands <= (192 if device.capability >= 90 and cores else 160)

    def earns_its_warps(config: Config) -> bool:
        return config["num_warps"] == 4 or config["variant"] == "teams" or of(config).sums >= 32

    def suits_teams(config: Config) -> bool:
        block_m, teams = int(config["BLOCK_M"]), int(config["num_warps"]) // 4
        if config["variant"] != "teams":
            return block_m != 192 and teams < 3 and config["BLOCK_N"] != 112 and int(config["num_stages"]) <= 8
        deep = config["SPLITS"] == 1 and int(config["BLOCK_K"]) >= 64 and int(config["num_stages"]) >= 3
        compiles = teams == 2 or config["BLOCK_N"] != 256  # ptxas refuses the others
        return deep and compiles and block_m in (64 * teams, 128 * teams) and of(config).sums <= TEAM_SUMS[teams]

    def splits_pay(config: Config) -> bool:
        t, splits = of(config), int(config["SPLITS"])
        return splits == 1 or t.tiles * splits == t.pieces <= 4 * device.units

    return Space(
        knobs,
        [
            Constraint(
                "a team is 4 warps with 64 or 128 rows that fit its registers. teams needs SPLITS=1, 3 stages and "
                "BLOCK_K of 64, and it alone has 12 warps, 192 rows, 112 columns or over 8 stages",
                suits_teams,
            ),
            Constraint("a thread's sums must fit its registers", fits_registers),
            Constraint("the stages must fit shared memory", lambda c: of(c).shared <= device.shared_kb * 1024),
            Constraint("8 warps need 32 sums for each thread", earns_its_warps),
            Constraint("SPLITS is for tiles that do not fill the GPU, and each must get a part of k", splits_pay),
            Constraint(
                "PERSIST needs more pieces than programs, and room for that many programs on a multiprocessor",
                lambda c: (
                    of(c).pieces > int(c["PERSIST"]) * device.units
                    and of(c).shared * int(c["PERSIST"]) <= device.shared_kb * 1024
                ),
            ),
            Constraint(
                "BLOCK_N under 64 must not make over 8 tiles for each multiprocessor",
                lambda c: int(c["BLOCK_N"]) >= min(64, widest) or of(c).tiles <= 8 * (device.units or 64),
            ),
            Constraint("HALVES needs a tile of 64 columns or more", lambda c: not c["HALVES"] or of(c).parts[0] >= 64),
            Constraint("the grid must have fewer than 2^31 programs", lambda c: of(c).pieces < 2**31),
        ],
    )


def promising(workload: Workload, device: Device) -> Iterator[Config]:
    """Guesses of each kind take turns."""
    fused = _as_fused(workload, device)
    borrowed = FUSED.promising(fused, device) if fused else ()
    return filter(None, itertools.chain(*itertools.zip_longest(_team_guesses(workload, device), borrowed)))


def _team_guesses(workload: Workload, device: Device) -> Iterator[Config]:
    """Teams' tiles with their deepest pipelines, from the least traffic in shared memory to the most."""
    if not _has_teams(workload, device):
        return
    (_, m, n, _), valid, wishes = product_sizes(workload), _tile_space(workload, device), list[dict[str, Value]]()
    for block_m, block_n in _TEAM_TILES:
        tiles = -(-m // block_m) * -(-n // block_n)
        # An early start scatters programs that would share a weight's loads, and crowds some multiprocessors.
        early = m > 256 or (m <= block_m and tiles > 0.9 * device.units)
        wishes.append({
            "variant": "teams", "BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": 64, "SPLITS": 1,
            "GROUP": 8 if m > 256 else 4, "PERSIST": int(tiles > device.units), "HALVES": False, "num_stages": 3,
            "num_warps": block_m // 16, "STAGGER": 0, "EARLY": early,
        })  # fmt: skip
    for t, wish in sorted(((tiling(workload, device, each), each) for each in wishes), key=lambda p: p[0].traffic):
        depths = range(min(10, device.shared_kb * 1024 // t.stage_bytes), 2, -1)
        deep = (wish | {"HALVES": halves, "num_stages": stages} for stages in depths for halves in (False, True))
        yield from () if valid.misfit(wish) else itertools.islice(filter(None, map(valid.adapted, deep)), 1)


def default(workload: Workload, device: Device) -> Config:
    """Without teams, the largest tile that gives most of the GPU work, with as many stages as fit."""
    if teams := next(_team_guesses(workload, device), None):
        return teams
    (batch, m, n, _), valid = product_sizes(workload), _tile_space(workload, device)
    item = dtype_bytes(str(workload.shape["dtype"]))
    tiles = [(128, 256)] * (device.capability >= 90 and item == 2) + [(128, 128), (128, 64), (64, 64), (64, 32)]
    for block_m, block_n in tiles:
        block_m = min(block_m, max(16, next_power_of_two(m)))
        if batch * -(-m // block_m) * -(-n // block_n) >= 0.7 * device.units:
            break
    depth = (128 if block_m + block_n > 128 else 256) // item if item == 2 or workload.shape["tf32"] else 16
    stages = device.shared_kb * 1024 // ((block_m + block_n) * depth * item)
    wish: dict[str, Value] = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": depth, "GROUP": 8}
    wish["num_stages"] = min(stages, 5)
    return valid.nearest_valid(wish | {"num_warps": 8 if block_m * block_n > 128 * 64 else 4})


def _load_bytes(workload: Workload) -> int:
    """What a thread can load at once. With less than 16, the tensor memory accelerator cannot address the operands."""
    (_, m, n, k), (a, b) = product_sizes(workload), list(str(workload.shape["layout"]))
    item = dtype_bytes(str(workload.shape["dtype"]))
    return math.gcd(16, item * (m if a == "t" and m > 1 else k), item * (k if b == "t" else n))


def features(workload: Workload, device: Device, config: Config) -> dict[str, float]:
    (batch, m, n, k), item = product_sizes(workload), dtype_bytes(str(workload.shape["dtype"]))
    rows, columns = int(config.get("BLOCK_M", 1)), int(config["BLOCK_N"])
    tiles, total = batch * -(-m // rows) * -(-n // columns), work(workload)
    common = {
        "load_bytes": _load_bytes(workload),
        "tile_fill": batch * m * n / (tiles * rows * columns),
        "all_loads_over_need": tiles * (min(rows, m) + min(columns, n)) * k * item / total.bytes,
        "rows_of_tiles": -(-m // rows),
    }
    if config["variant"] in _FUSED and (fused := _as_fused(workload, device)):
        return FUSED.features(fused, device, config) | common
    return _tile_features(workload, device, config) | common


def _tile_features(workload: Workload, device: Device, config: Config) -> dict[str, float]:
    t, total, (batch, m, n, _) = tiling(workload, device, config), work(workload), product_sizes(workload)
    block_m, block_k = int(config["BLOCK_M"]), int(config["BLOCK_K"])
    units, registers = device.units or 64, min(255, t.sums + 48)
    if config["variant"] == "teams":  # one team has half of the registers, and several have all
        registers = 65536 // max(t.threads, 256)
    resident = int(config["PERSIST"]) or max(
        1, min((device.shared_kb or 64) * 1024 // t.shared, 65536 // (registers * t.threads))
    )
    turns = math.ceil(t.pieces / units)  # of the busiest multiprocessor
    load_bytes = _load_bytes(workload)
    by_tma = config["variant"] != "plain" and load_bytes == 16
    held = 0 if by_tma else t.stage_bytes / t.threads * (2 / load_bytes + (load_bytes < 4) / 2)  # addresses and values
    step_flops = 2 * block_m * sum(t.parts) * block_k
    busiest_flops, busiest_bytes = (turns * t.steps * each for each in (step_flops, t.stage_bytes))
    return {
        "pieces_per_unit": t.pieces / units,
        "useful_share": total.flops / (busiest_flops * units),
        "loads_over_need": busiest_bytes * units / total.bytes,
        "shared_traffic_over_flops": t.traffic * units / total.flops,
        "shared_traffic_over_need": t.traffic * units / total.bytes,
        "by_tma": by_tma,
        "stores_by_tma": by_tma and bool(config.get("TMA_STORE", True)) and n % 8 == 0,
        "loads_per_thread": 0 if by_tma else t.stage_bytes / (load_bytes * t.threads),
        "register_pressure": (40 + t.sums + held) / min(255, 65536 // t.threads),
        "flops_per_byte": total.flops / total.bytes,
        "tile_flops_per_byte": busiest_flops / busiest_bytes,
        "resident": resident,
        "bytes_in_flight": min(resident, turns) * (int(config["num_stages"]) - 1) * t.stage_bytes,
        "shared_share": t.shared / ((device.shared_kb or 64) * 1024),
        "registers": registers,
        "steps": t.steps,
        "rows_per_warp": block_m * device.warp_size / t.threads,
        "extra_columns": t.parts[1],
        "partials_over_need": (t.pieces // t.tiles - 1) * 8 * batch * m * n / total.bytes,
        "floor_us": total.bytes / ((device.bandwidth_gbs or 1000) * 1e3),
    }


def draw(rng: random.Random) -> Shape:
    """A transformer's product, forward or backward, or one of its attention."""
    model, kind, dtype = draw_transformer(rng), rng.random(), rng.choice(("bf16", "bf16", "bf16", "f16", "f16", "f32"))
    (n, k), m = rng.choice(list(model.products.values())), draw_count(rng, 1, 16384)
    types: Shape = {"dtype": dtype, "tf32": dtype == "f32" and rng.random() < 0.7}
    if kind < 0.08:
        return {"m": m, "n": k, "k": n, "layout": "nn", **types}
    if kind < 0.16:
        return {"m": n, "n": k, "k": max(m, 64), "layout": "tn", **types}
    if kind < 0.22:
        tokens = draw_count(rng, 64, 2048)
        return {"batch": model.heads * draw_count(rng, 1, 8), "m": tokens, "n": tokens, "k": model.head_width, **types}
    return {"m": m, "n": n, "k": k, "bias": rng.random() < 0.3, **types}


# From the hash of today's source to that of an earlier one with the same machine code, TF32's rounding aside. So what
# was measured and tuned with that one still holds. Any edit to the kernels ends this.
_SAME_BINARIES = {"4a7900a1e8fe": "f8d50e1c27b4", "a13df18b66f0": "7b83be75d815"}


class Matmul(Operator):
    name = "matmul"
    fields = FIELDS
    workloads = WORKLOADS
    vendors_in = "tiletune.bench.products.vendor"
    hashed = "kernel.py", "layout.py", "teams.py", "../hopper.py", "../tile_order.py"
    planned_in = ".planning"
    aliases = ("linear",)
    opt_in = True  # at a shape that was not tuned, PyTorch's products are often faster
    collected = Collected(first=600, shared=40, alone=40, guided=70)
    headline = "default", "small", "up-2048", "down-512", "up-64", "out-256", "qkv-128", "narrow"

    space = staticmethod(space)
    default = staticmethod(default)
    promising = staticmethod(promising)
    features = staticmethod(features)
    work = staticmethod(work)
    draw = staticmethod(draw)
    surveyed = 500

    def left_to_torch(self, workload: Workload) -> str | None:
        slow = workload.shape["dtype"] == "f32" and not workload.shape["tf32"] and work(workload).flops >= 2**28
        return "without TF32, PyTorch's f32 products were over twice as fast where they were measured" if slow else None

    def lead_needed(self, workload: Workload) -> float | None:
        """A predictor learns from calls that overlap each other. Between other kernels, less of a lead is left.

        With a size under 8, a product is nearly elementwise, and Inductor may fuse it.
        """
        return 1.5 if workload.shape["dtype"] != "f32" and min(map(workload.size, "mnk")) >= 8 else None

    def planner(self, config: Config) -> str:
        return "plan" if config.get("variant") == "teams" else "plan_tiles"

    def kernel_hash(self, config: Config) -> str:
        if config.get("variant") in _FUSED:
            return FUSED.kernel_hash(config)
        return _SAME_BINARIES.get(own := super().kernel_hash(config), own)

    def describe(self, workload: Workload) -> ProductCall:
        (batch, m, n, k), shape = product_sizes(workload), workload.shape
        dtype, first = TORCH_DTYPES[str(shape["dtype"])], 0 if batch > 1 else 1

        def operand(name: str, rows: int, columns: int, letter: str) -> Spec:
            strides = (rows * columns, 1, rows)[first:] if letter == "t" and min(rows, columns) > 1 else None
            return Spec(name, (batch, rows, columns)[first:], dtype, strides)

        a, b = list(str(shape["layout"]))
        bias = Spec("bias", (n,), dtype) if shape["bias"] else None
        return ProductCall(operand("a", m, k, a), operand("b", k, n, b), bias, bool(shape["tf32"]))


OPERATOR = Matmul()
