"""Overrides: a user's own choice for an operator, optionally on one GPU or for a range of shapes."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import math
import random
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from space.configs import Space
from space.device import Device, device_named, find_device
from space.errors import InputError, unknown
from space.formats.files import take, take_values
from space.formats.spelling import respelt_config
from space.knobs import Config, ConfigKey, config_key, powers_of_two, show
from space.operator import Operator
from space.registry import built_in, operator_names
from space.schedule import TORCH
from space.select import kernel_names
from space.task import Tunable, make_workload
from space.workload import Field, Shape, Workload, find_field

_KEYS = ("op", "gpu", "when", "config", "note")
_ONE_OF_EACH_VENDOR = ("H100", "MI300X")
_DRAWN = 100
_SIZES = powers_of_two(1, 1 << 24)


@dataclass(frozen=True)
class Condition:
    """A field is one of `values`, or, for a size, from the first of them to the second."""

    field: Field
    values: tuple[Any, ...]

    def holds(self, shape: Shape) -> bool:
        value = next((v for name, v in shape.items() if name.lower() == self.field.name.lower()), None)
        value = shape.get(self.field.name, value)
        if self.field.is_size:
            return type(value) is int and self.values[0] <= value <= self.values[1]
        return value is not None and text_of(value) in map(text_of, self.values)

    def __str__(self) -> str:
        values = ["" if value == math.inf else str(value) for value in dict.fromkeys(self.values)]
        return f"{self.field.name}={('..' if self.field.is_size else '|').join(values)}"


@dataclass(frozen=True)
class Override:
    op: str
    knobs: ConfigKey | None  # some or all of a config; None for PyTorch
    when: tuple[Condition, ...] = ()
    gpu: str | None = None
    file: str | None = field(default=None, compare=False)
    entry: int | None = field(default=None, compare=False)

    def matches(self, op: Tunable, shape: Shape, device: Device) -> bool:
        on_gpu = self.gpu is None or device.answers_to(self.gpu)
        return op.answers_to(self.op) and on_gpu and all(condition.holds(shape) for condition in self.when)

    def apply(self, space: Space, base: Config) -> Config:
        """The valid config nearest to `base` that has this override's knobs."""
        knobs = respelt_config(space.knobs, dict(self.knobs or ()))
        if not space.misfit(knobs) and (config := space.closest(base, keep=knobs)):
            return config
        raise InputError(f"{self} is invalid: {space.why_none(base, knobs)}.")

    def __str__(self) -> str:
        where = f" in {self.file}, entry {self.entry}," if self.file else ""
        scope = "".join([f" on the {self.gpu}" if self.gpu else "", " for " * bool(self.when)])
        choice = "PyTorch" if self.knobs is None else show(dict(self.knobs))
        return f"the override{where} of {self.op}{scope}{','.join(map(str, self.when))} to {choice}"


def make_override(
    op_name: Any, config: Any, when: Mapping[str, Any] | None, gpu: str | None, where: tuple[str, int] | None = None
) -> Override:
    """Refuses at once what no shape could satisfy. The rest is checked for each shape that it meets."""
    gpu = gpu and gpu.strip()
    if (op := built_in(str(getattr(op_name, "name", op_name)).strip().lower())) is None:
        return _of_kernel(op_name, config, when or {}, gpu, where)
    if isinstance(config, str) and config.strip().lower() in (TORCH, "pytorch"):
        knobs = None
    elif isinstance(config, Mapping) and config:
        knobs = config_key(take_values({"config": dict(config)}, "config"))
    else:
        raise InputError(f"an override's config must be 'torch' or some knobs with their values, not {config!r}.")
    conditions = tuple(_condition(find_field(op.fields, name), value) for name, value in (when or {}).items())
    override = Override(op.name, knobs, conditions, gpu, *(where or ()))
    return override if knobs is None else replace(override, knobs=_possible(op, override))


def override_from_json(entry: Any, file: str, number: int) -> Override:
    if isinstance(entry, dict):
        entry = _renamed(entry, _KEYS)
    op = take(entry, "op", str)
    if extra := entry.keys() - set(_KEYS):
        raise unknown("key", min(extra), _KEYS)
    when, gpu = take(entry, "when", dict, None), take(entry, "gpu", str, None)
    return make_override(op, entry.get("config"), when, gpu, (file, number))


def text_of(value: object) -> str:
    return str(value).strip().lower()


def _renamed(entry: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    spellings = {text_of(name): name for name in known}
    renamed = {n if (n := str(name).strip()) in known else spellings.get(n.lower(), n): v for name, v in entry.items()}
    if len(renamed) < len(entry):
        raise InputError(f"two of {', '.join(map(repr, entry))} are the same name. Keep one.")
    return renamed


def _of_kernel(
    op: Any, config: Any, when: Mapping[str, Any], gpu: str | None, where: tuple[str, int] | None
) -> Override:
    """A file may name a kernel that is not imported yet. Its override is checked when that kernel is called."""
    while hasattr(op, "fn") and op not in list(kernel_names.defined):  # heuristics above the decorator
        op = op.fn
    name = kernel_names.full_name(op) if inspect.isfunction(op) else str(getattr(op, "name", op)).strip()
    kernels = [op] if op in list(kernel_names.defined) else kernel_names.kernels_named(name)
    misspelt = difflib.get_close_matches(name.lower(), operator_names(), cutoff=0.85) or isinstance(config, str)
    if not kernels and (misspelt or not where):
        raise unknown("operator", name, [*operator_names(), *sorted({kernel.name for kernel in kernel_names.defined})])
    if kernels:
        config = kernels[0].as_knobs(config)
    if not (isinstance(config, Mapping) and config):
        raise InputError(f"an override of a kernel must give some knobs with their values, not {config!r}.")
    conditions = tuple(_key_condition(key.strip(), value) for key, value in when.items())
    override = Override(name, config_key(take_values({"config": config}, "config")), conditions, gpu, *(where or ()))
    if len(kernels) == 1:
        kernels[0].check_override(override)
    return override


def _key_condition(name: str, given: Any) -> Condition:
    """A key has no declared type. A range is one of sizes, and anything else goes by its text."""
    listed = list(given) if isinstance(given, list | tuple | set) else [given]
    is_pair = len(listed) == 2 and all(type(end) is int or end is None for end in listed)
    if is_pair or isinstance(given, range) or re.fullmatch(r"[\d\s]*\.\.[\d\s]*", str(given)):
        return _condition(Field(name, 1, ""), given)
    return Condition(Field(name, "", ""), tuple(map(text_of, listed)))


def _condition(field: Field, given: Any) -> Condition:
    if field.trait:
        raise InputError(f"{field.name} describes the data, which dispatch does not read. Leave it out of 'when'.")
    if not field.is_size:
        return Condition(field, tuple(map(field.parse, given if isinstance(given, list | tuple | set) else [given])))
    if isinstance(given, range) and given.step == 1:
        given = given.start, given.stop - 1
    elif isinstance(given, str) and ".." in given:
        given = [end.strip() or None for end in given.split("..")]
    elif not isinstance(given, list | tuple):
        given = field.parse(given), given
    if len(given) == 2:
        low = field.parse(given[0] or field.least)
        high = math.inf if given[1] is None else field.parse(given[1])
        if int(low) <= float(high):
            return Condition(field, (low, high))
    raise InputError(f"{field.name} must be a size or a range from low to high, as 128, '1..4096' or [1, 4096].")


@lru_cache(maxsize=256)
def _possible(op: Operator, override: Override) -> ConfigKey:
    """Its knobs as the operator spells them. If no likely shape can take them, raises the error of the nearest miss."""
    errors: dict[int, InputError] = {}  # the first of each count of faults
    searched: set[tuple] = set()  # proving that a space has no such config is slow, so like spaces get a quick look
    for workload, device, space in _likely_cases(op, override):
        knobs = respelt_config(space.knobs, dict(override.knobs or ()))
        if (faults := _faults(space, knobs)) in errors and space.misfit(knobs):
            continue
        if (kind := tuple(space.knobs)) in searched:
            if knobs.items() <= (config := space.complete(knobs)).items() and config in space:
                return config_key(knobs)
            continue
        searched.add(kind)
        try:
            replace(override, knobs=config_key(knobs)).apply(space, op.default(workload, device))
            return config_key(knobs)
        except InputError as error:
            errors.setdefault(faults, error)
    if not errors:
        raise InputError(f"{override} is invalid: no shape of {op.name} meets its conditions.")
    raise InputError(f"{errors[min(errors)]} If it is meant for an unusual shape, name that in `when`.")


def _faults(space: Space, knobs: Config) -> int:
    """A value that the space lacks is one, and a knob that it lacks is two."""
    values = {knob.name: knob.values for knob in space.knobs}
    return sum(value not in values[name] if name in values else 2 for name, value in knobs.items())


def _likely_cases(op: Operator, override: Override) -> Iterator[tuple[Workload, Device, Space]]:
    named = device_named(override.gpu or "")
    for shape in _likely_shapes(op):
        moved = dict(make_workload(op, shape).shape)
        for condition in override.when:
            name, values = condition.field.name, condition.values
            if not condition.holds(moved):
                moved[name] = min(max(moved[name], values[0]), values[1]) if condition.field.is_size else values[0]
        workload = make_workload(op, moved)
        for device in [named] if named.arch else map(find_device, _ONE_OF_EACH_VENDOR):
            with contextlib.suppress(InputError):  # its fields contradict each other
                yield workload, device, op.space(workload, device)


def _likely_shapes(op: Operator) -> Iterator[Shape]:
    """The named workloads, then each field alone over its range, then all sizes small together, then real ones."""
    yield from ({}, *op.workloads.values())
    sizes = [field.name for field in op.fields if field.is_size and not field.minor]
    for each in op.fields:
        values = _SIZES if each.is_size else each.choices or (False, True)
        yield from ({each.name: value} for value in values if not each.trait)
    yield from (dict.fromkeys(sizes, size) for size in _SIZES[:10])
    rng = random.Random(0)
    yield from (op.draw(rng) for _ in range(_DRAWN))
