"""The dispatcher of an exported Python file. Only its source is used: the bundler copies it there."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from space.launcher import make_launcher
from space.plan import describe, with_free_lengths
from space.workload import distance


def stand_in(op: Any, schedules: list[dict[str, Any]]) -> Callable[..., torch.Tensor]:
    """Runs the nearest schedule, of this GPU if it has any. Other calls, and any that need gradients, run PyTorch."""
    launchers: dict[tuple, Any] = {}

    def launcher_for(call: Any) -> Any:
        where, interpreted = call[0].device, os.environ.get("TRITON_INTERPRET") == "1"
        if op.refusal(call) or where.type != ("cpu" if interpreted else "cuda"):
            return op.fallback
        name, arch = ("", "") if interpreted else _identity(where)
        shape = op.shape(call)
        usable = [each for each in schedules if interpreted or each["device"]["arch"] == arch]
        for each in sorted(usable, key=lambda s: (s["gpu"] != name, distance(op.FIELDS, s["shape"], shape)))[:1]:
            device = SimpleNamespace(**each["device"] | ({"capability": 0} if interpreted else {}))
            workload = SimpleNamespace(shape=shape, size=shape.__getitem__)
            if config := op.space(workload, device).closest(each["config"]):
                described = with_free_lengths(describe(call), op.free)
                return make_launcher(op.plan(described, config, device), described, where)
        return op.fallback

    def function(*args: Any, **kwargs: Any) -> torch.Tensor:
        call = op.bind(*args, **kwargs)
        if isinstance(call, str) or torch.compiler.is_compiling():
            return op.TORCH(*args, **kwargs)
        if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in call):
            return op.fallback(call)
        key = op.signature(call)
        if (launch := launchers.get(key)) is None:
            if len(launchers) >= 4096:
                launchers.clear()
            launch = launchers[key] = launcher_for(call)
        if launch is not op.fallback and not call[0].is_cuda:
            op.check(call)
        with torch.cuda.device_of(call[0]):
            return launch(call)

    return function


def _identity(where: torch.device) -> tuple[str, str]:
    gpu = torch.cuda.get_device_properties(where)
    return gpu.name, gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
