"""Products of over 32 rows and of drawn sizes, untuned, under backend="tiletune" and under Inductor.

python -m benchmarks.whole.products [--cases 400] [--together 8]
"""

import importlib
import itertools
import math
import multiprocessing
import random
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tiletune
from benchmarks import raw
from search.measure.timing import Timer, alternate
from search.workers.gpu_lock import gpu_lock
from space.compat.observing import around_autotuning, before_inductor_times
from space.compat.torch_internals import hold_gpu
from tiletune.backend.compiler import compile_graph
from tiletune.kernels.real_models import draw_count

_MOST_FLOPS, _INPUT_BYTES, _ROUNDS = 3e10, 2e8, 5
STEPS: dict[str, Callable[..., Tensor]] = {
    "linear": lambda x, w, b: F.linear(x, w[0], b[0]),
    "batched": lambda x, w, b: torch.bmm(x, w[0].mT) * 0.5,
    "relu": lambda x, w, b: F.linear(x, w[0], b[0]).relu(),
    "gelu": lambda x, w, b: F.gelu(F.linear(x, w[0], b[0])),
    "gated": lambda x, w, b: F.silu(F.linear(x, w[0])) * F.linear(x, w[1]),
    "joined": lambda x, w, b: F.linear(x, w[0]) * 0.5 + F.linear(x, w[1]) + F.linear(x, w[2]),
    "convolution": lambda x, w, b: _normed_convolution(x, w[0], b).relu(),
    "convolution-hardswish": lambda x, w, b: F.hardswish(_normed_convolution(x, w[0], b)),
}
_WEIGHTS = {"gated": 2, "joined": 3}


class Case(NamedTuple):
    step: str
    batch: int
    m: int
    n: int
    k: int
    transposed: bool  # the weights lie as [k, n]
    dtype: str


def _normed_convolution(x: Tensor, weight: Tensor, b: Tensor) -> Tensor:
    return F.batch_norm(F.conv2d(x, weight[..., None, None]), b[0], b[1].abs() + 1, b[2], b[3])


def drawn_cases() -> Iterator[Case]:
    rng = random.Random("products in a graph")

    def width(least: int, most: int, odd: float) -> int:
        size = draw_count(rng, least, most)
        return size if rng.random() < odd else max(size // 32 * 32, 16)

    for step in itertools.cycle(STEPS):
        batch, m, n, k = 1, draw_count(rng, 48, 16384), width(32, 8192, 0.15), width(16, 8192, 0.25)
        if step == "batched":
            m = n = draw_count(rng, 16, 512)
            batch, k = draw_count(rng, 8, 2**24 // m**2), width(16, 128, 0.1)
        elif "convolution" in step:  # of 7 by 7 images
            m = math.ceil(m / 49) * 49
        transposed = "convolution" not in step and rng.random() < 0.2
        if 2 * batch * m * n * k * _WEIGHTS.get(step, 1) <= _MOST_FLOPS:
            yield Case(step, batch, m, n, k, transposed, rng.choice(("bfloat16", "float16")))


def operands(case: Case, device: str) -> tuple[Tensor, list[Tensor], Tensor]:
    normal = partial(torch.randn, device=device, dtype=getattr(torch, case.dtype))
    batch = [case.batch] * (case.step == "batched")
    x = normal(*batch, case.m, case.k) / case.k**0.5
    weights = [
        normal(*batch, case.k, case.n).mT if case.transposed else normal(*batch, case.n, case.k)
        for _ in range(_WEIGHTS.get(case.step, 1))
    ]
    x = x.view(-1, 7, 7, case.k).permute(0, 3, 1, 2) if "convolution" in case.step else x
    return x, weights, normal(4, case.n)


def measure(case: Case) -> dict[str, Any]:
    """Noise can make Inductor pad a product for no gain, so it also runs without padding, and the faster counts."""

    def step(x: Tensor, weights: list[Tensor], biases: Tensor) -> Tensor:
        return STEPS[case.step](x * 0.5, weights, biases)  # as in a model, another kernel comes before the product

    torch.compiler.reset()
    ways: list[dict[str, Any]] = [{"backend": compile_graph}, {}, {"options": {"shape_padding": False}}]
    compiled = [torch.compile(step, dynamic=False, **way) for way in ways]
    with gpu_lock(shared=True):
        count = _INPUT_BYTES / (2 * case.batch * case.k * (case.m + case.n * _WEIGHTS.get(case.step, 1)))
        inputs = [operands(case, "cuda") for _ in range(max(2, min(24, int(count))))]
        x, weights, biases = inputs[0]
        exact = step(x.float(), [each.float() for each in weights], biases.float())
        torch.cuda.synchronize()
    earlier = tiletune.decisions()[-1:]
    results = [each(*inputs[0]) for each in compiled]
    ran = next((each.op for each in tiletune.decisions()[-1:] if each.config and each not in earlier), None)
    with gpu_lock():
        ours, theirs, _ = (float((each - exact).norm() / exact.norm()) for each in results)
        timers = [Timer(lambda given, run=each: run(*given), inputs) for each in compiled]  # type: ignore[misc]
        own_us, *others_us = (round(statistics.median(each), 2) for each in alternate(timers, _ROUNDS))
    error = round(ours / theirs, 2)
    return {"case": case, "ran": ran, "time_us": own_us, "inductor_us": min(others_us), "error_over_inductor": error}


def _start_worker() -> None:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    importlib.import_module("torch._inductor.config").compile_threads = 1  # type: ignore[attr-defined]
    around_autotuning(importlib.import_module("torch._inductor.runtime.benchmarking"), gpu_lock)
    before_inductor_times(partial(hold_gpu, 300_000))


def main() -> None:
    parser = raw.parser(__doc__)
    parser.add_argument("--cases", type=int, default=400)
    parser.add_argument("--together", type=int, default=8, metavar="N", help="cases at once. They are timed alone")
    options, results = parser.parse_args(), []
    with ProcessPoolExecutor(options.together, multiprocessing.get_context("spawn"), _start_worker) as pool:
        for result in pool.map(measure, itertools.islice(drawn_cases(), options.cases)):
            results.append(result)
            print(result, flush=True)
    command = "python -m benchmarks.whole.products"
    raw.write(options.out, "compiled_products", command, torch.cuda.get_device_name(), results)


if __name__ == "__main__":
    main()
