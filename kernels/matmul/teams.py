"""matmul's warp-specialized variant for Hopper: one warp loads tiles, and up to three teams of four warps multiply.

Each team takes its own rows of a tile, and all share its columns. Two barriers guard each stage: `full` says that its
loads have landed, and `empty` that every team has read it. So the loads run ahead, into the next tile too.

A padded tile is multiplied as the next power of two. Its descriptors have a third dimension, which counts tiles, so
the columns beyond its width are neither loaded nor stored.

It is written in Gluon because Triton 3.6's own warp specialization gave wrong elements on Hopper.
"""

from __future__ import annotations

from functools import partial

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from space.device import Device
from space.knobs import Config
from space.plan import Descriptor, Launch, Plan, Spec, cdiv
from tiletune.kernels.hopper import Swizzled, advance, copy_in, copy_out
from tiletune.kernels.matmul.layout import ProductCall, Stored, sizes_of, stored, team_parts
from tiletune.kernels.tile_order import tile_position


@gluon.jit
def _corner(tile, grid, HEIGHT: gl.constexpr):
    """The tile's first row, and how many tiles lie to its left."""
    down, across = tile_position(tile, grid[0], grid[1], grid[3])
    return down * HEIGHT, across


@gluon.jit
def _fetch(source, row, column, barrier, buffer, TRANSPOSED: gl.constexpr):
    """Where tiles are padded, `column` counts tiles."""
    if len(source.block_shape) == 2:
        copy_in(source, [column, row] if TRANSPOSED else [row, column], barrier, buffer)
    else:
        copy_in(source, [column, 0, row] if TRANSPOSED else [row, column, 0], barrier, buffer)


@gluon.jit
def _operand(buffer, TRANSPOSED: gl.constexpr):
    if len(buffer.shape) == 3:
        buffer = buffer.reshape([buffer.shape[0] * buffer.shape[1], buffer.shape[2]])
    if TRANSPOSED:
        buffer = buffer.permute((1, 0))
    return buffer


@gluon.jit
def _feed(
    a, b, b_extra, stages, grid, TEAMS: gl.constexpr, ROWS: gl.constexpr, FIRST_N: gl.constexpr,
    EXTRA_N: gl.constexpr, BLOCK_K: gl.constexpr, A_TRANSPOSED: gl.constexpr, B_TRANSPOSED: gl.constexpr,
):  # fmt: skip
    """Waits for the launch before this one. The teams touch no global memory until they have had a stage from here."""
    xs, ws, extras, full, empty = stages
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        row, across = _corner(tile, grid, TEAMS * ROWS)
        column, skipped = across if len(b.block_shape) == 3 else across * (FIRST_N + EXTRA_N), across % 2 * grid[5]
        for step in range(skipped, skipped + grid[2]):
            depth, landed = gl.where(step < grid[2], step, step - grid[2]) * BLOCK_K, full.index(stage)
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(landed, (TEAMS * ROWS + FIRST_N + EXTRA_N) * BLOCK_K * 2)
            _fetch(b, depth, column, landed, ws.index(stage), B_TRANSPOSED)
            if EXTRA_N:
                _fetch(b_extra, depth, column + FIRST_N, landed, extras.index(stage), B_TRANSPOSED)
            for team in gl.static_range(TEAMS):
                _fetch(a, row + team * ROWS, depth, landed, xs.index(stage * TEAMS + team), A_TRANSPOSED)
            stage, phase = advance(stage, phase, full.shape[0])


@gluon.jit
def _zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16]))


@gluon.jit
def _finished(acc, bias_ptr, column, n, DTYPE: gl.constexpr):
    if bias_ptr is not None:
        offs_n = column + gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
        acc += gl.load(bias_ptr + offs_n, mask=offs_n < n).to(gl.float32)[None, :]
    return acc.to(DTYPE)


@gluon.jit
def _put(target, buffer, values, row, across, width, OFFSET: gl.constexpr):
    _operand(buffer, False).store(values)
    fence_async_shared()
    copy_out(target, [row, across, OFFSET] if len(buffer.shape) == 3 else [row, across * width + OFFSET], buffer)


@gluon.jit
def _multiply(
    out, out_extra, bias_ptr, n, stages, grid, TEAM: gl.constexpr, TEAMS: gl.constexpr, ROWS: gl.constexpr,
    FIRST_N: gl.constexpr, EXTRA_N: gl.constexpr, A_TRANSPOSED: gl.constexpr, B_TRANSPOSED: gl.constexpr,
):  # fmt: skip
    xs, ws, extras, full, empty = stages
    staged = gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout)
    if EXTRA_N:
        staged_extra = gl.allocate_shared_memory(out.dtype, out_extra.block_shape, out_extra.layout)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    gl.assume(grid[2] > 0)  # with a path around the loop, ptxas waits for each product before it starts the next
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        acc, read = _zeros(ROWS, FIRST_N), gl.to_tensor(0)  # were it `stage`, Triton would not carry it round the loop
        if EXTRA_N:
            extra = _zeros(ROWS, EXTRA_N)
        for step in range(grid[2]):
            mbarrier.wait(full.index(stage), phase)
            x = _operand(xs.index(stage * TEAMS + TEAM), A_TRANSPOSED)
            acc = warpgroup_mma(x, _operand(ws.index(stage), B_TRANSPOSED), acc, is_async=True)
            if EXTRA_N:
                extra = warpgroup_mma(x, _operand(extras.index(stage), B_TRANSPOSED), extra, is_async=True)
                acc, extra = warpgroup_mma_wait(2, (acc, extra))
            else:
                acc = warpgroup_mma_wait(1, (acc,))
            mbarrier.arrive(empty.index(read), pred=step > 0)  # only the step before has ended
            read = stage
            stage, phase = advance(stage, phase, full.shape[0])
        if EXTRA_N:
            acc, extra = warpgroup_mma_wait(0, (acc, extra))
        else:
            acc = warpgroup_mma_wait(0, (acc,))
        mbarrier.arrive(empty.index(read))

        row, across = _corner(tile, grid, TEAMS * ROWS)
        row, width = row + TEAM * ROWS, grid[4]
        values = _finished(acc, bias_ptr, across * width, n, out.dtype)
        tma.store_wait(0)
        if EXTRA_N:
            more = _finished(extra, bias_ptr, across * width + FIRST_N, n, out.dtype)
            _put(out_extra, staged_extra, more, row, across, width, FIRST_N)
        if out.block_shape[-1] < FIRST_N:
            left, right = gl.split(gl.permute(gl.reshape(values, [ROWS, 2, FIRST_N // 2]), [0, 2, 1]))
            _put(out, staged, left, row, across, width, 0)
            tma.store_wait(0)
            _put(out, staged, right, row, across, width, FIRST_N // 2)
        else:
            _put(out, staged, values, row, across, width, 0)
    tma.store_wait(0)


@gluon.constexpr_function
def _stacked(count, shape):
    return [count, *shape]


@gluon.jit
def _stages_of(source, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(source.dtype, _stacked(COUNT, source.block_shape), source.layout)


@gluon.jit(do_not_specialize=["n", "tiles_m", "tiles_n", "steps", "group", "width", "stagger"])
def matmul_teams(
    a, b, b_extra, out, out_extra, bias_ptr, n, tiles_m, tiles_n, steps, group, width, stagger,
    STAGES: gl.constexpr, TEAMS: gl.constexpr, ROWS: gl.constexpr, FIRST_N: gl.constexpr, EXTRA_N: gl.constexpr,
    BLOCK_K: gl.constexpr, A_T: gl.constexpr, B_T: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    xs = _stages_of(a, STAGES * TEAMS)
    ws = _stages_of(b, STAGES)
    extras = _stages_of(b_extra, STAGES) if EXTRA_N else ws
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=TEAMS)
    fence_async_shared()
    if EARLY:
        gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)

    # A role's arguments are written out in the call, because a variable would not keep them constant.
    stages, grid = (xs, ws, extras, full, empty), (tiles_m, tiles_n, steps, group, width, stagger)
    if TEAMS == 1:
        gl.warp_specialize([
            (_multiply, (out, out_extra, bias_ptr, n, stages, grid, 0, TEAMS, ROWS, FIRST_N, EXTRA_N, A_T, B_T)),
            (_feed, (a, b, b_extra, stages, grid, TEAMS, ROWS, FIRST_N, EXTRA_N, BLOCK_K, A_T, B_T)),
        ], [1], [40])  # fmt: skip
    elif TEAMS == 2:
        gl.warp_specialize([
            (_multiply, (out, out_extra, bias_ptr, n, stages, grid, 0, TEAMS, ROWS, FIRST_N, EXTRA_N, A_T, B_T)),
            (_multiply, (out, out_extra, bias_ptr, n, stages, grid, 1, TEAMS, ROWS, FIRST_N, EXTRA_N, A_T, B_T)),
            (_feed, (a, b, b_extra, stages, grid, TEAMS, ROWS, FIRST_N, EXTRA_N, BLOCK_K, A_T, B_T)),
        ], [4, 1], [232, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_multiply, (out, out_extra, bias_ptr, n, stages, grid, 0, TEAMS, ROWS, FIRST_N, EXTRA_N, A_T, B_T)),
            (_multiply, (out, out_extra, bias_ptr, n, stages, grid, 1, TEAMS, ROWS, FIRST_N, EXTRA_N, A_T, B_T)),
            (_multiply, (out, out_extra, bias_ptr, n, stages, grid, 2, TEAMS, ROWS, FIRST_N, EXTRA_N, A_T, B_T)),
            (_feed, (a, b, b_extra, stages, grid, TEAMS, ROWS, FIRST_N, EXTRA_N, BLOCK_K, A_T, B_T)),
        ], [4, 4, 1], [152, 152, 40])  # fmt: skip


def _swizzled(base: Spec, layout: Stored, *block: int) -> Descriptor | None:
    ordered = block[:: -1 if layout.transposed else 1]
    return Swizzled(base, (layout.rows, layout.columns), (layout.pitch, 1), ordered) if all(block) else None


def _padded(width: int, base: Spec, layout: Stored, height: int, columns: int) -> Descriptor:
    if layout.transposed:
        shape, strides = (layout.rows // width, width, layout.columns), (width * layout.pitch, layout.pitch, 1)
        return Swizzled(base, shape, strides, (1, columns, height))
    return Swizzled(base, (layout.rows, layout.columns // width, width), (layout.pitch, width, 1), (height, 1, columns))


def plan_teams(call: ProductCall, config: Config, device: Device) -> Plan:
    """For one product in half precision, whose operands and result the tensor memory accelerator can address."""
    (_, m, n, k), (a, b), teams = sizes_of(call), stored(call), int(config["num_warps"]) // 4
    block_m, block_n, block_k = (int(config[f"BLOCK_{name}"]) for name in "MNK")
    rows, (first_n, extra_n), tiles_m = block_m // teams, team_parts(block_n, n), cdiv(m, block_m)
    result, written = Spec("out", (*call.a.shape[:-1], n), call.a.dtype), Stored(m, n, n, 0, False)
    steps, cut = cdiv(k, block_k), partial(_padded, block_n) if first_n > block_n else _swizzled
    args = {
        "a": _swizzled(call.a, a, rows, block_k), "b": cut(call.b, b, block_k, first_n),
        "b_extra": _swizzled(call.b, b, block_k, extra_n), "out_extra": _swizzled(result, written, rows, extra_n),
        "out": cut(result, written, rows, first_n // 2 if config["HALVES"] else first_n), "bias_ptr": call.bias,
        "n": n, "tiles_m": tiles_m, "tiles_n": cdiv(n, block_n), "steps": steps, "width": block_n,
        "group": min(int(config["GROUP"]), tiles_m), "STAGES": config["num_stages"], "TEAMS": teams, "ROWS": rows,
        "FIRST_N": first_n, "EXTRA_N": extra_n, "BLOCK_K": block_k, "A_T": a.transposed, "B_T": b.transposed,
        "EARLY": config["EARLY"], "stagger": steps * int(config["STAGGER"]) // 8,
    }  # fmt: skip
    tiles, resident = tiles_m * cdiv(n, block_n), int(config["PERSIST"]) * device.units
    # A lone team would otherwise be given all of a multiprocessor's registers.
    options = {"num_warps": 4, "launch_pdl": True} | ({"maxnreg": 128} if teams == 1 else {})
    return Plan(result, (Launch(matmul_teams, (min(tiles, resident or tiles),), args, options),))
