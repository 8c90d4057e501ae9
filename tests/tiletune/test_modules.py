"""`accelerate(model)`. The schedules here have invented times."""

import copy
import gc
import itertools
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import tiletune
from space.registry import find_operator
from space.schedule import Rival, Schedule
from tests.support import DEVICE, WHERE, bag_args, compiled, made_up, python, saved
from tiletune.dispatch import host_time, journal

MATMUL = find_operator("matmul")


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.pool = nn.EmbeddingBag(50, 16, mode="sum"), nn.MaxPool2d(2)
        self.first, self.tied, self.own = nn.Linear(16, 16), nn.Linear(16, 16), Doubled(16, 16)
        self.tied.weight = self.first.weight

    def forward(self, indices, offsets):
        return self.pool(self.own(self.tied(self.first(input=self.table(indices, offsets=offsets))))[None])


@pytest.fixture
def pair():
    """A model, its converted copy, and their arguments."""
    plain = Model().to(WHERE)
    return plain, tiletune.accelerate(copy.deepcopy(plain), matmul=True), bag_args()[::2]


def product(m, ours_us, theirs_us):
    workload = MATMUL.workload({"m": m, "n": 16, "k": 16, "dtype": "f32", "bias": True})
    config, rival = MATMUL.default(workload, DEVICE), Rival("torch", theirs_us, 20.0)
    return Schedule("matmul", DEVICE, workload.shape, config, ours_us, "measured", host_us=25.0, rival=rival)


def launches():
    return sum(tally.calls for tally in journal._tallies.values() if tally.decision.config)


def is_ours(module, *args):
    before = launches()
    module(*args)
    return launches() > before


def rows(count):
    return torch.ones(count, 16, device=WHERE)


@pytest.mark.parametrize(
    ("ours_us", "theirs_us", "why"), [(500.0, 1000.0, None), (5.0, 50.0, "too short"), (999.0, 1000.0, "host time")]
)
@torch.no_grad()
def test_a_call_is_ours_only_where_that_pays(tmp_path, ours_us, theirs_us, why):
    linear = tiletune.accelerate(nn.Linear(16, 16).to(WHERE), matmul=True)
    assert not is_ours(linear, rows(6))
    tiletune.load(saved(tmp_path / "s.json", product(6, ours_us, theirs_us)))
    assert [is_ours(linear, rows(6)) for _ in range(2)] == [why is None] * 2
    assert (why or "tuned for this shape") in tiletune.decisions()[-1].reason


@pytest.mark.parametrize(("interval_us", "stays"), [(600, True), (1500, False), (2500, True)])
@torch.no_grad()
def test_a_model_that_may_wait_for_our_host_time_gets_pytorch(tmp_path, monkeypatch, interval_us, stays):
    clock = itertools.count(1, interval_us / 1e6)
    monkeypatch.setattr(host_time, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    tiletune.load(saved(tmp_path / "s.json", product(6, 500.0, 1000.0)))
    linear = tiletune.accelerate(nn.Linear(16, 16).to(WHERE))
    assert [is_ours(linear, rows(6)) for _ in range(6)] == [True] * 4 + [stays] * 2
    assert stays or "every 1500 µs" in tiletune.decisions()[-1].reason


@torch.no_grad()
def test_a_product_borrows_only_on_request_and_a_neighbour_does_not_hide_its_schedule(tmp_path):
    tiletune.load(saved(tmp_path / "s.json", product(6, 500.0, 1000.0)))
    linear = tiletune.accelerate(nn.Linear(16, 16).to(WHERE))
    assert [is_ours(linear, rows(count)) for count in (5, 6, 7)] == [False, True, False]
    assert is_ours(tiletune.accelerate(linear, matmul=True), rows(7))


def test_gradients_need_a_longer_kernel_and_off_is_obeyed(tmp_path, monkeypatch):
    indices, weight, offsets = bag_args()
    table = tiletune.accelerate(nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum"))
    tiletune.load(saved(tmp_path / "s.json", made_up(time_us=50.0, evidence={"rival": Rival("torch", 200.0)})))
    assert not is_ours(table, indices, offsets)
    with torch.no_grad():
        assert is_ours(table, indices, offsets) and is_ours(table, indices[:25], offsets[:5])
        monkeypatch.setenv("TILETUNE_MODE", "off")
        assert not is_ours(table, indices, offsets)


def test_short_calls_stop_reaching_the_dispatcher_and_are_recorded_as_pytorchs(pair, tmp_path):
    plain, model, args = pair
    for each, name in ((plain, "plain.json"), (model, "converted.json")):
        with tiletune.record(tmp_path / name):
            each(*args), each(*args)
    assert (tmp_path / "plain.json").read_text() == (tmp_path / "converted.json").read_text()
    model(*args)
    latest = [tally.last for tally in journal._tallies.values()]
    assert {decision.op for decision in tiletune.decisions()} == {"embedding_bag", "matmul", "max_pool2d"}
    model(*args), model.first(rows(7))
    assert [tally.last for tally in journal._tallies.values()] == latest and not launches()


def test_overridden_it_has_the_same_results_gradients_hooks_and_keys(pair):
    plain, model, args = pair
    seen = []
    model.first.register_forward_hook(lambda *_: seen.append(1))
    model(*args)
    one_warp, small = {"num_warps": 1}, {"BLOCK_M": 16}
    with (
        tiletune.override("embedding_bag", one_warp),
        tiletune.override("max_pool2d", one_warp),
        tiletune.override("matmul", small),
    ):
        results = [each(*args) for each in (plain, model)]
        assert launches() == 4
        with torch.autocast(WHERE.type, torch.float16):
            assert_close(model.tied(rows(6)), plain.tied(rows(6)), atol=1e-2, rtol=1e-2)
    assert_close(*results)
    assert_close(
        *map(torch.autograd.grad, (each.sum() for each in results), [[*m.parameters()] for m in (plain, model)])
    )
    assert list(model.state_dict()) == list(plain.state_dict()) and repr(model) == repr(plain)
    assert model.tied.weight is model.first.weight and type(model.own) is Doubled and len(seen) == 2


def test_copies_types_and_converting_twice(pair, tmp_path):
    plain, model, args = pair
    kind, expected = type(model.first), model(*args)
    assert type(tiletune.accelerate(model).first) is kind and kind(16, 3).to(WHERE)(rows(2)).shape == (2, 3)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(other(*args), expected)
        assert_close(other.double()(*args), plain.double()(*args))
        with torch.no_grad():
            tiletune.load(saved(tmp_path / "s.json", product(6, 500.0, 1000.0)))
            assert is_ours(other.float().first, rows(6))
    gc.disable()
    try:
        (linear := tiletune.accelerate(nn.Linear(16, 16).to(WHERE), matmul=True))(rows(6))
        alive = weakref.ref(linear)
        del linear
        assert alive() is None
    finally:
        gc.enable()


def test_another_process_unpickles_it(tmp_path):
    torch.save(tiletune.accelerate(nn.Linear(2, 3), matmul=True), tmp_path / "model.pt")
    code = "import torch; print(len(torch.load('model.pt', weights_only=False)(torch.ones(2))))"
    assert python("-c", code, cwd=tmp_path).stdout.strip() == "3"


@pytest.mark.parametrize("first", [False, True])
def test_parametrizations_come_and_go(first):
    linear = nn.Linear(16, 16, bias=False).to(WHERE)
    expected = rows(2) @ linear.weight.tanh().T
    parametrize.register_parametrization(
        linear if first else tiletune.accelerate(linear, matmul=True), "weight", nn.Tanh()
    )
    assert_close(copy.deepcopy(tiletune.accelerate(linear, matmul=True))(rows(2)), expected)
    assert_close(parametrize.remove_parametrizations(linear, "weight")(rows(2)), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compilers_and_transforms_see_pytorchs_operators(pair):
    plain, model, args = pair
    with tiletune.override("matmul", {"BLOCK_M": 16}):
        assert_close(compiled(model)(*args), plain(*args))
        layers = nn.Sequential(model.first)
        for run in (
            torch.vmap(layers),
            torch.fx.symbolic_trace(layers),
            torch.jit.trace(layers, rows(2), check_trace=False),
        ):
            assert_close(run(rows(2)), plain.first(rows(2)))
        assert_close(torch.jit.script(layers)(rows(2)), plain.first(rows(2)))
        assert not launches()
        assert is_ours(model.first, rows(2))


@pytest.mark.parametrize("matmul", [False, True])
def test_the_modules_are_found_from_the_operators_and_no_product_is_converted_in_vain(matmul):
    model = nn.Sequential(*Model().children(), nn.ReLU(), nn.Embedding(2, 2), nn.Bilinear(2, 2, 2))
    kinds = list(map(type, model))
    tiletune.accelerate(model, matmul=matmul)
    changed = {kind for kind, each in zip(kinds, model, strict=True) if type(each) is not kind}
    assert changed == {nn.EmbeddingBag, nn.MaxPool2d, *[nn.Linear] * matmul}


def test_what_is_not_a_module_is_refused():
    with pytest.raises(tiletune.TiletuneError, match="not a function"):
        tiletune.accelerate(lambda x: x)


@pytest.mark.parametrize("event", ["load", "override", "eval", "to", "accelerate", "deepcopy", "pickle"])
@torch.no_grad()
def test_a_module_that_stays_with_pytorch_stops_looking_until_something_changes(tmp_path, event):
    path = saved(tmp_path / "s.json", product(600, 500.0, 1000.0))
    if event not in ("load", "override"):
        tiletune.load(path)
    linear, busy = (tiletune.accelerate(nn.Linear(16, 16).to(WHERE), matmul=True) for _ in "ab")
    assert is_ours(busy, rows(600)) == (event not in ("load", "override"))
    for _ in range(64):
        linear(rows(1)), busy(rows(1))
    assert type(linear).forward is nn.Linear.forward and not is_ours(linear, rows(600))
    assert is_ours(busy, rows(600)) == (event not in ("load", "override"))
    if event == "override":
        with tiletune.override("matmul", {"variant": "plain"}):
            assert is_ours(linear, rows(2))
        return
    events = {
        "load": lambda each: (tiletune.load(path), each)[1],
        "eval": lambda each: each.eval(),
        "to": lambda each: each.to(WHERE),
        "accelerate": lambda each: tiletune.accelerate(each, matmul=True),
        "deepcopy": copy.deepcopy,
        "pickle": lambda each: pickle.loads(pickle.dumps(each)),
    }
    assert is_ours(events[event](linear), rows(600))
