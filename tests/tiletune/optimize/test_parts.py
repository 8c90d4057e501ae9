"""The steps between watching a program and its summary. All times here are invented."""

import contextlib
import importlib
import inspect
import json
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch

import tiletune
from search.measure.gpu import Gpu
from space.compat.observing import AUTOTUNERS, KernelRun, around_autotuning, before_inductor_times, in_place_of_inductor
from space.device import device_named
from space.formats.workload_list import read_tasks
from space.registry import find_operator
from space.schedule import Schedule
from space.select.database import Database, File
from space.select.resolver import Resolver
from space.task import make_workload
from space.terminal import Terminal
from tests.support import ON_GPU, WHERE
from tiletune.commands import optimize as command
from tiletune.dispatch import recording
from tiletune.optimize import observer, stored
from tiletune.optimize.coverage import find_coverage, rough_us
from tiletune.optimize.device_time import DeviceTime, Span
from tiletune.optimize.groups import make_groups
from tiletune.optimize.observation import CAPTURED, COMPILED, Observation, Use, write_observation
from tiletune.optimize.observer import Observer
from tiletune.optimize.program import observed

MATMUL, SCAN = find_operator("matmul"), find_operator("scan")
ADD = (
    "void at::native::vectorized_elementwise_kernel<8, at::native::CUDAFunctor_add<c10::BFloat16>, "
    "std::array<char*, 3ul> >(int, at::native::CUDAFunctor_add<c10::BFloat16>, std::array<char*, 3ul>)"
)


def product(m, how="eager", **shape):
    return Use(make_workload(MATMUL, {"m": m, "n": 3000, "k": 2048, **shape}), how)


def test_nearby_lengths_share_a_task_whose_schedule_then_serves_them():
    seen = Observation(Counter({product(m): 16 for m in range(1, 513)}))
    groups, device = make_groups(seen, find_coverage(seen), 100), device_named("H200")
    assert len(groups) <= 13 and sum(len(group.uses) for group in groups) >= 508
    work = sum(group.task.calls * rough_us(group.task.workload) for group in groups)
    assert work == pytest.approx(sum(16 * rough_us(use.workload) for use in seen.calls), rel=0.01)
    workloads = [group.task.workload for group in groups]
    tuned = [Schedule("matmul", device, w.shape, MATMUL.default(w, device), 9.0, "measured") for w in workloads]
    database = Database(MATMUL, [File("tuned.json", tuple(tuned), ())])
    for use in (use for group in groups for use in (*group.uses[::25], group.uses[-1])):
        decision = Resolver(database, use.workload.shape, device).resolve(lambda _: None)
        assert decision.file == "tuned.json" and decision.config and (decision.distance or 0) <= 0.5


def test_the_costliest_shapes_come_first_and_are_tuned_exactly():
    times = {product(100): 30.0, product(101): 60.0, product(100, dtype="bf16"): 9.0, product(4000): 0.01}
    seen = Observation(Counter(dict.fromkeys(times, 1)), times)
    found = [group.task.workload for group in make_groups(seen, find_coverage(seen), 9)]
    assert found == [use.workload for use in (product(101), product(100), product(100, dtype="bf16"))]
    assert len(make_groups(seen, find_coverage(seen), 2)) == 2
    lengths = Observation(Counter({product(m): 1 for m in range(100, 108)}))
    assert [len(group.uses) for group in make_groups(lengths, find_coverage(lengths), 9)] == [8]


def test_a_kernel_goes_to_the_call_that_launched_it():
    timed = DeviceTime()
    spans = [Span(30, 90, None), Span(10, 20, "call"), Span(40, 50, "inside an autotuner")]
    timed.divide([KernelRun("k", 1.0, at) for at in (5, 10, 19, 25, 45, 60, 95, None)], spans)
    assert (timed.by_owner, timed.by_name) == ({"call": 2.0}, {"k": 4.0})


def test_an_autotuners_trials_are_not_the_programs(monkeypatch):
    for name, (owner, methods) in AUTOTUNERS.items():
        owner, entered = getattr(module := importlib.import_module(name), owner), []
        for method in methods:
            assert callable(getattr(owner, method))
            monkeypatch.setattr(owner, method, lambda inside=entered: len(inside))
        around_autotuning(module, lambda entered=entered: contextlib.nullcontext(entered.append(1)))
        assert [getattr(owner, method)() for method in methods] == [1, 2][: len(methods)]


def test_compiled_calls_share_the_kernels_of_their_kind():
    kernels = {"nvjet_tst_64x8_64x16_4x1_v_bz_TNT": 50.0, "triton_red_fused_mm_3": 10.0, ADD: 25.0}
    kernels |= {"sm90_xmma_fprop_implicit_gemm_bf16": 8.0, "triton_poi_fused_addmm_gelu_1": 2.0, "flash_fwd": 5.0}
    calls = Counter({product(1, COMPILED): 2, product(1, CAPTURED): 1})
    coverage = find_coverage(Observation(calls, {}, kernels))
    assert list(coverage.measured_us.values()) == pytest.approx([40, 20]) and coverage.by_name
    assert sum(coverage.uncovered_us.values()) == 40
    assert coverage.uncovered_us["vectorized_elementwise_kernel CUDAFunctor_add"] == 25
    eager = find_coverage(Observation(Counter({product(1): 1}), {product(1): 7.0}, kernels))
    assert sum(eager.uncovered_us.values()) == 100 and not eager.by_name  # those products were a backward pass's


def test_a_captured_call_counts_at_each_replay(tmp_path):
    watcher, graph = Observer(tmp_path, gpu_only=False), torch.nn.Identity()
    with watcher.watching():
        watcher.begin_capture(graph)
        torch.ones(9).cumsum(0)
        watcher.end_capture()
    watcher.stop_timing()
    for _ in range(3):
        watcher.note_replay(graph)
    watcher.end()
    assert [(use.how, calls) for use, calls in observed(tmp_path).calls.items()] == [(CAPTURED, 3)]


def test_a_modules_call_is_told_from_a_functions(tmp_path):
    watcher, layer = Observer(tmp_path, gpu_only=False), torch.nn.MaxPool2d(2)
    watcher.stop_timing()
    with watcher.watching():
        torch.nn.functional.max_pool2d(layer(torch.ones(1, 1, 8, 8)), 2)
    watcher.end()
    assert [(use.workload.shape["width"], use.in_module) for use in observed(tmp_path).calls] == [(8, True), (4, False)]


def test_recording_hears_compiled_graphs_and_compiles_nothing_again(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (recording.note_compiled([("scan", {"length": 9})]), graph(*args))[1]

    torch.compiler.reset()
    function, x = torch.compile(lambda x: x.cumsum(0), backend=backend, fullgraph=True), torch.rand(9)
    expected = function(x)
    with tiletune.record(tmp_path / "w.json"):
        assert recording.is_recording() and torch.equal(function(x), expected)
        function(x), x[:5].cumsum(0)
    assert len(graphs) == 1 and not recording.is_recording()
    assert [(task.workload.shape["length"], task.calls) for task in read_tasks(tmp_path / "w.json")] == [(9, 2), (5, 1)]


def test_a_measured_program_gets_its_shares_and_the_difference_in_results(tmp_path, home, monkeypatch, capsys):
    monkeypatch.setattr(command, "Gpu", partial(Gpu, interpret=not ON_GPU))
    use = Use(make_workload(SCAN, {"rows": 2, "length": 300}))
    seen = Observation(Counter({use: 4, use._replace(ours=True): 1}), {use: 30.0}, {"<i>norm": 10.0}, gpu="Card")
    write_observation(tmp_path / "process-1.json", replace(seen, accelerated=True))
    command._tune(stored.Request("python a.py", None, 2, None), tmp_path, tmp_path, True, False, Terminal(as_json=True))
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    (row,), (won,) = result["operators"], result["results"]
    assert (row["share"], result["uncovered_share"], result["line"]) == (0.75, 0.25, None)
    assert 0 <= row["difference"] < 1e-5 and row["before_us"] > 4 * won["rival"]["time_us"]
    assert "does not cover 25% of it. The costliest kernels: <i>norm (25%)" in printed.err
    assert (home / "schedules.json").is_file()


@pytest.mark.parametrize("broken", [False, True])
def test_the_default_backend_gives_tasks_and_keeps_inductors_kernels(tmp_path, monkeypatch, broken):
    """Inductor makes no kernel for a lone product, so this needs no C++ compiler."""
    watcher, inductor = Observer(tmp_path, gpu_only=False), torch._TorchCompileInductorWrapper
    monkeypatch.setattr(inductor, "__call__", inductor.__call__)
    monkeypatch.setattr(recording, "in_all_threads", [watcher.note_graph])
    in_place_of_inductor(None if broken else observer._compile_unchanged)
    watcher.stop_timing()
    torch.compiler.reset()
    layer, x = torch.nn.Linear(64, 32, bias=False, device=WHERE), torch.rand(4, 64, device=WHERE)
    with torch.no_grad():
        compiled, expected = torch.compile(layer, fullgraph=True), layer(x)
        assert all(torch.equal(compiled(x), expected) for _ in range(3))
    watcher.end()
    found = [(use.how, use.ours, calls) for use, calls in observed(tmp_path).calls.items()]
    assert found == ([] if broken else [(COMPILED, False, 3)])
    assert not any(decision.config for decision in tiletune.decisions())


def test_a_step_runs_before_each_series_that_inductor_times(monkeypatch):
    from torch._inductor.runtime.benchmarking import InductorBenchmarker

    assert "self.get_event_pairs(" in inspect.getsource(InductorBenchmarker)
    monkeypatch.setattr(InductorBenchmarker, "get_event_pairs", InductorBenchmarker.get_event_pairs)
    steps = []
    before_inductor_times(lambda: steps.append(1))
    assert InductorBenchmarker().get_event_pairs(0) == [] and steps == [1]
