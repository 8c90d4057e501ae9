"""Eager models by the wall clock, before and after `tiletune.accelerate(model)`.

python -m benchmarks.eager
"""

import copy
import statistics
import time
from dataclasses import replace
from typing import Any

import torch

import tiletune
from benchmarks import raw
from benchmarks.whole.architectures import CASES, Case, Step, build

MODELS = ("llama-1b-decode", "bert", "dlrm", "resnet-50")
LEAST_ROUNDS, STEPS = 8, 2
WARM_UPS = 64  # after which the modules that stay with PyTorch have stopped looking


def accelerated(case: Case) -> Case:
    """A copy that shares the weights, so that both read the same memory."""
    shared = {id(each): each for each in (*case.model.parameters(), *case.model.buffers())}
    return replace(case, model=tiletune.accelerate(copy.deepcopy(case.model, shared)))


def wall_us(step: Step) -> float:
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / STEPS * 1e6


@torch.no_grad()
def compare(case: Case, seconds: float) -> dict[str, Any]:
    """The two take turns at going first."""
    before, after, earlier = case.step(), accelerated(case).step(), tiletune.decisions()
    difference = (after().float() - before().float()).abs().max().item()
    for _ in range(WARM_UPS):
        after()
    wall_us(before), wall_us(after)
    times: dict[Step, list[float]] = {before: [], after: []}
    end = time.perf_counter() + seconds
    while len(times[after]) < LEAST_ROUNDS or time.perf_counter() < end:
        for step in (before, after, after, before):
            times[step].append(wall_us(step))
    speedups = [first / second for first, second in zip(times[before], times[after], strict=True)]
    return {
        "before_us": round(statistics.median(times[before]), 1),
        "after_us": round(statistics.median(times[after]), 1),
        "speedup": round(statistics.median(speedups), 4),
        "quartiles": [round(each, 4) for each in statistics.quantiles(speedups)[::2]],
        "rounds": len(speedups),
        "largest_difference": difference,
        "shapes_taken": sum(bool(each.config) for each in tiletune.decisions() if each not in earlier),
    }


def main() -> None:
    parser = raw.parser(__doc__)
    parser.add_argument("--model", action="append", choices=list(CASES), help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--seconds", type=float, default=1.5, help="of rounds for each model (default: 1.5)")
    options, results = parser.parse_args(), {}
    if not torch.cuda.is_available():
        parser.error("this needs a GPU.")
    for name in options.model or MODELS:
        row = results[name] = compare(build(name), options.seconds)
        times = f"{row['before_us']:,.0f} µs, accelerated {row['after_us']:,.0f} µs"
        print(f"{name}: {times}, {row['speedup']:.3f} times as fast. Shapes that run ours: {row['shapes_taken']}")
        packages = (*raw.GPU_PACKAGES, "transformers")
        raw.write(options.out, "eager", "python -m benchmarks.eager", torch.cuda.get_device_name(), results, packages)


if __name__ == "__main__":
    main()
