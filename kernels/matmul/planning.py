"""The plan of a matmul call: that of its variant, unless that cannot address the operands.

From sm_100 on, the driver may encode a wrong tensor map for a tensor that is not dense, and the kernel then
makes an illegal memory access. Triton corrects the map from 3.7 on: github.com/triton-lang/triton/issues/10442.
"""

from __future__ import annotations

from dataclasses import replace

import triton

from space.device import Device
from space.knobs import Config
from space.plan import Plan
from tiletune.kernels.fused_linear.layout import LONGEST_PITCH, FusedCall, addressable, input_pitch
from tiletune.kernels.fused_linear.planning import plan as fused_plan
from tiletune.kernels.matmul.kernel import plan as kernel_plan
from tiletune.kernels.matmul.layout import ProductCall, sizes_of, stored

# In place of fused_linear's variants, for operands that those cannot address.
_PLAIN: Config = {
    "variant": "plain", "BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "SPLITS": 1, "GROUP": 8, "PERSIST": 0,
    "HALVES": False, "num_stages": 3, "num_warps": 4,
}  # fmt: skip


def plan(call: ProductCall, config: Config, device: Device) -> Plan:
    if config["variant"] in ("row", "fitted"):
        if _suits(call, config):
            return fused_plan(_as_fused(call), config, device)
        config = _PLAIN
    if config["variant"] == "tma" and device.capability >= 100 and not (_triton_corrects_maps() or _is_dense(call)):
        config = {**config, "variant": "plain"}
    return kernel_plan(call, config, device)


def _as_fused(call: ProductCall) -> FusedCall:
    """For a batch of one, in which `b` may still have leading sizes."""
    b, rank = call.b, len(call.b.shape)
    weight = replace(b, shape=(b.shape[-1], b.shape[-2]), strides=(b.stride(rank - 1), b.stride(rank - 2)))
    return FusedCall(call.a, [weight], [call.bias] if call.bias else [])


def _suits(call: ProductCall, config: Config) -> bool:
    fused = _as_fused(call)
    if config["variant"] == "fitted":
        return addressable(fused) and input_pitch(fused) == stored(call)[0].pitch
    (weight,) = fused.weights
    return max(weight.shape[1], *weight.strides) <= LONGEST_PITCH and weight.shape[0] < 2**29


def _triton_corrects_maps() -> bool:
    return tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7)


def _is_dense(call: ProductCall) -> bool:
    single = sizes_of(call)[0] == 1
    return all(each.pitch == each.columns and (single or each.step == each.rows * each.pitch) for each in stored(call))
