"""What a product's kernel can do for its neighbours: a norm before it, and bias, activation, gate and residual after.

Nothing here knows how the weights are stored, so any product can use it.
"""

import triton
import triton.language as tl


@triton.jit
def row_moments(row_ptr, k, eps, NORM: tl.constexpr, BLOCK: tl.constexpr):
    """What a norm subtracts from a row, and what it then multiplies by."""
    offs, mean = tl.arange(0, BLOCK), 0.0
    if NORM == "layer":
        total = tl.zeros([BLOCK], tl.float32)
        for start in range(0, k, BLOCK):
            total += tl.load(row_ptr + start + offs, mask=start + offs < k, other=0.0).to(tl.float32)
        mean = tl.sum(total) / k
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, k, BLOCK):
        x = tl.load(row_ptr + start + offs, mask=start + offs < k, other=0.0).to(tl.float32)
        centred = tl.where(start + offs < k, x - mean, 0.0)
        squares += centred * centred
    return mean, tl.rsqrt(tl.sum(squares) / k + eps)


@triton.jit
def rescale(x, scale_ptr, shift_ptr, offs, inside, offset):
    """A norm's own weight and bias, applied to some columns."""
    if scale_ptr is not None:
        x *= tl.load(scale_ptr + offs, mask=inside, other=0.0).to(tl.float32) + offset
    if shift_ptr is not None:
        x += tl.load(shift_ptr + offs, mask=inside, other=0.0).to(tl.float32)
    return x


@triton.jit
def _normal_cdf(x):
    """To within 3e-6, in a third of erf's instructions. The polynomial is fitted to the logarithm of the tail."""
    far = tl.abs(x)
    rest = ((-4.967607e-4 * far + 7.257427e-3) * far - 5.228345e-2) * far - 0.45946795
    tail = tl.exp2((rest * far - 1.1510401) * far - 1)
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr):
    """As exactly as a result of that type needs."""
    if ACTIVATION == "relu" or ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps NaN
    if ACTIVATION == "relu2":
        x *= x
    if ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476) if tl.float32 == DTYPE else _normal_cdf(x)
    if ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    if ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    return x


@triton.jit
def finish(
    sums, gated_sums, bias_ptr, gated_bias_ptr, residual_ptr, rows, columns, m, n, ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
):  # fmt: skip
    """A tile's results from its f32 sums. `rows` and `columns` broadcast to the tile. What is absent is None."""
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + columns, mask=columns < n).to(tl.float32)
    sums = activate(sums, ACTIVATION, DTYPE)
    if gated_sums is not None:
        if gated_bias_ptr is not None:
            gated_sums += tl.load(gated_bias_ptr + columns, mask=columns < n).to(tl.float32)
        sums *= gated_sums
    if residual_ptr is not None:
        at, inside = rows.to(tl.int64) * n + columns, (rows < m) & (columns < n)
        sums += tl.load(residual_ptr + at, mask=inside).to(tl.float32)
    if ACTIVATION == "relu_last":
        sums = activate(sums, "relu", DTYPE)
    return sums.to(DTYPE)
