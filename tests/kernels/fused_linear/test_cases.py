"""fused_linear's public function, and the inputs that the contract test does not draw."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tiletune
from search.measure.plan_timer import compare
from space.device import find_device
from space.plan import Spec, as_tuple
from space.task import parse_workload
from tests.support import DEVICE, ROOT, WHERE, launcher, python
from tiletune.kernels.fused_linear import fitted, kernel
from tiletune.kernels.fused_linear.space import OPERATOR

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def randn(*shape):
    return torch.randn(shape, device=WHERE)


def ran_ours():
    return tiletune.decisions()[-1].config is not None


@pytest.mark.parametrize("rows", [1, 3])
def test_weights_of_any_widths_and_pitches(rows):
    x, scale = randn(rows, 1, 24), randn(24)
    weights = randn(21, 40)[:, 3:27], randn(1, 24), randn(24)[None].expand(5, 24)
    results = tiletune.fused_linear(x, weights, norm="rms", norm_weight=scale, norm_offset=1.0, eps=0.1)
    assert ran_ours()
    assert_close(results, tuple(F.rms_norm(x, [24], 1 + scale, 0.1) @ each.T for each in weights), **CLOSE)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu", "sigmoid"])
def test_nan_stays_and_large_values_do_not_become_one(rows, activation):
    x, weight = torch.ones(rows, 16, device=WHERE), torch.zeros(3, 16, device=WHERE)
    weight[:, 0] = torch.tensor([float("nan"), 1e20, -1e20])
    with np.errstate(all="ignore"):  # the interpreter warns of overflows
        result = tiletune.fused_linear(x, weight, activation=activation)[-1]
    assert ran_ours() and result[0].isnan()
    assert_close(result[1:].tolist(), [1.0 if activation == "sigmoid" else 1e20, 0.0], check_dtype=False, **CLOSE)


def test_a_half_precision_norm_does_not_overflow():
    x, weight = torch.full((1, 64), 60000.0, device=WHERE).half(), randn(8, 64).half()
    scale = torch.full((64,), 4.0, device=WHERE)
    result = tiletune.fused_linear(x, weight, norm="rms", norm_weight=scale)
    assert ran_ours()
    assert_close(result[0], (4 * weight.float().sum(1)).half(), atol=0.05, rtol=1e-2)


def test_what_the_kernels_lack_runs_in_pytorch():
    x, weight = randn(2, 16), randn(8, 16)
    assert_close(tiletune.fused_linear(x, [weight] * 4)[3], x @ weight.T)
    assert "more than 3 weights" in tiletune.decisions()[-1].reason
    assert_close(tiletune.fused_linear(x, weight, residual=weight[:, 0]), x @ weight.T + weight[:, 0])
    assert "broadcast" in tiletune.decisions()[-1].reason
    assert_close(tiletune.fused_linear(many := randn(33, 16), weight), many @ weight.T)
    assert "over 32 rows" in tiletune.decisions()[-1].reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "swish"}, "activation one of"),
        ({"gated": True}, "needs two weights"),
        ({"norm_weight": 1}, "needs a norm"),
        ({"biases": [1, 2]}, "a bias for each"),
        ({"biases": [1], "scale": 2.0}, "must be a tensor"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(tiletune.TiletuneError, match=message):
        tiletune.fused_linear(randn(2, 16), randn(8, 16), **options)


def test_gelu_in_half_precision_is_within_its_rounding():
    values = torch.linspace(-9, 9, 1500, device=WHERE).half()
    result = tiletune.fused_linear(values.new_ones(1, 1), values[:, None], activation="gelu")
    assert ran_ours()
    assert_close(result[0].double(), F.gelu(values.double()), atol=1e-6, rtol=2**-10)


def test_fitted_compiles_with_its_stages_first_in_shared_memory():
    assert python(ROOT / "tests/kernels/fused_linear/fitted.py").stdout.split() == ["200", "256"]


def test_fitted_leaves_operands_that_it_cannot_address_to_tiles():
    device, workload = find_device("H100"), parse_workload(OPERATOR, "bert-up")
    config, call = OPERATOR.default(workload, device), OPERATOR.describe(workload)
    others = (
        call._replace(input=replace(call.input, aligned=False)),
        call._replace(weights=[Spec("w", (60, 768), "bfloat16")]),
    )
    kernels = [OPERATOR.plan(each, config, device).launches[0].kernel for each in (call, *others)]
    assert kernels == [fitted.fitted_tiles, kernel.fused_tiles, kernel.fused_tiles]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        "m=2217,n=2600,k=72,weights=3,bias=true,dtype=f16,activation=gelu",
        "m=777,n=5200,k=1352,weights=2,gated=true,activation=silu,bias=true,residual=true,norm=rms",
        "m=45,n=1000,k=840,layout=nn,residual=true",
    ],
)
def test_fitted_is_right_in_every_launch(shape):
    """With ragged edges, more tiles than programs, and fewer steps than stages too."""
    workload = parse_workload(OPERATOR, shape)
    drawn = [each for each in OPERATOR.space(workload, DEVICE).sample(random.Random(0), 2000) if "SWAP" in each]
    if not drawn:
        pytest.skip("fitted needs a Hopper GPU")
    call = next(OPERATOR.inputs(workload, WHERE))
    for config in {(each["num_warps"], each["SWAP"]): each for each in drawn}.values():
        launch = launcher(OPERATOR, call, config)
        compare(first := launch(call), *OPERATOR.reference(call))
        assert all(all(map(torch.equal, as_tuple(first), as_tuple(launch(call)))) for _ in range(100)), config
