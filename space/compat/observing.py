"""Where tiletune reaches into PyTorch and Triton to watch a program without changing what it does."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from space.errors import summary

_log = logging.getLogger("tiletune")
_BETWEEN = (
    __name__,
    "tiletune.",
    "torch.overrides",
    "torch.nn.functional",
    "torch._jit_internal",
    "torch.utils._device",
)

DYNAMO = "torch._dynamo.eval_frame"
# Each module in which a tuner times its candidates, and the object and the methods by which it does.
AUTOTUNERS = {
    "torch._inductor.runtime.benchmarking": ("benchmarker", ("benchmark", "benchmark_gpu")),
    "triton.runtime.autotuner": ("Autotuner", ("_bench",)),
}


class KernelRun(NamedTuple):
    name: str
    device_us: float
    launched_ns: int | None  # by time.time_ns, if the launch was seen


class KernelTrace(profiler.profile):
    """The kernels, copies and fills that any thread puts on a GPU. Any thread may end it."""

    def __init__(self) -> None:
        config = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
        super().__init__(use_device="cuda", use_cpu=False, use_kineto=True, experimental_config=config)

    def runs(self) -> Iterator[KernelRun]:
        """From the raw events. The public ones take a hundred times as long to make."""
        events, on_host = self.kineto_results.events() if self.kineto_results else [], torch.autograd.DeviceType.CPU
        # The profiler's own work inside a launch has the launch's number too, and starts within it.
        launches = {event.correlation_id(): event.start_ns() for event in events if event.device_type() == on_host}
        for event in events:
            if event.device_type() != on_host and not event.is_user_annotation():
                yield KernelRun(event.name(), max(event.duration_ns(), 0) / 1e3, launches.get(event.correlation_id()))


def is_called_by_module() -> bool:
    """Whether the forward of one of PyTorch's own modules made the call that we have intercepted."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__", "").startswith("torch.nn.modules."))


def before_other_profilers(give_way: Callable[[], None]) -> None:
    """A process can have only one trace at a time."""
    prepare = profiler.profile._prepare_trace

    @wraps(prepare)
    def prepare_trace(self: profiler.profile) -> None:
        if not isinstance(self, KernelTrace):
            give_way()
        prepare(self)

    profiler.profile._prepare_trace = prepare_trace  # type: ignore[method-assign]


def around_autotuning(module: Any, block: Callable[[], AbstractContextManager[None]]) -> None:
    """Have one of the `AUTOTUNERS` time its candidates inside `block`."""

    def inside(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            with block():
                return method(*args, **kwargs)

        return run

    name, methods = AUTOTUNERS[module.__name__]
    for method in methods:
        setattr(owner := getattr(module, name), method, inside(getattr(owner, method)))


def before_inductor_times(step: Callable[[], None]) -> None:
    """`step` runs right before each series of launches that Inductor times."""
    from torch._inductor.runtime.benchmarking import InductorBenchmarker

    event_pairs = InductorBenchmarker.get_event_pairs

    def get_event_pairs(*args: Any, **kwargs: Any) -> Any:
        pairs = event_pairs(*args, **kwargs)
        step()
        return pairs

    InductorBenchmarker.get_event_pairs = get_event_pairs  # type: ignore[method-assign]


def in_place_of_inductor(compile_graph: Callable[[Any, Any, dict[str, Any]], Callable[..., Any]]) -> None:
    """It gets each graph that is meant for torch.compile's default backend, with its inputs and Inductor's options."""
    backend: Any = torch._TorchCompileInductorWrapper
    inductor = backend.__call__

    def call(self: Any, graph: Any, inputs: Any, **more: Any) -> Callable[..., Any]:
        from torch._dynamo.exc import RestartAnalysis

        if type(self) is backend and not more:  # else it compiles ahead of time
            try:
                return compile_graph(graph, inputs, self.config)
            except RestartAnalysis:
                raise
            except Exception as error:  # if the fault is the program's, Inductor meets it too
                _log.warning("tiletune optimize sees no call in one compiled graph: %s", summary(error))
        return inductor(self, graph, inputs, **more)

    backend.__call__ = call


@cache
def hide_from_dynamo(kind: type[TorchFunctionMode]) -> None:
    """Modes of that kind are off inside compiled functions. Dynamo would trace them, and compile again without them."""
    from torch._dynamo.eval_frame import _TorchDynamoContext

    def hide() -> Callable[[], None]:
        modes = _get_current_function_mode_stack()
        if not (hidden := [(at, mode) for at, mode in enumerate(modes) if isinstance(mode, kind)]):
            return lambda: None
        _set_modes([mode for mode in modes if not isinstance(mode, kind)])

        def show() -> None:
            modes = _get_current_function_mode_stack()
            for at, mode in hidden:
                modes.insert(at, mode)
            _set_modes(modes)

        return show

    def hooks(context: Any) -> list[Any]:
        own = vars(context)["enter_exit_hooks"]
        own += [hide] * (hide not in own)
        return own

    # A property, so that it also reaches the functions that were compiled before.
    _TorchDynamoContext.enter_exit_hooks = property(  # type: ignore[assignment]
        hooks, lambda context, own: vars(context).update(enter_exit_hooks=own)
    )


def _set_modes(modes: list[Any]) -> None:
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
