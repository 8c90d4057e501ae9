"""Times quant_linear beside cuBLAS on a half-precision copy, and prints a line of JSON for each shape.

python -m benchmarks.gguf_models.products SHAPE ...
"""

import itertools
import json
import sys
from statistics import median
from typing import Any

import torch

import tiletune
from benchmarks.gguf_models.method import ROUNDS
from benchmarks.gguf_models.ours import ON_GPU, Clock
from search.measure import timing
from search.measure.plan_timer import compare
from space.task import parse_workload
from tiletune.kernels.quant_linear.space import OPERATOR

_WEIGHTS, _SUSTAINED_S = 8, 0.15  # that many weights take turns, and are together far larger than the cache


def measured(shape: str, clock: Clock) -> dict[str, Any]:
    """With the config that a call gets by default."""
    workload, known = parse_workload(OPERATOR, shape), tiletune.decisions()
    with clock.locked(shared=True):
        calls = list(itertools.islice(OPERATOR.inputs(workload, "cuda" if ON_GPU else "cpu"), _WEIGHTS))
    operands = [OPERATOR.arguments(call)[1] for call in calls]
    result = tiletune.quant_linear(*operands[0])  # compiles
    with clock.locked():
        compare(result, *OPERATOR.reference(calls[0]))
        halves = [(x, weight.dequantize().to(x.dtype)) for x, weight in operands]
        torch.nn.functional.linear(*halves[0])  # what a first call sets up cannot be captured
        timers = [
            timing.Timer(lambda each: tiletune.quant_linear(*each), operands, ON_GPU),
            timing.Timer(lambda each: torch.nn.functional.linear(*each), halves, ON_GPU),
        ]
        ours, theirs = map(median, timing.alternate(timers, ROUNDS, OPERATOR.work(workload), _SUSTAINED_S))
    decision = next(each for each in tiletune.decisions() if each not in known)
    facts = {"ours_us": round(ours, 1), "cublas_us": round(theirs, 1), "speed_over_cublas": round(theirs / ours, 3)}
    return facts | {"source": decision.source, "config": decision.config}


if __name__ == "__main__":
    for each in sys.argv[1:]:
        print(json.dumps({each: measured(each, Clock())}), flush=True)
