"""Several weights in one launch: which of them a column belongs to, and where its result goes."""

import triton
import triton.language as tl

from tiletune.kernels.folding import finish


@triton.jit
def owner(tile, widths, BLOCK_N: tl.constexpr):
    """Which result a column of tiles belongs to, and its first column there."""
    which = 0
    for at in tl.static_range(len(widths) - 1):
        tiles = (widths[at] + BLOCK_N - 1) // BLOCK_N
        beyond = (which == at) & (tile >= tiles)
        which, tile = tl.where(beyond, at + 1, which), tl.where(beyond, tile - tiles, tile)
    return which, tile * BLOCK_N


@triton.jit
def pick(values, which, COUNT: tl.constexpr):
    value = values[0]
    for at in tl.static_range(1, COUNT):
        if which == at:
            value = values[at]
    return value


@triton.jit
def pick_size(sizes, which, COUNT: tl.constexpr):
    size = tl.cast(sizes[0], tl.int32)
    for at in tl.static_range(1, COUNT):
        size = tl.where(which == at, sizes[at], size)
    return size


@triton.jit
def finish_owned(
    sums, gated_sums, biases, residual_ptr, which, rows, columns, m, n, COUNT: tl.constexpr, ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
):  # fmt: skip
    if biases is None:
        values = finish(sums, gated_sums, None, None, residual_ptr, rows, columns, m, n, ACTIVATION, DTYPE)
    else:
        if gated_sums is None and len(biases) > COUNT:  # the last is a scale
            sums *= tl.load(biases[COUNT] + columns, mask=columns < n).to(tl.float32)
        bias_ptr, last_ptr = pick(biases, which, COUNT), biases[len(biases) - 1]
        values = finish(sums, gated_sums, bias_ptr, last_ptr, residual_ptr, rows, columns, m, n, ACTIVATION, DTYPE)
    return values


@triton.jit
def store_owned(outs, sums, gated_sums, biases, residual_ptr, which, rows, columns, m, n, ACTIVATION: tl.constexpr):
    out_ptr = pick(outs, which, len(outs))
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    values = finish_owned(
        sums, gated_sums, biases, residual_ptr, which, rows, columns, m, n, len(outs), ACTIVATION, DTYPE
    )
    tl.store(out_ptr + (rows.to(tl.int64) * n + columns), values, mask=(rows < m) & (columns < n))
