"""One unchanged model through all three steps: record its workloads, tune them, and run it accelerated.

    python examples/recommender.py

Without a GPU the model is tiny and nothing is tuned or timed.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import tiletune

GPU = torch.cuda.is_available()
DEVICE, BATCH, ROWS = ("cuda", 8192, 1_000_000) if GPU else ("cpu", 4, 100)
FEATURES = {"viewed": 80, "bought": 20, "searched": 40}  # each one's mean number of items

Batch = dict[str, tuple[Tensor, Tensor]]


class Recommender(nn.Module):
    """Knows nothing of tiletune."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleDict({name: nn.EmbeddingBag(ROWS, 128, mode="mean", sparse=True) for name in FEATURES})
        self.head = nn.Sequential(nn.Linear(128 * len(FEATURES), 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, batch: Batch) -> Tensor:
        return self.head(torch.cat([table(*batch[name]) for name, table in self.tables.items()], dim=1))


def make_batch() -> Batch:
    batch = {}
    for name, mean in FEATURES.items():
        offsets = torch.randint(BATCH * mean, (BATCH,), device=DEVICE).sort().values
        batch[name] = torch.randint(ROWS, (BATCH * mean,), device=DEVICE), offsets - offsets[0]
    return batch


def compare(name: str, step: Callable[[Callable], object]) -> None:
    """Wall-clock time of eager steps, with PyTorch's kernels and with ours in alternating rounds."""
    times: dict[Callable, list[float]] = {contextlib.nullcontext: [], tiletune.accelerate: []}
    for _ in range(15):
        for block, readings in times.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(20):
                step(block)
            torch.cuda.synchronize()
            readings.append((time.perf_counter() - start) / 20 * 1e6)
    before, after = map(statistics.median, times.values())
    print(f"{name}: PyTorch {before:.0f} µs, accelerated {after:.0f} µs ({before / after:.2f} times as fast)")


def main() -> None:
    torch.manual_seed(0)
    model, batch = Recommender().to(DEVICE), make_batch()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    with tempfile.TemporaryDirectory() as folder:
        workloads, schedules = Path(folder, "workloads.json"), Path(folder, "schedules.json")
        with tiletune.record(workloads):
            expected = model(batch)
        print(workloads.read_text(), flush=True)
        if GPU:
            tune = ["tune", "--workloads", str(workloads), "--trials", "90", "--out", str(schedules)]
            subprocess.run([sys.executable, "-m", "tiletune", *tune], check=True)
            tiletune.load(schedules)

    with tiletune.accelerate():
        torch.testing.assert_close(model(batch), expected)
    print("The outputs are equal.", *tiletune.decisions(), sep="\n")

    def forward(block: Callable) -> Tensor:
        with block():  # as with autocast, only the forward pass goes inside
            return model(batch)

    def train(block: Callable) -> None:
        optimizer.zero_grad()
        forward(block).square().mean().backward()
        optimizer.step()

    if GPU:
        compare("forward", torch.no_grad()(forward))
        compare("training step", train)


if __name__ == "__main__":
    main()
