"""The generated space: what is in it, what may win, and which calls a winner serves."""

import json
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tiletune
from search.workers.scratch import scratch_folder
from space.errors import InputError
from space.formats.schedule_file import read_schedules, write_schedules
from space.schedule import Schedule
from space.select import database
from tests.support import DEVICE, ON_GPU, ROOT, WHERE, saved
from tests.tiletune.adoption.library import grid, row_sums
from tests.tiletune.adoption.test_adopt import run
from tests.tiletune.decorator import samples
from tests.tiletune.decorator.samples import runs, vector
from tiletune.commands import optimize as optimize_module
from tiletune.commands.check import check
from tiletune.commands.explain import explain
from tiletune.decorator.measure.packing import Unportable
from tiletune.decorator.store import KernelStore
from tiletune.generated import worker_tasks
from tiletune.generated.capture import Capture
from tiletune.generated.launch import Launch
from tiletune.generated.loaded_call import LoadedCall, OutOfBounds, WrongResult
from tiletune.generated.measurer import make_task
from tiletune.generated.saved_call import SavedCall
from tiletune.optimize import stored
from tiletune.optimize.report_section import sections

PROGRAM = """
import os, torch
os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
from {0} import ops

x = 31337.0 + torch.arange(256, device="cuda" if torch.cuda.is_available() else "cpu")
for _ in range(5):
    assert torch.equal(ops.double(x), 2 * x)
ops.listed[ops.grid](x)
ops.counted[ops.grid](x - x - 1, 256)
"""


@triton.jit
def gather(out, x, indices, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + tl.load(indices + at)))


@triton.jit
def marking(out, marks, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at))
    tl.store(marks + tl.program_id(0), 1.0)


@triton.jit
def described(out, x, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    out.store([tl.program_id(0) * BLOCK], (x[0].load([tl.program_id(0) * BLOCK]) * x[1]).to(KIND))


@triton.jit
def recurrence(out, x, rows, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    for row in range(1, rows):
        tl.store(out + row * WIDTH + at, tl.load(out + (row - 1) * WIDTH + at) + tl.load(x + at))


def launch_of(jit, *args, grid=grid, hook=None, **kwargs):
    kernel = tiletune.autotune(None, [], check=kwargs.pop("check", True))(jit)
    return Launch(kernel, kernel.arguments(args, {"grid": grid, "warmup": False, **kwargs}), hook)


def loaded(launch, folder):
    Capture(launch).write(folder)
    return LoadedCall(SavedCall.read(folder), WHERE)


@pytest.mark.parametrize(
    ("n", "own_grid", "sizes"),
    [
        (256, grid, {8, 16, 32, 64, 128}),
        (96, grid, {8, 16, 32}),  # two blocks of 64 would cover more than three of 32
        (16, grid, None),  # one block is the row
        (256, (8,), None),
        (256, lambda meta: (8,), None),
    ],
)
def test_a_tile_varies_only_where_the_grid_follows_it_and_covers_no_more(n, own_grid, sizes):
    launch = launch_of(samples.double, vector(n), vector(n), n, 32, grid=own_grid, SPARE=4)
    assert {name: set(own) for name, own in launch.tiles.items()} == ({"BLOCK": sizes} if sizes else {})
    assert next(iter(launch.tunable.configs)) == launch.own
    assert {config["num_warps"] for config in launch.tunable.configs} == {1, 2, 4, 8, 16}


def test_a_kernel_that_reads_indices_keeps_its_tiles_and_is_checked_on_the_real_ones(tmp_path):
    indices = torch.arange(63, -1, -1, device=WHERE)
    launch = launch_of(gather, out := vector(), vector(), indices, 64, BLOCK=16)
    call = loaded(launch, tmp_path)
    assert not launch.tiles and torch.equal(out, vector()) and call.blank_output is None
    assert torch.equal(call.buffers.tensor(call.buffers.roles.outputs["out"]), vector().flip(0))


def test_a_tile_by_which_the_caller_sized_a_buffer_is_rejected(tmp_path):
    launch = launch_of(samples.partial_sums, vector(8), vector(128), 128, BLOCK=32)
    with pytest.raises(WrongResult, match="sums differs"):
        loaded(launch, tmp_path).check({**launch.own, "BLOCK": 16}, 1)
    launch = launch_of(marking, vector(128), vector(4), vector(128), 128, BLOCK=32)
    with pytest.raises(OutOfBounds):  # though all that lies inside the tensors is right
        loaded(launch, tmp_path).check({**launch.own, "BLOCK": 16}, 1)


def test_an_input_that_is_the_same_throughout_cannot_vouch_for_another_tile(tmp_path):
    inputs = 0 * vector(128) + 1, vector(128)
    flat, varied = (Capture(launch_of(samples.double, vector(128), x, 128, BLOCK=32)).write(tmp_path) for x in inputs)
    for calls, sizes in (([flat], 1), ([flat, varied], 5)):
        task = make_task(calls, 1, KernelStore("double", persist=False))
        assert len({config["BLOCK"] for config in task.op.configs}) == sizes


def test_hooks_descriptors_tuples_and_types_reach_the_worker(tmp_path):
    def hook(named):
        named["out"].block_shape = named["x"][0].block_shape = [named["BLOCK"]]

    out, x = (TensorDescriptor.from_tensor(vector(128), [4]) for _ in range(2))
    launch = launch_of(described, out, (x, 3.0), 128, tl.float32, hook=hook, BLOCK=32)
    (call := loaded(launch, tmp_path)).check({**launch.own, "BLOCK": 64}, 1)
    assert torch.equal(call.buffers.tensor(call.buffers.roles.outputs["out"]), 3 * vector(128))
    assert out.block_shape == [4]


def test_only_a_loop_that_loads_nothing_it_stores_is_pipelined():
    calls = (row_sums, vector(), x := vector()), (row_sums, x, x), (row_sums, x[16:], x), (recurrence, vector(), x)
    launches = (launch_of(*call, 4, WIDTH=16, grid=(1,)) for call in calls)
    stages = [{config.get("loop_stages") for config in launch.tunable.configs} for launch in launches]
    assert stages == [{0, 3, 4, 6}] * 2 + [{None}] * 2


def test_a_decision_shows_a_rewrite_as_a_diff(costs):
    costs[0] = lambda config: 100 - config["loop_stages"]
    tiletune.autotune([triton.Config({"WIDTH": 16})], [], generate=True, trials=12)(row_sums)[1,](
        out := vector(16), vector(), 4
    )
    assert torch.equal(out, vector().view(4, 16).sum(0))
    assert tiletune.decisions()[-1].reason.endswith(
        "\n- for row in range(rows):\n+ for row in tl.range(rows, num_stages=6):"
    )


@triton.jit
def packed(out, x, starts, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if starts is not None:
        at += tl.load(starts)
    tl.store(out + at, tl.load(x + at))


def test_a_load_from_an_argument_that_is_none_does_not_fix_the_tiles():
    given = None, torch.zeros(1, dtype=torch.int32, device=WHERE)
    assert [bool(launch_of(packed, vector(), vector(), each, 64, BLOCK=16).tiles) for each in given] == [True, False]


def test_what_cannot_be_checked_is_not_tried(tmp_path):
    with pytest.raises(Unportable, match="leaves out"):
        Capture(launch_of(samples.double, vector(), vector(), 64, BLOCK=16, check=False))
    with pytest.raises(Unportable, match="pointers from numbers"):
        Capture(launch_of(samples.double, vector().data_ptr(), vector(), 64, BLOCK=16))
    for value in (0, 1, float("nan")):
        launch = launch_of(samples.double, vector(), 0 * vector() + value, 64, BLOCK=16)
        assert loaded(launch, tmp_path).blank_output == "out"


def test_a_winner_is_right_twenty_times_gains_enough_and_serves_only_its_sizes(costs, monkeypatch, home):
    def flaky(call, launcher, *change):
        """The fastest tile is wrong in one of twenty launches."""
        launch(call, launcher, *change)
        launches.append(launcher.config == fastest)
        if launches[-1] and sum(launches) == worker_tasks.LAUNCHES:
            call.buffers.tensor(call.buffers.roles.outputs["out"])[0] += 1

    def called(n, sizes=(32,), key=(), **options):
        kernel = tiletune.autotune(samples.blocks(*sizes), key, **options)(samples.double)
        kernel[lambda meta: seen.append(meta["BLOCK"]) or grid(meta)](out := vector(n), vector(n), n)
        assert torch.equal(out, 2 * vector(n)) and kernel.best_config.kwargs == {"BLOCK": 32}
        return seen[-1]

    launch, launches, seen = LoadedCall._launch, [], []
    fastest = {"BLOCK": 64, "num_warps": 1, "num_stages": 3, "maxnreg": 0}
    monkeypatch.setattr(LoadedCall, "_launch", flaky)
    costs[0] = lambda config: 100 + config["num_warps"] / 2 - 50 * (config["BLOCK"] == 64)
    assert called(64) == 32 and called(64, generate=True) == 64
    decision = tiletune.decisions()[-1]
    assert decision.config == fastest | {"num_warps": 2} and "in place of the author's BLOCK=32" in decision.reason
    assert [each.status for each in runs()[-1].trials if each.config == fastest] == ["ok", "wrong"]
    assert all(each.features["programs"] == 64 / each.config["BLOCK"] for each in runs()[-1].trials)
    assert [called(n) for n in (64, 63, 128)] == [64, 32, 32]

    assert called(32, generate=True) == 32  # fewer warps gain 1.5%
    assert tiletune.decisions()[-1].config["num_warps"] == 4 and called(32, generate=True) and len(runs()) == 2

    pin = Schedule(samples.__name__ + ".double", DEVICE, {"n": 64}, {"BLOCK": 32}, None, "pinned")
    with monkeypatch.context() as patch:
        patch.setenv("TILETUNE_SCHEDULES", str(saved(home / "pins.json", pin)))
        assert called(64, sizes=(32, 16), key=["n"]) == 32

    file = home / "kernels/double.json"
    write_schedules(file, [replace(each, triton="2.0") for each in read_schedules(file)])
    assert called(64) == 32


def test_optimize_tunes_a_programs_kernels_and_keeps_no_inputs(package, costs, tmp_path, home, monkeypatch, capfd):
    (tmp_path / "train.py").write_text(PROGRAM.format(package.name))
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)
    run(optimize_module.optimize, "--trials", 60, "--json", "--", sys.executable, "train.py")
    result = json.loads(capfd.readouterr().out)
    rows = {row["op"].rpartition(".")[2]: row for row in result["operators"]}
    assert rows["plain"]["calls"] == 5 and rows["plain"]["before_us"] == 5 * (1e4 / 32 + 4)
    assert rows["plain"]["after_us"] < rows["plain"]["before_us"] / 3 and rows["listed"]["difference"] == 0
    assert rows["_counted"]["after_us"] == rows["_counted"]["before_us"] and "same value" in result["kernel_notes"][1]
    assert result["line"] == f'tiletune.adopt("{package.name}")' and sum(r["trials"] for r in result["results"]) <= 60
    value = (31337.0 + torch.arange(4)).numpy().tobytes()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and value in path.read_bytes()]
    assert "same value" in "".join(sections(list(stored.latest_summaries()))[0].itertext())
    with pytest.raises(InputError, match="not kept without --inputs"):
        run(optimize_module.optimize, "--resume")

    tiletune.adopt(package.name)
    ops, x = package.load(), vector(256)
    ops.listed[ops.grid](x)
    assert ops.last["BLOCK"] == 128 and torch.equal(ops.double(x), 4 * vector(256)) and ops.last["BLOCK"] == 128
    run(explain, "--op", "ops.plain", "--shape", "n=256", "--json")
    assert json.loads(capfd.readouterr().out)["config"] == tiletune.decisions()[-1].config and not ops.timed
    for call in (lambda: ops.double(x, seed=5), lambda: ops.double(x, num_warps=8), lambda: ops.double(x.double())):
        assert call() is not None and ops.last["BLOCK"] == 32
    ops.plain[8,](out := vector(256), x, 256, 0, BLOCK=32)  # the same launch, but for a grid that is fixed
    assert torch.equal(out, 2 * x)
    run(check, home / "kernels")
    package.edit("values * FACTOR", "values * FACTOR + 0")
    ops = package.load()
    assert ops.double(x) is not None and ops.last["BLOCK"] == 32


def test_recorded_inputs_are_kept_on_request_and_their_search_resumes(package, costs, tmp_path, monkeypatch, capfd):
    def interrupted(*arguments):
        if len(runs()[-1].trials) == 6:
            raise KeyboardInterrupt

    tiletune.adopt(package.name)
    ops = package.load()
    with tiletune.record(tmp_path / "list.json", inputs=tmp_path / "inputs"):
        for step in range(4):
            ops.double(step * vector(128))  # zeros at first
    assert [each["count"] for each in json.loads((tmp_path / "list.json").read_text())["kernels"]] == [4]
    with pytest.raises(InputError, match="not empty"), tiletune.record(tmp_path / "b.json", inputs=tmp_path / "inputs"):
        pass
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("search.display.Progress.add", interrupted)
        run(optimize_module.optimize, "--trials", 14, "--inputs", tmp_path / "inputs")
    capfd.readouterr()
    run(optimize_module.optimize, "--resume", "--json")
    (result,) = json.loads(capfd.readouterr().out)["results"]
    assert (result["resumed"], result["trials"]) == (6, 14) and result["config"]["BLOCK"] > 32
    database.changed()
    assert torch.equal(ops.double(vector(128)), 2 * vector(128)) and ops.last["BLOCK"] == result["config"]["BLOCK"]


@pytest.mark.skipif(ON_GPU, reason="it forks")
def test_inputs_are_removed_even_if_their_process_is_killed(tmp_path):
    if not (child := os.fork()):
        with scratch_folder() as folder:
            (tmp_path / "name").write_text(str(folder))
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    folder, deadline = Path((tmp_path / "name").read_text()), time.monotonic() + 30
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not folder.exists()


@pytest.mark.gpu
def test_on_a_gpu_a_poor_config_gives_way_to_a_generated_one():
    kernel = tiletune.autotune([triton.Config({"BLOCK": 32})], [], generate=True, trials=24)(samples.double)
    x = torch.randn(1 << 22, device=WHERE)
    kernel[grid](out := torch.empty_like(x), x, len(x))
    assert torch.equal(out, 2 * x) and tiletune.decisions()[-1].config["BLOCK"] > 32
    assert all(each.features["registers"] > 0 for each in runs()[-1].trials if each.time_us)
