"""One layer in one process: as its library is installed, or under `adopt`."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

import tiletune
from benchmarks.adopt.layers import LAYERS, ON_GPU, build
from search.workers.gpu_lock import gpu_lock

PROFILED_STEPS = 10


def alone() -> AbstractContextManager[None]:
    return gpu_lock() if ON_GPU else nullcontext()


class Contender:
    def __init__(self, layer: str, adopt: bool) -> None:
        self._waited_s, self._adopt = 0.0, adopt
        if adopt:
            tiletune.adopt("fla", "liger_kernel")
        elif ON_GPU:
            triton.testing.do_bench = partial(self._timed_alone, triton.testing.do_bench)
        else:  # Triton's own timer needs one
            triton.runtime.Autotuner.do_bench = staticmethod(lambda launch, quantiles: [1.0] * len(quantiles))
        self._step = build(LAYERS[layer])

    def _timed_alone(self, do_bench: Callable[..., Any], launch: Callable[[], Any], **options: Any) -> Any:
        launch()  # compiling needs no lock
        began = time.perf_counter()
        with alone():
            self._waited_s += time.perf_counter() - began
            return do_bench(launch, **options)

    def first_step(self) -> float:
        """Its seconds, less those in which another process had the GPU."""
        with alone() if self._adopt else nullcontext():
            began = time.perf_counter()
            self._results = [each.detach() for each in self._step()]
            self._results[-1].sum().item()
            return round(time.perf_counter() - began - self._waited_s, 2)

    def save(self, path: Path) -> None:
        torch.save([each.cpu() for each in self._results], path)

    def error(self, path: Path) -> float:
        """The largest among the output and the gradients, as flash-linear-attention's tests measure it."""
        pairs = zip(self._results, torch.load(path, map_location=self._results[0].device), strict=True)
        return max(float((ours.float() - theirs.float()).norm() / theirs.float().norm()) for ours, theirs in pairs)

    def kernels_us(self) -> dict[str, float]:
        """Microseconds in a step, for each Triton kernel."""
        if not ON_GPU:
            return {}
        names = set()
        triton.knobs.runtime.launch_enter_hook.add(hook := lambda launch: names.add(launch.get()["name"]))
        self._step()
        triton.knobs.runtime.launch_enter_hook.remove(hook)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(PROFILED_STEPS):
                self._step()
            torch.cuda.synchronize()
        kernels = (each for each in profile.key_averages() if each.key in names)
        return {each.key: each.device_time_total / PROFILED_STEPS for each in kernels}

    def decisions(self) -> dict[str, Any]:
        made = tiletune.decisions()
        generated = {each.op.rpartition(".")[2]: each.config for each in made if "It was generated" in each.reason}
        return {"searches": sum("tuned at this call" in each.reason for each in made), "generated": generated}
