"""Runs a training step's call by the route of an earlier one, after a quicker test than the dispatcher's.

A step of small batches waits for the host. Its tables stay where they are, so what was checked of them still holds:
that they are aligned, and share no memory.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from torch import Tensor

from space.compat.torch_internals import layout_check
from space.compat.tracing import is_followed
from space.plan import extent, written_by
from space.registry import find_operator
from tiletune.dispatch import journal, scope
from tiletune.dispatch.function import dispatcher_of, tuned_functions
from tiletune.dispatch.route_cache import RouteCache, mode_setting
from tiletune.dispatch.routes import Route
from tiletune.kernels.embedding_collection.layout import bags_of
from tiletune.kernels.embedding_collection.lookups import lookup_key
from tiletune.kernels.tensors import PLAIN_TYPES

_RECENT = 4  # kinds of call, for each set of tables
_are_plain = frozenset(PLAIN_TYPES).issuperset


class _Earlier(NamedTuple):
    matches: Callable[..., bool]
    bags: int
    lookups: tuple
    edges: list[int]  # where each written tensor begins and ends, in order
    route: Route


class Repeats:
    """Of embedding_collection or embedding_backward, while gradients are off."""

    def __init__(self, name: str) -> None:
        self._op, self._earlier = find_operator(name), RouteCache[list[_Earlier]]()
        self._function, self._arguments = tuned_functions(name)[name], cast(Callable, self._op.frontend.arguments)

    def checked(self, call: Any) -> Any:
        """Through the dispatcher."""
        _, args, kwargs = self._arguments(call)
        return self._function(*args, **kwargs)

    def run(self, call: Any, lasting: list[Tensor], grads: list[Tensor], *options: Any) -> Any:
        """The call's tensors are the `lasting` ones, the `grads` and the bags. `options` are its other fields."""
        if scope.current.get() or is_followed() or not _are_plain(map(type, lasting + grads)):
            return self.checked(call)
        tensors = lasting + grads + call.offsets + call.indices + call.per_sample_weights
        places = *map(Tensor.data_ptr, lasting), *[each.data_ptr() & 15 for each in grads]
        key = places, len(tensors), len(call.offsets), mode_setting(), options
        for matches, bags, lookups, edges, route in self._earlier.get(key, ()):
            is_alike = matches(*tensors) and lookup_key(call, bags) == lookups
            if is_alike and route.launch and not (edges and _overlap(edges, grads + call.per_sample_weights)):
                route.tally.calls += 1
                route.tally.last = next(journal.clock)
                return route.launch(call)
        result = self.checked(call)
        if _are_plain(map(type, tensors)) and self._op.frontend.laid_out(call) is call:
            self._keep(key, call, tensors, len(lasting + grads + call.offsets) if call.offsets else len(tensors))
        return result

    def _keep(self, key: tuple, call: Any, tensors: list[Tensor], fixed: int) -> None:
        route = dispatcher_of(self._op.name).route(call)
        if route.launch and (matches := layout_check(tensors[:fixed], tensors[fixed:])):
            written, bags = written_by(call, self._op.writes), bags_of(call)
            edges = sorted(each.data_ptr() + offset for each in written for offset in (0, extent(each)))
            new = _Earlier(matches, bags, lookup_key(call, bags), edges, route)
            self._earlier.add(key, [new, *self._earlier.get(key, ())][:_RECENT])


def _overlap(edges: list[int], tensors: list[Tensor]) -> bool:
    for tensor in tensors:
        before = bisect_right(edges, start := tensor.data_ptr())
        if before % 2 or bisect_left(edges, start + extent(tensor)) > before:
            return True
    return False
