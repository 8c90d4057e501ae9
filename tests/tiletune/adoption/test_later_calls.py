"""A generated config that matched on the captured calls must not be wrong on a later one."""

import pytest
import torch
import triton
import triton.language as tl

import tiletune
from tests.support import WHERE
from tests.tiletune.adoption.test_generated import launch_of, loaded
from tests.tiletune.decorator.samples import vector
from tiletune.generated.loaded_call import WrongResult


@triton.jit
def by_tile(out, x, n, number, HOW: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at)
    if HOW == "clips":
        values *= tl.minimum(1.0, 1000.0 / tl.max(values))
    if HOW == "shifts":
        values -= tl.minimum(0.0, tl.min(values))
    if HOW == "drops NaN":
        values = tl.where(tl.sum((values != values).to(tl.int32)) > 0, 0.0, values)
    if HOW == "marks zeros":
        values = tl.where(tl.max(tl.abs(values)) == 0, -1.0, values)
    if HOW == "drops out":
        values *= tl.arange(0, BLOCK) >= number * BLOCK
    if HOW == "centres":
        values -= number * tl.sum(tl.load(x + tl.arange(0, 64)))
    tl.store(out + at, values)


@triton.jit
def sampling(out, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + tl.load(x + at).to(tl.int32)))


@triton.jit
def halving(out, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at)
    while tl.max(values) > 1000:
        values /= 2
    tl.store(out + at, values)


@pytest.mark.parametrize("how", ["clips", "shifts", "drops NaN", "marks zeros", "drops out"])
def test_a_tile_that_only_other_data_would_show_wrong_is_rejected(how, tmp_path):
    launch = launch_of(by_tile, vector(), 1 + vector().abs(), 64, 0.0, how, BLOCK=32)
    (call := loaded(launch, tmp_path)).check(config := {**launch.own, "BLOCK": 64}, 1)
    with pytest.raises(WrongResult, match="out differs when"):
        call.check_tiles(config)
    call.check(config, 1)  # its inputs are as they were


@pytest.mark.parametrize("jit", [sampling, halving])
def test_a_kernel_that_outliers_could_break_keeps_its_tiles(jit):
    assert not launch_of(jit, vector(), vector(), 64, BLOCK=32).tiles


def test_the_types_of_tensors_in_a_tuple_tell_launches_apart():
    single, half = (launch_of(sampling, vector(), (x, 1), 64, BLOCK=32) for x in (vector(), vector().half()))
    assert single.workload != half.workload


def test_a_winner_serves_no_call_with_other_addresses_another_grid_or_other_heuristics(costs, monkeypatch):
    def block(out, x, number=1.0, covered=64):
        kernel[lambda meta: seen.append(meta["BLOCK"]) or (covered // meta["BLOCK"],)](out, x, 64, number)
        return seen[-1]

    costs[0], seen = lambda config: config["BLOCK"], []
    jit = triton.heuristics({"HOW": lambda args: "centres" if args["number"] > 0 else "clips"})(by_tile)
    kernel = tiletune.autotune([triton.Config({"BLOCK": 64})], [], generate=True, trials=16)(jit)
    assert block(vector(128), vector(128)) == 16
    monkeypatch.setenv("TILETUNE_MODE", "lookup")
    assert block(vector(128), vector(128), number=2.0) == 16
    assert block(vector(128), vector(128), number=-1.0) == 64
    assert block(vector(128), vector(128), covered=128) == 64
    assert block(x := vector(128), x) == 64
    assert block(vector(128), torch.ones(129, device=WHERE)[1:]) == 64
