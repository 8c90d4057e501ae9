"""The dispatcher's cost on a GPU: host time beside hand-written wrappers, and the time to choose for a new shape.

python -m benchmarks.dispatch
"""

import itertools
import statistics
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

import tiletune
from benchmarks import raw
from benchmarks.predicted import SHAPES, resolve
from search.measure.timing import host_us
from search.survey.shapes import drawn_workloads
from space.device import Device, query_device
from space.operator import Operator
from space.registry import find_operator, operator_names
from space.select.database import open_database
from tiletune.kernels.embedding_bag.kernel import embedding_bag_whole


@triton.jit
def smallest_kernel(out, weight, indices, offsets, bags, count, DIM: tl.constexpr, ROWS: tl.constexpr):
    """As few arguments as the job allows, which makes Triton's launch as cheap as it gets."""
    bag, columns = tl.program_id(0), tl.arange(0, DIM)
    end = tl.load(offsets + bag + 1, mask=bag + 1 < bags, other=count)
    total = tl.zeros([DIM], tl.float32)
    for first in range(tl.load(offsets + bag), end, ROWS):
        at = first + tl.arange(0, ROWS)
        rows = tl.load(indices + at, mask=at < end, other=0)
        total += tl.sum(tl.load(weight + rows[:, None] * DIM + columns, mask=(at < end)[:, None], other=0.0), 0)
    tl.store(out + bag * DIM + columns, total)


def smallest_wrapper(indices: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    out = torch.empty((offsets.shape[0], weight.shape[1]), dtype=weight.dtype, device=weight.device)
    smallest_kernel[(offsets.shape[0],)](out, weight, indices, offsets, offsets.shape[0], indices.shape[0], 128, 8)
    return out


def same_kernel_wrapper(indices: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    (rows, dim), bags, count = weight.shape, offsets.shape[0], indices.shape[0]
    out = torch.empty((bags, dim), dtype=weight.dtype, device=weight.device)
    embedding_bag_whole[(bags,)](
        out, weight, indices, offsets, None, rows, bags, count, bags, count // bags, 0, dim // 4, dim // 4, 1, 1,
        False, 4, "sum", False, 128, 1, 1, 8, False, False, num_warps=1, debug=True, sanitize_overflow=False,
    )  # fmt: skip
    return out


def host_times() -> dict[str, float]:
    """Microseconds for each way to make the call."""
    weight = torch.randn(4_000_000, 128, device="cuda")
    args = torch.randint(len(weight), (16384 * 32,), device="cuda"), weight, torch.arange(16384, device="cuda") * 32
    calls: dict[str, Callable[[], Tensor]] = {
        "tiletune.embedding_bag": lambda: tiletune.embedding_bag(*args, mode="sum"),
        "a hand-written wrapper of the same kernel": lambda: same_kernel_wrapper(*args),
        "a hand-written wrapper of a minimal Triton kernel": lambda: smallest_wrapper(*args),
        "PyTorch": lambda: torch.nn.functional.embedding_bag(*args, mode="sum"),
    }
    for call in calls.values():
        torch.testing.assert_close(call(), calls["PyTorch"]())
    rounds = [[host_us(call) for call in calls.values()] for _ in range(15)]
    by_call = zip(calls, zip(*rounds, strict=True), strict=True)
    return {name: round(statistics.median(readings), 2) for name, readings in by_call}


def choosing_ms(op: Operator, device: Device) -> list[float]:
    """For one new shape after another, with no compile. The first reads the predictor."""
    database, times = open_database(op), []
    for workload in itertools.islice(drawn_workloads(op, "choosing"), SHAPES):
        began = time.perf_counter()
        resolve(database, workload, device)
        times.append(round((time.perf_counter() - began) * 1e3, 2))
    return times


def main() -> None:
    options, device = raw.parser(__doc__).parse_args(), query_device(0)
    choosing = {name: choosing_ms(find_operator(name), device) for name in operator_names()}
    for name, own in choosing.items():
        print(f"{name}: {statistics.median(own):.1f} ms to choose for a new shape")
    raw.write(options.out, "choosing", "python -m benchmarks.dispatch", device.name, choosing)
    for name, time_us in (times := host_times()).items():
        print(f"{name}: {time_us:.1f} µs of host time")
    print(tiletune.decisions()[-1])
    raw.write(options.out, "dispatch", "python -m benchmarks.dispatch", device.name, times)


if __name__ == "__main__":
    main()
