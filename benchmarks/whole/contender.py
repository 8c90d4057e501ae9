"""One way to run one model. Each has a process of its own, so that it compiles from a cold cache."""

import importlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tiletune
from benchmarks.whole.architectures import Generation, build
from benchmarks.whole.remote import Remote
from search.measure.timing import Timer
from search.workers.gpu_lock import gpu_lock
from space.compat.observing import around_autotuning, before_inductor_times
from space.compat.torch_internals import hold_gpu
from tiletune.backend.compiler import compile_graph

# torch.compile's arguments. CUDA graphs are left out because the timer captures every contender in one.
COMPILING: dict[str, dict[str, Any]] = {
    "default": {"backend": "inductor"},
    "max-autotune": {"backend": "inductor", "mode": "max-autotune-no-cudagraphs"},
    "tiletune": {"backend": compile_graph},
    "tuned": {"backend": compile_graph},  # it is then given a search's schedules
}


class Contender:
    def __init__(self, case: str, name: str) -> None:
        torch.set_grad_enabled(False)
        around_autotuning(importlib.import_module("torch._inductor.runtime.benchmarking"), self._alone)
        # On a busy host, Inductor would time its own launching and choose slow kernels. So let the host get ahead.
        before_inductor_times(partial(hold_gpu, 1_000_000))
        self._case, self._compiling, self._waited_s = case, COMPILING[name], 0.0
        self._is_timed = False  # from then on, the parent process holds the lock
        with gpu_lock(shared=True):
            self._built = build(case)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        began = time.perf_counter()
        with nullcontext() if self._is_timed else gpu_lock():
            self._waited_s += time.perf_counter() - began
            yield

    def compile(self) -> float:
        """The seconds of the first call, less those in which another process had the GPU."""
        torch.compiler.reset()
        self._step, began, self._waited_s = self._built.step(**self._compiling), time.perf_counter(), 0.0
        self._step()
        torch.cuda.synchronize()
        return round(time.perf_counter() - began - self._waited_s, 1)

    def record(self, path: Path) -> None:
        with tiletune.record(path):
            self._step()

    def load(self, path: Path) -> None:
        """Compiles again if a call was left to Inductor for want of a schedule, or a CUDA graph holds the old ones."""
        tiletune.load(path)
        lacking = any(each.source == "torch" and "to tune" in dict(each.notes) for each in tiletune.decisions())
        if lacking or isinstance(self._built, Generation):
            self.compile()
        self._step()

    def prepare(self) -> Any:
        """Gives the step's result."""
        self._is_timed = True
        self._step()
        self._timer = None if isinstance(self._built, Generation) else Timer(lambda _: self._step(), [None] * 2)
        result = self._step()
        self._tokens = 1 if self._timer else result.shape[1] - self._built.inputs["input_ids"].shape[1]
        return result.double().cpu().numpy()

    def eager(self) -> Any:
        """The eager step's result, and the same in f32. A generation gives tokens, which have no error to measure."""
        if isinstance(self._built, Generation):
            return None
        torch.backends.cudnn.allow_tf32 = False
        results = [case.step()().double().cpu().numpy() for case in (self._built, build(self._case, torch.float32))]
        torch.cuda.empty_cache()
        torch.backends.cudnn.allow_tf32 = True
        return results

    def device_us(self) -> float | None:
        return self._timer and self._timer.read(3)

    def wall_us(self) -> float:
        """Of a step, or of one token of a generation."""
        steps = 5 if self._timer else 1
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            self._step()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e6 / steps / self._tokens

    def kernels(self) -> list[tuple[str, int, float]]:
        """Each kernel's launches and microseconds in one step, the costliest first."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            self._step()
            torch.cuda.synchronize()
        kernels = [(each.key[:70], each.count, round(each.device_time_total, 1)) for each in trace.key_averages()]
        return sorted((kernel for kernel in kernels if kernel[2]), key=lambda kernel: -kernel[2])

    def decisions(self) -> list[str]:
        return [str(each) for each in tiletune.decisions()]


def start(case: str, name: str, folder: Path, threads: int) -> Remote:
    own = folder / case / name
    settings = {"TORCHINDUCTOR_CACHE_DIR": own / "inductor", "TRITON_CACHE_DIR": own / "triton"}
    settings |= {"TILETUNE_HOME": own / "home"}
    return Remote(partial(Contender, case, name), {**settings, "TORCHINDUCTOR_COMPILE_THREADS": threads})
