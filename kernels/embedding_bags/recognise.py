"""Tells quickly whether dozens of tensors have the same sizes, strides, types, devices and lazy signs as before."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from operator import attrgetter

from torch import Tensor

from space.compat.torch_internals import layout_check

_RECENT = 4
_sized, _ranked = attrgetter("shape", "dtype", "device"), attrgetter("ndim", "dtype", "device")


@lru_cache(maxsize=1024)
def _token(*layout: Hashable) -> Hashable:
    """Stands for its arguments, and is quicker to hash."""
    return object()


class Layouts:
    """Reading all that in Python was half of a call's host time. Dynamo's guards compare it in C++."""

    def __init__(self) -> None:
        self._recent: list[tuple[tuple[int, int], Callable[..., bool], Hashable]] = []

    def of(self, fixed: list[Tensor], open_sized: list[Tensor]) -> Hashable:
        """Equal if the layouts are, apart from the sizes of `open_sized`, which are contiguous."""
        tensors, counts = fixed + open_sized, (len(fixed), len(open_sized))
        for known_counts, matches, layout in self._recent:
            if known_counts == counts and matches(*tensors):
                return layout
        layout = _token(
            *map(_sized, fixed), *map(Tensor.stride, fixed), *map(_ranked, open_sized), *map(Tensor.is_neg, tensors)
        )
        if check := layout_check(fixed, open_sized):
            self._recent = [(counts, check, layout), *self._recent[: _RECENT - 1]]
        return layout
