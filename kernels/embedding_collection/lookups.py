"""What the frontends of embedding_collection and embedding_backward both ask of a call's bags."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from space.compat.tracing import is_followed
from space.errors import InputError
from space.knobs import Value
from tiletune.kernels.embedding_bag.frontend import evident_lengths, is_uneven
from tiletune.kernels.embedding_bag.frontend import traits as table_traits
from tiletune.kernels.embedding_bag.layout import BagCall
from tiletune.kernels.embedding_collection.layout import NONE, bags_of, features_of, is_joined, sources_of
from tiletune.kernels.tensors import FLOAT_TYPES, INDEX_TYPES


def listed(tensors: Tensor | Sequence[Tensor] | None) -> list[Tensor]:
    return [] if tensors is None else [tensors] if isinstance(tensors, Tensor) else list(tensors)


def lookup_fields(
    inputs: Any, offsets: Any, scales: Any, tables: Any, modes: Any, paddings: Any, closed: bool, table_count: int
) -> tuple:
    """The fields from `indices` to `include_last_offset`, from an entry's arguments."""
    tables, starts = tuple(range(table_count)) if tables is None else _whole(tables), listed(offsets)
    return (
        listed(inputs), starts, listed(scales), tables,
        (modes,) * len(tables) if isinstance(modes, str) else tuple(modes),
        (NONE,) * len(tables) if paddings is None else _whole(paddings),
        len(starts) > 0 and (bool(closed) or isinstance(inputs, Tensor)),
    )  # fmt: skip


def _whole(numbers: Any) -> tuple[int, ...]:
    """Triton takes no NumPy integer."""
    try:
        return tuple(map(operator.index, numbers))
    except TypeError:
        raise InputError("`tables` and `paddings` take a whole number for each feature, and -1 for none.") from None


def with_contiguous_bags(call: Any) -> Any:
    tensors = call.indices + call.offsets + call.per_sample_weights
    if not torch.compiler.is_compiling() and all(map(Tensor.is_contiguous, tensors)):
        return call
    names = "indices", "offsets", "per_sample_weights"
    return call._replace(**{name: [each.contiguous() for each in getattr(call, name)] for name in names})


def mistake(call: Any, tables: Sequence[Tensor]) -> str | None:
    """What is wrong with the bags, if not even PyTorch could run them."""
    indices, offsets, scales, features = call.indices, call.offsets, call.per_sample_weights, len(call.tables)
    if not all(isinstance(each, Tensor) for each in (*tables, *indices, *offsets, *scales)):
        return "tables, indices, offsets and per_sample_weights must be tensors"
    if {len(call.modes), len(call.paddings)} != {features} or not {"sum", "mean"}.issuperset(call.modes):
        return "each feature needs a table, a mode of 'sum' or 'mean', and a padding index"
    if not features_of(call) or not all(NONE <= table < len(tables) for table in call.tables):
        return f"`tables` must name one or more of the {len(tables)} tables"
    if len(indices) != (1 if is_joined(call) else features) or {len(offsets), len(scales)} - {0, len(indices)}:
        return f"each list needs a tensor for each of the {features} features"
    if {each.ndim for each in tables} != {2} or {each.ndim for each in indices + offsets} != {1 if offsets else 2}:
        return "it takes 2-D tables, and 1-D indices with offsets or 2-D ones without"
    if any(each.dtype not in INDEX_TYPES for each in indices + offsets):
        return "indices and offsets must be int32 or int64"
    if is_joined(call) and (offsets[0].shape[0] - 1) % features:
        return f"joined bags of {features} features have {features} x bags + 1 offsets, not {offsets[0].shape[0]}"
    if bags_of(call) < 0 or any(each.shape[0] != (offsets or indices)[0].shape[0] for each in offsets or indices):
        return "every feature needs the same number of bags"
    if scales and [each.shape for each in scales] != [each.shape for each in indices]:
        return "per_sample_weights must have the shapes of the indices"
    return None


def uncovered(call: Any, tables: Sequence[Tensor]) -> str | None:
    """Why the kernels cannot take bags that have no `mistake`."""
    for name, tensors in (("tables", tables), ("per_sample_weights", call.per_sample_weights)):
        if tensors and (len({each.dtype for each in tensors}) > 1 or tensors[0].dtype not in FLOAT_TYPES):
            return f"the {name} are not all f32, all f16 or all bf16"
    if any(len({each.dtype for each in tensors}) > 1 for tensors in (call.indices, call.offsets)):
        return "a list mixes int32 and int64"
    if not bags_of(call) or not lookup_count(call) or not all(each.shape[1] for each in tables):
        return "there is nothing to look up"
    return None


def lookup_count(call: Any) -> int:
    return sum(call.indices[at].numel() for at in sources_of(call))


def lookup_key(call: Any, bags: int) -> tuple:
    """For a signature. The number of indices counts only through the mean length, so ragged batches share a plan."""
    indices, scales = call.indices, call.per_sample_weights
    count = lookup_count(call) if NONE in call.tables else sum(map(Tensor.numel, indices))
    return (
        count and max(1, round(count / (bags or 1))), is_uneven(count, bags), len(indices), len(scales),
        (scales and list(map(Tensor.size, scales)) == list(map(Tensor.size, indices))) or None,
        *map(tuple, (call.tables, call.modes, call.paddings)), call.include_last_offset,
    )  # fmt: skip


def lookup_shape(call: Any, tables: Sequence[Tensor]) -> dict[str, Value]:
    features, bags, weighted = features_of(call), bags_of(call), bool(call.per_sample_weights)
    return {
        "tables": len(features),
        "bags": bags,
        "lookups": max(round(lookup_count(call) / bags), len(features)),
        "dim": max(table.shape[1] for table in tables),
        "rows": max(1, *(table.shape[0] for table in tables)),
        "dtype": FLOAT_TYPES[tables[0].dtype],
        "index": INDEX_TYPES[call.indices[0].dtype],
        "mode": "mean" if not weighted and any(each.mode == "mean" for each in features) else "sum",
        "input": "joined" if is_joined(call) else "offsets" if call.offsets else "2d",
        "weighted": weighted,
        "padding": any(each.padding != NONE for each in features),
    }


def evident(call: Any) -> dict[str, Value]:
    return evident_lengths(lookup_count(call), bags_of(call))


def lookup_traits(call: Any, tables: Sequence[Tensor]) -> dict[str, Value]:
    """Those of the feature with the most lookups."""
    return table_traits(max(each_feature(call, tables), key=lambda feature: feature.indices.numel()))


def can_split(call: Any) -> bool:
    """Whether the host can tell which indices are each feature's. For joined bags, it must read the offsets."""
    if not is_joined(call) or len(call.tables) == 1:
        return True
    offsets = call.offsets[0]
    return not (is_followed() or offsets.is_meta or (offsets.is_cuda and torch.cuda.is_current_stream_capturing()))


def each_feature(call: Any, tables: Sequence[Any], split: bool = True) -> list[BagCall]:
    """Unless `split`, joined bags keep all the indices, and a feature's offsets do not start at 0."""
    bags, found = bags_of(call), []
    cut = split and is_joined(call) and len(call.tables) > 1
    cuts = (call.offsets[0][::bags].tolist() if bags else [0] * (len(call.tables) + 1)) if cut else []
    for table, mode, padding, source, place in features_of(call):
        indices, offsets = call.indices[source], call.offsets[source] if call.offsets else None
        scales = call.per_sample_weights[source] if call.per_sample_weights else None
        if is_joined(call):
            offsets = call.offsets[0][place * bags : (place + 1) * bags + 1]
            if cuts:
                own = slice(cuts[place], cuts[place + 1])
                indices, offsets, scales = indices[own], offsets - own.start, None if scales is None else scales[own]
        options = mode, call.include_last_offset, None if padding == NONE else padding
        found.append(BagCall(tables[table], indices, offsets, scales, *options))
    return found


def pooled_among_others(pool: Callable[[BagCall], Tensor], feature: BagCall, place: int, call: Any) -> Tensor:
    """For joined bags that were not split. All features' bags are pooled, and the others' look up row 0.

    They stay apart, since PyTorch goes through a bag one index at a time. As one bag, they would take it seconds.
    """
    places, bags = torch.arange(feature.indices.shape[0], device=feature.indices.device), bags_of(call)
    is_own = (places >= feature.offsets[0]) & (places < feature.offsets[-1])
    everything = pool(feature._replace(indices=feature.indices * is_own, offsets=call.offsets[0]))
    return everything.narrow(0, place * bags, bags).clone()  # which frees the rest


def bounds_of(feature: BagCall) -> Tensor:
    """Where each bag starts in the flattened indices, and where the last one ends."""
    indices, offsets = feature.indices, feature.offsets
    if offsets is None:
        return torch.arange(indices.shape[0] + 1, device=indices.device) * indices.shape[1]
    if not feature.include_last_offset:
        offsets = torch.cat([offsets, offsets.new_full((1,), indices.shape[0])])
    return offsets.long().clamp(0, indices.shape[0])


def bag_sizes(feature: BagCall) -> Tensor:
    """What a mean divides by: each bag's number of indices without its padding, and at least 1."""
    bounds = bounds_of(feature)
    if feature.padding_idx is not None:
        kept = (feature.indices.flatten() != feature.padding_idx).cumsum(0)
        bounds = torch.nn.functional.pad(kept, (1, 0))[bounds]
    return bounds.diff().clamp(min=1)
