"""Products of many rows at sizes near a tuned one. All times here are invented."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tiletune
from space.device import device_named
from space.formats.schedule_file import write_schedules
from space.registry import find_operator
from space.schedule import Rival, Schedule
from space.select.database import Database, File
from space.select.resolver import Resolver
from tests.support import WHERE
from tests.tiletune.backend.support import Compiled
from tiletune.dispatch.routes import device_for
from tiletune.optimize.coverage import find_coverage
from tiletune.optimize.groups import make_groups
from tiletune.optimize.observation import COMPILED, Observation, Use
from tiletune.optimize.summary import choices, summarize

MATMUL, FUSED, H200 = find_operator("matmul"), find_operator("fused_linear"), device_named("H200")
GATED = {"weights": 2, "activation": "silu", "gated": True}


def tuned(op, device, lead, tile=(), **shape):
    workload = op.workload(shape)
    config = op.space(workload, device).nearest_valid({**op.default(workload, device), **dict(tile)})
    return Schedule(op.name, device, workload.shape, config, 100.0, "measured", rival=Rival("torch", 100.0 * lead))


def resolver(schedule, **changes):
    database = Database(find_operator(schedule.op), [File("tuned.json", (schedule,), ())])
    return Resolver(database, {**schedule.shape, **changes}, H200, eager=False, unless_tuned="it is not tuned")


@pytest.mark.parametrize(
    ("lead", "changes", "source"),
    [
        (1.1, {}, "tuned"),
        (1.1, {"m": 500}, "nearest"),
        (1.1, {"m": 520}, "torch"),  # a second wave
        (1.1, {"m": 400}, "torch"),  # as many tiles for less work
        (1.4, {"m": 400}, "nearest"),
        (1.02, {"m": 511}, "torch"),
        (9.0, {"m": 300}, "torch"),
        (9.0, {"bias": True}, "torch"),
    ],
)
def test_a_lead_must_outlast_the_waste_at_the_new_size(lead, changes, source):
    schedule = tuned(MATMUL, H200, lead, {"BLOCK_M": 128, "BLOCK_N": 128}, m=512, n=4096, k=4096)
    assert resolver(schedule, **changes).resolve(lambda _: None).source == source


def test_what_else_speaks_against_borrowing():
    schedule = tuned(FUSED, H200, 1.1, m=1024, n=16384, **GATED)
    assert resolver(schedule, m=1020).resolve(lambda _: None).source == "nearest"
    for other in ({"spread": 0.1}, {"rival": None}, {"device": device_named("H100")}):
        assert resolver(replace(schedule, **other), m=1020).resolve(lambda _: None).config is None
    assert "too large" in resolver(schedule, m=1020).resolve(lambda _: "too large").reason
    against_inductor = resolver(schedule, m=1020).leading(lambda _: None, over_inductor=True)
    assert against_inductor.config is None and "PyTorch with its steps fused" in against_inductor.reason


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(16, 16, bias=False, device=WHERE) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


@pytest.fixture
def load(tmp_path):
    """Schedules for a Block at 128 rows."""

    def load(lead, **changes):
        device = device_for(WHERE)
        shape = {"m": 128, "k": 16, "dtype": "f32"}
        both = tuned(FUSED, device, lead, n=32, **GATED, **shape), tuned(MATMUL, device, lead, n=16, **shape)
        write_schedules(tmp_path / "tuned.json", [replace(each, **changes) for each in both])
        tiletune.load(tmp_path / "tuned.json")

    with torch.no_grad():
        yield load


def sources(model, block, rows):
    x = torch.randn(rows, 16, device=WHERE)
    assert_close(model(x), block(x), atol=1e-4, rtol=1e-4)
    last = {each.op: each for each in tiletune.decisions() if each.shape.get("m") == rows}
    return last["fused_linear"].source, last["matmul"].source


@pytest.mark.parametrize(("rows", "source"), [(120, "nearest"), (200, "torch")])
def test_fixed_sizes(load, rows, source):
    load(1.3)
    model = Compiled(block := Block())
    assert sources(model, block, rows) == (source, source)
    assert model.counts["mm"] == (3 if source == "torch" else 0)


def test_sizes_that_change_are_each_decided_whatever_the_first_was(load):
    """Nothing is left for Inductor to make a kernel of, so this needs no C++ compiler."""
    load(1.3)
    model = Compiled(block := Block(), inductor=True, dynamic=True)
    for rows, source in ((40, "torch"), (128, "tuned"), (120, "nearest"), (300, "torch")):
        assert sources(model, block, rows) == (source, source)
    assert len(model.graphs) == 1 and not model.counts["mm"]


@pytest.mark.parametrize(("source", "kept"), [("measured", 3), ("pinned", 0)])
def test_sizes_that_change_need_a_clear_lead_or_a_pin(load, source, kept):
    load(1.01, source=source)
    model = Compiled(Block(), dynamic=True)
    model(torch.randn(128 if kept else 40, 16, device=WHERE))
    assert model.counts["mm"] == kept


def test_optimize_tunes_such_products_and_counts_each_length_as_it_will_run():
    shapes = [(MATMUL, {"n": 4096}), (FUSED, {"n": 8192, **GATED}), (FUSED, {"n": 8192, "dtype": "f32"})]
    uses = [Use(op.workload({"m": m, **shape}), COMPILED) for op, shape in shapes for m in range(448, 544, 8)]
    seen = Observation(Counter(dict.fromkeys(uses, 1)) + Counter(dict.fromkeys(uses[8::12], 99)))
    groups = make_groups(seen, coverage := find_coverage(seen), 9)
    assert sorted((group.task.op.name, len(group.uses)) for group in groups) == [("fused_linear", 12), ("matmul", 12)]
    schedules = [tuned(group.task.op, H200, 1.1, **group.task.workload.shape) for group in groups]
    after = choices(groups, [H200], schedules)
    served = {use.workload.shape["m"] for (use, _), config in after.items() if config}
    assert served >= {496, 504, 512} and served.isdisjoint({448, 520})
    session = SimpleNamespace(baselines={}, differences={})
    summary = summarize("serve.py", seen, coverage, groups, session, schedules, choices(groups, [H200]))
    assert all(1.08 < row.before_us / row.after_us < 1.1 for row in summary.operators) and not summary.host_bound
