"""The variant for large batches: a launch for each weight unpacks it to f16, and one dense product follows.

A row is written in units of its largest scale, so that no finite scale overflows f16. The product applies those units.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tiletune.kernels.fused_linear.joined import pick_size, store_owned
from tiletune.kernels.fused_linear.kernel import _place, _tile
from tiletune.kernels.quant_linear.decoding import fetch_step, unpack_step
from tiletune.kernels.quant_linear.kernel import _own_rows

_HEADROOM = tl.constexpr(64.0)  # a step's unpacked weights may be multiplied by this


@triton.jit(do_not_specialize=["n", "blocks", "before"])
def quant_unpack(
    dense_ptr, units_ptr, w_ptr, n: tl.int64, blocks: tl.int64, before: tl.int64, CODING: tl.constexpr,
    INDEX: tl.constexpr, WARPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Eight rows, which go behind those `before`. The warps take turns at the steps."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    n, blocks = n.to(INDEX), blocks.to(INDEX)
    first, steps = tl.program_id(0).to(INDEX) * 8, (blocks + 7) // 8
    row, more, t, turn = _own_rows(first, n, 8, WARPS, 1, True)
    largest = tl.full(t.shape, 2.0**-126, tl.float32)
    for step in tl.range(0, steps, WARPS, num_stages=1):  # the compiler keeps only the loads of the scales
        _, unit = unpack_step(fetch_step(w_ptr, row, more, t, step + turn, n, blocks, CODING, ""), t, CODING)
        largest = tl.maximum(largest, tl.abs(unit))
    largest, rows = tl.max(tl.max(tl.reshape(largest, [WARPS, 8, 4]), 2), 0), first + tl.arange(0, 8)
    tl.store(units_ptr + before + rows, largest, mask=rows < n)
    largest = tl.reshape(tl.broadcast_to(largest[None, :, None], [WARPS, 8, 4]), t.shape)
    for step in tl.range(0, steps, WARPS, num_stages=1):
        w, unit = unpack_step(fetch_step(w_ptr, row, more, t, step + turn, n, blocks, CODING, "evict_first"), t, CODING)
        w = (w * (unit / largest * _HEADROOM)[:, None]).to(tl.float16)
        w = tl.reshape(tl.permute(tl.reshape(w, [WARPS, 8, 4, 4, 16]), 0, 1, 3, 2, 4), [WARPS, 8, 256])
        offs = (step + tl.arange(0, WARPS))[:, None, None] * 256 + tl.arange(0, 256)[None, None, :]
        ptrs = dense_ptr + ((before + rows) * blocks * 32)[None, :, None] + offs
        tl.store(ptrs, w, mask=(rows < n)[None, :, None] & (offs < blocks * 32))


@triton.jit
def _in_units(sums, units_ptr, gains_ptr, lines, columns, m, n):
    factor = tl.load(units_ptr + columns, mask=columns < n, other=0.0)
    if gains_ptr is not None:
        factor = factor * tl.load(gains_ptr + lines, mask=lines < m, other=0.0)
    return sums * (1 / _HEADROOM) * factor


@triton.jit(do_not_specialize=["m", "column_tiles"])
def quant_dense(
    x, dense, units_ptr, gains_ptr, outs, biases, residual_ptr, widths, starts, m, k, column_tiles,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, TMA: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`dense` has the weights one after another, from their `starts` on. The last of those is its end."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    _, line, _, which, column = _place(tl.program_id(0), m, column_tiles, widths, BLOCK_M, BLOCK_N)
    n, start, end = pick_size(widths, which, len(outs)), pick_size(starts, which, len(outs)), starts[len(starts) - 1]
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    gated_sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32) if GATED else None
    tl.assume(k > 0)  # with a path around the loop, ptxas waits for each product before it starts the next
    for depth in range(0, k, BLOCK_K):
        rows = _tile(x, line, depth, m, k, k, BLOCK_M, BLOCK_K, False, TMA, "")
        w = _tile(dense, start + column, depth, end, k, k, BLOCK_N, BLOCK_K, False, TMA, "")
        if GATED:
            up = _tile(dense, n + column, depth, end, k, k, BLOCK_N, BLOCK_K, False, TMA, "")
        sums = tl.dot(rows, w.T, sums)
        if GATED:
            gated_sums = tl.dot(rows, up.T, gated_sums)
    lines, columns = line + tl.arange(0, BLOCK_M)[:, None], column + tl.arange(0, BLOCK_N)[None, :]
    sums = _in_units(sums, units_ptr + start, gains_ptr, lines, columns, m, n)
    if GATED:
        gated_sums = _in_units(gated_sums, units_ptr + n, gains_ptr, lines, columns, m, n)
    store_owned(outs, sums, gated_sums, biases, residual_ptr, which, lines, columns, m, n, ACTIVATION)
