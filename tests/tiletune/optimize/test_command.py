"""`tiletune optimize` on real programs. Meta tensors give them recorded shapes at no cost."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import click
import pytest

from space.errors import InputError, TiletuneError
from space.formats.schedule_file import read_schedules
from space.formats.workload_list import read_tasks
from tests.support import ROOT, command
from tiletune.commands import optimize as optimize_module
from tiletune.commands.optimize import optimize
from tiletune.optimize import stored
from tiletune.optimize.program import observed

SERVER = """
import multiprocessing, os, signal, sys, threading, time
import torch

def scan(length, times):
    for _ in range(times):
        torch.empty(length, device="meta").cumsum(0)

scan(1 << 22, 5)
for kind, times in ((threading.Thread, 3), (multiprocessing.get_context("fork").Process, 2)):
    (worker := kind(target=scan, args=(1 << 22, times))).start()
    worker.join()
scan(999, 1)
torch.full((7, 7), 31337.0) @ torch.eye(7)
print("serving", sys.argv[1:], sys.customized, flush=True)
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(60)
"""
ON_A_GPU = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(1024, 2048, bias=False), torch.nn.Softmax(-1)).cuda().bfloat16()
run = torch.compile(model) if sys.argv[1] == "compiled" else model
x = torch.randn(8, 1024, device="cuda", dtype=torch.bfloat16)
with torch.no_grad():
    for _ in range(30):
        out = run(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run(x)
for _ in range(20):
    graph.replay()
torch.testing.assert_close(replayed, out)
"""


def run(*arguments):
    with optimize.make_context("optimize", list(map(str, arguments))) as context:
        optimize.invoke(context)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(optimize_module, "gpu_present", lambda: False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def test_a_stopped_server_is_tuned_and_reported(tmp_path, home):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("import sys\nsys.customized = True")
    (tmp_path / "<b>serve.py").write_text(SERVER)
    program = sys.executable, "<b>serve.py", "--json", "$KEY; secret"
    options = "optimize", "--trials", 36, "--out", "s.json", "--json", "--"
    done = command(*options, *program, cwd=tmp_path, PYTHONPATH=tmp_path / "own")
    assert "serving ['--json', '$KEY; secret'] True" in done.stderr and "REPLAY" in done.stderr
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr
    result = json.loads(done.stdout)
    scans, products = result["operators"]
    assert (scans["calls"], scans["workloads"], scans["tasks"]) == (11, 2, 1)
    assert (products["op"], products["tasks"], products["before_us"]) == ("matmul", 0, None)
    (schedule,) = read_schedules(tmp_path / "s.json")
    assert (schedule.source, schedule.shape["length"], result["mode"]) == ("replayed", 1 << 22, "replay")
    assert scans["before_us"] == pytest.approx(10 * schedule.rival.time_us)
    assert scans["after_us"] <= scans["before_us"]
    assert (result["device_us"], result["untuned_workloads"]) == (None, 2) and "accelerate" in result["line"]
    assert read_tasks(tmp_path / result["workloads"])[0].calls == 10
    kept = "".join(path.read_text() for path in (home / "programs").rglob("*.*"))
    assert "31337" not in kept and "secret" not in kept and not (home / "schedules.json").exists()

    command("report", "--op", "scan", "--gpu", "H200", cwd=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;serve.py" in page and "<b>serve" not in page and "REPLAYED from runs" in page


def test_a_failed_launchers_workers_are_kept_and_no_file_is_lost(tmp_path):
    """The worker is a module, which a launcher without torch starts and Ctrl-C ends."""
    (tmp_path / "worker.py").write_text(
        "import tiletune, signal\nf = tiletune.cumsum\nimport torch\n"
        "f(torch.ones(50), 0), torch.ones(50).double().cumsum(0)\nsignal.raise_signal(signal.SIGINT)"
    )
    launcher = "import subprocess, sys; subprocess.run([sys.executable, '-m', 'worker']); sys.exit(3)"
    (out := tmp_path / "s.json").write_text(before := '{"format": 1, "schedules": []}')
    with pytest.raises(TiletuneError, match=r"exited with status 3\. To tune what it ran until then"):
        run("--out", out, "--", sys.executable, "-c", launcher)
    seen = observed(stored.last_folder([]))
    assert [(use.workload.op, use.ours, calls) for use, calls in seen.calls.items()] == [("scan", True, 1)]
    assert seen.refusals.total() == 1 and not seen.running
    with pytest.raises(InputError, match=r"none can be replayed:\n  scan .*length=50.*\n.*tune --workloads"):
        run("--resume")
    assert out.read_text() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the program"),
        (["--resume"], "nothing to resume"),
        (["--time", "soon", "true"], "positive duration"),
        (["--out", ".", "--", "touch", "ran"], "it is a folder"),
        (["--", "serve.py"], "cannot run 'serve.py'.* python serve.py"),
        (["--", "true; touch ran"], "no shell reads them"),
        (["--", "false"], "`false` exited with status 1. Nothing was tuned"),
        (["--", sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"], "ended by signal 9"),
        ([sys.executable, "-c", "pass"], "none of its processes imported torch"),
    ],
)
def test_bad_input_gets_a_message(arguments, message, tmp_path, home):
    with pytest.raises((TiletuneError, click.ClickException), match=message):
        run(*arguments)
    assert not (tmp_path / "ran").exists() and not list(home.glob("programs/*"))


@pytest.mark.gpu
def test_an_eager_and_a_compiled_program_are_measured_and_tuned(tmp_path):
    (tmp_path / "model.py").write_text(ON_A_GPU)

    def optimized(how):
        options = "optimize", "--trials", 4, "--json", "--", sys.executable, "model.py", how
        done = command(*options, cwd=tmp_path, gpu=True, TILETUNE_HOME=tmp_path / how)
        print(done.stderr)
        return json.loads(done.stdout)

    with ThreadPoolExecutor() as pool:
        eager, compiled = pool.map(optimized, ("eager", "compiled"))
    assert "torch.compile" in compiled["line"] and ("accelerate" in eager["line"] or eager["host_bound"])
    for result in (eager, compiled):
        (row,) = result["operators"]
        assert result["mode"] == "gpu" and result["untimed"] is None
        assert row["calls"] == 50 and row["before_us"] > 0 and row["after_us"] > 0 and row["difference"] < 0.02
        assert 0.1 < row["share"] < 0.95 and row["share"] + result["uncovered_share"] == pytest.approx(1)
        assert "softmax" in result["uncovered_kernels"][0]["name"].lower()
    assert (tmp_path / "eager/schedules.json").is_file()
