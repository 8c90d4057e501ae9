"""Faults that other tuners have had."""

import math
from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import tiletune
from tests.support import DEVICE, ON_GPU, WHERE, saved
from tests.tiletune.decorator import samples
from tests.tiletune.decorator.samples import Doubler, blocks, grid, runs, statuses, vector
from tiletune.decorator.measure import builder, in_worker

also_on_gpu = pytest.mark.gpu if ON_GPU else lambda test: test  # so that `-m gpu` takes it
both_ways = pytest.mark.parametrize("isolate", [False, True], ids=["here", "isolated"])


def with_faults(*faults, right=3):
    return [*blocks(16, 32, 64)[:right], *(triton.Config({"BLOCK": 128, "FAULT": fault}) for fault in faults)]


@also_on_gpu
@both_ways
def test_what_is_updated_in_place_ends_as_after_one_launch(isolate):
    total, x = vector(1), vector()
    tiletune.autotune(blocks(), ["n"], isolate=isolate)(samples.accumulate)[grid](total, x, 64)
    assert total == 1 + vector().sum() and torch.equal(x, vector() + 1)
    assert set(statuses("BLOCK").values()) == {"ok"}


@pytest.mark.parametrize("fault", [samples.WRONG, samples.IDLE, samples.PARTIAL], ids=["wrong", "idle", "partial"])
@pytest.mark.parametrize("reference", [None, lambda args: {"out": 2 * args["x"]}], ids=["vote", "reference"])
def test_the_fastest_candidate_is_wrong_and_the_buffer_holds_the_right_result(fault, reference, caplog):
    decision = Doubler(with_faults(fault), reference=reference)(out=2 * vector())
    assert decision.config["BLOCK"] == 64 and statuses("FAULT")[fault] == "wrong"
    assert "1 rejected as wrong" in decision.reason and f"FAULT={fault}" in caplog.text


@also_on_gpu
def test_a_reference_outvotes_a_wrong_majority_in_a_worker():
    configs = [triton.Config({"BLOCK": 64, "FAULT": samples.WRONG}, num_warps=warps) for warps in (1, 2)]
    Doubler([*configs, *blocks(16)], timed=False, isolate=True, reference=lambda args: 2 * args["x"])()
    assert statuses("FAULT") == {None: "ok", samples.WRONG: "wrong"}


@pytest.mark.parametrize("fault", [samples.IDLE, samples.PARTIAL], ids=["idle", "partial"])
def test_writing_too_little_loses_without_a_majority(fault):
    assert Doubler(with_faults(fault, right=1))().config["BLOCK"] == 16


@pytest.mark.parametrize("check", [0.01, False, lambda result, expected: result.shape == expected.shape])
def test_the_check_of_an_argument_can_be_set(check):
    doubler = Doubler(with_faults(samples.WRONG), check={"out": check})
    doubler.kernel[doubler.clock.grid](vector(), vector(), 64)
    assert doubler.kernel.best_config.kwargs["FAULT"] == samples.WRONG


@pytest.mark.parametrize("reference", [None, lambda args: torch.cat([2 * args["x"], args["out"][64:]])])
def test_poison_never_reaches_what_the_kernel_leaves_alone(reference):
    out, doubler = vector(80), Doubler(reference=reference)
    doubler.kernel[doubler.clock.grid](out, vector(), 64)
    assert torch.equal(out, torch.cat([2 * vector(), vector(80)[64:]])) and set(statuses("BLOCK").values()) == {"ok"}


@also_on_gpu
def test_a_candidate_that_reads_outside_spins_or_does_not_compile_costs_one_trial(monkeypatch):
    for name in ("LEAST_LIMIT_S", "_FIRST_LIMIT_S"):
        monkeypatch.setattr(in_worker, name, 5.0 if ON_GPU else 2.0)
    monkeypatch.setattr(in_worker, "_PATIENCE", 0)
    faults = samples.OUTSIDE, samples.SPINS, samples.REFUSED, samples.WRONG
    decision = Doubler(with_faults(*faults), timed=False, isolate=True)()  # which also launches here, afterwards
    assert [statuses("FAULT")[fault] for fault in faults] == [
        "crash",
        "timeout",
        "compile_error" if ON_GPU else "crash",
        "wrong",
    ]
    assert "in a worker process" in decision.reason and "no such instruction" in str(runs()[0].trials)


def test_partial_sums_are_tuned_and_named(caplog):
    kernel, sums = tiletune.autotune(blocks(), ["n"])(samples.partial_sums), torch.empty(4, device=WHERE)
    kernel[grid](sums, vector(), 64)
    assert sums[: 64 // kernel.best_config.kwargs["BLOCK"]].sum() == vector().sum()
    assert "sums could not be checked" in caplog.text and set(statuses("BLOCK").values()) == {"ok"}


def test_a_hook_still_runs_when_its_config_comes_from_disk():
    calls = []
    Doubler(blocks(pre_hook=lambda args: None))()
    restarted = Doubler(blocks(pre_hook=lambda args: calls.append(args["BLOCK"])))
    restarted()
    calls.clear()
    assert [restarted().source for _ in range(2)] == ["tuned"] * 2
    assert (calls, restarted.clock.timed) == ([64, 64], [])


def test_a_key_without_the_length_is_flagged_at_another_size_also_after_a_restart(caplog):
    first = Doubler(key=[])
    assert "very different size" not in first(4).reason + first(8).reason + caplog.text
    for doubler in (first, Doubler(key=[])):
        assert "tuned when out had 4 elements" in doubler(512).reason
    assert caplog.text.count("very different size") == 2


def test_every_candidate_fails(home):
    configs = [triton.Config({"BLOCK": size, "FAULT": samples.REFUSED}) for size in (16, 32)]
    with pytest.raises(tiletune.TiletuneError, match=r"commonest causes: 2 x .*no such instruction"):
        Doubler(configs)()
    assert runs()[0].verdict is None and not list(home.glob("kernels/*.json"))


def test_twelve_configs_and_fifty_trials_make_twelve_measurements():
    Doubler({"BLOCK": [16, 32, 64], "num_warps": [1, 2, 4, 8]}, trials=50)()
    configs = [str(trial.config) for trial in runs()[0].trials]
    assert len(configs) == len(set(configs)) == 12


def test_the_winner_comes_from_alternating_rounds_when_clocks_fall():
    doubler = Doubler(cost=lambda meta: (1.05 if meta["BLOCK"] < 64 else 1) * (1.2 if doubler.clock.timed[1:] else 1))
    assert doubler().config["BLOCK"] == 64
    first, second = doubler.clock.timed[3:6], doubler.clock.timed[6:9]
    assert sorted(first) == [16, 32, 64] and second == first[::-1]


def bowl(meta):
    return 1 + abs(math.log2(meta["BLOCK"] / 128)) / 4 + abs(meta["SPARE"] - 5) / 20


@pytest.mark.skipif(ON_GPU, reason="its times are made up, and it would compile for a minute")
def test_a_long_list_is_searched_once_and_later_keys_take_fifteen_trials():
    knobs, picks = {"BLOCK": [32, 64, 128, 256, 512], "SPARE": range(24)}, []
    for n, options in [(32, {}), (64, {}), (32, {"cache_results": False})]:
        picks.append(bowl(Doubler(knobs, cost=bowl, **options)(n).config))
    assert picks == [1, 1, 1] and [len(run.trials) for run in runs()] == [60, 15]


@pytest.mark.skipif(ON_GPU, reason="its times are made up, and it would compile for a minute")
def test_a_later_key_walks_away_from_the_first_ones_winner():
    knobs = {"BLOCK": [32, 64, 128, 256, 512], "SPARE": range(12)}

    def cost(block, spare):
        return lambda meta: 1 + abs(meta["BLOCK"].bit_length() - block.bit_length()) + abs(meta["SPARE"] - spare) / 9

    assert Doubler(knobs, cost=cost(512, 5))(64).config["BLOCK"] == 512
    assert Doubler(knobs, cost=cost(64, 5))(32).config["BLOCK"] <= 128
    tried = [trial.config["BLOCK"] for trial in runs()[-1].trials]
    assert len(tried) == 15 and tried[0] == 512 and min(tried) <= 64 and runs()[-1].strategy == "later-key"


@pytest.mark.skipif(ON_GPU, reason="its times are made up, and it would compile for a minute")
def test_a_search_that_dwells_on_fast_wrong_configs_does_not_elect_them():
    knobs = {"BLOCK": [32], "SPARE": range(48)}
    listed = [triton.Config({"BLOCK": 64, "SPARE": n, "FAULT": samples.WRONG}) for n in range(22)]
    decision = Doubler([*Doubler(knobs).kernel.configs, *listed], trials=40)()
    assert decision.config["BLOCK"] == 32 and "rejected as wrong" in decision.reason


def test_a_long_list_runs_in_a_worker_within_its_budget():
    doubler = Doubler({"BLOCK": [64], "SPARE": range(50)}, timed=False, trials=4)
    assert "4 trials of 50 configs" in doubler().reason and "in a worker process" in doubler().reason
    assert len(Doubler({"BLOCK": [64], "SPARE": range(40)}, seconds=1e-3)(16).schedule.others) < 39


@triton.jit
def product(out, x, n, BLOCK: tl.constexpr, DEPTH: tl.constexpr = 16):
    rows, inner = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, n, DEPTH):
        tile = x + rows[:, None] * n + start + inner[None, :]
        total += tl.dot(tl.load(tile), tl.trans(tl.load(tile + n * n)))
    tl.store(out + rows, tl.sum(tl.where(rows[:, None] == rows[None, :], total, 0.0), 1))


TOO_BIG = triton.Config({"BLOCK": 128, "DEPTH": 256}, num_stages=5, num_warps=8)


@pytest.mark.gpu
@both_ways
def test_too_much_shared_memory_costs_one_trial(isolate):
    x, out = torch.randn(2, 512, 512, device=WHERE).half(), vector(512)
    tiletune.autotune([TOO_BIG, *blocks(16, 64)], ["n"], isolate=isolate)(product)[grid](out, x, 512)
    assert statuses("BLOCK") == {128: "resources", 16: "ok", 64: "ok"}
    torch.testing.assert_close(out, (x[0].float() * x[1].float()).sum(1), atol=0.05, rtol=0)


@pytest.mark.gpu
def test_a_stored_config_that_does_not_fit_is_skipped(tmp_path, monkeypatch):
    kernel = tiletune.autotune([TOO_BIG, *blocks(16)], ["n"])(product)
    schedule = samples.stored(kernel, TOO_BIG, n=512)
    tiletune.load(saved(tmp_path / "s.json", schedule))
    monkeypatch.setenv("TILETUNE_MODE", "lookup")
    kernel[grid](vector(512), torch.randn(2, 512, 512, device=WHERE).half(), 512)
    assert kernel.best_config.kwargs == {"BLOCK": 16} and "shared memory" in tiletune.decisions()[-1].reason


@pytest.mark.gpu
def test_an_input_that_fills_most_of_the_memory_is_not_copied():
    torch.cuda.reset_peak_memory_stats()
    huge = torch.empty(int(0.55 * DEVICE.memory_mb) << 18, device=WHERE)
    x, out = huge[:64].copy_(vector()), vector()
    for isolate in (False, True):
        kernel = tiletune.autotune(blocks(), ["n"], isolate=isolate, cache_results=False)(samples.double)
        kernel[grid](out, x, 64)
        assert torch.equal(out, 2 * x) and "failed" not in tiletune.decisions()[-1].reason
    assert torch.cuda.max_memory_allocated() < 1.2 * huge.nbytes
    del huge, x
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_two_searches_pick_within_two_percent():
    x, knobs = torch.randn(1 << 26, device=WHERE), {"BLOCK": [128, 512, 2048], "num_warps": [2, 4, 8]}
    out, kernels = (
        torch.empty_like(x),
        [tiletune.autotune(knobs, [], cache_results=False)(samples.double) for _ in "ab"],
    )
    launches = [partial(kernel[grid], out, x, len(x)) for kernel in kernels]
    times = [triton.testing.do_bench(launch, 1, 20, return_mode="median") for launch in launches * 3]
    assert min(times[::2]) == pytest.approx(min(times[1::2]), rel=0.02)


@pytest.mark.gpu
def test_a_compiler_that_crashes_or_takes_minutes_costs_one_trial(monkeypatch):
    monkeypatch.setattr(builder, "LEAST_LIMIT_S", 2.0)
    out, kernel = vector(), tiletune.autotune({"TROUBLE": ["none", "crash", "minutes"]}, [])(samples.troubled)
    kernel[1,](out)
    assert statuses("TROUBLE") == {"none": "ok", "crash": "compile_error", "minutes": "compile_timeout"} and out[0] == 7


@pytest.mark.gpu
def test_a_first_call_during_graph_capture_times_nothing():
    doubler, x, out, graph = Doubler(), vector(), vector(), torch.cuda.CUDAGraph()
    doubler(16)
    doubler.clock.timed.clear()
    with torch.cuda.graph(graph):
        doubler.kernel[grid](out, x, 64)
    graph.replay()
    assert torch.equal(out, 2 * x) and not doubler.clock.timed and tiletune.decisions()[-1].source == "nearest"
    assert doubler().source == "tuned"
