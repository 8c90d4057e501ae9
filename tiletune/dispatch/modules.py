"""PyTorch's modules, converted so that their calls run tuned where that pays.

A converted module is the same object with a subclass as its class, so it keeps its parameters and hooks. Even a
lookup at each call slows a model of many small modules. So one whose calls all stay with PyTorch becomes idle: it gets
a further subclass, with PyTorch's own forward, until something happens that may change its verdicts.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

from torch import Tensor, is_autocast_enabled, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from space.compat.module_forwards import forward_with, functions_called_by
from space.compat.tracing import is_followed, is_jit_tracing
from space.operator import Operator
from space.plan import tensors_of
from space.registry import find_operator
from space.select.database import current_database, on_change
from space.select.decision import Decision
from space.select.environment import current_mode
from tiletune.dispatch import journal, scope
from tiletune.dispatch.function import Dispatcher, dispatcher_of, note_refusal, replaced_functions
from tiletune.dispatch.host_time import HostTimeRule, Pace, stored_shapes_taken
from tiletune.dispatch.route_cache import RouteCache, mode_setting

Forward = Callable[..., Any]

_CALLS_BEFORE_IDLE = 64
_idle: weakref.WeakSet[Any] = weakref.WeakSet()


def convert(model: nn.Module, matmul: bool) -> None:
    """Only modules of exactly PyTorch's classes. A subclass, also a parametrized module's, may work otherwise."""
    covered = _covered()
    present = covered.keys() & set(map(type, model.modules()))
    worthwhile = {kind for kind in present if matmul or _may_be_ours(covered[kind].op)}
    converted = tuple(each.subclass for each in covered.values())
    for module in model.modules():
        if type(module) in worthwhile:
            module.__class__ = covered[type(module)].subclass
        if isinstance(module, converted):
            _forget(module, matmul)


def _forget(module: nn.Module, matmul: bool) -> None:
    vars(module).update(_tiletune_forwards=RouteCache(), _tiletune_matmul=matmul)
    _wake(module)


def _wake(module: nn.Module) -> None:
    _idle.discard(module)
    vars(module)["_tiletune_calls_left"] = _CALLS_BEFORE_IDLE
    if "_is_idle" in vars(type(module)):
        module.__class__ = type(module).__bases__[0]


def _wake_all() -> None:
    for module in list(_idle):
        _wake(module)


on_change.append(_wake_all)
scope.on_override.append(_wake_all)


def _may_be_ours(op: Operator) -> bool:
    """A model has so many products that even the lookup shows. So those need a schedule or override that takes one."""
    if not op.opt_in or current_mode() == "off":  # off must survive a damaged file
        return not op.opt_in
    database = current_database(op)
    return bool(database.overrides or stored_shapes_taken(HostTimeRule(borrows=False, gradients=False), database))


class _Covered(NamedTuple):
    op: Operator
    subclass: type[nn.Module]


@cache
def _covered() -> dict[type, _Covered]:
    """PyTorch's modules whose forward calls one function that an operator replaces."""
    replaced, found = replaced_functions(True), {}
    for kind in (each for each in vars(nn).values() if isinstance(each, type) and issubclass(each, nn.Module)):
        if len(functions := [each for each in functions_called_by(kind) if each in replaced]) == 1:
            found[kind] = _Covered(find_operator(replaced[functions[0]][0]), _subclass(kind, functions[0]))
    return found


def _subclass(kind: type[nn.Module], function: Callable[..., Any]) -> type[nn.Module]:
    plain, current_scope = kind.forward, scope.current.get

    @wraps(plain)
    def forward(self: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        """Inputs of about one size share a verdict, so a call that is left to PyTorch costs only this lookup."""
        if is_dynamo_compiling() or type(input) is not Tensor or is_jit_tracing():
            return plain(self, input, *args, **kwargs)
        within = current_scope()
        key = (
            input.numel().bit_length(), input.dtype, input.is_cuda, is_grad_enabled(), is_autocast_enabled(),
            mode_setting(), within and within.overrides,
        )  # fmt: skip
        run = self._tiletune_forwards.get(key) or _first_forward(self, key, plain, function)
        own = vars(self)
        own["_tiletune_calls_left"] -= 1
        if not own["_tiletune_calls_left"]:
            own["_tiletune_calls_left"] = _CALLS_BEFORE_IDLE
            is_unused = set(self._tiletune_forwards.values()) == {plain}
            if is_unused and type(self) is converted and not scope.open_overrides:
                self.__class__ = idle
                _idle.add(self)
        return run(self, input, *args, **kwargs) if args or kwargs else run(self, input)

    def unconverted(self: nn.Module) -> nn.Module:
        """TorchScript compiles PyTorch's own forward."""
        module = kind.__new__(kind)
        vars(module).update(vars(self))
        return module

    @wraps(kind.__init__)
    def initialise(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        """Other code may make a module with `type(module)(...)`."""
        kind.__init__(self, *args, **kwargs)
        _forget(self, matmul=False)

    members = {"__init__": initialise, "forward": forward, "__prepare_scriptable__": unconverted}
    converted = type(kind.__name__, (kind,), members | {"__module__": __name__})
    waking = {name: _waking(getattr(kind, name)) for name in ("_apply", "train", "__reduce_ex__")}  # moved, or copied
    idle = type(kind.__name__, (converted,), {"forward": plain, "_is_idle": True, "__module__": __name__, **waking})
    return converted


def _waking(method: Callable[..., Any]) -> Callable[..., Any]:
    def woken(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        _wake(self)
        return method(self, *args, **kwargs)

    return woken


def _first_forward(module: Any, key: tuple, plain: Forward, function: Callable[..., Any]) -> Forward:
    """One that asks the dispatcher about its call, and keeps the forward for those like it."""
    if is_followed():
        return plain
    op_name, entry = replaced_functions(True)[function]
    op = find_operator(op_name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        call, run, forward = op.frontend.entries[entry].try_bind(args, kwargs), function, plain
        if isinstance(call, str):
            note_refusal(op_name, call)
        else:
            gradients = is_grad_enabled() and any(each.requires_grad for each in tensors_of(call))
            rule = HostTimeRule(module._tiletune_matmul or not op.opt_in, gradients)
            dispatcher, tuned = _held_to(op_name, entry, rule)
            route = dispatcher.route(call)
            route.tally.last = next(journal.clock)
            decision = route.tally.decision
            if route.launch or route.override or _has_a_like_call(op, decision, rule):
                run, forward = tuned, forward_with(plain, function, tuned)
                if decision.source != "override" and decision.device:
                    race = rule.race(current_database(op), decision.shape, decision.device)
                    forward = _paced(forward, plain, key, decision, Pace(race[1] if race else 0, gradients))
        module._tiletune_forwards.add(key, forward)
        return run(*args, **kwargs)

    return forward_with(plain, function, choose)


def _paced(ours: Forward, plain: Forward, key: tuple, decision: Decision, pace: Pace) -> Forward:
    """It gives way to PyTorch's for good, once the model may be waiting for our host time."""

    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        if not (why := pace.objection()):
            return ours(module, *args, **kwargs)
        refusal = Decision(decision.op, decision.shape, None, "torch", f"{why}.", device=decision.device)
        journal.tally_for(refusal).last = next(journal.clock)
        return module._tiletune_forwards.add(key, plain)(module, *args, **kwargs)

    return forward


def _has_a_like_call(op: Operator, decision: Decision, rule: HostTimeRule) -> bool:
    """Whether a stored shape that may share this call's verdict is ours."""
    if decision.device is None or current_mode() == "off":
        return False
    return any(op.distance(shape, decision.shape) <= 1 for shape in stored_shapes_taken(rule, current_database(op)))


@cache
def _held_to(op_name: str, entry: str, rule: HostTimeRule) -> tuple[Dispatcher, Callable[..., Any]]:
    dispatcher = dispatcher_of(op_name).objecting(rule.objection)
    return dispatcher, dispatcher.function(entry)


def __getattr__(name: str) -> type[nn.Module]:
    """The converted classes by name, for pickle."""
    if isinstance(kind := getattr(nn, name, None), type) and kind in _covered():
        return _covered()[kind].subclass
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
