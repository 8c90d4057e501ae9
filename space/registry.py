"""Finds operators by name, so that nothing else has to know them."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
import sys
from functools import cache
from pathlib import Path
from typing import cast

from space.errors import InputError, unknown
from space.protocol import Frontend, Operator

_PACKAGE = "tiletune.kernels"


@cache
def operator_names() -> tuple[str, ...]:
    folders = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)
    return tuple(sorted(folder.name for folder in folders if folder.ispkg))


def operator_folder(name: str) -> Path:
    return Path(importlib.import_module(f"{_PACKAGE}.{name}").__path__[0])


@cache
def find_operator(name: str) -> Operator:
    """A built-in operator, or the one that `FILE.py:ATTR` names."""
    file, colon, attribute = name.rpartition(":")
    if colon and file.endswith(".py"):
        return _from_file(Path(file), attribute)
    if name not in operator_names():
        raise unknown("operator", name, operator_names())
    return importlib.import_module(f"{_PACKAGE}.{name}").OPERATOR


def find_frontend(name: str) -> Frontend:
    return cast(Frontend, importlib.import_module(f"{_PACKAGE}.{name}.frontend"))


def built_in(name: str) -> Operator | None:
    """For names read from files, which must never cause code to run."""
    return find_operator(name) if name in operator_names() else None


def _from_file(path: Path, attribute: str) -> Operator:
    spec = importlib.util.spec_from_file_location(f"_tiletune_operator_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"there is no file {path}. Name an operator as NAME or FILE.py:ATTR.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, attribute):
        raise InputError(f"{path} defines no {attribute!r}. Name an operator as NAME or FILE.py:ATTR.")
    found = getattr(module, attribute)
    return found() if isinstance(found, type) else found
