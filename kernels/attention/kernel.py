"""attention for a few queries: the softmax of their scores against all keys, times the values.

The query heads that share a key head, times the queries, are the rows of one tile, so keys and values are read once.
Blocks of keys are dealt in turn to SPLITS programs, which spreads the visible part of a cache evenly wherever it lies.
A program first reads the mask of its next LOOK blocks, and then walks only those that show a key. With several splits,
each leaves its sums, and a second launch combines them in a fixed order.

cached_attention runs the same kernels with a new token. Every program then skips the cache's row at its position. The
last split, which has the fewest blocks, attends to the new key and value instead, and writes them to that row.
"""

import math
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from space.device import Device
from space.knobs import Config, next_power_of_two
from space.plan import Launch, Plan, Spec, cdiv, example_of, launch_options
from tiletune.kernels.attention.space import AttentionCall, NewToken, tile_of

# One binary serves all values of these.
_SIZES = [
    "q_batch", "q_head", "q_row", "k_batch", "k_head", "k_row", "v_batch", "v_head", "v_row", "mask_batch",
    "mask_head", "mask_row", "heads", "queries", "keys", "splits", "new_k_batch", "new_k_head", "new_v_batch",
    "new_v_head", "cos_batch", "sin_batch",
]  # fmt: skip
_LOWEST = {"float16": -65504.0, "bfloat16": -(2.0**128 - 2.0**120), "float32": -(2.0**128 - 2.0**104)}
_MOST_MASK_LOADS = 16  # of a thread, at a time
_COMBINED_SUMS = 256  # by one warp
_ASSERTING = {"debug": True, "sanitize_overflow": False}  # keeps device_assert, and adds no other check


@triton.jit
def _rows(tile, queries, COUNT: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    """For a tile's first COUNT rows: the head within the group, the query, and whether both exist.

    A row that does not exist repeats one that does.
    """
    row = tile * ROWS + tl.arange(0, COUNT)[:, None]
    member, query = row // QUERIES, row % QUERIES
    return tl.minimum(member, GROUP - 1), tl.minimum(query, queries - 1), (member < GROUP) & (query < queries)


@triton.jit
def _entries(mask_ptrs, at, keys, LOWEST: tl.constexpr):
    """The mask's, for the keys `at`. LOWEST is its type's least finite value, or 0 if it is boolean."""
    return tl.load(mask_ptrs + at, mask=at < keys, other=0 if LOWEST == 0 else float("-inf"))


@triton.jit
def _as_bias(entries, LOWEST: tl.constexpr):
    return tl.where(entries != 0, 0.0, float("-inf")) if LOWEST == 0 else entries.to(tl.float32)


@triton.jit
def _bias(mask_ptrs, at, keys, LOWEST: tl.constexpr):
    """What the mask adds to the scores of the keys `at`."""
    return _as_bias(_entries(mask_ptrs, at, keys, LOWEST), LOWEST)


@triton.jit
def _entries_ahead(mask_ptrs, first, splits, keys, BLOCK: tl.constexpr, LOOK: tl.constexpr, LOWEST: tl.constexpr):
    """Of a program's LOOK blocks from `first`."""
    place = tl.arange(0, LOOK * BLOCK)[None, :]
    return _entries(mask_ptrs, (first + place // BLOCK * splits) * BLOCK + place % BLOCK, keys, LOWEST)


@triton.jit
def _marks(ahead, BLOCK: tl.constexpr, LOWEST: tl.constexpr):
    """Bit n is set where the nth block shows a key, and bit 16 + n where it has LOWEST for one."""
    step, bias = tl.arange(0, ahead.shape[1])[None, :] // BLOCK, _as_bias(ahead, LOWEST)
    marks = tl.where(bias == float("-inf"), 0, 1 << step)
    if LOWEST != 0:
        marks = tl.where(bias == LOWEST, 1 << 16 << step, marks)
    return marks


@triton.jit
def _every_row_sees_a_key(mask_ptrs, keys, SPAN: tl.constexpr, LOWEST: tl.constexpr):
    """If so, keys at LOWEST have no weight. In a row that has no other, PyTorch gives them all some."""
    best, start = tl.full([mask_ptrs.shape[0]], float("-inf"), tl.float32), 0
    while (start < keys) & (tl.min(best) <= LOWEST / 2):
        best = tl.maximum(best, tl.max(_bias(mask_ptrs, start + tl.arange(0, SPAN)[None, :], keys, LOWEST), 1))
        start += SPAN
    return tl.min(best) > LOWEST / 2


@triton.jit
def _count_bits(bits):
    """Of 16."""
    bits -= (bits >> 1) & 0x5555
    bits = (bits & 0x3333) + ((bits >> 2) & 0x3333)
    bits = (bits + (bits >> 4)) & 0x0F0F
    return (bits + (bits >> 8)) & 0x1F


@triton.jit
def _attend(
    top, total, acc, q, k_ptrs, v_ptrs, mask_ptrs, k_row, v_row, query, start, keys, skipped, scale,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, CAUSAL: tl.constexpr, LOWEST: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Adds a block of keys to each row's highest score, its sum of weights, and its sum of weighted values."""
    at = start + tl.arange(0, BLOCK)
    wanted = at < keys if skipped is None else (at < keys) & (at != skipped)
    inside = wanted[:, None] & (tl.arange(0, q.shape[1]) < WIDTH)[None, :]
    k = tl.load(k_ptrs + start * k_row, mask=inside, other=0.0)
    v = tl.load(v_ptrs + start * v_row, mask=inside, other=0.0)
    if mask_ptrs is None:
        bias = tl.where(wanted, 0.0, float("-inf"))[None, :]
    else:
        bias = _bias(mask_ptrs, at[None, :], keys, LOWEST)
        if skipped is not None:
            bias = tl.where(wanted[None, :], bias, float("-inf"))
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * scale + bias
    if CAUSAL:
        scores = tl.where(at[None, :] <= query, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    base = tl.where(new_top == float("-inf"), 0.0, new_top)
    weights, kept = tl.exp(scores - base[:, None]), tl.exp(top - base)
    acc = tl.dot(weights.to(v.dtype), v, acc * kept[:, None], input_precision=PRECISION)
    return new_top, total * kept[:, None] + weights, acc


@triton.jit
def _rotated(x, partner, cos, sin, in_first_half):
    """`x * cos + rotate_half(x) * sin`, rounded to x's type. `partner` is x with its halves swapped."""
    partner = partner.to(tl.float32)
    turned = tl.where(in_first_half, -partner, partner) * sin.to(tl.float32)
    return (x.to(tl.float32) * cos.to(tl.float32) + turned).to(x.dtype)


@triton.jit
def _with_one_more(top, total, acc, score, v):
    """As `_attend`, for one key."""
    new_top = tl.maximum(top, score)
    base = tl.where(new_top == float("-inf"), 0.0, new_top)
    weight, kept = tl.exp(score - base), tl.exp(top - base)
    return new_top, total * kept + weight, acc * kept + weight * v.to(tl.float32)


@triton.jit
def _normalised(sums, total):
    """A row that sees no key gives zeros, as in PyTorch."""
    return sums * (1 / tl.where(total == 0, 1.0, total))


@triton.jit(do_not_specialize=_SIZES)
def attention_blocks(
    out_ptr, stats_ptr, q_ptr, k_ptr, v_ptr, mask_ptr, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64, heads, queries, keys: tl.int64, splits, scale,
    new_k_ptr, new_v_ptr, position_ptr, cos_ptr, sin_ptr, new_k_batch: tl.int64, new_k_head: tl.int64,
    new_v_batch: tl.int64, new_v_head: tl.int64, cos_batch: tl.int64, sin_batch: tl.int64,
    GROUP: tl.constexpr, QUERIES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr, MASK_ROWS: tl.constexpr, LOOK: tl.constexpr, LOWEST: tl.constexpr,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, K_STEP: tl.constexpr, V_STEP: tl.constexpr, ROTATED: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """All strides but the mask's and the steps between columns count VECTOR elements, which tells Triton the alignment.

    The mask differs only among a tile's first MASK_ROWS rows. With `stats_ptr`, `out_ptr` takes each split's sums.
    """
    TILES: tl.constexpr = (GROUP * QUERIES + ROWS - 1) // ROWS
    split, batch = tl.program_id(0), tl.program_id(2).to(tl.int64)
    key_head, tile = tl.program_id(1).to(tl.int64) // TILES, tl.program_id(1) % TILES
    keys, scale = tl.cast(keys, tl.int32), tl.cast(scale, tl.float32)
    if CAUSAL:
        keys = tl.minimum(keys, queries)
    member, query, exists = _rows(tile, queries, ROWS, ROWS, GROUP, QUERIES)
    head, column = key_head * GROUP + member, tl.arange(0, COLUMNS)[None, :]
    q_ptrs = q_ptr + (batch * q_batch + head * q_head + query * q_row) * VECTOR
    k_ptr += (batch * k_batch + key_head * k_head) * VECTOR
    v_ptr += (batch * v_batch + key_head * v_head) * VECTOR
    k_column = column if K_STEP == 1 else column.to(tl.int64) * K_STEP
    v_column = column if V_STEP == 1 else column.to(tl.int64) * V_STEP
    tiled = tl.broadcast_to(column, [ROWS, COLUMNS])  # a row that is loaded as a tile needs no exchange between threads
    if mask_ptr is not None:
        mask_ptr += batch * mask_batch + key_head * GROUP * mask_head
        few_members, few_queries, _ = _rows(tile, queries, MASK_ROWS, ROWS, GROUP, QUERIES)
        distinct_ptrs = mask_ptr + few_members * mask_head + few_queries * mask_row
        mask_ptrs = distinct_ptrs if MASK_ROWS == 1 else mask_ptr + member * mask_head + query * mask_row

    if OVERLAP:  # no access to memory may come before this
        gdc_wait()
    if mask_ptr is not None:
        ahead = _entries_ahead(distinct_ptrs, split, splits, keys, BLOCK, LOOK, LOWEST)
    q = tl.load(q_ptrs + tiled, mask=tiled < WIDTH, other=0.0)
    if position_ptr is not None:
        position = tl.load(position_ptr)
        new_k_ptr += (batch * new_k_batch + key_head * new_k_head) * VECTOR
        new_v_ptr += (batch * new_v_batch + key_head * new_v_head) * VECTOR
        new_k = tl.load(new_k_ptr + tiled, mask=tiled < WIDTH, other=0.0)
        new_v = tl.load(new_v_ptr + column, mask=column < WIDTH, other=0.0)
    if ROTATED > 0:
        turns, partner = tiled < ROTATED, (tiled + ROTATED // 2) % ROTATED
        cos = tl.load(cos_ptr + batch * cos_batch * VECTOR + tiled, mask=turns, other=1.0)
        sin = tl.load(sin_ptr + batch * sin_batch * VECTOR + tiled, mask=turns, other=0.0)
        q_partner = tl.load(q_ptrs + partner, mask=turns, other=0.0)
        k_partner = tl.load(new_k_ptr + partner, mask=turns, other=0.0)
    if OVERLAP:  # ptxas moves no load past this, so all of those are on their way before one is waited for
        gdc_launch_dependents()

    if ROTATED > 0:
        q = _rotated(q, q_partner, cos, sin, tiled < ROTATED // 2)
    skipped = None
    if position_ptr is not None:
        fits = (position >= -keys) & (position < keys)
        skipped = tl.where(fits, tl.where(position < 0, position + keys, position), keys).to(tl.int32)
        adds, new_score = fits & (split == splits - 1), tl.zeros([ROWS, 1], tl.float32)
        if adds:
            if ROTATED > 0:
                new_k = _rotated(new_k, k_partner, cos, sin, tiled < ROTATED // 2)
            new_score = tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1)[:, None] * scale
            if tile == 0:
                row, once = skipped.to(tl.int64) * VECTOR, tl.arange(0, ROWS)[:, None] == 0
                k_places = tl.broadcast_to(k_ptr + row * k_row + k_column, [ROWS, COLUMNS])
                tl.store(k_places, new_k, mask=once & (column < WIDTH))
                tl.store(v_ptr + row * v_row + v_column, new_v, mask=column < WIDTH)

    within = tl.arange(0, BLOCK)[:, None].to(tl.int64)
    k_ptrs, v_ptrs = k_ptr + within * k_row * VECTOR + k_column, v_ptr + within * v_row * VECTOR + v_column
    k_row, v_row = tl.cast(k_row, tl.int64) * VECTOR, tl.cast(v_row, tl.int64) * VECTOR
    top, acc = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    totals = tl.zeros([ROWS, BLOCK], tl.float32)  # summed once, since that takes an exchange between warps
    if mask_ptr is None:
        for block in range(split, tl.cdiv(keys, BLOCK), splits):
            top, totals, acc = _attend(
                top, totals, acc, q, k_ptrs, v_ptrs, None, k_row, v_row, query, block * BLOCK, keys, skipped, scale,
                BLOCK, WIDTH, CAUSAL, LOWEST, PRECISION,
            )  # fmt: skip
    else:
        for first in range(split, tl.cdiv(keys, BLOCK), splits * LOOK):
            bits = tl.reduce_or(tl.reshape(_marks(ahead, BLOCK, LOWEST), [MASK_ROWS * LOOK * BLOCK]), 0)
            shown, faint = bits & 0xFFFF, (bits >> 16) & 0xFFFF
            if LOWEST != 0:  # noqa: SIM102, since only this condition is known to the compiler
                if (shown | faint) != shown:
                    shown |= tl.where(_every_row_sees_a_key(distinct_ptrs, keys, LOOK * BLOCK, LOWEST), 0, faint)
            for _turn in range(_count_bits(shown)):
                step = ((shown & -shown).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # the lowest bit's
                shown &= shown - 1
                top, totals, acc = _attend(
                    top, totals, acc, q, k_ptrs, v_ptrs, mask_ptrs, k_row, v_row, query,
                    (first + step * splits) * BLOCK, keys, skipped, scale, BLOCK, WIDTH, CAUSAL, LOWEST, PRECISION,
                )  # fmt: skip
            if (first + splits * LOOK) * BLOCK < keys:
                ahead = _entries_ahead(distinct_ptrs, first + splits * LOOK, splits, keys, BLOCK, LOOK, LOWEST)

    top, total = top[:, None], tl.sum(totals, 1)[:, None]
    if position_ptr is not None:  # noqa: SIM102, as above
        if adds:
            # Loaded again, since holding it through the loop would take registers.
            value = tl.load(new_v_ptr + column, mask=column < WIDTH, other=0.0)
            if mask_ptr is not None:
                new_score += _bias(mask_ptrs, tl.full([1, 1], skipped, tl.int32), keys, LOWEST)
            top, total, acc = _with_one_more(top, total, acc, new_score, value)
    place = ((batch * heads + head) * queries + query) * splits + split
    if stats_ptr is None:
        acc = _normalised(acc, total)
    else:
        which = tl.arange(0, 2)[None, :]
        tl.store(stats_ptr + place * 2 + which, tl.where(which == 0, top, total), mask=exists)
    tl.store(out_ptr + place * WIDTH + column, acc.to(out_ptr.dtype.element_ty), mask=exists & (column < WIDTH))
    if position_ptr is not None:
        tl.device_assert(fits, "cached_attention: the position is outside the cache")


@triton.jit
def attention_combine(
    out_ptr, sums_ptr, stats_ptr, SPLITS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:  # the next kernel may fetch its weights while attention leaves the memory idle
        gdc_launch_dependents()
        gdc_wait()
    row = tl.program_id(0).to(tl.int64)
    place, column = row * SPLITS + tl.arange(0, SPLITS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.load(sums_ptr + place * WIDTH + column[None, :], mask=column[None, :] < WIDTH, other=0.0)
    tops, totals = tl.load(stats_ptr + place * 2), tl.load(stats_ptr + place * 2 + 1)
    top = tl.max(tops, 0)[None, :]
    kept = tl.exp(tops - tl.where(top == float("-inf"), 0.0, top))
    result = _normalised(tl.sum(sums * kept, 0), tl.sum(totals * kept, 0))
    tl.store(out_ptr + row * WIDTH + column, result.to(out_ptr.dtype.element_ty), mask=column < WIDTH)


def _strides(name: str, spec: Spec | None) -> dict[str, Any]:
    """0 along a size of 1. A size that may change is not a plain int."""
    return {
        f"{name}_{step}": 0 if spec is None or spec.shape[dim] == 1 else spec.stride(dim)
        for dim, step in enumerate(("batch", "head", "row"))
    }


def plan(call: AttentionCall, config: Config, device: Device) -> Plan:
    """The number of keys may be a `Size`. A stride that follows from it must be a whole number of keys."""
    return attention_plan(call, config, device, NewToken())


def attention_plan(call: AttentionCall, config: Config, device: Device, new: NewToken) -> Plan:
    query, key, value, mask = call[:4]
    (batch, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    block, splits, group = int(config["BLOCK"]), int(config["SPLITS"]), heads // key_heads
    tile = tile_of(group, queries, width, query.itemsize)

    strides, mask_strides = _strides("q", query) | _strides("k", key) | _strides("v", value), _strides("mask", mask)
    strides |= _strides("new_k", new.key) | _strides("new_v", new.value)
    strides |= _strides("cos", new.cos) | _strides("sin", new.sin)
    vector, overlap = math.gcd(16 // query.itemsize, width, *map(example_of, strides.values())), device.capability >= 90
    by_head, by_query = group > 1 and mask_strides["mask_head"] != 0, mask_strides["mask_row"] != 0
    mask_rows = min(tile.rows, next_power_of_two(group) * tile.queries) if by_head else tile.queries if by_query else 1
    threads = int(config["num_warps"]) * device.warp_size
    look = max(1, min(int(config["LOOK"]), _MOST_MASK_LOADS * threads // (mask_rows * block))) if mask else 0

    result = Spec("out", query.shape, query.dtype)
    sums = Spec("sums", (batch * heads * queries, splits, width), "float32")
    stats = Spec("stats", (batch * heads * queries, splits, 2), "float32")
    args = {
        "out_ptr": sums if splits > 1 else result, "stats_ptr": stats if splits > 1 else None, "q_ptr": query,
        "k_ptr": key, "v_ptr": value, "mask_ptr": mask, **{name: step // vector for name, step in strides.items()},
        **mask_strides, "heads": heads, "queries": queries, "keys": keys, "splits": splits, "scale": call.scale,
        "GROUP": group, "QUERIES": tile.queries, "ROWS": tile.rows, "WIDTH": width, "COLUMNS": tile.columns,
        "BLOCK": block, "VECTOR": vector, "MASK_ROWS": mask_rows, "LOOK": look,
        "LOWEST": _LOWEST.get(mask.dtype, 0.0) if mask else 0.0, "CAUSAL": call.causal,
        # Three products in TF32 keep f32's precision. PyTorch's own attention multiplies f32 so.
        "PRECISION": "tf32x3" if query.dtype == "float32" and device.capability >= 80 else "ieee",
        "new_k_ptr": new.key, "new_v_ptr": new.value, "position_ptr": new.position, "cos_ptr": new.cos,
        "sin_ptr": new.sin, "ROTATED": new.cos.shape[3] if new.cos else 0, "K_STEP": key.stride(3),
        "V_STEP": value.stride(3), "OVERLAP": overlap,
    }  # fmt: skip
    dependent = {"launch_pdl": True} if overlap else {}
    options = launch_options(config) | dependent | (_ASSERTING if new.position else {})
    blocks = Launch(attention_blocks, (splits, key_heads * tile.per_key_head, batch), args, options)
    if splits == 1:
        return Plan(result, (blocks,))
    columns = min(tile.columns, max(8, _COMBINED_SUMS // splits))
    args = {"out_ptr": result, "sums_ptr": sums, "stats_ptr": stats, "SPLITS": splits, "WIDTH": width}
    args |= {"COLUMNS": columns, "OVERLAP": overlap}
    grid, options = (batch * heads * queries, cdiv(width, columns)), {"num_warps": 1, "num_stages": 1, **dependent}
    return Plan(result, (blocks, Launch(attention_combine, grid, args, options)), (sums, stats))
