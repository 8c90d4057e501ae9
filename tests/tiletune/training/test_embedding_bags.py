"""tiletune.EmbeddingBags beside nn.EmbeddingBag and torch.optim.

The interpreter is slow, so most cases run on PyTorch's operators unless there is a GPU. test_cases.py and the contract
test hold the kernels to those.
"""

import contextlib
import copy
import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import tiletune
from tests.support import ON_GPU, WHERE, compiled
from tiletune.training.repeats import Repeats

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


@pytest.fixture(autouse=True)
def quick(request, monkeypatch):
    torch.manual_seed(0)
    if not (ON_GPU or "kernels" in request.node.name):
        monkeypatch.setenv("TILETUNE_MODE", "off")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on tiny tensors, more only wait for each other
    yield
    torch.set_num_threads(threads)


def table(rows=7, width=4, mode="sum", **options):
    return nn.EmbeddingBag(rows, width, mode=mode, device=WHERE, **options)


def varied():
    """The first and the third are one table, and so are the second and the last."""
    modules = [table(), table(5, 8, "mean", padding_idx=1), table(mode="mean"), table(6, 3, "max", padding_idx=0)]
    modules[2].weight = modules[0].weight
    return [*modules, modules[1]]


def batch(modules, bags=3, index=torch.int64):
    """Lists of indices and of offsets. Bags are uneven, and some are empty."""
    lengths = torch.randint(4, (len(modules), bags))
    indices = [torch.randint(m.num_embeddings, (int(n),)) for m, n in zip(modules, lengths.sum(1), strict=True)]
    return [[each.to(WHERE, index) for each in own] for own in (indices, lengths.cumsum(1) - lengths)]


def joined(indices, offsets):
    firsts = itertools.accumulate(map(len, indices), initial=0)
    ended = [*offsets, offsets[0].new_zeros(1)]
    return torch.cat(indices), torch.cat([each + first for each, first in zip(ended, firsts, strict=True)])


def loop(modules, indices, offsets, scales=None):
    own = zip(modules, indices, offsets, scales or [None] * len(modules), strict=True)
    return torch.cat([module(*arguments) for module, *arguments in own], 1)


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            total = self.state[each]["sum"] = self.state[each].get("sum", 0) + each.grad.square().mean(1, keepdim=True)
            each -= self.param_groups[0]["lr"] * each.grad / (total.sqrt() + 1e-10)


OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "rowwise_adagrad": RowwiseAdagrad}


class Pair:
    """Ours, and a copy of its modules under PyTorch's optimizer."""

    def __init__(self, modules, optimizer="adagrad"):
        self.theirs = nn.ModuleList(copy.deepcopy(modules))
        self.optimizer = OPTIMIZERS[optimizer](self.theirs.parameters(), lr=0.1)
        self.ours = tiletune.EmbeddingBags(modules, optimizer=optimizer, lr=0.1)

    def step(self, loss, ours=None):
        """`loss` gets a function of the lists."""
        loss(ours or self.ours).backward()
        self.optimizer.zero_grad()
        loss(lambda *lists: loop(self.theirs, *lists)).backward()
        self.optimizer.step()

    def assert_equal(self):
        assert_close(list(self.ours.parameters()), list(self.theirs.parameters()), atol=1e-4, rtol=1e-4)
        assert all(each.grad is None for each in self.ours.parameters())


def loss_of(lists):
    return lambda pool: pool(*lists).sin().sum()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_hundred_steps_give_the_weights_of_torch_optim(optimizer):
    pair = Pair(modules := varied(), optimizer)
    for at in range(100):
        pair.ours.lr = pair.optimizer.param_groups[0]["lr"] = 0.1 / (1 + at)
        lists = batch(modules, index=torch.int32 if at % 3 else torch.int64)
        pair.step(loss_of(lists), (lambda *lists: pair.ours(*joined(*lists))) if at % 2 else None)
    pair.assert_equal()


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_the_kernels_take_one_step_for_two_calls(optimizer):
    pair = Pair(modules := varied()[:3], optimizer)
    first, second = batch(modules), batch(modules, bags=2)
    values, offsets = joined(*first)
    pair.step(loss_of(first), lambda *_: pair.ours(values, offsets.int()))  # TorchRec's types
    pair.step(lambda pool: pool(*first).sum() * pool(*second).sin().sum())
    pair.assert_equal()
    assert {each.op for each in tiletune.decisions() if each.config} == {"embedding_collection", "embedding_backward"}
    assert all(each.config for each in tiletune.decisions())


def test_all_of_a_backward_pass_sees_the_tables_as_they_were():
    pair = Pair(modules := [table(), table(width=8), table(mode="mean")])
    lists, grads = batch(modules), []

    def loss(pool):
        scales = [torch.linspace(1, 2, len(each), device=WHERE, requires_grad=True) for each in lists[0][:2]]
        grads.append(scales)
        again = checkpoint(lambda: pool(*lists).sin(), use_reentrant=False)
        return (again * pool(*lists, [*scales, None])).sum()

    pair.step(loss)
    pair.assert_equal()
    assert_close(*([each.grad for each in scales] for scales in grads))


def test_lists_may_mix_their_forms():
    pair = Pair([table(), table(include_last_offset=True), table(mode="max")])
    indices = [torch.randint(7, size, device=WHERE) for size in ((2, 3), (4,), (5,))]
    offsets = [None, torch.tensor([0, 1, 4], device=WHERE), torch.tensor([0, 5], device=WHERE)]
    pair.step(loss_of((indices, offsets)))
    pair.assert_equal()


def test_tables_of_several_types_and_a_frozen_one():
    modules = [table(), table(dtype=torch.float16), table().requires_grad_(False), table(dtype=torch.float64)]
    pair, lists = Pair(modules, "sgd"), batch(modules, bags=5)
    pair.step(loss_of(lists), lambda *lists: pair.ours(*joined(*lists)))
    for ours, theirs, tolerance in zip(modules, pair.theirs, (1e-6, 4e-3, 0, 1e-6), strict=True):
        assert_close(ours.weight, theirs.weight, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("sparse", "join"), [(False, False), (False, True), (True, True)])
def test_with_no_optimizer_the_kernels_give_gradients(sparse, join):
    modules = [table(sparse=sparse, padding_idx=2), table().requires_grad_(False), table(width=8, sparse=sparse)]
    modules.append(modules[0])
    bags, (indices, offsets) = tiletune.EmbeddingBags(modules), batch(modules)
    scales = [torch.rand(len(each), device=WHERE, requires_grad=True) for each in indices]
    ours = bags(*joined(indices, offsets), torch.cat(scales)) if join else bags(indices, offsets, scales)
    leaves = [modules[0].weight, modules[2].weight, *scales]
    found = [torch.autograd.grad(each.sin().sum(), leaves) for each in (ours, loop(modules, indices, offsets, scales))]
    assert found[0][0].is_sparse == sparse
    assert_close(*([each.to_dense() for each in own] for own in found))


def test_no_step_is_taken_unless_asked_for():
    bags, lists = tiletune.EmbeddingBags(modules := [table()], "sgd"), batch(modules)
    before, scales = modules[0].weight.clone(), [torch.ones(len(lists[0][0]), device=WHERE, requires_grad=True)]
    with torch.no_grad():
        assert not bags(*lists).requires_grad
    assert not bags.eval()(*lists).requires_grad
    torch.autograd.grad(bags.train()(*lists, scales).sum(), scales)
    failing = torch.ones((), device=WHERE, requires_grad=True) * 2  # the oldest node runs last
    failing.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (failing * bags(*lists)).sum().backward()
    (bags(*lists) * 0).sum().backward()  # it must not find the gradient of the pass that failed
    assert torch.equal(modules[0].weight, before)


@pytest.fixture
def one_process():
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def scaled(bags, lists):
    torch.amp.GradScaler(WHERE).scale(loss_of(lists)(bags)).backward()


def reentrant(bags, lists):
    checkpoint(lambda x: x * loss_of(lists)(bags), torch.ones((), requires_grad=True), use_reentrant=True).backward()


def parametrized(bags, lists):
    parametrize.register_parametrization(bags.tables[0], "weight", nn.Tanh())
    bags(*lists)


def sharded(bags, lists):
    from torch.distributed.fsdp import fully_shard

    fully_shard(bags)(*lists)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (scaled, "GradScaler"),
        (reentrant, "reentrant"),
        (parametrized, "not a parameter"),
        (lambda bags, lists: nn.parallel.DistributedDataParallel(bags)(*lists), "DistributedDataParallel"),
        (sharded, "FSDP"),
    ],
)
def test_a_use_that_needs_the_gradient_is_refused_before_any_step(use, message, one_process):
    bags, lists = tiletune.EmbeddingBags(modules := [table()], "sgd"), batch(modules)
    weight, before = modules[0].weight, modules[0].weight.clone()
    with pytest.raises(tiletune.TiletuneError, match=f"{message}.*optimizer=None"):
        use(bags, lists)
    assert torch.equal(weight, before)


def test_those_tools_may_serve_the_rest_of_a_model(one_process):
    pair, lists = Pair(modules := [table()]), batch(modules)
    model = nn.Sequential(pair.ours, head := nn.LayerNorm(4, device=WHERE))
    model._ddp_params_and_buffers_to_ignore = [f"0.{name}" for name in pair.ours.state_dict()]
    indices, scaler = [torch.randint(7, (3, 2), device=WHERE)], torch.amp.GradScaler(WHERE)
    pair.step(lambda pool: pool(indices, [None]).sin().sum())
    scaler.scale(head.weight.sum()).backward()
    assert head.weight.grad[0] == scaler.get_scale()
    pair.step(lambda pool: checkpoint(torch.sin, pool(*lists), use_reentrant=True).sum())
    pair.step(lambda pool: torch.amp.GradScaler(WHERE, enabled=False).scale(loss_of(lists)(pool)))
    pair.assert_equal()
    before = modules[0].weight.clone()
    with (parallel := nn.parallel.DistributedDataParallel(model)).no_sync():
        parallel(indices).sin().sum().backward()
    assert not torch.equal(modules[0].weight, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda modules: setattr(modules[2], "weight", table().weight), "no longer share"),
        (lambda modules: setattr(modules[3], "weight", modules[1].weight), "no longer share"),
        (lambda modules: prune.identity(modules[3], "weight"), "module 3 computes its weight in a hook"),
    ],
)
def test_a_later_change_that_a_call_would_miss_is_refused(change, message):
    bags, lists = tiletune.EmbeddingBags(modules := varied()), batch(modules)
    change(modules)
    with pytest.raises(tiletune.TiletuneError, match=message):
        bags(*lists)


def test_the_optimizer_of_meta_tables_gets_its_first_state():
    def made(device):
        module = nn.EmbeddingBag(7, 4, device=device)
        return tiletune.EmbeddingBags([module], "adagrad", 0.3, initial_accumulator_value=0.5, seed=7)

    assert_close(made("meta").to_empty(device=WHERE).optimizer.state_dict(), made(WHERE).optimizer.state_dict())


def test_pytorch_is_given_no_longer_bag_where_joined_bags_cannot_be_split(monkeypatch):
    modules, pool, longest = varied(), torch.embedding_bag, []
    lists = batch(modules, bags=9)
    expected, (values, offsets) = loop(modules, *lists), joined(*lists)

    def noting(weight, indices, starts, *others):
        longest.append(int(starts.diff(append=starts.new_tensor([len(indices)])).max()))
        return pool(weight, indices, starts, *others)

    monkeypatch.setattr(torch, "embedding_bag", noting)
    monkeypatch.setattr("tiletune.kernels.embedding_collection.lookups.is_followed", lambda: True)
    monkeypatch.setenv("TILETUNE_MODE", "off")
    assert_close(tiletune.EmbeddingBags(modules)(values, offsets), expected)
    assert max(longest) == offsets.diff().max()


def test_a_traced_maximum_reads_the_joined_offsets():
    bags, first = tiletune.EmbeddingBags(modules := [table(), table(mode="max")]), batch(modules)
    traced, other = make_fx(lambda *inputs: bags(*inputs))(*joined(*first)), [each[::-1] for each in first]
    assert len(first[0][0]) != len(first[0][1])
    assert_close(traced(*joined(*other)), loop(modules, *other))


def test_the_kernels_take_a_numpy_padding_index():
    pair = Pair(modules := [table(padding_idx=np.int64(2))], "sgd")
    pair.step(loss_of(batch(modules)))
    pair.assert_equal()


def test_indices_that_change_before_backward_are_an_error():
    result = tiletune.EmbeddingBags(modules := [table()], "sgd")(*(lists := batch(modules)))
    lists[0][0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def reloaded(bags):
    torch.save(bags.state_dict(), file := io.BytesIO())
    fresh = tiletune.EmbeddingBags(varied(), bags.optimizer.name, lr=9, seed=1).to(torch.bfloat16)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return fresh


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("resumed", [reloaded, copy.deepcopy, lambda bags: pickle.loads(pickle.dumps(bags))])
def test_training_resumes_bit_for_bit(optimizer, resumed):
    bags = tiletune.EmbeddingBags(modules := varied(), optimizer, lr=1e-3).to(torch.bfloat16)
    assert {each.dtype for each in bags.buffers()} == {torch.float32, torch.int64}
    loss_of(batch(modules))(bags).backward()
    other, before = resumed(bags), modules[0].weight.clone()
    for lists in (batch(modules), batch(modules)):
        for each in (bags, other):
            loss_of(lists)(each).backward()
    assert_close(other.state_dict(), bags.state_dict(), atol=0, rtol=0)
    assert not torch.equal(modules[0].weight, before)


@pytest.mark.parametrize(("dtype", "start"), [(torch.bfloat16, -1.5), (torch.float16, 3.0), (torch.float16, 2.0**-20)])
def test_steps_far_below_a_half_types_precision_add_up(dtype, start):
    module, every = table(64, 64, dtype=dtype), torch.arange(64, device=WHERE)[:, None]
    nn.init.constant_(module.weight, start)
    gap = max(abs(start), torch.finfo(dtype).tiny) * torch.finfo(dtype).eps
    bags = tiletune.EmbeddingBags([module], "sgd", lr=gap / 20)
    for _ in range(20):
        bags([every]).sum().backward()
    moved = (start - module.weight.double()) / gap
    assert moved.mean().item() == pytest.approx(1, abs=0.04)
    assert 0.6 < moved.std(0).mean() < 1.1  # as for independent draws


def test_it_trains_under_torch_compile():
    pair = Pair(modules := varied()[:3])
    torch.compiler.reset()
    model = torch.compile(lambda *lists: pair.ours(*lists) * 1, backend="inductor" if ON_GPU else "aot_eager")
    for lists in [batch(modules)] * 2:
        pair.step(loss_of(lists), model)
    pair.assert_equal()


def test_a_compiled_function_may_call_backward():
    pair, graphs = Pair(modules := [table()]), []
    loss = loss_of(batch(modules))
    torch.compiler.reset()
    torch.compile(lambda: loss(pair.ours).backward(), backend=lambda graph, _: graphs.append(graph.code) or graph)()
    loss(lambda *lists: loop(pair.theirs, *lists)).backward()
    pair.optimizer.step()
    pair.assert_equal()
    assert len(graphs) == 1 and "sin" in graphs[0]


def test_with_no_optimizer_the_kernels_run_in_one_compiled_graph():
    bags, lists = tiletune.EmbeddingBags(modules := varied()[:2]), batch(modules)
    results = compiled(bags)(*joined(*lists)), loop(modules, *lists)
    assert_close(*((each, torch.autograd.grad(each.sin().sum(), [*bags.parameters()])) for each in results))
    assert tiletune.decisions()[-1].op == "embedding_backward" and tiletune.decisions()[-1].config


def test_the_step_follows_the_overrides_of_its_forward_pass(monkeypatch):
    monkeypatch.delenv("TILETUNE_MODE", raising=False)
    bags, lists = tiletune.EmbeddingBags(modules := [table()], "sgd"), batch(modules)
    with tiletune.override("embedding_backward", "torch"):
        result = bags(*lists)
    result.sum().backward()
    assert (tiletune.decisions()[-1].op, tiletune.decisions()[-1].source) == ("embedding_backward", "override")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiletune.EmbeddingBags([]), "one or more nn.EmbeddingBag"),
        (lambda: tiletune.EmbeddingBags([table(), table(max_norm=1.0)]), "module 1 has max_norm"),
        (lambda: tiletune.EmbeddingBags([table(scale_grad_by_freq=True)]), "scale_grad_by_freq"),
        (lambda: tiletune.EmbeddingBags([prune.identity(table(), "weight")]), "has a forward hook"),
        (lambda: tiletune.embedding_collection([], [table().weight], paddings=[None]), "-1 for none"),
        (lambda: tiletune.EmbeddingBags([table()], "adagard"), "Did you mean 'adagrad'"),
        (lambda: tiletune.EmbeddingBags([table()], "sgd", lr=-1), "lr must be"),
        (lambda: tiletune.EmbeddingBags([table()], "sgd", seed=0.5), "seed must be"),
        (lambda: tiletune.EmbeddingBags([table()], "adagrad", eps=0), "eps must be positive"),
        (lambda: tiletune.EmbeddingBags([table()])([[1, 2]], [[0]]), "must be tensors"),
        (lambda: tiletune.EmbeddingBags([table()] * 2)(*batch([table()])), "each of the 2 modules"),
        (lambda: tiletune.EmbeddingBags([table()] * 2, "sgd")(*joined(*batch([table()]))), "2 x bags . 1 offsets"),
        (lambda: tiletune.EmbeddingBags([table(mode="mean")])(*joined(*batch([table()])), torch.ones(1)), "mode='sum'"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(tiletune.TiletuneError, match=message):
        make()


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_cuda_graph_sees_new_indices_and_a_new_learning_rate(optimizer):
    pair = Pair(modules := varied()[:3], optimizer)
    lists, graph = batch(modules), torch.cuda.CUDAGraph()
    values, offsets = joined(*lists)
    pair.step(loss_of(lists), lambda *_: pair.ours(values, offsets))
    with torch.cuda.graph(graph):
        pair.ours(values, offsets).sin().sum().backward()
    for lr in (0.3, 0.02):
        pair.ours.lr = pair.optimizer.param_groups[0]["lr"] = lr
        lists[0] = [torch.randint_like(each, 5) for each in lists[0]]
        values.copy_(torch.cat(lists[0]))
        graph.replay()
        pair.optimizer.zero_grad()
        loop(pair.theirs, *lists).sin().sum().backward()
        pair.optimizer.step()
    pair.assert_equal()


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    bags, inputs = tiletune.EmbeddingBags(modules := varied()[:3], "adagrad"), joined(*batch(modules))
    bags(*inputs).sum().backward()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        bags(*inputs).sum().backward()
    assert all(each.config for each in tiletune.decisions())


def test_the_kernels_repeat_a_step_unchecked_only_while_nothing_has_changed(monkeypatch):
    def checks(indices, offsets):
        checked.clear()
        pair.step(lambda pool: pool(indices, offsets).sum())
        pair.assert_equal()
        return len(checked)

    checked, through_dispatcher, pair = [], Repeats.checked, Pair([table(4, 4), table(4, 4)], "sgd")
    monkeypatch.setattr(Repeats, "checked", lambda *given: checked.append(1) or through_dispatcher(*given))
    indices, starts = torch.tensor([[0, 1, 3, 3], [2, 2, 0, 1]], device=WHERE), torch.tensor([0, 1], device=WHERE)
    checks([*indices], [starts, starts])
    assert checks([*indices.flip(1)], [starts, starts]) == 0
    assert checks([*indices.T.contiguous().T], [starts, starts])
    assert checks([*indices.int()], [starts.int(), starts.int() * 2]) == 2
    first, theirs = pair.ours.tables[0].weight, pair.theirs[0].weight
    first.data = theirs.detach().T.contiguous().T
    assert checks([*indices], [starts, starts]) == 2


def test_the_kernels_repeat_no_step_whose_gradient_is_the_table():
    bags, rows = tiletune.EmbeddingBags([table(2, 4)], "sgd", lr=1), torch.tensor([[1], [0]], device=WHERE)
    weight = bags.tables[0].weight.detach()
    bags([rows]).backward(torch.ones_like(weight))
    expected = weight - weight.flip(0)
    bags([rows]).backward(weight)
    assert_close(weight, expected)
    assert any("shares memory" in each.reason for each in tiletune.decisions())
