"""cached_attention runs attention's kernels, and gives them the new token."""

from space.device import Device
from space.knobs import Config
from space.plan import Plan
from tiletune.kernels.attention.kernel import attention_plan
from tiletune.kernels.attention.space import NewToken
from tiletune.kernels.cached_attention.space import CachedCall, over_cache


def plan(call: CachedCall, config: Config, device: Device) -> Plan:
    new = NewToken(call.key, call.value, call.position, call.cos, call.sin)
    return attention_plan(over_cache(call), config, device, new)
