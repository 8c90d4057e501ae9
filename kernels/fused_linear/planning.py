"""The plan of a fused_linear call, by its variant."""

from __future__ import annotations

from dataclasses import replace

from space.device import Device
from space.knobs import Config
from space.plan import Plan
from tiletune.kernels.fused_linear.fitted import plan_fitted
from tiletune.kernels.fused_linear.kernel import plan_norm, plan_portable
from tiletune.kernels.fused_linear.layout import FusedCall, addressable

# In place of `fitted`, for operands that it cannot address.
_MODEST: Config = {"variant": "tiles", "BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 64, "num_stages": 3, "num_warps": 4}


def plan(call: FusedCall, config: Config, device: Device) -> Plan:
    if config["variant"] != "fitted":
        return plan_portable(call, config, device)
    if not addressable(call):
        return plan_portable(call, _MODEST, device)
    if call.norm == "none":
        return plan_fitted(call, config, device)
    norm, normalised = plan_norm(call, device)
    product = plan_fitted(call._replace(input=normalised), config, device)
    return replace(product, launches=(norm, *product.launches), scratch=(normalised, *product.scratch))
