"""Which products of many rows a graph of fixed sizes runs with no schedule."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.fx_passes import pad_mm
from torch.testing import assert_close

from benchmarks.whole import products
from space.device import device_named
from space.registry import find_operator
from space.select.database import open_database
from space.select.resolver import Resolver
from tests.support import WHERE
from tests.tiletune.backend.support import Compiled

RELU, GATED = {"activation": "relu", "bias": True}, {"weights": 2, "activation": "silu", "gated": True}
SMALL_BATCHED = {"batch": 1024, "m": 35, "n": 35, "k": 64, "dtype": "bf16"}


def decide(name, shape, gpu="H200", static=True, obstacle=lambda _: None):
    op = find_operator(name)
    shape, why = op.visible(op.workload(shape).shape), "it is not tuned"
    return Resolver(open_database(op), shape, device_named(gpu), (), False, why, static).resolve(obstacle)


@pytest.mark.parametrize(
    ("shape", "variant"),
    [
        ({"m": 4096, "n": 3072, "k": 2048, **RELU}, "fitted"),
        ({"m": 2048, "n": 512, "k": 512, **RELU}, "fitted"),
        ({"m": 4096, "n": 3072, "k": 8192, **RELU}, None),
        ({"m": 100, "n": 256, "k": 256, **RELU}, "tiles"),
        ({"m": 100, "n": 256, "k": 4096, **RELU}, None),  # few tiles, and a long sum
        ({"m": 40, "n": 256, "k": 65536, "activation": "relu"}, None),
        ({"m": 5000, "n": 3072, "k": 768, "activation": "gelu", "bias": True}, "fitted"),
        ({"m": 100, "n": 3072, "k": 768, "activation": "gelu", "bias": True}, "fitted"),
        ({"m": 100, "n": 256, "k": 4096, **GATED}, "fitted"),
        ({"m": 2048, "n": 512, "k": 77, **RELU}, "tiles"),
        ({"m": 2048, "n": 512, "k": 777, **GATED}, None),
        ({"m": 2048, "n": 512, "k": 512}, None),  # nothing to fold
        ({"m": 2048, "n": 512, "k": 512, "dtype": "f32", **RELU}, None),
    ],
)
def test_the_rule_of_the_fused_products(shape, variant):
    for gpu in ("H100", "H200"):
        assert (decide("fused_linear", shape, gpu).config or {}).get("variant") == variant
        assert decide("fused_linear", shape, gpu, static=False).config is None  # each new length would compile
    assert decide("fused_linear", shape, gpu="A100").config is None


def test_a_plain_product_needs_a_wide_predicted_lead():
    decision = decide("matmul", SMALL_BATCHED)
    assert decision.source == "predicted" and decision.rival.time_us >= 1.5 * decision.time_us
    assert "needs 1.50" in dict(decision.notes)["lead"]
    for other in ({"m": 4096, "n": 4096, "k": 4096, "batch": 1}, {"dtype": "f32"}, {"k": 1}):
        assert decide("matmul", SMALL_BATCHED | other).source == "torch"
    for how in ({"static": False}, {"gpu": "A100"}, {"obstacle": lambda _: "it does not fit"}):
        assert decide("matmul", SMALL_BATCHED, **how).source == "torch"


@pytest.mark.parametrize(("columns", "folded"), [(16, ["2 silu gated"]), (13, [])])
def test_inductor_pads_for_odd_columns_but_not_for_odd_rows(columns, folded):
    def step(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    inputs = [torch.randn(rows, 16, device=WHERE) for rows in (3, columns, columns)]
    compiled = Compiled(step)
    with (
        config.patch(force_shape_pad=True),
        mock.patch.object(pad_mm, "can_pad", lambda left, right, *_: any(n % 4 for n in (*left.shape, *right.shape))),
        torch.no_grad(),
    ):
        assert_close(compiled(*inputs), step(*inputs), atol=1e-4, rtol=1e-4)
    assert [each for each in compiled.folded if "gated" in each] == folded


def test_the_benchmark_draws_operands_that_fit_each_step():
    for step, function in products.STEPS.items():
        case = products.Case(step, 2 if step == "batched" else 1, 49, 7, 3, step == "relu", "bfloat16")
        assert function(*products.operands(case, "cpu")).numel() == case.batch * case.m * case.n
