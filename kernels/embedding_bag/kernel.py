"""embedding_bag: gather rows of a table and reduce each bag of them to one row.

The work is all memory latency, so the aim is many loads in flight on every multiprocessor until the
end. One loop, `_gather`, does the loading, and the variants differ in who runs it over what:

- bags:   a program takes BAGS whole bags. One launch and no scratch.
- split:  SPLITS programs take turns over the tiles of one bag. For few, long bags.
- chunks: a program takes a fixed stretch of the indices, whichever bags it crosses. For uneven bags.

The last two write partial rows, which a second launch merges in a fixed order. No variant uses
atomics, so the same input gives the same bits.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from space.device import Device
from space.knobs import Config, next_power_of_two
from space.plan import Launch, Plan, Spec, cdiv, example_of
from tiletune.kernels.embedding_bag.layout import BagCall, lanes_per_bag, vector_width

# One binary serves all values of these. Widths come in vectors, which tells Triton their alignment.
_SIZES = ["rows", "bags", "count", "n_offsets", "length", "padding_idx", "vectors", "stride_vectors", "piece", "splits"]
_NARROW = 1 << 30  # rows, bags and indices up to which 32 bits are enough, with room for a tile past the end
# Without debug, Triton drops device_assert. With it alone, it also checks every addition for overflow.
_ASSERTING: dict = {"debug": True, "sanitize_overflow": False}


@triton.jit
def _reduce(x, axis: tl.constexpr, MODE: tl.constexpr):
    if MODE == "max":
        return tl.max(x, axis)
    else:
        return tl.sum(x, axis)


@triton.jit
def _combine(acc, x, MODE: tl.constexpr):
    if MODE == "max":
        return tl.where(x > acc, x, acc)
    else:
        return acc + x


@triton.jit
def _bounds(offsets_ptr, bag, bags, count, n_offsets, length):
    """Where bags start and end in the indices, and whether their offsets are valid. If not, they are empty."""
    live = bag < bags
    if offsets_ptr is None:
        start = tl.where(live, bag, 0) * length
        return start, tl.where(live, start + length, start), live | ~live
    else:
        start = tl.load(offsets_ptr + bag, mask=live, other=0)
        end = tl.load(offsets_ptr + bag + 1, mask=bag + 1 < n_offsets, other=0)
        end = tl.where(bag + 1 < n_offsets, end, count)
        valid = (start >= 0) & (start <= end) & (end <= count) & ((bag > 0) | (start == 0))
        used = live & valid
        return tl.where(used, start.to(bag.dtype), 0), tl.where(used, end.to(bag.dtype), 0), valid | ~live


@triton.jit
def _touch(indices_ptr, at, end, SPAN: tl.constexpr):
    """Start indices on their way into the cache, while the offsets that say who needs them are still on theirs."""
    pos = at + 4 * tl.arange(0, SPAN // 4)  # a cache sector holds at least four
    tl.load(indices_ptr + pos, mask=pos < end, volatile=True)


@triton.jit
def _row_pointers(weight_ptr, row, offs_d, stride_vectors, stride_col, VECTOR: tl.constexpr):
    start = row.to(tl.int64) * stride_vectors.to(tl.int64) * VECTOR
    return weight_ptr + (offs_d.to(tl.int64) * stride_col)[None, :] + start


@triton.jit
def _gather(
    weight_ptr, indices_ptr, scales_ptr, pos, end, steps, offs_d, rows, dim, stride_vectors, stride_col, padding_idx,
    step, VECTOR: tl.constexpr, MODE: tl.constexpr, PADDED: tl.constexpr, PREFETCH: tl.constexpr, STREAM: tl.constexpr,
):  # fmt: skip
    """Reduce the rows named at `pos`, `pos + step` and so on, up to `end`.

    `pos` is [UNROLL, R]. Threads lie over R and the columns, so each has UNROLL loads in flight and
    reduces them without talking to another. Returns [R, BLOCK_D], and where an index was outside the table.
    """
    NEUTRAL: tl.constexpr = float("-inf") if MODE == "max" else 0.0
    EVICT: tl.constexpr = "evict_first" if STREAM else ""  # rows that are read once need not push the output out
    acc = tl.full([pos.shape[1], offs_d.shape[0]], NEUTRAL, tl.float32)
    outside = tl.zeros(pos.shape, tl.int1)
    if PREFETCH:
        ahead = tl.load(indices_ptr + pos, mask=pos < end, other=0)
    for _ in range(0, steps):
        live = pos < end
        if PREFETCH:
            index = ahead.to(tl.int64)
            ahead = tl.load(indices_ptr + pos + step, mask=pos + step < end, other=0)
        else:
            index = tl.load(indices_ptr + pos, mask=live, other=0).to(tl.int64)
        inside = index.to(tl.uint64) < rows.to(tl.uint64)
        outside |= live & ~inside
        keep = live & inside
        if PADDED:
            keep &= index != padding_idx
        # Loaded in two dimensions: Triton versions disagree on how threads lie over three.
        row = tl.reshape(tl.where(keep, index.to(pos.dtype), -1), [pos.shape[0] * pos.shape[1]])[:, None]
        tile = tl.load(
            _row_pointers(weight_ptr, row, offs_d, stride_vectors, stride_col, VECTOR),
            mask=(row >= 0) & (offs_d < dim)[None, :],
            other=NEUTRAL,
            eviction_policy=EVICT,
        )
        tile = tl.reshape(tile, [pos.shape[0], pos.shape[1], offs_d.shape[0]]).to(tl.float32)
        if scales_ptr is not None:
            tile *= tl.load(scales_ptr + pos, mask=keep, other=0.0).to(tl.float32)[:, :, None]
        acc = _combine(acc, _reduce(tile, 0, MODE), MODE)
        pos += step
    return acc, outside


@triton.jit
def _finish(
    acc, out_ptr, weight_ptr, indices_ptr, bag, start, end, offs_d, bags, rows, dim, stride_vectors, stride_col,
    padding_idx, VECTOR: tl.constexpr, MODE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Store `acc`, [bags of this program, BLOCK_D], as the mode defines the result."""
    kept, first = end - start, start
    if PADDED and MODE != "sum":
        WIDTH: tl.constexpr = 256 // bag.shape[0]
        kept, first = tl.zeros_like(start), end
        for at in range(0, tl.max(end - start), WIDTH):
            pos = start[:, None] + at + tl.arange(0, WIDTH)[None, :]
            live = pos < end[:, None]
            keep = live & (tl.load(indices_ptr + pos, mask=live, other=0) != padding_idx)
            kept += tl.sum(keep.to(tl.int32), 1)
            first = tl.minimum(first, tl.min(tl.where(keep, pos, end[:, None]), 1))
    in_row = (offs_d < dim)[None, :]
    if MODE == "mean":
        acc /= tl.maximum(kept, 1).to(tl.float32)[:, None]
    if MODE == "max":
        # As in PyTorch, a NaN is the result only if it is in the bag's first row.
        row = tl.load(indices_ptr + first, mask=kept > 0, other=-1).to(tl.int64)[:, None]
        head_ptr = _row_pointers(weight_ptr, row, offs_d, stride_vectors, stride_col, VECTOR)
        head = tl.load(head_ptr, mask=(row >= 0) & (row < rows) & in_row, other=0.0).to(tl.float32)
        acc = tl.where((head != head) | (row < 0), head, acc)
    out = out_ptr + bag.to(tl.int64)[:, None] * dim + offs_d[None, :]
    tl.store(out, acc.to(out_ptr.dtype.element_ty), mask=(bag < bags)[:, None] & in_row)


@triton.jit
def _place(blocks, BLOCK_D: tl.constexpr, WIDE: tl.constexpr):
    """This program's number and columns. Programs that share rows are next to each other in the grid.

    Positions and rows take the number's type. In 64 bits they cost enough registers to spill.
    """
    program = tl.program_id(0) // blocks
    offs_d = (tl.program_id(0) % blocks) * BLOCK_D + tl.arange(0, BLOCK_D)
    return program.to(tl.int64 if WIDE else tl.int32), offs_d


@triton.jit
def _like(number, bags, count, n_offsets, length):
    return bags.to(number.dtype), count.to(number.dtype), n_offsets.to(number.dtype), length.to(number.dtype)


@triton.jit(do_not_specialize=_SIZES)
def embedding_bag_whole(
    out_ptr, weight_ptr, indices_ptr, offsets_ptr, scales_ptr,
    rows: tl.int64, bags: tl.int64, count: tl.int64, n_offsets: tl.int64, length: tl.int64, padding_idx: tl.int64,
    vectors, stride_vectors, stride_col, blocks, WIDE: tl.constexpr,
    VECTOR: tl.constexpr, MODE: tl.constexpr, PADDED: tl.constexpr, BLOCK_D: tl.constexpr, BAGS: tl.constexpr,
    LANES: tl.constexpr, UNROLL: tl.constexpr, PREFETCH: tl.constexpr, STREAM: tl.constexpr,
):  # fmt: skip
    dim = vectors * VECTOR
    program, offs_d = _place(blocks, BLOCK_D, WIDE)
    bags, count, n_offsets, length = _like(program, bags, count, n_offsets, length)
    TILE: tl.constexpr = UNROLL * LANES
    if offsets_ptr is not None:  # exact for equal bags; for uneven ones, programs fetch for each other
        at = program * BAGS * length
        _touch(indices_ptr, at, tl.minimum(at + BAGS * length, count), 128)
    offs_r = tl.arange(0, BAGS * LANES)
    start, end, valid = _bounds(offsets_ptr, program * BAGS + offs_r // LANES, bags, count, n_offsets, length)
    pos = (start + offs_r % LANES)[None, :] + (tl.arange(0, UNROLL) * LANES)[:, None]
    acc, outside = _gather(
        weight_ptr, indices_ptr, scales_ptr, pos, end[None, :], tl.cdiv(tl.max(end - start), TILE), offs_d,
        rows, dim, stride_vectors, stride_col, padding_idx, TILE, VECTOR, MODE, PADDED, PREFETCH, STREAM,
    )  # fmt: skip
    bag = program * BAGS + tl.arange(0, BAGS)
    if MODE == "sum":
        start, end = bag, bag  # not needed, so not loaded again
    else:
        start, end, _ = _bounds(offsets_ptr, bag, bags, count, n_offsets, length)
    _finish(
        _reduce(tl.reshape(acc, [BAGS, LANES, BLOCK_D]), 1, MODE), out_ptr, weight_ptr, indices_ptr, bag, start, end,
        offs_d, bags, rows, dim, stride_vectors, stride_col, padding_idx, VECTOR, MODE, PADDED,
    )  # fmt: skip
    tl.device_assert(~outside & valid[None, :], "embedding_bag: an index is outside the table, or offsets are invalid")


@triton.jit
def _bag_at(offsets_ptr, position, bags, count, length):
    """The last bag that starts at or before `position`.

    The first probes lie around where it would be if bags were equal, which nearly always settles it in one
    trip to memory. Each further round narrows the range 128 times.
    """
    if offsets_ptr is None:
        return position // length
    else:
        guess = (position.to(tl.float32) / count.to(tl.float32) * bags.to(tl.float32)).to(bags.dtype)
        low, high = tl.zeros_like(position), bags
        base, gap = tl.maximum(tl.minimum(guess - 64, high - 128), 0), low + 1
        while high - low > 1:
            probe = base + tl.arange(0, 128) * gap
            start = tl.load(offsets_ptr + probe, mask=probe < high, other=0)
            passed = tl.sum(((probe < high) & (start <= position)).to(tl.int32))
            low = tl.where(passed > 0, base + (passed - 1) * gap, low)
            high = tl.where(passed < 128, tl.minimum(base + passed * gap, high), high)
            base, gap = low, tl.cdiv(high - low, 128)
        return low


@triton.jit(do_not_specialize=_SIZES)
def embedding_bag_partial(
    partials_ptr, weight_ptr, indices_ptr, offsets_ptr, scales_ptr,
    rows: tl.int64, bags: tl.int64, count: tl.int64, n_offsets: tl.int64, length: tl.int64, padding_idx: tl.int64,
    vectors, stride_vectors, stride_col, piece, splits, blocks, WIDE: tl.constexpr,
    VECTOR: tl.constexpr, MODE: tl.constexpr, PADDED: tl.constexpr, BLOCK_D: tl.constexpr, LANES: tl.constexpr,
    UNROLL: tl.constexpr, PREFETCH: tl.constexpr, STREAM: tl.constexpr, CHUNKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`piece` is the rows in a chunk, or in a tile if bags are split."""
    if OVERLAP:
        gdc_launch_dependents()
    dim = vectors * VECTOR
    program, offs_d = _place(blocks, BLOCK_D, WIDE)
    bags, count, n_offsets, length = _like(program, bags, count, n_offsets, length)
    TILE: tl.constexpr = UNROLL * LANES
    offs_t = (tl.arange(0, UNROLL) * LANES)[:, None] + tl.arange(0, LANES)[None, :]
    if CHUNKS:
        at, last = program * piece, tl.minimum(program * piece + piece, count)
        _touch(indices_ptr, at, last, 256)
        bag = _bag_at(offsets_ptr, at, bags, count, length)
        while (at < last) & (bag < bags):
            _, end, _ = _bounds(offsets_ptr, bag, bags, count, n_offsets, length)
            end = tl.minimum(end, last)
            if at < end:
                acc, outside = _gather(
                    weight_ptr, indices_ptr, scales_ptr, at + offs_t, end, tl.cdiv(end - at, TILE), offs_d,
                    rows, dim, stride_vectors, stride_col, padding_idx, TILE, VECTOR, MODE, PADDED, PREFETCH, STREAM,
                )  # fmt: skip
                # Chunk and bag numbers both rise along the indices, so their sum gives each piece its own slot.
                slot = (program + bag).to(tl.int64)
                tl.store(partials_ptr + slot * dim + offs_d, _reduce(acc, 0, MODE), mask=offs_d < dim)
                tl.device_assert(~outside, "embedding_bag: an index is outside the table")
                at = end
            bag += 1
    else:
        bag = program // splits
        start, end, _ = _bounds(offsets_ptr, bag, bags, count, n_offsets, length)
        at = start + (program - bag * splits) * TILE
        if at < end:
            acc, outside = _gather(
                weight_ptr, indices_ptr, scales_ptr, at + offs_t, end, tl.cdiv(end - at, TILE * splits), offs_d, rows,
                dim, stride_vectors, stride_col, padding_idx, TILE * splits, VECTOR, MODE, PADDED, PREFETCH, STREAM,
            )  # fmt: skip
            tl.store(partials_ptr + program.to(tl.int64) * dim + offs_d, _reduce(acc, 0, MODE), mask=offs_d < dim)
            tl.device_assert(~outside, "embedding_bag: an index is outside the table")


@triton.jit(do_not_specialize=_SIZES)
def embedding_bag_merge(
    out_ptr, partials_ptr, weight_ptr, indices_ptr, offsets_ptr,
    rows: tl.int64, bags: tl.int64, count: tl.int64, n_offsets: tl.int64, length: tl.int64, padding_idx: tl.int64,
    vectors, stride_vectors, stride_col, piece, splits, merge_blocks, WIDE: tl.constexpr,
    VECTOR: tl.constexpr, MODE: tl.constexpr, PADDED: tl.constexpr, MERGE_D: tl.constexpr, MERGE_BAGS: tl.constexpr,
    SLOTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`splits` is 0 after the chunks variant, so that one binary serves both."""
    NEUTRAL: tl.constexpr = float("-inf") if MODE == "max" else 0.0
    dim = vectors * VECTOR
    program, offs_d = _place(merge_blocks, MERGE_D, WIDE)
    bags, count, n_offsets, length = _like(program, bags, count, n_offsets, length)
    bag = program * MERGE_BAGS + tl.arange(0, MERGE_BAGS)
    start, end, valid = _bounds(offsets_ptr, bag, bags, count, n_offsets, length)
    tl.device_assert(valid, "embedding_bag: offsets must start at 0, rise, and end within the indices")
    if splits == 0:
        slot, pieces = bag + start // piece, (end - 1) // piece - start // piece + 1
    else:
        slot, pieces = bag * splits, tl.minimum(tl.cdiv(end - start, piece), splits)
    pieces = tl.where(end > start, pieces, 0)
    most = tl.max(pieces)
    acc = tl.full([MERGE_BAGS, MERGE_D], NEUTRAL, tl.float32)
    if OVERLAP:
        gdc_wait()  # all before this line overlaps the launch that writes the partial rows
    for at in range(0, most, SLOTS):
        offs_s = (at + tl.arange(0, SLOTS))[:, None]
        row = tl.reshape(tl.where(offs_s < pieces[None, :], slot[None, :] + offs_s, -1), [SLOTS * MERGE_BAGS])[:, None]
        tile_ptr = partials_ptr + row.to(tl.int64) * dim + offs_d[None, :]
        tile = tl.load(tile_ptr, mask=(row >= 0) & (offs_d < dim)[None, :], other=NEUTRAL)
        acc = _combine(acc, _reduce(tl.reshape(tile, [SLOTS, MERGE_BAGS, MERGE_D]), 0, MODE), MODE)
    _finish(
        acc, out_ptr, weight_ptr, indices_ptr, bag, start, end, offs_d, bags, rows, dim, stride_vectors, stride_col,
        padding_idx, VECTOR, MODE, PADDED,
    )  # fmt: skip


def _arguments(call: BagCall, config: Config, device: Device) -> tuple[dict, dict]:
    """What every launch of a call is given, and the options of the launch that gathers."""
    weight, indices, offsets = call.weight, call.indices, call.offsets
    rows, dim = weight.shape
    if offsets is None:
        bags, length = indices.shape
        count, n_offsets = bags * length, 0
    else:
        (count,), (n_offsets,) = indices.shape, offsets.shape
        bags = n_offsets - int(call.include_last_offset)
        length = count // bags
    packed = weight.aligned and weight.stride(1) == 1
    vector = vector_width(weight.itemsize, dim, weight.stride(0)) if packed else 1
    args = {
        "out_ptr": Spec("out", (bags, dim), weight.dtype),
        "weight_ptr": weight, "indices_ptr": indices, "offsets_ptr": offsets, "scales_ptr": call.per_sample_weights,
        "rows": rows, "bags": bags, "count": count, "n_offsets": n_offsets, "length": length,
        "padding_idx": call.padding_idx or 0, "PADDED": call.padding_idx is not None, "MODE": call.mode,
        "vectors": dim // vector, "stride_vectors": weight.stride(0) // vector, "stride_col": weight.stride(1),
        "VECTOR": vector, "LANES": lanes_per_bag(config, vector, device.warp_size),
        "blocks": cdiv(dim, int(config["BLOCK_D"])), "WIDE": max(map(example_of, (rows, bags, count))) > _NARROW,
        **config,
    }  # fmt: skip
    options = {name: config[name] for name in ("num_warps", "maxnreg", "waves_per_eu") if config.get(name)}
    return args, _ASSERTING | options


def _limits(args: dict) -> tuple:
    return tuple((args[size], 1 << 62 if args["WIDE"] else _NARROW) for size in ("rows", "bags", "count"))


def plan_bags(call: BagCall, config: Config, device: Device) -> Plan:
    args, options = _arguments(call, config, device)
    programs = cdiv(args["bags"], args["BAGS"]) * args["blocks"]
    return Plan(args["out_ptr"], (Launch(embedding_bag_whole, (programs,), args, options),), limits=_limits(args))


def plan_pieces(call: BagCall, config: Config, device: Device) -> Plan:
    args, options = _arguments(call, config, device)
    bags, dim, tile = args["bags"], call.weight.shape[1], args["UNROLL"] * args["LANES"]
    if args["variant"] == "split":
        programs = slots = bags * args["SPLITS"]
        args |= {"CHUNKS": False, "splits": args["SPLITS"], "piece": tile}
    else:
        chunk = tile * args["STEPS"]
        programs = cdiv(args["count"], chunk)
        slots = programs + bags
        args |= {"CHUNKS": True, "splits": 0, "piece": chunk}
    partials = Spec("partials", (slots, dim), "float32")
    merge_d = min(next_power_of_two(dim), 128)
    merge_bags = max(1, 128 // merge_d)
    args |= {"partials_ptr": partials, "MERGE_D": merge_d, "MERGE_BAGS": merge_bags, "SLOTS": 16}
    args["merge_blocks"] = cdiv(dim, merge_d)
    merge_options = _ASSERTING | {"num_warps": 1}
    args["OVERLAP"] = device.capability >= 90  # programmatic dependent launch
    if args["OVERLAP"]:
        merge_options["launch_pdl"] = True
    launches = (
        Launch(embedding_bag_partial, (programs * args["blocks"],), args, options),
        Launch(embedding_bag_merge, (cdiv(bags, merge_bags) * args["merge_blocks"],), args, merge_options),
    )
    return Plan(args["out_ptr"], launches, (partials,), _limits(args))


def plan(call: BagCall, config: Config, device: Device) -> Plan:
    return (plan_bags if config["variant"] == "bags" else plan_pieces)(call, config, device)
