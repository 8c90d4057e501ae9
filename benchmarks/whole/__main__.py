"""Whole models under backend="tiletune", untuned and tuned, beside torch.compile's default and max-autotune.

python -m benchmarks.whole [MODEL ...] [--tune 60] [--together 1] [--quick]
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import raw
from benchmarks.whole.architectures import CASES
from benchmarks.whole.contender import COMPILING, start
from benchmarks.whole.remote import Remote
from search.measure.measurer import in_turns
from search.workers.gpu_lock import gpu_lock

ROUNDS, TRIALS_A_TASK = 7, 20
Contenders = dict[str, Remote]
_ENVIRONMENT = dict(os.environ)
_searches = threading.Semaphore(2)  # more at once would spend their time waiting for the GPU


def tuned(ours: Remote, folder: Path, seconds: int) -> dict[str, Any]:
    """What the search took. `seconds` does not limit its final rounds."""
    tasks, schedules = folder / "tasks.json", folder / "schedules.json"
    ours.record(tasks).result()
    trials = TRIALS_A_TASK * len(json.loads(tasks.read_text(encoding="utf-8"))["workloads"])
    command = [sys.executable, "-m", "search.tune", "--workloads", str(tasks), "--out", str(schedules), "--json"]
    command += [f"--time={seconds}s", f"--trials={trials}"]
    with _searches:
        began = time.monotonic()
        done = subprocess.run(
            command, env=_ENVIRONMENT | {"TILETUNE_HOME": str(folder / "home")}, stdout=subprocess.PIPE
        )
        took = round(time.monotonic() - began)
    results = json.loads(done.stdout or "{}").get("results", [])
    if results:
        ours.load(schedules).result()
    return {"seconds": took, "tasks": len(results), "trials": sum(each["trials"] for each in results)}


def measured(contenders: Contenders) -> dict[str, Any]:
    """One contender runs at a time, in alternating rounds. Errors are against eager PyTorch in f32."""
    results = {name: each.prepare().result() for name, each in contenders.items()}
    readings: dict[str, list[tuple[Any, float]]] = {name: [] for name in contenders}
    for turn in range(ROUNDS):
        for name, each in in_turns(list(contenders.items()), turn):
            readings[name].append((each.device_us().result(), each.wall_us().result()))
    facts: dict[str, Any] = {"eager": {}}
    for name, taken in readings.items():
        device, wall = (None if None in own else round(statistics.median(own), 1) for own in zip(*taken, strict=True))
        facts[name] = {"device_us": device, "wall_us": wall}
    if eager := contenders["default"].eager().result():
        results["eager"], exact = eager
        for name, result in results.items():
            facts[name]["error"] = float(np.linalg.norm(result - exact) / np.linalg.norm(exact))
    return facts


def run(model: str, options: Any, folder: Path, results: dict[str, Any], others: threading.Barrier) -> bool:
    """Whether it succeeded. The contenders compile at the same time, each from empty caches.

    The models search once all have compiled, and are timed once all have searched, since busy cores would show.
    """
    threads = max(4, len(os.sched_getaffinity(0)) // options.together)
    left_out = {"tuned": not options.tune, "max-autotune": options.quick}
    contenders = {name: start(model, name, folder, threads) for name in COMPILING if not left_out.get(name)}
    try:
        compiles = {name: each.compile() for name, each in contenders.items()}
        for each in contenders.values():
            each.started.result()
        first_calls = {name: future.result() for name, future in compiles.items()}
        _wait_for(others)
        tuning = tuned(contenders["tuned"], folder / model, options.tune) if options.tune else None
        _wait_for(others)
        with gpu_lock():
            facts = measured(contenders)
            for name, seconds in first_calls.items():
                facts[name]["first_call_s"] = seconds
            results[model] = {"tuning": tuning, "together": options.together, "contenders": facts}
            print(f"{model}, tuned: {tuning}", *(f"  {name}: {each}" for name, each in facts.items()), sep="\n")
            command = "python -m benchmarks.whole" + " --quick" * options.quick
            raw.write(options.out, _file_name(options), command, options.gpu, results, _PACKAGES)
            for name, each in contenders.items() if options.profile else ():
                print(f"{model}, {name}:", *each.kernels().result(), *each.decisions().result(), sep="\n", flush=True)
        return True
    except Exception:  # the other models are worth timing
        traceback.print_exc()
        others.abort()
        return False
    finally:
        for each in contenders.values():
            each.pool.shutdown()


def _file_name(options: Any) -> str:
    """A quick run does not replace a full one."""
    return "whole_quick" if options.quick else "whole"


def _wait_for(others: threading.Barrier) -> None:
    with contextlib.suppress(threading.BrokenBarrierError):  # one has failed
        others.wait()


_PACKAGES = (*raw.GPU_PACKAGES, "transformers")


def main() -> None:
    parser = raw.parser(__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--tune", type=int, default=60, metavar="SECONDS", help="at most, for each model (default: 60)")
    parser.add_argument("--together", type=int, default=1, metavar="N", help="models at once. They are timed alone")
    parser.add_argument("--quick", action="store_true", help="leave out max-autotune, which compiles for minutes")
    parser.add_argument("--profile", action="store_true", help="also print each step's kernels, and our decisions")
    options = parser.parse_args()
    if unknown := set(options.models) - CASES.keys():
        parser.error(f"there is no model {unknown.pop()}")
    names, options.gpu = options.models or list(CASES), torch.cuda.get_device_name()
    results = raw.earlier(options.out, _file_name(options), options.gpu) if options.models else {}
    succeeded: list[bool] = []
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        ThreadPoolExecutor(options.together) as pool,
    ):
        for start_at in range(0, len(names), options.together):
            others = threading.Barrier(len(batch := names[start_at : start_at + options.together]))
            succeeded += pool.map(
                partial(run, options=options, folder=Path(folder), results=results, others=others), batch
            )
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    main()
