"""cached_attention without torch or Triton. Its configs and their features are attention's, for one query."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from space.configs import Space
from space.device import Device
from space.errors import InputError
from space.knobs import Config
from space.operator import Collected, Operator
from space.plan import Plan, Spec, with_least_shared
from space.select.nearest import CLOSE
from space.task import Work
from space.workload import Field, Shape, Workload
from tiletune.kernels.attention.space import FIELDS as ATTENTION_FIELDS
from tiletune.kernels.attention.space import OPERATOR as ATTENTION
from tiletune.kernels.attention.space import AttentionCall
from tiletune.kernels.attention.space import space as attention_space

FIXED: Shape = {"queries": 1, "causal": False}
FIELDS: tuple[Field, ...] = (
    *(field for field in ATTENTION_FIELDS if field.name not in FIXED),
    Field("rotary", True, "the query and the new key are rotated", weight=0.05),
)

WORKLOADS: Mapping[str, Shape] = {
    "default": {},
    "batch": {"batch": 16, "shown": 50},
    "wide": {"width": 128, "shown": 50},
    "long": {"keys": 8192, "width": 128, "shown": 100},
    "gpt2": {"heads": 12, "key_heads": 12, "rotary": False},
}


class CachedCall(NamedTuple):
    """Each tensor's last stride is 1, but for the caches'. The result is contiguous, with the query's sizes."""

    query: Any  # [batch, heads, 1, width]
    key: Any  # [batch, key heads, 1, width]
    value: Any  # as the key
    key_cache: Any  # [batch, key heads, keys, width]
    value_cache: Any
    position: Any  # [1]
    mask: Any  # None, or [batch or 1, heads or 1, 1, keys]
    cos: Any  # None, or [batch or 1, 1, 1, the rotated part of the width]
    sin: Any
    scale: float


def over_cache(call: CachedCall) -> AttentionCall:
    """What is left of the call once the rotation and the write are done."""
    return AttentionCall(call.query, call.key_cache, call.value_cache, call.mask, call.scale, False)


@lru_cache(maxsize=8)
def unfolded(workload: Workload) -> Workload:
    shared = {name: value for name, value in workload.shape.items() if name != "rotary"}
    return Workload("attention", {**shared, **FIXED})


def space(workload: Workload, device: Device) -> Space:
    return attention_space(unfolded(workload), device)


class CachedAttention(Operator):
    name = "cached_attention"
    fields = FIELDS
    workloads = WORKLOADS
    writes = ("key_cache", "value_cache")
    hashed = ("../attention/space.py", "../attention/kernel.py", "space.py", "kernel.py")
    borrows_within = CLOSE
    collected = Collected(first=40, shared=10, alone=10, guided=12)

    space = staticmethod(space)

    def default(self, workload: Workload, device: Device) -> Config:
        return ATTENTION.default(unfolded(workload), device)

    def promising(self, workload: Workload, device: Device) -> Iterator[Config]:
        yield from ATTENTION.promising(unfolded(workload), device)

    def plan(self, call: CachedCall, config: Config, device: Device) -> Plan:
        return with_least_shared(super().plan(call, config, device), device)

    def features(self, workload: Workload, device: Device, config: Config) -> dict[str, float]:
        return ATTENTION.features(unfolded(workload), device, config)

    def work(self, workload: Workload) -> Work:
        if workload.shape["rotary"] and workload.size("width") == 1:
            raise InputError("rotary=true needs a width of at least 2.")
        work = ATTENTION.work(unfolded(workload))
        return replace(work, memory=3 * work.memory)  # the checks copy the caches, and compare them in f64

    def draw(self, rng: random.Random) -> Shape:
        shape = {name: value for name, value in ATTENTION.draw(rng).items() if name not in FIXED}
        return shape | {"rotary": rng.random() < 0.8}

    def describe(self, workload: Workload) -> CachedCall:
        query, keys, values, mask, scale, _ = ATTENTION.describe(unfolded(workload))
        batch, key_heads, _, width = keys.shape
        key, value = (Spec(name, (batch, key_heads, 1, width), query.dtype) for name in ("key", "value"))
        angles = (batch, 1, 1, width // 2 * 2)
        cos, sin = (Spec(name, angles, query.dtype) if workload.shape["rotary"] else None for name in ("cos", "sin"))
        caches = replace(keys, name="key_cache"), replace(values, name="value_cache")
        return CachedCall(query, key, value, *caches, Spec("position", (1,), "int64"), mask, cos, sin, scale)


OPERATOR = CachedAttention()
