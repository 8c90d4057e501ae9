"""Workloads: an operator at one shape, and the typed fields that a shape is made of."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from space.errors import InputError, unknown
from space.knobs import ConfigKey, Value, config_key, show

Shape = Mapping[str, Value]

TORCH_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i32": "int32", "i64": "int64"}
_SPELLINGS = {long: short for short, long in TORCH_DTYPES.items()} | {
    "fp32": "f32", "float": "f32", "single": "f32", "fp16": "f16", "half": "f16", "int": "i32", "long": "i64",
}  # fmt: skip
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_FAR = 6.0  # a distance
_LARGEST_SIZE = 2**62


def short_dtype(dtype: object) -> str:
    """A torch type, or any spelling of one, as a shape has it: "f16", or torch's name if it has no short one."""
    name = str(dtype).removeprefix("torch.")
    return _SPELLINGS.get(name, name)


@cache
def dtype_bytes(name: str) -> int:
    """torch's `itemsize`, without torch. The first number in a type's name is its bits, and none is below a byte."""
    bits = re.search(r"\d+", name)
    return max(1, int(bits[0]) // 8) if bits else 1


@dataclass(frozen=True)
class Field:
    """One field of a shape: a size from `least` on, a flag, or one of `choices`, as its default's type says.

    A `trait` describes the data. It guides tuning, but dispatch cannot see it, except for an `evident` value.
    `weight` is the distance between shapes that differ only here: by a factor of two, for a size.
    A choice that is `unlike` the others is far from them, whatever the weight.
    A label leaves out a `minor` size that has its default.
    """

    name: str
    default: Value
    doc: str
    choices: tuple[str, ...] = ()
    trait: bool = False
    weight: float = 1.0
    minor: bool = False
    least: int = 1
    unlike: str | None = None
    evident: str | None = None  # a call's sizes nearly always show it

    @property
    def is_size(self) -> bool:
        return type(self.default) is int

    def parse(self, raw: object) -> Value:
        text = str(int(raw) if isinstance(raw, float) and raw.is_integer() else raw).strip().lower()
        if isinstance(self.default, bool):
            if text not in _TRUTHS:
                raise InputError(f"{self.name} must be true or false, not {raw!r}.")
            return _TRUTHS[text]
        if self.is_size:
            try:
                size = int(text)
            except ValueError:
                size = -1
            if not self.least <= size < _LARGEST_SIZE:
                kind = "positive" if self.least else "non-negative"
                raise InputError(f"{self.name} must be a {kind} whole number below 2^62, not {raw!r}.")
            return size
        text = text.removeprefix("torch.")
        text = text if text in self.choices else _SPELLINGS.get(text, text)
        if text not in self.choices:
            raise unknown(self.name, raw, self.choices)
        return text


@dataclass(frozen=True)
class Workload:
    op: str
    shape: Shape

    @cached_property
    def key(self) -> tuple[str, ConfigKey]:
        return self.op, config_key(self.shape)

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return f"{self.op} {show(self.shape)}".strip()

    def size(self, name: str) -> int:
        return int(self.shape[name])


def find_field(fields: Iterable[Field], name: str) -> Field:
    by_name = {field.name.lower(): field for field in fields}
    if name.strip().lower() not in by_name:
        raise unknown("shape field", name, (field.name for field in by_name.values()))
    return by_name[name.strip().lower()]


def complete_shape(fields: tuple[Field, ...], given: Mapping[str, object]) -> dict[str, Value]:
    """Check the fields that are given, and take the others' defaults."""
    shape = {field.name: field.default for field in fields}
    for name, raw in given.items():
        field = find_field(fields, name)
        shape[field.name] = field.parse(raw)
    return shape


def visible(fields: Iterable[Field], shape: Shape) -> dict[str, Value]:
    """The part of a shape that the host can see without reading a tensor."""
    return {field.name: shape.get(field.name, field.default) for field in fields if not field.trait}


def brief(fields: Iterable[Field], shape: Shape) -> str:
    """A shape as `--shape` takes it: its sizes, and what else differs from the default."""
    given = [(field, shape[field.name]) for field in fields if field.name in shape]
    return show({f.name: value for f, value in given if value != f.default or (f.is_size and not f.minor)})


def distance(fields: Iterable[Field], a: Shape, b: Shape) -> float:
    """How far apart two shapes are, in weighted doublings. Traits do not count."""
    total = 0.0
    for field in fields:
        x, y = a.get(field.name, field.default), b.get(field.name, field.default)
        if x != y and field.unlike in (x, y):
            total += _FAR
        elif x != y and not field.trait:
            shift = 1 - field.least
            total += field.weight * (abs(math.log2((int(x) + shift) / (int(y) + shift))) if field.is_size else 1.0)
    return total


def untyped_distance(stored: Shape, shape: Shape) -> float:
    """In doublings, where no fields are declared. A difference in anything but a size counts as two."""
    total = 0.0
    for name, value in shape.items():
        if (other := stored.get(name, value)) != value:
            total += abs(math.log2(int(other) / int(value))) if is_size(other) and is_size(value) else 2.0
    return total


def is_size(value: Value) -> bool:
    return type(value) is int and value > 0


def coordinates(fields: Iterable[Field], shape: Shape) -> list[float]:
    """A point whose differences from another shape's add up to their `distance`, to compare with many at once."""
    point = []
    for field in (field for field in fields if not field.trait):
        value = shape.get(field.name, field.default)
        if field.is_size:
            point.append(field.weight * math.log2(int(value) + 1 - field.least))
        else:
            for choice in field.choices or (False, True):
                half = field.weight / 2
                point.append((value == choice) * (_FAR - half if choice == field.unlike else half))
    return point
