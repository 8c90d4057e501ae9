"""fused_quant_linear against the gguf package and PyTorch, in each variant and at the edges of its types."""

import random
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch

import tiletune
from search.measure.plan_timer import compare, poisoned
from space import kernel_hash
from space.device import catalogue, find_device
from space.errors import InputError
from space.launcher import make_launcher
from space.plan import as_tuple, describe
from space.registry import find_operator
from space.task import make_workload, parse_workload
from tests.kernels.quant_linear.samples import random_blocks
from tests.kernels.quant_linear.test_cases import assert_close, random_input, weights
from tests.support import DEVICE, ROOT, WHERE, assert_right, compiled, launcher, python
from tests.tiletune.backend.support import Compiled
from tiletune.kernels.fused_quant_linear.frontend import bind, shape
from tiletune.kernels.quant_linear.layout import BLOCKS

OP = find_operator("fused_quant_linear")
THREE = "n=17,n2=1,n3=16,k=288,format=q4_0,format2=q8_0,bias=true"
GATE = "n=9,n2=9,k=512,format=q4_k,format2=q2_k,gated=true,activation=silu,residual=true,dtype=f32"


def config_for(workload, **keep):
    return OP.space(workload, DEVICE).closest(OP.default(workload, DEVICE), keep)


@pytest.mark.parametrize(
    ("text", "keep"),
    [
        (f"{THREE},batch=3,norm=rms", {"PREPARE": False}),
        ("n=9,k=64,format=q8_0,batch=2,dtype=bf16", {"PREPARE": False}),
        (f"{GATE},norm=rms", {"PREPARE": False, "num_warps": 2}),
        (f"{GATE},batch=17,norm=layer", {"variant": "staged", "SPLITS": 2}),
        (f"{THREE.replace('288', '32')},batch=65,activation=gelu", {"variant": "dense"}),
        (f"{GATE.replace('n=9,n2=9', 'n=7,n2=7')},batch=64", {"variant": "dense"}),
    ],
)
def test_each_variant_joins_and_folds_mixed_formats(text, keep):
    workload = parse_workload(OP, text)
    assert_right(OP, next(OP.inputs(workload, WHERE)), config_for(workload, **keep))


def test_teams_compiles_with_its_stages_first_and_its_products_overlapped():
    log = python(ROOT / "tests/kernels/fused_quant_linear/teams.py").stdout
    assert "'quant_teams'" in log and "serialized" not in log


@pytest.mark.gpu
@pytest.mark.parametrize(
    "text",
    [f"{THREE},batch=300,norm=rms", f"{GATE},batch=77", "n=20000,k=4352,batch=520,format=q5_k"]
    + [f"n=136,k=512,batch=64,format={format.lower()}" for format in BLOCKS],
)
def test_teams_is_right_in_every_launch(text):
    workload = parse_workload(OP, text)
    if not (config := config_for(workload, variant="teams")):
        pytest.skip("teams needs a Hopper GPU")
    call = next(OP.inputs(workload, WHERE))
    launch = launcher(OP, call, config)
    compare(first := launch(call), *OP.reference(call))
    assert all(all(map(torch.equal, as_tuple(first), as_tuple(launch(call)))) for _ in range(100))


@pytest.mark.skipif(DEVICE.arch != "cpu", reason="only the interpreter runs another GPU's plan")
def test_the_dense_product_without_a_tensor_memory_accelerator():
    workload = parse_workload(OP, "batch=64,n=3,k=96,format=q5_1")
    call, older = next(OP.inputs(workload, WHERE)), replace(DEVICE, arch="gfx942")
    plan = OP.plan(describe(call), config_for(workload, variant="dense"), older)
    compare(make_launcher(plan, describe(call), WHERE, poisoned)(call), *OP.reference(call))


def test_it_is_fused_linear_of_the_gguf_packages_weights():
    (first, dense_first), (second, dense_second) = weights("Q5_1", 5, 64), weights("Q8_0", 7, 64)
    x, biases = random_input(2, 1, 64, dtype=torch.float16), [random_input(n, dtype=torch.float16) for n in (5, 7)]
    steps = {"norm": "rms", "norm_weight": random_input(64), "norm_offset": 1.0, "eps": 0.5, "activation": "relu"}
    ours = tiletune.fused_quant_linear(x, [first, second], biases, **steps)
    assert tiletune.decisions()[-1].config["PREPARE"] is False
    wide = [[each.double() for each in pair] for pair in ((dense_first, dense_second), biases)]
    theirs = tiletune.fused_linear(x.double(), *wide, **steps)
    for result, expected in zip(ours, theirs, strict=True):
        assert result.shape == expected.shape and (result - expected).norm() < 5e-3 * expected.norm()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_the_product_converts_large_small_and_infinite_rows_itself(dtype):
    weight, theirs = weights("Q6_K", 9)
    x = (random_input(4, 256) * torch.tensor([1e36, 1e-30, 0, 1], device=WHERE)[:, None]).to(dtype)
    x[3, 77] = torch.inf
    call = bind(x, weight)
    config = config_for(make_workload(OP, shape(call)), PREPARE=False, SPLITS=1)
    assert len(OP.plan(describe(call), config, DEVICE).launches) == 1
    result = launcher(OP, call, config)(call)
    assert_close(result[:3], x[:3], theirs)
    assert not result[3].isfinite().any()


@pytest.mark.parametrize(("format", "variant"), [("MXFP4", "direct"), ("MXFP4", "dense"), ("Q8_0", "dense")])
def test_the_largest_and_smallest_scales_of_a_format(format, variant):
    blocks = random_blocks(format, 4, 32, (30, 31))
    blocks[:, 0 if format == "MXFP4" else 1] = [0, 1, 100, 251 if format == "MXFP4" else 123]
    theirs = torch.tensor(gguf.dequantize(blocks, gguf.GGMLQuantizationType[format]), device=WHERE).double()
    x = random_input(64 if variant == "dense" else 3, 32) / 16
    call = bind(x, tiletune.QuantWeight(blocks, format, (4, 32)).to(WHERE))
    result = launcher(OP, call, config_for(make_workload(OP, shape(call)), variant=variant))(call)
    size = (x.double().square() @ theirs.square().T).sqrt()
    assert ((result - x.double() @ theirs.T).abs() <= 5e-3 * size + 1e-38).all()


def test_the_rule_takes_one_launch_for_each_product_of_a_decoding_step():
    h100 = find_device("H100")
    for name in [name for name in OP.workloads if "512" not in name]:
        for workload in (parse_workload(OP, f"{name},dtype={dtype}") for dtype in ("f16", "bf16")):
            assert len(OP.plan(OP.describe(workload), OP.default(workload, h100), h100).launches) == 1


def test_the_rule_takes_the_kernel_that_it_means_to():
    """It may have to move to a valid config, but never to another variant."""
    rng = random.Random(0)
    for _ in range(60):
        batch, n, device = map(rng.choice, ([1, 2, 5, 16, 100, 512, 513], [40, 4096, 14336], catalogue()))
        gate = {"n2": n, "gated": True, "norm": "rms"} if rng.random() < 0.5 else {}
        sizes = {"batch": batch, "n": n, "k": rng.choice([256, 4096]), "format": rng.choice(list(BLOCKS))}
        variant = OP.default(make_workload(OP, sizes | gate), device)["variant"]
        if device.arch != "sm_90":
            assert variant == ("dense" if batch > 512 else "direct")
        else:
            assert variant in (["teams"] if batch > 512 else ["staged", "teams"] if batch > 32 else ["direct"])


def test_a_plans_hash_covers_the_pieces_that_it_borrows(monkeypatch):
    definitions, config = kernel_hash._definitions, {"variant": "direct"}
    before = OP.kernel_hash(config)
    for file, name in [("quant_linear/kernel.py", "_unpack_q5"), ("formats.py", "_E2M1"), ("folding.py", "activate")]:

        def changed(path: Path, file=file, name=name):
            return {k: v for k, v in definitions(path).items() if k != name or not path.as_posix().endswith(file)}

        with monkeypatch.context() as patch:
            patch.setattr(kernel_hash, "_definitions", changed)
            kernel_hash.source_hash.cache_clear()
            after = OP.kernel_hash(config)
        kernel_hash.source_hash.cache_clear()
        assert after != before


def test_the_backward_pass_keeps_no_dequantized_weight():
    (weight, theirs), x, kept = weights("Q4_1", 5, 32), random_input(2, 32).float().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        results = tiletune.fused_quant_linear(x, weight), tiletune.quant_linear(x.double(), weight)
    assert [each.dtype for each in kept] == [torch.uint8] * 2
    ours, expected = (torch.autograd.grad(each.sin().sum(), x)[0] for each in (results[0], x @ theirs.float().T))
    torch.testing.assert_close(ours, expected)


def test_it_compiles_with_an_eps_that_may_change():
    (weight, _), x = weights("Q4_0", 5, 32), random_input(2, 32)

    def product(x, eps):
        return tiletune.fused_quant_linear(x, weight, norm="rms", eps=eps)

    traced = compiled(product)
    with tiletune.override("fused_quant_linear", "torch"):
        for eps in (1e-5, 3.0):  # the second becomes a symbol
            torch.testing.assert_close(traced(x, eps), product(x, eps))


def test_bad_calls_are_refused_and_odd_ones_go_to_pytorch():
    (weight, theirs), x = weights("Q4_0", 5, 32), random_input(2, 32)
    for given, options, message in [
        (theirs, {}, "must be a QuantWeight"),
        ([weight, weight], {"biases": [x[0, :5], None]}, "a bias for each or for none"),
        ([], {}, "one or more weights"),
        ([weight, weights("Q4_0", 6, 32)[0]], {"gated": True}, "of one shape"),
        ([weight, weights("Q4_0", 5, 64)[0]], {}, "the weight's k, 64"),
    ]:
        with pytest.raises(InputError, match=message):
            tiletune.fused_quant_linear(x, given, **options)
    for text in ("n3=8", "gated=true", "n2=8,residual=true", "format2=q6_k", "k=96,format=q4_0,n2=8,format2=q4_k"):
        with pytest.raises(InputError):
            parse_workload(OP, text)
    assert_close(tiletune.fused_quant_linear(x, [weight] * 4)[3], x, theirs)
    assert_close(tiletune.fused_quant_linear(x, weight, residual=x.new_ones(5)) - 1, x, theirs)
    assert {each.source for each in tiletune.decisions()} == {"torch"}


@pytest.mark.parametrize(
    ("rows", "overridden", "folded"),
    [(1, None, ["1 bias relu"]), (1, "quant_linear", []), (1, "fused_quant_linear", []), (33, None, [])],
)
def test_the_backend_folds_few_rows_unless_it_is_overridden(rows, overridden, folded):
    (weight, theirs), x, bias = weights("Q8_0", 5, 32), random_input(rows, 32), random_input(5)
    product = tiletune.quant_linear
    compiled = Compiled(lambda x: (product(x, weight) + bias).relu())
    with tiletune.override(overridden, "torch") if overridden else torch.no_grad():
        torch.testing.assert_close(compiled(x), (x @ theirs.T + bias).relu(), atol=5e-3 * float(theirs.norm()), rtol=0)
    assert (compiled.folded, compiled.counts["quant_linear"]) == (folded, 1 - len(folded))
    if rows > 32:
        assert any("stay calls of quant_linear" in each.reason for each in tiletune.decisions())
