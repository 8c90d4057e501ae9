"""The configs of quant_linear and of fused_quant_linear: their knobs, constraints, rule and features.

`direct` and `staged` divide the work as `warps` and `tiles` do, so they have the same knobs and the same rule.
A workload of quant_linear lacks the fields for further weights and folded steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

from space.configs import Constraint, Space, per_config
from space.device import Device
from space.errors import InputError
from space.knobs import Config, Knob, Ordered, Value, next_power_of_two, powers_of_two
from space.task import Work
from space.workload import Workload, dtype_bytes
from tiletune.kernels.occupancy import streaming_features
from tiletune.kernels.quant_linear.layout import BLOCKS, CODED, STEP, gguf_bytes, packed_bytes, step_count

OWN_VARIANTS = "warps", "vector", "tiles"  # of kernel.py. They take one weight in a format of CODED, and fold nothing
_DENSE_ABOVE = 512  # by rule. Up to this batch, `tiles` was timed
_MOST_CONVERTED = 2  # rows of the input, by rule. Converting four in the product would double its instructions
_BY_WARPS, _BY_TILES = ("warps", "direct"), ("tiles", "staged")
_MOST_SCRATCH, _LONGEST_DENSE_ROW = 1 << 30, 1 << 20
_MOST_ALONG = _MOST_SPLITS = 8
_TEAMS_BYTES = 1 << 30  # of a weight, so that positions fit 32 bits
_UNPACK_LINES = 112  # a tile of `teams` takes as long as its LINES and this many more would. Fitted on an H200
_LEAST_LINES = 96  # by rule. With fewer, the variants that divide k were faster
# The words that a thread holds for a step of a row. A table's entries take some more.
_WORDS = {
    "Q4_K": 12, "Q5_K": 14, "Q6_K": 14, "Q8_0": 19, "Q4_0": 11, "Q4_1": 13, "Q5_0": 13, "Q5_1": 15, "Q2_K": 8,
    "Q3_K": 9, "IQ4_NL": 14, "IQ4_XS": 14, "MXFP4": 14,
}  # fmt: skip


@lru_cache(maxsize=8)
def weights_of(workload: Workload) -> tuple[tuple[str, int], ...]:
    """The format of each, as GGUF spells it, and its rows."""
    shape, first = workload.shape, str(workload.shape["format"])
    pairs = [(str(shape.get(f"format{at}", "same")), int(shape.get(f"n{at}", 0))) for at in ("", "2", "3")]
    return tuple(((first if format == "same" else format).upper(), n) for format, n in pairs if n)


def work(workload: Workload) -> Work:
    (batch, k), weights = (workload.size(name) for name in ("batch", "k")), weights_of(workload)
    for format, _ in weights:
        if k % BLOCKS[format][0]:
            raise InputError(f"k must be a multiple of {BLOCKS[format][0]}, the block of {format}, not {k}.")
    n, item = sum(rows for _, rows in weights), dtype_bytes(str(workload.shape["dtype"]))
    results = _columns(workload) * (1 + bool(workload.shape.get("residual")))
    moved = sum(gguf_bytes(*weight, k) for weight in weights) + batch * (results + k) * item
    return Work(bytes=moved, flops=2 * batch * n * k, memory=moved + 40 * batch * (n + k))  # and the reference


def _passes(workload: Workload) -> int:
    """How many weights a program goes through."""
    return 2 if workload.shape.get("gated") else 1


def _columns(workload: Workload) -> int:
    """Of all results together."""
    return sum(n for _, n in weights_of(workload)) // _passes(workload)


def _formats(workload: Workload) -> set[str]:
    return {format for format, _ in weights_of(workload)}


def _words(workload: Workload) -> int:
    return max(_WORDS[format] for format in _formats(workload))


def _has_own_variants(workload: Workload) -> bool:
    return workload.op == "quant_linear" and _formats(workload) <= CODED.keys()


def _needs_conversion(workload: Workload) -> bool:
    return workload.shape["dtype"] != "f16" or workload.shape.get("norm", "none") != "none"


def _may_convert(workload: Workload) -> bool:
    """Whether `direct` has something to do to the input, and can do it."""
    return _needs_conversion(workload) and workload.size("batch") <= 8 and workload.shape.get("norm") != "layer"


def _converts_by_rule(workload: Workload) -> bool:
    stays = _has_own_variants(workload) and workload.shape["dtype"] == "f32"  # with the kernel that was timed
    return _may_convert(workload) and workload.size("batch") <= _MOST_CONVERTED and not stays


def _fits_scratch(workload: Workload) -> bool:
    k = workload.size("k")
    return k <= _LONGEST_DENSE_ROW and 2 * k * _columns(workload) * _passes(workload) <= _MOST_SCRATCH


def _has_teams(workload: Workload, device: Device) -> bool:
    largest = max(packed_bytes(*weight, workload.size("k")) for weight in weights_of(workload))
    return _has_wgmma(device) and workload.size("batch") >= 64 and largest <= _TEAMS_BYTES


def kernels_by_rule(workload: Workload) -> str:
    """ "dense", "own" for the variants of kernel.py, or "joined" for `direct` and `staged`."""
    if workload.size("batch") > _DENSE_ABOVE and _fits_scratch(workload):
        return "dense"
    return "own" if _has_own_variants(workload) and not _converts_by_rule(workload) else "joined"


@dataclass(frozen=True)
class Geometry:
    """How a config divides a workload."""

    threads: int
    rows: int  # of the weight, in a program
    lines: int  # of the input, in a program
    along: int  # a program's warps that take turns at the steps
    steps: int  # that a warp takes
    programs: int
    registers: int  # that a thread needs
    shared: int  # bytes


class _Space(Space):
    def closest(self, config: Config, keep: Config | None = None) -> Config | None:
        """Within the config's variant if it can be. Another is only one step away, and often far slower."""
        same = {"variant": config["variant"]} if config.get("variant") in self.knobs[0].values else {}
        return super().closest(config, {**same, **(keep or {})}) or super().closest(config, keep)


def _has_wgmma(device: Device) -> bool:
    return device.capability // 10 == 9


def _units(device: Device) -> int:
    return device.units or 64


def _floor_power(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)


def _least_across(n: int) -> int:
    """For the rows to make fewer than 2^16 tiles."""
    return min(next_power_of_two(-(-n // (16 * 65535))), 16)


def geometry(workload: Workload, device: Device, config: Config) -> Geometry:
    """The registers are fitted to what Triton 3.6 takes for sm_90."""
    warps, splits, lines = int(config["num_warps"]), int(config["SPLITS"]), int(config.get("BATCH", 1))
    batch, passes, threads = workload.size("batch"), _passes(workload), warps * device.warp_size
    if config["variant"] == "dense":
        rows, stage = int(config["COLUMNS"]), (lines + int(config["COLUMNS"])) * 128
        programs, steps = -(-_columns(workload) * passes // rows) * -(-batch // lines), step_count(workload.size("k"))
        registers, shared = 48 + rows * lines // threads, int(config["num_stages"]) * stage + 1024
        return Geometry(threads, rows, lines, 1, steps, programs, registers, shared)
    if config["variant"] == "teams":
        rows, lines = 128 // passes, int(config["LINES"])
        programs = sum(-(-n // rows) for _, n in weights_of(workload)) // passes * -(-batch // lines)
        return Geometry(threads, rows, lines, 1, step_count(workload.size("k")), programs, 232, 225 * 1024)
    own, across = int(config.get("ROWS", 16)), int(config.get("ACROSS", warps))
    rows, along, words = own * across, max(1, warps // across), own // 8 * _words(workload)
    tiled = config["variant"] in _BY_TILES
    if tiled:
        registers, shared = 104 + words + lines * (1 + passes) // 2, int(config["num_stages"]) * lines * STEP * 2
    else:
        held = 96 if lines == 1 else 4 * lines + own * lines // 8
        if not config.get("PREPARE", True):
            held += 12 * next_power_of_two(batch)
        registers, shared = 24 + words * (2 if config.get("PREFETCH") else 1) + held, warps * own * lines * 4
    if (device.vendor == "amd" and lines > 1) or (tiled and not _has_wgmma(device)):
        # The operands pass through shared memory.
        shared += warps * (own + (lines if config["variant"] in _BY_WARPS else 0)) * STEP * 2
    steps = -(-step_count(workload.size("k")) // (along * splits))
    programs = -(-_columns(workload) // rows) * -(-batch // lines) * splits
    return Geometry(threads, rows, lines, along, steps, programs, -(-registers // 8) * 8, shared)


def _even_lines(batch: int) -> tuple[int, ...]:
    """Multiples of 64, and those of 8 that divide the batch among some number of tiles with less than 8 to spare."""
    even = (lines for lines in range(32, 257, 8) if lines % 64 == 0 or -(-batch // lines) * (lines - 8) < batch)
    return tuple(lines for lines in even if min(batch, 256) // 4 <= lines < batch + 64)


def _knobs(workload: Workload, device: Device) -> list[Knob]:
    batch, hopper = workload.size("batch"), _has_wgmma(device)
    own, by_warps = _has_own_variants(workload), batch <= 64 or not hopper
    offered = {
        "warps": own and by_warps, "vector": own and batch <= 2, "tiles": own and batch > 8,
        "direct": _may_convert(workload) if own else by_warps, "staged": not own and batch > 8,
        "dense": batch >= 64 and _fits_scratch(workload), "teams": _has_teams(workload, device),
    }  # fmt: skip

    def among(*names: str) -> tuple[str, tuple[str, ...]]:
        """Those that are offered. kernel.py's count at every batch, so that an override's error can name them."""
        return "variant", tuple(name for name in names if offered[name] or (own and name in OWN_VARIANTS))

    direct, warps = among(*_BY_WARPS, "vector"), among(*_BY_WARPS)
    lines = powers_of_two(16, min(next_power_of_two(batch), 128)) or (8,)
    knobs = [
        Knob("variant", tuple(name for name in offered if offered[name])),
        Ordered("ROWS", (8, 16, 32), when=direct),
        Ordered("BATCH", lines, when=among(*_BY_WARPS, *_BY_TILES, "dense")),
        Ordered("ACROSS", powers_of_two(1, max(2, _least_across(_columns(workload)))), when=direct),
        Ordered("SPLITS", (1, 2, 4, _MOST_SPLITS)),
        Knob("PREFETCH", (False, True), when=warps),
        Ordered("num_warps", (1, 2, 4, 8, 16)),
        Ordered("num_stages", (2, 3, 4) if hopper else (1, 2, 3), when=among(*_BY_TILES, "dense")),
        Ordered("COLUMNS", (64, 128, 256), when=among("dense")),
        Ordered("LINES", _even_lines(batch), when=among("teams")),
    ]
    if _may_convert(workload):
        knobs.append(Knob("PREPARE", (False,) if own else (False, True), when=among("direct")))
    if device.capability >= 70:
        knobs.append(Ordered("AHEAD", (0, 1, 2), when=among(*_BY_WARPS, "teams")))
    if device.capability >= 90:
        knobs.append(Knob("EARLY", (False, True)))
    return [knob for knob in knobs if not knob.when or knob.when[1]]


def space(workload: Workload, device: Device) -> Space:
    batch, n, steps = workload.size("batch"), _columns(workload), step_count(workload.size("k"))
    units, hopper = _units(device), _has_wgmma(device)

    of = per_config(partial(geometry, workload, device))

    def suits_rows(config: Config) -> bool:
        return config.get("ROWS") != (32 if config["variant"] == "vector" else 8)

    def suits_batch(config: Config) -> bool:
        if config["variant"] == "dense":
            return int(config["BATCH"]) >= 64
        if config["variant"] in _BY_TILES:
            return not hopper or int(config["BATCH"]) >= min(batch, 128) // 2
        return int(config.get("BATCH", 1)) <= (16 if hopper else 32)

    def suits_tiles(config: Config) -> bool:
        g = of(config)
        return config["variant"] not in _BY_TILES or (128 <= g.threads <= 256 and 2 * g.lines <= g.threads)

    def suits_dense(config: Config) -> bool:
        if config["variant"] != "dense":
            return True
        g = of(config)
        return 128 <= g.threads <= 256 and 32 <= g.rows * g.lines // g.threads <= 128 and config["SPLITS"] == 1

    def suits_teams(config: Config) -> bool:
        return config["variant"] != "teams" or (config["num_warps"], config["SPLITS"]) == (8, 1)

    def sees_whole_rows(config: Config) -> bool:
        return bool(config.get("PREPARE", True)) or config["SPLITS"] == 1 or workload.shape.get("norm") != "rms"

    def unless_large(holds: Callable[[Config], bool]) -> Callable[[Config], bool]:
        return lambda config: config["variant"] in ("dense", "teams") or holds(config)

    def lies_along(config: Config) -> bool:
        warps, across = int(config["num_warps"]), int(config.get("ACROSS", 0))
        return not across or warps // _MOST_ALONG <= across <= min(warps, max(warps // _MOST_ALONG, _least_across(n)))

    def fits_registers(config: Config) -> bool:
        g = of(config)
        if config["variant"] in _BY_TILES:
            return g.registers <= 272  # the widest tiles are worth a few spills
        return g.registers <= min(256, 65536 // g.threads)

    def all_busy(config: Config) -> bool:
        g = of(config)
        return g.along * int(config["SPLITS"]) < 2 * steps and g.along * (int(config["SPLITS"]) - 1) < steps

    def splits_pay(config: Config) -> bool:
        return config["SPLITS"] == 1 or (of(config).programs <= 2 * units and int(config["num_warps"]) <= 8)

    def warps_per_unit(config: Config) -> float:
        return of(config).programs * int(config["num_warps"]) / units

    def fills(config: Config) -> bool:
        g = of(config)
        return warps_per_unit(config) >= 4 or g.steps <= 2 or g.along == _MOST_ALONG or config["SPLITS"] == _MOST_SPLITS

    def looks_ahead(config: Config) -> bool:
        ahead = 0 if config["variant"] == "teams" else int(config.get("AHEAD", 0))
        if ahead == 2:
            return of(config).steps > 2 and config["SPLITS"] == 1 and not config["PREFETCH"]
        return not ahead or bool(config.get("EARLY"))

    return _Space(
        _knobs(workload, device),
        [
            Constraint("warps and direct need 16 or 32 ROWS, and vector 8 or 16", suits_rows),
            Constraint(
                "BATCH is at least 64 for dense, and at most 32 for warps and direct. On Hopper it is at most 16 for"
                " those, and at least half the batch or 64 for tiles and staged",
                suits_batch,
            ),
            Constraint(f"ACROSS must be the least that leaves at most {_MOST_ALONG} warps along k", lies_along),
            Constraint("tiles and staged need 128 or 256 threads, and twice their BATCH", suits_tiles),
            Constraint("dense needs 128 or 256 threads with 32 to 128 sums each, and one split", suits_dense),
            Constraint("teams needs 8 warps and one split", suits_teams),
            Constraint("a norm needs PREPARE, or one split", sees_whole_rows),
            Constraint("a thread's weights, inputs and sums must fit its registers", fits_registers),
            Constraint("the tiles must fit shared memory", lambda c: of(c).shared <= (device.shared_kb or 48) * 1024),
            Constraint("all SPLITS and most warps must get a step", all_busy),
            Constraint("one warp suits only a k of one step", lambda c: c["num_warps"] != 1 or steps == 1),
            Constraint("SPLITS must make at most two programs for each unit, of at most 8 warps", splits_pay),
            Constraint("k must be divided until each unit has 4 warps", unless_large(fills)),
            Constraint(
                "k must not be divided until each unit has over 32 warps",
                lambda c: of(c).along <= 2 or warps_per_unit(c) <= 32,
            ),
            Constraint("AHEAD=1 needs EARLY. AHEAD=2 needs three steps, one split and no PREFETCH", looks_ahead),
            Constraint("the rows must make fewer than 2^16 tiles", unless_large(lambda c: n <= 65535 * of(c).rows)),
        ],
    )


def takes_teams(workload: Workload, device: Device) -> bool:
    """By rule, in place of what `kernels_by_rule` says."""
    if not _has_teams(workload, device):
        return False
    return workload.size("batch") > _DENSE_ABOVE or int(_teams_by_rule(workload, device)["LINES"]) >= _LEAST_LINES


def default(workload: Workload, device: Device) -> Config:
    """As many warps as the GPU holds at once. On Hopper, tiles from a batch of 33 on, or 17 if they fill it."""
    if takes_teams(workload, device):
        return _teams_by_rule(workload, device)
    batch, n, kernels = workload.size("batch"), _columns(workload), kernels_by_rule(workload)
    tiled = _has_wgmma(device) and batch > (16 if n >= 64 * _units(device) else 32)
    wish = _tiles_by_rule(workload, _units(device)) if tiled else _warps_by_rule(workload, device)
    if kernels == "dense":
        wish = _dense_by_rule(workload, device)
    elif kernels == "joined":
        wish |= {"variant": "staged" if tiled else "direct", "PREPARE": not _converts_by_rule(workload)}
        wish |= {} if wish["PREPARE"] else {"SPLITS": 1}
        if wish["num_warps"] == _MOST_ALONG and "Q6_K" in _formats(workload):
            wish["PREFETCH"] = False  # as timed for Llama's down projection
    return space(workload, device).nearest_valid(wish | {"EARLY": True})


def promising(workload: Workload, device: Device) -> Iterator[Config]:
    """`teams` by rule. And where the rule takes one of fused_quant_linear's variants, its config and the neighbours."""
    if _has_teams(workload, device):
        yield _teams_by_rule(workload, device)
    if (config := default(workload, device))["variant"] not in OWN_VARIANTS:
        yield config
        near = space(workload, device).neighbours(config)
        yield from (each for each in near if each["variant"] == config["variant"] and each.get("EARLY", True))


def _dense_by_rule(workload: Workload, device: Device) -> dict[str, Value]:
    """The widest tiles if they fill the GPU, since those win for matmul."""
    tiles = -(-workload.size("batch") // 128) * -(-_columns(workload) * _passes(workload) // 256)
    columns, stages = (256, 4) if _has_wgmma(device) and 10 * tiles >= 9 * _units(device) else (128, 3)
    wish: dict[str, Value] = {"variant": "dense", "BATCH": 128, "COLUMNS": columns, "SPLITS": 1, "num_stages": stages}
    return wish | {"num_warps": 8 if _has_wgmma(device) else 4}


def _teams_by_rule(workload: Workload, device: Device) -> Config:
    """The tile with which the busiest multiprocessor ends first."""

    def duration(config: Config) -> int:
        g = geometry(workload, device, config)
        return -(-g.programs // _units(device)) * (g.lines + _UNPACK_LINES)

    wish: Config = {"variant": "teams", "SPLITS": 1, "num_warps": 8, "EARLY": True}
    heights = _even_lines(workload.size("batch"))
    return min(({**wish, "AHEAD": int(lines < 192), "LINES": lines} for lines in heights), key=duration)


def _tiles_by_rule(workload: Workload, units: int) -> dict[str, Value]:
    batch, n = workload.size("batch"), _columns(workload)
    lean = _words(workload) <= _WORDS["Q4_K"] and _passes(workload) == 1
    widest = lean and batch > 64 and 2 * -(-n // 128) * -(-batch // 128) > units
    lines, warps = (32, 4) if batch <= 32 else (128 if widest else 64, 8)
    programs = -(-n // (16 * warps)) * -(-batch // lines)
    splits = _floor_power(min(units * 8 // warps // programs, step_count(workload.size("k"))))
    return {"variant": "tiles", "BATCH": lines, "SPLITS": splits, "num_warps": warps, "num_stages": 3}


def _warps_by_rule(workload: Workload, device: Device) -> dict[str, Value]:
    units, early = _units(device), device.capability >= 90
    batch, n, steps = workload.size("batch"), _columns(workload), step_count(workload.size("k"))
    formats, (lines, least) = _formats(workload), (8, 2 * _passes(workload)) if batch <= 8 else (16, 4)
    rows, resident = (32, 8) if batch > 8 or ("Q5_K" in formats and n > 64 * units) else (16, 16)
    programs, across = -(-n // rows) * -(-batch // lines), _least_across(n)
    along = min(max(_floor_power(resident * units // programs), least), _MOST_ALONG, next_power_of_two(steps))
    splits = _floor_power(min(units // programs, steps // (4 * along)))  # the second launch must pay
    lean = "Q8_0" not in formats  # with Q8_0's words, a second step would cost resident warps
    prefetch = lean and batch <= 8 and steps > 2 * along * splits
    wish: dict[str, Value] = {"variant": "warps", "ROWS": rows, "BATCH": lines, "ACROSS": across, "SPLITS": splits}
    return wish | {"num_warps": along * across, "PREFETCH": prefetch, "AHEAD": int(lean and early)}


def features(workload: Workload, device: Device, config: Config) -> dict[str, float]:
    g, needed, splits = geometry(workload, device, config), work(workload), int(config["SPLITS"])
    batch, tiled = workload.size("batch"), config["variant"] in (*_BY_TILES, "teams")
    n, dense = _columns(workload) * _passes(workload), config["variant"] == "dense"
    turn_bytes = gguf_bytes(weights_of(workload)[0][0], g.rows, g.along * STEP)
    prepares = bool(config.get("PREPARE", True))
    depth = min(g.steps, max(2 if tiled or config.get("PREFETCH") else 1, int(config.get("AHEAD", 0))))
    common = streaming_features(device, needed.bytes, g.programs, g.threads, g.registers, turn_bytes * depth, g.steps)
    unpacked = g.programs * g.steps * g.along * g.rows * STEP * (1 if dense else _passes(workload))
    input_bytes = unpacked / g.rows * min(g.lines, batch) * 2
    waves, per_unit = common["waves"], common["programs_per_unit"]
    return common | {
        "steps_in_all_waves": math.ceil(waves) * g.steps,
        "busiest_unit_over_mean": math.ceil(per_unit) / per_unit,
        # Launches that start early and find room crowd onto some of the units.
        "early_launches_resident": 1 / waves if config.get("EARLY") else 0,
        "tile_fill": needed.flops / (2 * unpacked * g.lines),
        "unpacks_per_weight": 1 if dense else unpacked / (n * workload.size("k")),
        "flops_per_byte": needed.flops / needed.bytes,
        "input_reads_over_moved": input_bytes / needed.bytes,
        "input_loads_over_moved": input_bytes * int(config.get("ACROSS", 1)) / needed.bytes,
        "partial_sums_over_moved": (splits > 1) * 8 * splits * batch * n / needed.bytes,
        "launches": 1 + (splits > 1) + prepares * (tiled or _needs_conversion(workload)) + dense,
        "warps_along": g.along,
        "shared_over_limit": g.shared / ((device.shared_kb or 48) * 1024),
    }
