"""Whole models, their products of ragged sizes, and the judge."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import raw
from benchmarks.figures.markdown import short, table, with_origin

_RIVALS = "default", "max-autotune"


def whole(folder: Path) -> str:
    documents = raw.read(folder, "whole")
    rows = [(short(each["gpu"]), *_model_row(*model)) for each in documents for model in _in_order(each)]
    header = "GPU", "model", "clock", "tiletune µs", "default", "max-autotune", "speedup"
    costs = "untuned over tuned", "tuning, s", "first call over max-autotune's", "error over eager's"
    return with_origin(table((*header, *costs), rows), documents)


def whole_headline(folder: Path) -> str:
    """Every model that the H200 has timed."""
    documents = [each for each in raw.read(folder, "whole") if short(each["gpu"]) == "H200"]
    rows = [_model_row(*model) for each in documents for model in _in_order(each)]
    header = "µs per step on an H200", "tiletune", "torch.compile", "with max-autotune", "speedup"
    return table(header, [(row[0], *row[2:6]) for row in rows]) if rows else ""


def _in_order(document: dict[str, Any]) -> list[tuple[str, Any]]:
    return sorted(document["results"].items())


def _model_row(model: str, result: dict[str, Any]) -> tuple[str, ...]:
    facts = result["contenders"]
    ours, clock = facts["tiletune"], "device" if facts["tiletune"]["device_us"] else "wall"
    own, *others = (facts[name][f"{clock}_us"] for name in ("tiletune", *_RIVALS))
    first_call = f"{ours['first_call_s'] / facts['max-autotune']['first_call_s']:.2f}" if "first_call_s" in ours else ""
    error = "" if "error" not in ours else f"{ours['error'] / facts['eager']['error']:.2f}"
    times = (f"{time_us:,.0f}" for time_us in (own, *others))
    tuned = facts.get("tuned")
    tuning = (f"{own / tuned[f'{clock}_us']:.3f}", f"{result['tuning']['seconds']}") if tuned else ("", "")
    return model, clock, *times, f"{min(others) / own:.2f}x", *tuning, first_call, error


def ragged(folder: Path) -> str:
    documents, rows = raw.read(folder, "ragged"), []
    for document in documents:
        for each in document["results"]:
            sizes, config = " × ".join(str(each[size]) for size in "mnk"), each["config"]
            winner = f"`{config['variant']}`, {config['BLOCK_M']} × {config['BLOCK_N']}"
            times = f"{each['time_us']:.1f}", f"{each['cublas_us']:.1f}", f"{each['cublas_us'] / each['time_us']:.2f}x"
            rows.append((short(document["gpu"]), sizes, winner, *times))
    return with_origin(table(("GPU", "m × n × k", "winner", "tiletune µs", "cuBLAS µs", "speedup"), rows), documents)


def compiled_products(folder: Path) -> str:
    documents, rows = raw.read(folder, "compiled_products"), []
    for document in documents:
        for step in dict.fromkeys(each["case"][0] for each in document["results"]):
            cases = [each for each in document["results"] if each["case"][0] == step]
            speedups = [each["inductor_us"] / each["time_us"] for each in cases]
            counts = len(cases), sum(bool(each["ran"]) for each in cases), sum(each < 0.95 for each in speedups)
            figures = geometric_mean(speedups), min(speedups), max(each["error_over_inductor"] for each in cases)
            rows.append((short(document["gpu"]), f"`{step}`", *map(str, counts), *(f"{each:.2f}" for each in figures)))
    header = "GPU", "step", "cases", "ran our kernel", "speedup under 0.95", "speedup: geometric mean", "least"
    return with_origin(table((*header, "largest error over Inductor's"), rows), documents)


def judge(folder: Path) -> str:
    documents, rows, lines = raw.read(folder, "judge"), [], []
    for document in documents:
        gpu, again = short(document["gpu"]), document["results"]["judgings"]
        for task in document["results"]["tasks"]:
            best, longest = task["best"], max(each["seconds"] for each in task["rounds"])
            rival = next(each["time_us"] for each in best["rivals"] if "max-autotune" in each["name"])
            times = f"{best['time_us']:.1f}", f"{rival:.1f}", f"{best['ceiling_share']:.0%}", f"{longest:.1f}"
            rows.append((gpu, task["task"], task["mb"], *times))
        spread = max(again["times_us"]) / min(again["times_us"]) - 1
        lines.append(f"On the {gpu}, {len(again['times_us'])} judgings of one file gave times within {spread:.1%}.")
    header = "GPU", "task", "MB", "the result, µs", "max-autotune, µs", "share of the ceiling", "longest round, s"
    return with_origin("\n\n".join([table(header, rows), *lines]), documents)
