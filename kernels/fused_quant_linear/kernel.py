"""fused_quant_linear: an input times up to three quantized weights of any formats, with the steps around folded in.

sums.py has the variants `direct` and `staged`, whose programs each take some rows of one weight, or of a gate's two.
dense.py and teams.py have the others. Where a product cannot take the input as it is, small launches first apply the
norm, and convert it to f16.
"""

import itertools
import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from space.device import Device
from space.knobs import Config, next_power_of_two
from space.plan import Descriptor, Launch, Plan, Spec, cdiv, launch_options
from tiletune.kernels.fused_linear.joined import owner, pick, pick_size, store_owned
from tiletune.kernels.fused_linear.kernel import fused_norm, fused_sum
from tiletune.kernels.fused_linear.layout import Tile
from tiletune.kernels.fused_quant_linear.dense import quant_dense, quant_unpack
from tiletune.kernels.fused_quant_linear.layout import FusedQuantCall, result_columns, weight_rows
from tiletune.kernels.fused_quant_linear.sums import Split, send_for_weights, weight_sums
from tiletune.kernels.fused_quant_linear.teams import quant_teams
from tiletune.kernels.hopper import Swizzled
from tiletune.kernels.quant_linear.decoding import coding_of
from tiletune.kernels.quant_linear.kernel import _NARROW, quant_prepare
from tiletune.kernels.quant_linear.layout import STEP, step_count

_SQUARES = 24  # of x, in the stages of `teams`. The rest of shared memory is for the results


@triton.jit
def _program(
    x_ptr, gains_ptr, weights, outs, biases, residual_ptr, scale_ptr, partials_ptr, widths, batch, blocks, end,
    column_tiles, eps, offset, tile, CODING: tl.constexpr, GATED: tl.constexpr, SPLIT: tl.constexpr,
    ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """GATED is the second weight's coding if there is a gate, and else None."""
    BLOCK_N: tl.constexpr = SPLIT.across * SPLIT.rows
    first_line = (tl.program_id(0) % (tl.num_programs(0) // column_tiles)).to(batch.dtype) * SPLIT.lines
    which, first_row = owner(tile, widths, BLOCK_N)
    w_ptr, n = pick(weights, which, len(outs)), pick_size(widths, which, len(outs)).to(batch.dtype)
    send_for_weights(w_ptr, first_row, n, blocks, CODING, SPLIT)
    if GATED is not None:
        send_for_weights(weights[1], first_row, n, blocks, GATED, SPLIT)
    if OVERLAP:
        gdc_wait()
    sums = weight_sums(
        w_ptr, x_ptr, gains_ptr, scale_ptr, first_row, first_line, batch, n, blocks, end, eps, offset, CODING, SPLIT
    )
    gated_sums = None if GATED is None else weight_sums(
        weights[1], x_ptr, gains_ptr, scale_ptr, first_row, first_line, batch, n, blocks, end, eps, offset, GATED, SPLIT
    )  # fmt: skip
    lines, offs = first_line + tl.arange(0, SPLIT.lines)[None, :], tl.arange(0, BLOCK_N)[:, None]
    if partials_ptr is None:
        store_owned(outs, sums, gated_sums, biases, residual_ptr, which, lines, first_row + offs, batch, n, ACTIVATION)
    else:  # as `fused_sum` reads them
        width = column_tiles * BLOCK_N
        ptrs = partials_ptr + (tl.program_id(1) * batch + lines) * (width if GATED is None else 2 * width)
        tl.store(ptrs + tile * BLOCK_N + offs, sums, mask=lines < batch)
        if GATED is not None:
            tl.store(ptrs + width + tile * BLOCK_N + offs, gated_sums, mask=lines < batch)


@triton.jit(do_not_specialize=["batch", "blocks", "end", "column_tiles"])
def quant_joined(
    x_ptr, gains_ptr, weights, outs, biases, residual_ptr, scale_ptr, partials_ptr, widths, batch: tl.int64,
    blocks: tl.int64, end, column_tiles, eps, offset, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    KINDS: tl.constexpr, SPLIT: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, INDEX: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """FIRST to THIRD are the weights' codings. KINDS names the first weight of each one's, and only that gets code."""
    if OVERLAP:
        gdc_launch_dependents()
    tile = tl.program_id(0) // (tl.num_programs(0) // column_tiles)
    which, _ = owner(tile, widths, SPLIT.across * SPLIT.rows)
    for at in tl.static_range(len(outs)):
        if KINDS[at] == at:  # noqa: SIM102
            if pick_size(KINDS, which, len(outs)) == at:
                _program(
                    x_ptr, gains_ptr, weights, outs, biases, residual_ptr, scale_ptr, partials_ptr, widths,
                    batch.to(INDEX), blocks.to(INDEX), end, column_tiles, eps, offset, tile,
                    FIRST if at == 0 else SECOND if at == 1 else THIRD, SECOND if GATED else None, SPLIT, ACTIVATION,
                    OVERLAP,
                )  # fmt: skip


class _Steps:
    """A plan while it is made. `args` serve all of its launches."""

    def __init__(self, call: FusedQuantCall, config: Config, device: Device) -> None:
        x, widths, overlap = call.input, tuple(result_columns(call)), device.capability >= 90
        self.batch, self.k = batch, k = math.prod(x.shape[:-1]), x.shape[-1]
        self.outs = tuple(Spec(f"out{at}", (*x.shape[:-1], n), x.dtype) for at, n in enumerate(widths))
        self.codings = tuple(coding_of(format, k, device.capability >= 53) for format in call.formats.split())
        self.launches: list[Launch] = []
        self.scratch: list[Spec] = []
        self._call, self._early = call, bool(config.get("EARLY"))
        sums = int(config["SPLITS"]) * (batch + 128) * (sum(weight_rows(call)) + 2048)
        wide = max(*(packed.shape[0] for packed in call.weights), (batch + 128) * (k + 16 * STEP), sums) > _NARROW
        self.args = {
            "x_ptr": x, "gains_ptr": None, "outs": self.outs, "biases": tuple(call.biases) or None,
            "residual_ptr": call.residual, "scale_ptr": call.norm_weight, "shift_ptr": call.norm_bias, "widths": widths,
            "batch": batch, "m": batch, "k": k, "blocks": k // 32, "end": step_count(k), "eps": call.eps,
            "offset": call.norm_offset, "NORM": call.norm, "ACTIVATION": call.activation, "GATED": call.gated,
            "INDEX": tl.int64 if wide else tl.int32, "OVERLAP": overlap,
        }  # fmt: skip

    def buffer(self, name: str, shape: tuple, dtype: str) -> Spec:
        self.scratch.append(Spec(name, shape, dtype))
        return self.scratch[-1]

    def launch(self, kernel: object, grid: tuple, own: dict, options: dict) -> None:
        follows = {"launch_pdl": True} if self.args["OVERLAP"] and (self.launches or self._early) else {}
        self.launches.append(Launch(kernel, grid, self.args | own, options | follows))

    def prepare_input(self, tiled: bool) -> None:
        """So that x is normalised, aligned and in f16."""
        x, batch, k = self._call.input, self.batch, self.k
        if self._call.norm != "none":
            x = self.buffer("normalised", (batch, k), x.dtype)
            own = {"normalised_ptr": x, "BLOCK": min(next_power_of_two(k), 4096)}
            self.launch(fused_norm, (batch,), own, {"num_warps": 4})
        self.args |= {"x_ptr": x, "scale_ptr": None}
        if tiled or x.dtype != "float16" or not x.aligned:
            self.args["x_ptr"] = self.buffer("x", (batch, step_count(k) * STEP if tiled else k), "float16")
            self.args["gains_ptr"] = self.buffer("gains", (batch,), "float32")
            own = {"in_ptr": x, "BLOCK": 4096 if k <= 4096 else 8192, "TILED": tiled}
            self.launch(quant_prepare, (batch,), own, {"num_warps": 8})

    def weight_args(self) -> dict:
        own = {"weights": tuple(self._call.weights), "KINDS": tuple(map(self.codings.index, self.codings))}
        return own | dict(itertools.zip_longest(("FIRST", "SECOND", "THIRD"), self.codings))

    def finished(self) -> Plan:
        return Plan(self.outs[0], tuple(self.launches), tuple(self.scratch), others=self.outs[1:])


def plan_joined(call: FusedQuantCall, config: Config, device: Device) -> Plan:
    steps, x, staged = _Steps(call, config, device), call.input, config["variant"] == "staged"
    splits, warps, columns = int(config["SPLITS"]), int(config["num_warps"]), int(config["BATCH"])
    across, rows, widths = int(config.get("ACROSS", warps)), int(config.get("ROWS", 16)), steps.args["widths"]
    ready = call.norm == "none" and x.dtype == "float16" and x.aligned
    converts = not (ready or config.get("PREPARE", True))
    if not converts:
        steps.prepare_input(staged)
    lines, block_n = next_power_of_two(steps.batch) if converts else columns, across * rows
    split = Split(
        staged, warps, across, rows, columns, lines, converts, converts and call.norm == "rms",
        any(n % block_n for n in widths), bool(config.get("PREFETCH")), int(config.get("AHEAD", 0)),
    )  # fmt: skip
    tiles = sum(cdiv(n, block_n) for n in widths)
    parts = splits, steps.batch, (1 + call.gated) * tiles * block_n
    steps.args["partials_ptr"] = steps.buffer("partials", parts, "float32") if splits > 1 else None
    steps.args["column_tiles"] = tiles
    own = steps.weight_args() | {"SPLIT": split}
    steps.launch(quant_joined, (tiles * cdiv(steps.batch, lines), splits), own, launch_options(config))
    if splits > 1:
        own = {"BLOCK_N": block_n, "SPLITS": splits, "ROWS": (each := max(1, 256 // block_n))}
        steps.launch(fused_sum, (tiles, cdiv(steps.batch, each)), own, {"num_warps": 2})
    return steps.finished()


def plan_dense(call: FusedQuantCall, config: Config, device: Device) -> Plan:
    steps, starts = _Steps(call, config, device), (0, *itertools.accumulate(weight_rows(call)))
    batch, k, block_m, block_n = steps.batch, steps.k, int(config["BATCH"]), int(config["COLUMNS"]) // (1 + call.gated)
    steps.prepare_input(False)
    x, dense = steps.args["x_ptr"], steps.buffer("dense", (starts[-1], k), "float16")
    steps.args["units_ptr"] = steps.buffer("units", (starts[-1],), "float32")
    warps = min(next_power_of_two(step_count(k)), 8)
    for packed, coding, before, n in zip(call.weights, steps.codings, starts, weight_rows(call), strict=False):
        own = {"dense_ptr": dense, "w_ptr": packed, "n": n, "before": before, "CODING": coding, "WARPS": warps}
        steps.launch(quant_unpack, (cdiv(n, 8),), own, {"num_warps": warps})
    tiles = sum(cdiv(n, block_n) for n in steps.args["widths"])
    tma = device.capability // 10 == 9 or device.arch == "cpu"
    own = {
        "x": Descriptor(x, (batch, k), (k, 1), (block_m, 64)) if tma else x,
        "dense": Descriptor(dense, dense.shape, (k, 1), (block_n, 64)) if tma else dense,
        "starts": starts, "column_tiles": tiles, "BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": 64, "TMA": tma,
    }  # fmt: skip
    steps.launch(quant_dense, (tiles * cdiv(batch, block_m),), own, launch_options(config))
    return steps.finished()


def plan_teams(call: FusedQuantCall, config: Config, device: Device) -> Plan:
    """Positions in the weights must fit 32 bits."""
    steps, lines, parts = _Steps(call, config, device), int(config["LINES"]), 1 + call.gated
    steps.prepare_input(True)
    x, squares = steps.args["x_ptr"], cdiv(lines, 64)
    tile = Tile(True, 2, lines, 0, parts, 1, squares, squares, min(_SQUARES // squares, 8), 0)
    tiles_m, tiles_n = cdiv(steps.batch, lines), sum(cdiv(n, 128 // parts) for n in steps.args["widths"])
    own = steps.weight_args() | {
        "x": Swizzled(x, x.shape, (x.shape[1], 1), (64, 64)),
        "x_thin": Swizzled(x, x.shape, (x.shape[1], 1), (8, 64)) if lines % 64 else None,
        "tiles_m": tiles_m, "tiles_n": tiles_n, "group": min(tiles_m, 8), "T": Tile(*map(tl.constexpr, tile)),
        "AHEAD": config["AHEAD"],
    }  # fmt: skip
    steps.launch(quant_teams, (min(tiles_m * tiles_n, device.units),), own, {"num_warps": 4})
    return steps.finished()


def plan(call: FusedQuantCall, config: Config, device: Device) -> Plan:
    return {"dense": plan_dense, "teams": plan_teams}.get(str(config["variant"]), plan_joined)(call, config, device)
