"""Whole models, their products of ragged sizes, and the judge."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import raw
from benchmarks.figures.markdown import short, table, with_origin


def whole(folder: Path) -> str:
    documents = _whole_documents(folder)
    rows = [(gpu, *_model_row(model, result)) for (gpu, model), result in _by_model(documents).items()]
    header = "GPU", "model", "clock", "tiletune µs", "default", "max-autotune", "speedup"
    return with_origin(table((*header, "first call over max-autotune's", "error over eager's"), rows), documents)


def whole_headline(folder: Path) -> str:
    """Every model that the H200 has timed."""
    found = _by_model(_whole_documents(folder)).items()
    rows = [_model_row(model, result) for (gpu, model), result in found if gpu == "H200"]
    header = "µs per step on an H200", "tiletune", "torch.compile", "with max-autotune", "speedup"
    return table(header, [(row[0], *row[2:6]) for row in rows]) if rows else ""


def whole_tuned(folder: Path) -> str:
    rows = []
    for (gpu, model), result in _by_model(_whole_documents(folder), needs="tuned").items():
        facts, tuning = result["contenders"], result["tuning"]
        untuned, tuned = (facts[name][f"{_clock(facts)}_us"] for name in ("tiletune", "tuned"))
        rows.append((gpu, model, f"{untuned / tuned:.3f}", tuning["tasks"], tuning["trials"], tuning["seconds"]))
    return table(("GPU", "model", "untuned over tuned", "calls tuned", "trials", "seconds"), rows) if rows else ""


def _whole_documents(folder: Path) -> list[dict[str, Any]]:
    return [*raw.read(folder, "whole_quick"), *raw.read(folder, "whole")]


def _by_model(documents: list[dict[str, Any]], needs: str = "tiletune") -> dict[tuple[str, str], Any]:
    """The last result of each GPU and model that has this contender."""
    found = {
        (short(document["gpu"]), model): result
        for document in documents
        for model, result in document["results"].items()
        if needs in result["contenders"]
    }
    return dict(sorted(found.items()))


def _clock(facts: dict[str, Any]) -> str:
    return "device" if facts["tiletune"]["device_us"] else "wall"


def _model_row(model: str, result: dict[str, Any]) -> tuple[str, ...]:
    facts = result["contenders"]
    ours, clock = facts["tiletune"], _clock(facts)
    own, default = (facts[name][f"{clock}_us"] for name in ("tiletune", "default"))
    error = "" if "error" not in ours else f"{ours['error'] / facts['eager']['error']:.2f}"
    if not (rival := facts.get("max-autotune")):
        return model, clock, f"{own:,.0f}", f"{default:,.0f}", "not timed", "", "", error
    times = own, default, rival[f"{clock}_us"]
    first_call = f"{ours['first_call_s'] / rival['first_call_s']:.2f}" if "first_call_s" in ours else ""
    return model, clock, *(f"{each:,.0f}" for each in times), f"{min(times[1:]) / own:.2f}x", first_call, error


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
