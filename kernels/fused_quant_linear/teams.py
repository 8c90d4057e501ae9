"""The `teams` variant for Hopper: a warp-specialized product that unpacks while it multiplies.

The weights are the tensor cores' left operand, straight from registers. Each of two teams of four warps has 64 of their
rows, and unpacks a chunk of 64 columns while its product with the chunk before runs. A thread has two of those rows,
which with a gate are one of each weight. One more warp loads x, as in fused_linear's `fitted`.

The sums cannot be scaled while products run. So a row is unpacked in units of its largest scale, as for `dense`.
x is in f16, in the order that `quant_tiles` takes.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tiletune.kernels.fused_linear.fitted import _feed, _indices
from tiletune.kernels.fused_linear.joined import owner, pick, pick_size, store_owned
from tiletune.kernels.fused_linear.wgmma import _HELD, _constraints, _types, wait, zeros
from tiletune.kernels.fused_quant_linear.dense import _HEADROOM
from tiletune.kernels.fused_quant_linear.gluon_decoding import by_thread, fetch_words, unpack_words
from tiletune.kernels.hopper import advance
from tiletune.kernels.quant_linear.kernel import _side_by_side
from tiletune.kernels.tile_order import tile_position


@gluon.constexpr_function
def _products(squares, width):
    """As wgmma.py's `_instructions`. The operands are the sums, the address of x, and 16 words of weights."""
    sums, address = ", ".join(f"${at}" for at in range(width // 2)), 2 * squares * _HELD
    lines = ["{", ".reg .b32 low;", ".reg .b64 right;", "wgmma.fence.sync.aligned;"]
    for part in range(4):
        left = ", ".join(f"${address + _HELD + 4 * part + at}" for at in range(4))
        lines += [f"add.u32 low, ${address}, {2 * part};", "mov.b64 right, {low, 0x40000040};"]
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.f16.f16 {{{sums}}}, {{{left}}}, right, 1, 1, 1, 0;"
        )
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned;", "}"])


@gluon.constexpr_function
def _operands(squares):
    return _constraints(squares, 1) + ",r" * (_HELD // 2)


@gluon.jit
def _start_product(sums, weights, square, WIDTH: gl.constexpr):
    """As wgmma.py's `start_product`, with a left operand in registers."""
    base = gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1) >> 4 & 0x3FFF
    operands = sums + (base + square * 512, weights)  # noqa: RUF005, since Triton cannot unpack here
    text: gl.constexpr = _products(len(sums), WIDTH)
    return gl.inline_asm_elementwise(text, _operands(len(sums)), operands, _types(len(sums)), False, 32)


@gluon.jit
def _square(upper, lower, like):
    """From each thread's 16 values of each of its two rows. They stay in their registers."""
    values = ()
    for at in gl.static_range(0, 16, 2):
        values += (upper[at], upper[at + 1], lower[at], lower[at + 1])
    square = gl.permute(gl.reshape(_side_by_side(values, 5), [4, 8, 4, 2, 2, 2, 2, 2]), (0, 4, 1, 7, 6, 5, 2, 3))
    return gl.convert_layout(gl.reshape(square, [64, 64]), like.type.layout, assert_trivial=True)


@gluon.jit
def _largest_unit(w_ptr, row, t, n, blocks, CODING: gl.constexpr):
    """A row's four threads take turns at its steps. The compiler keeps only the loads of the scales."""
    largest = gl.full([128], 2.0**-126, gl.float32, by_thread())
    for first in range(0, (blocks + 7) // 8, 16):
        for turn in gl.static_range(0, 16, 4):
            _, unit = unpack_words(fetch_words(w_ptr, row, 0, t, first + turn + t, n, blocks, CODING, ""), t, CODING)
            largest = gl.maximum(largest, gl.abs(unit))
    for lanes in gl.static_range(1, 3):
        other = gl.inline_asm_elementwise(
            "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=f,f,r", [largest, lanes], gl.float32, False, 1
        )
        largest = gl.maximum(largest, other)
    return largest


@gluon.jit
def _chunk(words, t, largest, CHUNK: gl.constexpr, CODING: gl.constexpr):
    """A thread's 16 weights of one row. The compiler drops the code for the other chunks."""
    weights, unit = unpack_words(words, t, CODING)
    factor, scaled = (unit / largest * (_HEADROOM * (512 if CODING.exponent else 1))).to(gl.float16), ()
    for at in gl.static_range(16 * CHUNK, 16 * CHUNK + 16, 2):
        scaled += gl.inline_asm_elementwise(
            "{ .reg .b32 w, f; mov.b32 w, {$2, $3}; mov.b32 f, {$4, $4}; mul.rn.f16x2 w, w, f; mov.b32 {$0, $1}, w; }",
            "=h,=h,h,h,h", [weights[at], weights[at + 1], factor], (gl.float16, gl.float16), True, 1,
        )  # fmt: skip
    return scaled


@gluon.jit
def _weights(words, t, units, like, CHUNK: gl.constexpr, UPPER: gl.constexpr, LOWER: gl.constexpr):
    return _square(_chunk(words[0], t, units[0], CHUNK, UPPER), _chunk(words[1], t, units[1], CHUNK, LOWER), like)


@gluon.jit
def _fetch_rows(ptrs, rows, t, step, n, blocks, UPPER: gl.constexpr, LOWER: gl.constexpr, HOW: gl.constexpr):
    upper = fetch_words(ptrs[0], rows[0], 0, t, step, n, blocks, UPPER, HOW)
    return upper, fetch_words(ptrs[1], rows[1], 0, t, step, n, blocks, LOWER, HOW)


@gluon.jit
def _team_sums(
    ptrs, rows, t, n, blocks, stages, stage, phase, UPPER: gl.constexpr, LOWER: gl.constexpr, T: gl.constexpr,
    AHEAD: gl.constexpr,
):  # fmt: skip
    """The squares of sums, the units of a thread's two rows, and the next stage."""
    _, full, empty = stages
    steps = gl.maximum((blocks + 7) // 8, 1)  # with a path around the loop, ptxas would wait for each product
    words = _fetch_rows(ptrs, rows, t, 0, n, blocks, UPPER, LOWER, "")
    units = _largest_unit(ptrs[0], rows[0], t, n, blocks, UPPER), _largest_unit(ptrs[1], rows[1], t, n, blocks, LOWER)
    sums = zeros(T.shared_squares)
    weights = _weights(words, t, units, sums[0], 0, UPPER, LOWER)
    for step in range(steps):
        read = stage
        for chunk in gl.static_range(4):
            mbarrier.wait(full.index(stage), phase)
            sums = _start_product(sums, weights, stage * T.stage_squares, T.rows)
            if chunk > 0:
                sums = wait(sums, 1)
                mbarrier.arrive(empty.index(read))  # only the chunk before has ended
            elif AHEAD > 0:
                _fetch_rows(ptrs, rows, t, step + AHEAD, n, blocks, UPPER, LOWER, "touch")
            read = stage
            stage, phase = advance(stage, phase, T.stages)
            weights = _weights(words, t, units, sums[0], (chunk + 1) % 4, UPPER, LOWER)
            if chunk == 2:
                words = _fetch_rows(ptrs, rows, t, step + 1, n, blocks, UPPER, LOWER, "")
        sums = wait(sums, 0)  # if one ran on into the next turn of the loop, ptxas would wait for each product
        mbarrier.arrive(empty.index(read))
    return sums, units, stage, phase


@gluon.jit
def _store_sums(sums, units, results, which, line, row, n, T: gl.constexpr, ACTIVATION: gl.constexpr):
    """Through shared memory, so that each thread has neighbouring results."""
    outs, biases, residual_ptr, gains_ptr, m = results
    STORED: gl.constexpr = gl.BlockedLayout([8, 1], [8 // T.parts, 4 * T.parts], [1, 4], [0, 1])
    units, scaled, end = _square((units[0],) * 16, (units[1],) * 16, sums[0]), (), gl.minimum(line + T.rows, m)
    for at in gl.static_range(len(sums)):
        gains = gl.load(gains_ptr + gl.minimum(line + at * 64 + _indices(units, 1), m - 1))
        scaled += (sums[at] * (1 / _HEADROOM) * (units * gains),)
    columns = row + gl.arange(0, 64 // T.parts, gl.SliceLayout(1, STORED))[:, None]
    for at in gl.static_range(len(sums)):
        if T.parts == 2:
            first, gated = gl.split(
                gl.reshape(gl.permute(gl.reshape(scaled[at], [4, 2, 8, 64]), (0, 2, 3, 1)), [32, 64, 2])
            )
            first, gated = gl.convert_layout(first, STORED), gl.convert_layout(gated, STORED)
        else:
            first, gated = gl.convert_layout(scaled[at], STORED), None
        lines = line + at * 64 + gl.arange(0, 64, gl.SliceLayout(0, STORED))[None, :]
        store_owned(outs, first, gated, biases, residual_ptr, which, lines, columns, end, n, ACTIVATION)


@gluon.jit
def _team(
    weights, widths, blocks, results, stages, grid, TEAM: gl.constexpr, T: gl.constexpr, FIRST: gl.constexpr,
    SECOND: gl.constexpr, THIRD: gl.constexpr, KINDS: gl.constexpr, ACTIVATION: gl.constexpr, AHEAD: gl.constexpr,
):  # fmt: skip
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)
    thread, stage, phase = gl.arange(0, 128, by_thread()), gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        down, across = tile_position(tile, grid[0], grid[1], grid[3])
        which, row = owner(across, widths, 128 // T.parts)
        w_ptr, n = pick(weights, which, len(widths)), pick_size(widths, which, len(widths))
        row += TEAM * 64 // T.parts
        upper = row + thread // 32 * (16 // T.parts) + thread // 4 % 8
        rows = gl.minimum(upper, n - 1), gl.minimum(upper + (8 if T.parts == 1 else 0), n - 1)
        ptrs = w_ptr, w_ptr if T.parts == 1 else weights[1]
        for at in gl.static_range(len(widths)):
            if KINDS[at] == at:  # noqa: SIM102
                if pick_size(KINDS, which, len(widths)) == at:
                    sums, units, stage, phase = _team_sums(
                        ptrs, rows, thread % 4, n, blocks, stages, stage, phase,
                        FIRST if at == 0 else SECOND if at == 1 else THIRD,
                        SECOND if at == 1 or T.parts == 2 else FIRST if at == 0 else THIRD, T, AHEAD,
                    )  # fmt: skip
                    _store_sums(sums, units, results, which, down * T.rows, row, n, T, ACTIVATION)


@gluon.jit(do_not_specialize=["m", "blocks", "tiles_m", "tiles_n", "group"])
def quant_teams(
    x, x_thin, gains_ptr, weights, outs, biases, residual_ptr, widths, m, blocks, tiles_m, tiles_n, group,
    T: gl.constexpr, FIRST: gl.constexpr, SECOND: gl.constexpr, THIRD: gl.constexpr, KINDS: gl.constexpr,
    ACTIVATION: gl.constexpr, AHEAD: gl.constexpr,
):  # fmt: skip
    """FIRST to KINDS are as in `quant_joined`."""
    squares = gl.allocate_shared_memory(x.dtype, [T.stages * T.stage_squares, 64, 64], x.layout)
    full = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(T.stages):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    fence_async_shared()
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)

    stages, grid = (squares, full, empty), (tiles_m, tiles_n, (blocks + 7) // 8 * 4, group)
    results = outs, biases, residual_ptr, gains_ptr, m
    gl.warp_specialize([
        (_team, (weights, widths, blocks, results, stages, grid, 0, T, FIRST, SECOND, THIRD, KINDS, ACTIVATION, AHEAD)),
        (_team, (weights, widths, blocks, results, stages, grid, 1, T, FIRST, SECOND, THIRD, KINDS, ACTIVATION, AHEAD)),
        (_feed, (x, x_thin, None, None, stages, grid, T, False)),
    ], [4, 1], [232, 40])  # fmt: skip
