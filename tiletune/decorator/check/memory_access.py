"""Every place where a kernel may read or write memory, from its syntax tree.

It holds for every config, and is known before any is compiled. A pointer that goes where it cannot be followed
counts as both read and written, which costs a copy and never a result.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from space.compat.triton_internals import is_jit
from tiletune.decorator.source import FunctionSource, innermost, is_tritons, source_of


class Origin(NamedTuple):
    """A parameter that a value was computed from."""

    name: str
    loaded: bool = False  # from the memory that it points to
    scaled: bool = False  # by more than adding, so it is no plain offset


Origins = frozenset[Origin]
_NONE: Origins = frozenset()
FLOAT, ATOMIC = "a float", "an atomic's result"  # in place of a parameter's name

_READS = {"load", "load_tensor_descriptor"}
_WRITES = {"store", "scatter", "store_tensor_descriptor"}
_ESCAPES = {"inline_asm_elementwise", "extern_elementwise", "map_elementwise", "reduce", "associative_scan"}
_FACTS = {"dtype", "type", "shape", "block_shape", "block_type", "numel"}
_PYTHON = {"range", "min", "max", "int", "float", "len", "isinstance", "getattr", "hasattr", "print", "list", "tuple"}
_METHODS = {"to", "cast", "advance", "reshape", "view", "broadcast_to", "expand_dims", "trans", "permute", "ravel"}
_UNSCALED = {*_METHODS, "where", "multiple_of", "max_contiguous", "max_constancy"}
_FLOAT_TYPES = {"float16", "bfloat16", "float32", "float64"}
_DEEPEST = 12


@dataclass(frozen=True)
class Use:
    pointer: Origins
    value: Origins = _NONE  # what is written
    reads: bool = True
    writes: bool = True
    followed: bool = True  # or handed to code that cannot be read


@dataclass
class Access:
    uses: set[Use] = field(default_factory=set)
    dots: bool = False  # its f32 products may be TF32
    has_while: bool = False
    loop_bounds: set[Origin] = field(default_factory=set)

    @property
    def read(self) -> set[str]:
        return {name for use in self.uses if use.reads for name in pointers_in(use.pointer)}

    @property
    def written(self) -> set[str]:
        return {name for use in self.uses if use.writes for name in pointers_in(use.pointer)}


def access_of(kernel: Any) -> Access:
    names, access = {name: frozenset([Origin(name)]) for name in innermost(kernel).arg_names}, Access()
    if (source := source_of(kernel)) is None:
        return Access({Use(_NONE.union(*names.values()), followed=False)})
    _Frame(source, names, access, 0).block(source.tree.body)
    return access


def pointers_in(origins: Origins) -> set[str]:
    """The parameters that an address may point into, if they are tensors."""
    return {each.name for each in origins if not each.loaded} - {FLOAT, ATOMIC}


class _Frame:
    def __init__(self, source: FunctionSource, names: dict[str, Origins], access: Access, depth: int) -> None:
        self.source, self.names, self.access, self.depth = source, names, access, depth
        self.returned = _NONE

    def block(self, statements: Iterable[ast.stmt]) -> None:
        for node in statements:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self.assign(target, node.value)
            elif isinstance(node, ast.AugAssign):
                self.bind(node.target, self.value(ast.BinOp(node.target, node.op, node.value)))
            elif isinstance(node, ast.Return):
                self.returned |= self.value(node.value)
            elif isinstance(node, ast.If):
                self.value(node.test)
                self.either(node.body, node.orelse)
            elif isinstance(node, ast.For | ast.While):
                before = None
                while before != self.names:
                    before = dict(self.names)
                    if isinstance(node, ast.For):
                        self.bind(node.target, self.value(node.iter) | self.value(node.target))
                    else:
                        self.value(node.test)
                    self.either(node.body, [])
                if isinstance(node, ast.For):
                    self.access.loop_bounds |= self.value(node.iter)
                else:
                    self.access.has_while = True
            elif isinstance(node, ast.With):
                for item in node.items:
                    self.assign(item.optional_vars or ast.Tuple([]), item.context_expr)
                self.block(node.body)
            else:
                self.value(node)

    def either(self, one: list[ast.stmt], other: list[ast.stmt]) -> None:
        before = dict(self.names)
        self.block(one)
        after, self.names = self.names, before
        self.block(other)
        for name, origins in after.items():
            self.names[name] = self.names.get(name, _NONE) | origins

    def assign(self, target: ast.expr, value: ast.expr | None) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            for part, origins in zip(target.elts, [self.value(each) for each in value.elts], strict=True):
                self.bind(part, origins)
        else:
            self.bind(target, self.value(value))

    def bind(self, target: ast.expr, origins: Origins) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = origins
            return
        for name in (node.id for node in ast.walk(target) if isinstance(node, ast.Name)):
            self.names[name] = origins if isinstance(target, ast.Tuple) else origins | self.names.get(name, _NONE)

    def value(self, node: ast.AST | None) -> Origins:
        if isinstance(node, ast.Name):
            return self.names.get(node.id, _NONE)
        if isinstance(node, ast.Call):
            return self.call(node)
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            for loop in node.generators:
                self.bind(loop.target, self.value(loop.iter) | self.value(loop.target))
        if isinstance(node, ast.NamedExpr):
            self.bind(node.target, self.value(node.value))
        if isinstance(node, ast.IfExp):
            self.value(node.test)
            return self.value(node.body) | self.value(node.orelse)
        origins = _NONE.union(*map(self.value, ast.iter_child_nodes(node))) if node else _NONE
        attribute, constant = getattr(node, "attr", None), getattr(node, "value", None)
        if isinstance(node, ast.Div) or attribute in _FLOAT_TYPES or isinstance(constant, float):
            return frozenset([Origin(FLOAT)])
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Add | ast.Sub):
            return _scaled(origins)
        return _NONE if isinstance(node, ast.Compare) or attribute in _FACTS else origins

    def call(self, node: ast.Call) -> Origins:
        callee, owner = self.source.resolve(node.func), self.value(node.func)
        given, named = [self.value(each) for each in node.args], {k.arg: self.value(k.value) for k in node.keywords}
        arguments = _NONE.union(*given, *named.values())
        name = getattr(callee, "__name__", getattr(node.func, "attr", None) or getattr(node.func, "id", ""))
        self.access.dots |= name.startswith("dot")
        if is_jit(callee) and not is_tritons(callee):
            source = source_of(callee)
            spread = None in named or any(isinstance(each, ast.Starred) for each in node.args)
            if source and not spread and self.depth < _DEEPEST:
                return self.helper(source, given, {str(k): v for k, v in named.items()})
        elif callee is None and isinstance(node.func, ast.Attribute):  # a method
            if name in _METHODS:
                return owner | arguments
            if owner and (found := self.memory("load" if name == "gather" else name, owner, arguments)) is not None:
                owner, arguments = _NONE, frozenset(each for each in arguments if not each.loaded)
                self.access.uses.add(Use(_scaled(arguments), followed=False))
                return found
        elif _is_language(callee) and name not in _ESCAPES:
            pointer = given[0] if given else named.get("pointer", arguments)
            value = given[1] if name == "store" and len(given) > 1 else arguments
            if (found := self.memory(name, pointer, value)) is not None:
                return found
            if "store" not in name:
                return _NONE if name.startswith("arg") else arguments if name in _UNSCALED else _scaled(arguments)
        elif callee is None and name in _PYTHON:
            return _scaled(arguments)
        self.access.uses.add(Use(owner | arguments, followed=False))
        return owner | arguments

    def helper(self, source: FunctionSource, given: list[Origins], named: dict[str, Origins]) -> Origins:
        parameters = source.tree.args
        positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        bound = dict(zip(positional, given, strict=False)) | named
        for rest in filter(None, (parameters.vararg, parameters.kwarg)):
            bound[rest.arg] = _NONE.union(*given[len(positional) :], *named.values())
        frame = _Frame(source, bound, self.access, self.depth + 1)
        frame.block(source.tree.body)
        return frame.returned

    def memory(self, name: str, pointer: Origins, value: Origins) -> Origins | None:
        """The result of a load, a store or an atomic, which is noted. None for any other function."""
        atomic = name.startswith("atomic_")
        if not (atomic or name in _READS or name in _WRITES):
            return None
        self.access.uses.add(Use(pointer, _NONE if name in _READS else value, name not in _WRITES, name not in _READS))
        loaded = frozenset(Origin(each, loaded=True) for each in pointers_in(pointer))
        return loaded | {Origin(ATOMIC)} if atomic or any(each.name == ATOMIC for each in pointer) else loaded


def _scaled(origins: Origins) -> Origins:
    return frozenset(each._replace(scaled=True) for each in origins)


def _is_language(callee: Any) -> bool:
    """Triton's own functions, but for a vendor's extras, which may do anything with a pointer."""
    module = str(getattr(innermost(callee).fn if is_jit(callee) else callee, "__module__", ""))
    return (module == "triton" or module.startswith("triton.language")) and ".extra" not in module
