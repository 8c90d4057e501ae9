"""Other libraries' kernels under `adopt` and `optimize`."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import raw
from benchmarks.figures.markdown import short, table, with_origin


def layers(folder: Path) -> str:
    documents, rows = raw.read(folder, "adopt"), list[tuple[str, ...]]()
    for document in documents:
        gpu, results = short(document["gpu"]), {k: v for k, v in document["results"].items() if "optimized_us" in v}
        rows += [(gpu, f"`{layer}`", *_cells(found)) for layer, found in results.items()]
        if speedups := [before / after for before, after in map(_totals, results.values())]:
            rows.append((gpu, "geometric mean", "", "", f"{geometric_mean(speedups):.2f}x", "", "", "", ""))
    header = "GPU", "layer", "as installed, µs", "optimized, µs", "speedup", "error"
    return with_origin(
        table((*header, "first step, s", "under `adopt`, s", "searches after a restart"), rows), documents
    )


def _totals(found: dict[str, Any]) -> tuple[float, float]:
    return sum(found["library_us"].values()), sum(found["optimized_us"].values())


def _cells(found: dict[str, Any]) -> tuple[str, ...]:
    before, after = _totals(found)
    first_steps = (f"{found[f'{name}_first_step_s']:.1f}" for name in ("library", "adopted"))
    return (
        f"{before:.0f}",
        f"{after:.0f}",
        f"{before / after:.2f}x",
        f"{found['error']:.0e}" if found["error"] else "0",
        *first_steps,
        found["searches"],
    )


def shared_model(folder: Path) -> str:
    documents, rows = raw.read(folder, "shared_model"), []
    for runs in (document["results"] for document in documents):
        for column, search in enumerate(("10 trials with the model", "25 trials without it"), 1):
            reached = [run[column] for run in runs]
            rows.append((search, len(runs), f"{geometric_mean(reached) - 1:.2%}", f"{max(reached) - 1:.1%}"))
    return with_origin(table(("search (replay)", "kernels", "mean loss", "worst"), rows), documents)
