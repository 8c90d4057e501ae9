"""Inputs that other matrix products have got wrong, and matmul among PyTorch's features."""

import json
import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tiletune
from search.measure.plan_timer import compare
from space.device import find_device
from space.launcher import make_launcher
from space.plan import describe
from space.select.database import open_database
from space.select.resolver import Resolver
from space.task import make_workload, parse_workload
from tests.support import DEVICE, ON_GPU, ROOT, WHERE, compiled, launcher, overridden, python
from tiletune.kernels.matmul import kernel, teams
from tiletune.kernels.matmul.layout import ProductCall
from tiletune.kernels.matmul.space import OPERATOR

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def randn(*shape):
    return torch.randn(shape, device=WHERE)


@pytest.fixture(params=["tma", "plain"])
def matmul(request):
    return overridden("matmul", {"variant": request.param})


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((24,), (24, 8)),
        ((2, 3, 24), (24, 8)),
        ((5, 24), (3, 24, 8)),
        ((2, 1, 5, 24), (3, 24, 8)),
        ((3, 1, 1), (3, 1, 4)),
    ],
    ids=str,
)
def test_broadcasting_and_its_gradients(matmul, left, right):
    a, b = randn(*left).requires_grad_(), randn(*right).requires_grad_()
    results = matmul(a, b), torch.matmul(a, b)
    assert_close(*((each, torch.autograd.grad(each.sin().sum(), (a, b))) for each in results), **CLOSE)


def test_attention_heads_and_rows_that_overlap(matmul):
    q, k = (randn(2, 12, 3, 8).transpose(1, 2) for _ in "qk")
    assert_close(matmul(q, k.mT), q @ k.mT, **CLOSE)
    for a in (randn(24).expand(6, 24), randn(44).unfold(0, 24, 4), randn(6, 1).expand(6, 24)):
        assert_close(matmul(a, b := randn(24, 8)), a @ b, **CLOSE)


def test_a_nan_beside_an_operand_stays_out(matmul):
    a, b = (torch.full((40, 40), math.nan, device=WHERE)[:20, :20].fill_(1) for _ in "ab")
    assert matmul(a, b).unique().tolist() == [20]


def test_halves_accumulate_in_f32_across_splits_too():
    a = torch.full((1, 512), 0.25, dtype=torch.float16, device=WHERE)
    a[0, 0] = 2048.25
    split = overridden("matmul", {"SPLITS": 4}, m=1, n=8, k=512)
    assert split(a, a.new_ones(512, 8)).unique().tolist() == [2176]


def test_pitches_in_64_bits(monkeypatch):
    monkeypatch.setattr(kernel, "_NARROW", 0)
    a, b = randn(20, 33), randn(9, 33).t()
    assert_close(overridden("matmul", {"variant": "plain"})(a, b), a @ b, **CLOSE)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_only_where_pytorchs_setting_allows_it(matmul, precision):
    a = torch.eye(64, device=WHERE) * (1 + 2**-15)
    torch.set_float32_matmul_precision(precision)
    try:
        exact = torch.equal(matmul(a, torch.eye(64, device=WHERE)), a)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert tiletune.decisions()[-1].shape["tf32"] == (precision == "high")
    assert exact == (precision == "highest") or (exact and not ON_GPU)


@pytest.mark.parametrize("variant", ["plain", pytest.param("tma", marks=pytest.mark.gpu)])
def test_tf32_rounds_its_operands_and_keeps_nan(variant):
    a = torch.eye(64, device=WHERE) * (1 + 3 * 2**-12)
    a[1].view(torch.int32)[1] = 2**31 - 1  # a NaN that rounding would carry out of
    call, workload = ProductCall(a, a.nan_to_num(), None, True), parse_workload(OPERATOR, "tf32,m=64,n=64,k=64")
    device = DEVICE if ON_GPU else find_device("H100")
    config = OPERATOR.space(workload, device).closest(OPERATOR.default(workload, device), {"variant": variant})
    plan = OPERATOR.plan(describe(call), config, device if ON_GPU else find_device("A100"))
    result = make_launcher(plan, describe(call), WHERE)(call)
    assert result[0, 0] == (1 + 2**-10) ** 2 and result[1, 1].isnan()


@pytest.mark.parametrize("transposed", [False, True])
def test_one_row_with_a_bias_and_gaps_in_the_weight(transposed):
    x, bias, weight = randn(1, 1, 40), randn(9), randn(40, 12).t()[:9] if transposed else randn(9, 50)[:, 3:43]
    with tiletune.override("matmul", {"variant": "row"}):
        assert_close(tiletune.linear(x, weight, bias), F.linear(x, weight, bias), **CLOSE)
    assert tiletune.decisions()[-1].config["variant"] == "row"


def test_one_row_in_a_batch_of_one():
    for a, b in ((randn(1, 1, 24), randn(1, 24, 8)), (randn(1, 24), randn(1, 1, 8, 30)[..., :24].mT)):
        assert_close(overridden("matmul", {"variant": "row"}, tiletune.matmul)(a, b), a @ b, **CLOSE)


def test_fitted_reads_a_batch_of_one_by_its_strides():
    def launch(a):
        call = describe(ProductCall(a, torch.empty(1, 128, 64, dtype=torch.half), None, False))
        config = next(each for each in OPERATOR.promising(workload, device) if each["variant"] == "fitted")
        return OPERATOR.plan(call, config, device).launches[0]

    device, workload = find_device("H100"), parse_workload(OPERATOR, "m=40,n=64,k=128,layout=nn,dtype=f16")
    wide = torch.empty(1, 40, 256, dtype=torch.half)
    args = launch(wide[..., :128].contiguous()).args
    assert (args["w0"].shape, args["w0"].strides, args["TRANSPOSED"]) == ((128, 64), (64, 1), True)
    assert launch(wide[..., :128]).kernel is kernel.matmul_tiles


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_linear_and_its_gradients(wrap):
    leaves, linear = [each.requires_grad_() for each in (randn(2, 5, 24), randn(8, 24), randn(8))], tiletune.linear
    results = overridden("matmul", {"variant": "plain"}, wrap(lambda *args: linear(*args)))(*leaves), F.linear(*leaves)
    assert_close(*((each, torch.autograd.grad(each.sin().sum(), leaves)) for each in results), **CLOSE)


def test_autocast():
    args = randn(5, 24), randn(8, 24), randn(8)
    with torch.autocast(WHERE.type, torch.float16):
        assert_close(
            overridden("matmul", {"variant": "tma"}, tiletune.linear)(*args), F.linear(*args), atol=1e-2, rtol=1e-2
        )


@pytest.mark.parametrize(("left", "right"), [((3, 4), (5, 6)), ((2, 3, 4), (5, 4, 6)), ((), (4, 6))], ids=str)
def test_invalid_calls_raise_what_pytorch_raises(left, right):
    with pytest.raises(RuntimeError) as theirs:
        torch.matmul(randn(*left), randn(*right))
    with pytest.raises(RuntimeError) as mine:
        tiletune.matmul(randn(*left), randn(*right))
    assert str(mine.value) == str(theirs.value)


def test_other_gpus_get_only_the_plain_variant():
    for gpu, variants in (("H100", ("tma", "teams", "plain", "fitted")), ("A100", ("plain",)), ("MI300X", ("plain",))):
        assert OPERATOR.space(parse_workload(OPERATOR), find_device(gpu)).knobs[0].values == variants


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_teams_are_right_in_every_launch(layout):
    """With ragged edges, padded tiles, more tiles than programs, and fewer steps than stages too."""
    rng = random.Random(layout)
    for n, k, dtype, bias in ((2600, 72, "f16", True), (2600, 1352, "bf16", False), (2688, 840, "f16", True)):
        workload = make_workload(OPERATOR, {"m": 2216, "n": n, "k": k, "layout": layout, "dtype": dtype, "bias": bias})
        drawn = OPERATOR.space(workload, DEVICE).sample(rng, 3000)
        drawn = [each for each in drawn if n % 112 or each["BLOCK_N"] in (48, 112)]  # padded tiles
        kinds = {(each["num_warps"], bool(each["PERSIST"])): each for each in drawn if each["variant"] == "teams"}
        if not kinds:
            pytest.skip("teams needs a Hopper GPU")
        call = next(OPERATOR.inputs(workload, WHERE))
        for config in kinds.values():
            launch = launcher(OPERATOR, call, config)
            compare(first := launch(call), *OPERATOR.reference(call))
            assert all(torch.equal(first, launch(call)) for _ in range(100)), config


def test_teams_leave_operands_that_they_cannot_address_to_the_plain_kernel():
    device, workload = find_device("H100"), parse_workload(OPERATOR, "default")
    config, call = OPERATOR.default(workload, device), OPERATOR.describe(workload)
    assert OPERATOR.plan(call, config, device).launches[0].kernel is teams.matmul_teams
    (launch,) = OPERATOR.plan(call._replace(a=replace(call.a, aligned=False)), config, device).launches
    assert (launch.kernel, launch.args["TMA"]) == (kernel.matmul_tiles, False)


@pytest.mark.parametrize("asked", [False, True])
def test_accelerate_and_record_take_products_only_when_asked(asked, tmp_path):
    layer, x, w = torch.nn.Linear(24, 40).to(WHERE), randn(6, 24), randn(40, 9)

    def model():
        hidden = layer(x)
        return hidden @ w + torch.matmul(hidden, w) + hidden.matmul(w) + (hidden @ w[:, 0])[:, None]

    with tiletune.record(path := tmp_path / "workloads.json", matmul=asked):
        expected = model()
    listed = [(job["shape"]["n"], job["count"]) for job in json.loads(path.read_text())["workloads"]]
    assert listed == [(9, 3), (40, 1)] * asked
    with tiletune.override("matmul", {"variant": "plain"}), tiletune.accelerate(matmul=asked):
        hidden = layer(x)
        results = [hidden, hidden @ w, torch.matmul(hidden, w), hidden.matmul(w)]
        result = model()
    theirs = [layer(x), *[layer(x) @ w] * 3]
    assert [a.grad_fn.name() != b.grad_fn.name() for a, b in zip(results, theirs, strict=True)] == [asked] * 4
    assert_close(result, expected, **CLOSE)
    assert_close(*(torch.autograd.grad(each.sum(), layer.weight) for each in (result, expected)), **CLOSE)


def test_accelerate_and_record_take_mm_bmm_and_addmm(tmp_path):
    leaves = a, b, bias = [each.requires_grad_() for each in (randn(6, 24), randn(24, 8), randn(8))]
    left, right = a.view(2, 3, 24), b.expand(2, 24, 8)

    def model():
        taken = [torch.mm(a, b), a.mm(mat2=b), torch.addmm(bias, a, b), bias[None].addmm(a, b, beta=1.0)]
        taken += [torch.bmm(left, right), left.bmm(right)]
        others = [torch.addmm(bias, a, b, alpha=2), torch.addmm(bias * math.nan, a, b, beta=0)]
        return [*taken, *others, torch.addmm(a[:, :1], a, b), torch.addmm(a[:, :8], a, b), torch.matmul(x1=a, x2=b)]

    with tiletune.record(path := tmp_path / "workloads.json", matmul=True):
        expected = model()
    listed = [(j["shape"]["batch"], j["shape"]["bias"], j["count"]) for j in json.loads(path.read_text())["workloads"]]
    assert listed == [(1, False, 2), (1, True, 2), (2, False, 2)]
    with tiletune.override("matmul", {"variant": "plain"}), tiletune.accelerate(matmul=True):
        results = model()
        for invalid in (lambda: torch.mm(left, b), lambda: torch.bmm(left, b[None]), lambda: bias.addmm(left, b)):
            with pytest.raises(RuntimeError):
                invalid()
    assert ["Differentiable" in each.grad_fn.name() for each in results] == [True] * 6 + [False] * 5
    assert_close(results, expected, **CLOSE)
    gradients = (torch.autograd.grad(sum(each.sin().sum() for each in own[:7]), leaves) for own in (results, expected))
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_complex_gradients_under_compile():
    leaves, matmul = (
        [torch.randn(4, 4, dtype=torch.cfloat, device=WHERE).requires_grad_() for _ in "ab"],
        tiletune.matmul,
    )
    torch.compiler.reset()
    ours = torch.compile(lambda a, b: matmul(a, b), fullgraph=True, backend="aot_eager")
    assert_close(*(torch.autograd.grad(f(*leaves).abs().sum(), leaves) for f in (ours, torch.matmul)), **CLOSE)


@pytest.mark.parametrize(
    ("arch", "version", "safe"),
    [("sm_100", "3.6.0", False), ("sm_120", "3.6.0+git", False), ("sm_90", "3.6.0", True), ("sm_100", "3.10.0", True)],
)
def test_only_dense_operands_take_tma_where_the_driver_may_encode_others_wrongly(monkeypatch, arch, version, safe):
    monkeypatch.setattr("triton.__version__", version)
    device, workload = replace(find_device("H100"), arch=arch), parse_workload(OPERATOR, "batch=2,m=64,n=64,k=64")
    config, call = OPERATOR.default(workload, device), OPERATOR.describe(workload)

    def takes_tma(call):
        return OPERATOR.plan(call, config, device).launches[0].args["TMA"]

    assert takes_tma(call)
    for strides in ((8192, 128, 1), (8192, 1, 128), (8192, 64, 1), (64, 64, 1), (0, 64, 1)):
        for name in "ab":
            assert takes_tma(call._replace(**{name: replace(getattr(call, name), strides=strides)})) == safe


def test_teams_pad_only_widths_that_divide_n():
    done = python(ROOT / "tests/kernels/matmul/padded.py", "nt", "nn")
    assert done.stdout.split() == ["64", "32"] * 2


@pytest.mark.parametrize("gpu", ["H100", "H200", "A100"])
def test_f32_and_half_precision_do_not_pass_for_each_other(gpu):
    def decided(shape):
        shape = parse_workload(OPERATOR, shape).shape
        return Resolver(open_database(OPERATOR), shape, find_device(gpu), eager=False).resolve(lambda _: None)

    half = parse_workload(OPERATOR, "m=1024,n=1024,k=1024,dtype=bf16,bias=true").shape
    assert open_database(OPERATOR).nearest(half, find_device(gpu))[0].schedule.shape["dtype"] == "f16"
    assert (decided("dtype=f32").source, decided("dtype=f32").config) == ("torch", None)
    assert "without TF32" in decided("dtype=f32").why and "without TF32" not in decided("dtype=f32,tf32=true").why
