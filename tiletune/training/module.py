"""tiletune.EmbeddingBags: a model's embedding tables as one module."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from functools import partial
from operator import attrgetter, index
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from space.compat.training import has_forward_hooks, weights_of
from space.errors import InputError
from space.knobs import next_power_of_two
from tiletune.dispatch.function import tuned_functions
from tiletune.kernels.embedding_bag.frontend import arguments as table_arguments
from tiletune.kernels.embedding_bag.frontend import fallback as table_in_torch
from tiletune.kernels.embedding_bag.layout import BagCall
from tiletune.kernels.embedding_collection.frontend import as_call
from tiletune.kernels.embedding_collection.layout import NONE, CollectionCall, features_of
from tiletune.kernels.embedding_collection.lookups import can_split, each_feature, listed, mistake, pooled_among_others
from tiletune.training.misuse import are_parameters, check_forward, watch_scalers
from tiletune.training.optimizer import TableOptimizer
from tiletune.training.stepping import pooled, pooled_for_step

_embedding_bag = tuned_functions("embedding_bag")["embedding_bag"]
_kind = attrgetter("dtype", "requires_grad")


class EmbeddingBags(nn.Module):
    """Runs several `nn.EmbeddingBag` modules at once, sharing their weights. Their results come side by side.

    With an `optimizer` ("sgd", "adagrad" or "rowwise_adagrad"), each backward pass updates the rows that were looked
    up, and the tables get no gradient. With none, they get the usual ones. docs/training.md has the details.
    """

    def __init__(
        self,
        modules: Iterable[nn.EmbeddingBag],
        optimizer: str | None = None,
        lr: float = 0.01,
        *,
        eps: float = 1e-10,
        initial_accumulator_value: float = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        own = _checked(modules, optimizer is not None)
        self.tables = nn.ModuleList(own)
        weights = [module.weight for module in own]
        firsts = [next(at for at, other in enumerate(weights) if other is weight) for weight in weights]
        self._owners = list(dict.fromkeys(firsts))  # for each distinct table, the first module that has it
        self._numbers = tuple(map(self._owners.index, firsts))  # for each module, its table
        self._modes, self._sparse = tuple(each.mode for each in own), [each.sparse for each in own]
        self._paddings = tuple(NONE if each.padding_idx is None else index(each.padding_idx) for each in own)
        self._closed = [each.include_last_offset for each in own]
        self.optimizer = None
        if optimizer is not None:
            self.optimizer = TableOptimizer(optimizer, self._weights(), lr, eps, initial_accumulator_value, seed)
            watch_scalers()  # now, since `scaler.scale(model(x))` looks up the method before the call

    @property
    def lr(self) -> Tensor | None:
        """The optimizer's learning rate, on the tables' device. Assigning a number changes it in place."""
        return None if self.optimizer is None else self.optimizer.lr

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        self._own_optimizer().set_lr(value)

    def forward(
        self,
        values: Tensor | Sequence[Tensor],
        offsets: Tensor | Sequence[Tensor | None] | None = None,
        per_sample_weights: Tensor | Sequence[Tensor | None] | None = None,
    ) -> Tensor:
        """Takes TorchRec's layout, or lists with each module's arguments. Gives [bags, the sum of the widths]."""
        if self.optimizer is None or not (self.training and torch.is_grad_enabled()):
            return self._forward(values, offsets, per_sample_weights, False)
        # A compiled backward pass could not take the step.
        run = torch.compiler.disable(self._forward) if torch.compiler.is_compiling() else self._forward
        return run(values, offsets, per_sample_weights, True)

    def _forward(self, values: Any, offsets: Any, scales: Any, steps: bool) -> Tensor:
        weights = self._weights()
        if steps:
            check_forward(self.tables, weights, self._own_optimizer())
        elif self.optimizer is not None and torch.is_grad_enabled():
            weights = [each.detach() for each in weights]
        call = self._call(values, offsets, scales, weights)
        if steps and "max" not in self._modes and len(set(map(_kind, weights))) == 1:  # one group, found quickly
            return self._pooled(call, range(len(weights)), weights[0].requires_grad)
        groups: dict[tuple, list[int]] = {}
        for at, number in enumerate(self._numbers):  # features share a launch if they agree in all this
            table, alone = weights[number], at if self._modes[at] == "max" else None
            key = table.dtype, steps and table.requires_grad, self._sparse[at] and not steps, alone
            groups.setdefault(key, []).append(at)
        parts: dict[int, Tensor] = {}
        for (_, stepping, sparse, alone), features in groups.items():
            run = self._pooled if alone is None else self._largest
            if len(groups) == 1:
                return run(call._replace(sparse=sparse), range(len(weights)), stepping)
            numbers = list(dict.fromkeys(self._numbers[at] for at in features))
            tables = tuple(numbers.index(n) if at in features else NONE for at, n in enumerate(self._numbers))
            own = call._replace(weights=[weights[number] for number in numbers], tables=tables, sparse=sparse)
            widths = [weights[self._numbers[at]].shape[1] for at in features]
            parts.update(zip(features, run(own, numbers, stepping).split(widths, 1), strict=True))
        return torch.cat([parts[at] for at in range(len(self._numbers))], 1)

    def _weights(self) -> list[Tensor]:
        """The distinct tables. A module may have got another weight since the last call."""
        weights = each = weights_of(self.tables)
        untied = False
        if not len(each) == len(self._numbers) == len(self._owners):
            weights = [each[at] for at in self._owners]
            untied = any(own is not weights[number] for own, number in zip(each, self._numbers, strict=True))
        if untied or (not torch.compiler.is_compiling() and len(set(map(id, weights))) < len(weights)):
            raise InputError(
                "the modules no longer share their weights as they did when this EmbeddingBags was made. "
                "Share them in that way again, or make a new one."
            )
        for at, own in () if are_parameters(each) else enumerate(each):
            if not isinstance(own, nn.Parameter) and has_forward_hooks(self.tables[at]):  # as after pruning
                raise _unsupported(at, "computes its weight in a hook")
        return weights

    def _own_optimizer(self) -> TableOptimizer:
        if self.optimizer is None:
            raise InputError("this EmbeddingBags has no optimizer, and so no learning rate.")
        return self.optimizer

    def _call(self, values: Any, offsets: Any, scales: Any, weights: list[Tensor]) -> CollectionCall:
        """With "sum" in place of "max"."""
        closed, count = self._closed[0], len(self._numbers)
        if is_joined := isinstance(values, Tensor):
            if not (isinstance(offsets, Tensor) or (offsets is None and count == 1)):
                raise InputError(f"one tensor of values needs one tensor of {count} x bags + 1 offsets.")
            weighted = self._modes if scales is not None else ()
            values, offsets, scales = [values], listed(offsets), listed(scales)
        else:
            values, offsets, scales = listed(values), _given(offsets), _given(scales)
            if len(values) != count or len(offsets) not in (0, count) or len(scales) not in (0, count):
                raise InputError(f"give one tensor of values, or lists with a tensor for each of the {count} modules.")
            weighted = tuple(mode for mode, each in zip(self._modes, scales, strict=False) if each is not None)
            if len(weighted) < len(scales):
                like = next(each for each in scales if each is not None)
                scales = [like.new_ones(v.shape) if s is None else s for v, s in zip(values, scales, strict=True)]
            if NoneType in map(type, offsets) or (offsets and len(set(self._closed)) > 1):
                offsets, closed = list(map(_with_last_offset, values, offsets, self._closed)), True
                values, scales = [each.flatten() for each in values], [each.flatten() for each in scales]
        if any(mode != "sum" for mode in weighted):
            raise InputError("per_sample_weights need mode='sum', as in PyTorch.")
        modes = tuple(mode.replace("max", "sum") for mode in self._modes) if "max" in self._modes else self._modes
        closed = bool(offsets) and bool(closed or is_joined)
        return CollectionCall(weights, values, offsets, scales, self._numbers, modes, self._paddings, closed)

    def _pooled(self, call: CollectionCall, numbers: Sequence[int], steps: bool) -> Tensor:
        return pooled_for_step(call, self._own_optimizer(), numbers) if steps else pooled(call)

    def _largest(self, call: CollectionCall, numbers: Sequence[int], steps: bool) -> Tensor:
        """One feature with mode="max"."""
        if problem := mistake(call, call.weights):
            raise InputError(f"{problem}.")
        split = can_split(call)
        feature = each_feature(call, call.weights, split)[0]._replace(mode="max", per_sample_weights=None)
        pool = partial(self._largest_of, numbers=numbers, steps=steps)
        return pool(feature) if split else pooled_among_others(pool, feature, features_of(call)[0].place, call)

    def _largest_of(self, feature: BagCall, numbers: Sequence[int], steps: bool) -> Tensor:
        """For a step, the rows are looked up as bags of one, which PyTorch pools."""
        if not steps:
            _, args, kwargs = table_arguments(feature)
            return _embedding_bag(*args, **kwargs)
        indices, count = feature.indices.flatten(), feature.indices.numel()
        places = torch.arange(count, dtype=indices.dtype, device=indices.device)
        if feature.include_last_offset:  # the indices after the last offset may be anything
            indices = indices * (places < feature.offsets[-1])
        if feature.padding_idx is not None:
            places = places.masked_fill(indices == feature.padding_idx, count)
        # Row `count` stands for padding. Further spare rows let batches of like sizes share a plan.
        singles = nn.functional.pad(indices, (0, next_power_of_two(count + 1) - count))[:, None]
        rows = self._pooled(as_call([singles], [feature.weight]), numbers, True)
        wide = rows.float() if rows.dtype is torch.bfloat16 else rows  # on a GPU, PyTorch has no gradient for bf16
        feature = feature._replace(weight=wide, indices=places.view_as(feature.indices), padding_idx=count)
        return table_in_torch(feature).to(rows.dtype)


def _checked(modules: Any, steps: bool) -> list[nn.EmbeddingBag]:
    own = list(modules) if isinstance(modules, Iterable) else []
    if not own or not all(isinstance(each, nn.EmbeddingBag) for each in own):
        raise InputError("EmbeddingBags takes a list of one or more nn.EmbeddingBag modules.")
    for at, module in enumerate(own):
        problems = {
            "has max_norm": module.max_norm is not None,
            "has scale_grad_by_freq": module.scale_grad_by_freq,
            "has a forward of its own": inspect.unwrap(type(module).forward) is not nn.EmbeddingBag.forward,
            "has a forward hook": has_forward_hooks(module),
            f"has the mode {module.mode!r}": module.mode not in ("sum", "mean", "max"),
            "computes its weight from other parameters": steps and not isinstance(module.weight, nn.Parameter),
            "is on another device than the first": module.weight.device != own[0].weight.device,
        }
        for problem in (problem for problem, found in problems.items() if found):
            raise _unsupported(at, problem)
    return own


def _unsupported(at: int, problem: str) -> InputError:
    return InputError(f"module {at} {problem}, which EmbeddingBags does not support. Call that one by itself.")


def _given(tensors: Any) -> list[Any]:
    """A list, which is empty if it would hold no tensor."""
    own = listed(tensors)
    return own if any(each is not None for each in own) else []


def _with_last_offset(indices: Tensor, offsets: Tensor | None, has_it: bool) -> Tensor:
    if indices.ndim != (2 if offsets is None else 1):
        raise InputError("each module takes 1-D indices with offsets, or 2-D ones without.")
    if offsets is None:
        return torch.arange(len(indices) + 1, dtype=indices.dtype, device=indices.device) * indices.shape[1]
    return offsets if has_it else nn.functional.pad(offsets, (0, 1), value=len(indices))
