"""What Inductor's generated code calls in place of one of our custom operators."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from space.plan import Call, as_tuple, tensors_of, writes_overlap
from space.registry import find_operator
from tiletune.dispatch import journal, scope
from tiletune.dispatch.route_cache import RouteCache, mode_setting
from tiletune.dispatch.routes import Route, make_route


@cache
def _shared_routes(name: str) -> RouteCache[Route]:
    """A model's layers have the same shapes, so they share a decision and its compiled launcher."""
    return RouteCache()


class CallSite:
    """One call in one compiled graph. If its sizes are `static`, only addresses change, so it keeps its route.

    `unless_tuned` is the resolver's.
    """

    def __init__(self, name: str, static: bool, unless_tuned: str | None = None) -> None:
        self._op, self._static, self._unless_tuned = find_operator(name), static, unless_tuned
        self._front, self._kept = self._op.frontend, RouteCache[Route]()
        self._single: list[int] = []  # the places of tensors among the arguments,
        self._listed: list[int] = []  # and of lists of them

    def __call__(self, *values: Any) -> Any:
        call, route, addresses = self._front.call._make(values), self._kept.get((mode_setting(),)), 0
        for at in self._single:
            addresses |= values[at].data_ptr()
        for at in self._listed:
            for tensor in values[at]:
                addresses |= tensor.data_ptr()
        if route is None or addresses & 15 or scope.current.get():
            call, route = self._find_route(call)
        tally = route.tally
        tally.calls += 1
        tally.last = next(journal.clock)
        result = route.launch(call) if route.launch else self._in_torch(call)
        return result if self._op.writes else as_tuple(result)  # as the custom operator's schema has it

    def _find_route(self, given: Call) -> tuple[Call, Route]:
        call, within, routes = self._front.laid_out(given), scope.now(), _shared_routes(self._op.name)
        overlaps = bool(self._op.writes) and writes_overlap(call, self._op.writes)
        how: dict[str, Any] = {"eager": False, "unless_tuned": self._unless_tuned, "static": self._static}
        key = self._front.signature(call), overlaps, mode_setting(), within.overrides, *how.values()
        route = routes.get(key) or routes.add(key, make_route(self._op, call, within.overrides, **how))
        for matched in within.matched:
            matched.add(route.override)
        if self._static and not within.overrides:
            pairs = zip(tensors_of(call), tensors_of(given), strict=True)
            if all(ours is theirs and ours.data_ptr() % 16 == 0 for ours, theirs in pairs):
                self._single = [at for at, value in enumerate(call) if isinstance(value, torch.Tensor)]
                self._listed = [at for at, value in enumerate(call) if isinstance(value, list) and tensors_of(value)]
                self._kept.add((mode_setting(),), route)
        return call, route

    def _in_torch(self, call: Call) -> Any:
        with scope.changed(dispatched=True, recorders=()):
            return self._front.fallback(call)
