"""GGUF models under tiletune beside llama.cpp: tokens a second, memory, and the time to the first token.

python -m benchmarks.gguf_models [NAME ...] [--together N] [--tune SECONDS] [--no-products]

Without a GPU, only `tiny` is worth running, and its figures are not saved.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import raw
from benchmarks.gguf_models.files import FILES, write_file
from search.workers.gpu_lock import gpu_lock

STEPS = {"decode": (1, 128), "prompt": (512, 1)}  # the tokens of a step, and the steps
_TINY_STEPS = {"decode": (1, 3), "prompt": (4, 1)}
_PACKAGES = (*raw.GPU_PACKAGES, "transformers")
_RECORDED_ON = "NVIDIA H100 80GB HBM3"
_RECORDED = {  # llama-cpp-python 0.3.36 on files of these shapes, by the method of theirs.py
    "8b-q4_k_m": {"decode": 271, "prompt": 10092},
    "8b-q5_k_s": {"decode": 265, "prompt": 10075},
    "8b-q8_0": {"decode": 237, "prompt": 11708},
    "1b-q4_k_m": {"decode": 893, "prompt": 41641},
}
_PRODUCTS = [f"q4_k-{layer}-1,batch={2**at}" for layer in ("up", "down") for at in range(7, 12)]
_one_warm = threading.Lock()  # a third copy of every model might not fit the GPU

Keep = Callable[[str, Any], None]  # takes a part of one file's results


def output(module: str, *arguments: object, settings: dict[str, object]) -> Iterator[str]:
    """Its lines as they come. `settings` are added to its environment."""
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, cwd=raw.ROOT, stdout=subprocess.PIPE, text=True) as process:
        yield from process.stdout or ()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def contender(name: str, *arguments: object, settings: dict[str, object]) -> Iterator[Any]:
    lines = output(f"{__package__}.{name}", *arguments, settings=settings)
    return (json.loads(line) for line in lines if line.startswith("{"))


def measure(name: str, folder: Path, options: Any, keep: Keep) -> None:
    """Three processes run: a cold one that goes on to decode, a warm one with its caches, and one for the prompt."""
    file, steps = folder / "model.gguf", _TINY_STEPS if name == "tiny" else STEPS
    write_file(name, file)
    keep("file", {"mb": round(file.stat().st_size / 1e6), "together": options.together})
    if name in _RECORDED:
        keep("llama.cpp", _RECORDED[name] | {"recorded_on": _RECORDED_ON})

    def ours(part: str, *arguments: object) -> Iterator[Any]:
        """With the caches of that part, which start empty."""
        settings: dict[str, object] = {
            each: folder / part / each for each in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        }
        settings |= {"TILETUNE_HOME": folder / "home"} | ({"TORCHINDUCTOR_COMPILE_THREADS": 1} if at_once else {})
        return contender("ours", file, *arguments, settings=settings)

    def timed(part: str, *arguments: object) -> Iterator[Any]:
        tasks = ["--tasks", folder / f"{part}.json"] if options.tune else []
        return ours(part, "--step", *steps[part], *tasks, *arguments)

    def keep_all(label: str, lines: Iterator[Any]) -> None:
        known: dict[str, Any] = {}
        for line in lines:
            keep(label, known := known | line)

    def warm() -> None:
        with _one_warm:
            keep_all("warm", ours("decode", "--started", time.time()))

    def decode(pool: ThreadPoolExecutor) -> None:
        lines = timed("decode", "--started", time.time())
        keep("cold", next(lines))
        again = pool.submit(warm)
        keep_all("decode", lines)
        again.result()

    at_once = options.together > 1
    with ThreadPoolExecutor(2) as pool:
        prompt = pool.submit(keep_all, "prompt", timed("prompt"))
        if not at_once:  # it would take cores from the first token
            prompt.exception()
        decode(pool)
        prompt.result()
    for part in steps if options.tune else ():
        arguments = "--workloads", folder / f"{part}.json", "--time", f"{options.tune}s"
        sys.stderr.writelines(output("search.tune", *arguments, settings={"TILETUNE_HOME": folder / "home"}))
        keep_all(f"{part}, tuned", timed(part))
    if importlib.util.find_spec("llama_cpp"):
        arguments = file, "cuda" if options.gpu else "cpu", steps["prompt"][0], steps["decode"][1]
        with gpu_lock() if options.gpu else nullcontext():
            keep_all("llama.cpp", contender("theirs", *arguments, settings={}))


def products(folder: Path, options: Any, keep: Keep) -> None:
    shapes = _PRODUCTS if options.gpu else ["batch=2,n=16,k=256"]
    for line in contender("products", *shapes, settings={"TILETUNE_HOME": folder / "home"}):
        keep(*line.popitem())


def summary(name: str, results: dict[str, Any], gpu: str | None) -> list[str]:
    """Of as much as there is."""
    lines, theirs = [f"{name}, {results['file']['mb']:,} MB"], results.get("llama.cpp")
    if cold := results.get("cold"):
        warm = f", {results['warm']['first_token_s']} s warm" if "warm" in results else ""
        lines.append(f"  memory: {cold['memory']:.2f} times that. First token: {cold['first_token_s']} s cold{warm}")
    for label, ours in sorted(results.items()):
        if (part := label.partition(",")[0]) in STEPS:
            speed = ours["tokens_a_second"]
            line = f"  {label}: {speed:,.1f} tokens a second, after compiling for {ours['compile_s']} s"
            if ours["device_us"]:
                line += f". The GPU takes {ours['device_us']:,.0f} of a step's {ours['wall_us']:,.0f} µs"
            if theirs:
                origin = theirs.get("recorded_on")
                line += f". llama.cpp: {theirs[part]:,.1f}" + f" (recorded on an {origin})" * bool(origin)
                line += f", so ours is {speed / theirs[part]:.2f} times" * (origin in (None, gpu))
            lines.append(line)
    return lines


def main() -> None:
    parser = raw.parser(__doc__)
    parser.add_argument("files", nargs="*", metavar="NAME", help=f"tiny, or by default all of {', '.join(_RECORDED)}")
    parser.add_argument("--together", type=int, default=1, metavar="N", help="files at once. They are timed alone")
    parser.add_argument("--tune", type=int, default=0, metavar="SECONDS", help="for each step, which is timed again")
    parser.add_argument("--no-products", action="store_true", help="leave out quant_linear at large batches")
    options = parser.parse_args()
    if unknown := set(options.files) - FILES.keys():
        parser.error(f"there is no file {unknown.pop()}")
    if options.together < 1:
        parser.error("--together must be at least 1")
    options.gpu = gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    if not gpu and (options.files != ["tiny"] or options.tune):
        parser.error("there is no GPU. Only tiny runs without one, and without --tune")
    results = raw.earlier(options.out, "gguf", gpu)
    writing, began = threading.Lock(), time.monotonic()

    def keep(name: str, own: dict[str, Any], part: str, facts: Any) -> None:
        """At once, so that a run that is stopped leaves what it has."""
        with writing:
            own[part], results[name] = facts, own
            print(f"{time.monotonic() - began:4.0f} s  {name}, {part}: {facts}", file=sys.stderr, flush=True)
            if gpu:
                raw.write(options.out, "gguf", f"python -m {__package__}", gpu, results, _PACKAGES)

    def run(name: str) -> bool:
        """Whether it succeeded."""
        own: dict[str, Any] = {}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                job = partial(measure, name) if name in FILES else products
                job(Path(folder), options, partial(keep, name, own))
                return True
            except Exception:  # the other files are worth timing
                traceback.print_exc()
                return False
            finally:
                if "file" in own:
                    print("\n".join(summary(name, own, gpu)), flush=True)

    names = [*dict.fromkeys(options.files or _RECORDED), *["products"] * (not options.no_products)]
    with ThreadPoolExecutor(options.together + (options.together > 1)) as pool:
        succeeded = list(pool.map(run, names))
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    main()
