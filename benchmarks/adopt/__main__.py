"""Layers of flash-linear-attention and Liger: as installed, under `adopt`, and after `optimize`.

python -m benchmarks.adopt [LAYER ...] [--seconds 60]

Install both libraries first. With no GPU the layers are tiny and interpreted, nothing is written, and those that the
interpreter cannot run fail.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import raw
from benchmarks.adopt.contender import Contender, alone
from benchmarks.adopt.layers import LAYERS, ON_GPU
from benchmarks.whole.remote import Remote
from search.measure.measurer import in_turns

PACKAGES = (*raw.GPU_PACKAGES, "flash-linear-attention", "liger-kernel")
ROUNDS = 3
_ENVIRONMENT = dict(os.environ)


class Contest:
    """One layer's. The library's process and ours each start from an empty cache."""

    def __init__(self, layer: str, folder: Path) -> None:
        self.layer, self.folder, self.found = layer, folder, dict[str, Any]()
        folder.mkdir()
        self._library, self._adopted = self._start(adopt=False), self._start(adopt=True)

    def start(self) -> None:
        for each in (self._library, self._adopted):
            each.started.result()

    def step_as_installed(self) -> None:
        self.found["library_first_step_s"] = self._library.first_step().result()
        self._library.save(self.folder / "results.pt").result()

    def step_adopted(self) -> None:
        self.found["adopted_first_step_s"] = self._adopted.first_step().result()
        self.found["lists"] = self._adopted.decisions().result()["searches"]
        self._adopted.pool.shutdown(wait=False)

    def optimize(self, seconds: int) -> None:
        """Then a new process takes the stored schedules, as after a restart."""
        command = [sys.executable, "-m", "tiletune", "optimize", f"--time={seconds}s", "--json", "--"]
        command += [sys.executable, "-m", "benchmarks.adopt.layers", self.layer]
        environment, began = _ENVIRONMENT | self._settings(adopt=True), time.monotonic()
        summary = json.loads(subprocess.check_output(command, cwd=raw.ROOT, env=environment).splitlines()[-1])
        self.found |= {"seconds": seconds, "optimize_s": round(time.monotonic() - began)}
        self.found["trials"] = sum(each["trials"] for each in summary["results"])
        self.found["notes"] = summary["kernel_notes"][1:]
        self._adopted = self._start(adopt=True)
        self._adopted.started.result()
        self._adopted.first_step().result()
        self.found |= self._adopted.decisions().result()
        self.found["error"] = self._adopted.error(self.folder / "results.pt").result()
        for each in [self._library.kernels_us(), self._adopted.kernels_us()]:  # a profiler takes seconds to start
            each.result()

    def time(self) -> None:
        readings: dict[str, list[dict[str, float]]] = {"library_us": [], "optimized_us": []}
        with alone():
            for turn in range(ROUNDS):
                for name, each in in_turns(list(zip(readings, (self._library, self._adopted), strict=True)), turn):
                    readings[name].append(each.kernels_us().result())
        for name, own in readings.items():
            self.found[name] = {kernel: round(statistics.median(r[kernel] for r in own), 1) for kernel in own[0]}

    def close(self) -> None:
        for each in (self._library, self._adopted):
            each.pool.shutdown()

    def _start(self, adopt: bool) -> Remote:
        return Remote(partial(Contender, self.layer, adopt), self._settings(adopt))

    def _settings(self, adopt: bool) -> dict[str, str]:
        cache, home = self.folder / ("ours" if adopt else "library"), self.folder / "home"
        return {"TRITON_CACHE_DIR": str(cache), "TILETUNE_HOME": str(home), "TRITON_INTERPRET": str(int(not ON_GPU))}


def surviving(contests: list[Contest], stage: Callable[[Contest], None], together: int) -> list[Contest]:
    def succeeds(contest: Contest) -> bool:
        try:
            stage(contest)
        except Exception:  # the other layers are worth timing
            traceback.print_exc()
            return False
        print(f"{time.strftime('%X')} {contest.layer}: {contest.found}", flush=True)
        return True

    with ThreadPoolExecutor(together) as pool:
        return [each for each, succeeded in zip(contests, pool.map(succeeds, contests), strict=True) if succeeded]


def main() -> None:
    parser = raw.parser(__doc__)
    parser.add_argument("layers", nargs="*", metavar="LAYER", help=f"by default all: {', '.join(LAYERS)}")
    parser.add_argument("--seconds", type=int, default=60, help="of optimize, for each layer (default: 60)")
    options = parser.parse_args()
    if unknown := set(options.layers) - LAYERS.keys():
        parser.error(f"there is no layer {unknown.pop()}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        left = contests = [Contest(layer, Path(folder, layer)) for layer in options.layers or LAYERS]
        many = max(1, len(os.sched_getaffinity(0)) // 2)  # a library compiles on one core
        optimize = partial(Contest.optimize, seconds=options.seconds)
        stages = [(Contest.start, many), (Contest.step_as_installed, many), (Contest.step_adopted, 1), (optimize, many)]
        for stage, together in [*stages, (Contest.time, 1)]:
            left = surviving(left, stage, together)
            if ON_GPU:  # it takes minutes, so what has been measured is kept at once
                gpu = torch.cuda.get_device_name()
                results = raw.earlier(options.out, "adopt", gpu) | {c.layer: c.found for c in left if c.found}
                raw.write(options.out, "adopt", "python -m benchmarks.adopt", gpu, results, PACKAGES)
        for contest in contests:
            contest.close()
    sys.exit(left != contests)


if __name__ == "__main__":
    main()
