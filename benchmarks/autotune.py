"""`tiletune.autotune` beside `triton.autotune`, on a GPU, from cold caches.

    python -m benchmarks.autotune [--steps long,restart,picks]

Each step is a process with an empty Triton cache and an empty store, except that `restart` and `picks` take those of
`long`. All of them import torch first, together, and then run one at a time. A step's clock covers importing the
tuner and its first calls, and so every compile, import and worker that tuning needs.
"""

import argparse
import contextlib
import faulthandler
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import raw

KEYS = (4096, 4096), (8192, 1024), (1024, 16384), (512, 2048)
LIMITS_S = {
    "warm": 15,
    "lone": 15,
    "lone-triton": 10,
    "host": 20,
    "long": 35,
    "restart": 10,
    "picks": 35,
    "ten": 35,
    "ten-triton": 80,
    "long-triton": 120,
}


def say(**facts):
    print("figure", json.dumps(facts), flush=True)


def keep(**facts):
    """For the file of results only."""
    print("detail", json.dumps(facts), flush=True)


def outcome(kernel):
    """The pick and the trials of the last search, as places in the list, with the tuner's own times."""
    tried = [(kernels.LONG.index(config), 1e3 * times[0]) for config, times in kernel.configs_timings.items()]
    return kernels.LONG.index(kernel.best_config), tried


def first_call(tuner, jit, configs, args):
    """The kernel, and the seconds up to the end of its first launch."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    kernel = __import__(tuner).autotune(configs, key=["m", "n"])(jit)
    kernel[kernels.grid](*args)
    torch.cuda.synchronize()
    return kernel, round(time.perf_counter() - began, 2)


def account(tuner):
    return {"reason": sys.modules[tuner].decisions()[-1].reason.partition("µs. ")[2]} if tuner == "tiletune" else {}


def trials():
    from costmodel.runlog import find_logs, read_runs, user_runs

    return sum(len(run.trials) for run in read_runs(find_logs([user_runs()])))


def warm(_):
    """Reads the compilers from disk, or the first tuner to be timed would pay for that."""
    kernels.relu[kernels.grid](*kernels.arguments(kernels.relu, 16, 1024), **kernels.THREE[0].all_kwargs())


def lone(tuner):
    _, seconds = first_call(tuner, kernels.relu, kernels.THREE, kernels.arguments(kernels.relu, 2048, 2048))
    say(seconds=seconds, **account(tuner))


def ten(tuner):
    total = 0.0
    for jit, configs in kernels.TEN.items():
        _, seconds = first_call(tuner, jit, configs, kernels.arguments(jit, 2048, 2048))
        total += seconds
        say(kernel=jit.fn.__name__, configs=len(configs), took=seconds, **account(tuner))
    say(seconds=round(total, 2), cores=len(os.sched_getaffinity(0)))


def long(tuner):
    """Triton tunes only the first key: each later one would take it as many trials."""
    args = kernels.arguments(kernels.transpose, *KEYS[0])
    kernel, seconds = first_call(tuner, kernels.transpose, kernels.LONG, args)
    tried = len(kernel.configs_timings)
    say(seconds=seconds, configs=len(kernels.LONG), trials=tried, pick=str(kernel.best_config), **account(tuner))
    if tuner == "triton":
        return
    picks = [outcome(kernel)]
    for key in KEYS[1:]:
        args, before, began = kernels.arguments(kernels.transpose, *key), trials(), time.perf_counter()
        kernel[kernels.grid](*args)
        say(key=key, took=round(time.perf_counter() - began, 2), trials=trials() - before, **account(tuner))
        picks.append(outcome(kernel))
    Path(os.environ["TILETUNE_HOME"], "picks.json").write_text(json.dumps(picks))


def restart(tuner):
    before = trials()
    calls = [first_call(tuner, kernels.transpose, kernels.LONG, kernels.arguments(kernels.transpose, *k)) for k in KEYS]
    say(trials=trials() - before, took=[seconds for _, seconds in calls])


def judged(config, args, rep):
    """Microseconds by Triton's own timer. The binary is launched directly, or a slow host's time would count."""
    jit = kernels.transpose
    named = dict(zip(jit.arg_names, args, strict=False)) | config.kwargs
    binary = jit[kernels.grid](*args, **config.all_kwargs())
    launch = partial(binary[(*kernels.grid(named), 1, 1)], *(named[name] for name in jit.arg_names))
    return 1e3 * triton.testing.do_bench(launch, warmup=0, rep=rep, return_mode="median")


def in_rounds(numbers, args, rounds):
    readings = {at: [] for at in numbers}
    for turn in range(rounds):
        for at in reversed(readings) if turn % 2 else readings:
            readings[at].append(judged(kernels.LONG[at], args, 6))
    return {at: statistics.median(each) for at, each in readings.items()}


def picks(tuner):
    """Every config briefly, the fastest twelve and the pick in alternating rounds, then their winner and the pick.

    The least of several noisy times is too low, so `loss` is from the last step, and `loss_to_least` from the second.
    """
    searches, configs = json.loads(Path(os.environ["TILETUNE_HOME"], "picks.json").read_text()), kernels.LONG
    keep(configs=[config.all_kwargs() for config in configs])
    for key, (pick, tried) in zip(KEYS, searches, strict=True):
        args = kernels.arguments(kernels.transpose, *key)
        if key == KEYS[0]:
            __import__(tuner).autotune(configs, key=[])(kernels.transpose).warmup(*args, grid=(1,))
        brief = [judged(config, args, 3) for config in configs]
        finalists = in_rounds([*sorted(range(len(configs)), key=brief.__getitem__)[:12], pick], args, 5)
        best = min(finalists, key=finalists.get)
        final = in_rounds([best, pick], args, 10)
        say(
            key=key,
            pick_us=round(final[pick], 2),
            best_us=round(final[best], 2),
            loss=f"{final[pick] / final[best] - 1:.1%}",
            loss_to_least=f"{finalists[pick] / finalists[best] - 1:.1%}",
            best_was_tried=best in dict(tried),
        )
        keep(key=key, pick=pick, best=best, every_us=brief, finalists_us=[*finalists.items()], tuners_us=tried)


def host(tuner):
    out, x, *sizes = kernels.arguments(kernels.relu, 16, 1024)
    quick = partial(triton.testing.do_bench, warmup=0, rep=1)
    for jit, tensors in (kernels.relu, [out, x]), (kernels.add_eleven, [out, *(x.clone() for _ in range(11))]):
        tuners, args = (tuner, "triton"), (*tensors, *sizes)
        tuned = {name: __import__(name).autotune(kernels.THREE, ["m", "n"], do_bench=quick)(jit) for name in tuners}
        readings = {name: [] for name in tuned}
        for _ in range(41):
            for name, kernel in tuned.items():
                began = time.perf_counter()
                for _ in range(100):
                    kernel[kernels.grid](*args)
                readings[name].append((time.perf_counter() - began) * 1e4)
                torch.cuda.synchronize()
        times = {f"{name}_us": round(statistics.median(each[1:]), 2) for name, each in readings.items()}
        say(tensors=len(tensors), **times)


def serve(step):
    global kernels, torch, triton
    name, _, tuner = step.partition("-")
    if name == "ten":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:4])
    import autotune_kernels as kernels
    import torch
    import triton

    logging.basicConfig()
    torch.zeros(1, device="cuda")
    print(torch.cuda.get_device_name(), flush=True)
    if limit_s := sys.stdin.readline():
        faulthandler.dump_traceback_later(float(limit_s), exit=True)  # it also shows where the step was
        globals()[name](tuner or "tiletune")
        print("done", flush=True)


def start(step, folder):
    own = Path(folder, "long" if step in ("restart", "picks") else step)
    paths = os.pathsep.join(filter(None, [str(raw.ROOT), os.environ.get("PYTHONPATH")]))
    places = {"TRITON_CACHE_DIR": str(own / "triton"), "TILETUNE_HOME": str(own / "home"), "PYTHONPATH": paths}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, __file__, "--serve", step], env=os.environ | places, **pipes)


def run(step, process, limit_s):
    """The step's figures, each printed as it comes."""
    figures = []
    with contextlib.suppress(BrokenPipeError):
        print(limit_s, file=process.stdin, flush=True)
    for line in process.stdout:
        if line == "done\n":
            return figures
        kind, _, facts = line.partition(" ")
        if kind in ("figure", "detail"):
            figures.append(json.loads(facts))
        if kind != "detail":
            print(f"{step:12}{line.removeprefix('figure ')}", end="", flush=True)
    print(f"{step:12}FAILED, or not done within {limit_s:.0f} s", flush=True)
    return [*figures, {"failed": True}]


def compare(name, results):
    seconds = [
        each["seconds"] for step in (name, f"{name}-triton") for each in results.get(step, ()) if "seconds" in each
    ]
    if len(seconds) == 2:
        ours, theirs = seconds
        print(f"==> {name}: {ours} s against Triton's {theirs} s: {theirs / ours:.2f} times as fast", flush=True)


def main():
    parser = raw.parser(__doc__)
    parser.add_argument("--steps", default=",".join(LIMITS_S), help="the others keep their results (default: all)")
    parser.add_argument("--seconds", type=float, default=300, help="for all steps together (default: %(default)s)")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    steps, deadline, results = options.steps.split(","), time.monotonic() + options.seconds, {}
    if set(steps) - LIMITS_S.keys() or ({"restart", "picks"} & set(steps) and "long" not in steps):
        parser.error(f"the steps are {', '.join(LIMITS_S)}. restart and picks need long.")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        processes = {step: stack.enter_context(start(step, folder)) for step in LIMITS_S if step in steps}
        if not all(machine := [process.stdout.readline() for process in processes.values()]):
            sys.exit("This benchmark needs a GPU.")
        print(f"{machine[0].strip()}, {len(os.sched_getaffinity(0))} cores", flush=True)
        for step, process in processes.items():
            if (left := deadline - time.monotonic()) < 2:
                print(f"{step:12}NOT RUN: no time is left", flush=True)
                continue
            results[step] = run(step, process, min(LIMITS_S[step], left))
            process.wait()
            compare(step.partition("-")[0], results)
            gpu = machine[0].strip()
            earlier = raw.earlier(options.out, "autotune", gpu)
            raw.write(options.out, "autotune", "python -m benchmarks.autotune", gpu, earlier | results)
    failed = len(results) < len(processes) or any("failed" in each for step in results.values() for each in step)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
