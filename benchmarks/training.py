"""Training with EmbeddingBags beside PyTorch's sparse gradients and torch.optim: speed, weights, and determinism.

python -m benchmarks.training
"""

import copy
import gc
import itertools
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

import tiletune
from benchmarks import raw
from examples import dlrm
from search.measure.timing import ceiling_gbs
from space.registry import find_operator

Step = Callable[[Any], Any]
Bags = tuple[list[Tensor], list[Tensor], Tensor]  # indices, offsets and the result's gradient

SHAPE = {} if dlrm.GPU else {"bags": 2, "lookups": 3, "dim": 4, "rows": 7}  # by default, 16384 bags of 32
ROUNDS, PROFILED_STEPS, CHECKED_STEPS = (9, 5, 100) if dlrm.GPU else (1, 1, 2)
BACKWARD, FORWARD = find_operator("embedding_backward"), find_operator("embedding_collection")


def one_table(skew: str, count: int) -> tuple[dlrm.Loop, list[Bags]]:
    calls = BACKWARD.inputs(BACKWARD.workload(SHAPE | {"skew": skew}), dlrm.DEVICE)
    drawn = [next(calls) for _ in range(count)]
    table = nn.EmbeddingBag.from_pretrained(drawn[0].targets[0], freeze=False, mode="sum", sparse=True)
    return dlrm.Loop([table]), [(call.indices, call.offsets, call.grad) for call in drawn]


def in_torch(tables: dlrm.Loop, optimizer: str, **options: float) -> Step:
    theirs = dlrm.OPTIMIZERS[optimizer](tables.parameters(), lr=dlrm.LR, **options)

    def step(bags: Bags) -> None:
        tables(*bags[:2]).backward(bags[2])
        theirs.step()
        theirs.zero_grad()

    return step


def fused(tables: dlrm.Loop, optimizer: str, **options: float) -> Step:
    ours = tiletune.EmbeddingBags(tables, optimizer, dlrm.LR, **options)
    return lambda bags: ours(*bags[:2]).backward(bags[2])


def device_us(step: Step, batches: Sequence[Any]) -> float:
    """The sum of its kernels' times. PyTorch's Adagrad waits for the GPU, so no CUDA graph can hold it."""
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profile:  # the host's events are slow to read
        for batch in batches:
            step(batch)
        torch.cuda.synchronize()
    events = (each for each in profile.events() if each.device_type == DeviceType.CUDA and not each.is_user_annotation)
    return sum(each.device_time_total for each in events) / len(batches)


def compared(theirs: float, ours: float) -> dict[str, float]:
    return {"torch_us": round(theirs, 1), "tiletune_us": round(ours, 1), "speedup": round(theirs / ours, 2)}


def by_wall_clock(steps: Sequence[Step], batches: Sequence[Any]) -> dict[str, float]:
    """`steps` are PyTorch's and ours."""
    return compared(*dlrm.wall_us(steps, batches, ROUNDS))


def race_one_table(optimizer: str, skew: str) -> dict[str, Any]:
    tables, batches = one_table(skew, dlrm.STEPS)
    steps, shape = (in_torch(tables, optimizer), fused(tables, optimizer)), SHAPE | {"skew": skew}
    row: dict[str, Any] = {"wall": by_wall_clock(steps, batches)}
    moved = FORWARD.work(FORWARD.workload(shape)).bytes
    moved += BACKWARD.work(BACKWARD.workload(shape | {"update": optimizer})).bytes
    if dlrm.GPU:
        theirs, ours = (device_us(step, batches[:PROFILED_STEPS]) for step in steps)
        row |= {"device": compared(theirs, ours), "ceiling_share": round(moved / ours / 1e3 / ceiling_gbs(), 3)}
    return row


def joined(indices: list[Tensor], offsets: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The same bags in TorchRec's layout."""
    firsts = list(itertools.accumulate(map(len, indices), initial=0))
    parts = zip([*offsets, offsets[0].new_zeros(1)], firsts, strict=True)
    return torch.cat(indices), torch.cat([own + first for own, first in parts])


def race_dlrm_tables(optimizer: str) -> dict[str, Any]:
    """Ours takes PyTorch's lists, and also TorchRec's layout. Joining is not timed."""
    tables, grad = dlrm.make_tables(), torch.randn(dlrm.BATCH, len(dlrm.ROWS) * dlrm.WIDTH, device=dlrm.DEVICE)
    batches = [(*dlrm.make_batch()[1:3], grad) for _ in range(dlrm.STEPS)]
    theirs, ours = in_torch(tables, optimizer), fused(tables, optimizer)
    both = [(each, (*joined(*each[:2]), grad)) for each in batches]
    steps = (lambda pair: theirs(pair[0]), lambda pair: ours(pair[0]), lambda pair: ours(pair[1]))
    slow, lists, one_tensor = dlrm.wall_us(steps, both, ROUNDS)
    return {"wall": compared(slow, lists), "wall_joined": compared(slow, one_tensor)}


def race_dlrm(optimizer: str) -> dict[str, Any]:
    model = dlrm.Dlrm()
    steps = dlrm.trainer(copy.deepcopy(model), optimizer, fused=False), dlrm.trainer(model, optimizer, fused=True)
    return {"wall": by_wall_clock(steps, [dlrm.make_batch() for _ in range(dlrm.STEPS)])}


def check(optimizer: str, skew: str) -> dict[str, Any]:
    """Adagrad's sums start at 1. From 0, its first step follows only a gradient's sign, which rounding may turn."""
    start, batches = one_table(skew, CHECKED_STEPS)
    options = {"initial_accumulator_value": 1.0} if optimizer == "adagrad" else {}

    def trained(make: Callable[..., Step], deterministic: bool = False, dtype: Any = torch.float32) -> Tensor:
        step = make(tables := copy.deepcopy(start).to(dtype), optimizer, **options)
        torch.use_deterministic_algorithms(deterministic)
        try:
            for indices, offsets, grad in batches:
                step((indices, offsets, grad.to(dtype)))
        finally:
            torch.use_deterministic_algorithms(False)
        return tables[0].weight.detach()

    theirs, exact, ours, fixed = (
        trained(in_torch),
        trained(in_torch, dtype=torch.float64),
        trained(fused),
        trained(fused, True),
    )
    return {
        "largest_change": (exact - start[0].weight).abs().max().item(),
        "largest_difference_from_torch": (ours - theirs).abs().max().item(),
        "largest_errors_against_f64": {
            name: (each - exact).abs().max().item()
            for name, each in {"torch": theirs, "tiletune": ours, "deterministic": fixed}.items()
        },
        "same_bits_twice": torch.equal(fixed, trained(fused, True)),
    }


def cases() -> dict[str, Callable[[], dict[str, Any]]]:
    """DLRM's come first. They depend on the host's time, and launches may stay slower once a profiler has run."""
    found: dict[str, Callable[[], dict[str, Any]]] = {}
    for optimizer in dlrm.OPTIMIZERS:
        found[f"dlrm-tables-{optimizer}"] = partial(race_dlrm_tables, optimizer)
        found[f"dlrm-whole-{optimizer}"] = partial(race_dlrm, optimizer)
    for kind, case in {"table": race_one_table, "weights": check}.items():
        for optimizer, skew in itertools.product(dlrm.OPTIMIZERS, ("uniform", "zipf")):
            found[f"{kind}-{optimizer}-{skew}"] = partial(case, optimizer, skew)
    return found


def run(chosen: Mapping[str, Callable[[], dict[str, Any]]], save: Callable[[dict[str, Any]], object]) -> list[str]:
    """Saves the results so far after each case. Gives the cases that failed, which stop no other."""
    results, failed = {}, []
    for name, case in chosen.items():
        began = time.perf_counter()
        try:
            results[name] = case()
        except Exception:
            traceback.print_exc()
            failed.append(name)
        else:
            save(results)
        print(f"{name} ({time.perf_counter() - began:.1f} s): {results.get(name, 'failed')}", flush=True)
        gc.collect()  # the next case may need this one's tables' memory
    return failed


def main() -> None:
    parser = raw.parser(__doc__)
    parser.add_argument("--case", action="append", choices=list(cases()), help="default: all. Others' results stay")
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()  # the default. PyTorch's Adagrad warns unless it is said
    if not dlrm.GPU:
        print("There is no GPU. The cases run at tiny sizes to test this script, and their times mean nothing.")
    gpu = torch.cuda.get_device_name() if dlrm.GPU else None
    earlier = raw.earlier(options.out, "training", gpu) if options.case else {}

    def save(results: dict[str, Any]) -> None:
        if gpu:
            raw.write(options.out, "training", "python -m benchmarks.training", gpu, earlier | results)

    if failed := run({name: cases()[name] for name in options.case or cases()}, save):
        sys.exit(f"These cases failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
