"""An adopted kernel that has no autotuner. Its caller gives the config, which a generated one may replace."""

from __future__ import annotations

from typing import Any

from space.compat.torch_internals import never_traced
from space.errors import InputError, unknown
from space.select import kernel_names
from space.select.overrides import Override
from tiletune.decorator.definition import KernelDefinition
from tiletune.decorator.settings import Settings
from tiletune.dispatch import scope
from tiletune.generated.selector import Selector, listeners
from tiletune.generated.tunable import LOOP_STAGES, OPTIONS


class PlainKernel(KernelDefinition):
    """It stands beside the @triton.jit function and takes only its `run`, so other kernels call that as before."""

    def __init__(self, jit: Any, settings: Settings) -> None:
        super().__init__(jit, [], [], settings, reset_to_zero=None, restore_value=None)
        self.has_pre_hook = False
        self.selector = Selector(self, is_plain=True)
        jit.run = self.launch
        kernel_names.defined.add(self)

    @staticmethod
    def release(jit: Any) -> None:
        """An autotuner of ours has taken it, and sees its launches first."""
        if isinstance(kernel := getattr(vars(jit).get("run"), "__self__", None), PlainKernel):
            del jit.run
            kernel_names.defined.discard(kernel)

    @never_traced
    def launch(self, /, *args: Any, **kwargs: Any) -> Any:
        within = scope.current.get()
        if self.selector.is_idle and not (listeners or (within and within.overrides)):
            return type(self.fn).run(self.fn, *args, **kwargs)
        return self.selector.run(args, kwargs, None)

    def check_override(self, override: Override, with_knobs: bool = True) -> None:
        fields = [*self.arg_names, *OPTIONS, "dtypes"]
        problems = [unknown("key", c.field.name, fields) for c in override.when if c.field.name not in fields]
        knobs = [*OPTIONS, LOOP_STAGES, *sorted(self.constants)]
        problems += [unknown("knob", name, knobs) for name, _ in override.knobs or () if name not in knobs]
        if problems:
            raise InputError(f"{override} is invalid: {problems[0]}")
