"""embedding_backward as a function. space.operator.Frontend says what each function here is for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from space.compat.tracing import TRACED_TYPES, is_followed
from space.errors import InputError
from space.knobs import Value
from space.operator import Frontend, TorchFunction
from space.plan import layout_signature, tensors_of
from tiletune.kernels.embedding_backward.fallback import update
from tiletune.kernels.embedding_backward.layout import (
    OPTIMIZERS,
    PER_LOOKUP,
    UPDATES,
    BackwardCall,
    key_bits,
    tables_in,
)
from tiletune.kernels.embedding_bags.recognise import Layouts
from tiletune.kernels.embedding_collection.layout import bags_of, features_of
from tiletune.kernels.embedding_collection.lookups import (
    evident,
    listed,
    lookup_count,
    lookup_fields,
    lookup_key,
    lookup_shape,
    lookup_traits,
    mistake,
    uncovered,
    with_contiguous_bags,
)
from tiletune.kernels.tensors import FLOAT_TYPES, NOT_PLAIN, PLAIN_TYPES

_SCHEMA = (
    "(Tensor grad, Tensor[] targets, Tensor[] states, Tensor[] weights, Tensor[] indices, Tensor[] offsets,"
    " Tensor[] per_sample_weights, int[] tables, str[] modes, int[] paddings, bool include_last_offset, str update,"
    " Tensor? lr, Tensor? seed, float eps, bool deterministic)"
)
_WIDEST = 8192  # a program holds whole rows
_ANY_ROWS = 4_000_000  # for the shape of a sparse gradient, which has no table

_layouts = Layouts()


def as_call(
    grad: Tensor,
    targets: Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    offsets: Tensor | Sequence[Tensor] | None = None,
    *,
    update: str = "dense",
    lr: Tensor | None = None,
    states: Sequence[Tensor] = (),
    eps: float = 1e-10,
    seed: Tensor | None = None,
    weights: Sequence[Tensor] = (),
    per_sample_weights: Tensor | Sequence[Tensor] | None = None,
    tables: Sequence[int] | None = None,
    modes: str | Sequence[str] = "sum",
    paddings: Sequence[int] | None = None,
    include_last_offset: bool = False,
    deterministic: bool = False,
) -> BackwardCall:
    own = listed(targets), listed(states), listed(weights)
    count = len(own[2] or own[0])
    bags = lookup_fields(inputs, offsets, per_sample_weights, tables, modes, paddings, include_last_offset, count)
    deterministic = update not in PER_LOOKUP and (deterministic or torch.are_deterministic_algorithms_enabled())
    return BackwardCall._make([grad, *own, *bags, update, lr, seed, float(eps), bool(deterministic)])


def in_torch(*args: Any, **kwargs: Any) -> None:
    """Take the gradient of embedding_collection's result back to `targets`. See docs/embedding_backward.md."""
    fallback(as_call(*args, **kwargs))


def bind(*args: Any, **kwargs: Any) -> BackwardCall | str:
    call = as_call(*args, **kwargs)
    tensors = [call.grad, *call.targets, *call.states, *call.weights, *call.indices, *call.offsets]
    tensors += [*call.per_sample_weights, *(each for each in (call.lr, call.seed) if each is not None)]
    types = set(map(type, tensors))
    known = types.issubset(PLAIN_TYPES) or (is_followed() and types.issubset(PLAIN_TYPES + TRACED_TYPES))
    return laid_out(call) if known else NOT_PLAIN


ENTRIES = {"embedding_backward": TorchFunction(bind, in_torch)}


def laid_out(call: BackwardCall) -> BackwardCall:
    if call.grad.ndim == 2 and call.grad.stride(1) != 1:
        call = call._replace(grad=call.grad.contiguous())
    return with_contiguous_bags(call)


def signature(call: BackwardCall) -> tuple:
    grad, targets, states, weights, indices, offsets, scales = call[:7]
    tables, sized, fits = targets + states + weights, scales + (indices if offsets else []), None
    if call.update in PER_LOOKUP:  # the targets' sizes follow the batch
        tables, sized, fits = weights + states, sized + targets, (_fits_lookups(call), *(t.shape[1:] for t in targets))
    return (
        _layouts.of(tables + (offsets or indices), sized), *(math.gcd(16, *map(Tensor.data_ptr, t)) for t in call[1:4]),
        layout_signature((grad, call.lr, call.seed)), *map(len, call[1:7]), fits, call.update, *call[-2:],
        lookup_key(call, grad.shape[0] if grad.ndim else 0),
    )  # fmt: skip


def _fits_lookups(call: BackwardCall) -> bool:
    """Whether the targets are contiguous, and have a result for each lookup."""
    targets = call.targets
    if call.update == "sparse":
        own = [each.numel() for each, table in zip(call.indices, call.tables, strict=False) if table >= 0]
        fits = [table for table in call.tables if table >= 0] == list(range(len(targets)))
        fits = fits and own == [each.shape[0] if each.ndim else None for each in targets]
    else:
        fits = list(map(Tensor.size, targets)) == list(map(Tensor.size, call.indices))
    return fits and all(map(Tensor.is_contiguous, targets))


def _mistake(call: BackwardCall) -> str | None:
    if call.update not in UPDATES:
        return f"`update` must be one of {', '.join(UPDATES)}"
    if problem := mistake(call, tables := tables_in(call)):
        return problem
    wanted = bags_of(call), sum(tables[each.table].shape[1] for each in features_of(call))
    if call.grad.shape != wanted:
        return f"`grad` must have the result's shape, {wanted}, not {tuple(call.grad.shape)}"
    if call.update in PER_LOOKUP and (not _fits_lookups(call) or len(call.indices) < len(call.targets)):
        return f"for update={call.update!r}, each tensor of indices needs a contiguous target with a result for each"
    if call.update == "sparse" and len(call.indices) != len(call.tables):
        return "a sparse gradient needs each feature's own indices"
    if (call.lr is not None) != (call.update in OPTIMIZERS):
        return "an optimizer needs `lr`, and a gradient takes none"
    if any(not isinstance(each, Tensor) or each.numel() != 1 for each in (call.lr, call.seed) if each is not None):
        return "`lr` and `seed` must be tensors of one element"
    ranks = {"adagrad": 2, "rowwise_adagrad": 1}
    shapes = [table.shape[: ranks[call.update]] for table in tables if call.update in ranks]
    if [state.shape for state in call.states] != shapes or not call.eps > 0:
        return "Adagrad needs `states` of its tables' shapes, or of their rows if row-wise, and a positive `eps`"
    return None


def refusal(call: BackwardCall) -> str | None:
    if len({each.device for each in tensors_of(call)}) > 1:
        return "the tensors are on different devices"
    if problem := _mistake(call) or uncovered(call, tables := tables_in(call)):
        return problem
    if len({each.dtype for each in call.targets}) > 1 or {call.grad.dtype, call.targets[0].dtype} - set(FLOAT_TYPES):
        return "the gradient or the targets are not f32, f16 or bf16"
    if any(each is not None and each.dtype != torch.float32 for each in (call.lr, *call.states)):
        return "`lr` or `states` are not f32"
    if call.seed is not None and call.seed.dtype != torch.int64:
        return "`seed` is not int64"
    if any(0 in each.stride() and not each.is_contiguous() for each in call.targets + call.states):
        return "a tensor that it writes repeats its elements"
    if max(table.shape[1] for table in tables) > _WIDEST:
        return f"a table is wider than {_WIDEST}"
    features, rows = len(features_of(call)), 1 << 30 if call.update == "sparse" else max(map(len, tables))
    # A plan also serves batches with more indices, whose mean lengths round to the same.
    most = max(lookup_count(call) + 2 * bags_of(call), features * (bags_of(call) + 1))
    return "there are too many lookups, or no rows" if not rows or most >= 2 ** key_bits(rows, features)[0] else None


def shape(call: BackwardCall) -> dict[str, Value]:
    own = lookup_shape(call, tables_in(call))
    own |= {"update": call.update, "deterministic": call.deterministic}
    return own | {"rows": _ANY_ROWS} if call.update == "sparse" else own


def traits(call: BackwardCall) -> dict[str, Value]:
    found = lookup_traits(call, tables_in(call))
    return found | {"skew": "uniform"} if call.update == "sparse" else found


def fallback(call: BackwardCall) -> None:
    if problem := _mistake(call):
        raise InputError(f"embedding_backward: {problem}.")
    update(call)


def arguments(call: BackwardCall) -> tuple[str, tuple, dict[str, Any]]:
    keywords = call._asdict()
    return "embedding_backward", tuple(map(keywords.pop, ("grad", "targets", "indices", "offsets"))), keywords


FRONTEND = Frontend(
    BackwardCall,
    ENTRIES,
    refusal,
    shape,
    fallback,
    lambda call: None,
    signature=signature,
    laid_out=laid_out,
    traits=traits,
    evident=evident,
    arguments=arguments,
    schema=_SCHEMA,
    results=0,
)
