"""The tables of quant_linear in docs/benchmarks.md, worked out from data/. Needs no GPU, and measures nothing.

python benchmarks/quantized.py
"""

from statistics import geometric_mean, mean

from costmodel.runlog import SHIPPED, Run, read_run
from space.device import find_device
from space.lending import loss_of
from space.results import OURS, Result, read_results
from tiletune.kernels.quant_linear.shapes import BATCHES, LAYERS

LLAMA_CPP, CUBLAS = "llama.cpp (recorded)", "half-precision cuBLAS"
FORMATS = ("q8_0", "q4_k", "q5_k", "q6_k")


def cells(batch: int, formats: tuple[str, ...] = FORMATS) -> list[str]:
    return [f"{format}-{layer}-{batch}" for format in formats for layer in LAYERS]


def run_of(gpu: str, name: str, stage: str) -> Run:
    return read_run(SHIPPED / "runs/quant_linear" / find_device(gpu).slug / f"{name}.{stage}.jsonl.gz")


def time_of(result: Result, contender: str) -> float:
    return next(each.time_us or 0 for each in result.contenders if each.name == contender)


def speeds() -> None:
    results = {each.workload: each for each in read_results(SHIPPED / "bench/h200.json") if each.op == "quant_linear"}
    for batch in BATCHES:
        own = [results[name] for name in cells(batch)]
        for rival in (LLAMA_CPP, CUBLAS):
            ratios = [time_of(each, rival) / time_of(each, OURS) for each in own]
            print(f"batch {batch}: {geometric_mean(ratios):.2f} times {rival}, and at least {min(ratios):.2f}")
        large = [each for each in own if "square" not in each.workload]
        shares = [(each.bytes or 0) / time_of(each, OURS) / 1e3 / (each.ceiling_gbs or 1) for each in large]
        print(f"batch {batch}: the large shapes reach {min(shares):.0%} to {max(shares):.0%} of the ceiling")
    ratios = []
    for name in cells(1):
        late = [trial.time_us for trial in run_of("H200", name, "uniform").trials if not trial.config["EARLY"]]
        ratios.append(time_of(results[name], LLAMA_CPP) / min(filter(None, late)))
    print(f"batch 1 without EARLY: {geometric_mean(ratios):.2f} times {LLAMA_CPP}")
    errors = [ours.error or 0 for each in results.values() if (ours := each.contender(OURS))]
    print(f"the largest relative error: {max(errors):.1e}")


def exchanged() -> None:
    for home, guest in (("H200", "H100"), ("H100", "H200")):
        for format in FORMATS:
            losses = []
            for name in (name for batch in BATCHES for name in cells(batch, (format,))):
                own, foreign = (run_of(gpu, name, "final").verdict for gpu in (home, guest))
                assert own and foreign and (loss := loss_of(foreign.config or {}, own)) is not None, name
                losses.append(loss)
            print(f"{format}: the {guest}'s schedules lose {mean(losses):.1%} on the {home}, and at most {max(losses):.1%}")


if __name__ == "__main__":
    speeds()
    exchanged()
