"""The kernels' speed, from data/bench and the shipped schedules."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

from benchmarks import raw
from benchmarks.figures.markdown import short, table, with_origin
from benchmarks.predicted import UNCALIBRATED, losses_of, percentile_95, summary
from space.formats.bench_results import OURS, PYTORCH, BenchResult, read_results
from space.formats.schedule_file import read_schedules
from space.select.nearest import loss_of
from space.select.store import shipped_schedules
from space.task import parse_workload
from tiletune.bench.table import best_rival, rate
from tiletune.kernels.matmul.space import Matmul

_LLAMA, _ALL = "llama.cpp (recorded)", "all of these"
_HEADLINE = {
    ("embedding_bag", "default"): "`embedding_bag`, 16384 bags of 32",
    ("embedding_bags", "default"): "`embedding_bags`, DLRM's 26 tables at batch 2048",
    ("scan", "default"): "`cumsum` of 2^26 floats",
    ("scan", "short"): "`cumsum` of 131072 rows of 128",
    ("max_pool2d", "first"): "`max_pool2d`, ResNet's stem, channels first",
    ("quant_linear", "q4_k-down-1"): "`quant_linear`, Q4_K, 4096 × 14336, batch 1",
    ("matmul", "default"): "`matmul`, 4096³ in f16",
}


@cache
def _results() -> dict[str, list[BenchResult]]:
    """By the GPU's short name."""
    found = defaultdict(list)
    for path in sorted((raw.ROOT / "data/bench").glob("*.json")):
        for result in read_results(path):
            found[short(result.gpu)].append(result)
    return dict(found)


def _result(gpu: str, op: str, workload: str) -> BenchResult:
    return next(each for each in _results()[gpu] if (each.op, each.workload) == (op, workload))


def _time(result: BenchResult, name: str) -> float:
    contender = result.contender(name)
    assert contender and contender.time_us, f"{name} has no time for {result.workload}"
    return contender.time_us


def _best(result: BenchResult) -> str:
    rival = best_rival(result)
    assert rival, f"{result.workload} has no rival"
    return rival.name


def _speedup(result: BenchResult, rival: str) -> float:
    return _time(result, rival) / _time(result, OURS)


def headline() -> str:
    rows = []
    for (op, workload), label in _HEADLINE.items():
        best = _best(result := _result("H200", op, workload))
        times = f"{_time(result, OURS):.1f}", f"{_time(result, best):.1f}, {best}"
        rows.append((label, *times, f"{_speedup(result, best):.2f}x"))
    return table(("µs per call on an H200", "tiletune", "the fastest rival measured", "speedup"), rows)


def ceilings() -> str:
    rows = []
    for gpu, results in _results().items():
        memory = [each.ceiling_gbs for each in results if each.ceiling_gbs]
        half = [each.ceiling_tflops for each in results if each.ceiling_tflops and each.shape["dtype"] != "f32"]
        rows.append((gpu, *(f"{min(each):.0f} to {max(each):.0f}" for each in (memory, half))))
    return table(("ceiling", "memory, GB/s", "arithmetic in half precision, TFLOP/s"), rows)


def operators() -> str:
    rows = []
    for op in sorted({each.op for results in _results().values() for each in results}):
        for gpu, results in _results().items():
            if not (own := [each for each in results if each.op == op]):
                continue
            ratios = [_speedup(each, _best(each)) for each in own]
            lost = [f"`{each.workload}`" for each in own if _loses(each)]
            spread = (f"{ratio:.2f}" for ratio in (geometric_mean(ratios), min(ratios), max(ratios)))
            rows.append((op, gpu, len(own), *spread, ", ".join(lost) or "none"))
    return table(("operator", "GPU", "workloads", "speedup: geometric mean", "least", "most", "losses"), rows)


def _loses(result: BenchResult) -> bool:
    ours, rival = result.contender(OURS), best_rival(result)
    return bool(ours and rival and _speedup(result, rival.name) < 1 and not ours.ties(rival))


def matmul() -> str:
    by_gpu = {gpu: [_result(gpu, "matmul", name) for name in Matmul.headline] for gpu in _results()}
    rows = []
    for same in zip(*by_gpu.values(), strict=True):
        cells = (cell for each in same for cell in (f"{_speedup(each, PYTORCH):.2f}", rate(each)[1]))
        rows.append((f"`{same[0].workload}`", " × ".join(str(same[0].shape[size]) for size in "mnk"), *cells))
    means = (geometric_mean(_speedup(each, PYTORCH) for each in results) for results in by_gpu.values())
    rows.append(("geometric mean", "", *(cell for each in means for cell in (f"{each:.2f}", ""))))
    titles = (title for gpu in by_gpu for title in (f"{gpu}: speedup over cuBLAS", "of the ceiling"))
    return table(("workload", "m × n × k", *titles), rows)


def sustained(folder: Path) -> str:
    documents, rows = raw.read(folder, "sustained"), []
    names = list(documents[0]["results"]) if documents else []
    for document in documents:
        for turns in ("short", "long"):
            ratios = [theirs / ours for ours, theirs in (document["results"][name][turns] for name in names)]
            cells = (f"{ratio:.2f}" for ratio in (*ratios, geometric_mean(ratios)))
            rows.append((f"{short(document['gpu'])}, {turns} turns", *cells))
    header = "speedup over cuBLAS", *(f"`{name}`" for name in names), "geometric mean"
    return with_origin(table(header, rows), documents)


def predicted(folder: Path) -> str:
    documents, groups = _live(folder, is_calibrated=False), defaultdict(list)
    for document in documents:
        op = document["results"]["op"]
        for case in document["results"]["cases"]:
            for name in (op, *["matmul, as a half-precision `linear`"] * _is_half_linear(op, case["shape"]), _ALL):
                groups[short(document["gpu"]), name == _ALL, name].append(case)
    rows = []
    for (gpu, _, name), cases in sorted(groups.items()):
        found = summary(cases)
        shares = [found[each] for each in ("mean_loss", "loss_95", "loss_to_search", "times_within_10_percent", "ours")]
        cells = ("" if share is None else f"{share:.1%}" for share in (*shares, found["near_torch"]))
        rows.append((name, gpu, len(cases), *cells, f"{found['speedup']:.2f}x"))
    losses = "mean loss", "95th percentile", "to a search", "times within 10%", "ran our kernel"
    header = "operator", "GPU", "shapes", *losses, "within 5% of PyTorch", "over PyTorch"
    return with_origin(table(header, rows), documents)


def calibrated(folder: Path) -> str:
    documents, rows = _live(folder, is_calibrated=True), []
    for document in documents:
        cases = document["results"]["cases"]
        losses = [losses_of(cases, name) for name in (UNCALIBRATED, "ran_us")]
        cells = [f"{measure(own):.1%}" for own in losses for measure in (mean, percentile_95)]
        rows.append((document["results"]["op"], short(document["gpu"]), len(cases), *cells))
    header = "operator", "GPU", "shapes", "mean loss before", "95th percentile", "mean loss after", "95th percentile"
    return with_origin(table(header, rows), documents)


def _live(folder: Path, is_calibrated: bool) -> list[dict[str, Any]]:
    documents = raw.read(folder, "predicted-*")
    return [each for each in documents if (UNCALIBRATED in each["results"]["cases"][0]) == is_calibrated]


def _is_half_linear(op: str, label: str) -> bool:
    shape = parse_workload(Matmul(), label).shape if op == "matmul" else {}
    return shape.get("layout") == "nt" and shape["batch"] == 1 and shape["dtype"] != "f32"


def quant_linear() -> str:
    cells = [each for each in _results()["H200"] if each.contender(_LLAMA)]
    batches = sorted({each.shape["batch"] for each in cells})
    rows = [(batch, *_against_llama([each for each in cells if each.shape["batch"] == batch])) for batch in batches]
    titles = "speedup over llama.cpp: geometric mean", "least", "of the ceiling, `up` and `down`", "largest error"
    return table(("batch, on the H200", *titles), rows)


def _against_llama(cells: Sequence[BenchResult]) -> tuple[str, ...]:
    ratios = [_speedup(each, _LLAMA) for each in cells]
    shares = sorted((rate(each)[1] for each in cells if "square" not in each.workload), key=lambda s: int(s[:-1]))
    error = max(each.contenders[0].error or 0 for each in cells)
    return f"{geometric_mean(ratios):.2f}", f"{min(ratios):.2f}", f"{shares[0]} to {shares[-1]}", f"{error:.0e}"


def other_gpu() -> str:
    """What a GPU's schedules lose on the other, where both were timed in the same rounds."""
    losses = defaultdict(list)
    for op in ("embedding_bag", "quant_linear"):
        schedules = [each for each in read_schedules(shipped_schedules(op)) if int(each.shape.get("batch", 1)) <= 8]
        pairs = ((a, b) for a in schedules for b in schedules if a.shape == b.shape and a is not b)
        for lent, own in pairs:
            if (loss := loss_of(lent.config or {}, own)) is not None:
                losses[op, short(lent.device.name), short(own.device.name)].append(loss)
    rows = [(*key, len(each), f"{mean(each):.1%}", f"{max(each):.1%}") for key, each in losses.items()]
    return table(("operator", "tuned on", "run on", "workloads", "mean loss", "worst"), rows)
