"""The last step of a kernel's launch: a generated config takes the place of the author's, where one is stored."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from space.compat.torch_internals import current_gpu_reader, is_deterministic
from space.compat.triton_internals import loaded_launcher
from space.errors import InputError, summary
from space.knobs import Config
from space.schedule import Schedule
from space.select.database import Database, File, matched
from space.select.decision import Decision
from space.select.kernel_names import answers_to, short_name
from space.select.overrides import Override
from space.select.resolver import Resolver
from space.workload import Workload
from tiletune.adoption import ranks
from tiletune.decorator.call_key import exact_reader
from tiletune.decorator.check.random_state import kept_random_state
from tiletune.decorator.definition import KernelDefinition
from tiletune.decorator.measure import shared_workers
from tiletune.decorator.tunable import is_generated
from tiletune.dispatch import journal, scope
from tiletune.dispatch.route_cache import RouteCache, mode_setting
from tiletune.generated import pipelining
from tiletune.generated.launch import Launch
from tiletune.generated.tunable import account, authors_config

Hook = Callable[..., Any] | None
# They hear of each launch before it runs, from any thread, since autograd has threads of its own.
listeners: list[Callable[[Workload, Callable[[], Launch]], None]] = []

_MOST_SEARCHES = 8  # of one kernel in one process, each for other sizes
_log = logging.getLogger("tiletune")


@dataclass(frozen=True, slots=True)
class _Route:
    workload: Workload | None = None
    tally: journal.Tally | None = None
    override: Override | None = None
    by_place: dict[int, Any] = field(default_factory=dict)
    by_name: dict[str, Any] = field(default_factory=dict)
    fn: Any = None  # the kernel, or a copy with its source rewritten
    binary: Any = None  # the author's, since a caller may launch what it gets back, with a grid of its own


_UNCHANGED = _Route()


class Selector:
    """It stands in for the `run` of a kernel that `is_plain`, and takes its overrides. Else an autotuner calls it."""

    def __init__(self, kernel: KernelDefinition, is_plain: bool) -> None:
        self._kernel, self._is_plain = kernel, is_plain
        self._routes, self._searches = RouteCache[_Route](), 0
        self.forget()

    def forget(self) -> None:
        self.is_idle = False  # known to have nothing stored
        self._files: list[File] | None = None
        self._sizes: frozenset[int] | None = None  # all whole numbers in the stored shapes, if only those can apply

    def is_needed(self) -> bool:
        if self._files is None and self._kernel.tiletune_mode != "off":  # which must survive a bad file
            self._read_files()
        return self._files is not None and not self.is_idle

    def run(self, args: Sequence[Any], kwargs: dict[str, Any], pre_hook: Hook, pinned: bool = False) -> Any:
        """It may change `kwargs`. A config that is `pinned` gives way only to a generated one that is pinned too."""
        within, (read, compute, current_gpu), fn = scope.current.get(), self._readers, self._kernel.fn
        overrides = within.overrides if within and self._is_plain else ()
        try:
            by_heuristics, grid = compute(args, kwargs)
            marks = read(*args, **(kwargs | by_heuristics if by_heuristics else kwargs))
            settings = current_gpu(), mode_setting(), is_deterministic(), overrides
            key = marks, grid, len(args), pre_hook, pinned, settings
            route = self._routes.get(key)
        except TypeError:  # Triton refuses these arguments, or else one of them cannot be hashed
            route = _UNCHANGED
        if route is None:
            route = self._add_route(key, marks, overrides, partial(self._launch, args, kwargs, pre_hook), pinned)
        if listeners and route.workload:
            for listener in tuple(listeners):
                listener(route.workload, partial(self._launch, args, dict(kwargs), pre_hook))
        if tally := route.tally:
            tally.calls += 1
            tally.last = next(journal.clock)
            for met in within.matched if within else ():
                met.add(route.override)
            args = [route.by_place.get(at, value) for at, value in enumerate(args)] if route.by_place else args
            kwargs.update(route.by_name)
            fn = route.fn or fn
        if pre_hook is not None:
            pre_hook({**dict(zip(self._kernel.arg_names, args)), **kwargs})  # noqa: B905
        binary = type(fn).run(fn, *args, **kwargs) if self._is_plain else fn.run(*args, **kwargs)
        return route.binary or binary

    def _add_route(
        self, key: tuple, marks: tuple, overrides: Sequence[Override], make_launch: Callable[[], Launch], pinned: bool
    ) -> _Route:
        overrides = overrides and tuple(filter(self._is_for_us, overrides))
        if not (listeners or overrides or self._may_apply(marks)):
            return _UNCHANGED  # at little cost, since an argument such as a seed is new at every launch
        if (launch := make_launch()).arguments.kwargs.get("warmup"):
            return _UNCHANGED
        with shared_workers.turn():
            route = self._new_route(launch, overrides, pinned)
        return route if launch.call.provisional else self._routes.add(key, route)

    def _may_apply(self, marks: tuple) -> bool:
        sizes = self._sizes if (is_needed := self.is_needed()) else None
        return is_needed and (sizes is None or sizes.issuperset([mark for mark in marks if type(mark) is int]))

    @property
    def _may_search(self) -> bool:
        return self._kernel.settings.generate and self._searches < _MOST_SEARCHES and not ranks.is_sharing()

    def _new_route(self, launch: Launch, overrides: Sequence[Override], pinned: bool) -> _Route:
        if launch.call.mode == "off":
            return _Route(launch.workload)
        decision, override = self._decision(launch, overrides)
        if pinned and not (decision and decision.source == "override"):
            return _Route()
        if decision is None and self._may_search and launch.call.may_time and not launch.call.provisional:
            with kept_random_state(), self._kernel.store.turn():
                self._read_files()  # another process may have searched meanwhile
                decision = self._decision(launch, ())[0] or self._searched(launch)
        if decision is None:
            return _Route(launch.workload)
        if diff := pipelining.diff(self._kernel.fn, config := decision.config or {}):
            decision = decision.noting("rewritten", f"These lines of its source are changed:\n{diff}")
        tally = journal.tally_for(decision)
        binary = launch.rehearsed(launch.own).compile() if config != launch.own and not override else None
        if binary:
            loaded_launcher(binary)  # as after a launch, it then has its `n_regs` and its `function`
        fn = pipelining.pipelined(self._kernel.fn, config)
        return _Route(launch.workload, tally, override, *launch.placed(config), fn, binary)

    def _decision(self, launch: Launch, overrides: Sequence[Override]) -> tuple[Decision | None, Override | None]:
        self.is_needed()  # which reads the files
        files, shape = self._files or [], launch.workload.shape
        named = [*overrides, *(each for file in files for each in file.overrides)]
        if not (named or any(schedule.shape == shape for file in files for schedule in file.schedules)):
            return None, None
        resolver = Resolver(Database(launch.tunable, files), shape, launch.device, overrides)
        for each in named:
            self._kernel.check_override(each)
        if override := resolver.override:
            matched.add(override)
            return resolver.decision(_overridden(launch, override), "override", f"{override}."), override
        entries = (entry for group in resolver.database.serving(shape, launch.device) for entry in group)
        if all(launch.tunable.outdated(entry.schedule, entry.file) for entry in entries):
            return None, None
        decision = resolver.settled(partial(_compile_error, launch))
        return decision and decision.noting("generated", account(decision.config or {}, launch.own)), None

    def _searched(self, launch: Launch) -> Decision | None:
        from tiletune.generated.in_call import search

        self._searches += 1
        if (why := search(launch)) and why not in self._kernel.warned:
            self._kernel.warned.add(why)
            _log.warning("%s: no generated config is tried, since %s.", self._kernel.name, why.rstrip("."))
        self._read_files()
        return self._decision(launch, ())[0]

    def _read_files(self) -> None:
        """Ranks that share their winners all take the schedules of the first to come here."""
        kernel, files = self._kernel, []
        for file in kernel.store.files():
            overrides = tuple(each for each in file.overrides if self._is_plain and self._is_for_us(each))
            files.append(File(file.path, file.schedules if any(map(self._is_ours, file.schedules)) else (), overrides))
        stored = [each for file in files for each in file.schedules if self._is_ours(each)]
        if ranks.is_sharing():
            offer = [each.to_json() for each in stored]
            stored = [*map(Schedule.from_json, ranks.agreed((kernel.name, "generated"), offer)[1])]
            files = [File(None, tuple(stored), ()), *(File(file.path, (), file.overrides) for file in files)]
        sizes = frozenset(value for each in stored for value in each.shape.values() if type(value) is int)
        at_any_size = self._may_search or any(file.overrides for file in files)
        self._files, self._sizes = files, None if at_any_size else sizes
        self.is_idle = not (at_any_size or any(each.config != authors_config(each) for each in stored))

    def _is_ours(self, schedule: Schedule) -> bool:
        return short_name(schedule.op) == short_name(self._kernel.name) and is_generated(schedule)

    def _is_for_us(self, override: Override) -> bool:
        return answers_to(self._kernel.name, override.op)

    def _launch(self, args: Sequence[Any], kwargs: dict[str, Any], pre_hook: Hook) -> Launch:
        return Launch(self._kernel, self._kernel.arguments(args, kwargs), pre_hook)

    @cached_property
    def _readers(self) -> tuple[Callable[..., tuple], Callable[..., tuple], Callable[[], int]]:
        kernel = self._kernel
        on_gpu = kernel.is_compiled and torch.cuda.is_available()
        read = exact_reader(kernel.name, inspect.signature(kernel.base_fn), kernel.constants)
        compute = partial(_computed, kernel.arg_names, kernel.defaults, kernel.heuristics)
        return read, compute, current_gpu_reader() if on_gpu else int


def _computed(
    names: Sequence[str],
    defaults: dict[str, Any],
    heuristics: dict[str, Callable[..., Any]],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[dict[str, Any], tuple | None]:
    """What the heuristics and a grid function give for the author's config."""
    grid, values = kwargs.get("grid"), dict[str, Any]()
    if not (heuristics or callable(grid)):
        return values, None
    named = {**defaults, **dict(zip(names, args)), **kwargs}  # noqa: B905
    try:
        for name, heuristic in heuristics.items():
            values[name] = named[name] = heuristic(named)
        return values, tuple(map(int, grid(named))) if callable(grid) else None
    except Exception:  # the launch reports it
        return values, None


def _overridden(launch: Launch, override: Override) -> Config:
    """Any size will do for a tile, but no other constant is a knob."""
    knobs = dict(override.knobs or ())
    if fixed := knobs.keys() - launch.own.keys():
        raise InputError(f"{override} is invalid: only {', '.join(launch.own)} can be changed here, not {min(fixed)}.")
    if problem := _compile_error(launch, config := {**launch.own, **knobs}):
        raise InputError(f"{override} cannot run on the {launch.device.name}: {problem}")
    return config


def _compile_error(launch: Launch, config: Config) -> str | None:
    try:
        if binary := launch.rehearsed(config).compile():
            loaded_launcher(binary)
    except Exception as error:
        return summary(error)
    return None
