"""Routes: a decision bound to what carries it out, kept so that a repeated call only looks it up."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from space.device import INTERPRETER, Device, query_device
from space.errors import summary
from space.knobs import Config, ConfigKey, config_key
from space.operator import Frontend, Launcher, Operator
from space.plan import Call, describe, tensors_of, unsafe_to_launch, with_free_lengths
from space.select import database
from space.select.overrides import Override
from space.select.resolver import Resolver, current_mode, to_torch
from tiletune.dispatch.autograd import Gradients
from tiletune.dispatch.journal import Tally, tally_for

Objection = Callable[[Resolver], str | None]  # why PyTorch should run a call, whatever the resolver would choose


@dataclass(frozen=True, slots=True)
class Route:
    tally: Tally
    launch: Launcher | None = None  # None for PyTorch
    override: Override | None = None
    in_graph: Route | None = None  # if a captured call goes another way than an eager one
    gradients: Any = None  # with `launch`


def make_route(
    op: Operator,
    call: Call,
    overrides: Sequence[Override],
    objection: Objection | None = None,
    eager: bool = True,
    unless_tuned: str | None = None,
    static: bool = False,
) -> Route:
    """In a compiled graph, a call is not `eager`: the host's time does not decide between us and PyTorch."""
    off = current_mode() == "off"  # a misspelt mode is an error on every path
    front = op.frontend
    if why := front.refusal(call) or unsafe_to_launch(call, op.writes):
        return Route(tally_for(to_torch(op.name, {}, why)))
    shape, where = front.shape(call), tensors_of(call)[0].device
    if isinstance(device := device_for(where), str):
        return Route(tally_for(to_torch(op.name, shape, device)))
    described = with_free_lengths(describe(call), op.free)
    gradients = Gradients(front, call)  # here, since `route` refers to itself and would keep the tensors alive
    launchers: dict[ConfigKey, Launcher] = {}

    def obstacle(config: Config) -> str | None:
        try:
            launch = launcher_for(op, described, config, device, where)
        except Exception as error:  # whatever the compiler raises, the next choice may run
            return summary(error)
        launchers[config_key(config)] = _guarded(launch, front, where)
        return None

    def route(eager: bool) -> Route:
        files = database.Database(op, ()) if off else database.current_database(op)  # off must survive a damaged file
        resolver = Resolver(files, shape | front.evident(call), device, overrides, eager, unless_tuned, static)
        if objection and not off and (why := objection(resolver)):
            return Route(tally_for(resolver.decision(None, "torch", f"{why}.")))
        decision = resolver.resolve(obstacle)
        if resolver.override and resolver.override.file:
            database.matched.add(resolver.override)
        launch = None if decision.config is None else launchers[config_key(decision.config)]
        host_bound = eager and decision.source == "torch" and decision.rival and where.type == "cuda"
        in_graph = route(eager=False) if host_bound else None
        return Route(tally_for(decision), launch, resolver.override, in_graph, launch and gradients)

    return route(eager)


def launcher_for(op: Operator, described: Call, config: Config, device: Device, where: torch.device) -> Launcher:
    from space.launcher import make_launcher

    return make_launcher(op.plan(described, config, device), described, where, writes=op.writes)


def device_for(where: torch.device) -> Device | str:
    """The device that kernels run on for tensors at `where`, or why there is none."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if where.type != ("cpu" if interpreted else "cuda"):
        return "TRITON_INTERPRET=1 runs kernels for CPU tensors only" if interpreted else "the tensors are on no GPU"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return INTERPRETER if interpreted else query_device(where.index)


def _guarded(launch: Launcher, front: Frontend, where: torch.device) -> Launcher:
    if where.type == "cpu":
        return partial(_checked, launch, front)
    return launch if torch.cuda.device_count() == 1 else partial(_on_device, launch, where.index)


def _checked(launch: Launcher, front: Frontend, call: Call) -> torch.Tensor:
    front.check(call)
    return launch(call)


def _on_device(launch: Launcher, index: int, call: Call) -> torch.Tensor:
    if torch.cuda.current_device() == index:
        return launch(call)
    with torch.cuda.device(index):
        return launch(call)
