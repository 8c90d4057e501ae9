"""The space of matmul, and its default. Shared memory and registers are predicted, so few configs fail to compile."""

from __future__ import annotations

import math
from dataclasses import dataclass

from space.configs import Constraint, Space
from space.device import Device
from space.knobs import Config, Knob, Ordered, Value, next_power_of_two, powers_of_two
from space.workload import DTYPE_BYTES, Workload
from tiletune.kernels.matmul.layout import column_parts
from tiletune.kernels.matmul.shapes import product_sizes

_WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 256)
_MOST_SCRATCH = 256 << 20
_TEAM_SUMS = {1: 160, 2: 160, 3: 96}  # that a thread has registers for, by the number of teams


@dataclass(frozen=True)
class Tiling:
    """How a config divides a workload, and what a program needs."""

    tiles: int
    pieces: int
    steps: int  # along k, in one piece
    threads: int
    sums: int  # that a thread accumulates
    stage_bytes: int
    shared: int  # bytes


def tiling(workload: Workload, device: Device, config: Config) -> Tiling:
    (batch, m, n, k), item = product_sizes(workload), DTYPE_BYTES[str(workload.shape["dtype"])]
    block_m, block_n, block_k, splits = (int(config[name]) for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "SPLITS"))
    tiles, steps = batch * -(-m // block_m) * -(-n // block_n), -(-k // (block_k * splits))
    threads = int(config["num_warps"]) * device.warp_size
    stage_bytes = (block_m + block_n) * block_k * item
    # Only Hopper's asynchronous products read one stage while all the others fill.
    buffers = max(1, int(config["num_stages"]) - (0 if device.capability >= 90 and block_m >= 64 else 1))
    first_n, extra_n = column_parts(block_n)
    staged = block_m * (first_n // (2 if config["HALVES"] else 1) + extra_n) * (4 if splits > 1 else item)
    teams = config["variant"] == "teams"
    staged = staged if teams or config.get("TMA_STORE") else min(staged, 32 * threads)
    shared = buffers * stage_bytes + staged if teams or config["PERSIST"] else max(buffers * stage_bytes, staged)
    pieces = tiles * -(-k // (block_k * steps))
    return Tiling(tiles, pieces, steps, threads, block_m * block_n // threads, stage_bytes, shared + 256)


def _has_teams(workload: Workload, device: Device) -> bool:
    (batch, m, n, k), shape = product_sizes(workload), workload.shape
    a, b = list(str(shape["layout"]))
    aligned = math.gcd(m if a == "t" else k, k if b == "t" else n, n) % 8 == 0
    return device.capability // 10 == 9 and shape["dtype"] != "f32" and batch == 1 and min(m, n, k) > 32 and aligned


def space(workload: Workload, device: Device) -> Space:
    (batch, m, n, k), shape = product_sizes(workload), workload.shape
    item, has_tma = DTYPE_BYTES[str(shape["dtype"])], device.capability >= 90 or device.arch == "cpu"
    cores = item == 2 or bool(shape["tf32"])  # tensor cores
    tallest, widest, deepest = (max(16, next_power_of_two(size)) for size in (m, n, k))
    offered = {"tma": has_tma, "teams": _has_teams(workload, device), "plain": True}
    heights = powers_of_two(min(max(tallest // 4, 16), 64), min(tallest, 256))
    threefold = offered["teams"] and m > 128
    knobs = [
        Knob("variant", tuple(name for name in offered if offered[name])),
        Ordered("BLOCK_M", tuple(sorted((*heights, *[192] * threefold)))),
        Ordered("BLOCK_N", tuple(width for width in _WIDTHS if width <= widest)),
        Ordered("BLOCK_K", powers_of_two(min(deepest, 64 // item), min(deepest, 512 // item if cores else 32))),
        Ordered("SPLITS", (1, 2, 3, 4, 8, 16)),
        Ordered("GROUP", (1, 4, 8, 16) if m > 256 else (4,)),
        Ordered("PERSIST", (0, 1, 2)),
        Knob("HALVES", (False, True)),
        Ordered(
            "num_stages", tuple(range(2, 9 if device.capability >= 90 else 6)) if device.vendor != "amd" else (1, 2)
        ),
        Ordered("num_warps", (4, 8, 12) if threefold else (4, 8)),
    ]
    if has_tma:
        knobs.append(Knob("TMA_STORE", (True, False), when=("variant", ("tma",))))
    if device.capability >= 90:
        knobs.append(Knob("EARLY", (False, True)))

    def of(config: Config) -> Tiling:
        return tiling(workload, device, config)

    def fits_registers(config: Config) -> bool:
        operands = 0 if cores else int(config["BLOCK_K"]) * of(config).sums ** 0.5
        return of(config).sums + operands <= (192 if device.capability >= 90 and cores else 160)

    def earns_its_warps(config: Config) -> bool:
        return config["num_warps"] == 4 or config["variant"] == "teams" or of(config).sums >= 32

    def suits_teams(config: Config) -> bool:
        block_m, teams = int(config["BLOCK_M"]), int(config["num_warps"]) // 4
        if config["variant"] != "teams":
            return block_m != 192 and teams < 3
        deep = config["SPLITS"] == 1 and int(config["BLOCK_K"]) >= 64 and int(config["num_stages"]) >= 3
        fits = of(config).sums <= _TEAM_SUMS[teams] and (teams == 2 or config["BLOCK_N"] != 256)  # ptxas refuses that
        return deep and fits and block_m in (64 * teams, 128 * teams)

    def splits_pay(config: Config) -> bool:
        t, splits = of(config), int(config["SPLITS"])
        small = t.pieces <= 4 * device.units and 4 * splits * batch * m * n <= _MOST_SCRATCH
        return splits == 1 or (small and t.pieces == t.tiles * splits)

    return Space(
        knobs,
        [
            Constraint("a thread's sums must fit its registers", fits_registers),
            Constraint("the stages must fit shared memory", lambda c: of(c).shared <= device.shared_kb * 1024),
            Constraint(
                "a team is 4 warps with 64 or 128 rows that fit its registers. teams needs SPLITS=1, 3 stages and "
                "BLOCK_K of 64, and it alone has 12 warps or 192 rows",
                suits_teams,
            ),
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
            Constraint("HALVES needs BLOCK_N of 64 or more", lambda c: not c["HALVES"] or int(c["BLOCK_N"]) >= 64),
            Constraint("the grid must have fewer than 2^31 programs", lambda c: of(c).pieces < 2**31),
        ],
    )


def default(workload: Workload, device: Device) -> Config:
    """The largest tile that gives most of the GPU work, with as many stages as fit."""
    (batch, m, n, _), valid = product_sizes(workload), space(workload, device)
    item = DTYPE_BYTES[str(workload.shape["dtype"])]
    tiles = [(128, 256)] * (device.capability >= 90 and item == 2) + [(128, 128), (128, 64), (64, 64), (64, 32)]
    for block_m, block_n in tiles:
        block_m = min(block_m, max(16, next_power_of_two(m)))
        if (count := batch * -(-m // block_m) * -(-n // block_n)) >= 0.7 * device.units:
            break
    depth = (128 if block_m + block_n > 128 else 256) // item if item == 2 or workload.shape["tf32"] else 16
    stages = device.shared_kb * 1024 // ((block_m + block_n) * depth * item)
    wish: dict[str, Value] = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": depth, "GROUP": 8}
    wish["num_stages"] = min(stages, 5)
    if _has_teams(workload, device) and block_n == 256:
        wish |= {"variant": "teams", "PERSIST": int(count > device.units), "HALVES": True}
    return valid.nearest_valid(wish | {"num_warps": 8 if block_m * block_n > 128 * 64 else 4})
