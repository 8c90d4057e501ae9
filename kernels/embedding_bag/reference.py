"""Inputs for embedding_bag, and its result in f64."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from space.workload import Workload
from tiletune.kernels.embedding_bag.layout import BagCall

_TABLES_BYTES = 512 << 20  # calls take turns on this much of tables, so that a small one is not always cached
_BATCH_ELEMENTS = 1 << 24


def inputs(workload: Workload, like: BagCall, device: Any) -> Iterator[BagCall]:
    rng, dtype = torch.Generator(device).manual_seed(0), getattr(torch, like.weight.dtype)
    tables = math.ceil(_TABLES_BYTES / (math.prod(like.weight.shape) * like.weight.itemsize))
    for weight in itertools.cycle(
        torch.randn(like.weight.shape, generator=rng, device=device, dtype=dtype) for _ in range(tables)
    ):
        traits = workload.shape["lengths"] == "ragged", workload.shape["skew"] == "zipf"
        yield lookups(like._replace(weight=weight), rng, *traits)


def lookups(like: BagCall, rng: torch.Generator, ragged: bool, zipf: bool = False) -> BagCall:
    """Random indices, offsets and scales for a call that has its table, and Specs for the rest."""
    rows, count, index = len(like.weight), math.prod(like.indices.shape), getattr(torch, like.indices.dtype)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=rng, device=rng.device, dtype=torch.float64)

    if max(rows, count) > torch.iinfo(index).max:
        raise ValueError("that many rows or indices need index=i64")
    draws, bags = uniform(*like.indices.shape), (like.offsets or like.indices).shape[0]
    if zipf:  # P(rank k) is close to 1/k; a prime scatters the hot rows
        indices = (draws * math.log(rows + 1)).exp().long() * 2_147_483_647 % rows
    else:
        indices = (draws * rows).long().clamp(max=rows - 1)
    if like.padding_idx is not None:
        indices[uniform(*indices.shape) < 0.1] = like.padding_idx
    if ragged:  # the gaps between sorted uniform draws are exponential
        offsets = (uniform(bags) * count).long().sort().values
        offsets[0] = 0
    else:
        offsets = torch.arange(bags, device=rng.device) * (count // bags)
    return like._replace(
        indices=indices.to(index),
        offsets=like.offsets and offsets.to(index),
        per_sample_weights=like.per_sample_weights and (uniform(*indices.shape) + 0.5).to(like.weight.dtype),
    )


def reference(call: BagCall) -> tuple[Tensor, Tensor]:
    weight, indices = call.weight, call.indices.reshape(-1).long()
    positions = torch.arange(len(indices), device=weight.device)
    if call.offsets is None:
        bags, bag_of = len(call.indices), positions // max(call.indices.shape[1], 1)
    else:
        bags = len(call.offsets) - call.include_last_offset
        bag_of = torch.searchsorted(call.offsets.long(), positions, right=True) - 1
    kept = bag_of < bags
    if call.padding_idx is not None:
        kept &= indices != call.padding_idx
    result = weight.new_zeros((bags, weight.shape[1]), dtype=torch.float64)
    magnitude = torch.zeros_like(result)
    if call.mode == "max":
        result -= math.inf
    for batch in positions[kept].split(max(1, _BATCH_ELEMENTS // max(weight.shape[1], 1))):
        terms = weight[indices[batch]].double()
        if call.per_sample_weights is not None:
            terms *= call.per_sample_weights.reshape(-1)[batch, None]
        if call.mode == "max":
            result.scatter_reduce_(0, bag_of[batch, None].expand_as(terms), terms, "amax")
        else:
            result.index_add_(0, bag_of[batch], terms)
            magnitude.index_add_(0, bag_of[batch], terms.abs())
    sizes = torch.bincount(bag_of[kept], minlength=bags)[:, None]
    if call.mode == "max":
        return result.masked_fill(sizes == 0, 0), magnitude
    if call.mode == "mean":
        result, magnitude = result / sizes.clamp(min=1), magnitude / sizes.clamp(min=1)
    # Additions in f32, in any order, then one rounding to the table's type. A row that a long bag repeats is rounded
    # the same way each time, so that error grows with the length.
    limits = torch.finfo(weight.dtype)
    return result, magnitude * (2**-20 + sizes * 2**-28) + (result.abs() + limits.tiny) * limits.eps
