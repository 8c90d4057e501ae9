"""The configs of the `fitted` variant, which matmul has too, and an estimate of their times."""

from __future__ import annotations

import itertools
import math
from functools import cache, lru_cache
from typing import NamedTuple

from space.configs import Constraint, Space
from space.device import Device
from space.knobs import Config, Knob, Ordered
from space.plan import cdiv
from tiletune.kernels.fused_linear.layout import FEW_ROWS, Tile, fitted_tile

TEAM_SUMS = {1: 160, 2: 160, 3: 96}  # that a thread has registers for, by the number of teams
_MOST_STAGES = 10
_STORE_CYCLES, _LEAST_STEP_CYCLES = 250, 280  # to store a square of results, and to hand a stage over
_FEWEST_STAGES = 3


class Product(NamedTuple):
    """In half precision. With a gate, `n` counts the rows of one of the two weights."""

    m: int
    n: int
    k: int
    gated: bool = False


def has_fitted(product: Product, device: Device) -> bool:
    m, n, k, _ = product
    return device.capability // 10 == 9 and m > FEW_ROWS and min(n, k) >= 64 and math.gcd(n, k) % 8 == 0


def fitted_space(product: Product, device: Device) -> Space:
    """BLOCK_M takes each value that divides the rows among some number of tiles with less than 8 to spare in each."""
    m, n, _, gated = product
    heights = {rows for rows in range(8, 257, 8) if rows % 64 == 0 or cdiv(m, rows) * 8 > cdiv(m, rows) * rows - m}
    knobs = [
        Knob("variant", ("fitted",)),
        Ordered("BLOCK_M", tuple(sorted(rows for rows in heights if min(m, 256) // 4 <= rows < m + 64))),
        Ordered("BLOCK_N", tuple(range(64, min(192 if gated else 384, cdiv(n, 64) * 64) + 1, 64))),
        Ordered("GROUP", (4, 8, 16) if m > 1024 else (8,)),
        Ordered("num_stages", tuple(range(_FEWEST_STAGES, _MOST_STAGES + 1))),
        Ordered("num_warps", (4, 8, 12)),
        Knob("SWAP", (True, False)),
    ]
    return Space(knobs, _constraints(gated, device))


def _constraints(gated: bool, device: Device) -> list[Constraint]:
    def suits_teams(config: Config) -> bool:
        t = fitted_tile(config, gated, device.shared_kb)
        divided, shared = (t.squares * 64, t.rows) if t.swap else (t.rows, t.squares * 64)
        whole = divided % (64 * t.teams * (t.parts if t.swap else 1)) == 0
        widest = 256 if t.teams == 2 else 200  # ptxas refuses more
        return whole and shared <= widest and t.own_squares <= 2 and t.own_squares * shared // 2 <= TEAM_SUMS[t.teams]

    def fills_shared_memory(config: Config) -> bool:
        t = fitted_tile(config, gated, device.shared_kb)
        deeper = fitted_tile({**config, "num_stages": t.stages + 2}, gated, device.shared_kb)
        return t.staged > 0 and (deeper.staged <= 0 or t.stages >= _MOST_STAGES - 1)

    return [
        Constraint(
            "each team of 4 warps takes 64 or 128 of the input's rows, or with SWAP of the weights', and its sums must "
            "fit its registers",
            suits_teams,
        ),
        Constraint("num_stages must be one of the two largest that fit shared memory", fills_shared_memory),
    ]


def fitted_features(product: Product, device: Device, config: Config) -> dict[str, float]:
    """Cycles are those of the busiest multiprocessor."""
    t, steps = fitted_tile(config, product.gated, device.shared_kb), cdiv(product.k, 64)
    tiles, (multiplying, moving) = _tiles(product, t), _step_cycles(t)
    least = product.m * product.n * t.parts * steps / 32 / device.units
    return {
        "pieces_per_unit": tiles / device.units,
        "useful_share": least / (cdiv(tiles, device.units) * steps * multiplying),
        "cycles_over_need": _cycles(product, device, t) / least,
        "moving_over_multiplying": moving / multiplying,
        "staged_share": t.staged * t.parts / (t.own_squares * t.shared_squares),
        "steps": steps,
    }


def _tiles(product: Product, t: Tile) -> int:
    return cdiv(product.m, t.rows) * cdiv(product.n, t.squares * 64 // t.parts)


def _step_cycles(t: Tile) -> tuple[int, int]:
    """Of multiplying, and of moving."""
    own, shared = t.teams * t.own_squares, t.rows if t.swap else t.squares * 64
    return 2 * own * shared, t.rows + t.squares * 64 + own * (64 + shared)


def _cycles(product: Product, device: Device, t: Tile) -> float:
    """A step is slowed where it moves more than it multiplies."""
    multiplying, moving = _step_cycles(t)
    step = max(multiplying, (multiplying + moving) / 2, _LEAST_STEP_CYCLES)
    storing = t.teams * t.own_squares * t.shared_squares * _STORE_CYCLES
    return cdiv(_tiles(product, t), device.units) * (cdiv(product.k, 64) * step + storing)


@lru_cache(maxsize=64)
def fitted_guesses(product: Product, device: Device) -> list[Config]:
    """Each tile with its deepest pipeline, from the fewest estimated cycles to the most."""
    heights, widths = (knob.values for knob in fitted_space(product, device).knobs[1:3])
    found = [each for size in itertools.product(heights, widths) for each in _deepest(*size, product.gated, device)]
    return [config for config, _ in sorted(found, key=lambda each: _cycles(product, device, each[1]))]


@cache
def _deepest(rows: int, columns: int, gated: bool, device: Device) -> list[tuple[Config, Tile]]:
    """The valid configs of one tile size. They are the same for every product."""
    found, constraints = list[tuple[Config, Tile]](), _constraints(gated, device)
    for warps, swap in itertools.product((8, 12, 4), (True, False)):
        wish: Config = {"variant": "fitted", "BLOCK_M": rows, "BLOCK_N": columns, "GROUP": 8, "num_stages": 0}
        t = fitted_tile(wish := {**wish, "num_warps": warps, "SWAP": swap}, gated, 0)
        stages = min(((device.shared_kb - 1) // 8 - t.teams) // t.stage_squares, _MOST_STAGES)
        config = {**wish, "num_stages": stages}
        if stages >= _FEWEST_STAGES and all(each.holds(config) for each in constraints):
            found.append((config, fitted_tile(config, gated, device.shared_kb)))
    return found
