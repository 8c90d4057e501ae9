"""Runs of every length, bad indices, rounding, and the gradients of embedding_bag and embedding_bags."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tiletune
from space.plan import run_on_copies
from space.task import make_workload, parse_workload
from tests.support import DEVICE, WHERE, assert_right, bag_args, launcher
from tiletune.kernels.embedding_backward import kernel
from tiletune.kernels.embedding_backward.frontend import as_call, fallback
from tiletune.kernels.embedding_backward.space import OPERATOR

SORTED = {"variant": "sorted", "ROWS": 16, "CHUNK": 32, "BITS": 3, "TILE": 64, "STREAM": False, "num_warps": 1}
DIRECT = {"variant": "direct", "ROWS": 64, "num_warps": 1}
LR = torch.tensor(0.5, device=WHERE)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(*shape):
    return torch.randn(shape, device=WHERE)


def test_runs_that_end_within_and_at_the_edges_of_tiles_and_chunks():
    """The sort takes two passes, and the longest run has more chunks than a program reads at once."""
    lengths = torch.tensor([1, 15, 16, 3, 30, 2, 61, 1, 1, 570, 4], device=WHERE)
    rows = torch.repeat_interleave(torch.arange(len(lengths), device=WHERE) * 5, lengths)
    indices = rows[torch.randperm(len(rows), device=WHERE)].view(-1, 8)
    call = as_call(noise(88, 2), [noise(60, 2)], [indices], update="adagrad", lr=LR, states=[noise(60, 2).abs()])
    assert_right(OPERATOR, call, SORTED)


@pytest.mark.parametrize("config", [DIRECT, SORTED], ids=lambda config: config["variant"])
def test_features_may_share_tables_be_left_out_and_take_several_launches(config, monkeypatch):
    monkeypatch.setattr(kernel, "_FEATURES_PER_LAUNCH", 2)
    values, offsets = torch.randint(5, (20,), device=WHERE), torch.tensor([0, 2, 5, 5, 8, 9, 12, 15, 18], device=WHERE)
    options = {"tables": [0, -1, 1, 0], "modes": ["sum", "sum", "mean", "mean"], "paddings": [-1, -1, 2, -1]}
    tables, lists = [noise(5, 3), noise(6, 8)], list(values.view(4, 1, 5))
    assert_right(OPERATOR, as_call(noise(2, 14), tables, values, offsets, **options), config)
    assert_right(OPERATOR, as_call(noise(1, 14), tables, lists, **options), config)


@pytest.mark.parametrize("config", [DIRECT, SORTED, None], ids=["direct", "sorted", "torch"])
def test_bad_indices_and_offsets_write_nothing_outside(config):
    memory, indices = torch.zeros(12, 4, device=WHERE), torch.tensor([-1, 4, 1, 2**40, -(2**62), 7], device=WHERE)
    for offsets, reached in (([0, 3], True), ([0, 99], True), ([99, -5], False)):
        call = as_call(noise(2, 4), [memory[4:8]], [indices], [indices.new_tensor(offsets)], update="sgd", lr=LR)
        with tiletune.override(OPERATOR.name, {"variant": config["variant"]} if config else "torch"):
            _, args, kwargs = OPERATOR.arguments(call)
            tiletune.embedding_backward(*args, **kwargs)
        written = memory.any(1).nonzero().flatten().tolist()
        assert written == [5] or not (reached or written)
        memory.zero_()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_kernels_round_as_the_fallback_does(dtype):
    """Each row is looked up once, with steps that f32 holds exactly."""
    tables = [(noise(7, 8) * 2.0 ** torch.arange(-24, 8, 4, device=WHERE)).to(dtype) for _ in range(2)]
    tables[0][0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    grad, every = (
        torch.cat(tables, 1).nan_to_num(1, 1, 1).roll(1, 0).float() / 64,
        torch.arange(7, device=WHERE)[:, None],
    )
    call = as_call(grad, tables, [every] * 2, update="sgd", lr=LR, seed=torch.tensor(2**40 + 5, device=WHERE))
    ours = launcher(OPERATOR, call, SORTED)(call)
    assert_close(ours, run_on_copies(fallback, OPERATOR.writes, call), atol=0, rtol=0, equal_nan=True)
    assert not torch.equal(ours[1], run_on_copies(fallback, OPERATOR.writes, call._replace(seed=None))[1])


def test_a_table_of_over_2_to_the_31_elements():
    """Its other rows are never touched, so they take no RAM."""
    table = torch.empty(2**23 + 16, 256, dtype=torch.float16, device=WHERE)
    table[-2:] = 1
    indices = torch.tensor([[2**23 + 15] * 3], dtype=torch.int32, device=WHERE)
    with tiletune.override(OPERATOR.name, {"BITS": 6}):
        tiletune.embedding_backward(table[-1:].clone(), [table], [indices], update="sgd", lr=LR)
    assert table[-2:].unique(dim=1).flatten().tolist() == [1, -0.5]


def test_deterministic_mode_takes_no_atomics():
    torch.use_deterministic_algorithms(True)
    try:
        tiletune.embedding_backward(noise(1, 4), [noise(3, 4)], [torch.ones(1, 2, dtype=torch.long, device=WHERE)])
    finally:
        torch.use_deterministic_algorithms(False)
    assert tiletune.decisions()[-1].config["variant"] == "sorted"


@pytest.mark.parametrize(("mode", "sparse"), [("sum", False), ("sum", True), ("mean", True)])
def test_it_gives_the_gradients_of_embedding_bag(mode, sparse):
    indices, weight, offsets = bag_args(bags=3, length=4, dim=4, rows=5)
    leaves = [weight.requires_grad_(), *[noise(12).requires_grad_()] * (mode == "sum")]
    options = {"mode": mode, "sparse": sparse, "padding_idx": 1, "per_sample_weights": [*leaves, None][1]}

    def gradients(function):
        return torch.autograd.grad(function(indices, weight, offsets, **options).sin().sum(), leaves)

    ours, theirs = gradients(tiletune.embedding_bag), gradients(F.embedding_bag)
    assert_close(*([each.to_dense() for each in own] for own in (ours, theirs)))
    assert ours[0].is_sparse == sparse
    ran = {each.shape["update"] for each in tiletune.decisions() if each.op == OPERATOR.name and each.config}
    assert ran == {"sparse" if sparse else "dense", *["per_sample_weights"] * (mode == "sum")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update": "adam"}, "must be one of"),
        ({"update": "sgd"}, "needs `lr`"),
        ({"update": "sgd", "lr": 0.1}, "tensors of one element"),
        ({"update": "adagrad", "lr": LR}, "needs `states`"),
        ({"update": "sparse"}, "a result for each"),
        ({"tables": [1]}, "of the 1 tables"),
        ({"tables": [0, 0]}, "each of the 2 features"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(tiletune.TiletuneError, match=message):
        tiletune.embedding_backward(noise(1, 4), [noise(3, 4)], [torch.ones(1, 2, device=WHERE).long()], **options)


@pytest.mark.parametrize(
    "shape",
    [
        {"update": "sgd", "weighted": True},
        {"update": "adagrad", "mode": "mean"},
        {"update": "rowwise_adagrad", "input": "joined"},
    ],
    ids=str,
)
def test_fbgemm_takes_the_same_step(shape):
    pytest.importorskip("fbgemm_gpu")
    workload = make_workload(
        OPERATOR, {"tables": 3, "bags": 9, "lookups": 8, "dim": 8, "rows": 12, "lengths": "ragged", **shape}
    )
    call = next(OPERATOR.inputs(workload, WHERE))
    theirs = run_on_copies(lambda own: OPERATOR.vendors()["FBGEMM"]([own])[0](), OPERATOR.writes, call)
    assert_close(launcher(OPERATOR, call, OPERATOR.default(workload, DEVICE))(call), theirs)


@pytest.mark.parametrize(("shape", "variant"), [("zipf", "direct"), ("dlrm", "direct"), ("rows=3", "sorted")])
def test_the_default_sorts_for_sgd_only_if_one_row_has_many_of_the_lookups(shape, variant):
    workload = parse_workload(OPERATOR, shape)
    guesses = list(OPERATOR.promising(workload, DEVICE))
    assert guesses[0] == OPERATOR.default(workload, DEVICE) and guesses[0]["variant"] == variant
    assert all(each in OPERATOR.space(workload, DEVICE) for each in guesses)
