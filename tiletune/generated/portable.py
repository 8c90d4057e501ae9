"""A launch's arguments and a kernel's code as JSON and source text, for a process that cannot import the program."""

from __future__ import annotations
import __future__

import ast
import importlib
import inspect
import numbers
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from space.compat.triton_internals import is_gluon, is_jit, jit_options, rebased
from space.select.kernel_names import is_within
from tiletune.decorator.arguments import View
from tiletune.decorator.measure.packing import Unportable
from tiletune.decorator.source import FunctionSource, innermost, source_of

_EVERYWHERE = {"triton", "torch", *sys.stdlib_module_names} - {"__main__"}
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


class ArgumentEncoder:
    """It collects the `functions` that the values lead to. `storages` numbers the memory by its address."""

    def __init__(self, storages: Mapping[int, int]) -> None:
        self.functions: list[dict[str, Any]] = []
        self._storages, self._numbers = storages, dict[int, int | None]()

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, torch.Tensor | View):
            view = View.of(value) if isinstance(value, torch.Tensor) else value
            if view.storage not in self._storages:
                raise Unportable("a hook or a heuristic gives it a tensor of its own")
            dtype = str(view.dtype).removeprefix("torch.")
            return {"view": [self._storages[view.storage], view.offset, view.shape, view.strides, dtype]}
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else {"float": repr(float(value))}
        if type(value) in (tuple, torch.Size, list):
            return {"list" if isinstance(value, list) else "tuple": [*map(self.encode, value)]}
        if isinstance(value, tl.constexpr):
            return {"constexpr": self.encode(value.value)}
        if type(value) is tl.dtype:
            return {"dtype": value.name}
        if type(value) is TensorDescriptor:
            return {"descriptor": {name: self.encode(field) for name, field in vars(value).items()}}
        if address := _library_address(value):
            return {"import": address}
        if is_jit(value) and inspect.isfunction(value.fn):
            return {"function": self._function(value)}
        name = getattr(value, "__name__", f"a {type(value).__name__}")
        raise Unportable(f"it uses {name}, which cannot be taken to another process")

    def _function(self, jit: Any) -> int:
        if id(jit) not in self._numbers:
            self._numbers[id(jit)] = None
            if is_gluon(jit) or (source := source_of(jit)) is None:
                raise Unportable(
                    "it is written in Gluon, whose layouts fix its warps" if is_gluon(jit) else "its source is gone"
                )
            names = {node.id for node in ast.walk(source.tree) if isinstance(node, ast.Name)} & source.scope.keys()
            entry: dict[str, Any] = {
                "name": source.tree.name,
                "text": ast.unparse(source.tree),
                "options": jit_options(jit),
            }
            entry["lazy_annotations"] = bool(jit.fn.__code__.co_flags & _LAZY_ANNOTATIONS)
            entry["scope"] = {name: self._global(source.scope[name], source) for name in sorted(names)}
            self._numbers[id(jit)] = len(self.functions)
            self.functions.append(entry)
        if (number := self._numbers[id(jit)]) is None:
            raise Unportable("one of its helpers calls itself")
        return number

    def _global(self, value: Any, source: FunctionSource) -> Any:
        """Of the program's own modules, only what the function uses."""
        if not isinstance(value, ModuleType) or _library_address(value):
            return self.encode(value)
        attributes = (node for node in ast.walk(source.tree) if isinstance(node, ast.Attribute))
        used = {node.attr for node in attributes if source.resolve(node.value) is value and hasattr(value, node.attr)}
        return {"module": {name: self._global(getattr(value, name), source) for name in sorted(used)}}


def write_sources(functions: Sequence[dict[str, Any]], folder: Path) -> None:
    """Triton reads a kernel's text from its file."""
    for number, entry in enumerate(functions):
        (folder / f"function-{number}.py").write_text(entry.pop("text") + "\n", encoding="utf-8")


class ArgumentDecoder:
    """`tensor` makes what stands for a tensor, from its storage's number, offset, shape, strides and type."""

    def __init__(self, functions: Sequence[Mapping[str, Any]], folder: Path, tensor: Callable[..., Any]) -> None:
        self._tensor, self._functions = tensor, list[Any]()
        for number, entry in enumerate(functions):  # each comes after those that it calls
            path, flags = folder / f"function-{number}.py", _LAZY_ANNOTATIONS * entry["lazy_annotations"]
            scope: dict[str, Any] = {
                "__name__": __name__,
                "__language__": tl,
            }  # the interpreter looks for it among the globals
            scope |= {name: self.decode(value) for name, value in entry["scope"].items()}
            exec(compile(path.read_text(encoding="utf-8"), str(path), "exec", flags, dont_inherit=True), scope)
            function, options = scope[entry["name"]], entry["options"]
            made = triton.constexpr_function(function) if options is None else triton.jit(function, **options)
            self._functions.append(made)

    def decode(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "view":
            number, offset, shape, strides, dtype = content
            return self._tensor(number, offset, tuple(shape), tuple(strides), getattr(torch, dtype))
        if kind in ("descriptor", "module"):
            fields = {name: self.decode(each) for name, each in content.items()}
            vars(module := ModuleType(__name__)).update(fields)
            return module if kind == "module" else rebased(fields, TensorDescriptor, fields["base"])
        makers: dict[str, Callable[[Any], Any]] = {
            "float": float,
            "tuple": lambda items: tuple(map(self.decode, items)),
            "list": lambda items: [*map(self.decode, items)],
            "constexpr": lambda inner: tl.constexpr(self.decode(inner)),
            "dtype": tl.dtype,
            "import": pkgutil.resolve_name,
            "function": self._functions.__getitem__,
        }
        return makers[kind](content)


def _library_address(value: Any) -> str | None:
    """Of a module, a function or a class that every process can import."""
    if isinstance(value, ModuleType):
        return value.__name__ if is_within(value.__name__, _EVERYWHERE) else None
    named = innermost(value).fn if is_jit(value) else value
    module, name = getattr(named, "__module__", None) or "", getattr(named, "__name__", "")
    found = is_within(module, _EVERYWHERE) and hasattr(importlib.import_module(module), name)
    return f"{module}:{name}" if found else None
