"""The optimizer of an EmbeddingBags module: its state, and one step for the gradients of a backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from space.compat.torch_internals import is_deterministic
from space.compat.training import buffers_of
from space.errors import InputError, unknown
from tiletune.kernels.embedding_backward.layout import OPTIMIZERS, BackwardCall
from tiletune.kernels.embedding_collection.layout import CollectionCall, features_of
from tiletune.kernels.embedding_collection.lookups import bounds_of, can_split, each_feature
from tiletune.kernels.tensors import as_int
from tiletune.training.repeats import Repeats

_steps = Repeats("embedding_backward")


class PooledGradient(NamedTuple):
    """The gradient of one call's result."""

    grad: Tensor
    call: CollectionCall
    numbers: Sequence[int]  # of the call's tables, among the module's


class TableOptimizer(nn.Module):
    """All that changes from step to step is a buffer. So a state dict holds it, and a CUDA graph sees it change."""

    lr: Tensor
    seed: Tensor  # of stochastic rounding. Each step that uses it adds 1

    def __init__(
        self, name: str, tables: Sequence[Tensor], lr: float, eps: float, initial_sum: float, seed: int | None
    ) -> None:
        super().__init__()
        if name not in OPTIMIZERS:
            raise unknown("optimizer", name, OPTIMIZERS)
        if not _number("eps", eps) >= torch.finfo(torch.float32).tiny:
            raise InputError(f"eps must be positive, not {eps!r}.")
        if seed is not None and as_int(seed) is None:
            raise InputError(f"seed must be a whole number, not {seed!r}.")
        first_seed = (torch.initial_seed() if seed is None else int(seed)) % 2**32
        self.name, self.eps, device = name, float(eps), tables[0].device
        self._first_values: dict[str, float] = {"seed": first_seed}  # for buffers on the meta device, which hold none
        self.register_buffer("lr", torch.zeros((), dtype=torch.float32, device=device))
        self.register_buffer("seed", torch.tensor(first_seed, device=device))
        self.set_lr(lr)
        initial_sum = _number("initial_accumulator_value", initial_sum)
        for number, table in enumerate(tables if name != "sgd" else ()):
            shape = table.shape if name == "adagrad" else table.shape[:1]
            self.register_buffer(f"sum_{number}", torch.full(shape, initial_sum, dtype=torch.float32, device=device))
            self._first_values[f"sum_{number}"] = initial_sum

    def set_lr(self, lr: float | Tensor) -> None:
        if isinstance(lr, Tensor) and lr.numel() == 1:
            self.lr.copy_(lr.detach().reshape(()))
        else:
            self.lr.fill_(_number("lr", lr))
        if self.lr.is_meta:
            self._first_values["lr"] = float(lr)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.half()` and `.to()` move the buffers, but leave their types. Sums of squares vanish in half precision."""

        def keeping_type(buffer: Tensor) -> Tensor:
            probe = fn(buffer.new_empty(0))
            return fn(buffer) if probe.dtype == buffer.dtype else buffer.to(probe.device)

        unset = [name for name, buffer in self.named_buffers() if buffer.is_meta and name in self._first_values]
        super()._apply(keeping_type, recurse)
        for name in unset:  # `to_empty` gives them memory, and no contents
            self.get_buffer(name).fill_(self._first_values[name])
        return self

    def extra_repr(self) -> str:
        return self.name

    def step(self, gradients: Sequence[PooledGradient]) -> None:
        """Each row gets one update, from the sum of all its gradients. Autograd must be off."""
        rounds, buffers = False, buffers_of(self)
        for grad, call, numbers in gradients if len(gradients) == 1 else map(_merged, _sharing_tables(gradients)):
            half, grad = call.weights[0].itemsize == 2, grad if grad.stride(1) == 1 else grad.contiguous()
            states = [buffers[f"sum_{number}"] for number in numbers] if self.name != "sgd" else []
            lr, seed, options = buffers["lr"], buffers["seed"] if half else None, (self.eps, is_deterministic())
            step = BackwardCall._make([grad, call.weights, states, [], *call[1:-1], self.name, lr, seed, *options])
            _steps.run(
                step, [*call.weights, *states, lr, *([] if seed is None else [seed])], [grad], self.name, *options
            )
            rounds |= half
        if rounds:
            self.seed.add_(1)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number that is not negative, not {value!r}.")
    return float(value)


def _sharing_tables(gradients: Sequence[PooledGradient]) -> list[list[PooledGradient]]:
    """In groups, no two of which have a table in common."""
    groups: list[tuple[set[int], list[PooledGradient]]] = []
    for gradient in gradients:
        tables, members = set(gradient.numbers), [gradient]
        for other_tables, others in groups:
            if other_tables & tables:
                tables, members = tables | other_tables, others + members
        groups = [*(group for group in groups if not group[0] & tables), (tables, members)]
    return [members for _, members in groups]


def _merged(gradients: list[PooledGradient]) -> PooledGradient:
    """As of one call with the features of all. Those with fewer bags get empty ones."""
    if len(gradients) == 1:
        return gradients[0]
    tables = {number: table for _, call, own in gradients for number, table in zip(own, call.weights, strict=True)}
    numbers, bags = list(tables), max(len(each.grad) for each in gradients)
    weighted, columns = any(each.call.per_sample_weights for each in gradients), list[tuple]()
    for _, call, own in gradients:
        for feature, lookups in zip(features_of(call), each_feature(call, call.weights, can_split(call)), strict=True):
            indices, bounds, scales = lookups.indices.flatten().long(), bounds_of(lookups), lookups.per_sample_weights
            if weighted:
                exact = torch.promote_types(lookups.weight.dtype, torch.float32)
                scales = torch.ones_like(indices, dtype=exact) if scales is None else scales.flatten().to(exact)
            bounds = torch.cat([bounds, bounds[-1:].expand(bags + 1 - len(bounds))])
            columns.append((indices, bounds, scales, numbers.index(own[feature.table]), feature.mode, feature.padding))
    all_indices, offsets, all_scales, *options = map(list, zip(*columns, strict=True))
    call = CollectionCall._make(
        [[*tables.values()], all_indices, offsets, all_scales * weighted, *options, True, False]
    )
    grad = torch.cat([pad(each.grad, (0, 0, 0, bags - len(each.grad))) for each in gradients], 1)
    return PooledGradient(grad, call, numbers)
