"""embedding_bag's work as the GPU sees it."""

from __future__ import annotations

import math

from space.device import Device
from space.knobs import Config
from space.workload import DTYPE_BYTES, Workload
from tiletune.kernels.embedding_bag.knobs import geometry

_ROUND_TRIP_US = 0.7  # to memory and back; only the order of magnitude matters to a tree


def features(workload: Workload, device: Device, config: Config) -> dict[str, float]:
    shape, g = workload.shape, geometry(workload, device, config)
    bags, length, dim = workload.size("bags"), workload.size("length"), workload.size("dim")
    item, block_d, prefetch = DTYPE_BYTES[str(shape["dtype"])], int(config["BLOCK_D"]), bool(config["PREFETCH"])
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
