"""quant_linear against the gguf package, at the edges of its types, and as a PyTorch function."""

import gguf
import numpy as np
import pytest
import torch

import tiletune
from space.device import catalogue, find_device
from space.errors import InputError
from space.formats.bench_results import OURS, BenchResult, Contender
from space.registry import find_operator
from space.select.database import open_database
from space.select.resolver import Resolver
from space.task import make_workload, parse_workload
from tests.kernels.quant_linear.samples import random_blocks
from tests.support import DEVICE, ON_GPU, WHERE, assert_right, compiled, launcher
from tiletune.bench.table import tables
from tiletune.kernels.quant_linear import packing
from tiletune.kernels.quant_linear.formats import DESCRIBED
from tiletune.kernels.quant_linear.frontend import bind, shape
from tiletune.kernels.quant_linear.layout import BLOCKS, CODED

OP = find_operator("quant_linear")
SIZES = [("Q8_0", 512), ("Q8_0", 352), ("Q4_K", 512), ("Q5_K", 512), ("Q6_K", 512)]
EVERY_SIZE = [(format, k) for format in BLOCKS for k in (512, 352, 32) if k % BLOCKS[format][0] == 0]


def weights(format="Q4_K", n=19, k=256, **options):
    """Ours, and the gguf package's dequantization of the same bytes."""
    blocks = random_blocks(format, n, k, **options)
    theirs = torch.tensor(gguf.dequantize(blocks, gguf.GGMLQuantizationType[format]), device=WHERE)
    return tiletune.QuantWeight(torch.tensor(blocks, device=WHERE), format, (n, k)), theirs


def random_input(*sizes, dtype=torch.float32):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(0)).to(WHERE, dtype)


def assert_close(result, x, dense):
    expected = x.double() @ dense.double().T
    assert result.shape == expected.shape
    assert ((result - expected).norm(dim=-1) <= 5e-3 * expected.norm(dim=-1)).all()


def config_for(call, **keep):
    workload = make_workload(OP, shape(call))
    return OP.space(workload, DEVICE).closest(OP.default(workload, DEVICE), keep)


@pytest.mark.parametrize(("format", "k"), EVERY_SIZE)
def test_the_repack_loses_nothing_and_grows_little(format, k, monkeypatch):
    monkeypatch.setattr(packing, "_SLAB", 4 * k)
    weight, theirs = weights(format, 19, k, exponents=(0, 31))
    assert torch.equal(weight.dequantize().view(torch.int32), theirs.view(torch.int32))
    rows = torch.tensor([18, 0, 7, 7], device=WHERE)
    assert torch.equal(packing.dequantized_rows(weight.packed, format, 19, k, rows), theirs[rows])
    assert weight.nbytes <= (1.12 if k == 32 else 1.04) * random_blocks(format, 19, k).nbytes


@pytest.mark.parametrize(("format", "k"), SIZES)
@pytest.mark.parametrize(("variant", "batch", "splits"), [("warps", 3, 1), ("vector", 1, 1), ("tiles", 17, 2)])
def test_each_variant_matches_gguf_with_any_finite_scale(format, k, variant, batch, splits):
    (weight, theirs), x = weights(format, 19, k, exponents=(0, 31)), random_input(batch, k)
    call = bind(x, weight)
    result = launcher(OP, call, config_for(call, variant=variant, SPLITS=splits))(call)
    assert ((result - x.double() @ theirs.double().T).abs() <= 5e-3 * theirs.norm(dim=1) * x.abs().max()).all()
    assert_close(result, x, theirs)


@pytest.mark.parametrize("format", DESCRIBED)
def test_a_described_format_matches_gguf_with_any_finite_scale(format):
    """Off a GPU, only at the k that has a ragged step if the format allows one."""
    for k in [k for each, k in EVERY_SIZE if each == format and k > 32][:: 1 if ON_GPU else -2]:
        scales = [(0, 1), (30, 31), (0, 31), (4, 12)]
        blocks = np.concatenate([random_blocks(format, 3, k, each) for each in scales])
        blocks[-1] = 0
        theirs = torch.tensor(gguf.dequantize(blocks, gguf.GGMLQuantizationType[format]), device=WHERE)
        x = random_input(2, k) * torch.tensor([[1e28], [1e-20]], device=WHERE)
        result = tiletune.quant_linear(x, tiletune.QuantWeight(blocks, format, (12, k)).to(WHERE))
        assert tiletune.decisions()[-1].config["variant"] == "direct"
        size = (x.double().square() @ theirs.double().square().T).sqrt()
        assert ((result - x.double() @ theirs.double().T).abs() <= 5e-3 * size).all()


@pytest.mark.parametrize("format", CODED)
def test_subnormal_and_zero_scales(format):
    (weight, theirs), x = weights(format, 8, exponents=(0, 1)), random_input(2, 256)
    assert_close(tiletune.quant_linear(x, weight), x, theirs)
    zeros = torch.zeros(weight.shape[0] * 256 // BLOCKS[format][0] * BLOCKS[format][1], dtype=torch.uint8)
    assert not tiletune.quant_linear(x, tiletune.QuantWeight(zeros, format, weight.shape).to(WHERE)).any()


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_large_and_small_rows_of_the_input_keep_their_precision(dtype):
    weight, theirs = weights("Q6_K")
    x = (random_input(5, 256) * torch.tensor([1e36, 1e6, 1, 1e-30, 0], device=WHERE)[:, None]).to(dtype)
    assert_close(tiletune.quant_linear(x, weight), x, theirs)


def test_halves_whose_products_overflow_a_half():
    x = torch.zeros(1, 256, dtype=torch.float16, device=WHERE)
    blocks = random_blocks("Q8_0", 19, 256, (20, 21)).reshape(19, 8, 34)
    blocks[:, 1] = blocks[:, 0]
    weight = tiletune.QuantWeight(blocks, "Q8_0", (19, 256)).to(WHERE)
    x[0, :32], x[0, 32:64] = 32768, -32768
    assert tiletune.quant_linear(x, weight).isfinite().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_or_an_infinity_stays_in_its_row():
    (weight, theirs), x = weights(), random_input(3, 256)
    x[0, 5], x[1, 200] = torch.nan, torch.inf
    result = tiletune.quant_linear(x, weight)
    assert not result[:2].isfinite().any()
    assert_close(result[2], x[2], theirs)


def test_warps_without_a_step_add_nothing():
    call = bind(random_input(2, 768, dtype=torch.float16), weights("Q5_K", 35, 768)[0])
    for prefetch in (False, True):  # the space has ACROSS only from 16 warps on, which are slow to interpret
        assert_right(OP, call, config_for(call, ROWS=16, num_warps=4, PREFETCH=prefetch) | {"ACROSS": 2})


@pytest.mark.parametrize("sizes", [(256,), (2, 3, 256)])
def test_any_number_of_dimensions(sizes):
    (weight, theirs), x = weights(), random_input(*sizes, dtype=torch.float16)
    assert_close(result := tiletune.quant_linear(x, weight), x, theirs)
    assert result.dtype == x.dtype
    assert tiletune.decisions()[-1].source != "torch"


def test_f64_goes_to_pytorch():
    (weight, theirs), x = weights(), random_input(2, 256, dtype=torch.float64)
    torch.testing.assert_close(tiletune.quant_linear(x, weight), x @ theirs.double().T)
    assert tiletune.decisions()[-1].source == "torch"


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_the_inputs_gradient(wrap):
    (weight, theirs), x, grad = weights(), random_input(2, 256).requires_grad_(), random_input(2, 19)
    function = tiletune.quant_linear
    result = wrap(lambda x: function(x, weight))(x)
    result.backward(grad)
    assert_close(result.detach(), x.detach(), theirs)
    assert_close(x.grad, grad, theirs.T)


def test_a_tensor_as_the_gguf_package_reads_it():
    dense = np.random.default_rng(0).standard_normal((6, 64), np.float32)
    blocks = gguf.quantize(dense, gguf.GGMLQuantizationType.Q8_0)
    blocks.flags.writeable = False
    weight = tiletune.QuantWeight(blocks, gguf.GGMLQuantizationType.Q8_0, np.array([6, 64], np.uint64))
    assert np.abs(weight.dequantize().numpy() - dense).max() < 0.02


@pytest.mark.parametrize(
    ("blocks", "format", "sizes", "message"),
    [
        (np.zeros(144, np.uint8), "TQ2_0", (1, 256), "Q4_K"),
        (np.zeros(144, np.uint8), "Q4_K", (2, 128), "a multiple of 256"),
        (np.zeros(144, np.uint8), "Q4_K", (256,), "two whole numbers"),
        (np.zeros(144, np.uint8), "Q5_K", (1, 256), "has 176 bytes, and blocks has 144"),
        (np.zeros(144, np.float32), "Q4_K", (1, 256), "uint8, not float32"),
        (np.zeros((256, 288), np.uint8), "Q4_K", (512, 256), r"the shape is \(256, 512\)"),
    ],
)
def test_a_bad_weight_is_refused(blocks, format, sizes, message):
    with pytest.raises(InputError, match=message):
        tiletune.QuantWeight(blocks, format, sizes)


def test_a_bad_call_is_refused():
    (weight, theirs), old = weights(), weights()[0]
    old.packing = 0
    for x, w, message in [
        (random_input(2, 255), weight, "the weight's k, 256"),
        (random_input(2, 256).long(), weight, "floating-point"),
        (random_input(2, 256), theirs, "must be a QuantWeight"),
        (random_input(2, 256), old, "another version"),
        (random_input(2, 256), weight.to("cpu" if ON_GPU else "meta"), "weight.to"),
    ]:
        with pytest.raises(InputError, match=message):
            tiletune.quant_linear(x, w)
    with pytest.raises(InputError, match="multiple of 256"):
        parse_workload(OP, "k=96")


def test_a_config_that_must_move_stays_on_the_tensor_cores():
    lent = OP.default(parse_workload(OP, "q4_k-square-1"), find_device("H200"))
    workload = parse_workload(OP, "q4_k-up-1")
    for device in catalogue():
        assert OP.default(workload, device)["variant"] == OP.space(workload, device).closest(lent)["variant"] == "warps"


def test_the_variants_that_the_rule_and_the_dispatcher_choose():
    database, h100 = open_database(OP), find_device("H100")
    for text, by_rule, source, variant in [
        ("q4_k-up-32", "tiles", "tuned", "tiles"),
        ("batch=128,n=4096", "tiles", "predicted", "tiles"),
        ("q4_k-up-512", "teams", "predicted", "teams"),  # its shipped schedule never met teams
        ("batch=400", "teams", "predicted", "teams"),
        ("batch=600,n=524288", "tiles", "predicted", "tiles"),  # too large for teams, and for dense's scratch
        ("dtype=bf16", "direct", "predicted", "warps"),
        ("batch=8,dtype=bf16", "warps", "predicted", "warps"),
        ("format=q4_0", "direct", "predicted", "direct"),
        ("format=iq4_xs,batch=64", "staged", "predicted", "staged"),
    ]:
        decision = Resolver(database, (workload := parse_workload(OP, text)).shape, h100).best_kernel()
        assert OP.default(workload, h100)["variant"] == by_rule, text
        assert (decision.source, decision.config["variant"]) == (source, variant), text


def test_followers_run_what_their_leader_does():
    h200 = find_device("H200")
    for pair in list(OP.followers.items())[::5]:
        follower, leader = (parse_workload(OP, name) for name in pair)
        assert list(OP.space(follower, h200)) == [c for c in OP.space(leader, h200) if c["variant"] == "warps"]


def test_llama_cpp_is_shown_as_recorded_and_only_where_it_was():
    h200, workload = find_device("H200"), parse_workload(OP, "q6_k-down-4")
    assert not OP.recorded(workload, find_device("H100"))
    assert not OP.recorded(parse_workload(OP, "q6_k-down-4,batch=5"), h200)
    result = BenchResult(
        OP.name, "w", {}, h200.name, (Contender(OURS, False, 20.45, 0.01), *OP.recorded(workload, h200))
    )
    (table,) = tables([BenchResult.from_json(result.to_json())])
    assert table.rows[0][2:4] == ("40.9", "2.00x llama.cpp (recorded)")
    assert "was timed in another run" in table.notes[1]
