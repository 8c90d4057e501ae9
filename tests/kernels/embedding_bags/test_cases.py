"""Tables that differ from each other, and embedding_bags among PyTorch's features."""

import pytest
import torch
from torch.testing import assert_close

import tiletune
from space.device import find_device
from space.task import parse_workload
from tests.support import ON_GPU, WHERE, bag_args, compiled, overridden, with_kernels
from tiletune.kernels.embedding_bags import frontend, kernel
from tiletune.kernels.embedding_bags.frontend import in_torch
from tiletune.kernels.embedding_bags.space import OPERATOR

ours = overridden("embedding_bags", {"LONG": 8, "BAGS": 2, "num_warps": 1})


def tables(*shapes, bags=3):
    """Indices, weights and offsets, from each table's bag length, width and rows."""
    return [list(each) for each in zip(*(bag_args(bags, *shape) for shape in shapes), strict=True)]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("widths", [(16, 64, 8), (5, 16, 33)])
def test_each_table_has_its_own_width_and_may_have_empty_bags(mode, widths):
    args = indices, _, offsets = tables(*zip((1, 20, 3), widths, (3, 90, 7), strict=True))
    offsets[1][1], indices[2], offsets[2] = 0, indices[2][:0], offsets[2] * 0
    assert_close(ours(*args, mode=mode), in_torch(*args, mode=mode))


def test_more_tables_than_one_launch_takes(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(kernel, "_TABLES_PER_LAUNCH", 2)
    args = tables(*((1 + 3 * at % 11, 8, 5 + at) for at in range(100 if ON_GPU else 5)))
    assert_close(ours(*args), in_torch(*args))


def test_a_plan_serves_other_bag_lengths():
    """The same totals, so the second call takes the first one's plan."""
    for lengths in ((20, 1), (1, 20)):
        args = tables(*((length, 16, 50) for length in lengths))
        assert_close(ours(*args), in_torch(*args))


def test_a_table_that_changes_under_the_same_tensor_gets_a_new_plan():
    args = _, weights, _ = tables((2, 16, 9), (12, 16, 50))
    for change in (lambda w: w, lambda w: w[:, :8], lambda w: w.t().contiguous().t(), lambda w: w.repeat(2, 3)):
        weights[1].data = change(weights[1].data)
        assert_close(ours(*args), in_torch(*args))
    shared = [[each[0]] * 2 for each in args]
    assert_close(ours(*shared), in_torch(*shared))


def test_positions_in_64_bits(monkeypatch):
    monkeypatch.setattr(kernel, "_NARROW", 0)
    args = tables((2, 16, 9), (12, 8, 50))
    assert_close(ours(*args), in_torch(*args))


def test_mixed_types_go_to_pytorch_and_uneven_lists_are_an_error():
    indices, weights, offsets = tables((2, 16, 9), (3, 16, 9))
    weights[1] = weights[1].half()
    assert tiletune.embedding_bags(indices, weights, offsets).shape == (3, 32)
    assert "not all f32" in tiletune.decisions()[-1].reason
    with pytest.raises(tiletune.TiletuneError, match="a tensor for every table"):
        tiletune.embedding_bags(indices[:1], weights, offsets)


@pytest.mark.parametrize(("sparse", "compile"), [(False, False), (True, False), (False, True)])
def test_gradients(sparse, compile):
    indices, weights, offsets = tables((2, 16, 9), (12, 8, 50), (1, 8, 4))
    scales = [torch.rand(len(each), device=WHERE) for each in indices]
    leaves = [each.requires_grad_() for each in (weights[0], weights[2], scales[1])]

    def pooled(function):
        return lambda: function(indices, weights, offsets, mode="sum", sparse=sparse, per_sample_weights=scales)

    def gradients(result):
        return result, [each.to_dense() for each in torch.autograd.grad(result.square().sum(), leaves)]

    run = compiled(pooled(tiletune.embedding_bags)) if compile else pooled(tiletune.embedding_bags)
    assert_close(gradients(overridden("embedding_bags", {"BAGS": 2}, run)()), gradients(pooled(in_torch)()))


def test_it_compiles_for_any_number_of_bags():
    torch.compiler.reset()
    run = torch.compile(lambda *args: tiletune.embedding_bags(*args), dynamic=True, fullgraph=True, backend="eager")
    assert_close(run(*(args := tables((2, 4, 9)))), in_torch(*args))


def test_an_index_must_be_inside_its_own_table():
    code = """
import torch, tiletune
from tests.support import bag_args
indices, weights, offsets = zip(bag_args(rows=50), bag_args(rows=9))
indices[1][4] = 9
with tiletune.override("embedding_bags", {"BAGS": 2}):
    tiletune.embedding_bags(indices, weights, offsets).cpu()
"""
    done = with_kernels("-c", code, check=1)
    assert "an index is outside" in done.stdout + done.stderr


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_fbgemm_is_given_the_same_work(mode):
    pytest.importorskip("fbgemm_gpu")
    call = frontend.bind(*tables((2, 16, 9), (12, 8, 50)), mode=mode)
    assert_close(OPERATOR.vendors()["FBGEMM"]([call])[0](), frontend.fallback(call))


def test_a_search_compiles_the_binary_that_a_call_runs():
    """Tables of equal size share an argument, but their counts of indices are free to differ."""
    workload, device = parse_workload(OPERATOR, "tables=4,lookups=4,longest=1"), find_device("H200")
    (launch,) = OPERATOR.plan_for(workload, OPERATOR.default(workload, device), device).launches
    assert (len(launch.args["counts"]), len(launch.args["widths"])) == (4, 1)
