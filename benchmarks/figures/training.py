"""Training with EmbeddingBags."""

from pathlib import Path
from typing import Any

from benchmarks import raw
from benchmarks.figures.markdown import short, table, with_origin

_CLOCKS = {"device": "device", "wall": "wall", "wall_joined": "wall, TorchRec's layout"}


def steps(folder: Path) -> str:
    documents, rows = raw.read(folder, "training"), []
    for document in documents:
        for case, found in sorted(document["results"].items()):
            rows += [(short(document["gpu"]), f"`{case}`", *_race(found, clock)) for clock in _CLOCKS if clock in found]
    header = "GPU", "case", "clock", "tiletune µs", "PyTorch µs", "speedup", "of the ceiling"
    return with_origin(table(header, rows), documents)


def _race(found: dict[str, Any], clock: str) -> tuple[str, ...]:
    race, share = found[clock], f"{found['ceiling_share']:.0%}" if clock == "device" else ""
    return _CLOCKS[clock], f"{race['tiletune_us']:,.0f}", f"{race['torch_us']:,.0f}", f"{race['speedup']:.2f}x", share


def weights(folder: Path) -> str:
    rows = []
    for document in raw.read(folder, "training"):
        for case, found in ((case, found) for case, found in document["results"].items() if "same_bits_twice" in found):
            errors = found["largest_errors_against_f64"]
            sizes = found["largest_change"], found["largest_difference_from_torch"], errors["tiletune"], errors["torch"]
            rows.append((f"`{case}`", *(f"{each:.1e}" for each in sizes), "yes" if found["same_bits_twice"] else "no"))
    header = "after 100 steps", "largest change", "ours from PyTorch's", "ours from f64", "PyTorch's from f64"
    return table((*header, "deterministic mode gives the same bits"), rows) if rows else ""
