"""Surveys and `calibrate`, on a tiny operator."""

import contextlib
import itertools
import json
import time

import pytest
from click.testing import CliRunner

from benchmarks import predicted
from costmodel.runlog import SHIPPED, find_logs, read_runs, user_runs
from search.collect import Collector
from search.measure.gpu import Gpu
from search.survey.explorer import Explorer
from search.survey.look_ahead import LookAhead
from search.survey.shapes import drawn_workloads
from search.survey.survey import Survey
from space.device import find_device
from space.errors import InputError
from space.registry import find_operator
from space.select.database import open_database
from space.select.resolver import Resolver
from space.task import Task
from tests.search.faulty import FAULTY
from tests.support import ON_GPU
from tiletune.commands import calibrate


@pytest.fixture(scope="module")
def gpu():
    with Gpu(interpret=not ON_GPU) as started:
        yield started


@pytest.fixture(autouse=True)
def sound(monkeypatch):
    """With no faults to draw."""
    monkeypatch.setattr("search.survey.shapes._CHANGED_CHOICES", 0)
    monkeypatch.setattr("costmodel.predictor.validation._FEWEST_CONFIGS", 1)


def test_a_survey_resumes_stops_at_its_deadline_and_searches_its_worst_shapes(gpu, tmp_path):
    survey, workloads = Survey(FAULTY, gpu, tmp_path, None), list(itertools.islice(drawn_workloads(FAULTY, ""), 3))
    first = list(survey.run(workloads[:2]))
    logs = {path: path.read_bytes() for path in find_logs([tmp_path])}
    assert sorted(path.suffixes[0] for path in logs) == [".searched", ".timed", ".timed"]
    assert all(run.strategy == "survey" and run.verdict.rival.name == "torch" for run in first)
    assert list(survey.run(workloads, deadline=time.monotonic())) == first
    assert [run.workload for run in survey.run(workloads)] == workloads
    assert all(path.read_bytes() == before for path, before in logs.items())


def test_a_shape_that_fails_is_left_out(gpu, tmp_path, caplog):
    workloads = [FAULTY.workload({"n": n}) for n in (1 << 40, 32)]
    assert [run.workload for run in Survey(FAULTY, gpu, tmp_path, None).run(workloads, searches=False)] == workloads[1:]
    assert "left out a shape" in caplog.text


def test_collect_surveys_with_the_named_workloads_winners(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(FAULTY, "name", FAULTY.address)
    collector = Collector(FAULTY, gpu, tmp_path, scale=0.001)
    collector._run("default", "exchange", listed=[winner := {"fault": "none", "BLOCK": 64}])
    assert collector.survey(2) == 2
    for run in read_runs(tmp_path.rglob("*.timed.jsonl.gz")):
        assert winner in [trial.config for trial in run.trials]


def test_calibrate_makes_a_predictor_that_the_dispatcher_and_the_benchmark_use(gpu, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no GPU"), monkeypatch.context() as patch:
        patch.setattr(calibrate, "gpu_present", lambda: False)
        calibrate.calibrate.main(["--op", "scan"], standalone_mode=False)
    monkeypatch.setattr(calibrate, "gpu_present", lambda: True)
    monkeypatch.setattr(calibrate, "Gpu", lambda: Gpu(interpret=not ON_GPU, beside=gpu))
    monkeypatch.setattr(calibrate, "find_operator", lambda _: FAULTY)
    monkeypatch.setattr(calibrate, "_MOST_SHAPES", 6)
    done = CliRunner().invoke(calibrate.calibrate, ["--op", "faulty", "--json"], catch_exceptions=False)
    (correction,) = json.loads(done.stdout.splitlines()[-1])["corrections"]
    assert (correction["shapes"], correction["loss_before"]) == (6, None) and correction["loss_after"] >= 0
    assert len(list(user_runs().rglob("*.timed.jsonl.gz"))) == 6
    decision = Resolver(open_database(FAULTY), FAULTY.workload({"n": 77}).shape, gpu.device()).best_kernel()
    assert (decision.source, decision.file) == ("predicted", correction["file"])
    shapes = predicted.held_out(FAULTY, 2)
    summary = predicted.summary(cases := list(predicted.measure(FAULTY, gpu, shapes, 1, tmp_path / "benchmark")))
    assert all(0 <= loss < float("inf") for loss in predicted.losses_of(cases, "uncalibrated_us"))
    assert summary["shapes"] == 2 and summary["mean_loss"] >= 0 and summary["loss_to_search"] is not None


def test_the_benchmarks_shapes_are_new_to_the_predictor():
    op = find_operator("fused_linear")
    learned = [op.visible(shape) for shape in open_database(op).predictor(find_device("H200")).shapes]
    shapes = [op.visible(workload.shape) for workload in predicted.held_out(op, 50)]
    assert len(shapes) == 50 and not any(shape in learned for shape in shapes)


def test_the_coming_shapes_are_compiled_once_and_a_failure_reaches_its_own_shape(gpu, monkeypatch):
    builder, started, start = LookAhead(FAULTY, gpu), [], LookAhead.start
    monkeypatch.setattr(LookAhead, "start", lambda *given: started.append(given[2].workload) or start(*given))
    first, second = FAULTY.workload({"n": 32}), FAULTY.workload({"n": 64})
    good, bad = {"fault": "none", "BLOCK": 64}, {"fault": "compiler_raises", "BLOCK": 64}
    builder.order(second, [good, bad])
    with contextlib.closing(builder):
        statuses = [
            sorted(trial.status for trial in gpu.runner(Task(FAULTY, each), builder.serving(each)).measure_all(configs))
            for each, configs in ((first, [good]), (second, [good, bad]))
        ]
    assert statuses == [["ok"], ["compile_error", "ok"]] and started == [first, second, second]


def test_idle_cores_compile_the_latest_offer_and_one_that_fails_is_not_timed(gpu):
    builder, (first, second) = LookAhead(FAULTY, gpu), (FAULTY.workload({"n": n}) for n in (32, 64))
    good, bad = {"fault": "none", "BLOCK": 64}, {"fault": "compiler_raises", "BLOCK": 64}
    with contextlib.closing(builder):
        builder.offer(first, [good])
        builder.offer(second, [bad, good])
        assert builder.compiled_offers(second) == []
        builder.finish()
        assert (builder.compiled_offers(first), builder.compiled_offers(second)) == ([], [good])


def test_the_nearest_shapes_winner_is_proposed_first_and_then_its_neighbours():
    op = find_operator("scan")
    runs = read_runs(sorted((SHIPPED / "runs/scan").glob("*h200*/*.final.jsonl.gz")))
    explorer = Explorer(op, device := runs[0].setup.device, None)
    for run in runs:
        explorer.note(run)
    workload, winner = runs[0].workload, runs[0].verdict.config
    space, proposed = op.space(workload, device), explorer.proposals(workload, [])
    assert proposed[0] == winner and all(each in space for each in proposed)
    assert any(each in space.neighbours(winner) for each in proposed)
    assert winner not in explorer.proposals(workload, [winner])
