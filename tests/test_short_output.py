"""Commands print a short summary, and the details on request."""

import re
import shutil
from dataclasses import replace

from costmodel.model_card import ModelSummary
from costmodel.runlog import SHIPPED
from costmodel.train_output import print_summary
from space.formats.schedule_file import read_schedules
from space.registry import operator_names
from space.terminal import Terminal
from tests.support import ROOT, command, command_json, made_up, python, saved


def lines(done):
    return (done.stdout + done.stderr).splitlines()


def test_make_tune_prints_at_most_60_lines(tmp_path):
    """To be quick, `train` gets two logs of each operator and GPU. It prints no more for all of them."""
    for folder in SHIPPED.glob("runs/*/*"):
        (few := tmp_path / "few" / folder.parent.name / folder.name).mkdir(parents=True)
        for log in sorted(folder.glob("*.uniform.*"), key=lambda log: log.stat().st_size)[:2]:
            shutil.copy(log, few)
    recipe = re.search(r"^tune:.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    steps, printed = [line.split()[1:] for line in recipe.splitlines()], {}
    for step in steps:
        data = ["--data", "few"] if step[1] == "costmodel.train" else []
        printed[step[1]] = lines(python(*step, *data, cwd=tmp_path))
    assert len(steps) + sum(map(len, printed.values())) <= 60, printed  # make echoes each command
    assert len(printed["costmodel.train"]) <= 20 and len(printed["search.export"]) <= 12
    measured = {log.parent.parent.name for log in SHIPPED.glob("runs/*/*/*.uniform.*")}
    assert measured and measured <= {line.split()[0] for line in printed["costmodel.train"]}


def test_train_stays_short_with_many_kernels_and_lists_the_users_first(capsys):
    names = [*operator_names(), *(f"lib.kernel{number}" for number in range(30))]
    models = [ModelSummary(name, "H100", "", 1, 5, 0, [], [], [], {}) for name in names]
    print_summary(Terminal(False), models, [f"{name} fell" for name in names])
    printed = capsys.readouterr().out.splitlines()
    assert len(printed) + 2 <= 20  # the command's first line and its last
    assert printed[1].startswith("lib.kernel0") and f"and {len(names) - 10} more" in printed
    assert f"{len(names) - 2} more fell" in printed[-1]


def test_train_leaves_out_the_least_measured_operators(capsys):
    names = operator_names()
    models = [ModelSummary(name, "H100", "", 1, 5 + at, 0, [], [], [], {}) for at, name in enumerate(names)]
    print_summary(Terminal(False), models, [])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:11]] == [*reversed(names)][:10]


def test_train_verbose_scores_each_workload(tmp_path):
    for name in ("max", "dim32"):
        shutil.copy(next(SHIPPED.glob(f"runs/embedding_bag/*h100*/{name}.uniform.*")), tmp_path)
    assert "mode=max" in command("train", "--data", tmp_path, "--verbose").stdout


def test_export_sums_up_many_schedules_and_repeated_warnings(tmp_path):
    edited = [made_up(bags=bags, evidence={"kernel_hash": "old"}) for bags in range(1, 21)]
    source = saved(tmp_path / "many.json", *edited, *(replace(edited[0], op=f"lib.kernel{n}") for n in range(20)))
    short = lines(command("export", "--from", source, "--out", tmp_path / "short.json"))
    assert len(short) == 12
    assert all(text in "\n".join(short) for text in ("20 measured on the", "and 13 more", "19 more notices"))
    assert len(read_schedules(tmp_path / "short.json")) == 40
    assert len(lines(command("export", "--from", source, "--out", tmp_path / "all.json", "--verbose"))) == 62


def test_ops_gives_a_row_for_each_operator_and_details_on_request():
    summary = lines(command("ops"))
    assert [line.split()[0] for line in summary[1:-2]] == list(operator_names())
    one = command("ops", "scan").stdout
    assert "num_warps" in one and "embedding_bag" not in one
    assert one in command("ops", "--verbose").stdout
    assert [op["name"] for op in command_json("ops", "--op", "scan")["operators"]] == ["scan"]
    assert "Did you mean 'scan'" in command("ops", "scann", check=2).stderr
    assert "Keep one" in command("ops", "scan", "--op", "matmul", check=2).stderr
