"""A lookup whose backward pass ends with an optimizer's step.

The step waits until the whole pass is over. So everything that reads the tables on the way back sees them as the
forward pass did, and the gradients of several calls add up to one step.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from space.compat.torch_internals import after_backward, backward_pass_id, current_stream_id, never_traced
from tiletune.dispatch import scope
from tiletune.kernels.embedding_collection.layout import CollectionCall
from tiletune.training.misuse import check_backward
from tiletune.training.optimizer import PooledGradient, TableOptimizer
from tiletune.training.repeats import Repeats

_lookups = Repeats("embedding_collection")
pooled = _lookups.checked


def pooled_for_step(call: CollectionCall, optimizer: TableOptimizer, numbers: Sequence[int]) -> Tensor:
    """`numbers` are those of the call's tables in the optimizer."""
    # The result hangs on a leaf of its own, and not on the tables. So they get no gradient, and a pass that asks only
    # for some other tensors' gradients takes no step.
    leaf = torch.empty(0, device=call.weights[0].device, requires_grad=True)
    if not any(each.requires_grad for each in call.per_sample_weights):
        return _Stepping.apply(leaf, (call, optimizer, numbers, None))
    result = pooled(call._replace(weights=[each.detach() for each in call.weights]))
    call = call._replace(per_sample_weights=[each.detach() for each in call.per_sample_weights])
    return result + _Stepping.apply(leaf, (call, optimizer, numbers, result))


class _Stepping(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, leaf: Tensor, how: tuple[CollectionCall, TableOptimizer, Sequence[int], Tensor | None]
    ) -> Any:
        """Gives zeros if there is a result already."""
        call, ctx.optimizer, ctx.numbers, result = how
        ctx.save_for_backward(*call.indices, *call.offsets, *call.per_sample_weights)
        ctx.call = call._replace(indices=len(call.indices), offsets=len(call.offsets), per_sample_weights=None)
        ctx.scope, ctx.recomputed = scope.current.get(), backward_pass_id() != -1
        if result is not None:
            return result.new_zeros(()).expand(result.shape)
        return _lookups.run(call, call.weights, [])

    @staticmethod
    @never_traced  # a compiled function may call backward()
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        check_backward(ctx.recomputed)
        saved, first, second = list(ctx.saved_tensors), ctx.call.indices, ctx.call.indices + ctx.call.offsets
        call = ctx.call._replace(indices=saved[:first], offsets=saved[first:second], per_sample_weights=saved[second:])
        _step_of(ctx.optimizer, ctx.scope).add(PooledGradient(grad, call, ctx.numbers))
        return None, None


class _Step:
    """Gathers one optimizer's gradients during one backward pass."""

    def __init__(self, optimizer: TableOptimizer, within: scope.Scope | None) -> None:
        self._optimizer, self._within = optimizer, within
        self._gradients: list[PooledGradient] = []
        self._streams: list[Any] = []  # on which they arrived

    def add(self, gradient: PooledGradient) -> None:
        self._gradients.append(gradient)
        self._streams.append(current_stream_id(gradient.grad))

    @never_traced
    def take(self) -> None:
        """PyTorch calls this on the stream that called backward, after making that wait for those of the leaves."""
        for (grad, call, _), stream in zip(self._gradients, self._streams, strict=True):
            if stream != current_stream_id(grad):
                for tensor in (grad, *call.indices, *call.offsets, *call.per_sample_weights):
                    tensor.record_stream(torch.cuda.current_stream(grad.device))
        if self._within is None and not torch.is_grad_enabled():  # as usual, and the blocks below cost time
            return self._optimizer.step(self._gradients)
        with scope.resumed(self._within), torch.no_grad():
            self._optimizer.step(self._gradients)


# Only the pass itself keeps its step alive. So one that fails midway takes none, and leaves nothing behind.
_steps = weakref.WeakValueDictionary[tuple[int, int], _Step]()
_lock = threading.Lock()


def _step_of(optimizer: TableOptimizer, within: scope.Scope | None) -> _Step:
    with _lock:
        if (step := _steps.get(key := (backward_pass_id(), id(optimizer)))) is None:
            step = _steps[key] = _Step(optimizer, within)
            after_backward(step.take)
        return step
