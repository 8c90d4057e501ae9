"""Tells whether PyTorch's tools for training are at work on a module. They use private state, or keep no record."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from space.compat.torch_internals import never_traced


def synchronised_by_ddp() -> list[Tensor]:
    """The parameters and buffers that the DistributedDataParallel whose forward is running keeps equal on all ranks."""
    if (ddp := DistributedDataParallel._active_ddp_module) is None:
        return []
    return [*ddp._module_parameters, *(ddp.modules_buffers if ddp.broadcast_buffers else ())]


def any_under_fsdp(modules: Iterable[nn.Module]) -> bool:
    return any(map(operator.contains, map(vars, modules), repeat("_is_fsdp_managed_module")))


def weights_of(modules: nn.ModuleList) -> list[Any]:
    """Each one's `weight`. The attribute is found only after a failed search, which is slow."""
    own: Any = modules._modules.values()
    return [each.weight if "weight" not in each._parameters else each._parameters["weight"] for each in own]  # noqa: SIM401


def buffers_of(module: nn.Module) -> Mapping[str, Any]:
    """Its own, by name. Likewise quicker than its attributes."""
    return module._buffers


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def hook_scaled_losses(hook: Callable[[Tensor], None]) -> None:
    """From now on, each loss that a GradScaler scales gets this gradient hook. Nothing else tells it from another."""
    plain = torch.amp.GradScaler.scale

    @never_traced  # nor is PyTorch's own
    @wraps(plain)
    def scale(self: Any, outputs: Any) -> Any:
        scaled = plain(self, outputs)
        if self.is_enabled():
            for loss in scaled if isinstance(scaled, (list, tuple)) else [scaled]:
                if isinstance(loss, Tensor) and loss.requires_grad:
                    loss.register_hook(hook)
        return scaled

    torch.amp.GradScaler.scale = scale  # type: ignore[method-assign]
