"""Hopper's tensor core instruction at every width that it has: each multiple of 8, where Gluon has only powers of two.

The operands are squares of 64 by 64 half-precision values in shared memory, as the tensor memory accelerator leaves
them. The sums are a tuple of such squares, of which the last may be used in part.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_SQUARE_BYTES = 8192
_HELD = 32  # of a square's sums, by each thread


@gluon.constexpr_function
def _constraints(squares, addresses):
    """Sums stay in their registers."""
    sums = range(squares * _HELD)
    return ",".join(["=f" for _ in sums] + [str(at) for at in sums] + ["r"] * (addresses * _HELD))


@gluon.constexpr_function
def _types(squares):
    return (gl.float32,) * squares


@gluon.constexpr_function
def _instructions(squares, width, kind, left_transposed, right_transposed):
    """One for each 16 values of k. A descriptor counts 16 bytes, and says that rows are swizzled within 128."""
    sums, first = ", ".join(f"${at}" for at in range(width // 2)), 2 * squares * _HELD
    lines = ["{", ".reg .b32 low;", ".reg .b64 left, right;", "wgmma.fence.sync.aligned;"]
    for part in range(4):
        for name, address, transposed in ("left", first, left_transposed), ("right", first + _HELD, right_transposed):
            advance = (_SQUARE_BYTES // 16 << 16) + 128 * part if transposed else 2 * part
            lines += [f"add.u32 low, ${address}, {advance};", f"mov.b64 {name}, {{low, 0x40000040}};"]
        flags = f"1, 1, 1, {int(left_transposed)}, {int(right_transposed)}"
        lines.append(f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {{{sums}}}, left, right, {flags};")
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned;", "}"])


@gluon.constexpr_function
def _waiting(pending):
    return f"wgmma.wait_group.sync.aligned {pending};"


@gluon.jit
def zeros(SQUARES: gl.constexpr):
    sums = ()
    for _ in gl.static_range(SQUARES):
        sums += (gl.zeros([64, 64], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])),)
    return sums


@gluon.jit
def start_product(
    sums, left, right, WIDTH: gl.constexpr, KIND: gl.constexpr, LEFT_TRANSPOSED: gl.constexpr,
    RIGHT_TRANSPOSED: gl.constexpr,
):  # fmt: skip
    """Adds the square `left` times WIDTH rows from the square `right` on. The sums are not ready before `wait`.

    Squares are counted from the start of shared memory, where Triton puts a kernel's largest buffer.
    """
    base = gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1) >> 4 & 0x3FFF
    text: gl.constexpr = _instructions(len(sums), WIDTH, KIND, LEFT_TRANSPOSED, RIGHT_TRANSPOSED)
    operands = sums + (base + left * 512, base + right * 512)  # noqa: RUF005, since Triton cannot unpack here
    return gl.inline_asm_elementwise(text, _constraints(len(sums), 2), operands, _types(len(sums)), False, 32)


@gluon.jit
def wait(sums, PENDING: gl.constexpr):
    """Until at most PENDING of the products that this team has started are running."""
    return gl.inline_asm_elementwise(_waiting(PENDING), _constraints(len(sums), 0), sums, _types(len(sums)), False, 32)
