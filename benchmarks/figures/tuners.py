"""What tuning and dispatching cost, from the benchmarks' results on GPUs."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import raw
from benchmarks.figures.markdown import short, table, with_origin

Steps = dict[str, list[dict[str, Any]]]


def headline(folder: Path) -> str:
    lines = [
        f"- On an {short(each['gpu'])}, tuning `embedding_bag` takes {_wall_s(each):.0f} s from a cold cache."
        for each in raw.read(folder, "tuning")
    ]
    for document in raw.read(folder, "autotune"):
        ours, theirs = (_facts(document["results"], step, "seconds") for step in ("ten", "ten-triton"))
        if ours and theirs:
            lines.append(
                f"- On an {short(document['gpu'])}, `tiletune.autotune` tunes ten kernels with short lists "
                f"in {ours[0]['seconds']:.0f} s, and `triton.autotune` in {theirs[0]['seconds']:.0f} s."
            )
    return "\n".join(lines)


def _wall_s(document: dict[str, Any]) -> float:
    return median(run["wall_s"] for run in document["results"])


def main_job(folder: Path) -> str:
    documents, rows = raw.read(folder, "tuning"), []
    for document in documents:
        walls, winners = (", ".join(f"{run[k]:.1f}" for run in document["results"]) for k in ("wall_s", "time_us"))
        rows.append((short(document["gpu"]), f"{_wall_s(document):.1f}", walls, winners))
    return with_origin(table(("GPU", "wall seconds: median", "each run", "each run's winner, µs"), rows), documents)


def autotune(folder: Path) -> str:
    documents = raw.read(folder, "autotune")
    rows = [(short(each["gpu"]), *row) for each in documents for row in _autotune_rows(each["results"])]
    return with_origin(table(("GPU", "what", "`tiletune.autotune`", "`triton.autotune`"), rows), documents)


def _facts(steps: Steps, step: str, having: str) -> list[dict[str, Any]]:
    """Nothing of a step that did not run or did not end."""
    lines = steps.get(step, [])
    return [] if any("failed" in line for line in lines) else [line for line in lines if having in line]


def _autotune_rows(steps: Steps) -> Iterator[tuple[str, str, str]]:
    def seconds(step: str) -> str:
        trials = "".join(f", {line['trials']} trials" for line in _facts(steps, step, "pick"))
        return "".join(f"{line['seconds']:.1f} s" for line in _facts(steps, step, "seconds")) + trials

    for first in _facts(steps, "long", "pick"):
        yield f"a transpose of {first['configs']} configs, its first key", seconds("long"), seconds("long-triton")
    if later := _facts(steps, "long", "key"):
        yield "its later keys", "; ".join(f"{key['took']:.1f} s, {key['trials']} trials" for key in later), ""
    for restart in _facts(steps, "restart", "trials"):
        yield "all its keys after a restart", f"{restart['trials']} trials", ""
    if picks := _facts(steps, "picks", "loss"):
        whose = "each key's" if later else "the first key's"
        yield f"{whose} loss to the list's best config", ", ".join(pick["loss"] for pick in picks), ""
    for ten in _facts(steps, "ten", "cores"):
        yield f"ten kernels with short lists, on {ten['cores']} cores", seconds("ten"), seconds("ten-triton")
    if seconds("lone"):
        yield "a lone kernel of three configs", seconds("lone"), seconds("lone-triton")
    for host in _facts(steps, "host", "tensors"):
        what = f"a repeated call's host time, with {host['tensors']} tensors"
        yield what, f"{host['tiletune_us']:.0f} µs", f"{host['triton_us']:.0f} µs"


def dispatch(folder: Path) -> str:
    documents = raw.read(folder, "dispatch")
    names = documents[0]["results"] if documents else ()
    rows = [(name, *(f"{each['results'][name]:.1f}" for each in documents)) for name in names]
    return with_origin(
        table(("host µs of an eager call", *(short(each["gpu"]) for each in documents)), rows), documents
    )


def choosing(folder: Path) -> str:
    documents = raw.read(folder, "choosing")
    rows = [
        (short(each["gpu"]), op, f"{first:.0f}", f"{median(later):.1f}")
        for each in documents
        for op, (first, *later) in each["results"].items()
    ]
    return with_origin(table(("host of", "operator", "ms for the first shape", "for a later one"), rows), documents)


def eager(folder: Path) -> str:
    documents = raw.read(folder, "eager")
    rows = [
        (name, short(each["gpu"]), f"{row['before_us']:,.0f}", f"{row['after_us']:,.0f}", f"{row['speedup']:.3f}")
        for each in documents
        for name, row in each["results"].items()
    ]
    return with_origin(table(("eager model", "GPU", "wall µs", "accelerated", "speedup"), rows), documents)
