"""Times `load_gguf` and `Decoder` in a new process. It prints a line of JSON whenever it knows more.

python -m benchmarks.gguf_models.ours FILE [--started TIME] [--step TOKENS STEPS] [--tasks FILE]
"""

import argparse
import importlib
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

import tiletune
from benchmarks.gguf_models.method import ROUNDS, WARM_UPS, tokens_a_second
from search.workers.gpu_lock import gpu_lock
from space.compat.observing import around_autotuning

ON_GPU = torch.cuda.is_available()


class Clock:
    """It stands still while this process waits for the GPU's lock."""

    def __init__(self) -> None:
        self._waited_s = 0.0

    def now(self) -> float:
        return time.time() - self._waited_s

    @contextmanager
    def locked(self, shared: bool = False) -> Iterator[None]:
        key, began = None if ON_GPU else "gguf-models-cpu", time.time()
        with gpu_lock(key, shared=shared):
            self._waited_s += time.time() - began
            yield
            wait()


def wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def first_token(model: Any, size: int, clock: Clock, started: float) -> dict[str, Any]:
    """The memory over the file's size, and the time until `generate` has answered 16 tokens with one."""
    facts = {"memory": round((torch.cuda.memory_allocated() if ON_GPU else model.get_memory_footprint()) / size, 3)}
    facts["memory_while_loading"] = round(torch.cuda.max_memory_allocated() / size, 3) if ON_GPU else None
    tokens = torch.arange(16, device=model.device)[None]
    model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=1, pad_token_id=0).tolist()
    return facts | {"first_token_s": round(clock.now() - started, 1)}


def device_us(decoder: Any, tokens: torch.Tensor, steps: int) -> float:
    """Of one step, when the host is ahead. The first round is not read, since the host starts level."""
    marks = [[torch.cuda.Event(enable_timing=True) for _ in "se"] for _ in range(1 + ROUNDS // 2)]
    for start, end in marks:
        decoder.reset()
        start.record()
        for _ in range(steps):
            decoder(tokens)
        end.record()
    wait()
    return round(statistics.median(start.elapsed_time(end) for start, end in marks[1:]) * 1e3 / steps, 1)


def timed(model: Any, clock: Clock, length: int, steps: int) -> Iterator[dict[str, Any]]:
    """The times of steps of `length` tokens, and then their error."""
    around_autotuning(importlib.import_module("torch._inductor.runtime.benchmarking"), clock.locked)
    began, decoder = clock.now(), tiletune.Decoder(model, length * steps, compiled=[length])
    facts = {"compile_s": round(clock.now() - began, 1)}
    tokens = torch.arange(1, 1 + length * steps).view(steps, length) % model.config.vocab_size
    first = tokens[0]  # on the host, as llama.cpp gets them
    with clock.locked():
        for _ in range(WARM_UPS):
            decoder.reset()
            decoder(first)
        speed = tokens_a_second(
            lambda: (decoder(first), wait()), lambda: (decoder.reset(), wait()), steps, length * steps
        )
        facts |= {"tokens_a_second": speed, "wall_us": round(length * 1e6 / speed, 1)}
        facts["device_us"] = device_us(decoder, first.to(model.device), steps) if ON_GPU else None
    yield facts
    decoder.reset()
    logits = [decoder(each) for each in tokens[:16]][-1].float()  # 16 is also the length of `first_token`'s prompt
    expected = model(tokens[:16].view(1, -1).to(model.device), logits_to_keep=1).logits[0, -1].float()
    yield {"error_against_eager": float((logits - expected).norm() / expected.norm())}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--started", type=float, help="when the process was. With it, the first token is timed")
    parser.add_argument("--step", type=int, nargs=2, metavar=("TOKENS", "STEPS"))
    parser.add_argument("--tasks", type=Path, help="gets the workloads of that step")
    options, clock = parser.parse_args(), Clock()
    load = tiletune.load_gguf
    importlib.import_module("transformers.models.llama.modeling_llama")  # which needs no lock
    with clock.locked(shared=True):
        model = load(options.file)
        torch.cuda.empty_cache()  # for the other processes
    if options.started:
        print(json.dumps(first_token(model, options.file.stat().st_size, clock, options.started)), flush=True)
    if options.step:
        results = timed(model, clock, *options.step)
        with tiletune.record(options.tasks) if options.tasks else nullcontext():
            print(json.dumps(next(results)), flush=True)
        print(json.dumps(next(results)), flush=True)


if __name__ == "__main__":
    main()
