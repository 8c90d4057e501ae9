"""Refuses the uses in which a step during the backward pass would silently differ from `torch.optim`'s."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache

from torch import Tensor, nn

from space.compat.torch_internals import backward_pass_id
from space.compat.training import any_under_fsdp, hook_scaled_losses, synchronised_by_ddp
from space.errors import InputError

_scaled_passes = deque[int](maxlen=64)  # the latest ones. Threads may run several at once


def are_parameters(tensors: Sequence[Tensor]) -> bool:
    return set(map(type, tensors)) == {nn.Parameter} or all(isinstance(each, nn.Parameter) for each in tensors)


def check_forward(modules: Iterable[nn.Module], tables: Sequence[Tensor], optimizer: nn.Module) -> None:
    if not any(table.requires_grad for table in tables):
        return
    watch_scalers()  # a module that was unpickled has not done so
    if any_under_fsdp(modules):
        raise _refusal("under FSDP, since it would change only a copy of the tables")
    if not are_parameters(tables):
        raise _refusal("for a weight that is not a parameter, as under DataParallel, torch.func or a parametrization")
    if (shared := synchronised_by_ddp()) and set(map(id, shared)) & set(map(id, (*tables, *optimizer.buffers()))):
        raise _refusal("inside DistributedDataParallel, since each process would use only its own gradients")


def check_backward(recomputed: bool) -> None:
    """`recomputed` says that the forward pass ran during a backward pass."""
    if recomputed:
        raise _refusal("inside a reentrant checkpoint, which runs a backward pass of its own", "use_reentrant=False")
    if backward_pass_id() in _scaled_passes:
        raise _refusal("from a loss that GradScaler has scaled", "bf16, which needs no scaler")


@cache
def watch_scalers() -> None:
    hook_scaled_losses(lambda grad: _scaled_passes.append(backward_pass_id()))


def _refusal(where: str, other_way: str | None = None) -> InputError:
    advice = "Make it with optimizer=None, and give its parameters to a torch.optim optimizer"
    return InputError(f"EmbeddingBags cannot take a step {where}. {advice}{f', or use {other_way}' * bool(other_way)}.")
