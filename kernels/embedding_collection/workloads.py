"""The fields and tables of a workload, which embedding_collection and embedding_backward share."""

from __future__ import annotations

import random
from functools import lru_cache
from typing import Any

from space.errors import InputError
from space.plan import Spec
from space.workload import TORCH_DTYPES, Field, Shape, Workload, dtype_bytes
from tiletune.kernels.embedding_bags.space import tables_of as dlrm_tables
from tiletune.kernels.embedding_collection.layout import NONE
from tiletune.kernels.real_models import draw_count

LOOKUP_FIELDS: tuple[Field, ...] = (
    Field("tables", 1, "features in a call, each with its own table", weight=0.5),
    Field("bags", 16384, "bags of each feature: the batch"),
    Field("lookups", 32, "the sum of the features' mean bag lengths"),
    Field("dim", 128, "the widest table's width"),
    Field("rows", 4_000_000, "the largest table's rows", weight=0.1),
    Field("dtype", "f32", "the tables' type", ("f32", "f16", "bf16"), weight=0.7),
    Field("index", "i64", "the type of indices and offsets", ("i64", "i32"), weight=0.1),
    Field("mode", "sum", "mean, if any feature has that mode", ("sum", "mean"), weight=0.2),
    Field("input", "offsets", "lists with offsets, 2-D lists, or joined", ("offsets", "2d", "joined"), weight=0.1),
    Field("weighted", False, "with per_sample_weights", weight=0.3),
    Field("padding", False, "with padding_idx", weight=0.2),
    Field("lengths", "fixed", "equal bags, or exponential lengths", ("fixed", "ragged"), trait=True, evident="ragged"),
    Field("skew", "uniform", "how often each row is looked up", ("uniform", "zipf"), trait=True),
)
DLRM = {"tables": 26, "bags": 2048, "lookups": 214}


@lru_cache(maxsize=8)
def tables_of(workload: Workload) -> tuple[tuple[int, int], ...]:
    """Each table's mean bag length and rows. As in DLRM, the first has nearly half of the lookups."""
    tables, lookups = workload.size("tables"), workload.size("lookups")
    longest = max(1, min(max(lookups * 100 // 214, -(-lookups // tables)), lookups - tables + 1))
    return dlrm_tables(Workload(workload.op, {**workload.shape, "longest": longest}))


def draw_lookups(rng: random.Random) -> Shape:
    tables = rng.choice((1, 1, 4, 8, 26, 60))
    sizes = {"tables": tables, "bags": draw_count(rng, 128, 32768), "lookups": tables * draw_count(rng, 1, 64)}
    sizes |= {"dim": rng.choice((16, 32, 64, 128, 128, 256)), "rows": draw_count(rng, 10_000, 2_000_000)}
    data = {"lengths": rng.choice(("fixed", "ragged")), "skew": rng.choice(("uniform", "zipf"))}
    return {**sizes, **data, "dtype": rng.choice(("f32", "f32", "f16", "bf16"))}


def lookup_bytes(workload: Workload) -> int:
    """Of the indices and their weights. Raises for fields that contradict each other."""
    shape = workload.shape
    if shape["weighted"] and shape["mode"] != "sum":
        raise InputError("weighted=true needs mode=sum, as in PyTorch.")
    if shape["input"] == "2d" and shape["lengths"] == "ragged":
        raise InputError("2-D input cannot be ragged. Use input=offsets.")
    if workload.size("lookups") < workload.size("tables"):
        raise InputError(f"with tables={shape['tables']}, lookups must be at least that, not {shape['lookups']}.")
    each = dtype_bytes(str(shape["index"])) + dtype_bytes(str(shape["dtype"])) * bool(shape["weighted"])
    return workload.size("bags") * workload.size("lookups") * each


def specs(name: str, sizes: list[Any], dtype: object) -> list[Spec]:
    return [Spec(f"{name}[{at}]", size, TORCH_DTYPES[str(dtype)]) for at, size in enumerate(sizes)]


def described_bags(workload: Workload) -> dict[str, Any]:
    """A call's fields from `indices` to `include_last_offset`."""
    shape, bags, lengths = workload.shape, workload.size("bags"), [length for length, _ in tables_of(workload)]
    layouts: dict[str, tuple[list, list]] = {
        "offsets": ([(bags * length,) for length in lengths], [(bags,)] * len(lengths)),
        "2d": ([(bags, length) for length in lengths], []),
        "joined": ([(bags * sum(lengths),)], [(bags * len(lengths) + 1,)]),
    }
    indices, offsets = layouts[str(shape["input"])]
    return {
        "indices": specs("indices", indices, shape["index"]),
        "offsets": specs("offsets", offsets, shape["index"]),
        "per_sample_weights": specs("per_sample_weights", indices if shape["weighted"] else [], shape["dtype"]),
        "tables": tuple(range(len(lengths))),
        "modes": (shape["mode"],) * len(lengths),
        "paddings": (0 if shape["padding"] else NONE,) * len(lengths),
        "include_last_offset": shape["input"] == "joined",
    }
