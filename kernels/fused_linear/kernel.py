"""fused_linear: an input times up to three weights in one launch, with the steps before and after folded in.

- row:   one row, by plain multiplications. A program reads a few whole rows of one weight, and applies the norm itself.
- tiles: tensor cores. A small launch applies the norm first. With SPLITS, a last one adds the partial sums in order.

fitted.py has a third variant, for Hopper.

On Hopper each launch starts while the one before it ends, and meanwhile asks the L2 cache for its weights. That
reads nothing, so it is right even if the launch before is still writing them.
"""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from space.device import Device
from space.knobs import Config, next_power_of_two
from space.plan import Launch, Plan, Spec, cdiv, launch_options, tensors_of
from tiletune.kernels.folding import rescale, row_moments
from tiletune.kernels.fused_linear.joined import owner, pick, pick_size, store_owned
from tiletune.kernels.fused_linear.layout import (
    MOST_WEIGHTS,
    FusedCall,
    activation_of,
    column_terms,
    is_transposed,
    result_widths,
    row_count,
)
from tiletune.kernels.tile_order import tile_position

_SIZES = ["m", "pieces", "steps", "column_tiles"]  # one binary serves all values of these
_GROUP = tl.constexpr(8)  # rows of tiles that run side by side, so that they share operands in the cache
_SUM_BLOCK, _SMALL = 256, {"num_warps": 2, "num_stages": 1}


@triton.jit
def _prefetch(w_ptr, column, n, pitch, depth, k, AHEAD: tl.constexpr, BLOCK_N: tl.constexpr, THREADS: tl.constexpr):
    """Ask the cache for AHEAD elements of each of a tile's rows. One thread asks for one row."""
    lane = tl.arange(0, max(THREADS, BLOCK_N))
    size = tl.minimum(k - depth, AHEAD) * (w_ptr.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [
            (w_ptr + (column + lane).to(tl.int64) * pitch + depth).to(tl.int64, bitcast=True),
            tl.where((lane < BLOCK_N) & (column + lane < n), size, 0),
        ],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _tile(
    source, row, depth, rows, k, pitch, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """[ROWS, BLOCK_K] of the input or of a weight, with zeros outside it."""
    if TMA:
        tile = source.load([depth, row]).T if TRANSPOSED else source.load([row, depth])
    else:
        offs_r, offs_k = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_K)[None, :]
        if TRANSPOSED:
            ptrs = source + (tl.cast(depth, tl.int64) * pitch + row) + (offs_k * pitch + offs_r)
        else:
            ptrs = source + (tl.cast(row, tl.int64) * pitch + depth) + (offs_r * pitch + offs_k)
        tile = tl.load(ptrs, mask=(offs_r < rows - row) & (offs_k < k - depth), other=0.0, eviction_policy=EVICT)
    return tile


@triton.jit
def _row_products(w, x, FOLD: tl.constexpr):
    """Sums of FOLD neighbours, which one thread holds. So few registers carry the sums, and no thread waits."""
    return tl.sum(tl.reshape(w.to(tl.float32) * x, [w.shape[0], w.shape[1] // FOLD, FOLD]), 2)


@triton.jit
def fused_row(
    x_ptr, w0, w1, w2, outs, biases, residual_ptr, scale_ptr, shift_ptr, widths, pitches, k, eps, offset,
    NORM: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, FOLD: tl.constexpr, AHEAD: tl.constexpr, THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    which, column = owner(tl.program_id(0), widths, BLOCK_N)
    w_ptr = pick((w0, w1, w2), which, len(outs))
    n, pitch = pick_size(widths, which, len(outs)), pick_size(pitches, which, len(outs))
    if AHEAD:
        _prefetch(w_ptr, column, n, pitch, 0, k, AHEAD, BLOCK_N, THREADS)
        if GATED:
            _prefetch(w1, column, n, pitches[1], 0, k, AHEAD, BLOCK_N, THREADS)
        if scale_ptr is not None:  # by the first program alone
            _prefetch(scale_ptr, tl.program_id(0), 1, 0, 0, k, 16384, 1, THREADS)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    if NORM == "layer":
        mean, scale = row_moments(x_ptr, k, eps, NORM, 8 * THREADS)

    sums, gated_sums = (
        tl.zeros([BLOCK_N, BLOCK_K // FOLD], tl.float32),
        tl.zeros([BLOCK_N, BLOCK_K // FOLD], tl.float32),
    )
    squares = tl.zeros([1, BLOCK_K // FOLD], tl.float32)
    for depth in range(0, k, BLOCK_K):
        w = _tile(w_ptr, column, depth, n, k, pitch, BLOCK_N, BLOCK_K, TRANSPOSED, False, "evict_first")
        if GATED:
            up = _tile(w1, column, depth, n, k, pitches[1], BLOCK_N, BLOCK_K, TRANSPOSED, False, "evict_first")
        offs_k = depth + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_ptr + offs_k, mask=offs_k < k, other=0.0).to(tl.float32)
        if NORM == "rms":  # its factor is the same for all of the row, so the sums can take it afterwards
            squares += _row_products(x, x, FOLD)
        if NORM == "layer":
            x = (x - mean) * scale
        x = rescale(x, scale_ptr, shift_ptr, offs_k, offs_k < k, offset)
        sums += _row_products(w, x, FOLD)
        if GATED:
            gated_sums += _row_products(up, x, FOLD)

    factor = tl.rsqrt(tl.sum(squares) / k + eps) if NORM == "rms" else 1.0
    result = (tl.sum(sums, 1) * factor)[None, :]
    gated = (tl.sum(gated_sums, 1) * factor)[None, :] if GATED else None
    columns = column + tl.arange(0, BLOCK_N)[None, :]
    store_owned(outs, result, gated, biases, residual_ptr, which, tl.zeros([1, 1], tl.int32), columns, 1, n, ACTIVATION)


@triton.jit
def fused_norm(
    x_ptr, normalised_ptr, scale_ptr, shift_ptr, k, eps, offset, NORM: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    first = tl.program_id(0).to(tl.int64) * k
    mean, scale = row_moments(x_ptr + first, k, eps, NORM, BLOCK)
    for start in range(0, k, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = (tl.load(x_ptr + first + offs, mask=offs < k).to(tl.float32) - mean) * scale
        x = rescale(x, scale_ptr, shift_ptr, offs, offs < k, offset)
        tl.store(normalised_ptr + first + offs, x.to(normalised_ptr.dtype.element_ty), mask=offs < k)


@triton.jit
def _place(piece, m, column_tiles, widths, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """A piece's stretch of k, its first row, its column of tiles, and which result's columns those are."""
    row_tiles = tl.cdiv(m, BLOCK_M)
    split, tile = piece // (row_tiles * column_tiles), piece % (row_tiles * column_tiles)
    down, across = tile_position(tile, row_tiles, column_tiles, _GROUP)
    which, column = owner(across, widths, BLOCK_N)
    return split, down * BLOCK_M, across, which, column


@triton.jit
def _piece(
    piece, x, weights, outs, biases, residual_ptr, partials_ptr, widths, pitches, m, k, steps, column_tiles,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, TRANSPOSED: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    split, row, tile, which, column = _place(piece, m, column_tiles, widths, BLOCK_M, BLOCK_N)
    source = pick(weights, which, len(outs))
    n, pitch = pick_size(widths, which, len(outs)), pick_size(pitches, which, len(outs))
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    gated_sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32) if GATED else None
    for step in range(steps):
        depth = (split * steps + step) * BLOCK_K
        rows = _tile(x, row, depth, m, k, k, BLOCK_M, BLOCK_K, False, False, "")
        w = _tile(source, column, depth, n, k, pitch, BLOCK_N, BLOCK_K, TRANSPOSED, False, "")
        if GATED:
            up = _tile(weights[1], column, depth, n, k, pitches[1], BLOCK_N, BLOCK_K, TRANSPOSED, False, "")
        sums = tl.dot(rows, w.T, sums, input_precision="ieee")
        if GATED:
            gated_sums = tl.dot(rows, up.T, gated_sums, input_precision="ieee")

    offs_m, offs_n = row + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
    if partials_ptr is None and BLOCK_N >= 256 and not GATED:  # in halves, for the registers' sake
        left, right = tl.split(tl.permute(tl.reshape(sums, [BLOCK_M, 2, BLOCK_N // 2]), [0, 2, 1]))
        half = column + tl.arange(0, BLOCK_N // 2)[None, :]
        store_owned(outs, left, None, biases, residual_ptr, which, offs_m, half, m, n, ACTIVATION)
        store_owned(outs, right, None, biases, residual_ptr, which, offs_m, half + BLOCK_N // 2, m, n, ACTIVATION)
    elif partials_ptr is None:
        store_owned(outs, sums, gated_sums, biases, residual_ptr, which, offs_m, column + offs_n, m, n, ACTIVATION)
    else:  # as [splits, m, 2 if gated, column_tiles * BLOCK_N]
        width = column_tiles * BLOCK_N
        ptrs = partials_ptr + (split * m + offs_m) * (2 * width if GATED else width) + tile * BLOCK_N + offs_n
        tl.store(ptrs, sums, mask=offs_m < m)
        if GATED:
            tl.store(ptrs + width, gated_sums, mask=offs_m < m)


@triton.jit(do_not_specialize=_SIZES)
def fused_tiles(
    x, w0, w1, w2, outs, biases, residual_ptr, partials_ptr, widths, pitches, m, k, pieces, steps, column_tiles,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, TRANSPOSED: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PERSISTENT: tl.constexpr, AHEAD: tl.constexpr,
    THREADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if AHEAD:
        split, _, _, which, column = _place(tl.program_id(0), m, column_tiles, widths, BLOCK_M, BLOCK_N)
        n, pitch = pick_size(widths, which, len(outs)), pick_size(pitches, which, len(outs))
        depth, end = split * steps * BLOCK_K, tl.minimum((split + 1) * steps * BLOCK_K, k)
        _prefetch(pick((w0, w1, w2), which, len(outs)), column, n, pitch, depth, end, AHEAD, BLOCK_N, THREADS)
        if GATED:
            _prefetch(w1, column, n, pitches[1], depth, end, AHEAD, BLOCK_N, THREADS)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    tl.assume(steps > 0)  # with a path around the loop, ptxas waits for each product before it starts the next
    if PERSISTENT:
        for piece in tl.range(tl.program_id(0), pieces, tl.num_programs(0), flatten=not GATED):
            _piece(
                piece, x, (w0, w1, w2), outs, biases, residual_ptr, partials_ptr, widths, pitches, m, k, steps,
                column_tiles, ACTIVATION, GATED, TRANSPOSED, BLOCK_M, BLOCK_N, BLOCK_K,
            )  # fmt: skip
    else:
        _piece(
            tl.program_id(0), x, (w0, w1, w2), outs, biases, residual_ptr, partials_ptr, widths, pitches, m, k, steps,
            column_tiles, ACTIVATION, GATED, TRANSPOSED, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip


@triton.jit(do_not_specialize=_SIZES)
def fused_sum(
    partials_ptr, outs, biases, residual_ptr, widths, m, column_tiles, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    tile, width = tl.program_id(0), column_tiles * BLOCK_N
    which, column = owner(tile, widths, BLOCK_N)
    offs_m, offs_n = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_N)[None, :]
    sums = tl.zeros([ROWS, BLOCK_N], tl.float32)
    gated_sums = tl.zeros([ROWS, BLOCK_N], tl.float32) if GATED else None
    for split in tl.static_range(SPLITS):
        ptrs = partials_ptr + (split * m + offs_m) * (2 * width if GATED else width) + tile * BLOCK_N + offs_n
        sums += tl.load(ptrs, mask=offs_m < m)
        if GATED:
            gated_sums += tl.load(ptrs + width, mask=offs_m < m)
    n = pick_size(widths, which, len(outs))
    store_owned(outs, sums, gated_sums, biases, residual_ptr, which, offs_m, column + offs_n, m, n, ACTIVATION)


def plan_portable(call: FusedCall, config: Config, device: Device) -> Plan:
    x, widths, transposed = call.input, tuple(result_widths(call)), is_transposed(call)
    k, block_n, overlap = x.shape[-1], int(config["BLOCK_N"]), device.capability >= 90
    outs = tuple(Spec(f"out{at}", (*x.shape[:-1], n), x.dtype) for at, n in enumerate(widths))
    pitches = tuple(weight.stride(transposed) for weight in call.weights)
    aligned = all(each.aligned for each in tensors_of(call)) and math.gcd(k, *pitches) % 8 == 0
    ahead = int(config.get("PREFETCH", 0)) * 1024 // (block_n * x.itemsize * (1 + call.gated))
    args = {
        **config, **dict(zip(("w0", "w1", "w2"), [*call.weights, *[None] * MOST_WEIGHTS], strict=False)),
        "x_ptr": x, "outs": outs, "biases": column_terms(call), "residual_ptr": call.residual,
        "scale_ptr": call.norm_weight, "shift_ptr": call.norm_bias, "widths": widths, "pitches": pitches, "k": k,
        "column_tiles": sum(cdiv(n, block_n) for n in widths), "eps": call.eps, "offset": call.norm_offset,
        "NORM": call.norm, "ACTIVATION": activation_of(call), "GATED": call.gated, "TRANSPOSED": transposed,
        "AHEAD": ahead if overlap and aligned and not transposed else 0, "OVERLAP": overlap,
        "THREADS": int(config["num_warps"]) * device.warp_size, "FOLD": 1 if transposed else 16 // x.itemsize,
    }  # fmt: skip
    options = launch_options(config) | ({"launch_pdl": True} if overlap else {})
    if config["variant"] == "row":
        launch = Launch(fused_row, (args["column_tiles"],), args, options | {"num_stages": 1})
        return Plan(outs[0], (launch,), others=outs[1:])
    launches, scratch = _plan_tiles(call, args, options, device)
    return Plan(outs[0], tuple(launches), tuple(scratch), others=outs[1:])


def plan_norm(call: FusedCall, device: Device) -> tuple[Launch, Spec]:
    """The launch that applies the norm, and its result."""
    x, k, overlap = call.input, call.input.shape[-1], device.capability >= 90
    normalised = Spec("normalised", x.shape, x.dtype)
    args = {
        "x_ptr": x, "normalised_ptr": normalised, "scale_ptr": call.norm_weight, "shift_ptr": call.norm_bias, "k": k,
        "eps": call.eps, "offset": call.norm_offset, "NORM": call.norm, "BLOCK": min(next_power_of_two(k), 4096),
        "OVERLAP": overlap,
    }  # fmt: skip
    options = {"num_warps": 4, "num_stages": 1} | ({"launch_pdl": True} if overlap else {})
    return Launch(fused_norm, (row_count(call),), args, options), normalised


def _plan_tiles(call: FusedCall, args: dict, options: dict, device: Device) -> tuple[list[Launch], list[Spec]]:
    x, m, k, launches, scratch = call.input, row_count(call), args["k"], [], []
    block_m, block_n, block_k = (int(args[f"BLOCK_{name}"]) for name in "MNK")
    if call.norm != "none":
        norm, x = plan_norm(call, device)
        launches, scratch = [norm], [x]

    steps = cdiv(k, block_k * int(args.get("SPLITS", 1)))
    splits, resident = cdiv(k, block_k * steps), int(args.get("PERSIST", 0)) * device.units
    pieces, partials = splits * cdiv(m, block_m) * args["column_tiles"], None
    if splits > 1:
        width = (1 + call.gated) * args["column_tiles"] * block_n
        scratch.append(partials := Spec("partials", (splits, m, width), "float32"))
    args = args | {"x": x, "m": m, "pieces": pieces, "steps": steps, "partials_ptr": partials}
    launches.append(
        Launch(fused_tiles, (min(pieces, resident or pieces),), args | {"PERSISTENT": resident > 0}, options)
    )
    if splits > 1:
        rows = max(1, _SUM_BLOCK // block_n)
        own = {"SPLITS": splits, "ROWS": rows}
        launches.append(Launch(fused_sum, (args["column_tiles"], cdiv(m, rows)), args | own, options | _SMALL))
    return launches, scratch
