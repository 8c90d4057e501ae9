"""GGUF models beside llama.cpp, and `quant_linear` at the batches of a prompt."""

from pathlib import Path
from typing import Any

from benchmarks import raw
from benchmarks.figures.markdown import short, table, with_origin
from space.registry import find_operator
from space.task import parse_workload

_STEPS = "decode", "prompt"
_SPEEDS = "GPU", "file", "step", "tiletune, tokens a second", "llama.cpp", "speedup", "compiling, s", "error"
_COSTS = "GPU", "file", "MB", "memory over the file", "its peak while loading", "first token, s: cold", "warm"
_PRODUCTS = "GPU", "weight", "batch", "variant", "tiletune µs", "cuBLAS µs", "speedup"


def gguf(folder: Path) -> str:
    """Of as much as there is, since a run that was stopped leaves what it had."""
    documents, speeds, costs, products = raw.read(folder, "gguf"), [], [], []
    for document in documents:
        gpu, files = document["gpu"], dict(sorted(document["results"].items()))
        products += [(short(gpu), *_product_row(*each)) for each in files.pop("products", {}).items()]
        for name, facts in files.items():
            steps = (label for label in sorted(facts) if label.partition(",")[0] in _STEPS)
            speeds += [(short(gpu), f"`{name}`", *_speed_row(label, facts, gpu)) for label in steps]
            if "warm" in facts:
                costs.append((short(gpu), f"`{name}`", *_cost_row(facts)))
        if (together := max((facts["file"]["together"] for facts in files.values()), default=1)) > 1:
            document["command"] += f" --together {together}"
    tables = (_SPEEDS, speeds), (_COSTS, costs), (_PRODUCTS, products)
    return with_origin("\n\n".join(table(header, rows) for header, rows in tables if rows), documents)


def _speed_row(label: str, facts: dict[str, Any], gpu: str) -> tuple[str, ...]:
    ours, rival, speedup = facts[label], "", ""
    if theirs := facts.get("llama.cpp"):
        speed, origin = theirs[label.partition(",")[0]], theirs.get("recorded_on")
        rival = f"{speed:,.0f} ({f'recorded, {short(origin)}' if origin else theirs['version']})"
        speedup = f"{ours['tokens_a_second'] / speed:.2f}x" if origin in (None, gpu) else ""
    error = f"{ours['error_against_eager']:.0e}" if "error_against_eager" in ours else ""
    return label, f"{ours['tokens_a_second']:,.0f}", rival, speedup, f"{ours['compile_s']:.0f}", error


def _cost_row(facts: dict[str, Any]) -> tuple[str, ...]:
    memory = (f"{facts['cold'][name]:.2f}" for name in ("memory", "memory_while_loading"))
    return f"{facts['file']['mb']:,}", *memory, *(f"{facts[each]['first_token_s']:.0f}" for each in ("cold", "warm"))


def _product_row(name: str, facts: dict[str, Any]) -> tuple[object, ...]:
    shape = parse_workload(find_operator("quant_linear"), name).shape
    weight = f"{str(shape['format']).upper()}, {shape['n']} × {shape['k']}"
    times = f"{facts['ours_us']:.1f}", f"{facts['cublas_us']:.1f}", f"{facts['speed_over_cublas']:.2f}x"
    return weight, shape["batch"], f"`{facts['config']['variant']}`", *times
