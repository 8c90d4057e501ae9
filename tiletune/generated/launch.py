"""One launch as its author configured it, and the configs that we generate around it."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import triton
from torch import Tensor

from space.configs import ListedSpace
from space.kernel_hash import GENERATED
from space.knobs import Config, Value, powers_of_two
from space.workload import Workload
from tiletune.decorator.arguments import Arguments, parameter
from tiletune.decorator.call_key import placement
from tiletune.decorator.check.memory_access import ATOMIC
from tiletune.decorator.config_list import plain
from tiletune.decorator.definition import KernelDefinition
from tiletune.decorator.kernel_call import KernelCall
from tiletune.decorator.launches import ConfiguredLaunch, Rehearsal, rehearse
from tiletune.decorator.tunable import unused_name
from tiletune.generated import pipelining
from tiletune.generated.tunable import LOOP_STAGES, GeneratedKernel, changes

_MOST_THREADS, _WARPS_WITHIN = 1024, 4
_STAGES, _CAPS, _CAPS_WITH_DOTS = (1, 2, 3, 4, 5), (0, 32, 64), (0, 128, 168)
_LOOP_STAGES = 0, 3, 4, 6
_MOST_TILES, _LARGEST_TILE = 3, 1 << 16


class Launch:
    """`arguments` include the values of the author's config, and `pre_hook` is that config's."""

    def __init__(self, kernel: KernelDefinition, arguments: Arguments, pre_hook: Callable[..., Any] | None) -> None:
        self.kernel, self.arguments, self.call = kernel, arguments, KernelCall(kernel, arguments)
        self.device, self._values = self.call.device, kernel.defaults | arguments.named
        self.hook_only = triton.Config({}, None, None, None, pre_hook=pre_hook)

    @cached_property
    def workload(self) -> Workload:
        """A float that is no constexpr is data. Every other argument may be a size."""
        shape: dict[str, Value] = {}
        kernel, sizes, (by_heuristics, grid) = self.kernel, [], self._computed()
        for name, value in (self._values | by_heuristics).items():
            if isinstance(value, Tensor):
                sizes.append(_size(value.shape))
            elif isinstance(base := getattr(value, "base", None), Tensor):  # a hook sets a descriptor's block
                fields = "shape", "strides", *["block_shape"] * (not self.hook_only.pre_hook)
                sizes.append(":".join(_size(getattr(value, field, base.shape)) for field in fields))
            elif name in kernel.arg_names:
                shape |= {} if isinstance(value, float) and name not in kernel.constants else {name: plain(value)}
            elif name not in ("grid", "warmup") and value is not None:  # an option of the compiler's
                shape[name] = plain(value)
        nested = (tensor for label, tensor in self.arguments.tensors.items() if label != parameter(label))
        sizes += [f"{_size(each.shape)}:{str(each.dtype).removeprefix('torch.')}" for each in nested]
        added = {"sizes": "/".join(sizes), "grid": grid, "addresses": self._addresses}
        shape |= {unused_name(name, kernel.arg_names): value for name, value in added.items() if value is not None}
        return Workload(kernel.name, shape | self._options | self.call.dtypes)

    @cached_property
    def own(self) -> Config:
        """The author's values for our knobs."""
        return {name: self._values[name] for name in self.tiles} | self._options | dict.fromkeys(self._rewrites, 0)

    @cached_property
    def tiles(self) -> dict[str, list[int]]:
        """The constants that the grid is a function of, each with the sizes that it may take, the author's first."""
        if not callable(self.arguments.kwargs.get("grid")) or self._follows_data:
            return {}
        given = {name: self._values.get(name) for name in self.kernel.arg_names if name in self.kernel.constants}
        sizes = {
            name: [size, *self._other_sizes(name, size)]
            for name, size in given.items()
            if type(size) is int and size > 0 and size.bit_count() == 1 and name not in self.kernel.heuristics
        }
        found = dict(itertools.islice(((name, own) for name, own in sizes.items() if len(own) > 1), _MOST_TILES))
        near = {name: [size for size in own if own[0] <= 2 * size <= 4 * own[0]] for name, own in found.items()}
        return near if len(found) > 1 else found

    @cached_property
    def tunable(self) -> GeneratedKernel:
        lists = self.tiles | self._option_lists() | self._rewrites
        configs = [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
        kernel = self.kernel
        hash = kernel.hash_for(self.arguments)._replace(configs=GENERATED)
        return GeneratedKernel(kernel.name, ListedSpace(configs), hash, kernel.arg_names, triton=triton.__version__)

    def placed(self, config: Config) -> tuple[dict[int, Any], dict[str, Any]]:
        """What `config` changes among the positional arguments, and among the others."""
        return self._placed(changes(config, self.own))

    def rehearsed(self, config: Config, rehearsal: Rehearsal | None = None) -> ConfiguredLaunch:
        made = self._rehearsed(changes(config, self.own), rehearsal)
        return replace(made, jit=pipelining.pipelined(made.jit, config))

    def _placed(self, values: Config) -> tuple[dict[int, Any], dict[str, Any]]:
        values = {name: value for name, value in values.items() if name not in self._rewrites}
        places = dict(zip(self.kernel.arg_names, range(len(self.arguments.args)), strict=False))
        by_place = {places[name]: value for name, value in values.items() if name in places}
        return by_place, {name: value for name, value in values.items() if name not in places}

    def _rehearsed(self, values: Config, rehearsal: Rehearsal | None = None) -> ConfiguredLaunch:
        (by_place, by_name), given = self._placed(values), self.arguments
        args = [by_place.get(at, value) for at, value in enumerate(given.args)]
        return rehearse(
            self.kernel, replace(given, args=args, kwargs=given.kwargs | by_name), self.hook_only, rehearsal
        )

    def _computed(self) -> tuple[dict[str, Any], str]:
        """The heuristics' values, and the grid. Either may depend on a float, or on more than the arguments."""
        grid, heuristics = self.arguments.kwargs.get("grid", ()), self.kernel.heuristics
        values, text = {}, "function" if callable(grid) else _size(grid)
        if heuristics or callable(grid):
            with contextlib.suppress(Exception):  # the launch reports it
                made = self._rehearsed({})
                values = {name: made.call.kwargs[name] for name in heuristics}
                text += f":{_size(made.grid)}" if callable(grid) else ""
        return values, text

    @property
    def _addresses(self) -> str | None:
        """The tensors that are passed twice or unaligned. A tile that is right for a copy may be wrong in place."""
        labels, found = list(self.arguments.tensors), []
        places = placement([each.data_ptr() for each in self.arguments.tensors.values()])
        for label, (first, is_aligned) in zip(labels, places, strict=True):
            found += [f"{label}:{labels[first]}"] * (labels[first] != label) + [f"{label}:unaligned"] * (not is_aligned)
        return "/".join(found) or None

    @cached_property
    def _options(self) -> dict[str, int]:
        """One that the kernel takes as a parameter may be a size, and one that a heuristic sets is not ours to set."""
        defaults = {"num_warps": 4, "num_stages": 2 if self.device.vendor == "amd" else 3, "maxnreg": 0}
        free = (name for name in defaults if name not in (*self.kernel.arg_names, *self.kernel.heuristics))
        given = {name: value for name, value in self._values.items() if value is not None}
        return {name: int(given.get(name, defaults[name])) for name in free}

    def _option_lists(self) -> dict[str, list[int]]:
        """Triton gives stages only to the loads that feed a product."""
        own, dots, warps = self._options, self.kernel.access.dots, self._options.get("num_warps", 4)
        most = min(warps * _WARPS_WITHIN, _MOST_THREADS // self.device.warp_size)
        others = {
            "num_warps": powers_of_two(warps // _WARPS_WITHIN, most),
            "num_stages": _STAGES * dots,
            "maxnreg": (_CAPS_WITH_DOTS if dots else _CAPS) * (self.device.vendor == "nvidia"),
        }
        return {name: list(dict.fromkeys([value, *others[name]])) for name, value in own.items()}

    @cached_property
    def _rewrites(self) -> dict[str, list[int]]:
        """A pipelined loop loads before earlier iterations have stored, so it must not load what they store.

        `num_stages` already pipelines a loop with a product.
        """
        access, views = self.kernel.access, self.arguments.views
        read, written = (
            [view for label, view in views.items() if parameter(label) in names]
            for names in (access.read, access.written)
        )
        shared = [(one, other) for one in read for other in written if one.storage == other.storage]
        is_in_place = all(one == other for one, other in shared) and not self._follows_data
        may_load_stores = access.read & access.written & self._tensor_names or (shared and not is_in_place)
        is_barred = access.dots or may_load_stores or LOOP_STAGES in self.kernel.arg_names
        return (
            {} if is_barred or not pipelining.diff(self.kernel.fn, {LOOP_STAGES: 2}) else {LOOP_STAGES: [*_LOOP_STAGES]}
        )

    @property
    def _follows_data(self) -> bool:
        """Its caller may have laid out indices, flags or locks by the tile, which only some calls would show.

        Nor can it be tried on outliers, which might lead it out of bounds or into an endless loop.
        """
        access, tensors = self.kernel.access, self.arguments.tensors
        read = (tensor for label, tensor in tensors.items() if parameter(label) in access.read)
        origins = [(origin, use.followed) for use in access.uses for origin in use.pointer]
        steering = [*access.loop_bounds, *(origin for origin, followed in origins if followed)]
        return (
            any(not each.is_floating_point() for each in read)
            or any(origin.name == ATOMIC for origin, _ in origins)
            or any(origin.loaded and origin.name in self._tensor_names for origin in steering)
            or access.has_while
        )

    @cached_property
    def _tensor_names(self) -> set[str]:
        """Of the parameters. A load from any other lies in a branch that this launch does not take."""
        return set(map(parameter, self.arguments.tensors))

    def _other_sizes(self, name: str, size: int) -> Iterator[int]:
        """The programs must cover no more than the author's do, who may have padded a buffer or left out a mask."""
        with contextlib.suppress(Exception):  # a grid or a hook may refuse a size
            own = self._programs({})
            for other in (size // 2, size // 4):
                if not (other and own < self._programs({name: other}) <= own * size // other):
                    break
                yield other
            for other in (size * 2, size * 4):
                if other > _LARGEST_TILE or not own or self._programs({name: other}) * other != own * size:
                    break
                yield other

    def _programs(self, values: Config) -> int:
        return math.prod(self._rehearsed(values).grid or [0])


def _size(sizes: torch.Size | Any) -> str:
    return "x".join(str(int(size)) for size in sizes)
