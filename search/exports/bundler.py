"""Gathers definitions from tiletune's own modules into one source text, with all that they use."""

from __future__ import annotations

import ast
import importlib.util
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from space.errors import InputError
from space.source import defined_names

_OURS = ("space.", "search.", "tiletune.")


def bundle(roots: Iterable[tuple[str, str]]) -> str:
    """The source of each (module, name) and of what it needs, in an order that runs, comments included."""
    owners: dict[str, str] = {}
    imports = {"from __future__ import annotations": None}
    parts: dict[str, None] = {}

    def visit(module: str, name: str) -> None:
        source, bindings = _parse(module)
        statement = bindings.get(name)
        if isinstance(statement, ast.ImportFrom) and str(statement.module).startswith(_OURS):
            visit(str(statement.module), name)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            imports[ast.unparse(statement)] = None
        elif statement is not None and owners.get(name) != module:
            if owners.setdefault(name, module) != module:
                raise InputError(f"{owners[name]} and {module} both define {name}. Export one operator with --op.")
            for used in _names_used(statement):
                visit(module, used)
            first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
            parts["\n".join(source[first - 1 : statement.end_lineno])] = None

    for root in roots:
        visit(*root)
    future, *others = imports
    return (
        "\n".join([future, "", *sorted(others, key=lambda line: (line[0] == "f", line))])
        + "\n\n\n"
        + "\n\n\n".join(parts)
    )


def _names_used(statement: ast.stmt) -> list[str]:
    """Annotations do not count, except that Triton reads them: it gets `tl` through the bodies."""
    skipped = {
        id(inner)
        for node in ast.walk(statement)
        for hint in (getattr(node, "annotation", None), getattr(node, "returns", None))
        if hint is not None
        for inner in ast.walk(hint)
    }
    nodes = [node for node in ast.walk(statement) if id(node) not in skipped]
    local = {node.arg for node in nodes if isinstance(node, ast.arg)} if isinstance(statement, ast.FunctionDef) else ()
    return [node.id for node in nodes if isinstance(node, ast.Name) and node.id not in local]


@cache
def _parse(module: str) -> tuple[list[str], dict[str, ast.stmt]]:
    spec = importlib.util.find_spec(module)
    assert spec is not None and spec.origin is not None
    source = Path(spec.origin).read_text(encoding="utf-8")
    bindings: dict[str, ast.stmt] = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.ImportFrom):
            bindings |= {a.asname or a.name: ast.ImportFrom(statement.module, [a], 0) for a in statement.names}
        elif isinstance(statement, ast.Import):
            bindings |= {a.asname or a.name.split(".")[0]: ast.Import([a]) for a in statement.names}
        else:
            bindings |= dict.fromkeys(defined_names(statement), statement)
    return source.splitlines(), bindings
