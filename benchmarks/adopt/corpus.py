"""Collects the runs from which the shipped model of all kernels learns. None of these layers is in the benchmark.

python -m benchmarks.adopt.corpus [--seconds 45]
"""

import argparse
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import raw
from benchmarks.adopt.layers import HEADS, ON_GPU, ROWS, WIDTH, Layer, build, liger, random
from costmodel.runlog import find_logs, read_runs, write_packed
from costmodel.shared_model import CORPUS

_N, _D = ROWS // 2, WIDTH // 2
_GROUPED = {"num_channels": 256, "num_groups": 32, "eps": 1e-6}
_H = HEADS[0], HEADS[1] // 2, HEADS[2], HEADS[3] // 2


def fla(address: str, *inputs: torch.Tensor, **options: Any) -> Layer:
    return partial(pkgutil.resolve_name(f"fla.{address}"), **options), [*inputs]


def qkv(address: str, **options: Any) -> Layer:
    return fla(address, random(*_H), F.normalize(random(*_H), dim=-1), random(*_H), **options)


def rows(count: int) -> list[torch.Tensor]:
    return [random(_N, _D) for _ in range(count)]


def probabilities() -> torch.Tensor:
    return random(_N, 4 * _D).float().softmax(1)


# Each group is one program.
GROUPS: list[list[Callable[[], Layer]]] = [
    [
        lambda: liger("geglu", *rows(2)),
        lambda: liger("softmax", *rows(1)),
        lambda: liger("poly_norm", *rows(1), random(3), random(), in_place=False),
        lambda: liger("relu_squared", *rows(1)),
    ],
    [
        lambda: liger("dyt", *rows(1), random(1), random(_D), random(_D)),
        lambda: liger("group_norm", random(32, 256, _D), random(256), random(256), **_GROUPED),
        lambda: liger("kl_div", probabilities().log(), probabilities()),
    ],
    [
        lambda: fla("modules.norm.l2norm:l2norm", random(*_H)),
        lambda: fla("modules.norm.fused_norm_gate:rms_norm_gated", *rows(2), random(_D), bias=None),
    ],
    [lambda: fla("modules.activations:swiglu", *rows(2)), lambda: fla("modules.activations:logsigmoid", *rows(1))],
    [
        lambda: fla("modules.token_shift:token_shift", random(4, _N // 4, _D)),
        lambda: fla("ops.utils.pooling:mean_pooling", random(*_H), chunk_size=64),
        lambda: fla("modules.causal_conv1d:causal_conv1d", random(4, _N // 4, _D), random(_D, 4)),
    ],
    [lambda: qkv("ops.attn:parallel_attn")],
    [lambda: qkv("ops.linear_attn:fused_chunk_linear_attn", normalize=False)],
    [
        lambda: qkv("ops.retention:fused_recurrent_retention"),
        lambda: fla(
            "ops.rwkv4:fused_recurrent_rwkv4", random(_D), random(_D), *random(2, 4, 256, _D), random(4, 3, 1, _D)
        ),
    ],
]


def run_group(number: int) -> None:
    for make in GROUPS[number]:
        try:
            build(make)()
        except Exception:  # another version of the library may lack it
            traceback.print_exc()


def collect(number: int, seconds: int, home: Path) -> None:
    """In lookup mode, no time goes to the authors' lists."""
    command = [sys.executable, "-m", "tiletune", "optimize", f"--time={seconds}s", "--", sys.executable]
    settings = {"TILETUNE_HOME": str(home), "TILETUNE_MODE": "lookup"}
    subprocess.run(
        [*command, "-m", "benchmarks.adopt.corpus", f"--group={number}"], cwd=raw.ROOT, env=os.environ | settings
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=45, help="of optimize, for all groups at once (default: 45)")
    parser.add_argument("--group", type=int, help="only run the layers of this group, once")
    if (options := parser.parse_args()).group is not None:
        return run_group(options.group)
    if not ON_GPU:
        parser.error("this needs a GPU.")
    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor(len(GROUPS)) as pool:
            list(pool.map(lambda at: collect(at, options.seconds, Path(folder, str(at))), range(len(GROUPS))))
        runs = read_runs(find_logs(Path(folder).glob("*/runs")))
    for slug in {run.setup.device.slug for run in runs}:
        shutil.rmtree(CORPUS / slug, ignore_errors=True)
    for run in runs:
        write_packed(CORPUS / run.setup.device.slug, run)
    print(f"{len(runs)} runs with {sum(len(run.trials) for run in runs)} trials are in {CORPUS}.")


if __name__ == "__main__":
    main()
