"""The `fitted` variant for Hopper: a warp-specialized product whose tiles can be cut to fit the shape.

One warp loads, and up to three teams of four warps multiply, as in matmul's `teams`. The teams divide one side of a
tile among them, in steps of 64, and share the other. With SWAP they share the input's rows, and a tile may then have
any multiple of 8 of those. All data moves in squares of 64 by 64, so one tile may hold rows of several weights.
"""

from __future__ import annotations

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from space.device import Device
from space.knobs import Config
from space.plan import Launch, Plan, Spec, cdiv
from tiletune.kernels.fused_linear.joined import finish_owned, owner, pick, pick_size
from tiletune.kernels.fused_linear.layout import (
    FusedCall,
    Tile,
    activation_of,
    column_terms,
    fitted_tile,
    input_pitch,
    is_transposed,
    result_widths,
    row_count,
)
from tiletune.kernels.fused_linear.wgmma import start_product, wait, zeros
from tiletune.kernels.hopper import Swizzled, advance, copy_in, copy_out, wait_for_stores
from tiletune.kernels.tile_order import tile_position

_SIZES = ["m", "tiles_m", "tiles_n", "steps", "group"]  # one binary serves all values of these


@gluon.jit
def _corner(tile, grid, T: gl.constexpr):
    """The tile's first row, and its first square of the results' columns."""
    down, across = tile_position(tile, grid[0], grid[1], grid[3])
    return down * T.rows, across * (T.squares // T.parts)


@gluon.jit
def _feed(x, x_thin, weights, widths, stages, grid, T: gl.constexpr, TRANSPOSED: gl.constexpr):
    """Waits for the launch before this one. The teams touch no global memory until they have had a stage from here."""
    squares, full, empty = stages
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        row, square = _corner(tile, grid, T)
        sources = ()
        for at in gl.static_range(T.squares):
            which, column = owner(square + at // T.parts, widths, 64)
            sources += ((weights[at % 2] if T.parts == 2 else pick(weights, which, len(widths)), column),)
        for step in range(grid[2]):
            depth, landed, place = step * 64, full.index(stage), stage * T.stage_squares
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(landed, (T.rows + T.squares * 64) * 128)
            for at in gl.static_range(T.squares):
                corner = [depth, sources[at][1]] if TRANSPOSED else [sources[at][1], depth]
                copy_in(sources[at][0], corner, landed, squares.index(place + at))
            for at in gl.static_range(T.rows // 64):
                copy_in(x, [row + at * 64, depth], landed, squares.index(place + T.squares + at))
            for at in gl.static_range(T.rows // 64 * 64, T.rows, 8):
                thin = squares.index(place + T.squares + at // 64).slice(at % 64, 8)
                copy_in(x_thin, [row + at, depth], landed, thin)
            stage, phase = advance(stage, phase, T.stages)


@gluon.jit
def _sums(stages, stage, phase, steps, TEAM: gl.constexpr, T: gl.constexpr, KIND: gl.constexpr, W_T: gl.constexpr):
    """A tuple of squares for each of the team's own squares, and the next stage."""
    _, full, empty = stages
    sums, read = (zeros(T.shared_squares),) * T.own_squares, gl.to_tensor(0)
    gl.assume(steps > 0)  # with a path around the loop, ptxas waits for each product before it starts the next
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        weights, started = stage * T.stage_squares, ()
        for at in gl.static_range(T.own_squares):
            own = weights + TEAM * T.own_squares + at
            if T.swap:
                started += (start_product(sums[at], own, weights + T.squares, T.rows, KIND, W_T, False),)
            else:
                started += (start_product(sums[at], own + T.squares, weights, T.squares * 64, KIND, False, W_T),)
        sums = _waited(started, T.own_squares)
        mbarrier.arrive(empty.index(read), pred=step > 0)  # only the step before has ended
        read = stage
        stage, phase = advance(stage, phase, T.stages)
    sums = _waited(sums, 0)
    mbarrier.arrive(empty.index(read))
    return sums, stage, phase


@gluon.jit
def _waited(sums, PENDING: gl.constexpr):
    done = ()
    for at in gl.static_range(len(sums)):
        done += (wait(sums[at], PENDING),)
    return done


@gluon.jit
def _indices(like, DIM: gl.constexpr):
    return gl.expand_dims(gl.arange(0, 64, gl.SliceLayout(1 - DIM, like.type.layout)), 1 - DIM)


@gluon.jit
def _finished(
    sums, results, row, square, AT: gl.constexpr, TEAM: gl.constexpr, T: gl.constexpr, ACTIVATION: gl.constexpr
):
    """One square of a team's results: its values, its tensor, and its first row and column there."""
    outs, biases, residual_ptr, widths, m = results
    DOWN: gl.constexpr = T.shared_squares if T.swap else T.own_squares
    i: gl.constexpr = AT % DOWN
    j: gl.constexpr = AT // DOWN * T.parts
    top = row + (i if T.swap else TEAM * DOWN + i) * 64
    which, column = owner(square + (TEAM * T.own_squares + j if T.swap else j) // T.parts, widths, 64)
    first = sums[j][i] if T.swap else sums[i][j]
    gated = None if T.parts == 1 else sums[j + 1][i] if T.swap else sums[i][j + 1]
    rows, columns = top + _indices(first, 1 if T.swap else 0), column + _indices(first, 0 if T.swap else 1)
    out, n = pick(outs, which, len(widths)), pick_size(widths, which, len(widths))
    values = finish_owned(
        first, gated, biases, residual_ptr, which, rows, columns, m, n, len(widths), ACTIVATION, out.dtype
    )
    return values, out, top, column


@gluon.jit
def _store(sums, results, staged, row, square, TEAM: gl.constexpr, T: gl.constexpr, ACTIVATION: gl.constexpr):
    """As many squares at a time as there was room for."""
    COUNT: gl.constexpr = T.own_squares * T.shared_squares // T.parts
    DOWN: gl.constexpr = T.shared_squares if T.swap else T.own_squares
    THIN: gl.constexpr = results[0][0].block_shape[0]
    for first in gl.static_range(0, COUNT, T.staged):
        ready = ()
        for at in gl.static_range(first, min(first + T.staged, COUNT)):
            ready += (_finished(sums, results, row, square, at, TEAM, T, ACTIVATION),)
        wait_for_stores(0)
        for at in gl.static_range(len(ready)):
            (staged.index(at).permute((1, 0)) if T.swap else staged.index(at)).store(ready[at][0])
        fence_async_shared()
        for at in gl.static_range(len(ready)):
            _, out, top, column = ready[at]
            for row_in in gl.static_range(0, min(64, T.rows - (first + at) % DOWN * 64), THIN):
                copy_out(out, [top + row_in, column], staged.index(at).slice(row_in, THIN))


@gluon.jit
def _multiply(results, stages, grid, TEAM: gl.constexpr, T: gl.constexpr, ACTIVATION: gl.constexpr, W_T: gl.constexpr):
    out = results[0][0]
    KIND: gl.constexpr = "bf16" if out.dtype == gl.bfloat16 else "f16"
    staged = gl.allocate_shared_memory(out.dtype, [T.staged, 64, 64], out.layout)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        row, square = _corner(tile, grid, T)
        sums, stage, phase = _sums(stages, stage, phase, grid[2], TEAM, T, KIND, W_T)
        _store(sums, results, staged, row, square, TEAM, T, ACTIVATION)
    wait_for_stores(0)


@gluon.jit(do_not_specialize=_SIZES)
def fitted_tiles(
    x, x_thin, w0, w1, w2, out0, out1, out2, biases, residual_ptr, widths, m, tiles_m, tiles_n, steps,
    group, T: gl.constexpr, ACTIVATION: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    squares = gl.allocate_shared_memory(x.dtype, [T.stages * T.stage_squares, 64, 64], x.layout)
    full = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(T.stages):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=T.teams)
    fence_async_shared()
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)

    stages, grid = (squares, full, empty), (tiles_m, tiles_n, steps, group)
    results, weights = ((out0, out1, out2), biases, residual_ptr, widths, m), (w0, w1, w2)
    if T.teams == 1:
        gl.warp_specialize([
            (_multiply, (results, stages, grid, 0, T, ACTIVATION, TRANSPOSED)),
            (_feed, (x, x_thin, weights, widths, stages, grid, T, TRANSPOSED)),
        ], [1], [40])  # fmt: skip
    elif T.teams == 2:
        gl.warp_specialize([
            (_multiply, (results, stages, grid, 0, T, ACTIVATION, TRANSPOSED)),
            (_multiply, (results, stages, grid, 1, T, ACTIVATION, TRANSPOSED)),
            (_feed, (x, x_thin, weights, widths, stages, grid, T, TRANSPOSED)),
        ], [4, 1], [232, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_multiply, (results, stages, grid, 0, T, ACTIVATION, TRANSPOSED)),
            (_multiply, (results, stages, grid, 1, T, ACTIVATION, TRANSPOSED)),
            (_multiply, (results, stages, grid, 2, T, ACTIVATION, TRANSPOSED)),
            (_feed, (x, x_thin, weights, widths, stages, grid, T, TRANSPOSED)),
        ], [4, 4, 1], [152, 152, 40])  # fmt: skip


def plan_fitted(call: FusedCall, config: Config, device: Device) -> Plan:
    """For operands in half precision that are `addressable`. Any norm has been applied."""
    x, widths, transposed = call.input, tuple(result_widths(call)), is_transposed(call)
    m, k, tile = row_count(call), x.shape[-1], fitted_tile(config, call.gated, device.shared_kb)
    outs = tuple(Spec(f"out{at}", (*x.shape[:-1], n), x.dtype) for at, n in enumerate(widths))
    tiles_m, tiles_n = cdiv(m, tile.rows), cdiv(sum(cdiv(n, 64) for n in widths), tile.squares // tile.parts)
    strides, order, thin = (input_pitch(call), 1), -1 if transposed else 1, tile.rows % 64 > 0
    args: dict[str, Any] = dict.fromkeys(("w1", "w2", "out1", "out2")) | {
        "x": Swizzled(x, (m, k), strides, (64, 64)), "x_thin": Swizzled(x, (m, k), strides, (8, 64)) if thin else None,
        "biases": column_terms(call), "residual_ptr": call.residual, "widths": widths, "m": m,
        "tiles_m": tiles_m, "tiles_n": tiles_n, "steps": cdiv(k, 64), "group": min(int(config["GROUP"]), tiles_m),
        "T": Tile(*map(gl.constexpr, tile)), "ACTIVATION": activation_of(call), "TRANSPOSED": transposed,
    }  # fmt: skip
    for at, weight in enumerate(call.weights):
        args[f"w{at}"] = Swizzled(weight, weight.shape[::order], (weight.stride(transposed), 1), (64, 64))
    for at, (out, n) in enumerate(zip(outs, widths, strict=True)):
        args[f"out{at}"] = Swizzled(out, (m, n), (n, 1), (8 if thin else 64, 64))
    # A lone team would otherwise be given all of a multiprocessor's registers.
    options = {"num_warps": 4, "launch_pdl": True} | ({"maxnreg": 128} if tile.teams == 1 else {})
    launch = Launch(fitted_tiles, (min(tiles_m * tiles_n, device.units),), args, options)
    return Plan(outs[0], (launch,), others=outs[1:])
