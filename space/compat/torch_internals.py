"""PyTorch's private interfaces, under names that say what we use them for."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These run at every call, where the public spellings cost several times as much.
any_requires_grad = torch._C._any_requires_grad
is_deterministic = torch._C._get_deterministic_algorithms
has_storage = torch._C._has_storage


def current_gpu_reader() -> Callable[[], int]:
    """As torch.cuda.current_device, once CUDA is initialised."""
    return torch._C._cuda_getDevice


def quick_cuda_empty() -> Callable[..., Tensor] | None:
    """Inductor's allocation from a shape, strides and a type: on the current GPU, and never filled."""
    return getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def layout_check(fixed: Sequence[Tensor], open_sized: Sequence[Tensor]) -> Callable[..., bool] | None:
    """Dynamo's test, in C++, that as many other tensors are laid out as these, but for the sizes of `open_sized`.

    Those must be contiguous, which is checked only if they have one dimension.
    """
    if (guards := getattr(torch._C._dynamo.guards, "TensorGuards", None)) is None:
        return None
    tensors, first = [*fixed, *open_sized], dict[int, int]()
    firsts = [first.setdefault(id(each), at) for at, each in enumerate(tensors)]
    layouts: list[tuple[Any, Any]] = [(list(each.shape), list(each.stride())) for each in fixed]
    layouts += [([None] * each.ndim, [1] if each.ndim == 1 else [None] * each.ndim) for each in open_sized]
    sizes, strides = zip(*(layouts[at] for at in first.values()), strict=True)
    own = (tensors[at] for at in first.values())
    check = guards(*own, dynamic_dims_sizes=[*sizes], dynamic_dims_strides=[*strides]).check
    places = list(first.values())

    def with_repeats(*given: Tensor) -> bool:
        """Dynamo's test never matches a tensor that is given twice."""
        return all(map(operator.is_, given, map(given.__getitem__, firsts))) and check(*map(given.__getitem__, places))

    return check if len(places) == len(tensors) else with_repeats


def current_stream_id(tensor: Tensor) -> int | None:
    """Of its device. torch.cuda.current_stream takes much longer."""
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else None


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def shares_storage(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    """Under torch.compile and torch.func, where there is no storage to compare, only if it is one of them."""
    if torch.compiler.is_compiling() or not has_storage(tensor):
        return any(tensor is other for other in others)
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    return any(has_storage(other) and is_alias(tensor, other) for other in others)


def embedding_bag_gradients() -> tuple[Any, Any]:
    """The operators for the gradients of the table and of the per-sample weights."""
    return torch.ops.aten._embedding_bag_backward, torch.ops.aten._embedding_bag_per_sample_weights_backward


def active_modes() -> list[Any]:
    """The function and dispatch modes that see every operation, but for that of `torch.set_default_device`."""
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    modes = *torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()
    return [mode for mode in modes if type(mode) is not DeviceContext]


def hold_gpu(cycles: int) -> None:
    """Keep the GPU waiting, so that the host can queue work behind it."""
    torch.cuda._sleep(cycles)


def share_memory(tensor: Tensor) -> tuple:
    """A handle by which another process can open this tensor's storage on the GPU."""
    return tensor.untyped_storage()._share_cuda_()


def open_shared_memory(handle: tuple) -> torch.UntypedStorage:
    return torch.UntypedStorage._new_shared_cuda(*handle)


def release_shared_memory(handle: tuple) -> None:
    """For a process that was killed before it could say that it had let go."""
    torch.UntypedStorage._release_ipc_counter_cuda(*handle[4:6])


def remove_counter_file(handle: tuple) -> None:
    """PyTorch counts the handle's users in a file, which a process that is killed would leave behind."""
    Path("/dev/shm", handle[4].decode().lstrip("/")).unlink(missing_ok=True)


def constant_while_tracing(function: _Function) -> _Function:
    """Dynamo runs it once, as it traces. torch.compiler.assume_constant_result does so too, but imports Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_traced(function: _Function) -> _Function:
    """Dynamo leaves it and all that it calls alone. torch.compiler.disable would cost each call, and import Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def backward_pass_id() -> int:
    """Of the backward pass that is running, or -1. No other has had it."""
    return torch._C._current_graph_task_id()


def after_backward(function: Callable[[], None]) -> None:
    """Call it when the running backward pass has ended without an error, before `backward` returns."""
    torch.autograd.Variable._execution_engine.queue_callback(function)
