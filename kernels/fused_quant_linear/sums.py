"""One program's sums with one weight, which is unpacked in registers. Tensors are laid out as in quant_linear's kernel.

- direct: each warp multiplies its own rows and steps, and reads x straight into registers.
- staged: a program's warps share a tile of x in shared memory.

The tensor cores need x in f16. With up to 8 rows, `direct` can convert it, and scales each step of a row by a power of
two for that. An instruction has 8 columns, so with fewer rows each takes a part of the step and has zeros elsewhere.
A thread then converts only 8 elements for each row, and the columns are added at the end.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tiletune.kernels.quant_linear.decoding import fetch_step, unpack_step
from tiletune.kernels.quant_linear.kernel import _activations, _halves, _operand, _own_rows, _per_result, _side_by_side


class Split(NamedTuple):
    """How a program divides its work."""

    staged: bool
    warps: int
    across: int  # the warps that lie across the rows. The rest take turns at the steps
    rows: int  # of the weight, in a warp
    columns: int  # of a product
    lines: int  # of x, in a program: `columns`, or fewer if it converts them
    converts: bool
    rms: bool  # it applies that norm while it converts
    short: bool  # a weight's last tile is not full
    prefetch: bool
    ahead: int


@triton.jit
def send_for_weights(w_ptr, first_row, n, blocks, CODING: tl.constexpr, SPLIT: tl.constexpr):
    """Ask the cache for the first steps. That reads nothing, so the launch before may still be running."""
    if SPLIT.ahead > 0:
        row, more, t, turn = _own_rows(first_row, n, SPLIT.rows, SPLIT.warps, SPLIT.across, SPLIT.short)
        for early in tl.static_range(tl.constexpr(SPLIT.ahead)):
            step = (early * tl.num_programs(1) + tl.program_id(1)) * (SPLIT.warps // SPLIT.across) + turn
            fetch_step(w_ptr, row, more, t, step, n, blocks, CODING, "touch")


@triton.jit
def _eight(ptrs, inside):
    """The elements from each pointer on. Triton would spread a load of over 16 bytes over several threads."""
    ptrs, inside = ptrs[:, None], inside[:, None]
    if ptrs.dtype.element_ty.primitive_bitwidth == 16:
        values = tl.load(ptrs + tl.arange(0, 8)[None, :], mask=inside, other=0.0)
    else:
        first = tl.load(ptrs + tl.arange(0, 4)[None, :], mask=inside, other=0.0)
        second = tl.load(ptrs + tl.arange(4, 8)[None, :], mask=inside, other=0.0)
        values = tl.reshape(tl.permute(tl.join(first, second), 0, 2, 1), [ptrs.shape[0], 8])
    return values


@triton.jit
def _read_input(x_ptr, scale_ptr, line, at, step, blocks, RAGGED: tl.constexpr, SPLIT: tl.constexpr):
    """To convert: a thread's parts of x, each followed by that of the norm's weight if there is one."""
    if SPLIT.converts:
        parts = ()  # type: tuple
        for own in tl.static_range(tl.constexpr(SPLIT.lines)):
            part = at // 4 % 8 // SPLIT.lines * SPLIT.lines + own
            first = step * 256 + part // 2 * 64 + at % 4 * 16 + part % 2 * 8
            parts += (_eight(x_ptr + (line * blocks * 32 + first), first < blocks * 32),)
            if scale_ptr is not None:
                parts += (_eight(scale_ptr + first, first < blocks * 32),)
    else:
        parts = _activations(x_ptr, line, at % 4, step, blocks, RAGGED)
    return parts


@triton.jit
def _converted(parts, at, offset, squares, SPLIT: tl.constexpr):
    """The parts as `_activations` gives them, what each column must be multiplied by, and the new sums of squares."""
    LINES: tl.constexpr = SPLIT.lines
    EACH: tl.constexpr = len(parts) // LINES
    values = ()  # type: tuple
    largest = tl.zeros_like(squares)
    for own in tl.static_range(LINES):
        x = parts[own * EACH].to(tl.float32)
        if SPLIT.rms:
            squares += tl.sum(x * x, 1)
        if EACH == 2:
            x *= parts[own * 2 + 1].to(tl.float32) + offset
        values += (x,)
        largest = tl.maximum(largest, tl.max(tl.abs(x), 1))
    bits = tl.reshape(largest.to(tl.int32, bitcast=True) >> 23 & 255, [SPLIT.warps, 8 // LINES, LINES, 4])
    # In two steps: Triton 3.6 shuffles among the wrong threads if the bits of their numbers along an axis have a gap.
    exponent = tl.maximum(tl.max(tl.max(bits, 3), 1), 15)[:, None, :]
    exponent = tl.reshape(tl.broadcast_to(exponent, [SPLIT.warps, 8 // LINES, LINES]), [SPLIT.warps, 8])
    own_exponent = tl.reshape(tl.broadcast_to(exponent[:, :, None], [SPLIT.warps, 8, 4]), [at.shape[0], 1])
    words = ()  # type: tuple
    for part in tl.static_range(8):
        x = (values[part % LINES] * (268 - own_exponent << 23).to(tl.float32, bitcast=True)).to(tl.float16)
        even, odd = tl.split(tl.reshape(x.to(tl.uint16, bitcast=True).to(tl.int32), [at.shape[0], 4, 2]))
        words += (tl.where((at // 4 % 8 // LINES == part // LINES)[:, None], even | odd << 16, 0),)
    return words, (exponent - 14 << 23).to(tl.float32, bitcast=True)[:, None, :], squares


@triton.jit
def _direct_sums(
    w_ptr, x_ptr, gains, scale_ptr, first_row, first_line, batch, n, blocks, end, eps, offset, CODING: tl.constexpr,
    SPLIT: tl.constexpr,
):  # fmt: skip
    """The loads and branches stand as in `quant_warps`, for its reasons."""
    WARPS: tl.constexpr = SPLIT.warps
    ALONG: tl.constexpr = WARPS // SPLIT.across
    ROWS: tl.constexpr = SPLIT.rows
    COLUMNS: tl.constexpr = SPLIT.columns
    LINES: tl.constexpr = SPLIT.lines
    start, stride, steps = (tl.program_id(1) * ALONG).to(n.dtype), tl.num_programs(1) * ALONG, (blocks + 7) // 8
    row, more, t, turn = _own_rows(first_row, n, ROWS, WARPS, SPLIT.across, SPLIT.short)
    at = tl.arange(0, COLUMNS * WARPS * 4)
    line = tl.minimum(first_line + (at // (WARPS * 32) * 8 + at // 4 % 8) % LINES, batch - 1)
    x_turn = at // 32 % WARPS // SPLIT.across
    got = fetch_step(w_ptr, row, more, t, start + turn, n, blocks, CODING, "evict_first")
    parts = _read_input(x_ptr, scale_ptr, line, at, start + x_turn, blocks, CODING.ragged, SPLIT)
    total, squares = tl.zeros([WARPS, ROWS, COLUMNS], tl.float32), tl.zeros(at.shape, tl.float32)
    for step in tl.range(start, steps, stride, num_stages=1):
        held = got
        if SPLIT.prefetch:  # noqa: SIM102
            if step + stride < end:
                got = fetch_step(w_ptr, row, more, t, step + stride + turn, n, blocks, CODING, "evict_first")
        if SPLIT.ahead > 1:  # noqa: SIM102
            if step + SPLIT.ahead * stride < steps:
                fetch_step(w_ptr, row, more, t, step + SPLIT.ahead * stride + turn, n, blocks, CODING, "touch")
        w, unit = unpack_step(held, t, CODING)
        factor, words = _per_result(tl.where(step + turn < steps, unit, 0), WARPS, COLUMNS), parts
        if SPLIT.converts:
            words, gain, squares = _converted(parts, at, offset, squares, SPLIT)
            factor *= gain
        if gains is not None:
            factor *= gains[None, None, :]
        even, odd = _halves(tl.permute(_side_by_side(words, 3), 0, 4, 3, 2, 1))
        x = _operand(tl.reshape(tl.join(even, odd), [at.shape[0], 64]), WARPS, 4)
        total += tl.dot(_operand(w, WARPS, 4), tl.permute(x, 0, 2, 1)) * factor
        if step + stride < end:
            if not SPLIT.prefetch:
                got = fetch_step(w_ptr, row, more, t, step + stride + turn, n, blocks, CODING, "evict_first")
            parts = _read_input(x_ptr, scale_ptr, line, at, step + stride + x_turn, blocks, CODING.ragged, SPLIT)
    total = tl.sum(tl.sum(tl.reshape(total, [ALONG, SPLIT.across * ROWS, COLUMNS // LINES, LINES]), 2), 0)
    if SPLIT.rms:  # its factor is the same for all of a row, so the sums can take it afterwards
        squares = tl.sum(tl.sum(tl.reshape(squares, [WARPS * 8 // LINES, LINES, 4]), 2), 0)
        total *= tl.rsqrt(squares / (blocks * (32 * SPLIT.across)) + eps)[None, :]
    return total


@triton.jit
def _staged_sums(w_ptr, x_ptr, gains, first_row, lines, n, blocks, CODING: tl.constexpr, SPLIT: tl.constexpr):
    WARPS: tl.constexpr = SPLIT.warps
    COLUMNS: tl.constexpr = SPLIT.columns
    start, stride, steps = tl.program_id(1).to(n.dtype), tl.num_programs(1), (blocks + 7) // 8
    row, more, t, _ = _own_rows(first_row, n, 16, WARPS, WARPS, SPLIT.short)
    x_ptrs = x_ptr + (lines * steps * 256)[None, :] + tl.arange(0, 256)[:, None]
    total = tl.zeros([WARPS * 16, COLUMNS], tl.float32)
    coming = fetch_step(w_ptr, row, more, t, start, n, blocks, CODING, "")
    for step in range(start, steps, stride):
        got = coming
        coming = fetch_step(w_ptr, row, more, t, step + stride, n, blocks, CODING, "")
        w, unit = unpack_step(got, t, CODING)
        factor = tl.reshape(_per_result(unit, WARPS, COLUMNS), total.shape)
        if gains is not None:
            factor *= gains[None, :]
        total += tl.dot(tl.reshape(_operand(w, WARPS, 2), [WARPS * 16, 256]), tl.load(x_ptrs + step * 256)) * factor
    return total


@triton.jit
def weight_sums(
    w_ptr, x_ptr, gains_ptr, scale_ptr, first_row, first_line, batch, n, blocks, end, eps, offset, CODING: tl.constexpr,
    SPLIT: tl.constexpr,
):  # fmt: skip
    """As [rows of the weight, rows of x]. With several splits, over this one's steps."""
    lines = tl.minimum(first_line + tl.arange(0, SPLIT.lines), batch - 1)
    # Only with an exponent can the sums overflow before they get x's gains. Then each step gets them.
    gains = tl.load(gains_ptr + lines) if gains_ptr is not None and CODING.exponent else None
    if SPLIT.staged:
        total = _staged_sums(w_ptr, x_ptr, gains, first_row, lines, n, blocks, CODING, SPLIT)
    else:
        total = _direct_sums(
            w_ptr, x_ptr, gains, scale_ptr, first_row, first_line, batch, n, blocks, end, eps, offset, CODING, SPLIT
        )
    if gains_ptr is not None and not CODING.exponent:
        total *= tl.load(gains_ptr + lines)[None, :]
    return total
