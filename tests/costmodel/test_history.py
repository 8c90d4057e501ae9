"""Run logs, and the models made from them."""

import json
import logging
from dataclasses import replace

import pytest

from costmodel.dataset import make_groups, outdated_hashes
from costmodel.history import current_models, find_gpu_logs
from costmodel.model import fit
from costmodel.predictor.build import fingerprint, shipped_predictors
from costmodel.runlog import (
    SHIPPED,
    Run,
    RunWriter,
    Setup,
    Trial,
    find_logs,
    read_run,
    read_runs,
    user_runs,
    write_packed,
)
from search.measure.replay import Replay
from space.device import find_device
from space.formats.schedule_file import is_current
from space.registry import find_operator, operator_names
from space.select.store import known_schedules, user_models
from space.workload import Workload
from tests.support import BAG, ROOT, command, command_json


def recorded(name):
    return read_run(next(SHIPPED.rglob(f"*h100*/{name}.uniform.jsonl.gz")))


def as_if_on(gpu, run):
    return replace(run, setup=replace(run.setup, device=find_device(gpu)), verdict=None)


@pytest.mark.parametrize("name", operator_names())
def test_shipped_runs_models_and_schedules_are_those_of_todays_code(name, caplog):
    op, measured_on = find_operator(name), {folder.name for folder in (SHIPPED / "runs" / name).glob("*")}
    with caplog.at_level(logging.INFO, "tiletune"):
        assert {model.device.slug for model in current_models(op)} == measured_on
    searched_on = {log.parent.name for log in (SHIPPED / "runs" / name).glob("*/*.jsonl.gz")}  # a survey ships none
    assert {each.device.slug for each in known_schedules(name)} == searched_on
    assert not caplog.text, "run: python -m costmodel.train --data data --out data/models"
    current = {logs.device.slug: fingerprint(op, logs) for logs in find_gpu_logs([SHIPPED / "runs" / name])}
    assert {each.device.slug: each.fingerprint for each in shipped_predictors(op)} == current, "train them again"
    assert all(is_current(each) and each.source == "measured" for each in known_schedules(name))
    for run in read_runs(find_logs([SHIPPED / "runs" / name])):
        assert run.setup.mode == "gpu" and run.setup.driver and run.setup.triton and run.setup.method
        assert all(trial.kernel_hash == op.kernel_hash(trial.config) for trial in run.trials)


def test_data_fits_in_the_wheel():
    assert sum(path.stat().st_size for path in (ROOT / "data").rglob("*")) < 15e6


def test_a_damaged_line_or_log_costs_only_itself(tmp_path, caplog):
    run = recorded("max")
    log = RunWriter(tmp_path, run)
    for trial in run.trials[:3]:
        log.add(trial)
    lines = log.path.read_text().splitlines()
    log.path.write_text("\n".join([*lines[:2], '{"status": "ok"}', lines[2], lines[3][:40]]))
    (tmp_path / "newer.jsonl").write_text(json.dumps(run.header() | {"format": 2}))
    (tmp_path / "empty.jsonl").touch()
    assert [each.trials for each in read_runs(find_logs([tmp_path]))] == [run.trials[:2]]
    assert all(text in caplog.text for text in ("line 3", "line 5", "newer.jsonl has format 2", "empty.jsonl"))


def test_a_users_runs_become_a_model_that_is_rebuilt_when_stale_or_unreadable(caplog):
    def rows():
        caplog.clear()
        with caplog.at_level(logging.INFO, "tiletune"):
            return next(model.rows for model in current_models(BAG) if model.device.arch == "sm_80")

    write_packed(user_runs(), as_if_on("A100", recorded("max")))
    assert (rows(), "Training" in caplog.text) == (150, True)
    assert (rows(), caplog.text) == (150, "")
    write_packed(user_runs(), as_if_on("A100", recorded("dim32")))
    assert rows() == 300
    next(user_models().iterdir()).write_bytes(b"junk")
    assert (rows(), "not a readable model" in caplog.text) == (300, True)


def test_runs_of_an_edited_kernel_are_a_weaker_hint_and_are_not_replayed():
    run = recorded("max")
    old = replace(
        run, trials=tuple(replace(t, kernel_hash="old", time_us=t.time_us * 3) for t in run.trials), verdict=None
    )
    current, outdated = make_groups(BAG, [run, old])
    assert outdated.weight.max() < current.weight.min()
    assert outdated.speed.max() == 1
    assert Replay(BAG, [old]).space.bound == 0


def test_an_autotune_kernels_newest_run_shows_which_others_are_of_older_code():
    def run(started, kernel_hash, time_us, n=1):
        trials = (Trial({"BLOCK": time_us}, time_us=time_us, kernel_hash=kernel_hash),)
        return Run(Workload("lib.scale", {"n": n}), Setup(find_device("H100")), started=started, trials=trials)

    runs = [run("1", "old-list", 1), run("2", "new-list", 2), run("3", "new-longer", 4)]
    outdated, current = make_groups(None, runs)
    assert (outdated.speed.tolist(), current.speed.tolist()) == ([1], [1, 0.5])
    assert outdated.weight.max() < current.weight.min()
    assert outdated_hashes(None, [*runs, run("4", "new-list-helper", 1, n=2)]) == {"old-list"}
    assert not outdated_hashes(None, [run("1", "onevariant", 1), run("2", "another", 1)])


def test_runs_with_other_knobs_still_train():
    run = recorded("max")
    renamed = [Trial({k.lower(): v for k, v in t.config.items()}, time_us=t.time_us) for t in run.trials]
    model = fit(run.setup.device, make_groups(BAG, [replace(run, trials=(*run.trials, *renamed))]))
    assert model.rows == 300


def test_training_is_seeded_writes_a_card_and_reports_a_worse_ranking(tmp_path):
    data, out = tmp_path / "data", tmp_path / "models"
    runs = [recorded(name) for name in ("max", "dim32", "dim64")]
    for run in runs:
        write_packed(data, run)

    def train(*options):
        report = command_json("train", "--data", data, "--out", out, *options)
        return report, find_gpu_logs([data])[0].model_path(out).read_bytes()

    (report, model), (_, again), (_, reseeded) = train(), train(), train("--seed", 1)
    assert model == again != reseeded
    assert len(report["models"][0]["held_out"]) == 3
    assert all(part in (out / "CARD.md").read_text() for part in ("## Data", "## Ranking quality", "`work."))
    times = [trial.time_us for trial in reversed(runs[0].trials)]
    garbled = tuple(replace(trial, time_us=time) for trial, time in zip(runs[0].trials, times, strict=True))
    write_packed(data, replace(runs[0], started="9999", trials=garbled, verdict=None))
    assert "H100 80GB HBM3: rank correlation on held-out workloads fell" in train()[0]["worse"][0]
    assert "on held-out workloads fell" in (out / "CARD.md").read_text()


def test_a_contribution_has_valid_measurements_and_no_names(tmp_path):
    run = as_if_on("A100", recorded("max"))
    failure = replace(run.trials[0], status="compile_error", time_us=None, error="/home/ada/.triton: no space")
    write_packed(user_runs(), replace(run, trials=(failure, *run.trials[1:])))
    write_packed(user_runs(), replace(run, trials=(replace(run.trials[0], time_us=0.001),)))
    write_packed(user_runs(), replace(run, setup=replace(run.setup, mode="replay")))
    assert "cannot reach" in command("export", "--runs", "--out", tmp_path / "bundle").stderr
    (kept,) = read_runs(find_logs([tmp_path / "bundle"]))
    assert kept.trials == (replace(failure, error=None), *run.trials[1:])
