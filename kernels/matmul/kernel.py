"""matmul: batches of [m, k] times [k, n], plus a bias, accumulated in f32.

This kernel serves two variants, and teams.py has a third. The two differ in how tiles reach shared memory:

- plain: by loads through pointers, on any GPU and for any alignment.
- tma:   by the tensor memory accelerator. Operands that it cannot address take the plain way.

A piece of work is one tile of the result over one of SPLITS stretches of k. With several stretches the pieces leave
partial sums, and a second launch adds them in a fixed order. Both launches start while the one before them ends.
"""

import math
from functools import partial

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from space.device import Device
from space.knobs import Config
from space.plan import Descriptor, Launch, Plan, Spec, cdiv, launch_options
from tiletune.kernels.matmul.layout import ProductCall, Stored, column_parts, sizes_of, stored
from tiletune.kernels.matmul.teams import plan_teams
from tiletune.kernels.tile_order import tile_position

# One binary serves all values of these.
_SIZES = [
    "m", "n", "k", "a_pitch", "b_pitch", "a_step", "b_step", "batch", "pieces", "steps", "group", "count", "splits",
]  # fmt: skip
_NARROW = 1 << 22  # a pitch up to which positions within a tile fit 32 bits
_SUM_BLOCK = 512
# In place of a tile that only teams can hold.
_MODEST = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "num_stages": 3, "num_warps": 8}


@triton.jit
def _pointers(ptr, matrix, row, column, extent, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr):
    """A tile's addresses and mask. Rounding to VECTOR changes nothing, but tells Triton the alignment."""
    rows, columns, pitch, step = extent
    pitch, offs_r, offs_c = pitch // VECTOR * VECTOR, tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    corner_ptr = ptr + (matrix * (step // VECTOR * VECTOR) + tl.cast(row, tl.int64) * pitch + column)
    inside = (offs_r < rows - row) & (offs_c < (columns - column) // VECTOR * VECTOR)
    return corner_ptr + (offs_r * pitch + offs_c), inside


@triton.jit
def _load(
    source, matrix, row, column, extent, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr,
    VECTOR: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """[ROWS, COLUMNS] of an operand, with zeros outside it."""
    HEIGHT: tl.constexpr = COLUMNS if TRANSPOSED else ROWS
    WIDTH: tl.constexpr = ROWS if TRANSPOSED else COLUMNS
    if TRANSPOSED:
        row, column, extent = column, row, (extent[1], extent[0], extent[2], extent[3])
    if TMA:
        if len(source.block_shape) == 2:
            tile = source.load([row, column])
        else:
            tile = source.load([matrix, row, column]).reshape(HEIGHT, WIDTH)
    else:
        ptrs, inside = _pointers(source, matrix, row, column, extent, HEIGHT, WIDTH, VECTOR)
        tile = tl.load(ptrs, mask=inside, other=0.0)
    if TRANSPOSED:
        tile = tile.T
    return tile


@triton.jit
def _rounded(tile, PRECISION: tl.constexpr, TMA: tl.constexpr):
    """To TF32, which tensor cores would truncate to. The tensor memory accelerator rounds as it loads."""
    if PRECISION == "tf32" and not TMA:
        nearest = ((tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        tile = tl.where(tile == tile, nearest, float("nan"))
    return tile


@triton.jit
def _store(target, acc, bias_ptr, matrix, row, column, extent, VECTOR: tl.constexpr, TMA: tl.constexpr):
    if bias_ptr is not None:
        offs_n = column + tl.arange(0, acc.shape[1])
        acc += tl.load(bias_ptr + offs_n, mask=offs_n < extent[1]).to(tl.float32)[None, :]
    if TMA:
        if len(target.block_shape) == 2:
            target.store([row, column], acc.to(target.dtype))
        else:
            target.store([matrix, row, column], acc.to(target.dtype).reshape(1, acc.shape[0], acc.shape[1]))
    else:
        ptrs, inside = _pointers(target, matrix, row, column, extent, acc.shape[0], acc.shape[1], VECTOR)
        tl.store(ptrs, acc.to(target.dtype.element_ty), mask=inside)


@triton.jit
def _piece(
    piece, a, b, b_extra, out, out_extra, bias_ptr, m, n, k, a_extent, b_extent, out_extent, batch, steps, group,
    BLOCK_M: tl.constexpr, FIRST_N: tl.constexpr, EXTRA_N: tl.constexpr, BLOCK_K: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, VECTOR: tl.constexpr, OUT_VECTOR: tl.constexpr,
    PRECISION: tl.constexpr, TMA: tl.constexpr, TMA_STORE: tl.constexpr, HALVES: tl.constexpr,
):  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, FIRST_N + EXTRA_N)
    layer, tile = piece // (tiles_m * tiles_n), piece % (tiles_m * tiles_n)
    down, across = tile_position(tile, tiles_m, tiles_n, group)
    row, column = down * BLOCK_M, across * (FIRST_N + EXTRA_N)
    matrix, start = layer % batch, layer // batch * steps

    acc = tl.zeros([BLOCK_M, FIRST_N], tl.float32)
    if EXTRA_N:
        extra = tl.zeros([BLOCK_M, EXTRA_N], tl.float32)
    for step in range(steps):
        depth = (start + step) * BLOCK_K
        x = _load(a, matrix, row, depth, a_extent, BLOCK_M, BLOCK_K, A_TRANSPOSED, VECTOR, TMA)
        w = _load(b, matrix, depth, column, b_extent, BLOCK_K, FIRST_N, B_TRANSPOSED, VECTOR, TMA)
        if EXTRA_N:
            more = _load(
                b_extra, matrix, depth, column + FIRST_N, b_extent, BLOCK_K, EXTRA_N, B_TRANSPOSED, VECTOR, TMA
            )
        x = _rounded(x, PRECISION, TMA)
        acc = tl.dot(x, _rounded(w, PRECISION, TMA), acc, input_precision=PRECISION)
        if EXTRA_N:
            extra = tl.dot(x, _rounded(more, PRECISION, TMA), extra, input_precision=PRECISION)

    if HALVES:  # half the shared memory, which leaves room for another stage
        left, right = tl.split(tl.permute(tl.reshape(acc, [BLOCK_M, 2, FIRST_N // 2]), [0, 2, 1]))
        _store(out, left, bias_ptr, layer, row, column, out_extent, OUT_VECTOR, TMA_STORE)
        _store(out, right, bias_ptr, layer, row, column + FIRST_N // 2, out_extent, OUT_VECTOR, TMA_STORE)
    else:
        _store(out, acc, bias_ptr, layer, row, column, out_extent, OUT_VECTOR, TMA_STORE)
    if EXTRA_N:
        _store(out_extra, extra, bias_ptr, layer, row, column + FIRST_N, out_extent, OUT_VECTOR, TMA_STORE)


@triton.jit(do_not_specialize=_SIZES)
def matmul_tiles(
    a, b, b_extra, out, out_extra, bias_ptr, m, n, k, a_pitch: tl.int64, b_pitch: tl.int64, a_step: tl.int64,
    b_step: tl.int64, batch, pieces, steps, group,
    BLOCK_M: tl.constexpr, FIRST_N: tl.constexpr, EXTRA_N: tl.constexpr, BLOCK_K: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, VECTOR: tl.constexpr, OUT_VECTOR: tl.constexpr,
    PRECISION: tl.constexpr, TMA: tl.constexpr, TMA_STORE: tl.constexpr, HALVES: tl.constexpr,
    PERSISTENT: tl.constexpr, WIDE: tl.constexpr, OVERLAP: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """An extent is rows, columns, the pitch and the step from one matrix to the next."""
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    a_extent, b_extent = (m, k, a_pitch.to(INDEX), a_step), (k, n, b_pitch.to(INDEX), b_step)
    out_extent = m, n, n.to(INDEX), m.to(tl.int64) * n
    if OVERLAP:
        if EARLY:  # the next launch's programs then take their places sooner, but less evenly
            gdc_launch_dependents()
        gdc_wait()
    tl.assume(steps > 0)  # with a path around the loop, ptxas waits for each product before it starts the next
    if PERSISTENT:
        # As one loop, the next piece's loads run during this one's stores. With two sums ptxas would wait, as above.
        for piece in tl.range(tl.program_id(0), pieces, tl.num_programs(0), flatten=EXTRA_N == 0):
            _piece(
                piece, a, b, b_extra, out, out_extra, bias_ptr, m, n, k, a_extent, b_extent, out_extent, batch, steps,
                group, BLOCK_M, FIRST_N, EXTRA_N, BLOCK_K, A_TRANSPOSED, B_TRANSPOSED, VECTOR, OUT_VECTOR, PRECISION,
                TMA, TMA_STORE, HALVES,
            )  # fmt: skip
    else:
        _piece(
            tl.program_id(0), a, b, b_extra, out, out_extra, bias_ptr, m, n, k, a_extent, b_extent, out_extent, batch,
            steps, group, BLOCK_M, FIRST_N, EXTRA_N, BLOCK_K, A_TRANSPOSED, B_TRANSPOSED, VECTOR, OUT_VECTOR, PRECISION,
            TMA, TMA_STORE, HALVES,
        )  # fmt: skip


@triton.jit(do_not_specialize=_SIZES)
def matmul_sum(
    out_ptr, partials_ptr, bias_ptr, count: tl.int64, n,
    SPLITS: tl.constexpr, OUT_VECTOR: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    count = count // OUT_VECTOR * OUT_VECTOR
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(partials_ptr + at, mask=at < count)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partials_ptr + split * count + at, mask=at < count)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + at % (n // OUT_VECTOR * OUT_VECTOR)).to(tl.float32)
    tl.store(out_ptr + at, total.to(out_ptr.dtype.element_ty), mask=at < count)


def _descriptor(base: Spec, matrices: int, layout: Stored, *block: int, tf32: bool = False) -> Descriptor:
    shape, strides = (matrices, layout.rows, layout.columns), (layout.step, layout.pitch, 1)
    first = 0 if matrices > 1 and layout.step else 1
    ordered = (1, *block[:: -1 if layout.transposed else 1])
    return Descriptor(base, shape[first:], strides[first:], ordered[first:], tf32)


def _addressable(call: ProductCall) -> bool:
    """Whether the tensor memory accelerator can read both operands."""
    (a, b), aligned = stored(call), call.a.aligned and call.b.aligned
    steady = math.gcd(a.pitch, a.step, b.pitch, b.step) * call.a.itemsize % 16 == 0
    return aligned and steady and all(each.pitch >= each.columns for each in (a, b))


def plan(call: ProductCall, config: Config, device: Device) -> Plan:
    if config["variant"] != "teams":
        return plan_tiles(call, config, device)
    if _addressable(call):
        return plan_teams(call, config, device)
    return plan_tiles(call, {**config, **_MODEST, "PERSIST": 0}, device)


def plan_tiles(call: ProductCall, config: Config, device: Device) -> Plan:
    (batch, m, n, k), (a, b), item = sizes_of(call), stored(call), call.a.itemsize
    block_m, block_n, block_k = (int(config[f"BLOCK_{name}"]) for name in "MNK")
    steps = cdiv(k, block_k * int(config["SPLITS"]))
    splits, (first_n, extra_n) = cdiv(k, block_k * steps), column_parts(block_n)
    pieces, resident = splits * batch * cdiv(m, block_m) * cdiv(n, block_n), int(config["PERSIST"]) * device.units
    result = Spec("out", (*call.a.shape[:-1], n), call.a.dtype)
    target = Spec("partials", (splits * batch, m, n), "float32") if splits > 1 else result

    aligned, tma = call.a.aligned and call.b.aligned, config["variant"] == "tma" and _addressable(call)
    tma_store = tma and bool(config["TMA_STORE"]) and n * target.itemsize % 16 == 0
    options = launch_options(config) | ({"launch_pdl": True} if device.capability >= 90 else {})
    args = {
        "a": call.a, "b": call.b, "b_extra": call.b if extra_n else None, "out": target,
        "out_extra": target if extra_n else None, "bias_ptr": call.bias if splits == 1 else None, "m": m, "n": n,
        "k": k, "a_pitch": a.pitch, "b_pitch": b.pitch, "a_step": a.step, "b_step": b.step, "batch": batch,
        "pieces": pieces, "steps": steps, "group": min(int(config["GROUP"]), cdiv(m, block_m)), **config,
        "FIRST_N": first_n, "EXTRA_N": extra_n, "A_TRANSPOSED": a.transposed, "B_TRANSPOSED": b.transposed,
        "VECTOR": math.gcd(16 // item, *a[1:4], *b[1:4]) if aligned else 1, "OUT_VECTOR": math.gcd(8, n),
        "PRECISION": "tf32" if call.tf32 and device.capability >= 80 else "ieee", "TMA": tma, "TMA_STORE": tma_store,
        "PERSISTENT": bool(resident),
        "WIDE": max(a.pitch, b.pitch, n) > _NARROW, "OVERLAP": "launch_pdl" in options, "EARLY": config.get("EARLY"),
    }  # fmt: skip
    if tma:
        operand = partial(_descriptor, tf32=call.tf32)
        args["a"], args["b"] = operand(call.a, batch, a, block_m, block_k), operand(call.b, batch, b, block_k, first_n)
        args["b_extra"] = operand(call.b, batch, b, block_k, extra_n) if extra_n else None
    if tma_store:
        layout = Stored(m, n, n, m * n, False)
        args["out"] = _descriptor(
            target, splits * batch, layout, block_m, first_n // 2 if config["HALVES"] else first_n
        )
        args["out_extra"] = _descriptor(target, splits * batch, layout, block_m, extra_n) if extra_n else None
    tiles = Launch(matmul_tiles, (min(pieces, resident or pieces),), args, options)
    if splits == 1:
        return Plan(result, (tiles,))
    count = batch * m * n
    args = args | {"out_ptr": result, "partials_ptr": target, "bias_ptr": call.bias, "count": count}
    args |= {"SPLITS": splits, "BLOCK": _SUM_BLOCK}
    total = Launch(matmul_sum, (cdiv(count, _SUM_BLOCK),), args, options | {"num_warps": 2, "num_stages": 1})
    return Plan(result, (tiles, total), (target,))
