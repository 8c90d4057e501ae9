"""A fused_linear call. The space and the kernel both need this."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from space.knobs import Config
from space.plan import cdiv

NORMS = ("none", "rms", "layer")
ACTIVATIONS = ("none", "relu", "relu2", "gelu", "gelu_tanh", "silu", "sigmoid")
MOST_WEIGHTS = 3
FEW_ROWS = 32  # up to here, reading the weights is all of the cost
LONGEST_PITCH = 1 << 20  # positions within a tile then fit 32 bits


class FusedCall(NamedTuple):
    input: Any  # [..., k], contiguous
    weights: Any  # each [n, k], with its own n. The rows of all are contiguous, or the columns of all
    biases: Any  # one [n] for each weight, or empty
    norm: str = "none"
    norm_weight: Any = None  # [k]
    norm_bias: Any = None  # [k]
    norm_offset: float = 0.0  # is added to norm_weight
    eps: float = 1e-5
    activation: str = "none"
    gated: bool = False  # the one result is the activation of the first product, times the second
    residual: Any = None  # is added to the one result
    scale: Any = None  # [n], multiplies the sums of a lone weight, which must have a bias
    residual_first: bool = False  # the activation, which is then relu, comes after the residual


def column_terms(call: FusedCall) -> tuple[Any, ...] | None:
    """As the kernels take them: the biases, and then any scale."""
    return (*call.biases, *[call.scale] * bool(call.scale)) or None


def activation_of(call: FusedCall) -> str:
    """As the kernels name it."""
    return "relu_last" if call.residual_first else call.activation


def row_count(call: FusedCall) -> int:
    return math.prod(call.input.shape[:-1])


def result_widths(call: FusedCall) -> list[int]:
    return [weight.shape[0] for weight in call.weights[: 1 if call.gated else None]]


def is_transposed(call: FusedCall) -> bool:
    """Whether the weights lie as [k, n]."""
    return any(weight.stride(1) != 1 and weight.shape[1] > 1 for weight in call.weights)


def addressable(call: FusedCall) -> bool:
    """Whether the tensor memory accelerator can read the operands and write the results, in half precision."""
    x, transposed = call.input, is_transposed(call)
    rows = [(weight.stride(transposed), weight.shape[not transposed]) for weight in call.weights]
    rows.append((input_pitch(call), x.shape[-1]))
    steady = math.gcd(*result_widths(call), *(pitch for pitch, _ in rows)) % 8 == 0
    return (
        steady
        and all(each.aligned for each in (x, *call.weights, call.residual or x))
        and all(pitch >= size for pitch, size in rows)
    )


def input_pitch(call: FusedCall) -> int:
    """matmul's input may have gaps between its rows."""
    return call.input.stride(0) if len(call.input.shape) == 2 else call.input.shape[-1]


class Tile(NamedTuple):
    """Of the `fitted` variant. A square is 64 by 64 values, which is 8 kB."""

    swap: bool
    teams: int
    rows: int  # of the input
    squares: int  # of the weights, side by side
    parts: int  # weights that make one result: 2 with a gate
    own_squares: int  # that each team takes of the side that the teams divide
    shared_squares: int  # of the other side
    stage_squares: int
    stages: int
    staged: int  # squares through which a team stores its results


def fitted_tile(config: Config, gated: bool, shared_kb: int) -> Tile:
    """What the stages leave of shared memory is for the results. The barriers take 1 kB."""
    rows, parts, teams = int(config["BLOCK_M"]), 1 + gated, int(config["num_warps"]) // 4
    squares, stages, swap = int(config["BLOCK_N"]) * parts // 64, int(config["num_stages"]), bool(config["SWAP"])
    divided, shared = (squares, cdiv(rows, 64)) if swap else (cdiv(rows, 64), squares)
    staged = min(((shared_kb - 1) // 8 - stages * (divided + shared)) // teams, divided // teams * shared // parts)
    sides = divided // teams, shared, divided + shared
    return Tile(swap, teams, rows, squares, parts, *sides, stages, staged)
