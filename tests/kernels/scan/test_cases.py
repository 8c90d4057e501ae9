"""Inputs that other scans have got wrong, and scan among PyTorch's features."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tiletune
from space.registry import find_operator
from space.task import make_workload
from tests.support import ON_GPU, WHERE, compiled, overridden
from tiletune.kernels.scan import kernel

ALONG_ROWS = [
    {"variant": "rows", "BLOCK": 256},
    {"variant": "passes", "BLOCK": 256, "SPLITS": 2},
    {"variant": "lookback", "BLOCK": 256},
]
DOWN_COLUMNS = [{"variant": "strided", "BLOCK": 16}, {"variant": "passes", "BLOCK": 16, "SPLITS": 2}]


@pytest.fixture(params=ALONG_ROWS, ids=lambda config: config["variant"])
def scan(request):
    return overridden("scan", request.param, length=(600, 5000))


def test_halves_accumulate_in_f32_between_tiles_too(scan):
    """In f16, 2048 + 0.25 is 2048."""
    x = torch.full((4096,), 2**-10, dtype=torch.float16, device=WHERE)
    x[0] = 2048
    assert torch.equal(scan(x, 0), x.double().cumsum(0).half())
    assert scan(x, 0)[-1] == 2052


@pytest.mark.parametrize("op", ["sum", "max", "min"])
def test_a_nan_stays_and_does_not_reach_back(scan, op):
    x = torch.randn(600, device=WHERE)
    x[300] = math.nan
    assert scan(x, 0, op).isnan().tolist() == [False] * 300 + [True] * 300


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32])
def test_rows_that_start_between_vectors(scan, dtype):
    x = torch.randint(-1, 2, (8, 767), device=WHERE).to(dtype)
    assert torch.equal(scan(x, 1), x.cumsum(1))


def test_integers_widen_and_wrap_as_in_pytorch(scan):
    for x in (torch.full((700,), 2**31 - 1, dtype=torch.int32), torch.full((700,), -(2**61) - 1)):
        assert torch.equal(scan(x.to(WHERE), 0).cpu(), x.cumsum(0))


@pytest.mark.parametrize("config", DOWN_COLUMNS + ALONG_ROWS[:2], ids=str)
def test_positions_in_64_bits(config, monkeypatch):
    monkeypatch.setattr(kernel, "_NARROW", 0)
    x, dim = (torch.randn(2, 70, 24), 1) if config in DOWN_COLUMNS else (torch.randn(3, 700), -1)
    scan = overridden("scan", config, length=x.shape[dim])
    assert_close(scan(x.to(WHERE), dim).cpu(), x.cumsum(dim), atol=1e-4, rtol=1e-5)


def test_deterministic_mode_gives_the_same_bits():
    x = torch.randn(1_000_003 if ON_GPU else 20_003, device=WHERE)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (
            overridden("scan", {"variant": "passes"}, tiletune.cumsum)(x, 0) for _ in range(200 if ON_GPU else 2)
        )
        with pytest.raises(tiletune.TiletuneError, match="variant"):
            overridden("scan", {"variant": "lookback"})(x, 0)
        assert torch.equal(tiletune.cumsum(x, 0), tiletune.cumsum(x, 0))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, other) for other in others)
    assert_close(first, x.double().cumsum(0).float(), atol=0.01, rtol=1e-4)


@pytest.mark.gpu
def test_look_back_ends_while_other_streams_hold_most_of_the_gpu():
    x, streams = torch.ones(1 << 23, device=WHERE), [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    results = []
    for stream in streams * 10:
        with torch.cuda.stream(stream):
            results.append(overridden("scan", ALONG_ROWS[2])(x, 0))
    torch.cuda.synchronize()
    assert all(torch.equal(result, torch.arange(1, len(x) + 1, device=WHERE)) for result in results)


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: f(x, -1),
        lambda f, x: f(x, dim=0),
        lambda f, x: f(x.half(), 1, dtype=torch.float32),
        lambda f, x: f(x > 0, 1),
        lambda f, x: f(x.double(), 1),
        lambda f, x: f(x, 1, out=torch.empty_like(x)),
        lambda f, x: f(x[0, 0], 0),
    ],
)
def test_cumsum_takes_pytorchs_arguments(call):
    x = torch.randn(5, 40, device=WHERE)
    assert_close(call(tiletune.cumsum, x), call(torch.cumsum, x))


def test_bad_arguments():
    with pytest.raises(IndexError, match="Dimension out of range"):
        tiletune.cumsum(torch.ones(3, device=WHERE), 1)
    with pytest.raises(tiletune.TiletuneError, match="sum, prod, max, min"):
        tiletune.scan(torch.ones(3, device=WHERE), 0, "mean")


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("op", ["sum", "prod"])
def test_gradients(wrap, op):
    x, scale = torch.rand(3, 20, device=WHERE).add(0.5).requires_grad_(), torch.randn(3, 20, device=WHERE)
    scan = tiletune.scan
    with tiletune.override("scan", {"variant": "rows"}):
        result = wrap(lambda x: scan(x, 1, op))(x)
    assert tiletune.decisions()[-1].source == {"sum": "override", "prod": "torch"}[op]
    expected = getattr(torch, f"cum{op}")(x, 1)
    assert_close(*((each, torch.autograd.grad(each, x, scale)) for each in (result, expected)))


def test_accelerate_takes_methods_too_and_autocast_holds():
    x = torch.randn(3, 20, device=WHERE).half()
    with torch.autocast(WHERE.type, torch.float16):
        expected = x.cumsum(1)
        with tiletune.accelerate():
            assert_close(overridden("scan", {"variant": "rows"}, x.cumsum)(1), expected)


@pytest.mark.parametrize(("dim", "ours"), [(np.int64(-1), True), (torch.tensor(1), False)], ids=str)
def test_a_dim_that_is_not_pythons_integer(dim, ours):
    with tiletune.override("scan", {"variant": "rows"}):
        assert tiletune.cumsum(torch.ones(1, 3, device=WHERE), dim).tolist() == [[1, 2, 3]]
    assert bool(tiletune.decisions()[-1].config) == ours


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_pytorchs_route_accumulates_halves_in_f32_too(dtype):
    x = torch.ones(5000, 2, dtype=dtype, device=WHERE)
    expected = x.float().cumsum(0).to(dtype)
    with tiletune.override("scan", "torch"):
        assert torch.equal(tiletune.cumsum(x, 0), expected)
        assert torch.equal(torch.vmap(lambda each: tiletune.cumsum(input=each, dim=0))(x[None])[0], expected)
        with torch.autocast(WHERE.type):
            torch.testing.assert_close(tiletune.cumsum(x, 0, dtype=dtype), expected, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_search_accepts_a_right_product_of_a_long_line_and_would_see_a_lost_carry(dtype):
    op = find_operator("scan")
    call = next(op.inputs(make_workload(op, {"length": 2**21, "mode": "prod", "dtype": dtype}), "cpu"))
    expected, tolerance = (each.flatten()[-1] for each in op.reference(call))
    halves = call.input.flatten().float()
    while len(halves) > 2:
        halves = halves[::2] * halves[1::2]
    assert abs(halves.prod() - expected) <= tolerance < abs(halves[1] - expected)
