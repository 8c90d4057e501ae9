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
from tiletune.kernels.folding import activate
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
from tiletune.kernels.hopper import Swizzled, advance, copy_in, copy_out, wait_for_stores, wait_for_team
from tiletune.kernels.tile_order import tile_position

_SIZES = ["tiles_m", "tiles_n", "steps", "group"]  # one binary serves all values of these


@gluon.jit
def _corner(tile, grid, T: gl.constexpr):
    """The tile's first row, and its first square of the results' columns."""
    down, across = tile_position(tile, grid[0], grid[1], grid[3])
    return down * T.rows, across * (T.squares // T.parts)


@gluon.jit
def _place(row, square, AT: gl.constexpr, TEAM: gl.constexpr, T: gl.constexpr):
    """The first row of one of a team's squares of results, and how many squares lie to its left."""
    DOWN: gl.constexpr = T.shared_squares if T.swap else T.own_squares
    if T.swap:
        place = row + AT % DOWN * 64, square + TEAM * T.own_squares // T.parts + AT // DOWN
    else:
        place = row + (TEAM * DOWN + AT % DOWN) * 64, square + AT // DOWN
    return place


@gluon.jit
def _feed_residual(residual, stages, stage, phase, row, square, T: gl.constexpr):
    """It takes the one or two stages after a tile's last step, team after team."""
    squares, full, empty = stages
    COUNT: gl.constexpr = T.own_squares * T.shared_squares // T.parts
    for first in gl.static_range(0, T.teams * COUNT, T.stage_squares):
        mbarrier.wait(empty.index(stage), phase)
        mbarrier.expect(full.index(stage), min(T.stage_squares, T.teams * COUNT - first) * 8192)
        for at in gl.static_range(first, min(first + T.stage_squares, T.teams * COUNT)):
            top, left = _place(row, square, at % COUNT, at // COUNT, T)
            copy_in(residual, [top, left * 64], full.index(stage), squares.index(stage * T.stage_squares + at - first))
        stage, phase = advance(stage, phase, T.stages)
    return stage, phase


@gluon.jit
def _feed(x, x_thin, weights, widths, stages, grid, T: gl.constexpr, TRANSPOSED: gl.constexpr, residual=None):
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
        if residual is not None:
            stage, phase = _feed_residual(residual, stages, stage, phase, row, square, T)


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
    sums,
    results,
    corner,
    AT: gl.constexpr,
    TEAM: gl.constexpr,
    T: gl.constexpr,
    ACTIVATION: gl.constexpr,
    residual=None,
):
    """One square of a team's results: its values, its tensor, and its first row and column there."""
    outs, biases, widths = results
    DOWN: gl.constexpr = T.shared_squares if T.swap else T.own_squares
    i: gl.constexpr = AT % DOWN
    j: gl.constexpr = AT // DOWN * T.parts
    first = sums[j][i] if T.swap else sums[i][j]
    gated = None if T.parts == 1 else sums[j + 1][i] if T.swap else sums[i][j + 1]
    top, left = _place(corner[0], corner[1], AT, TEAM, T)
    which, column = owner(left, widths, 64)
    out, n = pick(outs, which, len(widths)), pick_size(widths, which, len(widths))
    columns = column + _indices(first, 0 if T.swap else 1)
    if residual is None:
        values = finish_owned(first, gated, biases, None, which, 0, columns, 0, n, len(widths), ACTIVATION, out.dtype)
    else:
        BEFORE: gl.constexpr = "none" if ACTIVATION == "relu_last" else ACTIVATION
        values = finish_owned(first, gated, biases, None, which, 0, columns, 0, n, 1, BEFORE, gl.float32)
        values += (residual.permute((1, 0)) if T.swap else residual).load(first.type.layout).to(gl.float32)
        values = activate(values, "relu" if ACTIVATION == "relu_last" else "none", out.dtype).to(out.dtype)
    return values, out, top, column


@gluon.jit
def _with_residual(
    sums, results, corner, stages, stage, phase, TEAM: gl.constexpr, T: gl.constexpr, ACTIVATION: gl.constexpr
):
    """All of a team's squares, finished at once so that the residual's stages are soon free again."""
    squares, full, empty = stages
    COUNT: gl.constexpr = T.own_squares * T.shared_squares // T.parts
    ready = ()
    for first in gl.static_range(0, T.teams * COUNT, T.stage_squares):
        mbarrier.wait(full.index(stage), phase)
        for at in gl.static_range(max(first, TEAM * COUNT), min(first + T.stage_squares, (TEAM + 1) * COUNT)):
            residual = squares.index(stage * T.stage_squares + at - first)
            ready += (_finished(sums, results, corner, at % COUNT, TEAM, T, ACTIVATION, residual),)
        wait_for_team()
        mbarrier.arrive(empty.index(stage))
        stage, phase = advance(stage, phase, T.stages)
    return ready, stage, phase


@gluon.jit
def _store(ready, staged, FIRST: gl.constexpr, T: gl.constexpr):
    """Finished squares from the team's FIRST on, as many as there was room for."""
    DOWN: gl.constexpr = T.shared_squares if T.swap else T.own_squares
    THIN: gl.constexpr = ready[0][1].block_shape[0]
    wait_for_stores(0)
    for at in gl.static_range(len(ready)):
        (staged.index(at).permute((1, 0)) if T.swap else staged.index(at)).store(ready[at][0])
    fence_async_shared()
    for at in gl.static_range(len(ready)):
        _, out, top, column = ready[at]
        for row in gl.static_range(0, min(64, T.rows - (FIRST + at) % DOWN * 64), THIN):
            copy_out(out, [top + row, column], staged.index(at).slice(row, THIN))


@gluon.jit
def _multiply(
    results, residual, stages, grid, TEAM: gl.constexpr, T: gl.constexpr, ACTIVATION: gl.constexpr, W_T: gl.constexpr
):
    out = results[0][0]
    KIND: gl.constexpr = "bf16" if out.dtype == gl.bfloat16 else "f16"
    COUNT: gl.constexpr = T.own_squares * T.shared_squares // T.parts
    staged = gl.allocate_shared_memory(out.dtype, [T.staged, 64, 64], out.layout)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        corner = _corner(tile, grid, T)
        sums, stage, phase = _sums(stages, stage, phase, grid[2], TEAM, T, KIND, W_T)
        if residual is not None:
            early, stage, phase = _with_residual(sums, results, corner, stages, stage, phase, TEAM, T, ACTIVATION)
        for first in gl.static_range(0, COUNT, T.staged):
            ready = ()
            for at in gl.static_range(first, min(first + T.staged, COUNT)):
                ready += (_finished(sums, results, corner, at, TEAM, T, ACTIVATION) if residual is None else early[at],)
            _store(ready, staged, first, T)
    wait_for_stores(0)


@gluon.jit(do_not_specialize=_SIZES)
def fitted_tiles(
    x, x_thin, w0, w1, w2, out0, out1, out2, biases, residual, widths, tiles_m, tiles_n, steps,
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
    results, weights = ((out0, out1, out2), biases, widths), (w0, w1, w2)
    if T.teams == 1:
        gl.warp_specialize([
            (_multiply, (results, residual, stages, grid, 0, T, ACTIVATION, TRANSPOSED)),
            (_feed, (x, x_thin, weights, widths, stages, grid, T, TRANSPOSED, residual)),
        ], [1], [40])  # fmt: skip
    elif T.teams == 2:
        gl.warp_specialize([
            (_multiply, (results, residual, stages, grid, 0, T, ACTIVATION, TRANSPOSED)),
            (_multiply, (results, residual, stages, grid, 1, T, ACTIVATION, TRANSPOSED)),
            (_feed, (x, x_thin, weights, widths, stages, grid, T, TRANSPOSED, residual)),
        ], [4, 1], [232, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_multiply, (results, residual, stages, grid, 0, T, ACTIVATION, TRANSPOSED)),
            (_multiply, (results, residual, stages, grid, 1, T, ACTIVATION, TRANSPOSED)),
            (_multiply, (results, residual, stages, grid, 2, T, ACTIVATION, TRANSPOSED)),
            (_feed, (x, x_thin, weights, widths, stages, grid, T, TRANSPOSED, residual)),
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
        "biases": column_terms(call), "widths": widths,
        "residual": call.residual and Swizzled(call.residual, (m, widths[0]), (widths[0], 1), (64, 64)),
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
