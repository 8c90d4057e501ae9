"""What the enclosing `with` blocks ask of a call. Each thread and each task has its own."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol

from space.knobs import Config
from space.plan import Call
from space.select.overrides import Override, make_override

_log = logging.getLogger("tiletune")


class Recorder(Protocol):
    def __call__(self, name: str, call: Call, span: tuple[int, int] | None = None, /) -> None:
        """`span` is when PyTorch ran the call, by time.time_ns. A call that came to the dispatcher has none."""


@dataclass(frozen=True)
class Scope:
    overrides: tuple[Override, ...] = ()  # the innermost first
    matched: tuple[set[Override | None], ...] = ()  # for each of those blocks, the overrides that its calls met
    recorders: tuple[Recorder, ...] = ()
    dispatched: bool = False  # the call at hand has been through the dispatcher, which chose PyTorch


current: ContextVar[Scope | None] = ContextVar("tiletune_scope", default=None)
open_overrides: list[Override] = []  # of all threads
on_override: list[Callable[[], None]] = []  # each is called as a block opens


def now() -> Scope:
    return current.get() or Scope()


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    token = current.set(replace(now(), **changes))
    try:
        yield
    finally:
        current.reset(token)


@contextlib.contextmanager
def resumed(within: Scope | None) -> Iterator[None]:
    """For a backward pass, with its forward pass's scope. On a GPU it runs in a thread of PyTorch's, which has none."""
    token = current.set(current.get() or within)
    try:
        yield
    finally:
        current.reset(token)


@contextlib.contextmanager
def override(
    op: str | Any, config: Config | str | Any, when: Mapping[str, Any] | None = None, gpu: str | None = None
) -> Iterator[None]:
    """Within the block, run `op` with `config`: all knobs, some of them, or "torch".

    `op` may also be an `autotune` kernel or its name, and `config` then a triton.Config.
    `when` limits it to some shapes, as {"dim": 128, "bags": "1..4096"}, and `gpu` to one GPU model.
    An invalid override raises, and one that meets no call logs a warning.
    """
    rule, outer = make_override(op, config, when, gpu), now()
    matched: set[Override | None] = set()
    open_overrides.append(rule)
    try:
        for listener in on_override:
            listener()
        with changed(overrides=(rule, *outer.overrides), matched=(matched, *outer.matched)):
            yield
    finally:
        open_overrides.remove(rule)
    if rule not in matched:
        _log.warning("%s matched no call", rule)
