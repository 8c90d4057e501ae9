"""tiletune: Triton operators with tuned schedules, each choice explained and overridable.

The names in `__all__` are the Python interface, with a function for any further folder in kernels/. They are imported
on first use, so that importing tiletune costs nothing and an operator can be loaded without the dispatcher.
"""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import cumsum, matmul
    from torch.nn.functional import embedding_bag, linear, max_pool2d

    from search.minimize import minimize
    from space.errors import TiletuneError
    from space.select.database import load
    from tiletune.adoption.adopt import adopt
    from tiletune.adoption.ranks import share_winners
    from tiletune.decorator.autotune import autotune
    from tiletune.dispatch.journal import decisions
    from tiletune.dispatch.models import accelerate
    from tiletune.dispatch.recording import record
    from tiletune.dispatch.scope import override
    from tiletune.kernels.attention.frontend import in_torch as attention
    from tiletune.kernels.cached_attention.frontend import in_torch as cached_attention
    from tiletune.kernels.embedding_backward.frontend import in_torch as embedding_backward
    from tiletune.kernels.embedding_bags.frontend import in_torch as embedding_bags
    from tiletune.kernels.embedding_collection.frontend import in_torch as embedding_collection
    from tiletune.kernels.fused_linear.frontend import in_torch as fused_linear
    from tiletune.kernels.fused_quant_linear.frontend import in_torch as fused_quant_linear
    from tiletune.kernels.quant_linear.frontend import in_torch as quant_linear
    from tiletune.kernels.quant_linear.weight import QuantWeight
    from tiletune.kernels.scan.frontend import in_torch as scan
    from tiletune.loader.decoder import Decoder
    from tiletune.loader.load import load_gguf
    from tiletune.outside.operator import OutsideOperator as Operator
    from tiletune.training.module import EmbeddingBags

__version__ = "0.1.0"
__all__ = [
    "Decoder",
    "EmbeddingBags",
    "Operator",
    "QuantWeight",
    "TiletuneError",
    "accelerate",
    "adopt",
    "attention",
    "autotune",
    "cached_attention",
    "cumsum",
    "decisions",
    "embedding_backward",
    "embedding_bag",
    "embedding_bags",
    "embedding_collection",
    "fused_linear",
    "fused_quant_linear",
    "linear",
    "load",
    "load_gguf",
    "matmul",
    "max_pool2d",
    "minimize",
    "override",
    "quant_linear",
    "record",
    "scan",
    "share_winners",
]

_HOMES = {
    "Decoder": "tiletune.loader.decoder:Decoder",
    "EmbeddingBags": "tiletune.training.module:EmbeddingBags",
    "Operator": "tiletune.outside.operator:OutsideOperator",
    "QuantWeight": "tiletune.kernels.quant_linear.weight:QuantWeight",
    "TiletuneError": "space.errors:TiletuneError",
    "accelerate": "tiletune.dispatch.models:accelerate",
    "adopt": "tiletune.adoption.adopt:adopt",
    "autotune": "tiletune.decorator.autotune:autotune",
    "decisions": "tiletune.dispatch.journal:decisions",
    "load": "space.select.database:load",
    "load_gguf": "tiletune.loader.load:load_gguf",
    "minimize": "search.minimize:minimize",
    "override": "tiletune.dispatch.scope:override",
    "record": "tiletune.dispatch.recording:record",
    "share_winners": "tiletune.adoption.ranks:share_winners",
}


def __getattr__(name: str) -> Any:
    value = None
    if name in _HOMES:
        _require("space", *(("costmodel", "search") if name == "minimize" else ()))
        value = pkgutil.resolve_name(_HOMES[name])
    elif not name.startswith("_") and not importlib.util.find_spec(f"tiletune.{name}"):
        value = _tuned_function(name)
    if value is None:
        raise AttributeError(f"module 'tiletune' has no attribute {name!r}")
    globals()[name] = value
    return value


def _tuned_function(name: str) -> Any:
    """Each folder in kernels/ offers the function of its name, and its aliases."""
    _require("space")
    from space.registry import find_operator, operator_names

    for op in map(find_operator, [name] if name in operator_names() else operator_names()):
        if name in (op.name, *op.aliases):
            return importlib.import_module("tiletune.dispatch.function").tuned_functions(op.name)[name]
    return None


def __dir__() -> list[str]:
    return __all__


def _require(*packages: str) -> None:
    """Our other packages have common names. Say so if a user's file takes the place of one."""
    for package in packages:
        spec = importlib.util.find_spec(package)
        if spec and spec.origin and Path(spec.origin).resolve().parents[1] != Path(__file__).resolve().parents[1]:
            raise ImportError(f"{spec.origin} hides tiletune's package {package!r}. Rename it, or run from elsewhere.")
