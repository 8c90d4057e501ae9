"""Inputs that other embedding_bag kernels have got wrong."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tiletune
from space.device import find_device
from space.task import make_workload
from tests.support import BAG, ON_GPU, WHERE, bag_args, with_kernels
from tiletune.kernels.embedding_bag import kernel

VARIANTS = [
    {"variant": "bags", "BAGS": 2, "UNROLL": 2, "num_warps": 1},
    {"variant": "split", "SPLITS": 3, "UNROLL": 1, "num_warps": 1, "PREFETCH": True},
    {"variant": "chunks", "STEPS": 3, "UNROLL": 1, "num_warps": 1},
]


@pytest.fixture(params=VARIANTS, ids=lambda config: config["variant"])
def run(request):
    def embedding_bag(*args, **kwargs):
        with tiletune.override("embedding_bag", request.param):
            result = tiletune.embedding_bag(*args, **kwargs)
        assert tiletune.decisions()[-1].config["variant"] == request.param["variant"]
        return result

    return embedding_bag


def tensor(values):
    return torch.tensor(values, device=WHERE)


def wide(column):
    """Wide enough that a tile is a few rows, so short bags span several."""
    return tensor(column)[:, None].expand(-1, 128).contiguous()


@pytest.mark.parametrize(("mode", "full"), [("sum", 6), ("mean", 2), ("max", 3)])
def test_an_empty_bag_is_zero(run, mode, full):
    result = run(tensor([0, 1, 2]), wide([1.0, 2.0, 3.0]), tensor([0, 0, 3]), mode=mode)
    assert result[:, 0].tolist() == [0, full, 0]


@pytest.mark.parametrize(("mode", "expected"), [("sum", 4), ("mean", 2), ("max", 3)])
def test_padding_is_not_counted(run, mode, expected):
    result = run(tensor([0, 1, 2, 1, 1]), wide([1.0, 2.0, 3.0]), tensor([0, 3]), mode=mode, padding_idx=-2)
    assert result[:, 0].tolist() == [expected, 0]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_nan_and_infinity_are_as_in_pytorch(run, mode):
    weight = wide([math.nan, -math.inf, 1.0, -2.0, math.inf])
    indices = tensor([[0, 2, 3], [2, 0, 3], [1, 1, 1], [4, 0, 2], [3, 3, 4], [0, 0, 0]])
    expected = F.embedding_bag(indices, weight, mode=mode, padding_idx=4)
    torch.testing.assert_close(run(indices, weight, mode=mode, padding_idx=4), expected, equal_nan=True)


def test_include_last_offset_ends_the_last_bag(run):
    weight = wide([1.0, 2.0, 4.0]).requires_grad_()
    result = run(tensor([0, 1, 1, 2]), weight, tensor([0, 1, 3]), mode="sum", include_last_offset=True)
    result.sum().backward()
    assert (result[:, 0].tolist(), weight.grad[:, 0].tolist()) == ([1, 4], [1, 2, 0])


@pytest.mark.parametrize("tail", [[3, 4], [-1, 99]], ids=str)
@pytest.mark.parametrize(("mode", "last"), [("sum", 3), ("mean", 1.5), ("max", 2)])
def test_indices_after_the_last_offset_count_on_no_route(run, mode, last, tail):
    def in_torch(*args, **kwargs):
        with tiletune.override("embedding_bag", "torch"):
            return tiletune.embedding_bag(*args, **kwargs)

    def as_one_of_many(*args, **kwargs):
        with tiletune.override("embedding_bags", "torch"):
            return tiletune.embedding_bags(*([each] for each in args), **kwargs)

    indices, weight, offsets = tensor([1, 1, 2, *tail]), wide([0.0, 1.0, 2.0, 3.0, 4.0]), tensor([0, 1, 3])
    options = {"mode": mode, "include_last_offset": True}
    for function in (run, in_torch, as_one_of_many):
        assert function(indices, weight, offsets, **options)[:, 0].tolist() == [1, last]
    for function in (tiletune.embedding_bag if mode == "max" else run, in_torch, as_one_of_many):
        result = function(indices, weight.requires_grad_(), offsets, **options)
        (grad,) = torch.autograd.grad(result.sum(), weight)
        assert (
            grad[:, 0].tolist() == {"sum": [0, 2, 1, 0, 0], "mean": [0, 1.5, 0.5, 0, 0], "max": [0, 1, 1, 0, 0]}[mode]
        )


def test_a_numpy_padding_idx(run):
    assert run(tensor([[0, 1]]), wide([1.0, 2.0]), padding_idx=np.int64(-1))[0, 0] == 1


def test_a_sparse_gradient_from_one_with_a_lazy_sign(run):
    weight = wide([1.0, 2.0]).requires_grad_()
    result = run(tensor([[0, 0]]), weight, mode="sum", sparse=True)
    (grad,) = torch.autograd.grad(result, weight, torch._neg_view(torch.ones_like(result)))
    assert grad.to_dense()[:, 0].tolist() == [-2, 0]


@pytest.mark.parametrize(
    ("run", "long_bag"), [(VARIANTS[0], 150), *((VARIANTS[2], at) for at in (0, 299))], indirect=["run"], ids=str
)
def test_one_long_bag_among_hundreds_of_empty_ones(run, long_bag):
    """The chunks variant's first guess at a bag is then far off."""
    indices, weight, _ = bag_args(bags=1, length=320, dim=128)
    offsets = (torch.arange(300, device=WHERE) > long_bag) * 319
    torch.testing.assert_close(run(indices, weight, offsets), F.embedding_bag(indices, weight, offsets))


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_positions_in_64_bits(run, mode, monkeypatch):
    monkeypatch.setattr(kernel, "_NARROW", 0)
    args = bag_args(length=20, dim=128)
    expected = F.embedding_bag(*args, mode=mode, padding_idx=3)
    torch.testing.assert_close(run(*args, mode=mode, padding_idx=3), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.gpu
def test_more_than_2_to_the_31_indices_and_rows():
    weight = torch.zeros(2**31 + 16, 1, device=WHERE, dtype=torch.float16)
    weight[-1], weight[1] = 3, 5
    assert tiletune.embedding_bag(tensor([[2**31 + 15, 1]]), weight, mode="sum").item() == 8
    indices = torch.zeros(2**19 + 1, 4096, dtype=torch.int32, device=WHERE)
    indices[-1, -1] = 1
    assert tiletune.embedding_bag(indices, weight, mode="sum")[-2:, 0].tolist() == [0, 5]
    assert tiletune.decisions()[-1].config


BAD_INPUT = """
import sys, torch, tiletune
from tests.support import bag_args
indices, weight, offsets = bag_args(length=20, dim=128)
{damage}
with tiletune.override("embedding_bag", {config}):
    if indices.is_cuda:
        torch.cuda.set_sync_debug_mode("error")
    tiletune.embedding_bag(indices, weight, offsets)
print("returned", flush=True)
torch.cuda.set_sync_debug_mode("default")
torch.cuda.synchronize()
"""


@pytest.mark.parametrize(
    ("damage", "config", "message"),
    [
        ("indices[7] = 50", VARIANTS[0], "outside the table"),
        ("indices[7] = -1", VARIANTS[1], "outside the table"),
        ("indices[7] = 2**40", VARIANTS[2], "outside the table"),
        ("offsets[2] = 10**9", VARIANTS[0], "offsets"),
        ("offsets[0] = 1", VARIANTS[2], "offsets"),
    ],
)
def test_bad_indices_are_a_device_assertion_or_a_host_error(damage, config, message):
    done = with_kernels("-c", BAD_INPUT.format(damage=damage, config=config), check=1)
    assert message in done.stderr + done.stdout
    assert ("returned" in done.stdout) == ON_GPU == ("device-side assert" in done.stderr)


def test_the_space_has_thousands_of_configs_and_each_vendors_knobs():
    for gpu, knob in (("H100", "maxnreg"), ("MI300X", "waves_per_eu")):
        configs = list(BAG.space(make_workload(BAG), find_device(gpu)))
        assert len(configs) > 5000
        assert {config["variant"] for config in configs} == {"bags", "split", "chunks"}
        assert {"maxnreg", "waves_per_eu"} & configs[0].keys() == {knob}


def test_the_reference_allows_a_long_skewed_bag_its_rounding_but_not_a_lost_row():
    call = next(
        BAG.inputs(make_workload(BAG, {"bags": 1, "length": 4000, "dim": 512, "rows": 500, "skew": "zipf"}), "cpu")
    )
    expected, slack = BAG.reference(call)
    in_order = torch.from_numpy(np.cumsum(call.weight[call.indices].numpy(), 0, np.float32))
    assert ((in_order[-1] - expected).abs() <= slack).all()
    assert ((in_order[-2] - expected).abs() > slack).float().mean() > 0.9
