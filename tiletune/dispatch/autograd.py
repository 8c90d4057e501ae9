"""Gradients of tuned operators, in eager mode and under torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from space.protocol import Frontend, Launcher


class Differentiable(torch.autograd.Function):
    """For eager calls, where a custom operator would cost several times the host time."""

    @staticmethod
    def forward(ctx: Any, front: Frontend, launch: Launcher, *values: Any) -> Tensor:
        call = front.CALL(*values)
        _save(ctx, front, values, front.read_by_backward(ctx.needs_input_grad[2:]))
        return launch(call)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, grads[0], ctx.needs_input_grad[2:])


def register_custom_op(name: str, front: Frontend, run: Launcher) -> Callable[..., Tensor]:
    """What torch.compile puts in its graph. It is opaque, so overrides and decisions work there too."""
    op = torch.library.custom_op(
        f"tiletune::{name}", lambda *values: run(front.CALL(*values)), mutates_args=(), schema=front.SCHEMA
    )
    op.register_fake(lambda *values: front.empty_result(front.CALL(*values)))
    op.register_autograd(
        lambda ctx, grad: _gradients(ctx, grad, ctx.needs_input_grad),
        setup_context=lambda ctx, inputs, output: _save(ctx, front, inputs, front.CALL(*inputs)._fields),
    )
    return getattr(torch.ops.tiletune, name).default


def _save(ctx: Any, front: Frontend, values: Sequence[Any], read: Collection[str]) -> None:
    """Only the tensors that backward reads are guarded against changes in place, as in PyTorch."""
    call = front.CALL(*values)
    guarded = {name: value for name in read if isinstance(value := getattr(call, name), Tensor)}
    ctx.front, ctx.names, ctx.call = front, tuple(guarded), call._replace(**dict.fromkeys(guarded))
    ctx.save_for_backward(*guarded.values())


def _gradients(ctx: Any, grad: Tensor, needed: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
    call = ctx.call._replace(**dict(zip(ctx.names, ctx.saved_tensors, strict=True)))
    found = ctx.front.backward(call, grad, needed)
    return tuple(found.get(name) for name in call._fields)
