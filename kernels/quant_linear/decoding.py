"""Fetches and unpacks a step of any format: by kernel.py's code for its four, and by formats.py for the others.

Both give what kernel.py's `_fetch` and `_unpack` give, so a kernel on these two functions serves every format.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tiletune.kernels.quant_linear.formats import DESCRIBED, packed_items, table_words
from tiletune.kernels.quant_linear.kernel import (
    _BOTH,
    _binade,
    _fetch,
    _fma_halves,
    _read,
    _side_by_side,
    _unpack_q4,
    _unpack_q5,
    _unpack_q6,
    _unpack_q8,
)
from tiletune.kernels.quant_linear.layout import STEP


class Coding(NamedTuple):
    """What a kernel knows of a format when it is compiled."""

    name: tl.constexpr  # Triton 3.6 takes no plain string here
    ragged: bool  # k is not whole steps
    ptx: bool
    sections: int = 0  # none for a format of kernel.py
    sizes: tuple[int, ...] = (0,)  # of each section's items
    spans: tuple[int, ...] = (0,)
    low: int = 0  # a quant's bits in the first section,
    high: int = 0  # and in the second
    zero: int = 0
    has_scales: bool = False
    has_m: bool = False
    has_table: bool = False
    table: tuple[int, ...] = (0,)
    exponent: bool = False


def coding_of(name: str, k: int, ptx: bool) -> Coding:
    known = tl.constexpr(name), k % STEP > 0, ptx
    if not (format := DESCRIBED.get(name)):
        return Coding(*known)
    sizes, spans = zip(*packed_items(format).values(), strict=True)
    low, high = format.quants[0].width, sum(bits.width for bits in format.quants[1:])
    return Coding(
        *known, len(sizes), sizes, spans, low, high, 128 if format.table else format.zero,
        bool(format.scales), format.m is not None, bool(format.table), table_words(format, 4) or (0,), format.exponent,
    )  # fmt: skip


@triton.jit
def _typed(ptr, SIZE: tl.constexpr):
    """For items of that many bytes."""
    if SIZE == 1:
        return ptr
    elif SIZE == 2:
        return ptr.to(tl.pointer_type(tl.uint16))
    else:
        return ptr.to(tl.pointer_type(tl.int32))


@triton.jit
def _section(
    ptr, row, more, t, step, n, blocks, SIZE: tl.constexpr, SPAN: tl.constexpr, RAGGED: tl.constexpr, HOW: tl.constexpr
):
    """Thread t's items of a step as words: one item, or those of the four chunks side by side."""
    words = ()  # type: tuple
    if SPAN == 256:
        words += (_read(_typed(ptr, SIZE), step * n + row, more, 1, HOW)[0].to(tl.int32),)
    elif RAGGED:
        EACH: tl.constexpr = 32 // SPAN
        for chunk in tl.static_range(4):
            at = (tl.minimum(step * 8 + chunk * 2 + t // 2, blocks - 1) * n + row) * EACH + t % EACH
            item = _read(_typed(ptr, SIZE), at, more * EACH, (SIZE + 3) // 4, HOW)
            if SIZE >= 4:
                words += item
            elif chunk * SIZE % 4 == 0:
                word = item[0].to(tl.int32)
            else:
                word |= item[0].to(tl.int32) << chunk * SIZE % 4 * 8
                if (chunk + 1) * SIZE % 4 == 0:
                    words += (word,)
    else:
        THREADS: tl.constexpr = 64 // SPAN
        PLANES: tl.constexpr = (SIZE + 3) // 4
        for plane in tl.static_range(PLANES):
            at = ((step * PLANES + plane) * n + row) * THREADS + t // (4 // THREADS)
            words += _read(_typed(ptr, 4), at, more * THREADS, SIZE // PLANES, HOW)
    return words


@triton.jit
def fetch_step(w_ptr, row, more, t, step, n, blocks, CODING: tl.constexpr, HOW: tl.constexpr):
    if CODING.sections == 0:
        got = _fetch(w_ptr, row, more, t, step, n, blocks, CODING.name, CODING.ragged, HOW)
    else:
        got, last = (), (blocks - 1) // 8
        for at in tl.static_range(tl.constexpr(CODING.sections)):
            got += _section(
                w_ptr, row, more, t, tl.minimum(step, last), n, blocks, CODING.sizes[at], CODING.spans[at],
                CODING.ragged, HOW,
            )  # fmt: skip
            if CODING.ragged:
                w_ptr += blocks * n * (CODING.sizes[at] * 32 // CODING.spans[at])
            else:
                w_ptr += blocks // 8 * n * (CODING.sizes[at] * 256 // CODING.spans[at])
    return got


@triton.jit
def _item(words, CHUNK: tl.constexpr, SIZE: tl.constexpr):
    return words[CHUNK * SIZE // 4] >> CHUNK * SIZE % 4 * 8 & (1 << 8 * SIZE) - 1


@triton.jit
def _high_bits(words, CHUNK: tl.constexpr):
    """Those of a chunk's even quants start a word's lower half, and the others its upper half."""
    bits = _item(words, CHUNK, 2)
    return bits | bits << 8


@triton.jit
def _half_value(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _chunk_scales(words, CHUNK: tl.constexpr, CODING: tl.constexpr):
    """A chunk's scale, which is below 2^16, what is added to its quants times 2^-24, and the unit of the result."""
    if CODING.exponent:
        d = (tl.maximum(_item(words, CHUNK, 1) - words[1] + 142, 0) << 23).to(tl.float32, bitcast=True)
        unit = tl.where(words[1] < 2, words[1] + 1 << 21, words[1] - 1 << 23).to(tl.float32, bitcast=True)
    elif CODING.has_scales:
        byte, d = _item(words, CHUNK, 1), _half_value(words[1])
        if CODING.has_m:
            m = _half_value(words[2])
            unit, inverse = _binade(tl.maximum(tl.abs(d), tl.abs(m)))
            m, byte = m * inverse * -(2.0**-14) * (byte >> 4), byte & 15
        else:
            unit, inverse = _binade(tl.abs(d))
            byte -= 32
        d, unit = d * inverse * 2.0**10 * byte, unit * 2.0**14
    else:
        unit, inverse = _binade(_half_value(words[len(words) - 1]))
        if CODING.has_m:
            m = _half_value(_item(words[2:], CHUNK, 2)) * (inverse * 2.0**-9)
        d, unit = _half_value(_item(words, CHUNK, 2)) * (inverse * 2.0**15), unit * 2.0**9
    scale = d.to(tl.float16)
    if CODING.has_m:
        return scale, m.to(tl.float16), unit
    else:
        return scale, scale * (CODING.zero * -(2.0**-24)), unit


@triton.jit
def _permute(first, second, order, PTX: tl.constexpr):
    """Four of the two words' eight bytes. Each of `order`'s lowest four nibbles names one."""
    if PTX:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, order], tl.int32, is_pure=True, pack=1
        )
    else:
        word = tl.zeros_like(order)
        for at in tl.static_range(4):
            word |= (tl.where(order >> 4 * at & 4 == 0, first, second) >> (order >> 4 * at & 3) * 8 & 255) << 8 * at
        return word


@triton.jit
def _looked_up(word, CODING: tl.constexpr):
    """A word of quants of four bits, as two words of their entries in the table."""
    zeros = tl.zeros_like(word)
    halves = ()  # type: tuple
    for half in tl.static_range(2):
        order = (word & 0x77777777) >> 16 * half
        lower = _permute(zeros + CODING.table[0], zeros + CODING.table[1], order, CODING.ptx)
        upper = _permute(zeros + CODING.table[2], zeros + CODING.table[3], order, CODING.ptx)
        halves += (_permute(lower, upper, (word >> 1 & 0x44444444 | 0x32103210) >> 16 * half, CODING.ptx),)
    first = _permute(halves[0], halves[1], zeros + 0x5410, CODING.ptx)
    return first, _permute(halves[0], halves[1], zeros + 0x7632, CODING.ptx)


@triton.jit
def _pair(words, high, scale, offset, BIT: tl.constexpr, WIDTH: tl.constexpr, PTX: tl.constexpr):
    """The two weights whose quants start at that bit of the words' halves. They stay where they are in their byte."""
    PLACE: tl.constexpr = BIT % 8
    field = words[BIT // 16] >> BIT % 16 - PLACE & ((1 << WIDTH) - 1 << PLACE) * _BOTH
    if high is not None:
        UP: tl.constexpr = PLACE + WIDTH - BIT // WIDTH
        field |= (high << UP if UP >= 0 else high >> -UP) & _BOTH << PLACE + WIDTH
    return _fma_halves(field, scale * (1.0 / (1 << PLACE)), offset, PTX)


@triton.jit
def unpack_weights(got, t, CODING: tl.constexpr):
    """A tuple of each thread's 64 weights, and their unit. With an exponent, they are still to be multiplied by 512."""
    if CODING.name == "Q4_K":
        weights, unit = _unpack_q4(got, t, CODING.ptx)
    elif CODING.name == "Q5_K":
        weights, unit = _unpack_q5(got, t, CODING.ptx)
    elif CODING.name == "Q6_K":
        weights, unit = _unpack_q6(got, CODING.ptx)
    elif CODING.name == "Q8_0":
        weights, unit = _unpack_q8(got, CODING.ragged, CODING.ptx)
    else:
        LOW: tl.constexpr = CODING.low
        WIDTH: tl.constexpr = 8 if CODING.has_table else LOW
        weights = ()
        for chunk in tl.static_range(4):
            scale, offset, unit = _chunk_scales(got[2 * (LOW + CODING.high) :], chunk, CODING)
            words = got[chunk * LOW // 2 : (chunk + 1) * LOW // 2]
            if CODING.has_table:
                words = _looked_up(words[0], CODING) + _looked_up(words[1], CODING)
            high = _high_bits(got[2 * LOW :], chunk) if CODING.high else None
            for pair in tl.static_range(8):
                weights += _pair(words, high, scale, offset, pair * WIDTH, WIDTH, CODING.ptx)
    return weights, unit


@triton.jit
def unpack_step(got, t, CODING: tl.constexpr):
    weights, unit = unpack_weights(got, t, CODING)
    tile = tl.reshape(tl.permute(_side_by_side(weights, 6), 0, 6, 5, 4, 3, 2, 1), [t.shape[0], 64])
    if CODING.exponent:  # its unit has no room to grow
        tile *= 512
    elif not CODING.ptx:  # some of AMD's matrix units flush subnormals
        tile, unit = tile * 1024, unit / 1024
    return tile, unit
