"""A library that knows nothing of tiletune. The tests import copies of it under other names."""

import torch
import triton
import triton.language as tl

FACTOR = tl.constexpr(2.0)
timed, last = [], {}


def do_bench(launch, quantiles):
    """Made-up times, by which the largest block wins."""
    launch()
    timed.append(last["BLOCK"])
    return [1 / last["BLOCK"]] * len(quantiles)


def grid(meta):
    last["BLOCK"] = meta["BLOCK"]
    n = meta["n"] if isinstance(meta["n"], int) else int(meta["n"].handle.data.item())  # the interpreter wraps it
    return (triton.cdiv(n, meta["BLOCK"]),)


class Counting(triton.runtime.Autotuner):
    do_bench = staticmethod(do_bench)

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.count, self.had_hook = 0, self.user_defined_pre_hook

    def run(self, *args, **kwargs):
        self.count += 1
        return super().run(*args, **kwargs)


@triton.jit
def scaled(values):
    return values * FACTOR


@triton.jit(do_not_specialize=["seed"])
def plain(out, x, n, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, scaled(tl.load(x + at, mask=at < n)), mask=at < n)


@triton.heuristics({"n": lambda args: len(args["x"])})
@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], ["n"], do_bench=do_bench)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def listed(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else at < n
    tl.store(x + at, scaled(tl.load(x + at, mask=mask)), mask=mask)


@triton.jit
def _counted(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, mask=at < n) + 1, mask=at < n)


_CONFIGS = [triton.Config({"BLOCK": size}) for size in (16, 32)]
counted = Counting(_counted, _counted.arg_names, _CONFIGS, ["n"], None, None)


@triton.jit
def row_sums(out, x, rows, WIDTH: tl.constexpr):
    at, total = tl.arange(0, WIDTH), tl.zeros([WIDTH], tl.float32)
    for row in range(rows):
        total += tl.load(x + row * WIDTH + at)
    tl.store(out + at, total)


def double(x, seed=0, **options):
    out = torch.empty_like(x)
    plain[grid](out, x, len(x), seed, **{"BLOCK": 32, **options})
    return out
